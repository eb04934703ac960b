"""Collectives of two ranks, beside gloo. This process is rank 0."""

from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import rlshm

from ..measure import Action, Call, Side
from ..workload import SPAWN, Workload, once


def join(job: rlshm.Job, rank: int, directory: str) -> dict[str, Action]:
    """Joins both kinds of group, and returns their calls by name."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    group, small, large = job.group("ranks", rank, 2), torch.zeros(1), torch.zeros(25_000_000)
    return {
        "rlshm barrier": group.barrier,
        "rlshm sum-4b": lambda: group.all_reduce(small),
        "rlshm sum-100mb": lambda: group.all_reduce(large),
        "gloo barrier": dist.barrier,
        "gloo sum-4b": lambda: dist.all_reduce(small),
        "gloo sum-100mb": lambda: dist.all_reduce(large),
    }


def follow(job: rlshm.Job, directory: str, orders: Connection) -> None:
    """Makes the calls that rank 0 is about to make."""
    actions = join(job, 1, directory)
    while True:
        name, calls = orders.recv()
        actions["rlshm barrier"]()
        Call(actions[name]).seconds(calls)


class Ranks(Workload):
    @once
    def _joined(self) -> tuple[dict[str, Action], Connection]:
        here, there = SPAWN.Pipe()
        self.start(self.until_end, follow, self.job, str(self.directory), there)
        actions = join(self.job, 0, str(self.directory))
        self.until_end.callback(dist.destroy_process_group)
        return actions, here

    def call(self, whose: str, name: str) -> Side:
        actions, orders = self._joined()

        def prepare(calls: int) -> None:
            orders.send((f"{whose} {name}", calls))
            actions["rlshm barrier"]()

        return Call(actions[f"{whose} {name}"], prepare)
