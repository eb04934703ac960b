"""A TorchRL sampler that stands for the user's, with the table's priorities as its state."""

import os
from typing import Any

import numpy as np
import torch
from tensordict import unravel_key
from torchrl.data.replay_buffers import samplers

from .._errors import SchemaError
from .._options import DEFAULT_BETA, sample_options
from ._drawing import Drawing, is_same_alpha
from ._priorities import REDIRECTED, detached, fill_trees, is_prioritized, priorities_of_leaves
from ._slices import boundary_keys
from ._storage import PrivateState, TableStorage


def _default_sampler(alpha: float | None) -> Any:
    return samplers.RandomSampler() if alpha is None else samplers.PrioritizedSampler(1, alpha, DEFAULT_BETA)


def _check(source: Any, alpha: float | None) -> None:
    if not isinstance(source, samplers.Sampler):
        raise SchemaError(f"sampler= is a TorchRL sampler, or makes one, and not a {type(source).__name__}")
    if isinstance(source, samplers.ConsumingSampler | samplers.SamplerEnsemble | TableSampler):
        raise SchemaError(f"sampler= cannot be a {type(source).__name__}")
    if not is_prioritized(source):
        return
    if not is_same_alpha(source.alpha, alpha):
        raise SchemaError(
            f"the sampler has alpha={source.alpha}, so the table must too, and it has alpha={alpha}"
        )
    if type(source).update_priority is not samplers.PrioritizedSampler.update_priority:
        raise SchemaError("sampler= has an update_priority of its own, and the priorities are the table's")


def _blank_sampler() -> "TableSampler":
    return object.__new__(TableSampler)


class TableSampler(Drawing):
    """Stands for a TorchRL sampler, its `source`, whose settings are this object's attributes too."""

    # The attributes that a pickle keeps, and all that are not the source's.
    _KEPT = ("returns", "has_hidden_ends", "_storage", "_is_default", "_is_uniform", "_made_in")
    _OWN = frozenset(
        (
            *_KEPT,
            "source",
            "_outline",
            "_epoch",
            "_epoch_rows",
            "_has_episodes",
            "_viewer",
            "_seed",
            "_lock",
            "_rng",
        )
    )

    def __init__(self, source: Any, storage: TableStorage, returns: dict[str, Any]) -> None:
        self._is_default = source is None
        if source is None:
            source = _default_sampler(storage.table.alpha)
        elif callable(source) and not isinstance(source, samplers.Sampler):
            source = source()
        _check(source, storage.table.alpha)
        self.source, self._storage = source, storage
        storage.boundary_keys = []
        if self.is_slicing:
            storage.boundary_keys = [unravel_key(key) for keys in boundary_keys(source) for key in keys]
        self.returns = returns
        self.has_hidden_ends = False
        self._made_in = os.getpid()
        is_random = type(source) is samplers.RandomSampler
        self._is_uniform = is_random and storage.table.alpha is None and returns["n_step"] is None
        self._start()
        if returns["n_step"] is None:
            sample_options(None, **returns)  # This refuses gamma= and reward= alone.
        elif not (self._table_can_draw() or self._is_epoch):
            self._refuse_returns()

    def _start(self) -> None:
        super()._start()
        if is_prioritized(self.source):
            for name in REDIRECTED:
                setattr(self.source, name, getattr(self, name))

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN or name.startswith("__"):
            raise AttributeError(name)
        if name in ("_sum_tree", "_min_tree", "max_size", "_max_priority") and is_prioritized(self.source):
            fill_trees(self.source, self._priorities_by_place())
        if name == "_cache" and self.is_slicing and self._outline is None and self._table_can_draw():
            raise PrivateState(
                "a slice sampler's _cache is refused: the table draws the slices, from its own episode index"
            )
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            object.__setattr__(self, name, value)
        if name not in self._OWN or name == "_rng":
            setattr(self.source, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # TorchRL's trainers and collectors ask with isinstance() whether to update priorities, and the like.
        return type(vars(self).get("source", self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_sampler, (), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self._KEPT}
        if not is_prioritized(self.source):
            return state | {"source": self.source}
        # TorchRL refuses to send a prioritized sampler to another process, so only its settings go.
        source = detached(self.source)
        settings = {name: value for name, value in vars(source).items() if not name.endswith("_tree")}
        return state | {"prioritized": (type(source), settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "prioritized" in state:
            kind, settings = state.pop("prioritized")
            state["source"] = source = object.__new__(kind)
            source.__dict__ = settings
            source._init()
        self.__dict__.update(state)
        self._start()

    def __repr__(self) -> str:
        return f"TableSampler({self.source!r})"

    @property
    def default_priority(self) -> float:
        """The priority that a new row gets: the largest among the stored rows, or 1."""
        if not is_prioritized(self.source) or not len(self._storage):
            return 1.0
        return float(self._priorities_by_place().nan_to_num(0).max())

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Sets the priorities of rows, by their ids or places."""
        if self._storage.table.alpha is None:
            places = self._storage.index_of(
                torch.as_tensor(self._storage.numbers_of(index)) % self._storage.places
            )
            self.source.update_priority(places, priority, storage=self._storage)
            return
        ids, values = self._storage.ids_of(index), torch.as_tensor(priority).detach()
        if values.numel() == 1 or values.numel() == ids.size:
            ids, values = ids.reshape(-1), values.reshape(-1 if values.numel() > 1 else ())
        self._storage.table.update_priorities(ids, values)

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        """Gives rows the priority of new ones."""
        if is_prioritized(self.source):
            self.update_priority(index, self.default_priority)

    def _empty(self) -> None:
        self._epoch = self._outline = None
        self.has_hidden_ends = False
        if not is_prioritized(self.source):
            self.source._empty()

    def _filled(self) -> Any:
        """Returns the source, with the table's priorities if it has trees."""
        return (
            fill_trees(self.source, self._priorities_by_place())
            if is_prioritized(self.source)
            else self.source
        )

    def _store_priorities(self) -> None:
        """Moves priorities that were just loaded into the source's trees on to the table."""
        if is_prioritized(source := self.source):
            count = min(len(self._storage), source._max_capacity)
            leaves = torch.as_tensor(source._sum_tree[torch.arange(count)])
            priorities = priorities_of_leaves(leaves, float(source.alpha), source._eps)
            self._storage.table.update_priorities(self._storage.ids_at(np.arange(count)), priorities)

    def state_dict(self) -> dict[str, Any]:
        """Returns the source's state, with the table's priorities by place."""
        return dict(self._filled().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the source's state, and gives the stored rows its priorities."""
        self._filled().load_state_dict(state_dict)
        self._store_priorities()

    def dumps(self, path: Any) -> None:
        """Saves what `state_dict` returns."""
        self._filled().dumps(path)

    def loads(self, path: Any) -> None:
        """Loads what `dumps` saved, and gives the stored rows its priorities."""
        self._filled().loads(path)
        self._store_priorities()
