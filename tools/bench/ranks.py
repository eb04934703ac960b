"""Collectives of two ranks, beside gloo."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import rlshm

from .measure import ROUND_S, ROUNDS, Line, faster, medians


def time_rank(rank: int, directory: str) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    group, small, large = (
        rlshm.attach("ranks").group("ranks", rank, 2),
        torch.zeros(1),
        torch.zeros(25_000_000),
    )

    def per_call(action: Callable[[], object], calls: int) -> float:
        action()
        began = time.perf_counter()
        for _ in range(calls):
            action()
        return (time.perf_counter() - began) / calls

    def race(**contenders: Callable[[], object]) -> dict[str, float]:
        """Times the contenders. Rank 0 chooses the number of calls, since the ranks must agree on it."""
        calls = {
            name: group.all_gather(max(2, int(ROUND_S / per_call(each, 3))))[0]
            for name, each in contenders.items()
        }
        return medians(
            [{name: per_call(each, calls[name]) for name, each in contenders.items()} for _ in range(ROUNDS)]
        )

    times: dict[str, Any] = {
        "barrier": race(rlshm=group.barrier, gloo=dist.barrier),
        "sum of 4 B": race(rlshm=lambda: group.all_reduce(small), gloo=lambda: dist.all_reduce(small)),
        "sum of 100 MB": race(rlshm=lambda: group.all_reduce(large), gloo=lambda: dist.all_reduce(large)),
    }
    dist.destroy_process_group()
    return times


def run() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool(2) as pool:
        found = pool.starmap(time_rank, [(0, directory), (1, directory)], 1)[0]
    for (name, times), target in zip(found.items(), (30, 30, 3), strict=True):
        yield faster(f"2 ranks: {name}", times["rlshm"], "gloo", times["gloo"], target)
