"""Naming devices, and getting batches to them."""

import contextlib
import queue
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _core
from ._errors import Error, SchemaError, Timeout
from ._options import How
from ._results import as_batch, labels_of, map_tree

HOST, WHERE_KEPT = 0, -1

# How often a prefetching thread that waits looks whether it is still wanted.
_POLL_S = 0.2


def gpu_count() -> int:
    """How many GPUs rlshm can use in this process. This starts CUDA if there is any."""
    try:
        return _core.gpu_count()
    except Error:
        return 0


def device_code(device: Any) -> int:
    """As in rlshm.h, of "cpu", "cuda", "cuda:1", a torch.device or an ordinal."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name == "cpu":
        return HOST
    if not (found := re.fullmatch(r"cuda(?::(\d\d?))?", name)):
        raise SchemaError(f'device={device!r} is not "cpu" or a GPU such as "cuda:0"')
    if found[1]:
        return int(found[1]) + 1
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) + 1 if torch and torch.cuda.is_initialized() else 1


def on_host(array: Any) -> Any:
    """For the small arrays that steer a call, which may be tensors on any device."""
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array, order="C")


def empty_batch(blank: Any, lead: tuple[int, ...], code: int, how: How | None) -> Any:
    """Like `blank`, a batch of no rows, but with these leading axes and on a GPU."""
    import torch

    if not torch.cuda.is_available():
        _core.gpu_count()  # which says why, if rlshm has none either
        raise Error("this PyTorch cannot use CUDA")
    batch = as_batch(map_tree(lambda leaf: leaf.new_empty((*lead, *leaf.shape[1:]), device=code - 1), blank))
    batch.ids = torch.empty(lead, dtype=torch.int64, device="cpu")
    beta, n_step, _, _, pad, *_ = how or (None, 0, 0, None, False)
    if beta is not None:
        batch.weights = torch.empty(lead[0], dtype=torch.float32, device=code - 1)
    if n_step:
        batch.discounts = torch.empty(lead, dtype=torch.float32, device=code - 1)
    if pad:
        batch.mask = torch.empty(lead, dtype=torch.bool, device=code - 1)
    return batch


def prefetched(draw: Callable[[float], Any], code: int, depth: int) -> Iterator[Any]:
    """The results of `draw(timeout)`, from a thread that ends when the iterator is closed or dropped."""
    cuda = sys.modules["torch"].cuda if code != HOST and sys.modules["torch"].cuda.is_available() else None
    stream = cuda.Stream(code - 1) if cuda else None
    ready: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(depth), threading.Event()

    def draw_one() -> None:
        while not closed.is_set():
            with contextlib.suppress(Timeout):
                return ready.put((draw(_POLL_S), stream.record_event() if stream else None))

    def work() -> None:
        try:
            with cuda.stream(stream) if cuda else contextlib.nullcontext():
                while room.acquire() and not closed.is_set():
                    draw_one()
        except Exception as error:
            ready.put((error, None))

    threading.Thread(target=work, name="rlshm-prefetch", daemon=True).start()
    try:
        while True:
            batch, copied = ready.get()
            room.release()
            if isinstance(batch, Exception):
                raise batch
            if cuda:
                current = cuda.current_stream(code - 1)
                current.wait_event(copied)
                # Or torch could give its memory to the next batch while this stream still reads it.
                arrays = [batch, *(array for name, array in labels_of(batch).items() if name != "ids")]
                map_tree(lambda leaf: leaf.record_stream(current), arrays)  # noqa: B023
            yield batch
    finally:
        closed.set()
        room.release()
