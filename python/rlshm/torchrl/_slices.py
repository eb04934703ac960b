"""Drawing from a table what a `SliceSampler` would draw."""

from typing import Any

import torch
from tensordict import unravel_key

from .._errors import SchemaError
from .._results import Batch, map_tree
from .._table import Table

DONE = ("next", "done")
_USUAL_TRAJECTORY_KEYS = [("collector", "traj_ids"), "episode"]


class _Indivisible(SchemaError, RuntimeError):
    pass


def boundary_keys(sampler: Any) -> tuple[list[Any], list[Any]]:
    """Returns the keys of the trajectory ids that a sampler looks for, and of the flags it uses otherwise."""
    ends = getattr(sampler, "end_keys", None) or [getattr(sampler, "end_key", None) or DONE]
    if not getattr(sampler, "_fetch_traj", True):
        return [], list(ends)
    key = getattr(sampler, "traj_key", None)
    return [unravel_key(key)] if key else _USUAL_TRAJECTORY_KEYS, list(ends)


def table_can_follow(sampler: Any) -> bool:
    """Whether a slice sampler has only settings that `Table.sample_slices` has too."""
    has_own_layout = sampler.fragmented or sampler.pad_output or sampler.output_layout != "flat"
    return not (has_own_layout or any(sampler.span) or "static-stop-and-length" in sampler._cache)


def count_and_length(sampler: Any, size: int) -> tuple[int, int]:
    given = int(sampler.num_slices or sampler.slice_len)
    if size % given:
        part = "number of slices" if sampler.num_slices else "slice length"
        raise _Indivisible(f"The batch-size must be divisible by the {part}, and {size} is not by {given}")
    return (given, size // given) if sampler.num_slices else (size // given, given)


def draw_slices(table: Table, sampler: Any, size: int, options: dict[str, Any]) -> tuple[Batch, Any]:
    """Returns slices one after another, and for each row whether it starts a slice."""
    count, length = count_and_length(sampler, size)
    weighting: Any = "episode" if table.alpha is None else "slice"
    slices = table.sample_slices(count, length, weighting=weighting, pad=not sampler.strict_length, **options)
    rows = None if sampler.strict_length else (slices.ids >= 0).flatten()

    def flat(leaf: Any) -> Any:
        return leaf.flatten(0, 1) if rows is None else leaf.flatten(0, 1)[rows]

    batch = Batch(map_tree(flat, slices))
    batch.ids = flat(slices.ids)
    if hasattr(slices, "weights"):
        batch.weights = flat(slices.weights[:, None].expand(count, length))
    if hasattr(slices, "discounts"):
        batch.discounts = flat(slices.discounts)
    return batch, flat((torch.arange(length, device=options["device"]) == 0).expand(count, length))[:, None]


def boundary_flags(sampler: Any, data: Any, is_first: Any) -> dict[Any, Any]:
    """Returns the flags that make each slice start as an episode does, and end as if truncated."""

    def marked(key: Any, mark: Any) -> Any:
        stored = data.get(key, None)
        return mark if stored is None else stored | mark.reshape(-1, *[1] * (stored.ndim - 1))

    found = {}
    if sampler.init_key is not None and sampler.init_key in data.keys(True):
        found[unravel_key(sampler.init_key)] = marked(sampler.init_key, is_first)
    if (truncated := sampler.truncated_key) is not None:
        truncated = unravel_key(truncated)
        parent = truncated[:-1] if isinstance(truncated, tuple) else ()
        done, terminated = ((*parent, name) if parent else name for name in ("done", "terminated"))
        is_last = is_first.roll(-1, 0)
        found |= {key: marked(key, is_last) for key in (truncated, done)}
        found[terminated] = marked(terminated, torch.zeros_like(is_last))
    return found
