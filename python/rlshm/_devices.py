"""Device codes, and what rlshm keeps on GPUs."""

import re
import sys
from typing import Any

import numpy as np

from . import _core
from ._convert import DL_CUDA
from ._errors import Error, SchemaError

# Device codes, as in rlshm.h. A GPU's code is its ordinal plus 1.
HOST, WHERE_KEPT = 0, -1


def gpu_count() -> int:
    """Returns how many GPUs rlshm can use in this process. The call initialises CUDA if there is any."""
    try:
        return _core.gpu_count()
    except Error:
        return 0


def device_code(device: Any) -> int:
    """Returns the device code of "cpu", "cuda", "cuda:1", a torch.device or an ordinal."""
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name == "cpu":
        return HOST
    if not (found := re.fullmatch(r"cuda(?::(\d\d?))?", name)):
        raise SchemaError(f'device={device!r} is not "cpu" or a GPU such as "cuda:0"')
    if found[1]:
        return int(found[1]) + 1
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) + 1 if torch and torch.cuda.is_initialized() else 1


def is_on_gpu(array: Any) -> bool:
    return (
        type(array) is not np.ndarray
        and hasattr(array, "__dlpack_device__")
        and (array.__dlpack_device__()[0] == DL_CUDA)
    )


def on_host(array: Any) -> Any:
    """Returns a small argument, such as ids or a mask, as a dense NumPy array. It may be a GPU tensor."""
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array, order="C")


def release_gpu_memory(*, timeout: float | None = None) -> None:
    """Releases the GPU memory of dropped views and mirrors, and the pinned buffers that rlshm keeps.

    The next `publish`, `pull`, `bind`, `view` or `mirror` releases the first kind anyway. This call waits for
    the whole GPU, so no thread may be capturing a CUDA graph.
    """
    _core.gpu_release(timeout)
