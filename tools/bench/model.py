"""Weights: Linear(7000, 7000), and a model with GPT-2's tensors."""

import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import rlshm

from .measure import Line, faster, race, within

READERS = 3


def linear() -> Any:
    return nn.Linear(7000, 7000)


def gpt2() -> Any:
    """The 149 entries and 498 MB of GPT-2's state dict, with the output layer tied to the embedding."""
    width, words = 768, 50257

    def block() -> Any:
        attention = [nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)]
        return nn.ModuleList(
            [*attention, nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)]
        )

    tokens, head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
    head.weight = tokens.weight
    return nn.ModuleList(
        [tokens, nn.Embedding(1024, width), *(block() for _ in range(12)), nn.LayerNorm(width), head]
    )


def copies(name: str, source: Any, target: Any) -> Iterator[Line]:
    weights = rlshm.attach("copies").weights(name)
    pairs = [
        (to.detach(), of.detach()) for to, of in zip(target.parameters(), source.parameters(), strict=True)
    ]
    times = race(
        {
            "publish": lambda: weights.publish(source),
            "pull": lambda: weights.pull(target),
            "copy": lambda: [to.copy_(of) for to, of in pairs],
        }
    )
    for operation in ("publish", "pull"):
        yield within(f"{name}: {operation}", times[operation], "`copy_`", times["copy"], 1.15)


def bind_reader(weights: rlshm.Weights) -> None:
    """Binds each new version, and touches every page of it, as a first forward pass would."""
    torch.set_num_threads(1)
    with torch.device("meta"):
        model = linear()
    model.to_empty(device="cpu")
    version = 0
    while True:
        weights.wait(version + 1)
        version = weights.bind(model)
        model.weight.detach().view(-1)[::1024].sum()


def gloo_round(model: Any) -> None:
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), src=0)
    dist.barrier()


def gloo_join(rank: int, directory: str) -> None:
    dist.init_process_group(
        "gloo", init_method=f"file://{directory}/store", rank=rank, world_size=READERS + 1
    )


def gloo_reader(rank: int, directory: str) -> None:
    model = linear()
    gloo_join(rank, directory)
    with contextlib.suppress(RuntimeError):  # This is how gloo reports that the others have ended.
        while True:
            gloo_round(model)


def broadcast() -> Iterator[Line]:
    model, job = linear(), rlshm.attach("broadcast")
    weights = job.weights("policy")
    spawn = multiprocessing.get_context("spawn")
    readers = []

    def add_reader(target: Any, *arguments: Any) -> None:
        readers.append(spawn.Process(target=target, args=arguments, daemon=True))
        readers[-1].start()

    def shared_bytes_with(count: int) -> int:
        while len(readers) < count:
            add_reader(bind_reader, weights)
        weights.wait_adopted(weights.version or weights.publish(model), count)
        for _ in range(10):
            weights.wait_adopted(weights.publish(model), count)
        return int(job.status()["memory_bytes"])

    with tempfile.TemporaryDirectory() as directory:
        try:
            with_one, with_all = shared_bytes_with(1), shared_bytes_with(READERS)
            for rank in range(1, READERS + 1):
                add_reader(gloo_reader, rank, directory)
            gloo_join(0, directory)
            times = race(
                {
                    "rlshm": lambda: weights.wait_adopted(weights.publish(model), READERS),
                    "gloo": lambda: gloo_round(model),
                }
            )
        finally:
            for reader in readers:
                reader.kill()
                reader.join()
        dist.destroy_process_group()
    yield faster(f"Linear: to {READERS} readers, with `bind`", times["rlshm"], "gloo", times["gloo"], 10)
    yield Line(
        f"Linear: memory with {READERS} readers",
        f"{with_all / 1e6:.0f} MB",
        f"1 reader, {with_one / 1e6:.0f} MB",
        f"{with_all / with_one:.2f}x",
        "no growth",
        with_all <= with_one,
    )


def run() -> Iterator[Line]:
    yield from copies("Linear", linear(), linear())
    yield from copies("GPT-2", gpt2(), gpt2())
    yield from broadcast()
