"""Showing a table's field as the array that Stable-Baselines3's own buffer would have."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._errors import SchemaError


class RingArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A read-only array of [buffer_size, n_envs, ...], which reads only the steps that an index selects.

    `read` gives the values at a list of steps. `write`, if any, takes an index and a value, and returns
    whether it could store that value.
    """

    def __init__(
        self,
        name: str,
        steps: int,
        read: Callable[[Any], Any],
        write: Callable[[Any, Any], bool] | None = None,
    ) -> None:
        self._name, self._read, self._write = name, read, write
        empty = read(np.zeros(0, np.int64))
        self.shape, self.dtype, self.ndim = (steps, *empty.shape[1:]), empty.dtype, empty.ndim

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, slice):
            steps, first = np.arange(*first.indices(len(self))), slice(None)
        elif np.asarray(first).dtype.kind in "iu":
            wanted = np.asarray(first, np.int64)
            if ((wanted < -len(self)) | (wanted >= len(self))).any():
                raise IndexError(f"{self._name} has {len(self)} steps, and the index is outside them")
            steps = wanted.ravel() % len(self)
            first = np.arange(wanted.size).reshape(wanted.shape) if wanted.ndim else 0
        else:
            steps = np.arange(len(self))
        values = self._read(steps)
        values.flags.writeable = False  # An assignment to this copy would be lost.
        return values[(first, *rest)]

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._write is None or not self._write(index, value):
            raise SchemaError(f"{self._name} cannot be assigned to, since a table's rows never change")

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self[:], dtype, copy=True) if copy else np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, RingArray) for each in options.get("out", ())):
            raise SchemaError(f"{self._name} cannot be changed in place, since a table's rows never change")
        arrays = (each[:] if isinstance(each, RingArray) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self[:],)

    def __repr__(self) -> str:
        return repr(self[:])
