"""Writers, which give each environment a stream of episodes of its own."""

import weakref
from collections.abc import Callable
from typing import Any

from . import _core
from ._common import Closing, Openable, whole_number
from ._convert import log
from ._devices import is_on_gpu, on_host
from ._errors import Error, SchemaError

_ALL_ENVS = -1
_PLAIN_ROWS = 0
_LAST_FLUSH_S = 30


def _flush_at_end(capsule: Any) -> None:
    try:
        _core.writer_flush(capsule, _LAST_FLUSH_S)
    except Error as error:
        log(f"a writer was dropped, and its last rows may be lost: {error}".encode(errors="backslashreplace"))


class Writer(Closing):
    """A writer of rows to a table, with one stream of episodes or one for each of several environments.

    `Table.writer` returns one.
    """

    table: Any
    """The table that this writer writes to."""
    envs: int | None
    """The number of environments, or None if the writer has one stream of plain rows."""

    def __init__(self, table: Openable, envs: int | None) -> None:
        self.table = table
        self.envs = None if envs is None else whole_number(envs, "envs=", 1)
        self._capsule = _core.writer_open(table._capsule, self.envs or _PLAIN_ROWS)
        self._last_flush: weakref.finalize[[Any], Writer] | None = None

    def append(
        self,
        rows: Any,
        mask: Any = None,
        *,
        priority: Any = None,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Stores one step of every environment, as arrays of [envs, ...], and returns the rows' ids.

        Environments where `mask` is false are left out, and get the id -1. A writer without `envs` takes one
        row, as `Table.append` does. With `wait=False`, the call returns None as soon as the copy from the GPU
        is queued. The writer's next call then stores the rows, or raises their error and does nothing more.
        """
        if self.envs is None and mask is None and wait:
            return _core.table_append(self.table._capsule, self._open_capsule(), rows, priority, timeout)
        return self._write(False, rows, mask, priority, wait, timeout)

    def extend(
        self,
        rows: Any,
        mask: Any = None,
        *,
        priority: Any = None,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Stores several steps of every environment, as arrays of [envs, steps, ...], and returns the ids.

        `mask` and the result are [envs, steps]. A writer without `envs` takes rows as `Table.extend` does.
        `wait` is as for `append`.
        """
        return self._write(True, rows, mask, priority, wait, timeout)

    def flush(self, *, timeout: float | None = None) -> None:
        """Stores the rows of the last write with `wait=False`. After a Timeout, the writer still has them."""
        _core.writer_flush(self._capsule, timeout)

    def end_episode(self, env: int | None = None, *, timeout: float | None = None) -> None:
        """Starts a new episode with the next row of one environment or, by default, of all."""
        index = _ALL_ENVS if env is None else whole_number(env, "env=", 0)
        _core.end_episode(self.table._capsule, self._open_capsule(), index, timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Flushes and closes the writer. Dropping it does the same, but can only log an error."""
        if self._capsule is not None:
            self.flush(timeout=timeout)
        if self._last_flush:
            self._last_flush.detach()
        self._capsule = None

    def _open_capsule(self) -> Any:
        if self._capsule is None:  # To the extension, None means the table's own stream.
            raise Error("this writer object is closed")
        return self._capsule

    def _write(
        self, has_time: bool, rows: Any, mask: Any, priority: Any, wait: bool, timeout: float | None
    ) -> Any:
        if mask is not None:
            if self.envs is None:
                raise SchemaError("mask= leaves out environments, so it needs a writer with envs=")
            mask = mask if is_on_gpu(mask) else on_host(mask)
        if not wait and not self._last_flush:
            self._last_flush = weakref.finalize(self, _flush_at_end, self._open_capsule())
        table, envs = self.table, self.envs or _PLAIN_ROWS
        return _core.writer_write(
            table._capsule,
            self._capsule,
            envs,
            has_time,
            rows,
            mask,
            priority,
            table._is_torch,
            bool(wait),
            timeout,
        )

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Writer, (self.table, self.envs)

    def __repr__(self) -> str:
        streams = "one stream" if self.envs is None else f"{self.envs} environments"
        return f"<rlshm.Writer of {streams} to {self.table.handle!r}>"
