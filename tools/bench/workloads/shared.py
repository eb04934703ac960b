"""How long another process takes to get at a tree of 271 MB."""

import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import torch
from tensordict import TensorDict
from torch.distributed import rpc

import rlshm

from ..measure import Side
from ..remote import join_rpc
from ..workload import SPAWN, Workload, once

SHAPE = (32, 50, 3, 84, 84)
_trees: dict[str, Any] = {}


def _tree(kind: str) -> Any:
    return _trees[kind]


def produce(job: rlshm.Job, directory: str, pipe: Connection) -> None:
    tree = _trees["plain"] = TensorDict({"a": torch.ones(SHAPE), "b": torch.ones(SHAPE)}, SHAPE[:2])
    job.shared("tree", tree)
    _trees["mapped"] = tree.memmap(f"{directory}/tree")
    pipe.send(pickle.dumps(_trees["mapped"]))
    join_rpc("producer", 1, directory)
    rpc.shutdown()


def read(tree: Any) -> float:
    return float(tree["a"][-1, -1, 0, 0, 0]) + float(tree["b"][0, 0, 0, 0, 0])


class SharedTree(Workload):
    """Each side opens the tree, reads a value of each tensor, and closes it."""

    @once
    def _producer(self) -> bytes:
        """Starts the producer, and returns its pickled memmap handle."""
        directory = self.until_end.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        here, there = SPAWN.Pipe()
        self.start(self.until_end, produce, self.job, directory, there)
        handle: bytes = here.recv()
        join_rpc("viewer", 0, directory)
        self.until_end.callback(rpc.shutdown)
        return handle

    def open(self) -> Side:
        self._producer()
        job = self.job_for("torch")
        return lambda: read(job.shared("tree"))

    def opened(self) -> Side:
        self._producer()
        tree = self.job_for("torch").shared("tree")
        return lambda: read(tree)

    def over_rpc(self, kind: str) -> Side:
        self._producer()
        return lambda: read(rpc.rpc_sync("producer", _tree, (kind,)))

    def handle_at_hand(self) -> Side:
        handle = self._producer()
        return lambda: read(pickle.loads(handle))
