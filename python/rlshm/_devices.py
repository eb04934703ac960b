"""Device codes, and empty batches on a GPU."""

import re
import sys
from typing import Any

import numpy as np

from . import _core
from ._errors import Error, SchemaError
from ._options import SampleOptions
from ._results import as_batch, map_tree

# Device codes, as in rlshm.h. A GPU's code is its ordinal plus 1.
HOST, WHERE_KEPT = 0, -1


def gpu_count() -> int:
    """Returns options many GPUs rlshm can use in this process. The call initialises CUDA if there is any."""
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


def on_host(array: Any) -> Any:
    """Returns a small argument, such as ids or a mask, as a dense NumPy array. It may be a GPU tensor."""
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array, order="C")


def empty_batch(template: Any, lead: tuple[int, ...], code: int, options: SampleOptions | None) -> Any:
    """Allocates a batch on a GPU, with the fields of `template`, a batch of no rows, and the axes `lead`."""
    import torch

    if not torch.cuda.is_available():
        _core.gpu_count()  # If rlshm has no GPU either, this raises an error that says why.
        raise Error("this PyTorch cannot use CUDA")
    batch = as_batch(
        map_tree(lambda leaf: leaf.new_empty((*lead, *leaf.shape[1:]), device=code - 1), template)
    )
    batch.ids = torch.empty(lead, dtype=torch.int64, device="cpu")
    beta, n_step, _, _, pad, *_ = options or (None, 0, 0, None, False)
    if beta is not None:
        batch.weights = torch.empty(lead[0], dtype=torch.float32, device=code - 1)
    if n_step:
        batch.discounts = torch.empty(lead, dtype=torch.float32, device=code - 1)
    if pad:
        batch.mask = torch.empty(lead, dtype=torch.bool, device=code - 1)
    return batch
