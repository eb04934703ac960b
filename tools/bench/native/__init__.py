"""The sides that are written in C: the floor of a copy, and rlshm's C interface."""

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..measure import BestOf, Call, threads

HERE = Path(__file__).parent


@functools.cache
def _compiled(source: str, *flags: str) -> ctypes.CDLL:
    """Compiles a source file of this directory on its first use."""
    with tempfile.TemporaryDirectory() as directory:
        library = f"{directory}/{source}.so"
        compiler = os.environ.get("CC", "cc")
        subprocess.run(
            [compiler, "-O2", "-shared", "-fPIC", HERE / source, "-o", library, *flags], check=True
        )
        return ctypes.CDLL(library)


def memcpy(size: int, sources: int = 1, weight: float = 1) -> BestOf:
    """Returns a copy of `size` bytes, on one thread or on as many as rlshm has.

    Several sources are read in turn, which keeps them out of the cache.
    """
    copy = _compiled("copy.c", "-fopenmp").copy_on_threads
    copy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    target, *others = np.ones((sources + 1, size), np.uint8)
    turns = itertools.cycle([source.ctypes for source in others])

    def on_threads(count: int) -> Call:
        address = target.ctypes
        return Call(lambda: copy(address, next(turns), size, count), weight=weight)

    return BestOf([on_threads(count) for count in sorted({1, threads()})])


class CCall(Call):
    """A function `call_<name>` of calls.c, on these arrays and on a resource of the workload's job."""

    def __init__(self, name: str, arrays: Mapping[str, Any], kind: str, resource: str = "") -> None:
        super().__init__(lambda: None)
        # The library that the Python package has loaded, so that both interfaces are of one build.
        maps = Path("/proc/self/maps").read_text().splitlines()
        loaded = next(line.split(maxsplit=5)[5] for line in maps if "/librlshm.so" in line)
        self.library = library = _compiled("calls.c", f"-I{HERE.parents[2] / 'include'}", loaded)
        library.time_calls.restype = ctypes.c_double
        library.subject_add.restype = ctypes.c_bool
        library.rlshm_last_error.restype = ctypes.c_char_p
        self.function = getattr(library, f"call_{name}")
        self.subject = ctypes.create_string_buffer(library.subject_bytes())
        self.arrays = {key.encode(): np.array(value) for key, value in arrays.items()}
        for key, array in self.arrays.items():
            data, type_code = ctypes.c_void_p(array.ctypes.data), ord(array.dtype.char)
            if not library.subject_add(self.subject, key, data, type_code, array.ndim, array.ctypes.shape):
                raise ValueError(f"calls.c cannot take the array {key!r}")
        if library.subject_open(self.subject, ord(kind[0]), resource.encode()):
            raise RuntimeError(library.rlshm_last_error().decode())

    def seconds(self, calls: int) -> float:
        took: float = self.library.time_calls(self.function, self.subject, calls)
        if took < 0:
            raise RuntimeError(self.library.rlshm_last_error().decode())
        return took
