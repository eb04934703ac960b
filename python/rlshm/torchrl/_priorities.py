"""Moving priorities between a table and the trees of one of TorchRL's prioritized samplers."""

import copy
from typing import Any

import torch
from torchrl.data.replay_buffers import samplers

# The calls of a given sampler that are redirected to the table.
REDIRECTED = ("update_priority", "mark_update")


def is_prioritized(sampler: Any) -> bool:
    return isinstance(sampler, samplers.PrioritizedSampler)


def detached(sampler: Any) -> Any:
    """Returns a copy of a sampler that knows no table. A prioritized one has trees of one leaf."""
    if not is_prioritized(sampler):
        return copy.deepcopy(sampler)
    made = object.__new__(type(sampler))
    made.__dict__ = {name: value for name, value in vars(sampler).items() if name not in REDIRECTED}
    if hasattr(made, "_cache"):
        made._cache = {key: value for key, value in made._cache.items() if key.startswith("static")}
    made._max_capacity, made._rng = 1, None
    made._init()
    return made


def fill_trees(sampler: Any, priorities: Any) -> Any:
    """Gives a sampler one priority for each place, where NaN means no row, and returns the sampler."""
    if sampler._max_capacity != len(priorities):
        sampler._max_capacity = len(priorities)
        sampler._init()
    places = torch.arange(len(priorities), device=sampler.device)
    leaves = ((priorities + sampler._eps) ** float(sampler.alpha)).to(sampler.device, sampler.dtype)
    is_empty = priorities.isnan().to(sampler.device)
    sampler._sum_tree[places] = leaves.masked_fill(is_empty, 0)
    sampler._min_tree[places] = leaves.masked_fill(is_empty, torch.finfo(sampler.dtype).max)
    sampler._max_priority = None if is_empty.all() else tuple(priorities.nan_to_num(0).float().max(0))
    return sampler


def priorities_of_leaves(leaves: Any, alpha: float, eps: float) -> Any:
    return (leaves.double() ** (1 / alpha) - eps).clamp(min=0) if alpha else torch.ones(len(leaves))
