"""Saving a table's rows and priorities in the directory format of TorchRL's buffers, and loading them.

Without `ndim`, the `rlshm` command does that, since only it can put interleaved episodes one after another.
With `ndim`, each row keeps its place.
"""

import json
import math
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers import samplers, writers

from .._errors import Denied, Error, SchemaError
from .._following import read_stored
from .._supervisor import EXECUTABLE
from ._nesting import MARKER, WIDTH_MARKER, as_tensordict
from ._priorities import detached, fill_trees, is_prioritized, priorities_of_leaves
from ._ranked import RankedWriter
from ._writer import TableWriter

STORAGE_FILE = "storage/storage_metadata.json"
_SAMPLER_FILE = "sampler/sampler_metadata.json"
_PRIORITY_FILES = ("sampler_metadata.json", "sumtree.memmap", "mintree.memmap")
_PIECE_ROWS = 4096


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise Error(f"{path} cannot be read as part of a buffer's dump: {error}") from None


def update_json(path: Path, changes: dict[str, Any]) -> None:
    found = read_json(path) if path.exists() else {}
    path.unlink(missing_ok=True)  # It may be a link to the user's file.
    path.write_text(json.dumps(found | changes))


def _command(*arguments: Any) -> None:
    ended = subprocess.run([EXECUTABLE, *arguments], capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise Error(ended.stderr.strip().removeprefix("rlshm: "))


def _markers_to_batch_sizes(level: Path, shape: Any = None) -> None:
    meta = read_json(level / "meta.json")
    if MARKER in meta:
        shape = meta[MARKER]["shape"][:-1]
    for name in MARKER, WIDTH_MARKER:
        meta.pop(name, None)
        (level / f"{name}.memmap").unlink(missing_ok=True)
    (level / "meta.json").write_text(json.dumps(meta | ({"shape": shape} if shape else {})))
    for child in level.iterdir():
        if child.is_dir():
            _markers_to_batch_sizes(child, shape)


def _levels_with_own_axes(level: Path) -> list[Path]:
    axes, found = len(read_json(level / "meta.json")["shape"]), []
    for child in level.iterdir():
        if (child / "meta.json").exists():
            found += [child] * (len(read_json(child / "meta.json").get("shape", ())) > axes)
            found += _levels_with_own_axes(child) if "shape" in read_json(child / "meta.json") else []
    return found


def _export(writer: TableWriter, path: Path) -> None:
    _command("export", "--format", "torchrl", writer._storage.table.handle, path)
    _markers_to_batch_sizes(path / "storage")
    if is_prioritized(source := writer.sampler.source):
        update_json(path / _SAMPLER_FILE, {"_beta": float(source.beta)})
    else:
        # The export moves rows to other places, so an epoch cannot go on.
        source = detached(source)
        source._empty()
        source.dumps(path / "sampler")
    if writer.tracks_generations:
        exported = read_json(path / "writer/metadata.json")
        writer.dumps(path / "writer")
        update_json(path / "writer/metadata.json", exported)
    update_json(path / "writer/metadata.json", {"write_count": writer._write_count})


def _import(writer: TableWriter, path: Path, time_axis: int | None) -> None:
    storage = writer._storage
    if storage.table.read_only:  # The command opens the handle for itself.
        raise Denied(f'table "{storage.table.name}" is opened read-only')
    axis = () if time_axis is None else (f"--time-axis={time_axis}",)
    rows = path / "storage"
    levels = _levels_with_own_axes(rows) if (rows / "meta.json").exists() else []
    layout = storage.layout(refresh=True)
    if layout is not None:
        levels = [each for each in levels if (*each.relative_to(rows).parts, MARKER) in layout.keys(True)]
    if not levels:
        _command("import", storage.table.handle, path, *axis)
        return
    with tempfile.TemporaryDirectory() as scratch:
        linked = Path(shutil.copytree(path, Path(scratch, "dump"), copy_function=os.symlink))
        for level in (linked / each.relative_to(path) for each in levels):
            shape = [*read_json(level / "meta.json")["shape"], 0]
            update_json(
                level / "meta.json", {MARKER: {"device": "cpu", "shape": shape, "dtype": "torch.bool"}}
            )
            (level / f"{MARKER}.memmap").touch()
        _command("import", storage.table.handle, linked, *axis)


def _save_ring(writer: TableWriter, path: Path) -> None:
    storage, table = writer._storage, writer._storage.table
    if storage.layout() is None:
        raise Error(f'table "{table.name}" has no rows yet')
    places, width, written = storage.places, storage.width, table.rows_written
    like = as_tensordict(table.read([]), torch.Size([0]))
    like = like.new_zeros(1, *like.shape[1:])
    like = like.set("index", torch.zeros(like.shape, dtype=torch.int64))[0]
    shape = (places,) if storage.ndim == 1 else (places // width, width)
    ring = like.expand(*shape, *like.shape).memmap_like(path / "storage")
    flat = ring.flatten(0, storage.ndim - 1) if storage.ndim == 2 else ring
    priorities = torch.full((places,), math.nan, dtype=torch.float64)
    ids, is_saved = np.arange(max(written - places, 0), written), np.zeros(places, bool)
    for batch in read_stored(table, ids):
        at = batch.ids % places
        flat[at] = storage.labelled(as_tensordict(batch, at.shape), at)
        is_saved[at.numpy()] = True
        if table.alpha is not None:
            priorities[at] = table.priorities(batch.ids).double().nan_to_num(1)
    cursor, kept = written % places, (ids % places)[: len(ids) - len(ids) % width].reshape(-1, width)
    kept = torch.from_numpy(kept[is_saved[kept].all(1)].ravel())
    if len(ids) and not len(kept):
        raise Error(f'writers replaced every row of table "{table.name}" during the dump: pause them for it')
    if len(kept) < len(ids):  # Other writers have overwritten some rows, so the rest close up.
        flat[: len(kept)], cursor = flat[kept], len(kept)
        priorities = torch.nn.functional.pad(priorities[kept], (0, places - len(kept)), value=math.nan)
    update_json(path / STORAGE_FILE, {"metadata": {}, "is_pytree": False, "len": len(kept)})
    source = writer.sampler.source
    if not is_prioritized(source):
        source.dumps(path / "sampler")
    if table.alpha is not None:
        holder = (
            detached(source) if is_prioritized(source) else samplers.PrioritizedSampler(1, table.alpha, 0)
        )
        holder._alpha, holder._beta = float(holder._alpha), float(holder._beta)
        fill_trees(holder, priorities).dumps(path / "sampler")
    writer.dumps(path / "writer")
    update_json(path / "writer/metadata.json", {"cursor": cursor // width})


def _check_files(level: Path) -> None:
    """Finds a missing file, which tensordict's loader would skip in silence."""
    meta = read_json(level / "meta.json")
    entries = [entry for entry in meta.values() if isinstance(entry, dict)]
    tensors = [entry for entry in entries if "shape" in entry and all(entry["shape"])]
    children = [child for child in level.iterdir() if child.is_dir()]
    if len(list(level.glob("*.memmap"))) < len(tensors) or len(children) < sum(
        "type" in each for each in entries
    ):
        raise Error(f"{level} lacks a file that its meta.json lists")
    for key, entry in meta.items():
        if entry in tensors and (file := level / f"{key}.memmap").exists():
            wanted = (
                math.prod(entry["shape"]) * getattr(torch, entry["dtype"].removeprefix("torch.")).itemsize
            )
            if file.stat().st_size < wanted:
                raise Error(f"{file} has {file.stat().st_size} bytes, and should have {wanted}")
    for child in children:
        _check_files(child)


def _saved_priorities(path: Path, count: int) -> Any:
    if not (path / _SAMPLER_FILE).exists() or "_alpha" not in (meta := read_json(path / _SAMPLER_FILE)):
        return None
    leaves = torch.from_numpy(np.fromfile(path / "sampler/sumtree.memmap", np.float64, count))
    if len(leaves) < count:
        raise Error(f"{path}/sampler/sumtree.memmap has too few priorities for {count} rows")
    return priorities_of_leaves(leaves, meta["_alpha"], meta["_eps"])


def _load_ring(writer: TableWriter, path: Path) -> None:
    storage, table = writer._storage, writer._storage.table
    if table.limits()["samples_per_insert"]:
        raise SchemaError("with ndim=, a load would wait for samples_per_insert: set that limit afterwards")
    count, cursor = read_json(path / STORAGE_FILE)["len"], read_json(path / "writer/metadata.json")["cursor"]
    _check_files(path / "storage")
    ring = TensorDict.load_memmap(path / "storage", allow_pickle=False)
    if ring.ndim < storage.ndim or count > storage.max_size:
        raise SchemaError(
            f"the dump has {count} rows of the shape {list(ring.shape)}, which do not fit the table"
        )
    steps = count // ring.shape[1 : storage.ndim].numel()
    priorities = None if table.alpha is None else _saved_priorities(path, count)

    def write(first: int, end: int) -> None:
        for at in range(first, end, _PIECE_ROWS):
            part = slice(at, min(at + _PIECE_ROWS, end))
            rows = ring[part]
            given = (
                None if priorities is None else priorities.view(steps, *ring.shape[1 : storage.ndim])[part]
            )
            if storage.ndim == 2:
                rows, given = rows.transpose(0, 1), None if given is None else given.T
            TableWriter.write(writer, rows, given)

    cursor = 0 if isinstance(writer, RankedWriter) or cursor >= steps else cursor
    if cursor and count == storage.max_size - storage.max_size % (count // steps):
        write(0, cursor)  # These rows only move the table on, so that the others get their places.
        writer.end_episodes()
    write(cursor, steps)
    write(0, cursor)


def save_rows(writer: TableWriter, path: Path) -> None:
    """Makes the directory `path`, with the dump's storage, sampler and writer."""
    if writer._storage.axes is None and not isinstance(writer, RankedWriter):
        _export(writer, path)
    else:
        path.mkdir()
        _save_ring(writer, path)


def load_rows(writer: TableWriter, path: Path, time_axis: int | None) -> None:
    """Fills an empty table from a dump, and restores the sampler and the writer."""
    sampler, keeps_places = (
        writer.sampler,
        writer._storage.axes is not None or isinstance(writer, RankedWriter),
    )
    if keeps_places and time_axis is not None:
        raise SchemaError("time_axis= is for a buffer without ndim=")
    if not keeps_places:
        _import(writer, path, time_axis)
    elif read_json(path / STORAGE_FILE)["len"]:
        _load_ring(writer, path)
    if is_prioritized(sampler.source):
        meta = read_json(path / _SAMPLER_FILE) if (path / _SAMPLER_FILE).exists() else {}
        sampler.source.beta = meta.get("_beta", sampler.source.beta)
        if not sampler._is_default:
            sampler.source.alpha = meta.get("_alpha", sampler.source.alpha)
    elif keeps_places and any(file.name not in _PRIORITY_FILES for file in (path / "sampler").glob("*")):
        sampler.source.loads(path / "sampler")
    if isinstance(writer, RankedWriter):
        writer.loads(path / "writer")
    elif (saved := path / "writer/metadata.json").exists():
        writer.uncounted += read_json(saved).get("write_count", writer._write_count) - writer._write_count
        if writer.tracks_generations:
            original = writers.RoundRobinWriter(compilable=True, track_generations=True)
            original.loads(path / "writer")
            writer.restore_generations(original._generation)
