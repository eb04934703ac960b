"""A TorchRL storage over a table.

TorchRL indexes a ring by place. A row's place is its id modulo the number of places, so a number beyond the
places can only be an id. With `ndim=2` the ring is [time, envs], and an index is that number divided by the
number of environments, with the remainder.
"""

import functools
import math
import time
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict, unravel_key
from torchrl.data.replay_buffers import storages

from .. import _core
from .._description import table_options
from .._devices import on_host
from .._errors import Error, NotFound, SchemaError
from .._table import Table
from ._changes import (
    LABELS,
    differing_rows,
    field_like,
    is_within,
    leaves_of,
    path_of,
    read_fields,
    refuse_change,
)
from ._nesting import HOST, WIDTH_MARKER, as_tensordict, has_markers, spread

# An index that a sample gave has this attribute, which tells the ids of the ring's first lap from places.
_IS_IDS = "_rlshm_is_ids"
_LIMITS_AGE_S = 0.1


class EmptyStorage(Error, RuntimeError):
    """What TorchRL reports as a RuntimeError: there is nothing to read or to draw."""


class PrivateState(SchemaError, AttributeError):
    """A private attribute of TorchRL's has no counterpart. TorchRL probes for some with getattr()."""


def _refuse_saving(call: str) -> NoReturn:
    raise SchemaError(f"a table is saved with its priorities and episodes: call {call} of its own buffer")


def _as_numbers(index: Any) -> Any:
    """Returns an index as an array of integers, or None if it is of another kind."""
    if isinstance(index, int | np.integer | np.ndarray | torch.Tensor | list | range):
        numbers = on_host(index) if torch.is_tensor(index) else np.asarray(index)
        if numbers.dtype.kind in "iu" or not numbers.size:
            return numbers.astype(np.int64, copy=False)
    return None


def _axes_taken(part: Any) -> int:
    """Returns how many axes one part of an index selects along, which is several only for a mask."""
    is_mask = isinstance(part, np.ndarray | torch.Tensor) and part.dtype in (bool, torch.bool)
    return int(part.ndim) if is_mask else 1


