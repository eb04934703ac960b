"""Shared trees."""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import _core
from ._common import Framework, Openable, to_tensordict
from ._convert import refuse_masked
from ._devices import on_host
from ._errors import Denied, NotFound, SchemaError
from ._named import is_named_tuple
from ._results import map_tree

_CONTAINERS = dict, list, tuple


def _check_range(target: Any, source: Any) -> None:
    """Raises for an integer that does not fit the target's type, which NumPy and torch would wrap."""
    if getattr(source, "dtype", None) == target.dtype:
        return
    if (name := str(target.dtype).removeprefix("torch.")).startswith(("int", "uint")):
        limits, values = np.iinfo(name), on_host(source)
        for extreme in (values.min(), values.max()) if values.size else ():
            if not limits.min <= int(extreme) <= limits.max:
                raise OverflowError(f"{extreme} does not fit {name}")


def _numpy_source(target: Any, value: Any) -> Any:
    """Converts a value for a NumPy target. A copy of no elements checks NumPy's rules for casting."""
    if isinstance(value, int | float):
        np.copyto(np.empty(0, target.dtype), value)
        return value
    source = on_host(value.detach() if hasattr(value, "detach") else value)
    np.copyto(np.empty(0, target.dtype), np.empty(0, source.dtype))
    return source


def _torch_source(target: Any, value: Any) -> Any:
    """Converts a value for a tensor target, and checks torch's rules for casting."""
    torch = sys.modules["torch"]
    dtype = target.dtype if type(value) is float and target.is_floating_point() else None
    source = torch.as_tensor(value, dtype=dtype).detach()
    if not torch.can_cast(source.dtype, target.dtype):
        raise TypeError(f"{source.dtype} does not convert to {target.dtype}")
    return source


def _pairs(target: Any, value: Any, path: str) -> Iterator[tuple[Any, Any]]:
    """Yields each array of `target` with the checked value to copy into it."""
    value = value.arrays() if isinstance(value, SharedTree) else value
    if is_named_tuple(target) and is_named_tuple(value):
        target, value = target._asdict(), value._asdict()
    if isinstance(target, _CONTAINERS):
        keys = list(target) if isinstance(target, dict) else range(len(target))
        given: Any = None
        if isinstance(value, Mapping):
            given = list(value.keys())
        elif isinstance(value, list | tuple):
            given = range(len(value))
        if given is None or set(given) != set(keys):
            raise SchemaError(f"{path} has the keys {list(keys)}, so the value must too")
        for key in keys:
            yield from _pairs(target[key], value[key], f"{path}.{key}")
        return
    try:
        refuse_masked(value)
        source = (_numpy_source if isinstance(target, np.ndarray) else _torch_source)(target, value)
        _check_range(target, source)
        if np.broadcast_shapes(np.shape(source), target.shape) != tuple(target.shape):
            raise ValueError(f"it has the shape {tuple(np.shape(source))}")
    except (TypeError, ValueError, RuntimeError, OverflowError, AttributeError, KeyError) as error:
        raise SchemaError(f"{path} cannot take that value: {error}") from None
    yield target, source


def _subtree(root: "SharedTree", member: int | None, path: tuple[Any, ...]) -> "SharedTree":
    """Makes the SharedTree that stands for one member of a stack, or for the subtree at `path`."""
    part = object.__new__(SharedTree)
    vars(part).update(vars(root), _member=member, _path=path, _root=root)
    return part


