"""Mooncake's calls on values that are bytes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import SchemaError
from ._client import BAD_ARGUMENT, Client, code, for_each, or_code


class BufferHandle(np.ndarray[Any, Any]):
    """A private copy of a value's bytes, which `get_buffer` returns. Read it through `memoryview` or `bytes`.

    It is an array because that alone can lend out the recycled memory of a `get` as a buffer.
    """

    def ptr(self) -> int:
        """Returns the address of the bytes."""
        return int(self.ctypes.data)

    def size(self) -> int:  # type: ignore[override]
        """Returns the number of bytes."""
        return len(self)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<BufferHandle of {len(self)} bytes>"

    __str__ = __repr__


def _as_array(value: Any) -> Any:
    try:
        return np.frombuffer(value, np.uint8)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the value is not bytes, so use put_tensor(): {error}") from None


def _first_failure(codes: list[int]) -> int:
    return next(filter(None, codes), 0)


class ByteCalls(Client):
    """The calls that store and fetch bytes, also at registered addresses."""

    def _store_parts(self, key: str, parts: Sequence[Any], config: Any, replace: bool) -> int:
        def store() -> None:
            value = _as_array(parts[0]) if len(parts) == 1 else np.concatenate([*map(_as_array, parts)])
            if not value.size:
                raise SchemaError(f'the value for key "{key}" has no bytes')
            self._store(key, value, config, replace)

        return code(store) if parts else 0

    def put(self, key: str, value: Any, config: Any = None) -> int:
        """Stores bytes under a key, unless the key has a value. Returns 0 or a code."""
        return self._store_parts(key, [value], config, False)

    def upsert(self, key: str, value: Any, config: Any = None) -> int:
        """Stores bytes under a key, in place of any value that the key has. Returns 0 or a code."""
        return self._store_parts(key, [value], config, True)

    def put_parts(self, key: str, *parts: Any, config: Any = None) -> int:
        """Joins the parts, and stores them as `put` does."""
        return self._store_parts(key, parts, config, False)

    def upsert_parts(self, key: str, *parts: Any, config: Any = None) -> int:
        """Joins the parts, and stores them as `upsert` does."""
        return self._store_parts(key, parts, config, True)

    def put_batch(self, keys: Sequence[str], values: Sequence[Any], config: Any = None) -> int:
        """Calls `put` for each key, and returns the first code that is not 0, or else 0."""
        return _first_failure(for_each(self.put, keys, values, config=config))

    def upsert_batch(self, keys: Sequence[str], values: Sequence[Any], config: Any = None) -> int:
        """Calls `upsert` for each key, and returns the first code that is not 0, or else 0."""
        return _first_failure(for_each(self.upsert, keys, values, config=config))

    def _bytes(self, key: str, copies: bool = False) -> Any:
        value = self.job.get(key) if copies else self.job.view(key)
        if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim != 1:
            raise SchemaError(f'key "{key}" has a tensor or a tree, so use get_tensor()')
        return value

    def get(self, key: str) -> bytes:
        """Returns a key's bytes. They are empty if the key is missing, or after an error."""
        found = or_code(lambda: self._bytes(key).tobytes())
        return found if isinstance(found, bytes) else b""

    def get_batch(self, keys: Sequence[str]) -> list[bytes]:
        """Returns the result of `get` for each key."""
        return [self.get(key) for key in keys]

    def get_buffer(self, key: str) -> BufferHandle | None:
        """Returns a key's bytes, or None if the key is missing or after an error."""
        found = or_code(lambda: self._bytes(key, copies=True).view(BufferHandle))
        return found if isinstance(found, BufferHandle) else None

    def batch_get_buffer(self, keys: Sequence[str]) -> list[BufferHandle | None]:
        """Returns the result of `get_buffer` for each key."""
        return [self.get_buffer(key) for key in keys]

    def get_size(self, key: str) -> int:
        """Returns the number of a key's bytes, or a code."""
        return int(or_code(lambda: self._bytes(key).nbytes))

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Allows the calls on addresses to use this host memory, until it is unregistered."""
        if buffer_ptr <= 0 or size <= 0:
            return BAD_ARGUMENT
        self._registered[buffer_ptr] = size
        return 0

    def unregister_buffer(self, buffer_ptr: int) -> int:
        """Undoes `register_buffer`, and returns 0 or a code."""
        return 0 if self._registered.pop(buffer_ptr, None) else BAD_ARGUMENT

    def _memory(self, address: int, size: int) -> Any:
        if not any(
            start <= address <= address + size <= start + room for start, room in self._registered.items()
        ):
            raise SchemaError(f"{size} bytes at {address:#x} are outside what register_buffer() was given")
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def put_from(self, key: str, buffer_ptr: int, size: int, config: Any = None) -> int:
        """Stores bytes of registered memory as `put` does."""
        return int(or_code(lambda: self.put(key, self._memory(buffer_ptr, size), config)))

    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: Any = None) -> int:
        """Stores bytes of registered memory as `upsert` does."""
        return int(or_code(lambda: self.upsert(key, self._memory(buffer_ptr, size), config)))

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        """Copies a key's bytes to registered memory, and returns their number or a code."""

        def copy() -> int:
            value = self._bytes(key)
            if value.size > size:
                raise SchemaError(f'key "{key}" has {value.size} bytes, and the buffer only {size}')
            self._memory(buffer_ptr, value.size)[:] = value
            return int(value.size)

        return int(or_code(copy))

    def batch_put_from(
        self, keys: Sequence[str], buffer_ptrs: Sequence[int], sizes: Sequence[int], config: Any = None
    ) -> list[int]:
        """Calls `put_from` for each key, and returns the results."""
        return for_each(self.put_from, keys, buffer_ptrs, sizes, config=config)

    def batch_upsert_from(
        self, keys: Sequence[str], buffer_ptrs: Sequence[int], sizes: Sequence[int], config: Any = None
    ) -> list[int]:
        """Calls `upsert_from` for each key, and returns the results."""
        return for_each(self.upsert_from, keys, buffer_ptrs, sizes, config=config)

    def batch_get_into(
        self, keys: Sequence[str], buffer_ptrs: Sequence[int], sizes: Sequence[int]
    ) -> list[int]:
        """Calls `get_into` for each key, and returns the results."""
        return for_each(self.get_into, keys, buffer_ptrs, sizes)
