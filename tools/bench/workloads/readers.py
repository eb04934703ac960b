"""Weights of 196 MB go to several reader processes, by `bind` and by gloo."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

import rlshm

from ..measure import Side
from ..model import linear
from ..workload import Workload, once

READERS = 3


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


class Readers(Workload):
    @once
    def _model(self) -> Any:
        return linear()

    @once
    def _memory_by_readers(self) -> dict[int, int]:
        weights, model, found = self.job.weights("policy"), self._model(), {}
        for count in range(1, READERS + 1):
            self.start(self.until_end, bind_reader, weights)
            if count in (1, READERS):
                weights.wait_adopted(weights.version or weights.publish(model), count)
                for _ in range(10):
                    weights.wait_adopted(weights.publish(model), count)
                found[count] = self.job.status()["memory_bytes"]
        return found

    def memory(self, readers: int) -> Side:
        return self._memory_by_readers()[readers]

    def broadcast(self) -> Side:
        self._memory_by_readers()
        weights, model = self.job.weights("policy"), self._model()
        return lambda: weights.wait_adopted(weights.publish(model), READERS)

    def gloo(self) -> Side:
        for rank in range(1, READERS + 1):
            self.start(self.during_race, gloo_reader, rank, str(self.directory))
        gloo_join(0, str(self.directory))
        self.during_race.callback(dist.destroy_process_group)
        model = self._model()
        return lambda: gloo_round(model)
