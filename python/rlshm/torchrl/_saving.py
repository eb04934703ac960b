"""Saving and loading a whole buffer: its rows, and its settings beside them."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from .._errors import SchemaError
from .._table import Table
from . import _dumps, _state

_METADATA_FILE, _TRANSFORM_FILE, _RNG_FOLDER = "buffer_metadata.json", "transform.t", "rng_state"
_COUNTERS = {"sample_calls": "_sample_call_count_value", "sampled_items": "_sampled_item_count_value"}


def _replace_entries(target: Path, new: Path) -> None:
    """Moves a dump's entries from `new` into `target`, in place of those of an earlier one, or else none."""
    names = os.listdir(new)
    # This is kept if even the rollback fails.
    earlier = Path(tempfile.mkdtemp(dir=target.parent, prefix=f"{target.name}.earlier-"))
    try:
        for name in {_TRANSFORM_FILE, _RNG_FOLDER, "prefetch.pkl", *names} & {*os.listdir(target)}:
            (target / name).rename(earlier / name)
        for name in names:
            (new / name).rename(target / name)
    except BaseException:
        for name in {*names} - {*os.listdir(new)}:
            (target / name).rename(new / name)
        for name in os.listdir(earlier):
            (earlier / name).rename(target / name)
        earlier.rmdir()
        raise
    shutil.rmtree(earlier)


class SavedBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """The part of a buffer that saves and loads it."""

    table: Table
    _batch_size: int | None

    def _settings(self) -> dict[str, Any]:
        counts = {name: getattr(self, attribute) for name, attribute in _COUNTERS.items()}
        return counts | {"batch_size": self._batch_size, "consume_after_n_samples": None}

    def _restore_settings(self, settings: dict[str, Any], rng: Any) -> None:
        # A dump that the command exported has no batch size.
        self._batch_size = settings.get("batch_size") or self._batch_size
        for name, attribute in _COUNTERS.items():
            self._set_counter(attribute, settings.get(name, 0))
        if rng is not None:
            generator = torch.Generator(rng[1])
            generator.set_state(rng[0].cpu().clone())
            self.set_rng(generator)

    def _drop_prefetched(self) -> None:
        with self._futures_lock:
            self._clear_prefetch_queue_locked()

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the buffer's rows and state, which TorchRL's own buffers load too."""
        transforms = self.transform.state_dict()
        with self._capture_prefetch_state() as prefetched:
            rng = None if self._rng is None else (self._rng.get_state().clone(), str(self._rng.device))
            state = _state.state_of(self._writer) | {
                f"_{key}": each for key, each in self._settings().items()
            }
            return state | {"_transforms": transforms, "_rng": rng, "_prefetch_state": prefetched}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the table's rows, for every process, with those of a state dict."""
        prefetched = state_dict.get("_prefetch_state")
        self._validate_prefetch_state(prefetched)
        with _state.as_dump(self.writer, state_dict) as path:
            self._drop_prefetched()
            self.empty()
            if path is not None:
                _dumps.load_rows(self._writer, path, None)
        self._transform.load_state_dict(state_dict["_transforms"])
        self._restore_settings({key[1:]: each for key, each in state_dict.items()}, state_dict.get("_rng"))
        with self._futures_lock:
            self._restore_prefetch_queue_locked(prefetched)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves the buffer to a directory, in the format that TorchRL's own buffers load.

        An earlier dump there is replaced only once the new one is complete.
        """
        target = Path(path).absolute()
        if target.exists() and any(target.iterdir()) and not (target / _METADATA_FILE).exists():
            raise SchemaError(f"{target} has other files than a buffer's dump")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{target.name}.partial-") as scratch:
            _dumps.save_rows(self.writer, new := Path(scratch, "new"))
            _dumps.update_json(new / _METADATA_FILE, self._settings())
            if state := self._transform.state_dict():
                torch.save(state, new / _TRANSFORM_FILE)
            if self._rng is not None:
                TensorDict(rng_state=self._rng.get_state(), device=self._rng.device).memmap(new / _RNG_FOLDER)
            target.mkdir(exist_ok=True)
            _replace_entries(target, new)

    def loads(self, path: str | os.PathLike[str], *, time_axis: int | None = None) -> None:
        """Fills the table, which must be empty, from a dump.

        Without `ndim`, `time_axis` is 0 for the dump of a storage with `ndim=2`.
        """
        if len(self):
            raise SchemaError(
                f'table "{self.table.name}" has rows, which others may need: call empty() first'
            )
        source, rng = Path(path).absolute(), None
        self._drop_prefetched()
        _dumps.load_rows(self._writer, source, time_axis)
        if (source / _TRANSFORM_FILE).exists():
            self._transform.load_state_dict(torch.load(source / _TRANSFORM_FILE, weights_only=True))
        if (source / _RNG_FOLDER).exists():
            saved = TensorDict.load_memmap(source / _RNG_FOLDER, allow_pickle=False)
            rng = saved["rng_state"], saved.device
        if (source / _METADATA_FILE).exists():
            self._restore_settings(_dumps.read_json(source / _METADATA_FILE), rng)
