"""Drawing from a table what one of TorchRL's samplers would draw.

The table itself draws for the usual samplers, choosing and copying rows in one step. Any other sampler, or
setting, runs as it is on an outline of the table, and the rows that it chooses are then read.
"""

import math
import os
import threading
import time
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import samplers

from .. import _job
from .._epoch import Epoch
from .._errors import NotFound, SchemaError, Timeout
from .._options import DEFAULT_GAMMA, sample_options
from . import _slices
from ._nesting import MARKER
from ._outline import Outline
from ._priorities import fill_trees, is_prioritized
from ._storage import EmptyStorage, TableStorage

POLL_S = 0.005
_ATTEMPTS = 100
_ROW_SAMPLERS = samplers.RandomSampler, samplers.PrioritizedSampler
_SLICE_SAMPLERS = samplers.SliceSampler, samplers.PrioritizedSliceSampler
_USUAL_SAMPLERS = {*_ROW_SAMPLERS, *_SLICE_SAMPLERS, samplers.SamplerWithoutReplacement}
_TABLE_EPS = 1e-8
_END_FIELDS = {"done", "dones", "is_last", "terminated", "terminals", "terminations", "is_terminal"}
_END_FIELDS |= {"truncated", "timeouts", "truncations"}


def is_same_alpha(given: Any, stored: float | None) -> bool:
    return stored is not None and abs(float(given) - stored) < 1e-6


