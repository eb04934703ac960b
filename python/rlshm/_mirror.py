"""Mirrors: copies of tables in the memory of a GPU."""

from collections.abc import Iterator
from typing import Any, NoReturn

from . import _core
from ._batches import batch_as_tensordict
from ._common import Closing, Openable, whole_number
from ._devices import device_code
from ._epoch import Epoch
from ._options import (
    FieldName,
    Weighting,
    field_paths,
    row_options,
    sample_options,
    slice_options,
)
from ._selection import DrawOptions, Fields, Future, Selections, extended


class Mirror(Closing):
    """This process's copy of a table in the memory of a GPU, from which kernels draw batches.

    `Table.mirror` returns one. Its calls queue work on the current stream. New rows that are compressed or
    can spill are first read on the host.
    """

    table: Any
    """The table that is mirrored."""
    device: str
    """The GPU that has the mirror and its batches, such as "cuda:0"."""
    nbytes: int
    """How much of the GPU's memory the mirror takes."""

    def __init__(
        self, table: Openable, default_beta: float | None, device: Any, fields: Any, timeout: float | None
    ) -> None:
        code, paths = device_code(device), field_paths(fields, "fields=")
        self._capsule, self.nbytes = _core.mirror_open(table._capsule, code, paths, table._is_torch, timeout)
        self.table, self.device = table, f"cuda:{code - 1}"
        self._default_beta = default_beta
        self._selections = Selections()
        self._is_tensordict = table.framework == "tensordict"

    def refresh(self, *, timeout: float | None = None) -> None:
        """Queues the copy of the rows that are new. Call it between the replays of a CUDA graph.

        It waits for the stream once for each quarter of the table that is written.
        """
        _core.mirror_refresh(self._capsule, timeout)

    def sample(
        self,
        batch_size: int,
        *,
        fields: Fields | None = None,
        future: Future | None = None,
        beta: float | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        out: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Refreshes the mirror, and draws a batch as `Table.sample` does. The ids are on the GPU too.

        Inside the capture of a CUDA graph it only draws, and each replay gives other rows. A sample of a
        prioritized table, or with `future`, cannot be captured.
        """
        options: DrawOptions | None = None
        beta = self._default_beta if beta is None else beta
        if beta is not None or n_step is not None or gamma is not None or reward is not None:
            options = row_options(beta, n_step, gamma, reward)
        if fields is not None or future is not None:
            options = extended(options, self._select(fields, future, timeout))
        batch = _core.mirror_sample(self._capsule, batch_size, None, out, options, timeout)
        return batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def sample_slices(
        self,
        num_slices: int,
        slice_len: int,
        *,
        fields: Fields | None = None,
        future: Future | None = None,
        cross_episodes: bool = False,
        weighting: Weighting = "slice",
        pad: bool = False,
        beta: float | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        out: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Refreshes the mirror, and draws slices as `Table.sample_slices` does. It cannot be captured."""
        beta = self._default_beta if beta is None else beta
        options: DrawOptions | None = slice_options(slice_len, beta, n_step, gamma, reward, pad, weighting)
        if fields is not None or future is not None or cross_episodes:
            options = extended(options, self._select(fields, future, timeout), cross_episodes)
        batch = _core.mirror_sample(self._capsule, num_slices, slice_len, out, options, timeout)
        return batch_as_tensordict(batch) if self._is_tensordict and out is None else batch

    def _select(self, fields: Fields | None, future: Future | None, timeout: float | None) -> object:
        if fields is None and future is None:
            return None
        return self._selections.find(_core.select_fields, self._capsule, fields, future, timeout)

    def epoch(
        self,
        batch_size: int,
        *,
        fields: Fields | None = None,
        future: Future | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        reward: FieldName | None = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """Returns an iterator of batches that has each stored row once, as `Table.epoch` does."""

        def draw(count: int, options: DrawOptions) -> Any:
            return _core.mirror_sample(self._capsule, count, None, None, options, timeout)

        count, options = (
            whole_number(batch_size, "batch_size=", 1),
            extended(sample_options(None, n_step, gamma, reward), self._select(fields, future, timeout)),
        )
        return Epoch(self.table, timeout).batches(draw, count, options)

    def close(self) -> None:
        """Waits for the GPU, and frees the mirror. No graph that captured it may be replayed afterwards.

        Dropping a mirror frees its memory too, a little later, unless a graph has captured it.
        """
        if self._capsule is not None:
            _core.mirror_close(self._capsule, None)
        self._capsule = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a mirror belongs to one process: pass its table, and call mirror() there")

    def __repr__(self) -> str:
        state = "closed" if self._capsule is None else f"{self.nbytes / 2**20:,.1f} MiB"
        return f"<rlshm.Mirror of {self.table.handle!r} on {self.device}: {state}>"
