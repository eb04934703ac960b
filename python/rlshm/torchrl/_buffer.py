"""TorchRL's replay buffer, over a table."""

import functools
import os
import threading
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass, unravel_key
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers import writers
from torchrl.data.replay_buffers.utils import pin_memory_output

from .. import _job
from .._errors import SchemaError
from .._options import FieldName, field_paths
from .._table import Table
from ._changes import LABELS, ConditionalRows, is_within, leaves_of, path_of, refuse_change
from ._drawing import POLL_S
from ._nesting import spread
from ._priorities import is_prioritized
from ._ranked import RankedWriter
from ._sampler import TableSampler
from ._shortcuts import ShortcutBuffer, unchanged
from ._storage import TableStorage
from ._writer import TableWriter

_REDUCTIONS = {
    "max": torch.amax,
    "min": torch.amin,
    "mean": torch.mean,
    "sum": torch.sum,
    "median": lambda values, axis: values.median(axis).values,
}
# TorchRL's keywords that cannot be followed, each with the reason.
_REFUSED = {
    "storage": "pass a table first, to hold the rows, and the storage's ndim= and device= as keywords",
    "checkpointer": "a dump has the table's rows as they are",
    "consume_after_n_samples": "a table's rows leave only by being overwritten",
}


def _table_writer(writer: Any) -> TableWriter:
    writer = writer() if callable(writer) and not isinstance(writer, writers.Writer) else writer
    if writer is None or type(writer) in (writers.RoundRobinWriter, writers.TensorDictRoundRobinWriter):
        return TableWriter(getattr(writer, "tracks_generations", False))
    if type(writer) is writers.TensorDictMaxValueWriter:
        return RankedWriter(writer)
    raise SchemaError(
        f"writer= is a round-robin writer or a TensorDictMaxValueWriter, not a {type(writer).__name__}"
    )


