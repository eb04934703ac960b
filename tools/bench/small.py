"""Small rows, in full tables of a million."""

from collections.abc import Callable, Iterator
from typing import Any

import rlshm

from .measure import Line, against_all, faster, race, within
from .peers import NumpyBuffer, cpprb_buffer, remote_buffers, torchrl_buffer
from .rows import EPISODE, as_tensordict, as_tensors, first_row, flattened, small_rows

CAPACITY = 1_000_000
RPC = "TorchRL over RPC"


def extend_then(buffer: Any, episode: Any, sample: Callable[[], object]) -> Callable[[], object]:
    return lambda: (buffer.extend(episode), sample())


def run() -> Iterator[Line]:
    rows, episode = small_rows(CAPACITY), small_rows(EPISODE)
    row = first_row(episode)
    flat_episode, flat_row = flattened(episode), flattened(row)
    tensordict, tensors = as_tensordict(episode), as_tensors(episode)
    tensordict_row = tensordict[0]

    job = rlshm.attach("small")
    table, large = job.table("replay", CAPACITY), job.table("large", 10 * CAPACITY)
    table.extend(rows)
    for _ in range(10):
        large.extend(rows)
    torch_table = rlshm.open(table.handle, framework="torch")
    numpy, cpprb = NumpyBuffer(rows, CAPACITY), cpprb_buffer(rows, CAPACITY)
    torchrl, torchrl_slices = torchrl_buffer(rows, CAPACITY), torchrl_buffer(rows, CAPACITY, slices=4)

    with remote_buffers(CAPACITY) as (remote, remote_slices):
        out = table.sample(256)
        times = race(
            {
                "rlshm": lambda: table.sample(256),
                "rlshm out": lambda: table.sample(256, out=out),
                "rlshm torch": lambda: torch_table.sample(256),
                "NumPy": lambda: numpy.sample(256),
                "cpprb": lambda: cpprb.sample(256),
                "TorchRL": lambda: torchrl.sample(256),
                RPC: lambda: remote.sample(256),
            }
        )
        yield from against_all("small: sample 256", times, {"NumPy": 5, RPC: 150})
        yield faster("small: sample 256 with `out=`", times["rlshm out"], "NumPy", times["NumPy"])
        yield faster("small: sample 256 as tensors", times["rlshm torch"], "TorchRL", times["TorchRL"])

        times = race(
            {
                "rlshm": lambda: table.extend(episode),
                "rlshm torch": lambda: torch_table.extend(tensors),
                "NumPy": lambda: numpy.extend(flat_episode, EPISODE),
                "cpprb": lambda: cpprb.add(**flat_episode),
                "TorchRL": lambda: torchrl.extend(tensordict),
                RPC: lambda: remote.extend(tensordict),
            }
        )
        yield from against_all("small: extend 128", times, {"NumPy": 1, RPC: 200})
        yield faster("small: extend 128 from tensors", times["rlshm torch"], "TorchRL", times["TorchRL"])

        operation = "small: extend 128, then 4 slices of 8"
        times = race(
            {
                "rlshm": extend_then(table, episode, lambda: table.sample_slices(4, 8)),
                "rlshm large": extend_then(large, episode, lambda: large.sample_slices(4, 8)),
                "TorchRL": extend_then(torchrl_slices, tensordict, lambda: torchrl_slices.sample(32)),
                RPC: extend_then(remote_slices, tensordict, lambda: remote_slices.sample(32)),
            }
        )
        yield from against_all(operation, times, {"TorchRL": 100})
        yield within("the same in 10M rows", times["rlshm large"], "1M rows", times["rlshm"], 1.5)

    times = race(
        {
            "rlshm": lambda: table.append(row),
            "NumPy": lambda: numpy.append(flat_row),
            "cpprb": lambda: cpprb.add(**flat_row),
            "TorchRL": lambda: torchrl.add(tensordict_row),
        }
    )
    yield from against_all("small: append 1", times, {"NumPy": 1})
