"""Storing an optimizer, and loading one whose state may not exist yet or may be sharded in another way."""

import sys
from collections.abc import Mapping
from typing import Any

from ._errors import SchemaError
from ._outlines import describes_array
from ._plans import WRAPPED


def is_optimizer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def _class_name(optimizer: Any) -> str:
    """Looks through a wrapper, such as accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    return _class_name(inner) if is_optimizer(inner) else type(optimizer).__name__


def optimizer_state(optimizer: Any) -> dict[str, Any]:
    return {**optimizer.state_dict(), "class": _class_name(optimizer)}


def sparing_scalars(optimizer: Any, dtype: Any) -> dict[str, Any]:
    """Returns `dtype` as patterns that leave step counts and rates alone: bfloat16 cannot count past 256."""
    tensor = sys.modules["torch"].Tensor
    is_scalar: dict[str, bool] = {}
    for part, dicts in ("state", optimizer.state.values()), ("param_groups", optimizer.param_groups):
        for name, value in (item for each in dicts for item in each.items()):
            if isinstance(value, tensor):
                pattern = f"{part}.*.{name}"
                is_scalar[pattern] = is_scalar.get(pattern, True) and (value.ndim == 0 or name == "step")
    if any(isinstance(each, tensor) for group in optimizer.param_groups for each in group.get("betas", ())):
        is_scalar["param_groups.*.betas.*"] = True
    spared = {pattern: None for pattern, each in is_scalar.items() if each}
    return {**spared, **(dtype if isinstance(dtype, Mapping) else {"*": dtype}), **spared}


def _check_fit(optimizer: Any, stored: Any) -> None:
    if not isinstance(stored, dict) or stored.keys() - {"class"} != {"state", "param_groups"}:
        raise SchemaError("these weights were not published from an optimizer")
    if stored.get("class", own_class := _class_name(optimizer)) != own_class:
        raise SchemaError(f"the stored optimizer is of class {stored['class']}, but this one is {own_class}")
    own_sizes, sizes = (
        [len(group["params"]) for group in each] for each in (optimizer.param_groups, stored["param_groups"])
    )
    if own_sizes != sizes:
        raise SchemaError(
            f"the stored optimizer has groups of {sizes} parameters, but this one has {own_sizes}"
        )
    # A state dict that was published as a tree has no class, and only its options tell.
    lacking = optimizer.defaults.keys() - stored["param_groups"][0].keys()
    if lacking and "class" not in stored:
        raise SchemaError(
            f"the stored optimizer has no option {min(lacking)}, so it is not of class {own_class}"
        )


def _unwrapped_name(name: str) -> str:
    return ".".join(part for part in name.removeprefix("module.").split(".") if part not in WRAPPED)


def _stored_numbers(own_group: dict[str, Any], stored_group: dict[str, Any]) -> list[int]:
    """Returns the stored number of each of a group's parameters: by name if both have names."""
    own, stored = (
        list(map(_unwrapped_name, each.get("param_names", ()))) for each in (own_group, stored_group)
    )
    if not own or not stored or own == stored:
        return list(stored_group["params"])
    numbers = dict(zip(stored, stored_group["params"], strict=True))
    if lacking := [name for name in own if name not in numbers]:
        raise SchemaError(f"the stored optimizer has no parameter {lacking[0]} in that parameter's group")
    if len(set(own)) < len(own):
        raise SchemaError(
            "this optimizer has two parameters of one name, and another order than the stored one"
        )
    return [numbers[name] for name in own]


def _fresh(node: Any) -> Any:
    """Returns a part of an outline with a new tensor for each array."""
    torch = sys.modules["torch"]
    if describes_array(node):
        return torch.empty(node[1], dtype=getattr(torch, node[0]))
    if isinstance(node, dict):
        return {key: _fresh(each) for key, each in node.items()}
    return type(node)(map(_fresh, node)) if type(node) in (list, tuple) else node


def state_like(optimizer: Any, stored: Any) -> dict[str, Any]:
    """Returns a state dict with the keys of `stored`, an outline, to pull into and then to `load_state`.

    A tensor of its parameter's shape is sharded as the parameter is. Tensors that the optimizer has already
    are used again.
    """
    torch = sys.modules["torch"]
    _check_fit(optimizer, stored)
    by_number = {
        number: parameter
        for own, group in zip(optimizer.param_groups, stored["param_groups"], strict=True)
        for number, parameter in zip(_stored_numbers(own, group), own["params"], strict=True)
    }

    def entry(parameter: Any, name: str, value: Any) -> Any:
        if not describes_array(value) or name == "step":
            return _fresh(value)
        dtype, shape = getattr(torch, value[0]), value[1]
        own = optimizer.state.get(parameter, {}).get(name)
        if isinstance(own, torch.Tensor) and own.dtype == dtype:
            return own
        if shape == parameter.shape:
            return torch.empty_like(parameter.detach(), dtype=dtype)
        # Factored moments have the parameter's size, or 1, along each of their axes.
        if len(shape) == parameter.ndim and any(
            a not in (1, b) for a, b in zip(shape, parameter.shape, strict=True)
        ):
            raise SchemaError(
                f"the stored {name} is {list(shape)}, but its parameter is {list(parameter.shape)}"
            )
        return _fresh(value)

    state = {
        number: {name: entry(by_number[number], name, value) for name, value in entries.items()}
        for number, entries in stored["state"].items()
    }
    return {**stored, "state": state, "param_groups": _fresh(stored["param_groups"])}


def load_state(optimizer: Any, state: dict[str, Any]) -> None:
    """torch matches parameters by position, so the stored ones are first put into the optimizer's order."""
    for own, group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group["params"] = _stored_numbers(own, group)
        if "param_names" in own:
            group["param_names"] = own["param_names"]
    optimizer.load_state_dict({key: state[key] for key in ("state", "param_groups")})
