"""Initializing a store from all the ranks that torchrun has started."""

import asyncio
import contextlib
import hashlib
import os
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from .._errors import SchemaError, SupervisorGone, Timeout
from . import _stores

__all__ = ["SPMDEnv", "initialize"]

_POLL_S = 0.01
_RENDEZVOUS_TIMEOUT = timedelta(seconds=120)


class _NoVariable(SchemaError, RuntimeError):
    pass


def _variable(name: str, default: object = None) -> str:
    if name not in os.environ and default is None:
        raise _NoVariable(f"initialize_spmd() needs ${name}, as torchrun sets it, or env=")
    return os.environ.get(name, str(default))


@dataclass(frozen=True)
class SPMDEnv:
    """A process's place among the ranks."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    master_addr: str
    master_port: int

    @property
    def num_hosts(self) -> int:
        """The number of machines."""
        return self.world_size // self.local_world_size

    @property
    def group_rank(self) -> int:
        """The number of this process's machine."""
        return self.rank // self.local_world_size

    @classmethod
    def from_env(cls, *, master_addr: str | None = None, master_port: int | None = None) -> Self:
        """Reads torchrun's variables. The arguments stand in for those that are not set."""
        rank, local_rank = int(_variable("RANK")), int(_variable("LOCAL_RANK"))
        sizes = int(_variable("WORLD_SIZE")), int(_variable("LOCAL_WORLD_SIZE"))
        address, port = _variable("MASTER_ADDR", master_addr), int(_variable("MASTER_PORT", master_port))
        return cls(rank, local_rank, *sizes, address, port)


def _follow_first_rank(name: str, link: Path, timeout: float) -> _stores.Store:
    """Attaches where the first rank has, which may be at a private supervisor that `link` leads to."""
    began = time.monotonic()
    while True:
        with contextlib.suppress(FileNotFoundError, SupervisorGone):
            _stores.attached[name] = store = _stores.Store(name, socket := os.readlink(link))
            os.environ["RLSHM_SOCKET"] = socket
            return store
        if time.monotonic() - began > timeout:
            raise Timeout(f"timed out after {timeout:g} s waiting for rank 0 to start a supervisor")
        time.sleep(_POLL_S)


def _join(name: str, env: SPMDEnv, timeout: float) -> None:
    # The link stands in for torchstore's rendezvous server, so that nothing listens on the network.
    digest = hashlib.sha256(repr((name, env.master_addr, env.master_port)).encode()).hexdigest()[:16]
    link = Path(tempfile.gettempdir(), f"rlshm-torchstore-{os.getuid()}-{digest}")
    try:
        if env.rank == 0:
            store = _stores.attach_or_serve(name)
            if _stores.started:
                link.unlink(missing_ok=True)
                link.symlink_to(_stores.started[-1].socket)
        else:
            try:
                store = _stores.store_named(name)
            except SupervisorGone:
                if "RLSHM_SOCKET" in os.environ:
                    raise
                store = _follow_first_rank(name, link, timeout)
        store.ranks = store.job.group(f"torchstore-{digest}", env.rank, env.world_size)
        store.ranks.barrier(timeout=timeout)
    finally:
        if env.rank == 0 and _stores.started:
            link.unlink(missing_ok=True)


async def initialize(
    strategy: Any = None,
    store_name: str = _stores.DEFAULT_TORCHSTORE_NAME,
    *,
    env: SPMDEnv | None = None,
    rendezvous_timeout: timedelta = _RENDEZVOUS_TIMEOUT,
    transport: str = "ipc",
    monarch_port: int = 26600,
) -> None:
    """Attaches every rank to one store, and waits for them all. Every rank must then call `shutdown` too.

    If no supervisor runs and $RLSHM_SOCKET is unset, rank 0 starts a private one. The ranks must be on one
    machine, where `strategy`, `transport` and `monarch_port` change no result.
    """
    env = env or SPMDEnv.from_env()
    if env.world_size != env.local_world_size:
        raise SchemaError(
            f"initialize_spmd() is for one machine, and only {env.local_world_size} of the ranks are here"
        )
    await asyncio.to_thread(_join, store_name, env, rendezvous_timeout.total_seconds())
