"""Putting and getting objects of 1 KB and 100 MB, and a queue's rate."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rlshm

from .measure import Line, duration, faster, race, within

SIZES = {"1 KB": 1000, "100 MB": 100_000_000}
TOOLS = Path(__file__).parents[1]


def peer(name: str) -> dict[str, float] | str:
    """Returns a peer's times, or a text that says why it did not run."""
    if not (python := os.environ.get("PEERS_PYTHON")):
        return "$PEERS_PYTHON is not set"
    command: list[str | Path] = [TOOLS / "loopback-only", python, "-m", "bench.store_peers", name]
    with tempfile.TemporaryDirectory() as stubs:
        if not Path("/proc/driver/nvidia").exists():  # torchstore links the driver, and makes do with a stub
            Path(stubs, "libcuda.so.1").symlink_to("/usr/local/cuda/lib64/stubs/libcuda.so")
        environment = os.environ | {"PYTHONPATH": str(TOOLS), "LD_LIBRARY_PATH": stubs}
        ended = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    found = [line for line in ended.stdout.splitlines() if line.startswith("{")]
    if not found:
        print(ended.stderr, file=sys.stderr)
        return f"it ended with status {ended.returncode}"
    return dict(json.loads(found[-1]))


def objects(job: rlshm.Job, size: int) -> dict[str, float]:
    value, target = np.ones(size, np.uint8), np.zeros(size, np.uint8)
    job.put("key", value)
    return race(
        {
            "put": lambda: job.put("key", value),
            "get": lambda: job.get("key"),
            "copy": lambda: np.copyto(target, value),
        }
    )


def queue(job: rlshm.Job, durable: bool) -> Line:
    rollouts = job.queue(f"rollouts-{durable}", group_size=8, durable=durable)
    sample, names = {"tokens": np.arange(1000), "reward": 1.0}, iter(range(10**9))

    def one_group() -> None:
        name = next(names)
        for index in range(8):
            rollouts.put(sample, name, index)
        rollouts.take().acknowledge()

    label = "durable queue" if durable else "queue"
    return Line(
        f"{label}: put 8 samples of 8 KB, take, acknowledge", duration(race({"rlshm": one_group})["rlshm"])
    )


def run() -> Iterator[Line]:
    job, peers = rlshm.attach("store"), {name: peer(name) for name in ("torchstore", "Mooncake")}
    for label, size in SIZES.items():
        times = objects(job, size)
        for call in "put", "get":
            operation, is_small = f"store: {call} {label}", label == "1 KB"
            if not is_small:
                yield within(operation, times[call], "`memcpy`", times["copy"], 1.2)
            for name, theirs in peers.items():
                if isinstance(theirs, str):
                    yield Line(operation, duration(times[call]), f"{name} did not run: {theirs}")
                else:
                    yield faster(
                        operation, times[call], name, theirs[f"{call} {size}"], 10 if is_small else None
                    )
    yield from (queue(job, durable) for durable in (False, True))
