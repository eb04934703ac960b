"""The attributes by which Stable-Baselines3 shows a buffer's contents, computed from a table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import SchemaError
from .._following import read_stored
from .._results import map_tree
from .._table import Table
from ._arrays import RingArray
from ._rows import ends_episode
from ._streams import LateFlags


class RingView:
    """A base class that lays a table's newest rows out as a ring of [buffer_size, n_envs] places."""

    buffer_size: int
    n_envs: int
    obs_shape: Any
    _late_flags: LateFlags
    _first_place = 0  # The place of id 0. Loading a buffer keeps the places, and gives new ids.
    _told_pos = 0

    @property
    def table(self) -> Table:
        """The table that holds the steps."""
        raise NotImplementedError

    def _blank_step(self) -> dict[str, Any]:
        """Returns a step of every environment that is all zeros."""
        raise NotImplementedError

    def _terminate(self, envs: Any) -> None:
        """Makes the newest steps of these environments terminal."""
        raise NotImplementedError

    @property
    def _places(self) -> int:
        return self.buffer_size * self.n_envs

    def _ids_at(self, steps: Any, envs: Any) -> Any:
        """Returns the ids at places of the ring. A place that was never written has a negative one."""
        newest = self.table.rows_written - 1
        return newest - (newest + self._first_place - steps * self.n_envs - envs) % self._places

    def size(self) -> int:
        """Returns how many steps the buffer holds. As for `buffer_size`, a step is a row of every
        environment.
        """
        return min(len(self.table) // self.n_envs, self.buffer_size)

    @property
    def pos(self) -> int:
        """The index at which the arrays will show the next step. It cannot be changed."""
        self._told_pos = (self.table.rows_written + self._first_place) // self.n_envs % self.buffer_size
        return self._told_pos

    @pos.setter
    def pos(self, value: int) -> None:
        if value != self.pos:
            raise SchemaError("pos follows from the table, and cannot be set: reset() empties the buffer")

    @property
    def full(self) -> bool:
        """Whether every place has been written. Setting it fills an empty buffer with steps of zeros."""
        return self.table.rows_written >= self._places

    @full.setter
    def full(self, value: bool) -> None:
        if bool(value) == self.full:
            return
        if not value or self.table.rows_written:
            raise SchemaError("full can be set only in an empty buffer: reset() empties the buffer")

        def repeated(leaf: Any) -> Any:
            return np.broadcast_to(leaf[:, None], (self.n_envs, steps, *leaf.shape[1:]))

        writer = self.table.writer(self.n_envs)
        for first in range(0, self.buffer_size, 1024):
            steps = min(1024, self.buffer_size - first)
            writer.extend(map_tree(repeated, self._blank_step()))
        writer.end_episode()

    def _array(
        self,
        name: str,
        values_of: Callable[[Any], Any],
        write: Callable[[Any, Any], bool] | None = None,
        blank: Any = None,
    ) -> RingArray:
        """Returns the array of what `values_of` finds in each row. Empty places have `blank`, or zeros."""
        blank = values_of(self._blank_step())[0] if blank is None else blank

        def read(steps: Any) -> Any:
            wanted = self._ids_at(steps[:, None], np.arange(self.n_envs))
            ids, places = np.unique(wanted, return_inverse=True)
            values = np.full((len(ids), *blank.shape), blank, blank.dtype)
            for batch in read_stored(self.table, ids[ids >= 0]):
                values[ids.searchsorted(batch.ids)] = values_of(self._late_flags.apply(batch))
            return values[places.reshape(wanted.shape)]

        return RingArray(name, self.buffer_size, read, write)

    def _observation_arrays(self, name: str, part_of: Callable[[Any], Any]) -> Any:
        def array(key: str) -> RingArray:
            return self._array(f"{name}[{key!r}]", lambda rows: part_of(rows)["observation"][key])

        if isinstance(self.obs_shape, dict):
            return {key: array(key) for key in self.obs_shape}
        return self._array(name, lambda rows: part_of(rows)["observation"])

    @property
    def observations(self) -> Any:
        """The observations, as a read-only array of [buffer_size, n_envs, ...], or a dict of those."""
        return self._observation_arrays("observations", lambda rows: rows)

    @property
    def next_observations(self) -> Any:
        """The observation after each step, laid out as `observations` is."""
        return self._observation_arrays("next_observations", lambda rows: rows["next"])

    @property
    def actions(self) -> Any:
        """The actions, as a read-only array."""
        return self._array("actions", lambda rows: rows["action"])

    @property
    def rewards(self) -> Any:
        """The rewards, as a read-only array."""
        return self._array("rewards", lambda rows: rows["next"]["reward"][:, 0])

    @property
    def timeouts(self) -> Any:
        """1 where an episode met a time limit, as a read-only array."""
        return self._array("timeouts", lambda rows: rows["next"]["truncated"].astype(np.float32))

    @property
    def dones(self) -> Any:
        """1 where an episode ended. Only the newest step can be assigned to, and only to end its episodes."""
        return self._array("dones", lambda rows: ends_episode(rows).astype(np.float32), self._set_dones)

    def _set_dones(self, index: Any, value: Any) -> bool:
        step, *envs = index if isinstance(index, tuple) else (index,)
        # Other writers may have moved the ring on since the caller read pos.
        newest = {(pos - 1) % self.buffer_size for pos in (self._told_pos, self.pos)}
        if not isinstance(step, int | np.integer) or step % self.buffer_size not in newest:
            return False
        if not (np.asarray(value) == 1).all():
            return False
        self._terminate(np.arange(self.n_envs)[tuple(envs)].reshape(-1))
        return True