class TableStorage(storages.TensorStorage):  # type: ignore[misc]
    """A TorchRL storage whose rows are a table's. `axes` is the buffer's `ndim`, which may be None."""

    # Otherwise a collector would write a row of its own, and then empty the buffer.
    initialized = True
    supports_conditional_update = False

    def __init__(self, table: Table, axes: int | None, device: Any) -> None:
        # The parent's __init__ wants tensors. With compilable=, TorchRL makes no lock between processes.
        storages.Storage.__init__(self, table.capacity, compilable=True)
        self.table, self.axes, self.ndim, self.sample_device = table, axes, axes or 1, device
        self.tensorclass: Any = None  # the class that was written, in which rows come back
        self.gives_ids = True
        self.boundary_keys: list[Any] = []  # those at which the writer has cut episodes for the sampler
        self.is_unmarked = False  # Whether the fields are known, and none of them is a marker.
        self._layout: Any = None
        self._limits: dict[str, Any] = {}
        self._limits_read_at = -math.inf
        self._revision = 0
        self._revised_at = 0  # The table's rows_written as of the last revision, or -1 after an empty().

    def __getstate__(self) -> dict[str, Any]:
        return dict(storages.Storage.__getstate__(self))

    def layout(self, refresh: bool = False) -> Any:
        """Returns a TensorDict of no rows with the table's fields, markers included, or None before any."""
        if self._layout is None or refresh:
            try:
                self._layout = TensorDict(dict(self.table.read([])))
            except NotFound:
                return None
            self.is_unmarked = not has_markers(self._layout)
        return self._layout

    def written_layout(self) -> Any:
        """Returns the layout, or raises TorchRL's error if nothing was written yet."""
        if (layout := self.layout()) is None:
            raise EmptyStorage("Cannot get elements out of a non-initialized storage.")
        return layout

    @functools.cached_property
    def mutable(self) -> list[str]:
        """The paths of the table's mutable fields and branches."""
        return list(table_options(self.table._capsule).get("mutable", ()))

    def limits(self) -> dict[str, Any]:
        """Returns the table's rate limits as of a moment ago, since asking takes a call to the supervisor."""
        if time.monotonic() - self._limits_read_at > _LIMITS_AGE_S:
            self._limits, self._limits_read_at = self.table.limits(), time.monotonic()
        return self._limits

    @property
    def width(self) -> int:
        """The number of rows in one step along the ring's first axis."""
        if self.ndim == 1 or (layout := self.layout()) is None:
            return 1
        if WIDTH_MARKER not in layout:
            raise SchemaError(
                f'ndim=2 needs a table that was written with it, and "{self.table.name}" was not'
            )
        return int(layout[WIDTH_MARKER].shape[1])

    @property
    def places(self) -> int:
        return int(self.max_size - self.max_size % self.width)

    def __len__(self) -> int:
        rows = len(self.table)
        return rows if self.ndim == 1 else rows - rows % self.width

    @property
    def shape(self) -> Any:
        return torch.Size([len(self)] if self.ndim == 1 else [len(self) // self.width, self.width])

    @property
    def _len(self) -> int:
        return len(self)

    @property
    def _total_shape(self) -> Any:
        return torch.Size([self.places // self.width, *self.shape[1:]])

    def _rand_given_ndim(self, batch_size: int) -> Any:
        index = tuple(torch.randint(size, (batch_size,), generator=self._rng) for size in self.shape)
        return index if self.ndim == 2 else index[0]

    def _content_leaves(self) -> list[Any]:
        return []  # No tensor of this process holds the rows, so none needs sharing.

    @property
    def _is_full(self) -> bool:
        return self.table.rows_written >= self.places

    @property
    def _last_cursor_index(self) -> int | None:
        written = self.table.rows_written
        if written > self.max_size > len(self.table) and self.ndim == 1:
            return int(self.ids_in_order(np.arange(len(self))).argmax())
        return (written - 1) % self.places // self.width if written else None

    @property
    def _mutation_revision(self) -> int:
        """The key of TorchRL's caches. Any process's writes since the last look count as one change.

        The caches are of episodes' bounds, and a change to a mutable flag or id leaves no sign.
        """
        if (written := self.table.rows_written) != self._revised_at or self._has_mutable_bounds():
            self._revised_at = written
            self._bump_mutation_revision()
        return self._revision

    def _has_mutable_bounds(self) -> bool:
        layout = self.layout() if self.mutable else None
        return layout is not None and any(
            is_within(key, self.mutable) and not leaf.is_floating_point() and leaf.shape[1:].numel() == 1
            for key, leaf in layout.items(True, True)
            if torch.is_tensor(leaf)
        )

    def _bump_mutation_revision(self) -> None:
        self._revision += 1

    @property
    def _storage(self) -> NoReturn:
        raise PrivateState("a storage's _storage is refused: no tensor holds the rows, so use buffer[:]")

    def ids_at(self, numbers: Any) -> Any:
        """Returns the id of the row at each place. Numbers that are no places stay as they are."""
        places, newest = self.places, self.table.rows_written - 1
        if newest < places:
            return numbers
        if type(numbers) is int:
            return newest - (newest - numbers) % places if 0 <= numbers < places else numbers
        return np.where((numbers >= 0) & (numbers < places), newest - (newest - numbers) % places, numbers)

    def ids_in_order(self, positions: Any) -> Any:
        """Returns the ids at positions among the stored rows, which leave out any place that has no row."""
        if self.ndim == 2 or len(self.table) >= min(self.table.rows_written, self.max_size):
            return self.ids_at(positions)
        stored = self.table.ids().numpy()
        if not len(stored):
            raise NotFound(f'table "{self.table.name}" has no rows')
        return stored[np.argsort(stored % self.max_size)].take(positions, mode="clip")

    def numbers_of(self, index: Any) -> Any:
        """Returns the id or place of each row that an index names."""
        if self.ndim == 1:
            return _as_numbers(index[0] if isinstance(index, tuple) else index)
        if isinstance(index, tuple):
            return _as_numbers(index[0]) * self.width + _as_numbers(index[1])
        pairs = _as_numbers(index)
        if (pairs.ndim < 2 and pairs.shape != (2,)) or pairs.shape[-1] != 2:
            raise SchemaError(f"with ndim=2, an index has the shape [..., 2], and not {list(pairs.shape)}")
        return pairs[..., 0] * self.width + pairs[..., 1]

    def ids_of(self, index: Any) -> Any:
        numbers = self.numbers_of(index)
        return numbers if getattr(index, _IS_IDS, False) else self.ids_at(numbers)

    def index_of(self, ids: Any) -> Any:
        """Returns the index of rows, as a tensor that has a last axis of 2 if `ndim` is 2."""
        if not self.gives_ids:
            return torch.where(ids < 0, ids, ids % self.max_size)
        index = ids if self.ndim == 1 else torch.stack([ids // self.width, ids % self.width], -1)
        setattr(index, _IS_IDS, True)
        return index

    def read(self, ids: Any) -> Any:
        """Returns rows as a TensorDict of the ids' shape, with their "index"."""
        batch = self.table.read(ids if ids.ndim <= 2 else ids.reshape(-1))
        data = self.as_rows(batch)
        return data if ids.ndim <= 2 else data.unflatten(0, ids.shape)

    def as_rows(self, batch: Any, device: Any = None) -> Any:
        """Returns a batch of the table as a TensorDict, with its "index"."""
        ids = batch.ids
        if self.is_unmarked and device is None and self.ndim == 1:
            batch["index"] = self.index_of(ids)
            if (data := _core.tensordict_wrap(batch, ids.shape, HOST)) is not None:
                return data
        return self.labelled(as_tensordict(batch, ids.shape, device), ids)

    def labelled(self, data: Any, ids: Any) -> Any:
        """Adds the "index" that TorchRL stores in each row, which transforms and views see."""
        index = self.index_of(ids) if self.ndim == 1 else ids // self.width
        if data.ndim == index.ndim and data.device.type == "cpu":
            return data._set_str("index", index, inplace=False, validated=True)
        return data.set("index", spread(index, data))

    def as_written(self, data: Any) -> Any:
        """Returns rows in the tensorclass that was written, if any."""
        if self.tensorclass is None:
            return data
        return self.tensorclass.from_tensordict(
            data.select(*self.tensorclass.__expected_keys__, strict=False)
        )

    def _ids_selected(self, index: Any) -> Any:
        if type(index) is int and self.ndim == 1 and -(rows := len(self)) <= index < rows:
            return self.ids_in_order(index + rows) if index < 0 else self.ids_at(index)
        parts = index if isinstance(index, tuple) else (index,)
        numbers = [_as_numbers(part) for part in parts]
        if len(parts) == self.ndim and all(each is not None for each in numbers):
            if self.ndim == 2:
                steps, envs = numbers[0], np.arange(self.width)[numbers[1]]
                return self._ids_of_numbers(
                    np.where(steps < 0, steps + self.shape[0], steps) * self.width + envs
                )
            if (numbers[0] >= 0).all():
                return self._ids_of_numbers(numbers[0])
            positions = np.where(numbers[0] < 0, numbers[0] + len(self), numbers[0])
            if not ((positions >= 0) & (positions < len(self))).all():
                raise IndexError(f"an index is out of bounds for {len(self)} rows")
            return self.ids_in_order(positions)
        if self.ndim == 1 and isinstance(index, slice):
            return self.ids_in_order(np.arange(*index.indices(len(self))))
        return self.ids_in_order(torch.arange(len(self)).view(self.shape)[index].numpy())

    def _ids_of_numbers(self, numbers: Any) -> Any:
        if ((numbers < 0) | (numbers >= self.table.rows_written)).any():
            raise IndexError(f"an index is out of bounds for {len(self)} rows")
        return self.ids_at(numbers)

    def get(self, index: Any) -> Any:
        """Returns a copy of the rows at the given places or ids, or of one field of all rows."""
        if isinstance(index, str) or (isinstance(index, tuple) and index and unravel_key(index)):
            return self.get(slice(None)).get(index)
        self.written_layout()
        return self.as_written(self.read(np.asarray(self._ids_selected(index))))

    def __iter__(self) -> Any:
        return (self.get(at - self.shape[0]) for at in range(self.shape[0]))

    def why_fixed(self, key: Any) -> str | None:
        """Returns why a field cannot change, or None if it can."""
        if not is_within(key, self.mutable):
            return f"{path_of(key)} is not in the table's mutable=, and other fields never change"
        if key in self.boundary_keys:
            return f"the sampler's episodes end by {path_of(key)}, and were fixed as the rows were written"
        return None

    def ids_to_change(self, index: Any) -> Any:
        """Returns the ids that an index selects. One that the buffer gave never means a later row."""
        self.written_layout()
        if self.ndim == 1 and getattr(index, _IS_IDS, False):
            return self.numbers_of(index)
        return np.asarray(self._ids_selected(index))

    def change(self, ids: Any, values: dict[Any, Any], call: str, may_be_late: bool = False) -> None:
        """Gives rows new values, which are broadcast, and skips rows that are gone.

        A field that cannot change may come with the values that it has, so that whole rows can be written
        back. Otherwise the call is refused, and nothing changes. With `may_be_late`, the ids are a
        caller's, which may date from before the table was cleared.
        """
        layout, columns = self.written_layout(), {}
        for key, given in values.items():
            like = field_like(layout, key, call)
            value = torch.as_tensor(given, dtype=like.dtype).detach()
            columns[key] = value.expand((*ids.shape, *like.shape[1:])).reshape(ids.size, *like.shape[1:])
        ids = ids.reshape(-1)
        if fixed := {key: reason for key in columns if (reason := self.why_fixed(key))}:
            is_stored, stored = read_fields(self.table, ids, fixed)
            for key, reason in fixed.items():
                if differing_rows(stored[key], columns.pop(key).cpu()[is_stored]).any():
                    refuse_change(call, reason)
        if columns and ids.size:
            tree = TensorDict(columns).to_dict()
            if self.table.update(ids, tree) < ids.size and not may_be_late:
                self.table.ids()  # After a clear, the table skips reused ids until it has listed its rows.
                self.table.update(ids, tree)
        self._bump_mutation_revision()

    def change_at(self, index: Any, values: dict[Any, Any], call: str) -> None:
        """Changes fields at an index, which may go on into the fields' own axes."""
        parts = index if isinstance(index, tuple) else (index,)
        is_plain = all(part is not ... and part is not None for part in parts)
        if is_plain and sum(_axes_taken(part) for part in parts) <= self.ndim:
            self.change(self.ids_to_change(index), values, call, hasattr(index, _IS_IDS))
            return
        ids = self.ids_to_change(slice(None)).reshape(-1)
        for key, value in values.items():
            like = field_like(self.layout(), key, call)
            is_stored, stored = read_fields(self.table, ids, [key])
            before = like.new_zeros(len(ids), *like.shape[1:])
            before[is_stored] = stored[key]
            after = before.clone()
            after.unflatten(0, (-1, self.width)[: self.ndim])[index] = (
                torch.as_tensor(value).to(like).detach()
            )
            is_changed = differing_rows(before, after).numpy()
            self.change(ids[is_changed], {key: after[is_changed]}, call)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Changes the mutable fields of stored rows, as `storage[cursor] = data`."""
        call = "assigning to rows"
        if set_cursor:
            refuse_change("set() with set_cursor=True", "only extend() and add() move a table's cursor")
        values = {key: value for key, value in leaves_of(data, call).items() if key not in LABELS}
        self.change(self.ids_to_change(cursor), values, call, hasattr(cursor, _IS_IDS))

    def flatten(self) -> Any:
        """Returns a storage of one axis. With `ndim=2`, it has a copy of the rows."""
        return self if self.ndim == 1 else storages.TensorStorage(self.get(slice(None)).flatten(0, 1))

    def contains(self, item: Any) -> Any:
        """Returns whether an index is within the stored rows."""
        return (item >= -self.shape[0]) & (item < self.shape[0])

    def _empty(self) -> None:
        self._revised_at = -1
        self.table.clear()

    def state_dict(self) -> dict[str, Any]:
        """Raises SchemaError, which names the buffer's call."""
        _refuse_saving("state_dict()")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises SchemaError, which names the buffer's call."""
        _refuse_saving("load_state_dict()")

    def dumps(self, path: Any) -> None:
        """Raises SchemaError, which names the buffer's call."""
        _refuse_saving("dumps()")

    def loads(self, path: Any) -> None:
        """Raises SchemaError, which names the buffer's call."""
        _refuse_saving("loads()")

    def register_save_hook(self, hook: Any) -> None:
        """Raises SchemaError, since a dump has the rows as they are."""
        raise SchemaError("register_save_hook() is refused: a dump has the table's rows as they are")

    def register_load_hook(self, hook: Any) -> None:
        """Raises SchemaError, since a dump is loaded as it is."""
        raise SchemaError("register_load_hook() is refused: a dump's rows are loaded as they are")

    def __repr__(self) -> str:
        return f"TableStorage({self.table!r}, ndim={self.axes})"
