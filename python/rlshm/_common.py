"""What jobs and the things in them share: options, handles, pickling and closing."""

import operator
import os
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, Self, get_args

import numpy as np

from ._convert import torch_exchanges
from ._errors import Error, SchemaError

Framework = Literal["numpy", "torch", "tensordict"]
# The extension's number for each framework.
FRAMEWORK_CODES: dict[Framework, int] = {"numpy": 0, "torch": 1, "tensordict": 2}


def check_framework(framework: Framework) -> None:
    if framework not in get_args(Framework):
        raise SchemaError(f'framework={framework!r} is not "numpy", "torch" or "tensordict"')
    if framework != "numpy":
        torch_exchanges()


def encode(text: str | os.PathLike[str], what: str) -> bytes:
    """A name or a path as C gets it."""
    if type(text) is str and text.isascii() and "\0" not in text:
        return text.encode()  # in a third of the time
    try:
        encoded = os.fsencode(text)
    except (TypeError, UnicodeError):
        raise SchemaError(f"{what} must be text, not {text!r}") from None
    if b"\0" in encoded:
        raise SchemaError(f"{what} has a NUL character")
    return encoded


def encode_optional(text: str | os.PathLike[str] | None, what: str) -> bytes | None:
    return None if text is None else encode(text, what)


def spell(value: object, what: str) -> bytes | None:
    """A number, or text that C parses, such as a size."""
    return None if value is None else encode(str(value), what)


def whole_number(value: Any, what: str, least: int) -> int:
    """Accepts 1e6 as well as 1_000_000."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = least - 1
    if number < least:
        raise SchemaError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return number


def to_tensordict(tree: Any, batch_size: Any) -> Any:
    from tensordict import TensorDict

    def check(node: Any) -> None:
        if not isinstance(node, dict) or not all(isinstance(key, str) for key in node):
            raise SchemaError('a TensorDict holds only dicts with string keys: use framework="torch"')
        for child in node.values():
            if isinstance(child, dict | list | tuple):
                check(child)

    check(tree)
    return TensorDict(dict(tree), batch_size=batch_size)


def _only_tensors(node: Any) -> bool:
    if isinstance(node, dict):
        return all(isinstance(key, str) and _only_tensors(child) for key, child in node.items())
    return not isinstance(node, tuple | np.generic) and hasattr(node, "shape")


def as_result(tree: Any, framework: Framework) -> Any:
    """With "tensordict", a tree that is only dicts of tensors becomes one."""
    fits = framework == "tensordict" and isinstance(tree, dict) and _only_tensors(tree)
    return to_tensordict(tree, ()) if fits else tree


def _reopen(handle: str, framework: Framework, read_only: bool) -> Any:
    from ._job import open

    return open(handle, framework=framework, read_only=read_only)


class Shared:
    """Something that any process can open by its handle. It pickles as that handle."""

    name: str
    handle: str
    """`rlshm:<socket>#<job>/<name>`, for `rlshm.open`. It stays valid when the supervisor restarts."""

    def __init__(self, capsule: Any, name: str, handle: bytes, framework: Framework, read_only: bool) -> None:
        self._capsule = capsule
        self._is_torch = framework != "numpy"
        self._framework_code = FRAMEWORK_CODES[framework]
        self.name = name
        self.handle = os.fsdecode(handle)
        self.framework = framework
        self.read_only = read_only

    def close(self) -> None:
        """Lets go of it in this process, as dropping the last reference does. Its data stays."""
        self._capsule = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _reopen, (self.handle, self.framework, self.read_only)

    def __repr__(self) -> str:
        try:
            state = "closed" if self._capsule is None else self._state()
        except Error as error:
            state = type(error).__name__
        words = ", ".join(filter(None, [state, "read-only" * self.read_only]))
        return f"<rlshm.{type(self).__name__} {self.handle!r}{': ' * bool(words)}{words}>"

    def _state(self) -> str:
        """For `repr`, so it does not wait."""
        return ""
