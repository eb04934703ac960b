"""Mooncake Store's calls, on a job's store: `from rlshm.mooncake import MooncakeDistributedStore`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _core, _job
from ._common import encode
from ._convert import torch_exchanges
from ._errors import Error, NoSpace, NotFound, SchemaError

__all__ = ["MooncakeDistributedStore"]

# Mooncake's codes.
_CODES = {NoSpace: -200, SchemaError: -600, NotFound: -704}
_INTERNAL_ERROR = -1


def _or_code(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Error as error:
        if not isinstance(error, NotFound):
            logging.getLogger("rlshm").error("%s", error)
        return _CODES.get(type(error), _INTERNAL_ERROR)


def _code(call: Callable[[], Any]) -> int:
    return int(_or_code(lambda: (call(), 0)[1]))


def _as_array(value: Any) -> Any:
    try:
        return np.frombuffer(value, np.uint8)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the value is not bytes, so use put_tensor(): {error}") from None


class MooncakeDistributedStore:
    """A call returns 0 or a negative code, and logs the reason. `job` is a Job or a job's name.

    `put` keeps the value that a key has, and `upsert` replaces it. A `config` has no meaning on one machine.
    """

    def __init__(self, job: _job.Job | str = "mooncake") -> None:
        self._wanted = job
        self._attached: _job.Job | None = None

    @property
    def job(self) -> _job.Job:
        if self._attached is None:
            wanted = self._wanted
            self._attached = _job.attach(wanted) if isinstance(wanted, str) else _job.open(wanted.handle)
        return self._attached

    def setup(self, *_: Any, **__: Any) -> int:
        """Attaches at $RLSHM_SOCKET or at this user's supervisor. Mooncake's addresses and sizes are not
        used.
        """
        return _code(lambda: self.job)

    def close(self) -> int:
        self._attached = None
        return 0

    def put(self, key: str, value: Any, config: Any = None) -> int:
        return _code(lambda: self.job.put(key, _as_array(value), replace=False))

    def upsert(self, key: str, value: Any, config: Any = None) -> int:
        return _code(lambda: self.job.put(key, _as_array(value)))

    def put_parts(self, key: str, *parts: Any, config: Any = None) -> int:
        return _code(lambda: self.job.put(key, _as_array(b"".join(map(_as_array, parts))), replace=False))

    def put_batch(self, keys: Sequence[str], values: Sequence[Any], config: Any = None) -> int:
        """The first code that is not 0."""
        return next(filter(None, self._each(self.put, keys, values)), 0)

    def _bytes(self, key: str) -> Any:
        value = self.job.view(key)
        if not isinstance(value, np.ndarray):
            raise SchemaError(f'key "{key}" has a tree, so use get_tensor()')
        return value

    def get(self, key: str) -> bytes:
        """Empty if it is missing, or after an error."""
        found = _or_code(lambda: self._bytes(key).tobytes())
        return found if isinstance(found, bytes) else b""

    def get_batch(self, keys: Sequence[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def get_size(self, key: str) -> int:
        return int(_or_code(lambda: self._bytes(key).nbytes))

    def put_tensor(self, key: str, tensor: Any, config: Any = None) -> int:
        """A tensor, or any tree."""
        return _code(lambda: self.job.put(key, tensor, replace=False))

    def upsert_tensor(self, key: str, tensor: Any, config: Any = None) -> int:
        return _code(lambda: self.job.put(key, tensor))

    def get_tensor(self, key: str) -> Any:
        """None if it is missing."""
        torch_exchanges()
        try:
            return _core.job_get(self.job._capsule, encode(key, "a key"), None, True, 0)
        except NotFound:
            return None

    def batch_put_tensor(self, keys: Sequence[str], tensors_list: Sequence[Any]) -> list[int]:
        return self._each(self.put_tensor, keys, tensors_list)

    def batch_get_tensor(self, keys: Sequence[str]) -> list[Any]:
        return [self.get_tensor(key) for key in keys]

    def is_exist(self, key: str) -> int:
        """1, 0 or a code."""
        return int(_or_code(lambda: key in self.job))

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        return [self.is_exist(key) for key in keys]

    def remove(self, key: str, force: bool = False) -> int:
        return _code(lambda: self.job.delete(key))

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        return [self.remove(key) for key in keys]

    def remove_all(self, force: bool = False) -> int:
        """How many it removed."""
        return self.batch_remove(self.job.keys()).count(0)

    @staticmethod
    def _each(put: Callable[[str, Any], int], keys: Sequence[str], values: Sequence[Any]) -> list[int]:
        if len(keys) != len(values):
            return [_CODES[SchemaError]] * max(len(keys), 1)
        return [put(key, value) for key, value in zip(keys, values, strict=True)]
