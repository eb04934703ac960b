"""Mooncake Store's API over a job's store: `from rlshm.mooncake import MooncakeDistributedStore`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _core, _job
from ._common import encode
from ._errors import Error, NoSpace, NotFound, SchemaError

__all__ = ["MooncakeDistributedStore"]

# Mooncake's error codes.
_CODES = {NoSpace: -200, SchemaError: -600, NotFound: -704}
_INTERNAL_ERROR = -1


def _or_code(call: Callable[[], Any]) -> Any:
    """Returns the call's result or, if it raises an rlshm error, Mooncake's code for that error."""
    try:
        return call()
    except Error as error:
        if not isinstance(error, NotFound):
            logging.getLogger("rlshm").error("%s", error)
        return _CODES.get(type(error), _INTERNAL_ERROR)


def _code(call: Callable[[], Any]) -> int:
    """Returns 0 if the call succeeds, else Mooncake's code for its error."""
    return int(_or_code(lambda: (call(), 0)[1]))


def _as_array(value: Any) -> Any:
    try:
        return np.frombuffer(value, np.uint8)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the value is not bytes, so use put_tensor(): {error}") from None


class MooncakeDistributedStore:
    """A replacement for Mooncake's store client, which keeps its values in a job.

    `job` is a Job or a job's name. As in Mooncake, a call that fails returns a negative code, and logs the
    reason. The `config` and `force` arguments are accepted and not used.
    """

    def __init__(self, job: _job.Job | str = "mooncake") -> None:
        self._wanted = job
        self._attached: _job.Job | None = None

    @property
    def job(self) -> _job.Job:
        """The job that holds the values. It is attached on first use."""
        if self._attached is None:
            wanted = self._wanted
            self._attached = _job.attach(wanted) if isinstance(wanted, str) else _job.open(wanted.handle)
        return self._attached

    def setup(self, *_: Any, **__: Any) -> int:
        """Attaches to the job at $RLSHM_SOCKET or at this user's supervisor, and returns 0 or a code.

        Mooncake's addresses and sizes are accepted and not used.
        """
        return _code(lambda: self.job)

    def close(self) -> int:
        """Detaches from the job, and returns 0. The stored values stay."""
        self._attached = None
        return 0

    def put(self, key: str, value: Any, config: Any = None) -> int:
        """Stores bytes under a key, unless the key has a value. Returns 0 or a code."""
        return _code(lambda: self.job.put(key, _as_array(value), replace=False))

    def upsert(self, key: str, value: Any, config: Any = None) -> int:
        """Stores bytes under a key, in place of any value that the key has. Returns 0 or a code."""
        return _code(lambda: self.job.put(key, _as_array(value)))

    def put_parts(self, key: str, *parts: Any, config: Any = None) -> int:
        """Joins the parts, and stores them as `put` does."""
        return _code(lambda: self.job.put(key, _as_array(b"".join(map(_as_array, parts))), replace=False))

    def put_batch(self, keys: Sequence[str], values: Sequence[Any], config: Any = None) -> int:
        """Calls `put` for each key, and returns the first code that is not 0, or else 0."""
        return next(filter(None, self._each(self.put, keys, values)), 0)

    def _bytes(self, key: str) -> Any:
        value = self.job.view(key)
        if not isinstance(value, np.ndarray):
            raise SchemaError(f'key "{key}" has a tree, so use get_tensor()')
        return value

    def get(self, key: str) -> bytes:
        """Returns a key's bytes. They are empty if the key is missing, or after an error."""
        found = _or_code(lambda: self._bytes(key).tobytes())
        return found if isinstance(found, bytes) else b""

    def get_batch(self, keys: Sequence[str]) -> list[bytes]:
        """Returns the result of `get` for each key."""
        return [self.get(key) for key in keys]

    def get_size(self, key: str) -> int:
        """Returns the size of a key's value in bytes, or a code."""
        return int(_or_code(lambda: self._bytes(key).nbytes))

    def put_tensor(self, key: str, tensor: Any, config: Any = None) -> int:
        """Stores a tensor, or any tree, under a key, unless the key has a value. Returns 0 or a code."""
        return _code(lambda: self.job.put(key, tensor, replace=False))

    def upsert_tensor(self, key: str, tensor: Any, config: Any = None) -> int:
        """Stores a tensor, or any tree, in place of any value that the key has. Returns 0 or a code."""
        return _code(lambda: self.job.put(key, tensor))

    def get_tensor(self, key: str) -> Any:
        """Returns a copy of a key's tensor or tree, or None if the key is missing."""
        _core.import_torch()
        try:
            return _core.job_get(self.job._capsule, encode(key, "a key"), None, True, 0)
        except NotFound:
            return None

    def batch_put_tensor(self, keys: Sequence[str], tensors_list: Sequence[Any]) -> list[int]:
        """Calls `put_tensor` for each key, and returns the results."""
        return self._each(self.put_tensor, keys, tensors_list)

    def batch_get_tensor(self, keys: Sequence[str]) -> list[Any]:
        """Returns the result of `get_tensor` for each key."""
        return [self.get_tensor(key) for key in keys]

    def is_exist(self, key: str) -> int:
        """Returns 1 if the key has a value, 0 if it has none, or a code."""
        return int(_or_code(lambda: key in self.job))

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        """Returns the result of `is_exist` for each key."""
        return [self.is_exist(key) for key in keys]

    def remove(self, key: str, force: bool = False) -> int:
        """Deletes a key, and returns 0 or a code."""
        return _code(lambda: self.job.delete(key))

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """Calls `remove` for each key, and returns the results."""
        return [self.remove(key) for key in keys]

    def remove_all(self, force: bool = False) -> int:
        """Deletes every key of the job, and returns how many were deleted."""
        return self.batch_remove(self.job.keys()).count(0)

    @staticmethod
    def _each(put: Callable[[str, Any], int], keys: Sequence[str], values: Sequence[Any]) -> list[int]:
        if len(keys) != len(values):
            return [_CODES[SchemaError]] * max(len(keys), 1)
        return [put(key, value) for key, value in zip(keys, values, strict=True)]
