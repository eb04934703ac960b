"""How long another process takes to get at a tree of 271 MB."""

import multiprocessing
import pickle
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from tensordict import TensorDict
from torch.distributed import rpc

import rlshm

from .measure import Line, against_all, faster, race
from .peers import join_rpc

SHAPE = (32, 50, 3, 84, 84)
_trees: dict[str, Any] = {}


def _tree(kind: str) -> Any:
    return _trees[kind]


def produce(directory: str, pipe: Connection) -> None:
    tree = _trees["plain"] = TensorDict({"a": torch.ones(SHAPE), "b": torch.ones(SHAPE)}, SHAPE[:2])
    rlshm.attach("shared").shared("tree", tree)
    _trees["mapped"] = tree.memmap(f"{directory}/tree")
    pipe.send(pickle.dumps(_trees["mapped"]))
    join_rpc("producer", 1, directory)
    rpc.shutdown()


def run() -> Iterator[Line]:
    """Times how long each contender takes to open the tree, read a value of each tensor, and close it."""

    def read(tree: Any) -> float:
        return float(tree["a"][-1, -1, 0, 0, 0]) + float(tree["b"][0, 0, 0, 0, 0])

    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        here, there = multiprocessing.Pipe()
        producer = multiprocessing.get_context("spawn").Process(
            target=produce, args=(directory, there), daemon=True
        )
        producer.start()
        job, mapped = rlshm.attach("shared", framework="torch"), here.recv()
        join_rpc("viewer", 0, directory)
        times = race(
            {
                "rlshm": lambda: read(job.shared("tree")),
                "a memmap handle over RPC": lambda: read(rpc.rpc_sync("producer", _tree, ("mapped",))),
                "a memmap handle that is at hand": lambda: read(pickle.loads(mapped)),
                "a copy over RPC": lambda: read(rpc.rpc_sync("producer", _tree, ("plain",))),
            }
        )
        opened = job.shared("tree")
        again = race({"rlshm": lambda: read(opened)})["rlshm"]
        rpc.shutdown()
        producer.join()
    yield from against_all("271 MB tree, seen from another process", times, {"a memmap handle over RPC": 10})
    yield faster(
        "the same, once it is open", again, "a memmap handle over RPC", times["a memmap handle over RPC"]
    )
