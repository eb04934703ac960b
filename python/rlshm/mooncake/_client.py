"""What all of Mooncake's calls share: the job, the codes, and the calls on keys."""

import logging
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _job
from .._errors import Error, NoSpace, NotFound, SchemaError

BAD_ARGUMENT = -600
_CODES = {NoSpace: -200, SchemaError: BAD_ARGUMENT, NotFound: -704}
_INTERNAL_ERROR = -1


@dataclass
class ReplicateConfig:
    """Where Mooncake would place a value's copies, and for how long. One machine keeps one, for good."""

    replica_num: int = 1
    nof_replica_num: int = 0
    dfs_replica_num: int = 0
    with_hard_pin: bool = False
    soft_pin_action: Any = None
    soft_pin_ttl_ms: int | None = None
    prefer_alloc_in_same_node: bool = False
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    preferred_nof_segments: list[str] = field(default_factory=list)
    data_type: Any = None
    group_ids: Any = None


def or_code(call: Callable[[], Any]) -> Any:
    """Returns the call's result or, if it raises an rlshm error, Mooncake's code for that error."""
    try:
        return call()
    except Error as error:
        if not isinstance(error, NotFound):
            logging.getLogger("rlshm").error("%s", error)
        return _CODES.get(type(error), _INTERNAL_ERROR)


def code(call: Callable[[], Any]) -> int:
    """Returns 0 if the call succeeds, else Mooncake's code for its error."""
    return int(or_code(lambda: (call(), 0)[1]))


def for_each(
    call: Callable[..., int], keys: Sequence[str], *columns: Sequence[Any], **options: Any
) -> list[int]:
    """Returns the call's code for each key, with that key's entry of each column."""
    if any(len(column) != len(keys) for column in columns):
        return [BAD_ARGUMENT] * max(len(keys), 1)
    return [call(*arguments, **options) for arguments in zip(keys, *columns, strict=True)]


class Client:
    """The attachment to a job, and the calls that do not depend on a value's kind."""

    def __init__(self, job: _job.Job | str = "mooncake") -> None:
        self._wanted = job
        self._attached: _job.Job | None = None
        self._registered: dict[int, int] = {}  # the size of the memory at each registered address

    @property
    def job(self) -> _job.Job:
        """The job that holds the values. It is attached on first use."""
        if self._attached is None:
            wanted = self._wanted
            self._attached = _job.attach(wanted) if isinstance(wanted, str) else _job.reopen(wanted)
        return self._attached

    def _store(self, key: str, value: Any, config: Any, replace: bool) -> None:
        if config is not None:
            if getattr(config, "nof_replica_num", 0) or getattr(config, "dfs_replica_num", 0):
                raise SchemaError("config= asks for copies on other storage: job.checkpoint() saves values")
            if getattr(config, "replica_num", 1) < 1:
                raise SchemaError("config= has a replica_num below 1")
        self.job.put(key, value, replace=replace)

    def setup(self, *_: Any, **__: Any) -> int:
        """Attaches to the job at $RLSHM_SOCKET or at this user's supervisor, and returns 0 or a code.

        Mooncake's addresses and sizes describe a cluster, and change no result here.
        """
        return code(lambda: self.job)

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Does what `setup` does."""
        return self.setup()

    def close(self) -> int:
        """Detaches from the job, and returns 0. The stored values stay."""
        self._attached = None
        self._registered.clear()
        return 0

    def health_check(self) -> int:
        """Returns 0 if the supervisor answers, 1 if this client is not attached, and otherwise 2."""
        if self._attached is None:
            return 1
        return 2 if code(lambda: self.job.status(timeout=5)) else 0

    def get_hostname(self) -> str:
        """Returns this machine's name."""
        return socket.gethostname()

    def is_exist(self, key: str) -> int:
        """Returns 1 if the key has a value, 0 if it has none, or a code."""
        return int(or_code(lambda: key != "" and key in self.job))

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        """Returns the result of `is_exist` for each key."""
        return [self.is_exist(key) for key in keys]

    def remove(self, key: str, force: bool = False) -> int:
        """Deletes a key, and returns 0 or a code. No reader holds a lease, so `force` is always in effect."""
        return code(lambda: self.job.delete(key))

    def batch_remove(self, keys: Sequence[str], force: bool = False) -> list[int]:
        """Calls `remove` for each key, and returns the results."""
        return [self.remove(key) for key in keys]

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        """Deletes the keys in which the pattern is found, and returns how many, or a code."""

        def remove() -> int:
            try:
                pattern = re.compile(regex_pattern)
            except re.error as error:
                raise SchemaError(f"regex_pattern={regex_pattern!r} is no pattern: {error}") from None
            return self.batch_remove(list(filter(pattern.search, self.job.keys()))).count(0)

        return int(or_code(remove))

    def remove_all(self, force: bool = False) -> int:
        """Deletes every key of the job, and returns how many were deleted, or a code."""
        return self.remove_by_regex("")
