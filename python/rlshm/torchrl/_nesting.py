"""Nested batch sizes, such as a multi-agent entry's. A table has none, so a field of no bytes keeps each."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

_MARKER = "_batch_size"


def markers(data: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    found = {}
    for key, entry in data.items():
        if isinstance(entry, TensorDictBase):
            if entry.ndim > data.ndim:
                found[(*path, key, _MARKER)] = torch.empty(*entry.shape, 0, dtype=torch.bool)
            found |= markers(entry, (*path, key))
    return found


def as_tensordict(rows: Any, shape: Any, device: Any = None) -> Any:
    shape = rows[_MARKER].shape[:-1] if _MARKER in rows else shape
    entries = {
        key: as_tensordict(entry, shape, device) if isinstance(entry, dict) else entry
        for key, entry in rows.items()
        if key != _MARKER
    }
    return TensorDict(entries, shape, device=device)
