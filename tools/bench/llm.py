"""What language models use: streamed weights, and batches of small puts at a program's pace."""

import resource
from collections.abc import Iterator

import numpy as np
import torch

import rlshm

from .measure import Line, faster, paced, race, within
from .model import gpt2

BATCH = 64


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def stream_memory(job: rlshm.Job) -> Line:
    """Streams tensors that are made one at a time, into buffers that the process has touched already."""
    weights, shape = job.weights("memory"), (4096, 4096)
    like = {str(number): shape for number in range(8)}
    for _ in range(3):
        weights.publish(dict.fromkeys(like, torch.ones(()).expand(shape)), like=like)
    before, tensor_bytes = peak_bytes(), 4 * shape[0] * shape[1]
    weights.publish((name, torch.ones(shape)) for name in like)
    ratio = (peak_bytes() - before) / tensor_bytes
    return Line(
        "stream of 8 tensors: extra memory",
        f"{ratio * tensor_bytes / 1e6:.0f} MB",
        f"one tensor, {tensor_bytes / 1e6:.0f} MB",
        f"{ratio:.2f}x",
        "one tensor",
        ratio < 1.05,
    )


def streams(job: rlshm.Job) -> Iterator[Line]:
    experts = {f"experts.{number}": torch.ones(128, 512) for number in range(2048)}
    for name, state in ("GPT-2", gpt2().state_dict()), ("2,048 tensors of 256 KB", experts):
        weights = job.weights(name)
        times = race(
            {
                "whole": lambda: weights.publish(state),  # noqa: B023
                "stream": lambda: weights.publish(iter(state.items())),  # noqa: B023
            }
        )
        yield within(f"{name}: publish as a stream", times["stream"], "the whole tree", times["whole"], 1.15)
        job.remove(name)


def batches(job: rlshm.Job) -> Iterator[Line]:
    queue = job.queue("rollouts")
    values = {str(number): {"tokens": np.arange(100), "reward": 1.0} for number in range(BATCH)}
    one = values["0"]

    def drain() -> None:
        queue.take(10**6, at_least=0).acknowledge()

    job.put_many(values)
    pairs = {
        "store: put": (lambda: job.put_many(values), lambda: job.put("0", one)),
        "store: get": (lambda: job.get_many(values), lambda: job.get("0")),
        "queue: put": (lambda: queue.put_many(values.values()), lambda: queue.put(one)),
    }
    for name, (many, single) in pairs.items():
        times = paced({"many": many, "single": single}, between=drain)
        operation = f"{name} {BATCH} of 1 KB in a batch, one call every 2 ms"
        yield faster(
            operation, times["many"], "single calls", BATCH * times["single"], 10 if "put" in name else None
        )


def run() -> Iterator[Line]:
    job = rlshm.attach("llm")
    yield stream_memory(job)
    job.remove("memory")
    yield from streams(job)
    yield from batches(job)
