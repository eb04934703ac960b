"""Versions that are written entry by entry."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from . import _core
from ._cancelling import can_be_cancelled, check_cancelled
from ._convert import dtype_name, error_text
from ._errors import Error, SchemaError

# After an error, a rank waits this long for the others, which may be waiting for it in some other call.
_PATIENCE_S = 10.0
_PAIRS, _KEYS = (tuple, list), (str, int)


class Draft:
    """A version that is being written, which no reader sees yet. `Weights.publishing` returns one.

    Use it in `with`: a clean exit commits it, and an error leaves the weights as they were.
    """

    version: int | None
    """The version's number, once it is committed."""

    def __init__(
        self, capsule: object, untyped: set[Any], cleanup: contextlib.ExitStack, timeout: float | None
    ) -> None:
        self._capsule, self._untyped, self._cleanup, self._timeout = capsule, untyped, cleanup, timeout
        self.version = None

    def __setitem__(self, name: str, value: Any) -> None:
        """Copies a tensor, or a `Shard` or DTensor of it, into the version. The caller may then free it."""
        if self._untyped and name in self._untyped:
            dtype = dtype_name(getattr(getattr(value, "local", value), "dtype", "float32"))
            if dtype != "float32":
                raise SchemaError(
                    f"{name} is {dtype}, and like= has only its shape: give (shape, dtype) there, or dtype="
                )
        _core.draft_write(self._capsule, {name: value}, self._timeout)
        check_cancelled()

    def update(self, entries: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Copies each entry of a mapping, or each pair of a name and a tensor."""
        is_plain, write = not self._untyped and not can_be_cancelled(), _core.draft_write
        for entry in entries.items() if isinstance(entries, Mapping) else entries:
            if not isinstance(entry, _PAIRS) or len(entry) != 2 or not isinstance(entry[0], _KEYS):
                raise SchemaError(
                    f"a stream yields pairs of a name and a tensor, not a {type(entry).__name__}"
                )
            if is_plain:
                write(self._capsule, {entry[0]: entry[1]}, self._timeout)
            else:
                self[entry[0]] = entry[1]  # type: ignore[index]
            del entry  # The tensor is freed before the next one is made.
        check_cancelled()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        capsule, self._capsule = self._capsule, None
        with self._cleanup:
            if error is None:
                self.version = _core.draft_end(capsule, None, self._timeout)
                return
            limit = _PATIENCE_S if self._timeout is None else min(self._timeout, _PATIENCE_S)
            with contextlib.suppress(Error):
                _core.draft_end(capsule, error_text(error), limit if isinstance(error, Exception) else 0)

    def __repr__(self) -> str:
        state = "open" if self._capsule else f"version {self.version}" if self.version else "abandoned"
        return f"<rlshm.Draft: {state}>"
