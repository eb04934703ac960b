"""Changing stored rows in place, which a table allows for the fields in its `mutable=`."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass, unravel_key

from .._errors import SchemaError
from .._table import Table

# The entries that sampling adds, which are not stored when a sample is written back.
LABELS = ("index", "priority_weight", "index_generation")


class _Unchangeable(SchemaError, RuntimeError):
    """TorchRL raises a RuntimeError for a change that a storage cannot make."""


class _NoField(SchemaError, KeyError):
    """TorchRL raises a KeyError for a key that the storage lacks."""


def refuse_change(call: str, reason: str) -> NoReturn:
    raise _Unchangeable(f"{call} is refused: {reason}")


def path_of(key: Any) -> str:
    return key if isinstance(key, str) else ".".join(key)


def is_within(key: Any, branches: Any) -> bool:
    return any(f"{path_of(key)}.".startswith(f"{branch}.") for branch in branches)


def leaves_of(data: Any, call: str) -> dict[Any, Any]:
    """Returns the values of a TensorDict, a tensorclass or nested dicts, by their keys."""
    if is_tensorclass(data):
        data = data.to_tensordict(retain_none=False)
    if not isinstance(data, TensorDictBase | Mapping):
        raise SchemaError(f"{call} takes a TensorDict, not a {type(data).__name__}")
    found: dict[Any, Any] = {}
    for key, value in data.items():
        if isinstance(value, TensorDictBase | Mapping):
            found |= {unravel_key((key, inner)): leaf for inner, leaf in leaves_of(value, call).items()}
        else:
            found[unravel_key(key)] = value
    return found


def field_like(layout: Any, key: Any, call: str) -> Any:
    """Returns a tensor of no rows with a field's type and shape."""
    if (like := layout.get(key, None)) is None:
        raise _NoField(f"{call} is refused: the table has no field {path_of(key)}, and cannot gain one")
    if not torch.is_tensor(like):
        refuse_change(call, f"{path_of(key)} is not a tensor")
    return like


def read_fields(table: Table, ids: Any, keys: Any) -> tuple[Any, Any]:
    """Returns which of the ids still have rows, and some fields of those rows."""
    batch = table._read_stored(ids, list(keys))
    is_stored = np.ones(len(ids), bool) if len(batch.ids) == len(ids) else np.isin(ids, batch.ids)
    return is_stored, TensorDict(dict(batch))


def differing_rows(one: Any, other: Any) -> Any:
    """Returns for each row whether two columns differ. A NaN equals a NaN."""
    return (~((one == other) | (one.isnan() & other.isnan())))[..., None].flatten(1).any(1)


class ConditionalRows:
    """What TorchRL's `update_if_present` needs of a storage.

    A place stands for the row that it had when this object was made, so a row that a writer puts there during
    the call never gets the patch.
    """

    supports_conditional_update = True
    CALL = "a conditional update by update_if_present()"

    def __init__(self, storage: Any) -> None:
        self._storage, self._newest = storage, storage.table.rows_written - 1

    def ids_at(self, coordinates: Any) -> Any:
        places = self._storage.numbers_of(tuple(coordinates))
        return self._newest - (self._newest - places) % self._storage.places

    def _conditional_patch_leaf(self, key: Any) -> "_Column":
        return _Column(self, self._storage, key)

    def _validate_conditional_patch(self, index: Any, patch: dict[Any, Any]) -> dict[Any, Any]:
        checked, count = {}, len(index)
        for key, given in patch.items():
            like, value = self._conditional_patch_leaf(key).like, torch.as_tensor(given)
            if value.dtype != like.dtype:
                raise ValueError(f"dtype mismatch for patch key {key}: {value.dtype} is not {like.dtype}")
            if value.numel() != count * like.shape[1:].numel():
                raise ValueError(
                    f"shape mismatch for patch key {key}: {list(value.shape)} is not {count} "
                    f"rows of {list(like.shape[1:])}"
                )
            checked[key] = value.detach().reshape(count, *like.shape[1:]).cpu()
        return checked

    def _apply_conditional_patch(self, index: Any, patch: dict[Any, Any]) -> None:
        self._storage.change(
            self.ids_at(index.view(len(index), -1).unbind(-1)), patch, self.CALL, may_be_late=True
        )


class _Column:
    """A mutable field, which is read only where it is indexed."""

    device = torch.device("cpu")

    def __init__(self, rows: ConditionalRows, storage: Any, key: Any) -> None:
        self.like = field_like(storage.written_layout(), key, rows.CALL)
        if reason := storage.why_fixed(key):
            refuse_change(rows.CALL, reason)
        self._rows, self._table, self._key = rows, storage.table, key
        self.shape = storage._total_shape + self.like.shape[1:]

    def __getitem__(self, coordinates: Any) -> Any:
        ids = self._rows.ids_at(coordinates)
        is_stored, found = read_fields(self._table, ids, [self._key])
        values = self.like.new_zeros(len(ids), *self.like.shape[1:])
        values[is_stored] = found[self._key]
        return values