class SharedTree(Openable, Mapping[Any, Any]):
    """A tree of arrays in shared memory, which every process reads and writes in place.

    `Job.shared` returns one. Assignment copies in place. In a stack, `stack["a"]` is that array of all the
    members, and `stack[1]` is one member's tree.
    """

    _KIND = "shared tree"

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        name, handle, _ = _core.shared_describe(capsule)
        super().__init__(capsule, name, handle, framework, read_only)
        self._mapped: list[Any] = [0, None]  # [edition, arrays], shared with the tree's subtrees
        self._member: int | None = None
        self._path: tuple[Any, ...] = ()
        self._root: SharedTree | None = None

    @property
    def count(self) -> int | None:
        """The number of members in the stack, or None if this tree is no stack or is only one member."""
        return None if self._member is not None else _core.shared_describe(self._capsule)[2] or None

    def _node(self, path: tuple[Any, ...]) -> Any:
        """Returns the node at `path`, and first maps the arrays again if they are of an older edition."""
        if mapped := _core.shared_map(
            self._capsule, self._mapped[0], self._is_torch, not self.read_only, None
        ):
            self._mapped[:] = mapped
        node = self._mapped[1]
        for key in path:
            if isinstance(key, str) and is_named_tuple(node):
                node = node._asdict()
            try:
                node = node[key] if isinstance(node, _CONTAINERS) else {}[key]
            except (LookupError, TypeError):
                raise NotFound(f'shared tree "{self.name}" has no {".".join(map(str, path))}') from None
        return node

    def arrays(self) -> Any:
        """Returns the tree as plain dicts, lists and tuples of arrays, which use the same memory."""
        return map_tree(self._of_member, self._node(self._path))

    def to_tensordict(self) -> Any:
        """Returns the tree as a locked TensorDict, which uses the same memory.

        This needs `framework="torch"` or `"tensordict"`.
        """
        if not self._is_torch:
            raise SchemaError('a TensorDict has tensors: open it with framework="torch"')
        return to_tensordict(self.arrays(), () if self.count is None else (self.count,)).lock_()

    def _of_member(self, array: Any) -> Any:
        return array if self._member is None else array[self._member, ...]

    def __getitem__(self, key: Any) -> Any:
        if hasattr(key, "__index__") and self._member is None and (count := self.count):
            if not -count <= key < count:
                raise IndexError(f'shared tree "{self.name}" stacks {count} members, so it has no {key}')
            return _subtree(self._root or self, operator.index(key) % count, self._path)
        path = self._path + (key if isinstance(key, tuple) else (key,))
        node = self._node(path)
        return (
            _subtree(self._root or self, self._member, path)
            if isinstance(node, _CONTAINERS)
            else self._of_member(node)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        self.update({key: value})

    def update(self, values: Any) -> None:
        """Copies each entry of `values` into the tree, in place. All entries are checked before any is
        copied.
        """
        if self.read_only:
            raise Denied(f'shared tree "{self.name}" is opened read-only')
        pairs: list[tuple[Any, Any]] = []
        for key, value in values.items():
            target = self[key]
            if target is not value:  # After +=, the value is the target itself.
                pairs += _pairs(
                    target.arrays() if isinstance(target, SharedTree) else target, value, str(key)
                )
        for target, source in pairs:
            if isinstance(target, np.ndarray):
                np.copyto(target, source)
            else:
                target.copy_(source)

    def __contains__(self, key: object) -> bool:
        try:
            self[key]
        except LookupError:
            return False
        return True

    def __iter__(self) -> Iterator[Any]:
        node = self._node(self._path)
        return iter(node if isinstance(node, dict) else range(len(node)))

    def __len__(self) -> int:
        return len(self._node(self._path))

    def __bool__(self) -> bool:
        return True

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def close(self) -> None:
        """Closes the tree in this process, as dropping the last reference does. The stored data stays."""
        super().close()
        self._mapped, self._root = [0, None], None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return (
            super().__reduce__() if self._root is None else (_subtree, (self._root, self._member, self._path))
        )

    def _state(self) -> str:
        count = _core.shared_describe(self._capsule)[2]
        return f"a stack of {count}" if count else ""

    def __repr__(self) -> str:
        steps = self._path if self._member is None else (self._member, *self._path)
        return super().__repr__() + "".join(f"[{step!r}]" for step in steps)
