"""A tree of 271 MB that another process gets to see."""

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
_owned: dict[str, Any] = {}


def _tree(kind: str) -> Any:
    return _owned[kind]


def own(directory: str, line: Connection) -> None:
    tree = _owned["plain"] = TensorDict({"a": torch.ones(SHAPE), "b": torch.ones(SHAPE)}, SHAPE[:2])
    rlshm.attach("shared").shared("tree", tree)
    _owned["mapped"] = tree.memmap(f"{directory}/tree")
    line.send(pickle.dumps(_owned["mapped"]))
    join_rpc("owner", 1, directory)
    rpc.shutdown()


def run() -> Iterator[Line]:
    """Each side gets hold of the tree, reads a value of each tensor, and lets go."""

    def read(tree: Any) -> float:
        return float(tree["a"][-1, -1, 0, 0, 0]) + float(tree["b"][0, 0, 0, 0, 0])

    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        here, there = multiprocessing.Pipe()
        owner = multiprocessing.get_context("spawn").Process(target=own, args=(directory, there), daemon=True)
        owner.start()
        job, mapped = rlshm.attach("shared", framework="torch"), here.recv()
        join_rpc("viewer", 0, directory)
        times = race(
            {
                "rlshm": lambda: read(job.shared("tree")),
                "a memmap handle over RPC": lambda: read(rpc.rpc_sync("owner", _tree, ("mapped",))),
                "a memmap handle that is at hand": lambda: read(pickle.loads(mapped)),
                "a copy over RPC": lambda: read(rpc.rpc_sync("owner", _tree, ("plain",))),
            }
        )
        opened = job.shared("tree")
        again = race({"rlshm": lambda: read(opened)})["rlshm"]
        rpc.shutdown()
        owner.join()
    yield from against_all("271 MB tree, seen from another process", times, {"a memmap handle over RPC": 10})
    yield faster(
        "the same, once it is open", again, "a memmap handle over RPC", times["a memmap handle over RPC"]
    )
