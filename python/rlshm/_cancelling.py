"""Letting a long call on a thread of `rlshm.aio` notice, between its steps, that its task was cancelled."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_thread = threading.local()


@contextlib.contextmanager
def checked_by(check: Callable[[], None]) -> Iterator[None]:
    """Makes `check_cancelled` call `check` on this thread."""
    _thread.check = check
    try:
        yield
    finally:
        del _thread.check


def can_be_cancelled() -> bool:
    return hasattr(_thread, "check")


def check_cancelled() -> None:
    """Raises if this thread works for a task that has been cancelled."""
    if check := getattr(_thread, "check", None):
        check()
