"""Mixes: batches that are drawn from several tables in fixed shares."""

import copy
from collections.abc import Mapping
from typing import Any

from . import _core
from ._batches import batch_as_tensordict
from ._devices import HOST, device_code
from ._errors import SchemaError
from ._jax import jax_device
from ._jax_table import batch_as_jax
from ._mirror import Mirror
from ._options import DEFAULT_BETA, FieldName, Weighting, number, row_options, slice_options
from ._prefetch import Batches, prefetched
from ._selection import DrawOptions, Fields, Future, Request, Selections, extended
from ._table import Table, as_ids


def _open(mixed: "Mix", request: Request, timeout: float | None) -> object:
    parts = tuple((source._capsule, share) for source, share in zip(mixed.tables, mixed.shares, strict=True))
    return _core.mix_open(parts, request, mixed._is_torch, timeout)


class Mix:
    """Several tables, or several mirrors on one GPU, that are sampled as one. `rlshm.mix` returns one.

    A batch has each table's rows in turn, and `.sources` has the index in `tables` for each row or slice. The
    mix keeps its tables and mirrors open until it is dropped.
    """

    tables: tuple[Table | Mirror, ...]
    """The tables or mirrors, in the order in which they were given."""
    shares: tuple[float, ...]
    """The fraction of a batch that each table gives. The fractions add up to 1."""

    def __init__(self, shares: Mapping[Any, float]) -> None:
        is_mapping = isinstance(shares, Mapping) and len(shares) > 0
        if not is_mapping or not all(isinstance(source, Table | Mirror) for source in shares):
            raise SchemaError(
                f"a mix is a dict such as {{online: 0.5, offline: 0.5}} of tables, not {shares!r}"
            )
        given = [number(share, "a share") for share in shares.values()]
        if min(given) < 0 or sum(given) == 0:
            raise SchemaError(f"shares are at least 0, and not all 0, unlike {given}")
        self.tables, self.shares = tuple(shares), tuple(share / sum(given) for share in given)
        tables = [source.table if isinstance(source, Mirror) else source for source in shares]
        if len(frameworks := {table.framework for table in tables}) > 1:
            raise SchemaError(f"the tables of a mix must have one framework, not {sorted(frameworks)}")
        if len(devices := {getattr(source, "device", None) for source in shares}) > 1:
            raise SchemaError("a mix has only tables, or only mirrors on one GPU")
        self._names = [table.name for table in tables]
        self._is_mirrored = devices != {None}
        self._is_torch, self._is_tensordict = tables[0]._is_torch, frameworks == {"tensordict"}
        self._is_jax = frameworks == {"jax"}
        self._jax_device: Any = None  # where batches go by default
        self._default_beta = DEFAULT_BETA if any(table.alpha is not None for table in tables) else None
        self._selections = Selections()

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
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Draws each table's share of a batch, as `Table.sample` does. Waits for each table that has a share.

        A share that is not a whole number of rows is rounded up or down at random, so that it is right on
        average. The tables must agree in the fields that the batch has. If any table is prioritized, the
        batch has `.weights`, which are 1 for the rows of the others.
        """
        options = row_options(self._default_beta if beta is None else beta, n_step, gamma, reward)
        return self._draw(batch_size, None, options, fields, future, out, device, timeout)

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
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Draws each table's share of the slices, as `Table.sample_slices` does."""
        beta = self._default_beta if beta is None else beta
        options = extended(
            slice_options(slice_len, beta, n_step, gamma, reward, pad, weighting), None, cross_episodes
        )
        return self._draw(num_slices, slice_len, options, fields, future, out, device, timeout)

    def _draw(
        self,
        count: int,
        slice_len: int | None,
        options: DrawOptions,
        fields: Fields | None,
        future: Future | None,
        out: Any,
        device: Any,
        timeout: float | None,
    ) -> Any:
        if device is not None and self._is_mirrored:
            raise SchemaError("a mix of mirrors gives batches on their GPU, so it takes no device=")
        place = jax_device(device) if self._is_jax and device is not None else self._jax_device
        code = HOST if device is None or out is not None or self._is_jax else device_code(device)
        capsule = self._selections.find(_open, self, fields, future, timeout)
        batch = _core.mix_sample(capsule, count, slice_len, out, options, code, timeout)
        if out is not None:
            return batch
        if self._is_jax:
            return batch_as_jax(batch, place)
        return batch_as_tensordict(batch) if self._is_tensordict else batch

    def batches(
        self,
        batch_size: int,
        *,
        slice_len: int | None = None,
        device: Any = None,
        prefetch: int = 2,
        timeout: float | None = None,
        **options: Any,
    ) -> Batches:
        """Returns an endless iterator of samples that a thread draws ahead, as `Table.batches` does."""
        if self._is_mirrored:
            raise SchemaError("a mix of mirrors only queues work, so it has no batches(): call sample()")
        source = self
        if self._is_jax:
            source = copy.copy(self)
            source._selections = self._selections
            source._jax_device, device = jax_device(device), None
        return prefetched(source, batch_size, slice_len, device, prefetch, timeout, options)

    def update_priorities(self, batch: Any, priorities: Any, *, timeout: float | None = None) -> None:
        """Sets the priorities of the rows in one of this mix's batches, each in the table that it came from.

        `priorities` is as for `Table.update_priorities`. The rows of tables with no priorities are skipped.
        """
        if not (hasattr(batch, "sources") and hasattr(batch, "ids")):
            raise SchemaError("a mix updates priorities by the batch itself, whose .sources name the tables")
        sources, ids = as_ids(batch.sources), as_ids(batch.ids)
        if sources.ndim != 1 or sources.shape != ids.shape[:1]:
            raise SchemaError(f"the batch has ids of shape {ids.shape}, but sources of shape {sources.shape}")
        # Any selection serves, and the tables may agree only in the fields that the batch was drawn with.
        capsule = self._selections.one() or self._selections.find(_open, self, None, None, timeout)
        _core.mix_update_priorities(capsule, sources, ids, priorities, timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (dict(zip(self.tables, self.shares, strict=True)),)

    def __repr__(self) -> str:
        parts = (f"{share:.3g} of {name!r}" for name, share in zip(self._names, self.shares, strict=True))
        return f"<rlshm.Mix: {', '.join(parts)}>"


def mix(shares: Mapping[Table, float] | Mapping[Mirror, float]) -> Mix:
    """Returns a sampler over several tables, such as `mix({online: 0.5, offline: 0.5})`.

    Only the ratios of the shares count. The tables may be of different jobs, or may all be mirrors.
    """
    return Mix(shares)
