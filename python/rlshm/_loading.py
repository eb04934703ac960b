"""Loading stored state into trees and torch modules."""

import sys
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, Self

import numpy as np

from ._convert import point_at
from ._errors import SchemaError
from ._models import as_real, modules_in, unsaved_buffers
from ._plans import Plan, edits_loaded_state, has_load_hook, plain_key, planned, state_of, with_prefixes
from ._types import is_packed, registration_of

Rename = Callable[[str], str | None] | Mapping[str, str | None]


def merge_values(target: Any, values: Any) -> Any:
    """Puts the plain values of `values` into a tree of the same shape, and returns that tree.

    Dicts and lists are changed in place. Tuples and plain values are replaced.
    """
    if target is None or isinstance(target, int | float | str | bytes | np.generic):
        return values
    if found := registration_of(target):
        fields = merge_values(found.to_tree(target), values)
        if isinstance(target, tuple):
            return found.from_tree(fields)
        for name, value in fields.items():
            object.__setattr__(target, name, value)
        return target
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


def renamed_keys(state: Any, rename: Rename) -> dict[str, Any]:
    """Returns the model's own key for each of the version's. A key that is renamed to None is left out."""
    if not isinstance(state, Mapping) or not (callable(rename) or isinstance(rename, Mapping)):
        raise SchemaError("rename= is a function or a dict, for the keys of a module or a dict")
    own_keys: dict[str, Any] = {}
    for key in state:
        new = rename.get(key, key) if isinstance(rename, Mapping) else rename(key)
        if new is not None and state[own_keys.setdefault(new, key)] is not state[key]:
            raise SchemaError(f"rename= gives both {own_keys[new]} and {key} the name {new}")
    return own_keys


