"""What a buffer remembers of the steps that it has added itself."""

import collections
import copy
import os
import secrets
from typing import Any

import numpy as np


def _is_among(ids: Any, sorted_ids: Any) -> Any:
    return sorted_ids.take(sorted_ids.searchsorted(ids), mode="clip") == ids


class Streams:
    """A buffer's streams of rows, one for each environment, and the state of their open episodes."""

    def __init__(self, envs: int, longest: int) -> None:
        self.pid = os.getpid()
        # Each row names its stream, so that any process can follow an episode.
        self.numbers = secrets.randbits(62) + np.arange(envs)
        self.steps = 0
        self.episode_starts = np.zeros(envs, np.int64)
        self.recent: collections.deque[Any] = collections.deque(maxlen=longest)  # the newest steps' ids

    @property
    def open_steps(self) -> Any:
        """The number of steps in each environment's open episode."""
        return self.steps - self.episode_starts

    def count_open(self, most: int) -> int:
        """Returns the number of steps in all open episodes, counting at most `most` for each."""
        return sum([min(self.steps - start, most) for start in self.episode_starts.tolist()])

    def moved(self, old_ids: Any) -> "Streams":
        """Returns the same streams for a table in which the rows with `old_ids` have the ids from 0 on."""
        moved = copy.deepcopy(self)
        moved.pid = os.getpid()
        moved.recent.clear()
        moved.recent.extend(
            np.where(_is_among(ids, old_ids), old_ids.searchsorted(ids), -1) for ids in self.recent
        )
        return moved

    def open_chains(self, length: int) -> Any:
        """Returns the chain of each row that has fewer than `length` steps, and no episode's end, ahead."""
        recent = np.stack(self.recent, 1)
        chains = [
            [*ids[-steps:].tolist(), *[-1] * (length - steps)]
            for ids, open_steps in zip(recent, self.open_steps, strict=True)
            for steps in range(1, min(open_steps, length - 1, len(ids)) + 1)
        ]
        return np.array(chains, np.int64).reshape(-1, length)


class LateFlags:
    """Flags that were set after their rows were stored. Only the buffer that set them sees them."""

    def __init__(self) -> None:
        self._ids: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._ids)

    def set(self, flag: str, ids: Any) -> None:
        if len(ids):
            self._ids[flag] = np.union1d(self._ids.get(flag, ids), ids)

    def forget_before(self, oldest: int) -> None:
        self._ids = {flag: ids for flag, ids in self._ids.items() if ids[-1] >= oldest}

    def apply(self, batch: Any) -> Any:
        """Sets the flags in a batch, and returns it."""
        for flag, ids in self._ids.items():
            batch["next"][flag] |= _is_among(batch.ids, ids)
        return batch
