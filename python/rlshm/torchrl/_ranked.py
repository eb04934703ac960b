"""Keeping the best rows in a table, as TorchRL's `TensorDictMaxValueWriter` does in a storage.

A table only appends. So a row is replaced by writing one whole lap, in which every other row overwrites
itself. That keeps each row at its place, and leaves whole rows only if the writer is killed.
"""

import os
from typing import Any

import numpy as np
import torch

from .._errors import SchemaError
from ._storage import TableStorage
from ._writer import TableWriter

_PIECE_ROWS = 1024


class RankedWriter(TableWriter):
    """A writer whose `source`, a `TensorDictMaxValueWriter`, chooses each row's place."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source = source
        self._ranked_rows = 0  # The table's rows_written, as of the source's ranking.

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def register_storage(self, storage: TableStorage) -> None:
        """Takes a storage, whose indexes are then places, since a lap gives every row a new id."""
        self.source.register_storage(storage)
        super().register_storage(storage)
        storage.gives_ids = False

    @property
    def _write_count(self) -> int:
        return int(self.source._write_count)

    def _rank_stored_rows(self) -> None:
        """Ranks the rows anew, after a load or the writes of an earlier run."""
        self.source._empty(empty_write_count=False)
        for first in range(0, len(self._storage), _PIECE_ROWS):
            for row in self._storage.get(slice(first, first + _PIECE_ROWS)):
                self.source.get_insert_index(row)

    def write(self, data: Any, priority: Any) -> Any:
        """Stores the rows that rank among the best, and returns their places, with -1 for the others."""
        storage, table = self._storage, self._storage.table
        if self._made_in != os.getpid() or (storage.axes is None and data.ndim > 1):
            raise SchemaError("a TensorDictMaxValueWriter writes from one process, and along one batch axis")
        if table.rows_written != self._ranked_rows:
            self._rank_stored_rows()
        self._ranked_rows = -1  # After an error, the ranking may have rows that the table lacks.
        row_at = {}
        for number, row in enumerate(data):
            if (place := self.source.get_insert_index(row.reshape(-1) if row.ndim > 1 else row)) is not None:
                row_at[place] = number
                self.source._write_count += 1
        places, numbers = torch.tensor(sorted(row_at.items()), dtype=torch.int64).view(-1, 2).T
        is_new = places >= len(table)
        if is_new.any():
            super().write(data[numbers[is_new]], None if priority is None else priority[numbers[is_new]])
        if not is_new.all():
            chosen = numbers[~is_new]
            self._replace(places[~is_new], data[chosen], None if priority is None else priority[chosen])
        self._ranked_rows = table.rows_written
        return torch.full((len(data),), -1).index_put((numbers,), places)

    def write_plainly(self, data: Any) -> None:
        """Returns None, since every row must be ranked."""

    def _replace(self, places: Any, rows: Any, priority: Any) -> None:
        storage, table = self._storage, self._storage.table
        written = table.rows_written
        priority = self.sampler.default_priority if priority is None else priority
        given = torch.as_tensor(priority).double().cpu().expand(len(places))
        for first in range(written - storage.max_size, written, _PIECE_ROWS):
            ids = np.arange(first, min(first + _PIECE_ROWS, written))
            piece = storage.read(ids).exclude("index")
            priorities = None if table.alpha is None else table.priorities(ids).double()
            at = (places - first) % storage.max_size
            if (is_here := at < len(ids)).any():
                new = rows[is_here].exclude("index", "priority_weight").cpu()
                piece[at[is_here]] = (
                    new if self.priority_key in piece.keys(True) else new.exclude(self.priority_key)
                )
                if priorities is not None:
                    priorities[at[is_here]] = given[is_here]
            super().write(piece, priorities)

    def _empty(self, empty_write_count: bool = True) -> None:
        self.source._empty(empty_write_count=empty_write_count)
        self._ranked_rows = 0

    def state_dict(self) -> dict[str, Any]:
        """Raises SchemaError, since TorchRL's writer has no state dict either."""
        raise SchemaError("a TensorDictMaxValueWriter has no state_dict(): call dumps()")

    def dumps(self, path: Any) -> None:
        """Saves the ranking."""
        if self._storage.table.rows_written != self._ranked_rows:
            self._rank_stored_rows()
        self.source.dumps(path)

    def loads(self, path: Any) -> None:
        """Loads the count of writes and the rank key. The ranking follows from the table's rows."""
        self.source.loads(path)
        self._ranked_rows = -1