class ModuleLoad:
    """One load of a module: the caller fills `state` in the `with` block, and then calls `finish`.

    Each tensor on the meta device has a stand-in in `state`. The module gets the stand-ins only in `finish`,
    so a load that is refused leaves it as it was.
    """

    def __init__(self, module: Any, *, binds: bool = False, rename: Rename | None = None) -> None:
        self._module, self._binds = module, binds
        self._unsaved: list[str] = []
        self._plan: Plan | None = None
        self._own_keys: dict[str, str] = {}
        if found := planned(module):
            self._plan, tensors = found
            self.state = self._plan.state(tensors)
        else:
            self._read_state(module)
        self._copied = self._find_copied() if binds else b""
        if rename is not None:
            self._own_keys = renamed_keys(self.state, rename)
            copied = dict(zip(self.state, self._copied, strict=False))
            self._copied = bytes(copied.get(key, 0) for key in self._own_keys.values())
            self.state = {new: self.state[key] for new, key in self._own_keys.items()}

    def _read_state(self, module: Any) -> None:
        self.state, self._modules = state_of(module), modules_in(module)
        self._parameters = self._tensors_by_id("_parameters")
        self._tensors = self._parameters | self._tensors_by_id("_buffers")
        self._stand_ins: dict[int, Any] = {}
        if on_meta := [tensor for tensor in self._tensors.values() if tensor.is_meta]:
            self._make_stand_ins(on_meta)

    def _tensors_by_id(self, kind: str) -> dict[int, Any]:
        """Returns the tensors in the "_parameters" or the "_buffers" of all the modules, by id."""
        return {
            id(tensor): tensor
            for module in self._modules
            for tensor in vars(module)[kind].values()
            if tensor is not None
        }

    def _device(self) -> Any:
        """Returns the device of the module's other parameters, else torch's default, else the CPU."""
        devices = [each.device for each in self._parameters.values()]
        devices.append(sys.modules["torch"].get_default_device())
        return next((device for device in devices if device.type != "meta"), "cpu")

    def _make_stand_ins(self, on_meta: list[Any]) -> None:
        torch, device = sys.modules["torch"], self._device()
        saved = set(map(id, self.state.values()))
        for tensor in on_meta:
            if torch.nn.parameter.is_lazy(tensor):
                raise SchemaError("this module is not initialised: run the lazy module once first")
            is_parameter = id(tensor) in self._parameters
            with torch.inference_mode(tensor.is_inference()):
                if is_parameter and self._binds and id(tensor) in saved and type(tensor.data) is torch.Tensor:
                    # A parameter that will be bound needs a shape, and no memory.
                    made = torch.empty((), dtype=tensor.dtype, device=device).expand(tensor.shape)
                else:
                    made = torch.empty_like(tensor.detach(), device=device)
                if is_parameter:
                    made = torch.nn.Parameter(made, tensor.requires_grad)
                    self._parameters[id(made)] = made
            vars(made).update(vars(tensor) | vars(made))
            self._stand_ins[id(tensor)] = self._tensors[id(made)] = made
        for key, value in self.state.items():
            if id(value) in self._stand_ins:
                self.state[key] = self._stand_ins[id(value)]
            elif isinstance(value, torch.Tensor) and value.is_meta:  # A state-dict hook made this tensor.
                self.state[key] = torch.empty_like(value.detach(), device=device)
        for key, buffer in unsaved_buffers(self._modules).items():
            if buffer.is_meta and key not in self.state:
                self.state[key] = real = as_real(self._stand_ins[id(buffer)])
                self._tensors[id(real)] = real
                self._unsaved.append(key)
        self._offered = set(map(id, self.state.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SchemaError) and any(f"no field {key}," in str(error) for key in self._unsaved):
            raise SchemaError(
                f"{error}: it is a non-persistent buffer on the meta device, and only weights that were "
                "published from a module, not from its state dict, have those"
            ) from None

    def copied_entries(self) -> bytes:
        """Returns a byte for each entry of `state`: 0 for a parameter, which is bound, and 1 for a copy."""
        return self._copied

    def _find_copied(self) -> bytes:
        values = self.state.values()
        copied = (
            self._plan.is_buffer if self._plan else bytes(id(each) not in self._parameters for each in values)
        )
        if any(hasattr(kind, "__tensor_flatten__") for kind in set(map(type, values))):
            return bytes(is_copied or is_packed(each) for is_copied, each in zip(copied, values, strict=True))
        return copied

    def _bind(self, stored: dict[str, Any]) -> None:
        """Points the parameters at the stored tensors.

        A parameter gets a copy instead if it has another type, or if it is tied to another parameter in the
        stored version but not in this module.
        """
        # The addresses are read first, since they change as the parameters move.
        entries = [
            (value, value.data_ptr(), stored[key])
            for (key, value), is_copied in zip(self.state.items(), self.copied_entries(), strict=True)
            if not is_copied and stored[key] is not None
        ]
        taken: set[int] = set()
        chosen: dict[tuple[int, int, Any, Any], Any] = {}
        for parameter, own_address, data in entries:
            address = data.data_ptr()
            tie = own_address, address, parameter.dtype, data.shape
            if tie not in chosen:
                is_copied = address in taken or data.dtype != parameter.dtype
                chosen[tie] = data.to(parameter.dtype, copy=True) if is_copied else data
                if not is_copied:
                    taken.add(address)
            point_at(parameter, chosen[tie])

    def _install_stand_ins(self) -> None:
        """Gives the module the stand-ins, except those of entries that were not loaded."""
        unloaded = self._offered - set(map(id, self.state.values()))
        for module in self._modules:
            for name, value in [*module._parameters.items(), *module._buffers.items(), *vars(module).items()]:
                if id(value) in self._stand_ins and id(self._stand_ins[id(value)]) not in unloaded:
                    setattr(module, name, self._stand_ins[id(value)])

    def finish(self, values: Any, loaded: bytearray | None = None) -> None:
        """Completes the load. `values` has the loaded plain values, or is None.

        A bind's has the tensors too, except those that the module is pointing at already. After a
        partial load, `loaded` has a byte for each entry of `state`.
        """
        if loaded is not None:
            self.state = dict(compress(self.state.items(), loaded))
            self._copied = bytes(compress(self._copied, loaded))
        if self._binds and values is not None:
            self._bind(values)
        if self._plan:
            return
        if self._stand_ins:
            self._install_stand_ins()
        # Extra state and the results of state-dict hooks are not the module's own memory.
        others = {key: value for key, value in self.state.items() if id(value) not in self._tensors}
        if others and values is not None:
            merge_values(others, {key: values[key] for key in others})
        others = {self._own_keys.get(key, key): value for key, value in others.items()}
        if any(map(has_load_hook, self._modules)):
            others = self._state_for_hooks() | others
        if others:
            keys = {plain_key(key): key for key in self._module.state_dict(keep_vars=True)}
            self._module.load_state_dict({keys[key]: value for key, value in others.items()}, strict=False)

    def _state_for_hooks(self) -> dict[str, Any]:
        """Returns the loaded tensors, which load onto themselves for free, or copies for a hook to edit."""
        edited = tuple(prefix for prefix, each in with_prefixes(self._module) if edits_loaded_state(each))
        state = {self._own_keys.get(key, key): value for key, value in self.state.items()}
        return {
            key: value.detach().clone() if key.startswith(edited) else value
            for key, value in state.items()
            if id(value) in self._tensors and key not in self._unsaved
        }
