"""Turning `fields=` and `future=` into the extension's objects, which are made once and then used again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._common import encode
from ._errors import SchemaError
from ._options import FieldName, field_path, field_paths

Fields = FieldName | Iterable[FieldName]
Future = Mapping[str, FieldName]
# (paths or None, (name, path) for each future field)
Request = tuple[tuple[bytes, ...] | None, tuple[tuple[bytes, bytes], ...]]
# SampleOptions, and then perhaps (selection or None, cross_episodes)
DrawOptions = tuple[Any, ...]

_NO_OPTIONS = (None, 0, 0.0, None, False, False, None)
_MOST_KEPT = 64


def _request(fields: Any, future: Any) -> Request:
    if future is not None and not (isinstance(future, Mapping) and all(isinstance(k, str) for k in future)):
        raise SchemaError(f'future= is a dict such as {{"goal": "achieved_goal"}}, not {future!r}')
    pairs = ((encode(name, "future="), field_path(path, "future=")) for name, path in (future or {}).items())
    return field_paths(fields, "fields="), tuple(pairs)


class Selections:
    """One object's selections, by the arguments that asked for them."""

    def __init__(self) -> None:
        self._made: dict[Any, object] = {}

    def one(self) -> object:
        """Returns one of the selections that were made, or None."""
        return next(iter(self._made.copy().values()), None)

    def find(
        self,
        make: Callable[[Any, Request, float | None], object],
        source: Any,
        fields: Any,
        future: Any,
        timeout: float | None,
    ) -> object:
        """Returns what `make` gives for these arguments, and calls it only the first time."""
        key: Any = None
        # The usual arguments serve as the key themselves, which saves encoding them on each call.
        if (fields is None or type(fields) is list) and (future is None or type(future) is dict):
            try:
                key = None if fields is None else tuple(fields), tuple(future.items()) if future else ()
                return self._made[key]
            except KeyError:
                pass
            except TypeError:
                key = None
        request = _request(fields, future)
        key = key or ("encoded", request)
        if (made := self._made.get(key)) is None:
            if len(self._made) >= _MOST_KEPT:
                self._made.clear()
            made = self._made[key] = make(source, request, timeout)
        return made


def extended(options: DrawOptions | None, selection: object, cross_episodes: bool = False) -> DrawOptions:
    return (*(options or _NO_OPTIONS), selection, cross_episodes)
