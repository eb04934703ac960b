"""Reading the state of torch modules: their parameters, their buffers, and which of them to cast."""

import re
import sys
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from . import _core
from ._convert import dtype_name
from ._huggingface import config_files
from ._optimizers import is_optimizer
from ._plans import KEPT_IN_FLOAT32, declaring, planned, state_of, with_prefixes

_NEGATION = bytes.maketrans(b"\0\1", b"\1\0")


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


def _entries_kept(state: dict[str, Any], is_parameter: bytes, declarers: list[Any]) -> bytes:
    """Returns a byte for each entry of `state`: 1 for a buffer, or a parameter that must stay in float32."""
    if not (patterns := _kept_in_float32(declarers)):
        return is_parameter.translate(_NEGATION)
    is_kept = re.compile("|".join(patterns)).search
    kept = {id(value) for key, value in state.items() if is_kept(key)}
    return bytes(
        not each or id(value) in kept for each, value in zip(is_parameter, state.values(), strict=True)
    )


class State(NamedTuple):
    """What to publish."""

    tree: Any
    hidden: int = 0
    """How many of the tree's last entries are hidden."""
    keeps_type: bytes | None = None
    """A byte for each entry: 1 if it is never cast."""


def state_to_publish(model: Any, dtype: Any) -> State:
    """Returns the state of a module or an optimizer, or any other tree as it is. `dtype` is publish()'s.

    A module's non-persistent buffers are hidden entries, for readers that were built on the meta device. So
    are its config files.
    """
    if (module := as_module(model)) is None:
        return State(model.state_dict() if is_optimizer(model) else model)
    casts = dtype is not None
    if found := planned(module):
        plan, tensors = found
        state, unsaved = plan.state(tensors), {key: tensors[at] for key, at in plan.unsaved.items()}
        kept = _entries_kept(state, plan.is_parameter, plan.declaring) if casts else None
    else:
        modules = modules_in(module)
        state, unsaved = state_of(module), unsaved_buffers(modules)
        kept = _entries_kept(state, _parameter_entries(module, state), declaring(modules)) if casts else None
    hidden = {
        key: as_real(buffer) for key, buffer in unsaved.items() if key not in state and _can_store(buffer)
    }
    hidden |= config_files(module, dtype.get("*") if isinstance(dtype, Mapping) else dtype)
    state.update(hidden)
    return State(state, len(hidden), None if kept is None else kept + bytes(len(hidden)))
