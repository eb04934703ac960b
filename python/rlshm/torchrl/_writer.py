"""A TorchRL writer that stores rows in a table."""

import contextlib
import itertools
import os
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import samplers, writers

from .. import _core
from .._devices import on_host
from .._errors import SchemaError
from .._writer import Writer
from . import _slices
from ._changes import LABELS, refuse_change
from ._nesting import WIDTH_MARKER, marker, markers
from ._sampler import TableSampler
from ._storage import TableStorage

_NO_GRADIENTS = (
    "rlshm.torchrl stores rows without their gradients, so nothing flows back from a sample as it would in "
    "TorchRL: detach() the rows, or make them under torch.no_grad()"
)
_UNIFORM = samplers.RandomSampler, samplers.SamplerWithoutReplacement


def _end_episodes(writer: Writer, where: Any) -> None:
    for env in np.flatnonzero(where).tolist():
        # A table with no episodes refuses this, and its slices are then chosen from an outline.
        with contextlib.suppress(SchemaError):
            writer.end_episode(env)


class TableWriter(writers.Writer):  # type: ignore[misc]
    """A TorchRL writer that stores steps in a table, and starts an episode wherever the sampler sees one.

    As in TorchRL's buffers, the order of the calls is the order of the rows, whichever threads make them.
    """

    _storage: TableStorage
    sampler: TableSampler
    priority_key: Any

    def __init__(self, tracks_generations: bool = False) -> None:
        super().__init__()
        self.tracks_generations = tracks_generations
        self.uncounted = 0  # What write_count has beyond the table's own count, after a load or an empty().
        self._earlier: Any = None  # what each step's generation has from before an empty() or a load
        self.is_shared = self.reads_in_order = False
        self._made_in = os.getpid()
        self._fields: set[Any] = set()
        self._is_endless: bool | None = None
        self._writer: Writer | None = None
        self._plain_for: Any = None  # the sampler for which the last write's rows needed no change
        self._trajectory_key: Any = None  # that of the last write's trajectory ids, if it had any
        self._last: tuple[Any, Any] | None = None  # each environment's last trajectory id and done flag
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy one that is held

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__()) | {"_locks": {}, "_writer": None, "_plain_for": None}

    @property
    def _write_count(self) -> int:
        return self._storage.table.rows_written // self._storage.width + self.uncounted

    @property
    def _cursor(self) -> int:
        return self._storage.table.rows_written % self._storage.places // self._storage.width

    @property
    def interleaves(self) -> bool:
        """Whether the last write put several environments into a ring of one axis."""
        return self._storage.ndim == 1 and self._writer is not None and (self._writer.envs or 1) > 1

    def generations_of(self, index: Any) -> Any:
        """Returns how often each place was written before its present row, or -1 if it has none."""
        storage = self._storage
        index = torch.as_tensor(index[0] if isinstance(index, tuple) else index)
        if storage.ndim == 2 and index.ndim >= 2 and index.shape[-1] == 2:
            index = index[..., 0]
        if not self.tracks_generations:
            return torch.full_like(index, -1)
        ids = torch.as_tensor(storage.ids_at(on_host(index) * storage.width))
        laps = ids // storage.places
        if self._earlier is not None:
            laps = laps + self._earlier[ids % storage.places // storage.width]
        return torch.where((ids >= 0) & (ids < storage.table.rows_written), laps, -1)

    def _writes_by_step(self) -> Any:
        """Returns how often each step of the ring was written since the table was last empty."""
        storage = self._storage
        steps = storage.places // storage.width
        return (storage.table.rows_written // storage.width - 1 - torch.arange(steps)) // steps + 1

    def _generations(self) -> Any:
        return self._writes_by_step() - 1 + (0 if self._earlier is None else self._earlier)

    def outdate_generations(self) -> None:
        """Makes every generation that was given stale, before the table is emptied."""
        if self.tracks_generations and self._storage.table.rows_written:
            present = self._generations()
            self._earlier = torch.where(present < 0, 0, present + 2)

    def restore_generations(self, saved: Any) -> None:
        """Gives rows that were just loaded their saved generations, or later ones if they have moved."""
        if saved is None or not self._storage.table.rows_written:
            return
        writes = self._writes_by_step()
        if self._storage.axes is None or len(saved) != len(writes):
            self._earlier = torch.full_like(writes, int(saved.max()) + 1)
        else:
            self._earlier = saved.cpu() + 1 - writes

    def original(self) -> Any:
        """Returns a writer of TorchRL's with this one's state."""
        tracking = {"track_generations": True} if self.tracks_generations else {}
        original = writers.RoundRobinWriter(compilable=True, **tracking)
        original.load_state_dict(self.state_dict())
        return original

    def _learn_fields(self) -> bool:
        """Looks the table's fields up, and returns whether they are news."""
        layout = self._storage.layout(refresh=True)
        known, self._fields = self._fields, set() if layout is None else set(layout.keys(True, True))
        return known != self._fields

    def _as_stored(self, rows: Any, axes: int) -> Any:
        """Adapts rows to the table's fields, which may have one for priorities and may lack the markers."""
        if not self._fields:
            self._learn_fields()
        fields, key, storage = self._fields, self.priority_key, self._storage
        stored, added = rows.exclude(*LABELS), markers(rows, axes)
        if key in fields and key not in stored.keys(True):
            like = storage.layout().get(key)
            added[key] = like.new_zeros(*rows.shape[:axes], *like.shape[1:])
        elif fields and key not in fields and storage.table.alpha is not None:
            stored = stored.exclude(key)
        if storage.ndim == 2:
            if len(rows) > storage.max_size or (fields and len(rows) != storage.width):
                raise SchemaError(
                    f"with ndim=2, the table's rows do not divide among {len(rows)} environments"
                )
            added[WIDTH_MARKER] = marker(*rows.shape[:2], len(rows))
        if not added:
            return stored
        stored = stored.clone(False)
        stored.batch_size = rows.shape[:axes]
        kept = {path[0] if path[1:] == () else path: value for path, value in added.items()}
        return stored.update({path: value for path, value in kept.items() if not fields or path in fields})

    def _ends_at_done(self) -> bool:
        """Whether the table itself ends an episode at a done flag."""
        if self._is_endless is None:
            self._is_endless = self._storage.table.options.get("episode_end") in ([], {})
        return not self._is_endless

    def _starts(self, data: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
        """Returns the episode starts that the table misses, as [envs, time + 1], and the next `_last`."""

        def column(key: Any) -> Any:
            values = data.get(key, None)
            return None if values is None else on_host(values).reshape(*shape, -1)

        trajectory_keys, end_keys = _slices.boundary_keys(self.sampler.source)
        present = (key for key in trajectory_keys if key in (self._fields or data.keys(True)))
        self._trajectory_key = next(present, None)
        trajectories = None if self._trajectory_key is None else column(self._trajectory_key)
        if trajectories is None and end_keys == [_slices.DONE] and self._ends_at_done():
            return None, None
        starts, seen = np.zeros((2, shape[0], shape[1] + 1), bool)
        if (done := column(_slices.DONE)) is not None and self._ends_at_done():
            seen[:, 1:] = done.any(-1)
        last = None
        if trajectories is None:
            for ends in map(column, end_keys):
                starts[:, 1:] |= False if ends is None else ends.any(-1)
        else:
            before, seen[:, 0] = self._last or (trajectories[:, :1], False)
            starts[:, :-1] = (np.diff(trajectories, axis=1, prepend=before) != 0).any(-1)
            last = trajectories[:, -1:].copy(), seen[:, -1].copy()
            seen[:, -1] = False  # Only the next write shows whether the trajectory ends here.
        if self.sampler.is_slicing and (seen > starts).any() and self.sampler.table_has_settings():
            self._note_hidden_ends(shape[0])
        return starts > seen, last

    def _note_hidden_ends(self, envs: int) -> None:
        """Makes the sampler choose from an outline, since the table ends an episode that it would not."""
        interleaves = self._storage.ndim == 1 and envs > 1
        if interleaves or self.is_shared or self._made_in != os.getpid() or self.sampler.returns["n_step"]:
            raise SchemaError(
                "next.done is set where the sampler's traj_key or end_key shows no end, and the table "
                "would end the episode there: create the table with episode_end=()"
            )
        self.sampler.has_hidden_ends = True

    def write(self, data: Any, priority: Any) -> Any:
        """Stores steps with the batch size [time] or [envs, time], and returns their ids in that shape.

        With an `ndim`, further batch axes belong to each row. Without one, they are further environments.
        """
        axes = self._storage.axes or data.ndim
        shape = data.shape[:axes]
        if 0 in shape:
            return torch.zeros(shape, dtype=torch.int64)
        if axes > 2:
            data, priority = data.flatten(0, -2), None if priority is None else priority.flatten(0, -2)
        ids: list[Any] = []
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                try:
                    self._write_episodes(data, min(axes, 2), priority, ids)
                except SchemaError:
                    if ids or not self._learn_fields():  # Another writer may just have fixed the fields.
                        raise
                    self._write_episodes(data, min(axes, 2), priority, ids)
            except BaseException as error:
                if getattr(error, "ids", None) is not None:  # the ids of the piece that failed
                    ids.append(error.ids)  # type: ignore[attr-defined]
                if ids:
                    tried = torch.cat(ids, -1)
                    whole = torch.nn.functional.pad(tried, (0, shape[-1] - tried.shape[-1]), value=-1)
                    error.ids = whole.reshape(shape)  # type: ignore[attr-defined]
                raise
        written = torch.cat(ids, -1) if len(ids) > 1 else ids[0]
        return written.reshape(shape) if axes > 2 else written

    def write_plainly(self, data: Any) -> Any:
        """Stores steps of [time] that need no change, as the last ones did. Returns their ids, or None."""
        if self._plain_for is not self.sampler or (entries := _core.tensordict_unwrap(data, 1)) is None:
            return None
        for label in LABELS:
            entries.pop(label, None)
        with self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.Lock()):
            if (writer := self._writer) is None or writer.envs is not None:
                return None
            last = None
            if self._trajectory_key is not None and (last := self._last_if_no_cut(data)) is None:
                return None
            try:
                ids = writer.extend(entries)
            except SchemaError:  # `write` adapts the rows, or raises this again.
                return None
            self._last = last
            return ids

    def _last_if_no_cut(self, data: Any) -> tuple[Any, Any] | None:
        """Returns the next `_last` if the trajectory id changes only where `next.done` ends an episode."""
        try:
            trajectories, done = (
                data.get(self._trajectory_key).numpy(),
                data.get(_slices.DONE).numpy().ravel(),
            )
        except (AttributeError, KeyError, TypeError):  # An entry is missing, or is on a GPU.
            return None
        if self._last is None or trajectories.shape != done.shape or not len(done) or done.dtype != bool:
            return None
        starts_first = trajectories.item(0) != self._last[0].item(0)
        if starts_first and not self._last[1].item(0):
            return None
        if np.count_nonzero((trajectories[1:] != trajectories[:-1]) > done[:-1]):
            return None
        return trajectories[None, -1:, None].copy(), done[-1:].copy()

    def _write_episodes(self, rows: Any, axes: int, priority: Any, ids: list[Any]) -> None:
        """Writes in pieces, cut wherever an episode starts, and appends each piece's ids to `ids`."""
        data, envs, steps = (
            self._as_stored(rows, axes),
            len(rows) if axes == 2 else None,
            rows.shape[axes - 1],
        )
        if (envs or 1) > 1 and self._storage.ndim == 1:
            self._check_interleaving()
        if self._writer is None or self._writer.envs != envs:
            self._writer, self._last = self._storage.table.writer(envs), None
        writer, (starts, last) = self._writer, self._starts(data, (envs or 1, steps))
        entries = _core.tensordict_unwrap(data, axes)
        if entries is None and data.requires_grad:
            warnings.warn(_NO_GRADIENTS, stacklevel=1)
        is_plain = envs is None and entries is not None and self._takes_plain_rows()
        self._plain_for = self.sampler if is_plain else None
        if starts is None or not starts.any():
            ids.append(writer.extend(entries or data, priority=priority))
        else:
            cuts = [0, *(np.flatnonzero(starts[:, 1:-1].any(0)) + 1).tolist(), steps]
            for first, end in itertools.pairwise(cuts):
                _end_episodes(writer, starts[:, first])
                part = data if len(cuts) == 2 else data[..., first:end]
                ids.append(
                    writer.extend(part, priority=None if priority is None else priority[..., first:end])
                )
            _end_episodes(writer, starts[:, steps])
        self._last = last

    def _takes_plain_rows(self) -> bool:
        """Whether rows that have just the table's fields need no priority and no marker."""
        storage = self._storage
        is_uniform = type(self.sampler.source) in _UNIFORM and storage.table.alpha is None
        return storage.is_unmarked and is_uniform and self._ends_at_done()

    def _check_interleaving(self) -> None:
        sampler = self.sampler
        if self.reads_in_order or (
            sampler.is_slicing and not sampler.source.fragmented and not sampler.table_has_settings()
        ):
            raise SchemaError(
                "this sampler or sample_unit reads the ring in order, so [envs, time] needs ndim=2"
            )

    def end_episodes(self) -> None:
        """Makes the next rows start episodes."""
        if self._writer is not None:
            _end_episodes(self._writer, np.ones(self._writer.envs or 1))
        self._last = None

    def add(self, data: Any) -> Any:
        """Stores one step, and returns its index."""
        storage = self._storage
        axis = {None: -1, 1: 0, 2: 1}[storage.axes]
        index = storage.index_of(self.write(data.unsqueeze(axis), None).squeeze(axis))
        return index if index.ndim else int(index)

    def extend(self, data: Any) -> Any:
        """Stores steps, and returns their index. With `ndim=2`, time is the first axis here."""
        if self._storage.ndim == 1:
            return self._storage.index_of(self.write(data, None))
        return self._storage.index_of(self.write(data.transpose(0, 1), None).T.flatten())

    def write_at(self, index: Any, data: Any) -> None:
        """Raises SchemaError, since a table writes new rows only in order."""
        refuse_change("write_at()", "a table writes new rows only in order")

    def _empty(self, empty_write_count: bool = True) -> None:
        self.uncounted = 0 if empty_write_count else self._write_count
        self._last = None

    def state_dict(self) -> dict[str, Any]:
        """Returns the cursor and the count of writes, which follow from the table, and any generations."""
        state = {"_cursor": self._cursor, "_write_count": self._write_count}
        if self.tracks_generations and self._storage.table.rows_written:
            return state | {"_generation": self._generations()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the count of writes. The cursor must be the table's."""
        if state_dict["_cursor"] != self._cursor:
            raise SchemaError("a table's cursor cannot be moved: call load_state_dict() of the buffer")
        self.uncounted += state_dict.get("_write_count", self._write_count) - self._write_count

    def dumps(self, path: Any) -> None:
        """Saves what `state_dict` returns."""
        self.original().dumps(path)

    def loads(self, path: Any) -> None:
        """Loads what `dumps` saved, as `load_state_dict` does."""
        original = writers.RoundRobinWriter(compilable=True)
        original.loads(path)
        self.load_state_dict(original.state_dict())
