"""Reading the state of torch modules: their parameters, their buffers, and which of them to cast."""

import re
import sys
from operator import attrgetter
from typing import Any

from . import _core
from ._convert import dtype_name

# The children through which torch.compile, activation checkpointing and FSDP1 hold the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_KEPT_IN_FLOAT32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def as_module(model: Any) -> Any:
    """Returns a torch module without its data-parallel and compile wrappers, and None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return None
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return as_module(model.module)
    return as_module(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def plain_key(key: str) -> str:
    """Returns a state dict's key without the part that torch.compile puts in."""
    return key.replace("._orig_mod.", ".")


def state_of(module: Any) -> dict[str, Any]:
    """Returns a module's state dict, which has the parameters and buffers themselves, not detached ones."""
    return {plain_key(key): value for key, value in module.state_dict(keep_vars=True).items()}


def modules_in(module: Any) -> list[Any]:
    """Lists a module and all its descendants. This is several times as fast as `modules()`."""
    found = [module]
    for parent in found:
        if children := parent._modules:
            found += [child for child in children.values() if child is not None]
    return found


def _with_prefixes(module: Any) -> list[tuple[str, Any]]:
    """Lists a module and its descendants, each with the prefix that its keys have in a state dict."""
    found = [("", module)]
    for prefix, parent in found:
        for name, child in parent._modules.items():
            if child is not None:
                found.append((prefix if name in _WRAPPED else f"{prefix}{name}.", child))
    return found


def unsaved_buffers(modules: list[Any]) -> dict[str, Any]:
    """Returns the non-persistent buffers, which a state dict leaves out. `modules` is from `modules_in`."""
    if not any(map(attrgetter("_non_persistent_buffers_set"), modules)):
        return {}
    return {
        prefix + name: buffer
        for prefix, module in _with_prefixes(modules[0])
        for name, buffer in module._buffers.items()
        if buffer is not None and name in module._non_persistent_buffers_set
    }


def as_real(tensor: Any) -> Any:
    """Views a complex tensor, such as a table of rotary angles, as pairs of floats."""
    return sys.modules["torch"].view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _can_store(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    real = as_real(tensor)
    has_type = dtype_name(real.dtype) in _core.DTYPES
    return has_type and (real.is_cpu or real.is_cuda) and real.ndim <= _core.MAX_DIMS


def _kept_in_float32(modules: list[Any]) -> set[str]:
    """Regular expressions for the keys that modules, or their classes, declare must stay in float32."""
    usual, strict = _KEPT_IN_FLOAT32
    declaring = [module for module in modules if usual in module.__dict__ or strict in module.__dict__]
    return {
        re.escape(name).replace(r"\*", ".*")
        for cls in [*set(map(type, modules)), *declaring]
        for declaration in _KEPT_IN_FLOAT32
        for name in getattr(cls, declaration, None) or ()
    }


def _entries_to_cast(modules: list[Any], state: dict[str, Any]) -> bytes:
    """Returns a byte for each entry of `state`: 1 for a parameter, unless it must stay in float32."""
    parameter = sys.modules["torch"].nn.Parameter
    cast = [isinstance(value, parameter) for value in state.values()]
    if not all(cast):
        # A state-dict hook may give a copy of a parameter, which only its key identifies.
        keys = {
            prefix + name
            for prefix, module in _with_prefixes(modules[0])
            for name, _ in module._parameters.items()
        }
        cast = [is_cast or key in keys for is_cast, key in zip(cast, state, strict=True)]
    if patterns := _kept_in_float32(modules):
        is_kept = re.compile("|".join(patterns)).search
        kept = {id(value) for key, value in state.items() if is_kept(key)}
        cast = [
            is_cast and id(value) not in kept for is_cast, value in zip(cast, state.values(), strict=True)
        ]
    return bytes(cast)


def state_to_publish(model: Any, casts: bool) -> tuple[Any, int, bytes | None]:
    """Returns the tree, how many of its last entries are hidden, and which entries to cast (None for all).

    A module's non-persistent buffers are hidden entries, for readers that were built on the meta device.
    """
    if (module := as_module(model)) is None:
        return model, 0, None
    state, modules = state_of(module), modules_in(module)
    hidden = {
        key: as_real(buffer)
        for key, buffer in unsaved_buffers(modules).items()
        if key not in state and _can_store(buffer)
    }
    cast = _entries_to_cast(modules, state) + bytes(len(hidden)) if casts else None
    state.update(hidden)
    return state, len(hidden), cast
