"""Drawing from a table what one of TorchRL's samplers would draw."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torchrl.data.replay_buffers import samplers

from .._epoch import Epoch
from .._errors import SchemaError
from .._options import DEFAULT_BETA, DEFAULT_GAMMA, sample_options
from .._results import map_tree
from .._table import Table
from ._nesting import as_tensordict

_SUPPORTED = (
    samplers.RandomSampler,
    samplers.PrioritizedSampler,
    samplers.SliceSampler,
    samplers.PrioritizedSliceSampler,
    samplers.SamplerWithoutReplacement,
)
# The samplers' options that rlshm lacks, each with the value that switches it off.
_UNSUPPORTED_OPTIONS = {
    "span": (False, False),
    "fragmented": False,
    "pad_output": False,
    "output_layout": "flat",
    "shuffle": True,
    "replacement": True,
    "_eps": 1e-8,
}


def _check(source: Any, alpha: float | None) -> None:
    if type(source) not in _SUPPORTED:
        known = ", ".join(kind.__name__ for kind in _SUPPORTED)
        raise SchemaError(f"sampler= is a {type(source).__name__}, and rlshm stands in for {known}")
    for option, unused in _UNSUPPORTED_OPTIONS.items():
        if getattr(source, option, unused) != unused:
            raise SchemaError(
                f"rlshm has nothing for a sampler's {option.lstrip('_')}={getattr(source, option)!r}"
            )
    wanted = getattr(source, "alpha", None)
    if wanted != alpha and not isinstance(source, samplers.SamplerWithoutReplacement):
        raise SchemaError(f"the sampler has alpha={wanted}, so the table must too, and it has alpha={alpha}")


class TableSampler(samplers.Sampler):  # type: ignore[misc]
    """A sampler that copies the settings of a TorchRL sampler.

    Its state, such as priorities, is the table's.
    """

    def __init__(self, source: Any, table: Table, returns: dict[str, Any]) -> None:
        super().__init__()
        if source is not None:
            _check(source, table.alpha)
        self.table = table
        self.returns = returns  # n_step, gamma and reward
        self.source = source if hasattr(source, "beta") else SimpleNamespace(beta=DEFAULT_BETA)
        self.reduction = getattr(source, "reduction", "max")
        self.is_epoch = isinstance(source, samplers.SamplerWithoutReplacement)
        self.drop_last = getattr(source, "drop_last", False)
        self.num_slices, self.slice_len = (
            getattr(source, "num_slices", None),
            getattr(source, "slice_len", None),
        )
        self.strict_length = getattr(source, "strict_length", True)
        self.truncated_key, self.init_key = (
            getattr(source, "truncated_key", None),
            getattr(source, "init_key", None),
        )
        self.end_keys = getattr(source, "end_keys", None) or [getattr(source, "end_key", ("next", "done"))]
        traj_key = getattr(source, "traj_key", None)
        self.traj_keys = [traj_key] if traj_key else [("collector", "traj_ids"), "episode"]
        if not getattr(source, "_fetch_traj", True):
            self.traj_keys = []
        self._ran_out = False
        self._epoch: Epoch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "source": SimpleNamespace(beta=self.beta),
            "_epoch": None,
            "_rng": None,
        }

    @property
    def alpha(self) -> float | None:
        """The exponent of the table's priorities, or None if the table is not prioritized."""
        return self.table.alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It follows the original sampler's, so schedulers work."""
        return float(self.source.beta)

    @beta.setter
    def beta(self, value: float) -> None:
        self.source.beta = value

    @property
    def ran_out(self) -> bool:
        """Whether the last batch ended an epoch of a sampler without replacement."""
        return self._ran_out

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._ran_out = value

    def draw(self, size: int, device: Any, timeout: float | None) -> tuple[Any, dict[Any, Any]]:
        """Draws `size` rows, and returns them with TorchRL's info dict."""
        options: dict[str, Any] = self.returns | {"device": device, "timeout": timeout}
        if self.table.alpha is not None and not self.is_epoch:
            options["beta"] = self.beta
        if self.num_slices or self.slice_len:
            return self._draw_slices(size, options)
        batch = self._next_of_epoch(size, options) if self.is_epoch else self.table.sample(size, **options)
        info = {"index": batch.ids}
        if hasattr(batch, "weights"):
            info["priority_weight"] = batch.weights
        if hasattr(batch, "discounts"):
            info |= self._horizons(batch.discounts)
        return as_tensordict(batch, batch.ids.shape, device), info

    def _horizons(self, discounts: Any) -> dict[str, Any]:
        """Returns the entries from which TorchRL's value estimators discount an n-step return.

        They raise their own gamma to "steps_to_next_obs". After termination, any number of steps will do.
        """
        gamma = DEFAULT_GAMMA if self.returns["gamma"] is None else self.returns["gamma"]
        steps = torch.full_like(discounts, self.returns["n_step"])
        if 0 < gamma < 1:
            steps = torch.where(discounts > 0, discounts.log() / math.log(gamma), steps)
        return {"gamma": discounts[:, None], "steps_to_next_obs": steps.round().long()}

    def _next_of_epoch(self, size: int, options: dict[str, Any]) -> Any:
        epoch_options = sample_options(None, **self.returns)
        draw = self.table._epoch_draw(options["device"], options["timeout"])
        least = size if self.drop_last else 1
        for is_fresh in (False, True):
            if is_fresh or self._epoch is None:
                self._epoch = Epoch(self.table, options["timeout"])
            elif self._epoch.left < least:
                continue
            batch = self._epoch.next_batch(draw, size, epoch_options)
            if batch is not None and len(batch.ids) >= least:
                self._ran_out = self._epoch.left < least
                return batch
        raise SchemaError(f'table "{self.table.name}" has too few rows for a batch')

    def _draw_slices(self, size: int, options: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        given = int(self.num_slices or self.slice_len or 1)
        if size % given:
            raise SchemaError(
                f"the batch size {size} does not divide by the sampler's num_slices or slice_len, {given}"
            )
        count, length = (given, size // given) if self.num_slices else (size // given, given)
        weighting: Any = "episode" if self.table.alpha is None else "slice"
        batch = self.table.sample_slices(
            count, length, weighting=weighting, pad=not self.strict_length, **options
        )
        rows = None if self.strict_length else (batch.ids >= 0).flatten()

        def flat(leaf: Any) -> Any:
            return leaf.flatten(0, 1) if rows is None else leaf.flatten(0, 1)[rows]

        info: dict[Any, Any] = {"index": flat(batch.ids)}
        data = as_tensordict(map_tree(flat, batch), info["index"].shape, options["device"])
        if hasattr(batch, "weights"):
            info["priority_weight"] = flat(batch.weights[:, None].expand(count, length))
        if hasattr(batch, "discounts"):
            info |= self._horizons(flat(batch.discounts))
        is_first = flat((torch.arange(length, device=options["device"]) == 0).expand(count, length))[:, None]
        return data, info | self._slice_boundaries(data, is_first)

    def _slice_boundaries(self, data: Any, is_first: Any) -> dict[Any, Any]:
        """Returns the flags that make each slice start as an episode does, and end as if truncated."""

        def marked(key: Any, mark: Any) -> Any:
            stored = data.get(key, None)
            return mark if stored is None else stored | mark.reshape(-1, *[1] * (stored.ndim - 1))

        found = {}
        if self.init_key is not None and self.init_key in data.keys(True):
            found[self.init_key] = marked(self.init_key, is_first)
        if self.truncated_key is not None:
            parent = self.truncated_key[:-1] if isinstance(self.truncated_key, tuple) else ()
            is_last, terminated = is_first.roll(-1, 0), (*parent, "terminated")
            found |= {key: marked(key, is_last) for key in (self.truncated_key, (*parent, "done"))}
            found[terminated] = marked(terminated, torch.zeros_like(is_last))
        return found

    def sample(self, storage: Any, batch_size: int) -> Any:
        """Raises SchemaError, since a table cannot choose rows without copying them."""
        raise SchemaError("a table chooses and copies rows in one step: call the buffer's sample()")

    def _empty(self) -> None:
        self._epoch = None

    def state_dict(self) -> dict[str, Any]:
        """Returns the sampler's own state, which is only `beta`."""
        return {"beta": self.beta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores `beta` from a result of `state_dict`."""
        self.beta = state_dict["beta"]

    def dumps(self, path: Any) -> None:
        """Saves nothing, since priorities are saved with the rows."""

    def loads(self, path: Any) -> None:
        """Loads nothing, since priorities are loaded with the rows."""
