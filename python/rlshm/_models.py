"""Reading the state of torch modules: their parameters, their buffers, and which of them to cast."""

import re
import sys
from operator import attrgetter
from typing import Any

from . import _core
from ._convert import dtype_name
from ._plans import KEPT_IN_FLOAT32, declaring, planned, state_of, with_prefixes


def as_module(model: Any) -> Any:
    """Returns a torch module without its data-parallel and compile wrappers, and None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return None
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return as_module(model.module)
    return as_module(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def modules_in(module: Any) -> list[Any]:
    """Lists a module and all its descendants. This is several times as fast as `modules()`."""
    found = [module]
    for parent in found:
        if children := parent._modules:
            found += [child for child in children.values() if child is not None]
    return found


def unsaved_buffers(modules: list[Any]) -> dict[str, Any]:
    """Returns the non-persistent buffers, which a state dict leaves out. `modules` is from `modules_in`."""
    if not any(map(attrgetter("_non_persistent_buffers_set"), modules)):
        return {}
    return {
        prefix + name: buffer
        for prefix, module in with_prefixes(modules[0])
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


def _kept_in_float32(declarers: list[Any]) -> set[str]:
    """Regular expressions for the keys that modules, or their classes, declare must stay in float32."""
    return {
        re.escape(name).replace(r"\*", ".*")
        for cls in declarers
        for declaration in KEPT_IN_FLOAT32
        for name in getattr(cls, declaration, None) or ()
    }


def _parameter_entries(module: Any, state: dict[str, Any]) -> bytes:
    """Returns a byte for each entry of `state`: 1 for a parameter."""
    parameter = sys.modules["torch"].nn.Parameter
    found = [isinstance(value, parameter) for value in state.values()]
    if all(found):
        return bytes(found)
    # A state-dict hook may give a copy of a parameter, which only its key identifies.
    keys = {prefix + name for prefix, each in with_prefixes(module) for name, _ in each._parameters.items()}
    return bytes(is_found or key in keys for is_found, key in zip(found, state, strict=True))


def _entries_to_cast(state: dict[str, Any], is_parameter: bytes, declarers: list[Any]) -> bytes:
    """Returns a byte for each entry of `state`: 1 for a parameter, unless it must stay in float32."""
    if not (patterns := _kept_in_float32(declarers)):
        return is_parameter
    is_kept = re.compile("|".join(patterns)).search
    kept = {id(value) for key, value in state.items() if is_kept(key)}
    return bytes(
        each and id(value) not in kept for each, value in zip(is_parameter, state.values(), strict=True)
    )


def state_to_publish(model: Any, casts: bool) -> tuple[Any, int, bytes | None]:
    """Returns the tree, how many of its last entries are hidden, and which entries to cast (None for all).

    A module's non-persistent buffers are hidden entries, for readers that were built on the meta device.
    """
    if (module := as_module(model)) is None:
        return model, 0, None
    if found := planned(module):
        plan, tensors = found
        state, unsaved = plan.state(tensors), {key: tensors[at] for key, at in plan.unsaved.items()}
        cast = _entries_to_cast(state, plan.is_parameter, plan.declaring) if casts else None
    else:
        modules = modules_in(module)
        state, unsaved = state_of(module), unsaved_buffers(modules)
        cast = (
            _entries_to_cast(state, _parameter_entries(module, state), declaring(modules)) if casts else None
        )
    hidden = {
        key: as_real(buffer) for key, buffer in unsaved.items() if key not in state and _can_store(buffer)
    }
    state.update(hidden)
    return state, len(hidden), None if cast is None else cast + bytes(len(hidden))
