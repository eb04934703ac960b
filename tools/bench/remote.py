"""TorchRL's buffer in another process, reached over torch RPC on loopback."""

import multiprocessing
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import rpc

from .data import small_rows
from .peers import torchrl_buffer

_served: dict[str, Any] = {}


def _extend(name: str, batch: Any) -> None:
    _served[name].extend(batch)


def _sample(name: str, count: int) -> Any:
    return _served[name].sample(count)


def join_rpc(name: str, rank: int, directory: str) -> None:
    warnings.filterwarnings("ignore", module="torch.distributed|bench.remote")  # RPC is deprecated
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{directory}/store", num_worker_threads=2)
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(directory: str, capacity: int) -> None:
    rows = small_rows(capacity)
    _served.update(rows=torchrl_buffer(rows, capacity), slices=torchrl_buffer(rows, capacity, slices=4))
    join_rpc("buffer", 1, directory)
    rpc.shutdown()


class RemoteBuffer:
    """A TorchRL buffer of small rows in another process, reached over torch RPC."""

    def __init__(self, name: str) -> None:
        self.name = name

    def extend(self, batch: Any) -> None:
        rpc.rpc_sync("buffer", _extend, (self.name, batch))

    def sample(self, count: int) -> Any:
        return rpc.rpc_sync("buffer", _sample, (self.name, count))


@contextmanager
def remote_buffers(capacity: int) -> Iterator[tuple[RemoteBuffer, RemoteBuffer]]:
    """Yields two remote buffers: one that samples rows, and one that samples four slices."""
    with tempfile.TemporaryDirectory() as directory:
        server = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(directory, capacity), daemon=True
        )
        server.start()
        join_rpc("trainer", 0, directory)
        try:
            yield RemoteBuffer("rows"), RemoteBuffer("slices")
        finally:
            rpc.shutdown()
            server.join()
