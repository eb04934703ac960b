"""The exceptions."""

from typing import Any


class Error(Exception):
    """The base of every error that rlshm raises."""

    ids: Any = None
    """Of a table's write of several rows that gave up: what it would have returned, with -1 for each row that
    it did not store. None if it gave up before it tried any."""

    def __str__(self) -> str:
        # Not KeyError's, which quotes it. The text may hold users' keys, and goes to a terminal.
        text = Exception.__str__(self)
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class SchemaError(Error, ValueError):
    """A wrong name, field, shape, type, option or argument. Nothing was changed."""


class NoSpace(Error, MemoryError):
    """The memory or the disk space is not there, or a limit was reached."""


class Timeout(Error, TimeoutError):
    """What the call waited for did not happen in time."""


class NotFound(Error, KeyError):
    """There is no such job, thing, row, key or checkpoint."""


class Denied(Error, PermissionError):
    """The supervisor is another user's, or the attachment is read-only."""


class SupervisorGone(Error, RuntimeError):
    """No supervisor answers."""


class Corrupt(Error, RuntimeError):
    """A file or shared memory holds something that rlshm did not write."""


class PeerDied(Error, RuntimeError):
    """A rank of a group has died, left or given up a call. Every rank must join the group again."""


class StageError(Error, RuntimeError):
    """Some rank of a group reported an error."""


# In the order of rlshm_result.
BY_CODE = (
    Error,
    SchemaError,
    NoSpace,
    Timeout,
    NotFound,
    Denied,
    SupervisorGone,
    Corrupt,
    Error,
    Error,
    PeerDied,
    StageError,
)
