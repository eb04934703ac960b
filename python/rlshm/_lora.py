"""Merging a PEFT model's adapters into its base weights, a layer at a time, on copies.

PEFT's own code does each merge, so the result is that of `merge_and_unload` for every kind of adapter.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._errors import SchemaError
from ._models import modules_in
from ._plans import state_of, with_prefixes
from ._shards import is_dtensor
from ._types import is_packed


def _is_adapted(module: Any) -> bool:
    return "base_layer" in module._modules or hasattr(type(module), "unload_and_optionally_merge_module")


def _copy(module: Any, child_of: Callable[[Any], Any], parameter_of: Callable[[Any], Any]) -> Any:
    """Copies a module's attributes and their containers, with other children and parameters."""
    made = object.__new__(type(module))
    own = {
        name: each.copy() if isinstance(each, dict | list | set) else each
        for name, each in vars(module).items()
    }
    own["_modules"] = {
        name: None if each is None else child_of(each) for name, each in module._modules.items()
    }
    own["_parameters"] = {
        name: None if each is None else parameter_of(each) for name, each in module._parameters.items()
    }
    vars(made).update(own)
    return made


def _unload(layer: Any, parameter_of: Callable[[Any], Any], merge: bool) -> Any:
    """Returns the module that takes an adapted layer's place, and leaves the layer as it is."""

    def copy(module: Any) -> Any:
        return _copy(module, copy, parameter_of)

    made = copy(layer)
    with sys.modules["torch"].no_grad():
        if hasattr(type(made), "unload_and_optionally_merge_module"):
            return made.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        if merge:
            made.merge()
    return made.get_base_layer()


def _clone(parameter: Any) -> Any:
    torch = sys.modules["torch"]
    if type(parameter) is not torch.nn.Parameter and not is_dtensor(parameter) and not is_packed(parameter):
        raise SchemaError(
            f"merge=True cannot merge into a {type(parameter).__name__}: dequantize the model first"
        )
    return torch.nn.Parameter(parameter.detach().clone(), requires_grad=False)


class Merge:
    """A model as it would be after `merge_and_unload`."""

    def __init__(self, module: Any) -> None:
        peft = sys.modules.get("peft")
        if peft and isinstance(module, peft.PeftModel):
            if module.active_peft_config.is_prompt_learning:
                raise SchemaError("merge=True cannot merge a learned prompt, which is not part of any weight")
            module = module.get_base_model()
        self._layers: dict[int, tuple[Any, Any]] = {}  # (what takes a layer's place, the layer), by that id
        self.base = self._without_adapters(module) if peft else module
        """A model with the merged one's keys, which shares the tensors from before the merge."""

    def _without_adapters(self, module: Any) -> Any:
        if not _is_adapted(module):
            return _copy(module, self._without_adapters, lambda parameter: parameter)
        # A wrapper with no adapter inside only has a trained copy of its module, which its merge gives.
        has_adapter = any("base_layer" in each._modules for each in modules_in(module))
        unloaded = _unload(module, lambda parameter: parameter, merge=not has_adapter)
        if has_adapter:
            self._layers[id(unloaded)] = unloaded, module
        return unloaded

    def entries(self) -> Iterator[tuple[str, Any]]:
        """Yields the merged model's entries."""
        state = state_of(self.base)
        # Layers with tied weights are merged into one copy, as they would be in the model itself.
        groups: dict[int, list[tuple[str, Any]]] = {}
        prefixes = {id(module): prefix for prefix, module in with_prefixes(self.base)}
        for number, (module, layer) in self._layers.items():
            groups.setdefault(id(next(module.parameters(), module)), []).append((prefixes[number], layer))
        merged: set[str] = set()
        for layers in groups.values():
            yield from self._merged(layers, merged)
        changed = {id(state[key]) for key in merged}
        yield from ((key, value) for key, value in state.items() if id(value) not in changed)

    @staticmethod
    def _merged(layers: list[tuple[str, Any]], keys: set[str]) -> Iterator[tuple[str, Any]]:
        clones = {id(each): each for _, layer in layers for each in layer.parameters()}
        clones = {number: _clone(each) for number, each in clones.items()}
        unloaded = [
            (prefix, _unload(layer, lambda each: clones[id(each)], merge=True)) for prefix, layer in layers
        ]
        for prefix, module in unloaded:
            for name, value in state_of(module).items():
                keys.add(prefix + name)
                yield prefix + name, value
