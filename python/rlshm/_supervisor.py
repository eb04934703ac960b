"""Starting a private supervisor, and reading any supervisor's status."""

import json
import os
import weakref
from pathlib import Path
from typing import Any, Self

from . import _core
from ._common import encode, encode_as_text, encode_optional
from ._job import Job, attach

EXECUTABLE = Path(_core.__file__).parent / "bin" / "rlshm"

_SOCKET_VARIABLE = "RLSHM_SOCKET"


def status(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> dict[str, Any]:
    """Returns a supervisor's budget, counters and jobs, as `rlshm status --json` prints them."""
    return dict(json.loads(_core.status(encode_optional(socket, "socket="), timeout)))


def jobs(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> list[str]:
    """Returns the sorted names of a supervisor's jobs, both in memory and on disk."""
    found = status(socket, timeout=timeout)
    return sorted([*(job["name"] for job in found["jobs"]), *found["unloaded_jobs"]])


class Supervisor:
    """A private supervisor, which this process started with `serve`."""

    socket: str
    """The path of the supervisor's socket."""

    def __init__(self, capsule: Any, socket: str) -> None:
        self._capsule = capsule
        self._outer_socket = os.environ.get(_SOCKET_VARIABLE)
        self.socket = os.environ[_SOCKET_VARIABLE] = socket

    @property
    def pid(self) -> int:
        """The id of the process that serves now. It changes when the supervisor restarts."""
        return int(status(self.socket)["pid"])

    def close(self) -> None:
        """Stops the supervisor, and restores $RLSHM_SOCKET.

        A supervisor with a state directory first checkpoints its jobs.
        """
        capsule, self._capsule = self._capsule, None
        if capsule is None:
            return
        if os.environ.get(_SOCKET_VARIABLE) == self.socket:
            del os.environ[_SOCKET_VARIABLE]
            if self._outer_socket is not None:
                os.environ[_SOCKET_VARIABLE] = self._outer_socket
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
    """Starts a private supervisor, which ends when it is closed or this process ends.

    The call sets $RLSHM_SOCKET, so this process and its children attach to that supervisor. The arguments are
    the flags of `rlshm serve`: a size is like "8G", and a time is seconds or like "10m" or "never".
    """
    started = _core.serve(
        os.fsencode(EXECUTABLE),
        None if state_dir is None else os.path.expanduser(encode(state_dir, "state_dir=")),
        encode_as_text(memory, "memory="),
        encode_as_text(checkpoint_every, "checkpoint_every="),
        encode_as_text(unload_after, "unload_after="),
        encode_as_text(gpu_memory, "gpu_memory="),
    )
    return Supervisor(*started)


def private_job(owner: object) -> Job:
    """Attaches to a job at a new supervisor, which ends when `owner` is collected or this process ends."""
    capsule, socket = _core.serve(os.fsencode(EXECUTABLE), None, None, None, None, None)
    weakref.finalize(owner, _core.supervisor_stop, capsule)
    return attach("private", socket=socket)
