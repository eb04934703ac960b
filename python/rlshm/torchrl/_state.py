"""The parts of a buffer's state dict that hold its rows, in the form that TorchRL's own buffers load.

They pass through a dump in a temporary directory, which TorchRL's own classes convert.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import storages

from .._errors import SchemaError
from ._dumps import STORAGE_FILE, read_json, save_rows, update_json
from ._nesting import MARKER, WIDTH_MARKER
from ._priorities import detached, fill_trees, is_prioritized
from ._writer import TableWriter

# What an export notes beside TorchRL's own metadata, such as that it has added a field "episode".
_NOTES = "_rlshm_notes"
# The export's number for each row's episode, which it keeps in a file of its own.
_EPISODES, _EPISODES_FILE = "_rlshm_episodes", "storage/rlshm-episodes"


def _originals(writer: TableWriter, places: int) -> dict[str, Any]:
    sampler = detached(writer.sampler.source)
    if is_prioritized(sampler):
        fill_trees(sampler, torch.full((places,), torch.nan))
    return {
        "storage": storages.LazyTensorStorage(places, ndim=writer._storage.ndim, compilable=True),
        "sampler": sampler,
        "writer": writer.original(),
    }


def state_of(writer: TableWriter) -> dict[str, Any]:
    """Returns the entries "_storage", "_sampler" and "_writer"."""
    parts, extras = _originals(writer, writer._storage.places), {}
    if len(writer._storage):
        with tempfile.TemporaryDirectory() as scratch:
            save_rows(writer, path := Path(scratch, "dump"))
            for name, part in parts.items():
                part.loads(path / name)
            meta = read_json(path / STORAGE_FILE)
            notes = {key: value for key, value in meta.items() if key not in ("metadata", "is_pytree", "len")}
            if (path / _EPISODES_FILE).exists():
                extras = {
                    _NOTES: notes,
                    _EPISODES: torch.from_numpy(np.fromfile(path / _EPISODES_FILE, np.int64)),
                }
    state = {f"_{name}": part.state_dict() for name, part in parts.items()}
    state["_storage"] |= extras
    return state


@contextlib.contextmanager
def as_dump(writer: TableWriter, state: dict[str, Any]) -> Iterator[Path | None]:
    """Yields a dump of a state dict's rows, or None if it has none. Refuses rows that cannot fit."""
    storage, saved = writer._storage, state["_storage"]
    if "_len" not in saved:
        raise SchemaError("load_state_dict() takes the state of a buffer with a tensor storage")
    if not saved["_len"]:
        yield None
        return
    if saved["_len"] > storage.max_size:
        raise SchemaError(f"the state has {saved['_len']} rows, and the table holds only {storage.max_size}")
    parts = _originals(writer, storage.places)
    for name, part in parts.items():
        part.load_state_dict(state[f"_{name}"])
    rows, notes = parts["storage"]._storage, saved.get(_NOTES, {})
    if (layout := storage.layout(refresh=True)) is not None:
        differing = {*layout.keys(True, True)} ^ {*rows.keys(True, True)}
        optional = "index", MARKER, WIDTH_MARKER, *["episode"] * any(notes.values())
        differing = {key for key in differing if (key if isinstance(key, str) else key[-1]) not in optional}
        if differing:
            raise SchemaError(f"the state and the table differ in the fields {sorted(map(str, differing))}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in parts.items():
            part.dumps(Path(scratch, name))
        update_json(Path(scratch, STORAGE_FILE), notes)
        if _EPISODES in saved:
            saved[_EPISODES].numpy().tofile(Path(scratch, _EPISODES_FILE))
        yield Path(scratch)
