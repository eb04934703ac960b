"""Stacking a lease's samples into one tree."""

import itertools
import numbers
import sys
from typing import Any

import numpy as np

from ._common import TORCH_FRAMEWORKS, Framework, only_tensors, to_tensordict
from ._errors import SchemaError
from ._jax import jax_array, jax_numbers, narrowing
from ._named import sequence_like
from ._results import Batch
from ._types import registration_of

_NUMBERS = (numbers.Real, np.bool_)


def _is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and all(issubclass(kind, _NUMBERS) for kind in set(map(type, value)))


def _exact_array(values: list[Any]) -> Any:
    """Returns numbers as an array, or None if no type holds them all. NumPy would round large integers."""
    array = np.array(values)
    if array.dtype.hasobject:
        return None
    if array.dtype.kind != "f" or not (np.abs(array) >= np.float64(2**53)).any():
        return array
    integers = [int(each) for each in values if isinstance(each, numbers.Integral)]
    if len(integers) == len(values):
        return np.array(integers, np.uint64) if min(integers) >= 0 else None
    return array if all(float(each) == each for each in integers) else None


class Stack:
    """The samples of some groups as one tree. See `Lease.batch`."""

    def __init__(self, groups: list[Any], size: int, framework: Framework) -> None:
        """`groups` is a list of `Rollouts`."""
        self._is_torch, self._is_jax, self._size = framework in TORCH_FRAMEWORKS, framework == "jax", size
        self._lead = (len(groups),) if size == 1 else (len(groups), size)
        self._rows = len(groups) * size
        self._names = [group.name for group in groups]
        self._places = [
            number * size + index for number, group in enumerate(groups) for index in group.indexes
        ]
        self.lengths: dict[str, Any] = {}
        self.shapes: dict[str, Any] = {}
        self.mask = self._placed(np.ones(len(self._places), bool))
        samples = [sample for group in groups for sample in group.samples]
        self.batch = self._node("", samples) if samples else {}
        if framework == "tensordict" and isinstance(self.batch, dict) and only_tensors(self.batch):
            self.batch = to_tensordict(self.batch, self._lead)
        elif isinstance(self.batch, dict):
            self.batch = Batch(self.batch)
            self.batch.lengths, self.batch.mask = self.lengths, self.mask

    def _node(self, path: str, values: list[Any]) -> Any:
        first, dot = values[0], "." * bool(path)
        is_one_type = len(set(map(type, values))) == 1
        if is_one_type and (found := registration_of(first)) and found.by_fields:
            return self._node(path, [found.to_tree(each) for each in values])
        if isinstance(first, dict):
            self._check_keys(path, values)
            return {key: self._node(f"{path}{dot}{key}", [each[key] for each in values]) for key in first}
        if any(map(_is_array, values)):
            stacked = self._arrays(path, values)
            return jax_array(self._unnarrowed(path, stacked)) if self._is_jax else stacked
        if all(isinstance(each, _NUMBERS) for each in values):
            if self._is_jax and isinstance(first, np.generic):
                self._unnarrowed(path, first)
            array = _exact_array(values)
            return self._others(values) if array is None else self._placed(array)
        if all(map(_is_list_of_numbers, values)):
            return self._lists(path, values)
        if is_one_type and isinstance(first, tuple) and len(set(map(len, values))) == 1:
            columns = enumerate(zip(*values, strict=True))
            return sequence_like(first, (self._node(f"{path}{dot}{i}", list(each)) for i, each in columns))
        return self._others(values)

    def _lists(self, path: str, values: list[list[Any]]) -> Any:
        joined = list(itertools.chain.from_iterable(values))
        if (array := _exact_array(joined) if joined else np.zeros(0, np.int64)) is None:
            return self._others(values)
        ends = itertools.accumulate(map(len, values), initial=0)
        return self._own(self._arrays(path, [array[first:end] for first, end in itertools.pairwise(ends)]))

    def _sample_name(self, number: int) -> str:
        group, index = divmod(self._places[number], self._size)
        return f"index {index} of " * (self._size > 1) + f'group "{self._names[group]}"'

    def _check_keys(self, path: str, values: list[Any]) -> None:
        keys = values[0].keys()
        for number, each in enumerate(values):
            if not isinstance(each, dict) or each.keys() != keys:
                odd = sorted(map(repr, keys ^ each.keys())) if isinstance(each, dict) else ["any key"]
                where = f" in {path}" if path else ""
                raise SchemaError(
                    f"{self._sample_name(0)} and {self._sample_name(number)} cannot be stacked: "
                    f"only one has {odd[0]}{where}"
                )

    @staticmethod
    def _unnarrowed(path: str, array: Any) -> Any:
        if problem := narrowing(array.dtype):
            raise SchemaError(f"{f'field {path}' if path else 'each sample'} {problem}")
        return array

    def _own(self, array: Any) -> Any:
        """Returns a NumPy array of numbers as one of the framework's."""
        if self._is_jax:
            return jax_numbers(array)
        return sys.modules["torch"].from_numpy(array) if self._is_torch else array

    def _placed(self, given: Any) -> Any:
        """Takes an array with a row for each sample, and puts zeros where samples are missing."""
        stacked = np.zeros((self._rows, *given.shape[1:]), given.dtype)
        stacked[self._places] = given
        return self._own(stacked.reshape(self._lead + given.shape[1:]))

    def _others(self, values: list[Any]) -> list[Any]:
        rows = [None] * self._rows
        for place, value in zip(self._places, values, strict=True):
            rows[place] = value
        return (
            rows
            if self._size == 1
            else [rows[at : at + self._size] for at in range(0, self._rows, self._size)]
        )

    def _arrays(self, path: str, values: list[Any]) -> Any:
        kinds = [(each.dtype, each.ndim) if _is_array(each) else type(each).__name__ for each in values]
        if len(set(kinds)) > 1:
            odd = next(number for number, kind in enumerate(kinds) if kind != kinds[0])
            first, other = (
                k if isinstance(k, str) else f"{k[0]} with {k[1]} axes" for k in (kinds[0], kinds[odd])
            )
            raise SchemaError(
                f"{path or 'the samples'} cannot be stacked: {self._sample_name(0)} has {first}, "
                f"and {self._sample_name(odd)} {other}"
            )
        library = np if isinstance(values[0], np.ndarray) else sys.modules["torch"]
        shapes = {tuple(each.shape) for each in values}
        shape = tuple(map(max, zip(*shapes, strict=True)))
        if shape:
            own_shapes = np.array([each.shape for each in values], np.int64)
            self.lengths[path], self.shapes[path] = self._placed(own_shapes[:, 0]), self._placed(own_shapes)
        if len(shapes) == 1 and len(values) == self._rows:
            return library.stack(values).reshape(*self._lead, *shape)
        padded = (self._rows, *shape)
        stacked = np.zeros(padded, values[0].dtype) if library is np else values[0].new_zeros(padded)
        for place, each in zip(self._places, values, strict=True):
            corner: Any = (place, *map(slice, each.shape))
            stacked[corner] = each
        return stacked.reshape(*self._lead, *shape)
