"""Running rlshm's calls for an asyncio event loop.

A call runs on a small pool of threads, and never sleeps there. Where it would, it gives up and names the word
of shared memory that it would have slept on. One thread sleeps on that word for all the calls that named it,
and they are made again when it changes. The few calls that cannot be made twice have a pool of their own.
"""

import asyncio
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import _core
from ._cancelling import checked_by
from ._errors import Error

_THREADS = {True: 8, False: 32}  # by whether the pool's calls give up in place of sleeping
# A process can die before it wakes anybody, so one of a word's calls is made this often anyway.
_HEARTBEAT_S = 1.0
# The time that is left for a call's last attempt. To a `get`, 0 would mean not to wait at all.
_INSTANT_S = 1e-9
# A cancelled take gets this long to finish and be undone, since one that is interrupted counts as a failure.
_UNDO_GRACE_S = 5.0

Wakeup = tuple[int, int]
Undo = Callable[[Any], None]


class _Cancelled(BaseException):
    """Ends a call on a pool's thread, as Ctrl-C ends one on the main thread."""


@functools.cache
def _pool(defers: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS[defers], "rlshm-aio")


def _torch_stream() -> Any:
    """Returns a context that gives another thread this one's CUDA stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.current_stream())


async def _outlast(future: Future[Any]) -> None:
    """Waits for a thread's work to end, however often the task is cancelled meanwhile."""
    ended = asyncio.wrap_future(future)
    while not ended.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([ended])
    ended.exception()  # This marks it as seen.


async def _attempt(call: Callable[[], Any], defers: bool, undo: Undo | None) -> tuple[Any, Wakeup | None]:
    """Makes a call on a thread. If the task is cancelled, the call has ended before that is raised."""
    interrupt_at, stream = float("inf"), _torch_stream()

    def check_cancelled() -> None:
        if time.monotonic() >= interrupt_at:
            raise _Cancelled

    def run() -> tuple[Any, Wakeup | None]:
        with stream, checked_by(check_cancelled):
            return _core.call_for_loop(call, check_cancelled, defers)

    future = _pool(defers).submit(run)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        interrupt_at = time.monotonic() + (_UNDO_GRACE_S if defers and undo else 0)
        if not future.cancel():
            await _outlast(future)
            if undo and future.exception() is None and future.result()[1] is None:
                await _outlast(_pool(True).submit(undo, future.result()[0]))
        raise


class _Watch:
    """The tasks of one loop that wait for one change of a word, and the thread that sleeps on it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, wakeup: Wakeup) -> None:
        self._loop, self._wakeup = loop, wakeup
        self.waiters: dict[asyncio.Future[bool], None] = {}
        self._has_ended = False
        _watches[loop, wakeup] = self
        threading.Thread(target=self._sleep, name="rlshm-aio-watch", daemon=True).start()

    def _sleep(self) -> None:
        try:
            while not _core.wakeup_wait(*self._wakeup, _HEARTBEAT_S) and not self._has_ended:
                self._loop.call_soon_threadsafe(self._beat)
            self._loop.call_soon_threadsafe(self.wake_all)
        except RuntimeError:  # The loop is closed.
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        if _watches.get((self._loop, self._wakeup)) is self:
            del _watches[self._loop, self._wakeup]

    def _beat(self) -> None:
        if first := next((each for each in self.waiters if not each.done()), None):
            first.set_result(False)
        else:
            self._end()

    def wake_all(self) -> None:
        self._end()
        for each in self.waiters:
            if not each.done():
                each.set_result(True)

    async def wait(self, timeout: float | None) -> bool:
        """Returns False for a heartbeat, and True after the change or the timeout."""
        waiter: asyncio.Future[bool] = self._loop.create_future()
        self.waiters[waiter] = None
        try:
            async with asyncio.timeout(timeout):
                return await waiter
        except TimeoutError:
            return True
        finally:
            del self.waiters[waiter]


_watches: dict[tuple[asyncio.AbstractEventLoop, Wakeup], _Watch] = {}


def _forget_threads() -> None:
    _pool.cache_clear()
    _watches.clear()


os.register_at_fork(after_in_child=_forget_threads)


def time_left(timeout: Any, since: float) -> Any:
    """Returns what is left of a timeout that began at `since`. None, 0 and invalid values are kept."""
    if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
        return timeout
    return max(since + timeout - time.monotonic(), _INSTANT_S)


async def run_blocking(call: Callable[[], Any], undo: Undo | None = None) -> Any:
    """Makes a call that keeps its thread while it waits."""
    return (await _attempt(call, False, undo))[0]


async def run_to_the_end(call: Callable[[], Any], is_quick: bool) -> None:
    """Makes a call that cancelling the task does not stop. A quick call waits for no other client."""
    future = _pool(is_quick).submit(call)
    try:
        await asyncio.shield(asyncio.wrap_future(future))
    except asyncio.CancelledError:
        await _outlast(future)
        raise


async def run(
    call: Callable[[Any], Any], timeout: Any, undo: Undo | None = None, since: float | None = None
) -> Any:
    """Makes `call(time left)` until it need not wait. It must change nothing when it times out.

    `undo` gets a result that a cancelled task will never see. The timeout counts from `since`, or from now.
    """
    loop, since = asyncio.get_running_loop(), since or time.monotonic()
    scouts_for: _Watch | None = None
    while True:
        wakeup = None
        try:
            result, wakeup = await _attempt(lambda: call(time_left(timeout, since)), True, undo)
        except Error as error:
            if isinstance(error, TimeoutError) and " s waiting for " in (text := str(error)) and timeout:
                error.args = (
                    f"timed out after {timeout:g} s waiting for {text.partition(' s waiting for ')[2]}",
                )
            raise
        finally:
            # What a heartbeat's call has found, the others have missed too.
            if scouts_for and _watches.get((loop, wakeup or (0, 0))) is not scouts_for:
                scouts_for.wake_all()
        if wakeup is None:
            return result
        watch = _watches.get((loop, wakeup)) or _Watch(loop, wakeup)
        left = time_left(timeout, since)
        scouts_for = None if await watch.wait(None if left == float("inf") else left) else watch
