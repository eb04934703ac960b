"""The exceptions that rlshm raises."""

from typing import Any


class Error(Exception):
    """The base class of every error that rlshm raises."""

    ids: Any = None
    """The ids that a failed write of several rows would have returned, with -1 for each row not stored.

    It is None for any other error, and if the write failed before it tried any row.
    """

    def __str__(self) -> str:
        # KeyError's __str__ would quote the text. Control characters are escaped, because the text may hold
        # users' keys and goes to a terminal.
        text = Exception.__str__(self)
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class SchemaError(Error, ValueError):
    """A name, field, shape, type, option or argument is wrong. Nothing was changed."""


class NoSpace(Error, MemoryError):
    """There is not enough memory or disk space, or a limit was reached."""


class Timeout(Error, TimeoutError):
    """What the call waited for did not happen in time."""


class NotFound(Error, KeyError):
    """There is no such job, resource, row, key or checkpoint."""


class Denied(Error, PermissionError):
    """The call is not allowed. For example, the supervisor is another user's, or the job is read-only."""


class SupervisorGone(Error, RuntimeError):
    """No supervisor answers at the socket."""


class Corrupt(Error, RuntimeError):
    """A file or shared memory holds something that rlshm did not write."""


class PeerDied(Error, RuntimeError):
    """A rank has died, left its rank group or given up a call. Every rank must join the group again."""


class StageError(Error, RuntimeError):
    """Some rank reported an error in a collective call, such as `Group.gather_stage`."""


# The extension raises BY_CODE[result], so this is in the order of rlshm_result.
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