class ReplayBuffer(ShortcutBuffer):
    """A TorchRL `TensorDictReplayBuffer` that keeps its rows in a table, so any process can use it.

    The table takes the place of `storage`, and `ndim` and `device` are the storage's keywords. Without
    `ndim`, each step of `[time]` or `[envs, time]` is a row. `n_step`, `gamma` and `reward` are as for
    `Table.sample`, and put the discounts under "gamma". `wait` is the default of `sample`'s. `mutable`
    names the fields that the program will change in place, which must be in the table's `mutable=`. The other
    keywords are TorchRL's. A sample has its row ids under "index".
    """

    table: Table
    """The table that holds the buffer's rows."""

    def __init__(
        self,
        table: Table | None = None,
        *,
        sampler: Any = None,
        writer: Any = None,
        ndim: int | None = None,
        device: Any = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        wait: bool = True,
        mutable: Iterable[FieldName] | None = None,
        priority_key: Any = "td_error",
        collate_fn: Any = None,
        **options: Any,
    ) -> None:
        for keyword, reason in _REFUSED.items():
            if options.pop(keyword, None) is not None:
                raise SchemaError(f"{keyword}= is refused: {reason}")
        if table is None:
            raise SchemaError("the default ListStorage is refused: pass a table, from job.table(), first")
        if not isinstance(table, Table):
            raise SchemaError(
                f"the first argument is a table, from job.table(), not a {type(table).__name__}"
            )
        if ndim not in (None, 1, 2):
            raise SchemaError(f"ndim= is 1, 2 or None, not {ndim!r}")
        if options.get("dim_extend") not in {None: (None,), 1: (None, 0, 1), 2: (None, 0, 1)}[ndim]:
            raise SchemaError("dim_extend= is 0 or 1, and needs ndim=")
        self.table = _job.reopen(table, "torch")
        self._waits, self._call = wait, threading.local()
        storage = TableStorage(self.table, ndim, device)
        writer = _table_writer(writer)
        writer.sampler = TableSampler(sampler, storage, {"n_step": n_step, "gamma": gamma, "reward": reward})
        for path in field_paths(mutable, "mutable=") or ():
            if why := storage.why_fixed(unravel_key(tuple(path.decode().split(".")))):
                raise SchemaError(f"mutable= is refused: {why}")
        writer.reads_in_order = options.get("sample_unit") is not None
        self._init_writer = writer
        super().__init__(
            storage=storage,
            sampler=writer.sampler,
            writer=writer,
            collate_fn=collate_fn or unchanged,
            priority_key=priority_key,
            **options,
        )
        self._is_compilable = bool(options.get("compilable"))
        self._hide_from_compiler()

    @classmethod
    def _ServiceClass(cls, service_backend: str, *_: Any, **__: Any) -> None:
        raise SchemaError(
            f"service_backend={service_backend!r} is refused: any process uses the table directly"
        )

    @classmethod
    def as_remote(cls, remote_config: Any = None) -> None:
        """Raises SchemaError, since a table needs no Ray actor."""
        raise SchemaError("as_remote() is refused: any process uses the table directly")

    def _hide_from_compiler(self) -> None:
        """Makes compiled code leave its graph for the calls that reach the table."""
        for name in ("add", "extend", "sample", "update_priority") if self._is_compilable else ():
            setattr(self, name, torch.compiler.disable(functools.partial(getattr(type(self), name), self)))

    @property
    def _table_writer(self) -> TableWriter:
        """The writer, also while `delayed_init` puts TorchRL's own setup off."""
        writer: TableWriter = self._init_writer or self._writer
        return writer

    @property
    def device(self) -> Any:
        """The device that samples are copied to, or None for the host."""
        return self._table_writer.sampler._storage.sample_device

    @device.setter
    def device(self, device: Any) -> None:
        self._table_writer.sampler._storage.sample_device = device

    @property
    def priority_key(self) -> Any:
        """The entry from which rows get their priorities."""
        return self._table_writer.priority_key

    @priority_key.setter
    def priority_key(self, key: Any) -> None:
        self._table_writer.priority_key = unravel_key(key)

    @property
    def prioritized_sampler(self) -> Any:
        """The sampler, as in a `TensorDictPrioritizedReplayBuffer`. Other buffers lack this attribute."""
        if not is_prioritized(self.sampler.source):
            raise AttributeError("prioritized_sampler needs a prioritized sampler=, or a table with alpha=")
        return self.sampler

    @property
    def _prioritized_sampler_write_count(self) -> int:
        """The number of writes that the priorities account for: all, since a row is stored with its own."""
        return int(self.write_count)

    def _initialize_prioritized_sampler(self) -> None:
        """Does nothing, since rows that the table has already keep their priorities."""

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        for name in "_call", "_readiness_condition", "add", "extend", "sample", "update_priority":
            state.pop(name, None)
        # For a shared buffer, TorchRL would make locks between processes.
        return state | {"shared": False, "is_shared": self.shared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_shared = state.pop("is_shared")
        super().__setstate__(state)
        self.shared, self._call = is_shared, threading.local()
        self._hide_from_compiler()

    def share(self, shared: bool = True) -> Self:
        """Marks the buffer as shared between processes, as its rows always are, and returns it.

        TorchRL's own locks stay private to each process, so that no process can die holding a shared one.
        """
        super().share(False)
        self.shared = self._table_writer.is_shared = shared
        if shared and self.initialized:
            self._share_replay_buffer_transform()
        return self

    def set_sampler(self, sampler: Any) -> Any:
        """Draws as `sampler` would from now on, and returns the previous sampler."""
        previous = self.sampler
        source = sampler.source if isinstance(sampler, TableSampler) else sampler
        self._sampler = self._writer.sampler = TableSampler(source, self._storage, previous.returns)
        self._sampler._rng = self._rng
        return previous.source

    def set_writer(self, writer: Any) -> Any:
        """Writes as `writer` would from now on, and returns the previous writer."""
        previous = self.writer
        writer = writer if isinstance(writer, TableWriter) else _table_writer(writer)
        for name in "sampler", "priority_key", "is_shared", "reads_in_order":
            setattr(writer, name, getattr(previous, name))
        self._storage.gives_ids = True
        super().set_writer(writer)
        return previous

    def set_storage(self, storage: Any, collate_fn: Any = None) -> None:
        """Raises SchemaError, since the table holds the rows."""
        raise SchemaError("set_storage() is refused: make another buffer for another table")

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes the table's rows, for every process."""
        self.writer.outdate_generations()
        super().empty(empty_write_count)

    def __setitem__(self, index: Any, value: Any) -> None:
        call, storage = "assigning to rows", self.storage
        if isinstance(index, str) or (isinstance(index, tuple) and unravel_key(index)):
            refuse_change("assigning to a key", "TorchRL may change only a view with it, so use set_()")
        if isinstance(index, tuple) and len(index) > 1:
            if len(self.transform):
                refuse_change("assigning to several axes", "TorchRL would skip the transform's inverse")
            ids = torch.from_numpy(storage.ids_to_change(slice(None))).transpose(0, self._dim_extend)[index]
            values = {key: each for key, each in leaves_of(value, call).items() if key not in LABELS}
            storage.change(ids.numpy(), values, call)
        elif storage.ndim == 1 and not self._dim_extend and torch.is_tensor(index):
            storage[index] = self._inverted(value)  # The parent would lose the mark of a sample's index.
        else:
            super().__setitem__(index, value)

    def set_(self, key: Any, value: Any) -> Self:
        """Changes a mutable field of all rows."""
        self.storage.change_at(slice(None), leaves_of({key: value}, "set_()"), "set_()")
        return self

    def set_at_(self, key: Any, value: Any, index: Any) -> Self:
        """Changes a mutable field at an index."""
        self.storage.change_at(index, leaves_of({key: value}, "set_at_()"), "set_at_()")
        return self

    def update_(self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None) -> Self:
        """Changes mutable fields of all rows. Keys that the rows lack are skipped, if any key is a field."""
        storage, values = self.storage, leaves_of(input_dict_or_td, "update_()")
        if keys_to_update is not None:
            branches = [path_of(unravel_key(key)) for key in keys_to_update]
            values = {key: each for key, each in values.items() if is_within(key, branches)}
        fields = {*storage.written_layout().keys(True, True)}
        values = {key: each for key, each in values.items() if key not in LABELS}
        known = {key: each for key, each in values.items() if key in fields}
        storage.change_at(slice(None), known or values, "update_()")
        return self

    def write_all(self, data: Any, end: int | None = None) -> None:
        """Changes the mutable fields of the first rows, as `buffer[:end] = data` does."""
        try:
            super().write_all(data, end)
        except SchemaError as error:
            raise type(error)(f"write_all(): {error.args[0]}") from None

    def _check_conditional(self, call: str, version_key: Any) -> None:
        call = f"a conditional update by {call}"
        if not self.storage.mutable:
            refuse_change(call, "the table has no mutable=, and other fields never change")
        if not self._writer.tracks_generations:
            refuse_change(call, "the writer needs track_generations=True")
        if version_key is not None and self._writer._made_in != os.getpid():
            refuse_change(call, "version_key= is compared only in the process that made the buffer")

    def update_if_present(
        self,
        *,
        index: Any,
        generation: Any,
        patch: Any,
        version_key: Any = None,
        version: Any = None,
        require_newer: bool = False,
    ) -> Any:
        """Changes mutable fields of the rows that still have these generations, and says which those were."""
        self._check_conditional("update_if_present()", version_key)
        storage, index = self.storage, torch.as_tensor(index, dtype=torch.int64).cpu()
        if (index.shape[1:] or (1,)) != (storage.ndim,):
            raise SchemaError(f"update_if_present() takes an index of the shape [rows, {storage.ndim}]")
        places = torch.atleast_1d(index).clone()
        steps = places if places.ndim == 1 else places[:, 0]
        is_written = (steps >= 0) & (steps < storage.table.rows_written // storage.width)
        steps.copy_(torch.where(is_written, steps % (storage.places // storage.width), -1))
        if storage.ndim == 2:
            places[:, 1] = torch.arange(storage.width)[places[:, 1]]
        # TorchRL's own method checks the arguments and compares the generations and versions.
        parts = SimpleNamespace(
            _storage=ConditionalRows(storage),
            _writer=self._writer,
            _replay_lock=self._replay_lock,
            _write_lock=self._write_lock,
        )
        versions = {"version_key": version_key, "version": version, "require_newer": require_newer}
        return TensorDictReplayBuffer.update_if_present(
            parts, index=places, generation=generation, patch=patch, **versions
        )

    def submit_update_if_present(
        self,
        *,
        index: Any,
        generation: Any,
        patch: Any,
        version_key: Any = None,
        version: Any = None,
        require_newer: bool = False,
    ) -> Any:
        """Runs `update_if_present` in a thread, and returns a future of its result."""
        self._check_conditional("submit_update_if_present()", version_key)
        versions = {"version_key": version_key, "version": version, "require_newer": require_newer}
        return super().submit_update_if_present(index=index, generation=generation, patch=patch, **versions)

    def _conditional_update_device(self) -> Any:
        return torch.device("cpu")

    def query(self, predicate: Any = None, *, trajectory_key: Any = None) -> Any:
        """Returns copies of the stored trajectories that satisfy `predicate`."""
        if self.writer.interleaves:
            raise SchemaError("query() reads the ring in order, so [envs, time] needs ndim=2")
        return super().query(predicate, trajectory_key=trajectory_key)

    def _priorities_of(self, data: Any, axes: int) -> Any:
        """Returns one priority for each entry along the first `axes` batch axes, or None."""
        values = None if self.table.alpha is None else data.get(self.priority_key, None)
        if values is None or values.ndim == axes:
            return values
        reduce: Any = _REDUCTIONS[getattr(self._sampler.source, "reduction", "max")]
        return reduce(values.detach().flatten(axes).double(), -1)

    def _as_tensordict(self, data: Any, call: str) -> Any:
        if is_tensorclass(data):
            self.storage.tensorclass = type(data)
            data = data.to_tensordict(retain_none=False)
        if not isinstance(data, TensorDictBase):
            raise SchemaError(f"{call} only accepts TensorDictBase subclasses, not a {type(data).__name__}")
        return data

    def _write(self, rows: Any, update_priority: bool = True) -> Any:
        rows = rows if type(rows) is TensorDict else rows.contiguous()
        priorities = self._priorities_of(rows, self._storage.axes or rows.ndim) if update_priority else None
        return self._writer.write(rows, priorities)

    def _inverted(self, data: Any) -> Any:
        if not len(self.transform):
            return data
        with _set_dispatch_td_nn_modules(True):
            return self._transform.inv(data)

    def _nothing_written(self) -> Any:
        return torch.zeros((0, self._storage.ndim) if self._storage.axes else 0, dtype=torch.int64)

    def add(self, data: Any) -> Any:
        """Stores one step, and returns its id. A step of several environments gives the ids of its rows."""
        step, storage = self._as_tensordict(data, "add()"), self.storage
        if storage.axes is None and step.ndim and "time" in step.names:
            raise SchemaError('add() takes one step, and this has a "time" axis: use extend(), or ndim=1')
        if storage.axes is None:
            rows = self._inverted(step.unsqueeze(-1))
        else:
            rows = None if (step := self._inverted(step)) is None else step.unsqueeze(storage.axes - 1)
        if rows is None:
            return self._nothing_written()
        ids = self._write(rows)
        ids = ids.squeeze(-1) if ids.shape[-1] == 1 else ids
        if not storage.gives_ids and ids < 0:
            return None
        index = storage.index_of(ids)
        if ids.shape == step.shape[: ids.ndim] and not step.is_locked:
            step.set("index", spread(index, step) if storage.ndim == 1 else index)
        return index if index.ndim else int(index)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Stores several steps, and returns their ids."""
        if (index := self._extend_plainly(tensordicts)) is not None:
            return index
        data, storage = self._as_tensordict(tensordicts, "extend()"), self.storage
        if data.ndim < max(storage.ndim, self._dim_extend + 1):
            raise SchemaError(
                f"extend() needs a batch axis of time, and the batch size is {list(data.shape)}"
            )
        if (rows := self._inverted(data)) is None:
            return self._nothing_written()
        is_in_order = self._dim_extend == storage.ndim - 1
        ids = self._write(rows if is_in_order else rows.transpose(0, 1), update_priority is not False)
        index, labelled = storage.index_of(ids), rows if storage.axes else data
        if (ids if is_in_order else ids.t()).shape == labelled.shape[: ids.ndim] and not labelled.is_locked:
            if storage.ndim == 1 and is_in_order:
                labelled.set("index", spread(index, labelled))
            elif storage.ndim == 2 and labelled.ndim == 2:
                labelled.set("index", index if is_in_order else index.transpose(0, 1))
        return index if storage.ndim == 1 else storage.index_of(ids.T.flatten())

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool | None = None,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Draws a batch as the buffer's sampler would.

        If there is nothing to draw, the call waits, or with `wait=False` raises TorchRL's RuntimeError.
        """
        wait = self._waits if wait is None else wait
        is_usual = (
            include_info is None and cancel_event is None and type(self)._sample is ReplayBuffer._sample
        )
        if is_usual and (drawn := self._sample_plainly(batch_size, timeout, wait)) is not None:
            return drawn if return_info else drawn[0]
        self._call.waiting = timeout, wait
        polls = wait and cancel_event is not None
        options = {"wait": polls, "timeout": timeout, "cancel_event": cancel_event}
        if include_info is not None or self._may_reshape_batches():
            return super().sample(batch_size, return_info, include_info, **options)
        # The parent would check and set each entry of the info anew, which takes longer than the draw.
        data, info = super(TensorDictReplayBuffer, self).sample(batch_size, True, **options)
        for key, value in info.items():
            if key != "index":
                data._set_tuple((key,) if type(key) is str else key, value, inplace=False, validated=True)
        return (data, info) if return_info else data

    def _may_reshape_batches(self) -> bool:
        """Whether a batch may be anything but the flat rows on the host that a usual sampler draws."""
        storage = self.storage
        is_plain = self._collate_fn is unchanged and not len(self._transform) and self._sample_unit is None
        is_flat = storage.axes is None and storage.tensorclass is None and storage.sample_device is None
        return not (is_plain and is_flat and self._sampler.gives_fitting_info)

    @pin_memory_output  # type: ignore[untyped-decorator]
    def _sample(self, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        # A thread that prefetches has no call of its own.
        timeout, waits = getattr(self._call, "waiting", (None, self._waits))
        data, info = self._sampler.draw(batch_size, self._sample_unit, timeout, waits)
        if self._writer.tracks_generations:
            info["index_generation"] = self._writer.generations_of(info["index"])
        data = self._collate_fn(self._storage.as_written(data))
        if len(self._transform):
            with _set_dispatch_td_nn_modules(True):
                data = self._transform(data)
        return data, info

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Waits until `can_sample` is true. Returns False after `timeout`, or once `cancel_event` is set.

        The wait polls, since writers in other processes do not notify this object.
        """
        began = time.monotonic()
        # The first call also checks the arguments.
        pause = POLL_S if timeout is None else min(timeout, POLL_S)
        while not super().wait_until_sampleable(min_items, pause, cancel_event):
            if (cancel_event is not None and cancel_event.is_set()) or (
                timeout is not None and time.monotonic() - began >= timeout
            ):
                return False
        return True

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of rows, by the index that the buffer gave for them or by their places."""
        if self.storage.ndim == 2 and self._dim_extend and torch.as_tensor(priority).ndim > 1:
            priority = torch.as_tensor(priority).transpose(0, 1)
        self._sampler.update_priority(index, priority)

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets the priorities of a sampled batch's rows from its `priority_key` entry.

        Without that entry, the rows get the priority of new ones.
        """
        if self.table.alpha is None:
            return
        storage, index = self.storage, data.get("index")
        axes = data.ndim if storage.axes is None else min(data.ndim, index.ndim - storage.ndim + 1, 1)
        if storage.ndim == 2:
            axes = index.ndim - 1
        if (priorities := self._priorities_of(data, axes)) is None:
            if not is_prioritized(self._sampler.source):
                return
            priorities = torch.full(data.shape[:axes], self._sampler.default_priority)
        if self._sample_unit is not None and (anchored := self._anchor_reduced_priority(data, priorities)):
            self._sampler.update_priority(*anchored)
            return
        if storage.ndim == 2:
            index = torch.as_tensor(storage.numbers_of(index))
        while index.ndim > axes:
            index = index[..., 0]
        self.table.update_priorities(index if storage.gives_ids else storage.ids_of(index), priorities)
