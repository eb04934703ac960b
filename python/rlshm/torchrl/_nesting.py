"""Converting between TensorDicts and a table's rows.

A table has no batch sizes, so each is kept in the shape of a marker: a field of no bytes.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

MARKER = "_batch_size"
# With ndim=2, the shape of this marker has the number of environments.
WIDTH_MARKER = "_envs"
HOST = torch.device("cpu")


def marker(*shape: int) -> Any:
    return torch.empty(*shape, 0, dtype=torch.bool)


def markers(data: Any, axes: int, path: tuple[str, ...] = ()) -> dict[Any, Any]:
    """Returns a marker, by its path, for each level that has more batch axes than its parent's `axes`."""
    found = {(*path, MARKER): marker(*data.shape)} if data.ndim > axes else {}
    for key, entry in data.items():
        if isinstance(entry, TensorDictBase):
            found |= markers(entry, data.ndim, (*path, key))
    return found


def has_markers(layout: Any) -> bool:
    """Whether a table's fields include a marker, at any level."""
    names = (key if isinstance(key, str) else key[-1] for key in layout.keys(True, True))
    return not {MARKER, WIDTH_MARKER}.isdisjoint(names)


def as_tensordict(rows: Any, shape: Any, device: Any = None) -> Any:
    """Makes a TensorDict of rows, with the batch sizes that their markers give."""
    shape = rows[MARKER].shape[:-1] if MARKER in rows else shape
    entries, is_checked = {}, device is None
    for key, entry in rows.items():
        if type(entry) is dict:
            entries[key] = as_tensordict(entry, shape, device)
        elif key != MARKER and key != WIDTH_MARKER:
            entries[key] = entry
            is_checked = is_checked and type(entry) is torch.Tensor
    if not is_checked:
        return TensorDict(entries, shape, device=device or HOST)
    return TensorDict._new_unsafe(entries, shape, HOST, nested=False)  # The table has checked the shapes.


def spread(values: Any, data: Any) -> Any:
    """Repeats one value for each row over the rows' own batch axes."""
    extra = data.shape[values.ndim :]
    return values.reshape(*values.shape, *[1] * len(extra)).expand(data.shape) if extra else values
