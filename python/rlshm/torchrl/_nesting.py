"""Storing nested batch sizes, such as that of a multi-agent entry.

A table has no batch sizes, so each is kept in the shape of a marker: a field of no bytes.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

_MARKER = "_batch_size"


def markers(data: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Returns a marker, by its path, for each nested TensorDict that has more batch axes than its parent."""
    found = {}
    for key, entry in data.items():
        if isinstance(entry, TensorDictBase):
            if entry.ndim > data.ndim:
                found[(*path, key, _MARKER)] = torch.empty(*entry.shape, 0, dtype=torch.bool)
            found |= markers(entry, (*path, key))
    return found


def as_tensordict(rows: Any, shape: Any, device: Any = None) -> Any:
    """Makes a TensorDict of rows, with the nested batch sizes that their markers give."""
    shape = rows[_MARKER].shape[:-1] if _MARKER in rows else shape
    entries = {
        key: as_tensordict(entry, shape, device) if isinstance(entry, dict) else entry
        for key, entry in rows.items()
        if key != _MARKER
    }
    return TensorDict(entries, shape, device=device)
