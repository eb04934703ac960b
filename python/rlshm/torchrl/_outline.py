"""A private copy of a table's small fields, on which TorchRL's own samplers can run.

Such a sampler chooses places by flags, trajectory ids and the like. The rows then come from the table.
"""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers import samplers, storages

from .._following import RowIndex
from ._changes import differing_rows, is_within, read_fields
from ._nesting import as_tensordict
from ._storage import TableStorage

_SMALL_FIELD_BYTES = 32


class Outline(RowIndex):
    """A TorchRL `storage` that follows a table, and tells a sampler of each new row."""

    def __init__(self, source: TableStorage, sampler: Any) -> None:
        self._source, self._sampler = source, sampler
        self.storage: Any = None
        super().__init__(source.table)

    def _start(self) -> None:
        super()._start()
        if self.storage is not None:
            self._sampler._empty()
        source = self._source
        like = as_tensordict(source.table.read([]), torch.Size([0]))
        # There is no telling which fields a sampler from outside TorchRL reads.
        if type(self._sampler).__module__.startswith("torchrl."):
            sizes = {
                key: leaf.shape[1:].numel() * leaf.element_size() for key, leaf in like.items(True, True)
            }
            like = like.exclude(*(key for key, size in sizes.items() if size > _SMALL_FIELD_BYTES))
        self._rows: TensorDict = like.new_zeros(source.places, *like.shape[1:])
        self.ids = np.full(source.places, -1)
        ring = self._rows if source.ndim == 1 else self._rows.unflatten(0, (-1, source.width))
        self.storage = storages.TensorStorage(ring, ndim=source.ndim, compilable=True)
        self.storage.max_size, self.storage._len = source.places, 0
        self.storage._total_shape_value = ring.shape[: source.ndim]
        self._newest = -1
        self._changing = [key for key in self._rows.keys(True, True) if not source.why_fixed(key)]

    def _fingerprint(self, batch: Any) -> str:  # type: ignore[override]
        if mutable := self._source.mutable:  # A changed field is no sign that the table was cleared.
            rows = TensorDict(dict(batch))
            batch = {str(key): leaf for key, leaf in rows.items(True, True) if not is_within(key, mutable)}
        return super()._fingerprint(batch)

    def refresh(self) -> None:
        """Reads the new rows, and the mutable fields of all rows, since any process may have changed them."""
        super().refresh()
        if not self._changing:
            return
        places = np.flatnonzero(self.ids >= 0)
        is_stored, stored = read_fields(self._table, self.ids[places], self._changing)
        places = places[is_stored]
        for key in self._changing:
            if differing_rows(self._rows[key][places], stored[key]).any():
                self._rows[key][places] = stored[key]
                self.storage._bump_mutation_revision()

    def _note(self, batch: Any) -> None:
        width, storage = self._source.width, self.storage
        rows = as_tensordict(batch, batch.ids.shape).select(*self._rows.keys(True, True))
        ids = batch.ids[-len(self.ids) :]
        places = ids % len(self.ids)
        self._rows[places], self.ids[places.numpy()] = rows[-len(ids) :], ids.numpy()
        self._newest = max(self._newest, int(ids[-1]))
        storage._len = min((self._newest + 1) // width * width, len(self.ids))
        storage._set_last_cursor(self._newest % len(self.ids) // width)
        storage._bump_mutation_revision()
        index = places if storage.ndim == 1 else torch.stack([places // width, places % width], -1)
        self._sampler.extend(index)
        if not isinstance(self._sampler, samplers.PrioritizedSampler):  # Priorities come from the table.
            self._sampler.mark_update(index, storage=storage)
