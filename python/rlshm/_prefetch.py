"""Drawing batches ahead of their use, on a thread."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import _core
from ._cancelling import check_cancelled
from ._common import whole_number
from ._convert import log
from ._devices import HOST, device_code
from ._errors import Error, SchemaError, SupervisorGone, Timeout
from ._options import number
from ._results import HOST_LABELS, Texts, labels_of, map_tree

# How often a waiting thread checks whether it should stop.
_POLL_S = 0.2
# As in the library's own waits: when to log, and how long the supervisor may be absent.
_LOG_AFTER_S, _GONE_AFTER_S = 10, 30


class _Prefetcher:
    """The state of the thread that draws. It has no reference to the iterator, so that can be collected."""

    def __init__(self, draw: Callable[[float], Any], cuda: Any, code: int, depth: int) -> None:
        self._draw, self._cuda, self._code = draw, cuda, code
        self._stream: Any = None
        self.ready: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self.free_slots, self.closed = threading.Semaphore(depth), threading.Event()
        self.blocked_by: tuple[type[Error], str] | None = None  # what delays the next batch

    def run(self) -> None:
        try:
            if self._cuda:
                # torch's own streams come from a pool, so one of those may be the stream of a capture. This
                # call also keeps the thread's allocations from ruining any.
                stream = _core.gpu_background_stream(self._code)
                self._stream = self._cuda.ExternalStream(stream, device=self._code - 1)
            with self._cuda.stream(self._stream) if self._cuda else contextlib.nullcontext():
                while self.free_slots.acquire() and not self.closed.is_set():
                    self._draw_one()
        except Exception as error:
            self.ready.put((error, None))

    def _draw_one(self) -> None:
        while not self.closed.is_set():
            try:
                batch = self._draw(_POLL_S)
            except Timeout as error:
                self.blocked_by = Timeout, str(error).partition("waiting for ")[2] or str(error)
            except SupervisorGone as error:
                self.blocked_by = SupervisorGone, f"the supervisor ({error})"
                self.closed.wait(_POLL_S / 10)
            else:
                self.blocked_by = None
                self.ready.put((batch, self._stream.record_event() if self._stream else None))
                return


class Batches(Iterator[Any]):
    """An endless iterator of batches that a thread draws ahead. `Table.batches` returns one.

    The iterator stays usable after a Timeout, a SupervisorGone or Ctrl-C.
    """

    def __init__(self, draw: Callable[[float], Any], code: int, depth: int, timeout: float | None) -> None:
        has_cuda = code != HOST and sys.modules["torch"].cuda.is_available()
        self._cuda = sys.modules["torch"].cuda if has_cuda else None
        self._ordinal = code - 1
        self._timeout = math.inf if timeout is None else timeout
        self._prefetcher = _Prefetcher(draw, self._cuda, code, depth)
        self._unstarted = [threading.Thread(target=self._prefetcher.run, name="rlshm-prefetch", daemon=True)]

    def __next__(self) -> Any:
        if self._prefetcher.closed.is_set():
            raise StopIteration
        if self._cuda and self._cuda.is_initialized() and self._cuda.is_current_stream_capturing():
            raise SchemaError(
                "a CUDA graph cannot capture the next of table.batches(): sample a mirror instead"
            )
        if self._unstarted:
            self._unstarted.pop().start()
        batch, copied = self._await_batch()
        self._prefetcher.free_slots.release()
        if isinstance(batch, Exception):
            self.close()
            raise batch
        if self._cuda:
            current = self._cuda.current_stream(self._ordinal)
            current.wait_event(copied)
            # Otherwise torch could give the batch's memory to the next one while this stream still reads it.
            arrays = [batch, *(array for name, array in labels_of(batch).items() if name not in HOST_LABELS)]
            map_tree(lambda leaf: isinstance(leaf, Texts) or leaf.record_stream(current), arrays)
        return batch

    def _await_batch(self) -> tuple[Any, Any]:
        began = supervisor_seen = time.monotonic()
        waited, has_logged = 0.0, False
        while not self._prefetcher.closed.is_set():
            check_cancelled()
            with contextlib.suppress(queue.Empty):
                return self._prefetcher.ready.get(timeout=min(max(self._timeout - waited, 0.001), _POLL_S))
            now = time.monotonic()
            waited = now - began
            # A batch that is only being copied is waited for, as sample() would wait.
            kind, awaited = self._prefetcher.blocked_by or (None, "")
            if kind is not SupervisorGone:
                supervisor_seen = now
            if kind and (waited >= self._timeout or now - supervisor_seen >= _GONE_AFTER_S):
                raise kind(f"gave up after {waited:.1f} s waiting for {awaited}")
            if kind and waited >= _LOG_AFTER_S and not has_logged:
                log(f"still waiting for {awaited}".encode(errors="backslashreplace"))
                has_logged = True
        raise StopIteration

    def close(self) -> None:
        """Stops the iterator and its thread, as dropping the last reference does."""
        self._prefetcher.closed.set()
        self._prefetcher.free_slots.release()

    def __del__(self) -> None:
        if hasattr(self, "_prefetcher"):
            self.close()


def prefetched(
    source: Any,
    batch_size: int,
    slice_len: int | None,
    device: Any,
    prefetch: int,
    timeout: float | None,
    options: dict[str, Any],
) -> Batches:
    """Returns the `batches()` of a table or a mix."""

    def draw(timeout: float) -> Any:
        if slice_len is None:
            return source.sample(batch_size, out=None, device=where, timeout=timeout, **options)
        return source.sample_slices(batch_size, slice_len, out=None, device=where, timeout=timeout, **options)

    if options.get("fresh") is not None:
        raise SchemaError("batches() draws ahead, and would lose the slices of fresh=: call sample_slices()")
    if isinstance(options.get("fields"), Iterator):  # Every batch reads the names again.
        options["fields"] = list(options["fields"])
    code = HOST if device is None else device_code(device)
    where = None if code == HOST else code - 1  # "cuda" must mean the calling thread's device.
    limit = None if timeout is None or timeout == math.inf else number(timeout, "timeout=")
    return Batches(draw, code if source._is_torch else HOST, whole_number(prefetch, "prefetch=", 1), limit)