class Drawing(samplers.Sampler):  # type: ignore[misc]
    """The part of a sampler that draws. `source` is the TorchRL sampler whose settings it follows."""

    source: Any
    returns: dict[str, Any]  # n_step, gamma and reward
    has_hidden_ends: bool  # Whether the table ends episodes that the source would not.
    _storage: TableStorage
    _made_in: int
    _is_uniform: bool  # Whether the table draws single steps for a RandomSampler.

    def _start(self) -> None:
        """Sets up what no other process shares."""
        self._outline: Outline | None = None
        self._epoch: Epoch | None = None
        self._epoch_rows = 0
        self._has_episodes: bool | None = None
        self._viewer: Any = None
        self._seed = torch.zeros((), dtype=torch.int64)
        self._lock: dict[int, threading.RLock] = {}  # by process, since a fork may copy one that is held

    @property
    def is_slicing(self) -> bool:
        return isinstance(self.source, samplers.SliceSampler)

    @property
    def _is_epoch(self) -> bool:
        return type(self.source) is samplers.SamplerWithoutReplacement

    @property
    def gives_fitting_info(self) -> bool:
        """Whether a batch's info has only tensors that start with the batch's own shape."""
        layout = self._storage.layout()
        is_usual = type(self.source) in _USUAL_SAMPLERS
        return is_usual and layout is not None and MARKER not in layout._tensordict

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended an epoch of a sampler without replacement."""
        return bool(self.source.ran_out)

    @property
    def _remaining_batches(self) -> int:
        # A batch that is drawn ahead would belong to an epoch that new rows may since have ended.
        return 0 if self._is_epoch else int(self.source._remaining_batches)

    def _refuse_returns(self) -> None:
        raise SchemaError(
            f"n_step= needs a sampler and settings that the table itself draws for, not {self.source}"
        )

    def table_has_settings(self) -> bool:
        """Whether the table has a way to draw for each of the source's settings."""
        source, alpha = self.source, self._storage.table.alpha
        if type(source) not in _ROW_SAMPLERS and not (
            type(source) in _SLICE_SAMPLERS and _slices.table_can_follow(source) and not self.has_hidden_ends
        ):
            return False
        if type(source) in (samplers.RandomSampler, samplers.SliceSampler):
            return alpha is None
        return is_same_alpha(source._alpha, alpha) and bool(source._eps == _TABLE_EPS)

    def _table_can_draw(self) -> bool:
        if not self.table_has_settings():
            return False
        if type(self.source) in _ROW_SAMPLERS or self.returns["n_step"] is not None:
            return True
        if self._has_episodes is None and (layout := self._storage.layout()) is not None:
            self._has_episodes = True
            if getattr(self.source, "_traj_key_auto", False) and len(self._storage):
                self.source._resolve_traj_key(self._storage)  # as its own first sample would
            if not _END_FIELDS & {*layout.keys(), *layout.get("next", {}).keys()}:
                try:
                    self._can_draw(0)  # The table may have been given an episode_end=.
                except SchemaError:
                    self._has_episodes = False
        return self._has_episodes is not False

    def draw(self, size: int, unit: Any, timeout: float | None, waits: bool) -> tuple[Any, dict[Any, Any]]:
        """Draws `size` rows, which a sample unit may expand, and returns them with TorchRL's info."""
        if self._has_episodes is None and self.is_slicing:
            timeout = self._wait_for(lambda: self._storage.layout() is not None, timeout, waits)
        if unit is None and self._table_can_draw():
            try:
                return self._draw_in_table(size, timeout if waits else 0)
            except Timeout:
                self._explain_timeout(waits)
                raise
        table = self._storage.table
        limits = self._storage.limits()
        least = max(limits["min_size"] or 0, 1)
        timeout = self._wait_for(lambda: len(table) >= least, timeout, waits)
        with self._lock.setdefault(os.getpid(), threading.RLock()):
            if self.returns["n_step"] is not None or limits["samples_per_insert"]:
                return self._draw_epoch_in_table(size, unit, timeout)
            if self.is_slicing and waits:
                self._wait_for(lambda: self._has_slices(size), timeout, waits)
            return self._draw_by_source(size, unit)

    def draw_plainly(self, size: int, timeout: float | None, waits: bool) -> Any:
        """Returns what `draw` would, if that is uniform rows as they are stored, and otherwise None."""
        storage = self._storage
        if (
            not self._is_uniform
            or storage.layout() is None
            or not storage.is_unmarked
            or storage.ndim != 1
            or storage.tensorclass is not None
            or storage.sample_device is not None
        ):
            return None
        self._seed_table()
        try:
            batch = storage.table.sample(size, timeout=timeout if waits else 0)
        except Timeout:
            self._explain_timeout(waits)
            raise
        return storage.as_rows(batch), {"index": batch["index"]}

    def _explain_timeout(self, waits: bool) -> None:
        """Raises TorchRL's error in place of a Timeout, if the caller would not wait for rows."""
        if not waits and not self._is_limited():
            raise self._nothing_to_draw() from None

    def _is_limited(self) -> bool:
        limits = self._storage.table.limits()
        return bool(limits["samples_per_insert"] or 0 < len(self._storage) < (limits["min_size"] or 0))

    def _nothing_to_draw(self) -> EmptyStorage:
        if not len(self._storage):
            return EmptyStorage("Cannot sample from an empty storage.")
        if self._is_limited():
            return EmptyStorage("The table has fewer rows than its min_size.")
        return EmptyStorage("Did not find a single trajectory with sufficient length.")

    def _wait_for(self, is_ready: Any, timeout: float | None, waits: bool) -> float | None:
        """Polls, since writers in other processes notify nobody, and returns what is left of the timeout."""
        began = time.monotonic()
        while not is_ready():
            if not waits:
                raise self._nothing_to_draw()
            if timeout is not None and time.monotonic() - began >= timeout:
                raise Timeout(
                    f'timed out after {timeout:g} s waiting for rows of table "{self._storage.table.name}"'
                )
            time.sleep(POLL_S)
        return None if timeout is None else max(timeout - (time.monotonic() - began), 0)

    def _seed_table(self) -> None:
        """Seeds the table from torch, so that a generator and its state hold. A child gets other seeds."""
        rng = self._rng
        if rng is None:
            seed = self._seed.random_().item()
        elif rng.device.type == "cpu":
            seed = self._seed.random_(generator=rng).item()
        else:
            seed = torch.randint(2**62, (), generator=rng, device=rng.device).item()
        self._storage.table.seed(seed ^ os.getpid() ^ self._made_in)

    def _options(self, timeout: float | None) -> dict[str, Any]:
        return self.returns | {"device": self._storage.sample_device, "timeout": timeout}

    def _draw_in_table(self, size: int, timeout: float | None) -> tuple[Any, dict[Any, Any]]:
        source, table, options = self.source, self._storage.table, self._options(timeout)
        self._seed_table()
        if hasattr(source, "_beta"):
            options["beta"] = float(source._beta)
        if type(source) in _ROW_SAMPLERS:
            return self._described(table.sample(size, **options), False)
        batch, is_first = _slices.draw_slices(table, source, size, options)
        data, info = self._described(batch, True)
        return data, info | _slices.boundary_flags(source, data, is_first)

    def _info_index(self, ids: Any, is_tuple: bool) -> Any:
        """Returns the index in the form that TorchRL's samplers give for a storage of the same `ndim`."""
        storage = self._storage
        index = storage.index_of(ids)
        if storage.ndim == 2:
            return index.unbind(-1)
        return (index,) if is_tuple and storage.axes else index

    def _described(self, batch: Any, is_slices: bool) -> tuple[Any, dict[Any, Any]]:
        info = {"index": self._info_index(batch.ids, is_slices)}
        if hasattr(batch, "weights"):
            info["priority_weight"] = batch.weights
        if hasattr(batch, "discounts"):
            info |= self._horizons(batch.discounts)
        return self._storage.as_rows(batch, self._storage.sample_device), info

    def _horizons(self, discounts: Any) -> dict[str, Any]:
        """Returns the entries from which TorchRL's value estimators discount an n-step return.

        They raise their own gamma to "steps_to_next_obs". After termination, any number of steps will do.
        """
        gamma = DEFAULT_GAMMA if self.returns["gamma"] is None else self.returns["gamma"]
        steps = torch.full_like(discounts, self.returns["n_step"])
        if 0 < gamma < 1:
            steps = torch.where(discounts > 0, discounts.log() / math.log(gamma), steps)
        return {"gamma": discounts[:, None], "steps_to_next_obs": steps.round().long()}

    def _draw_epoch_in_table(self, size: int, unit: Any, timeout: float | None) -> tuple[Any, dict[Any, Any]]:
        """Draws from one of the table's own epochs, which have n-step returns and obey its rate limit."""
        table, source = self._storage.table, self.source
        if unit is not None or not self._is_epoch or not source.shuffle:
            if self.returns["n_step"] is not None:
                self._refuse_returns()
            raise SchemaError(f"the table's samples_per_insert= cannot count the rows that {source} draws")
        self._seed_table()
        draw = table._epoch_draw(self._storage.sample_device, timeout)
        least = size if source.drop_last else 1
        if self._epoch_rows != len(table):  # TorchRL starts a new epoch when the storage has grown.
            self._epoch, self._epoch_rows = None, len(table)
        for is_fresh in (False, True):
            if is_fresh or self._epoch is None:
                self._epoch = Epoch(table, timeout)
            elif self._epoch.left < least:
                continue
            batch = self._epoch.next_batch(draw, size, sample_options(None, **self.returns))
            if batch is not None and len(batch.ids) >= least:
                source.ran_out = self._epoch.left < least
                return self._described(batch, False)
        raise SchemaError(f'table "{table.name}" has too few rows for a batch')

    def _fresh_outline(self) -> Outline:
        if self._outline is None:
            self._outline = Outline(self._storage, self.source)
        self._outline.refresh()
        self._outline.storage._rng = self._rng
        return self._outline

    def _has_slices(self, size: int) -> bool:
        """Whether an episode is long enough. A missing key is an error here, so that nobody waits for it."""
        storage = self._fresh_outline().storage
        if len(storage) and not self.source.fragmented:
            self.source._get_stop_and_length(storage)
        return any(self.source.span) or bool(
            samplers.SliceSampler._sampleable_count(self.source, storage, size)
        )

    def _choose(self, size: int, unit: Any) -> tuple[Any, bool, dict[Any, Any]]:
        """Runs the source, and returns the ids that it chose, whether as a tuple, and its info."""
        source, storage = self.source, self._storage
        if unit is None and (self._is_epoch or type(source) is samplers.RandomSampler):
            index, info = source.sample(storage, size)
            return storage.ids_in_order(storage.numbers_of(index)), False, info
        outline = self._fresh_outline()
        if is_prioritized(source):
            fill_trees(source, self._priorities_by_place())
        index, info = source.sample(outline.storage, size)
        if unit is not None:
            index, info = unit.expand(index, info, outline.storage)
        return outline.ids[storage.numbers_of(index)], isinstance(index, tuple), info

    def _draw_by_source(self, size: int, unit: Any) -> tuple[Any, dict[Any, Any]]:
        storage = self._storage
        for attempt in range(_ATTEMPTS + 1):
            try:
                ids, is_tuple, info = self._choose(size, unit)
                data = self._read_epoch(ids) if self._is_epoch and unit is None else storage.read(ids)
                break
            except NotFound:  # Another writer has overwritten a chosen row.
                if attempt == _ATTEMPTS:
                    raise
        if self._is_epoch and unit is None:
            data, ids = data
        data = self.source._set_sample_names(data)
        if storage.sample_device is not None:
            data = data.to(storage.sample_device)
        return data, {**info, "index": self._info_index(torch.from_numpy(ids), is_tuple)}

    def _read_epoch(self, ids: Any) -> tuple[Any, Any]:
        """Reads rows, or those that have since taken their places, so that an epoch loses no place."""
        storage = self._storage
        for _ in range(_ATTEMPTS):
            try:
                return storage.read(ids), ids
            except NotFound:
                ids = storage.ids_at(ids % storage.places)
        ids = ids[np.isin(ids, storage.table.ids())]
        return storage.read(ids), ids

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        """Chooses rows, for a `ReplayBufferEnsemble` to read."""
        if self.returns["n_step"] is not None:
            raise SchemaError("n_step= works only through the buffer's own sample(), and not in an ensemble")
        _, info = self.draw(batch_size, None, None, False)
        return info.pop("index"), info

    def _can_draw(self, size: int) -> bool:
        """Whether the table could draw now. The rate limit does not count what a read-only client draws."""
        if self._viewer is None:
            self._viewer = _job.open(self._storage.table.handle, framework="torch", read_only=True)
        options = self.returns | {"timeout": 0}
        try:
            if self.is_slicing:
                length = _slices.count_and_length(self.source, size)[1] if size else 1
                self._viewer.sample_slices(1, length, pad=not self.source.strict_length, **options)
            else:
                self._viewer.sample(1, **options)
        except Timeout:
            return False
        return True

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        """Returns whether there are rows to draw, and at least the table's `min_size`."""
        table = self._storage.table
        if len(table) < max(table.limits()["min_size"] or 0, 1):
            return False
        if self._is_epoch:
            return bool(self.source.can_sample(self._storage, batch_size))
        if self._table_can_draw():
            return self._can_draw(batch_size) if self.is_slicing or self.returns["n_step"] else True
        with self._lock.setdefault(os.getpid(), threading.RLock()):
            return bool(self.source.can_sample(self._fresh_outline().storage, batch_size))

    def _sampleable_count(self, storage: Any, batch_size: int) -> Any:
        if not len(self._storage) or type(self.source) in _ROW_SAMPLERS or self._is_epoch:
            return len(self._storage)
        with self._lock.setdefault(os.getpid(), threading.RLock()):
            return self.source._sampleable_count(self._fresh_outline().storage, batch_size)

    def _priorities_by_place(self) -> Any:
        storage = self._storage
        return storage.table.priorities(storage.ids_at(np.arange(storage.places)))
