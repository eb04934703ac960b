"""Starting a private supervisor, and asking any supervisor what it has."""

import json
import os
from pathlib import Path
from typing import Any, Self

from . import _core
from ._common import encode, encode_optional

EXECUTABLE = Path(_core.__file__).parent / "bin" / "rlshm"

_VARIABLE = "RLSHM_SOCKET"


def status(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> dict[str, Any]:
    """A supervisor's budget, counters and jobs, as `rlshm status --json` prints them."""
    return dict(json.loads(_core.status(encode_optional(socket, "socket="), timeout)))


def jobs(socket: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> list[str]:
    """The names of a supervisor's jobs."""
    return sorted(job["name"] for job in status(socket, timeout=timeout)["jobs"])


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
        """Stops it, which frees all its jobs, and puts $RLSHM_SOCKET back."""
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


def serve(state_dir: str | os.PathLike[str] | None = None, memory: int | str | None = None) -> Supervisor:
    """Starts a supervisor that ends when it is closed or this process ends.

    It sets $RLSHM_SOCKET, so this process and its children attach to it. `memory` is the most that its
    tables and weights may take, such as "8G"; the default is 80% of the machine or the cgroup.
    """
    size = None if memory is None else encode(str(memory), "memory=")
    return Supervisor(*_core.serve(os.fsencode(EXECUTABLE), encode_optional(state_dir, "state_dir="), size))
