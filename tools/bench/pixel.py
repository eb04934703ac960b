"""Pixel rows, in full tables of 50,000."""

from collections.abc import Iterator

import numpy as np

import rlshm

from .measure import Line, against_all, race, within
from .peers import NumpyBuffer, cpprb_buffer, torchrl_buffer
from .rows import flattened, pixel_rows

CAPACITY = 50_000
OPERATION = "pixel: sample 256"


def run() -> Iterator[Line]:
    rows = pixel_rows(1000)
    table = rlshm.attach("pixel").table("replay", CAPACITY)
    for _ in range(CAPACITY // 1000):
        table.extend(rows)
    numpy, cpprb, torchrl = (
        NumpyBuffer(rows, CAPACITY),
        cpprb_buffer(rows, CAPACITY),
        torchrl_buffer(rows, CAPACITY),
    )
    source = np.ones(sum(column[:256].nbytes for column in flattened(rows).values()), np.uint8)
    target = source.copy()

    times = race(
        {
            "rlshm": lambda: table.sample(256),
            "NumPy": lambda: numpy.sample(256),
            "cpprb": lambda: cpprb.sample(256),
            "TorchRL": lambda: torchrl.sample(256),
            "memcpy": lambda: np.copyto(target, source),
        }
    )
    floor = times.pop("memcpy")
    fastest = min(("NumPy", "cpprb", "TorchRL"), key=times.__getitem__)
    yield from against_all(OPERATION, times, {fastest: 1})
    yield within(OPERATION, times["rlshm"], "`memcpy` of one buffer", floor, 1.2)
