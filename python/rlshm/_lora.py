"""Merging a PEFT model's adapters into its base weights, a layer at a time, on copies.

PEFT's own code does each merge, so the result is that of `merge_and_unload` for every kind of adapter. But
an adapter that tied layers share is merged once, and not once for each layer.
"""

import functools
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


def _adapter_memory(layer: Any, unloaded: Any) -> frozenset[int]:
    """Identifies a layer's adapter. PEFT ties two adapters by giving them transposed views of one memory."""
    own = set(map(id, unloaded.parameters()))
    return frozenset(
        id(each) if is_dtensor(each) else each.untyped_storage().data_ptr()
        for each in layer.parameters()
        if id(each) not in own
    )


class Merge:
    """A model as it would be after `merge_and_unload`."""

    def __init__(self, module: Any) -> None:
        peft = sys.modules.get("peft")
        # FSDP2 leaves parameters gathered after a forward pass, and its state-dict hook shards them again.
        state_of(module)
        if peft and isinstance(module, peft.PeftModel):
            if module.active_peft_config.is_prompt_learning:
                raise SchemaError("merge=True cannot merge a learned prompt, which is not part of any weight")
            module = module.get_base_model()
        self._layers: dict[int, Any] = {}  # each adapted layer, by the id of the module that takes its place
        self.base = self._without_adapters(module) if peft else module
        """A model with the merged one's keys, which shares the tensors from before the merge."""
        self._state = state_of(self.base)
        self._adapted = [
            (prefix, each, self._layers[id(each)])
            for prefix, each in with_prefixes(self.base)
            if id(each) in self._layers
        ]
        self._refuse_broken_ties()

    def _without_adapters(self, module: Any) -> Any:
        if not _is_adapted(module):
            return _copy(module, self._without_adapters, lambda parameter: parameter)
        # A wrapper with no adapter inside only has a trained copy of its module, which its merge gives.
        has_adapter = any("base_layer" in each._modules for each in modules_in(module))
        unloaded = _unload(module, lambda parameter: parameter, merge=not has_adapter)
        if has_adapter:
            self._layers[id(unloaded)] = module
        return unloaded

    def _refuse_broken_ties(self) -> None:
        """A tied weight can take only one change, so all the layers that use it must share one adapter."""
        adapters = {
            prefix + name: _adapter_memory(layer, unloaded)
            for prefix, unloaded, layer in self._adapted
            for name, _ in unloaded.named_parameters()
        }
        first_keys: dict[int, str] = {}
        for key, value in self._state.items():
            first = first_keys.setdefault(id(value), key)
            if adapters.get(first) != adapters.get(key):
                raise SchemaError(
                    f"{first} and {key} are tied but do not share an adapter, so a merged model would "
                    "compute something else: give the adapter's config ensure_weight_tying=True with the "
                    "embeddings as a target, or untie the two before adding it, or target neither"
                )

    def entries(self) -> Iterator[tuple[str, Any]]:
        """Yields the merged model's entries. Of tied weights, only the first is merged and given."""
        merged: set[int] = set()
        for prefix, _, layer in self._adapted:
            for name, value in state_of(_unload(layer, functools.cache(_clone), merge=True)).items():
                if (identity := id(self._state[prefix + name])) not in merged:
                    merged.add(identity)
                    yield prefix + name, value
        yield from ((key, value) for key, value in self._state.items() if id(value) not in merged)
