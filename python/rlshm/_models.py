"""Getting at the state of torch modules, and putting state into them."""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any


def as_module(model: Any) -> Any:
    """The module itself, or the one inside DistributedDataParallel. None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return None
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return as_module(model.module)
    return as_module(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def _plain(key: str) -> str:
    return key.replace("._orig_mod.", ".")  # which torch.compile puts in


def state_of(module: Any) -> dict[str, Any]:
    """Its parameters and buffers themselves, and whatever else it saves."""
    return {_plain(key): value for key, value in module.state_dict(keep_vars=True).items()}


def merge_values(target: Any, values: Any) -> Any:
    """Puts the plain values of `values` into a tree of the same shape, in place where it can be changed."""
    if target is None or isinstance(target, int | float | str | bytes):
        return values
    if isinstance(target, tuple):
        merged = [merge_values(old, new) for old, new in zip(target, values, strict=True)]
        return getattr(type(target), "_make", tuple)(merged)
    if isinstance(target, Mapping | list):
        entries: Any = target
        for key, new in values.items() if isinstance(values, dict) else enumerate(values):
            old = entries[key]
            if (merged_entry := merge_values(old, new)) is not old:
                entries[key] = merged_entry
    return target


def finish_loading(module: Any, state: dict[str, Any]) -> None:
    """After `state` was filled in place: loads the entries that are not the module's own memory.

    Extra state and the results of state-dict hooks are such entries.
    """
    own = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    if others := {key: value for key, value in state.items() if id(value) not in own}:
        keys = {_plain(key): key for key in module.state_dict(keep_vars=True)}
        module.load_state_dict({keys[key]: value for key, value in others.items()}, strict=False)
