"""Drawing batches ahead of their use, on a thread."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ._convert import log
from ._devices import HOST
from ._errors import Error, SupervisorGone, Timeout
from ._results import labels_of, map_tree

# How often a thread that waits looks whether it should go on waiting.
_POLL_S = 0.2
# These two are as for the calls that wait in the library.
_LOG_AFTER_S, _GONE_AFTER_S = 10, 30


class _Drawer:
    """The thread's side. It has no reference to the iterator, so dropping the iterator ends the thread."""

    def __init__(self, draw: Callable[[float], Any], cuda: Any, stream: Any, depth: int) -> None:
        self._draw, self._cuda, self._stream = draw, cuda, stream
        self.ready: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self.room, self.closed = threading.Semaphore(depth), threading.Event()
        self.obstacle: tuple[type[Error], str] | None = None  # why the batch in hand is not drawn yet

    def run(self) -> None:
        try:
            with self._cuda.stream(self._stream) if self._cuda else contextlib.nullcontext():
                while self.room.acquire() and not self.closed.is_set():
                    self._draw_one()
        except Exception as error:
            self.ready.put((error, None))

    def _draw_one(self) -> None:
        while not self.closed.is_set():
            try:
                batch = self._draw(_POLL_S)
            except Timeout as error:
                self.obstacle = Timeout, str(error).partition("waiting for ")[2] or str(error)
            except SupervisorGone as error:
                self.obstacle = SupervisorGone, f"the supervisor ({error})"
                self.closed.wait(_POLL_S / 10)
            else:
                self.obstacle = None
                self.ready.put((batch, self._stream.record_event() if self._stream else None))
                return


class Batches(Iterator[Any]):
    """The results of `draw(timeout)`. After a Timeout, a SupervisorGone or Ctrl-C, it can be asked again."""

    def __init__(self, draw: Callable[[float], Any], code: int, depth: int, timeout: float | None) -> None:
        has_cuda = code != HOST and sys.modules["torch"].cuda.is_available()
        self._cuda = sys.modules["torch"].cuda if has_cuda else None
        self._ordinal = code - 1
        self._timeout = math.inf if timeout is None else timeout
        self._drawer = _Drawer(draw, self._cuda, self._cuda.Stream(code - 1) if self._cuda else None, depth)
        self._unstarted = [threading.Thread(target=self._drawer.run, name="rlshm-prefetch", daemon=True)]

    def __next__(self) -> Any:
        if self._drawer.closed.is_set():
            raise StopIteration
        if self._unstarted:
            self._unstarted.pop().start()
        batch, copied = self._await_batch()
        self._drawer.room.release()
        if isinstance(batch, Exception):
            self.close()
            raise batch
        if self._cuda:
            current = self._cuda.current_stream(self._ordinal)
            current.wait_event(copied)
            # Or torch could give its memory to the next batch while this stream still reads it.
            arrays = [batch, *(array for name, array in labels_of(batch).items() if name != "ids")]
            map_tree(lambda leaf: leaf.record_stream(current), arrays)
        return batch

    def _await_batch(self) -> tuple[Any, Any]:
        began = heard = time.monotonic()
        waited, has_logged = 0.0, False
        while not self._drawer.closed.is_set():
            with contextlib.suppress(queue.Empty):
                return self._drawer.ready.get(timeout=min(max(self._timeout - waited, 0.001), _POLL_S))
            now = time.monotonic()
            waited = now - began
            # A batch that is only being copied is waited for, as sample() would wait.
            kind, awaited = self._drawer.obstacle or (None, "")
            if kind is not SupervisorGone:
                heard = now
            if kind and (waited >= self._timeout or now - heard >= _GONE_AFTER_S):
                raise kind(f"gave up after {waited:.1f} s waiting for {awaited}")
            if kind and waited >= _LOG_AFTER_S and not has_logged:
                log(f"still waiting for {awaited}".encode(errors="backslashreplace"))
                has_logged = True
        raise StopIteration

    def close(self) -> None:
        """Ends the thread, as dropping the last reference does."""
        self._drawer.closed.set()
        self._drawer.room.release()

    def __del__(self) -> None:
        if hasattr(self, "_drawer"):
            self.close()
