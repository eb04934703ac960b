"""Starting a private supervisor, and asking any supervisor what it has."""

import json
import os
import weakref
from pathlib import Path
from typing import Any, Self

from . import _core
from ._common import encode, encode_optional, spell
from ._job import Job, attach

EXECUTABLE = Path(_core.__file__).parent / "bin" / "rlshm"

_VARIABLE = "RLSHM_SOCKET"


def status(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> dict[str, Any]:
    """A supervisor's budget, counters and jobs, as `rlshm status --json` prints them."""
    return dict(json.loads(_core.status(encode_optional(socket, "socket="), timeout)))


def jobs(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> list[str]:
    """The names of a supervisor's jobs, in memory and on disk."""
    found = status(socket, timeout=timeout)
    return sorted([*(job["name"] for job in found["jobs"]), *found["unloaded_jobs"]])


class Supervisor:
    """A private supervisor. See `serve`."""

    socket: str

    def __init__(self, capsule: Any, socket: str) -> None:
        self._capsule = capsule
        self._outer_socket = os.environ.get(_VARIABLE)
        self.socket = os.environ[_VARIABLE] = socket

    @property
    def pid(self) -> int:
        """The process that serves now. It changes when the supervisor restarts."""
        return int(status(self.socket)["pid"])

    def close(self) -> None:
        """Stops it, and puts $RLSHM_SOCKET back. With a state directory it first checkpoints its jobs."""
        capsule, self._capsule = self._capsule, None
        if capsule is None:
            return
        if os.environ.get(_VARIABLE) == self.socket:
            del os.environ[_VARIABLE]
            if self._outer_socket is not None:
                os.environ[_VARIABLE] = self._outer_socket
        _core.supervisor_stop(capsule)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rlshm.Supervisor {self.socket!r}>"


def serve(
    state_dir: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    *,
    gpu_memory: int | str | None = None,
    checkpoint_every: float | str | None = None,
    unload_after: float | str | None = None,
) -> Supervisor:
    """Starts a supervisor that ends when it is closed or this process ends.

    It sets $RLSHM_SOCKET, so this process and its children attach to it. The arguments are the flags of
    `rlshm serve`: a size is like "8G", and a time is seconds or like "10m" or "never".
    """
    started = _core.serve(
        os.fsencode(EXECUTABLE),
        None if state_dir is None else os.path.expanduser(encode(state_dir, "state_dir=")),
        spell(memory, "memory="),
        spell(checkpoint_every, "checkpoint_every="),
        spell(unload_after, "unload_after="),
        spell(gpu_memory, "gpu_memory="),
    )
    return Supervisor(*started)


def private_job(owner: object) -> Job:
    """A job whose supervisor ends with `owner`, or with this process."""
    capsule, socket = _core.serve(os.fsencode(EXECUTABLE), None, None, None, None, None)
    weakref.finalize(owner, _core.supervisor_stop, capsule)
    return attach("private", socket=socket)
