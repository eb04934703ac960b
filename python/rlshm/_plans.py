"""Plans, which give a module's state without a call of `state_dict()`.

A plan has the keys of a module's state, and holds no module and no tensor. Each use walks the module in C,
which gives the tensors that it has now, and shows whether its structure is still the one planned for.
"""

import sys
import weakref
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from . import _core

KEPT_IN_FLOAT32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
_KINDS = ("_parameters", "_buffers", "_modules")
# A module with any of these attributes, or any of these methods of its own, makes its state some other way.
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks", "state_dict", "_save_to_state_dict")
_methods_of = attrgetter("state_dict", "_save_to_state_dict", "get_extra_state")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_WATCHED = (*_KINDS, *_HOOKS, *_LOAD_HOOKS, *KEPT_IN_FLOAT32, "_non_persistent_buffers_set")
# The children through which torch.compile, activation checkpointing and FSDP1 hold the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass
class Plan:
    """Where each entry of a module's state is among the tensors of a walk."""

    keys: list[str]
    places: list[int]
    is_buffer: bytes
    """A byte for each key."""
    is_parameter: bytes
    """The opposite of `is_buffer`."""
    unsaved: dict[str, int]
    """The places of the non-persistent buffers."""
    declaring: list[Any]
    """The classes of its modules, and a class with the `KEPT_IN_FLOAT32` of each module that has its own."""
    classes: list[type]
    methods: list[Any]
    """Those with which each of `classes` made its state when the plan was made."""

    def has_patched_class(self) -> bool:
        return list(map(_methods_of, self.classes)) != self.methods

    def state(self, tensors: list[Any]) -> dict[str, Any]:
        return _core.state_from(self.keys, self.places, tensors)


# By the id of the module: its structure, and its plan or None if it can have none.
_plans: dict[int, tuple[list[Any], Plan | None]] = {}
_UNKNOWN: tuple[list[Any], None] = [], None


def plain_key(key: str) -> str:
    """Returns a state dict's key without the part that torch.compile puts in."""
    return key.replace("._orig_mod.", ".")


def state_of(module: Any) -> dict[str, Any]:
    """Returns a module's state dict, which has the parameters and buffers themselves, not detached ones."""
    return {plain_key(key): value for key, value in module.state_dict(keep_vars=True).items()}


def with_prefixes(module: Any) -> list[tuple[str, Any]]:
    """Lists a module and its descendants, each with the prefix that its keys have in a state dict."""
    found = [("", module)]
    for prefix, parent in found:
        for name, child in parent._modules.items():
            if child is not None:
                found.append((prefix if name in _WRAPPED else f"{prefix}{name}.", child))
    return found


def declaring(modules: list[Any]) -> list[Any]:
    """Returns what may declare that some of these modules' parameters stay in float32."""
    usual, strict = KEPT_IN_FLOAT32
    own = [vars(module) for module in modules if usual in module.__dict__ or strict in module.__dict__]
    copies = [type("Declared", (), {name: each.get(name) for name in KEPT_IN_FLOAT32}) for each in own]
    return [*set(map(type, modules)), *copies]


def _is_users(function: Any) -> bool:
    function = getattr(function, "hook", function)  # torch wraps the hooks that run before a load
    return not str(getattr(function, "__module__", "")).startswith("torch.")


def edits_loaded_state(module: Any) -> bool:
    """Tells whether code from outside torch sees this module's entries before they are loaded."""
    return any(map(_is_users, [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]))


def has_load_hook(module: Any) -> bool:
    """Tells whether code from outside torch runs in a load. Its own hooks only serve older checkpoints."""
    return edits_loaded_state(module) or any(map(_is_users, module._load_state_dict_post_hooks.values()))


def _make_plan(module: Any, tensors: list[Any]) -> Plan | None:
    base, prefixed = sys.modules["torch"].nn.Module, with_prefixes(module)
    modules = [each for _, each in prefixed]
    classes = list(set(map(type, modules)))
    methods = list(map(_methods_of, classes))
    if any(each != _methods_of(base) for each in methods):
        return None
    if any(vars(each).get(name) for each in modules for name in _HOOKS) or any(map(has_load_hook, modules)):
        return None
    entries = [
        (prefix + name, tensor, kind == "_buffers", name in each._non_persistent_buffers_set)
        for prefix, each in prefixed
        for kind in _KINDS[:2]
        for name, tensor in vars(each)[kind].items()
        if tensor is not None
    ]
    if [id(tensor) for _, tensor, _, _ in entries] != list(map(id, tensors)):
        return None
    unsaved = {
        key: at for at, (key, _, is_buffer, is_unsaved) in enumerate(entries) if is_buffer and is_unsaved
    }
    saved = {key: at for at, (key, *_) in enumerate(entries) if key not in unsaved}
    state = state_of(module)
    if state.keys() != saved.keys() or any(value is not tensors[saved[key]] for key, value in state.items()):
        return None
    places = [saved[key] for key in state]
    is_buffer = bytes(entries[at][2] for at in places)
    return Plan(
        list(state),
        places,
        is_buffer,
        bytes(not each for each in is_buffer),
        unsaved,
        declaring(modules),
        classes,
        methods,
    )


def planned(module: Any) -> tuple[Plan, list[Any]] | None:
    """Returns a module's plan and its tensors, or None if it has hooks, extra state or meta tensors."""
    known = _plans.get(id(module))
    if known is None or (tensors := _core.walk_module(module, _WATCHED, known[0])) is None:
        structure: list[Any] = []
        if (tensors := _core.walk_module(module, _WATCHED, structure)) is None:
            return None
        if known is None:
            weakref.finalize(module, _plans.pop, id(module), None).atexit = False
        known = _plans[id(module)] = structure, _make_plan(module, tensors)
    plan = known[1]
    if plan is None or plan.has_patched_class() or any(map(attrgetter("is_meta"), tensors)):
        return None
    return plan, tensors


def known_state(model: Any) -> dict[str, Any] | None:
    """Returns the state of a module whose plan still holds, and None for anything else.

    The state's tensors are not looked at, so some may be on the meta device.
    """
    structure, plan = _plans.get(id(model), _UNKNOWN)
    if plan is None or plan.has_patched_class():
        return None
    if (tensors := _core.walk_module(model, _WATCHED, structure)) is None:
        return None
    if plan.unsaved and any(tensors[at].is_meta for at in plan.unsaved.values()):
        return None
    return _core.state_from(plan.keys, plan.places, tensors)
