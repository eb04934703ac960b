"""Loading an optimizer, whose state may not exist yet, and may be sharded otherwise than it was stored."""

import sys
from typing import Any

from ._errors import SchemaError
from ._results import map_tree


def is_optimizer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def state_like(optimizer: Any, stored: Any) -> dict[str, Any]:
    """Returns a state dict with the keys of `stored`, a view, to pull into and then to load.

    A tensor of its parameter's shape is sharded as the parameter is. Tensors that the optimizer has already
    are used again.
    """
    torch = sys.modules["torch"]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not isinstance(stored, dict) or stored.keys() != {"state", "param_groups"}:
        raise SchemaError("these weights were not published from an optimizer")
    own_sizes, sizes = (
        [len(group["params"]) for group in each] for each in (optimizer.param_groups, stored["param_groups"])
    )
    if own_sizes != sizes:
        raise SchemaError(
            f"the stored optimizer has groups of {sizes} parameters, but this one has {own_sizes}"
        )
    by_number = dict(
        zip((n for group in stored["param_groups"] for n in group["params"]), parameters, strict=True)
    )

    def fresh(value: Any) -> Any:
        return torch.empty(value.shape, dtype=value.dtype) if isinstance(value, torch.Tensor) else value

    def entry(parameter: Any, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or name == "step":
            return map_tree(fresh, value)
        own = optimizer.state.get(parameter, {}).get(name)
        if isinstance(own, torch.Tensor) and own.dtype == value.dtype:
            return own
        if value.shape == parameter.shape:
            return torch.empty_like(parameter.detach(), dtype=value.dtype)
        # Factored moments have the parameter's size, or 1, along each of their axes.
        if value.ndim == parameter.ndim and any(
            a not in (1, b) for a, b in zip(value.shape, parameter.shape, strict=True)
        ):
            raise SchemaError(
                f"the stored {name} is {list(value.shape)}, but its parameter is {list(parameter.shape)}"
            )
        return fresh(value)

    state = {
        number: {name: entry(by_number[number], name, value) for name, value in entries.items()}
        for number, entries in stored["state"].items()
    }
    return {"state": state, "param_groups": map_tree(fresh, stored["param_groups"])}
