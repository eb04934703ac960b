"""Checkpoints, restores and spill, with a full table of 50,000 pixel rows, beside fio on the same disk."""

import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rlshm

from .measure import Line, duration
from .peers import torchrl_buffer
from .rows import first_row, flattened, pixel_rows

CAPACITY, ROUNDS = 50_000, 5
NEW_ROWS = CAPACITY // 100
ROW_BYTES = sum(value.nbytes for value in flattened(first_row(pixel_rows(1))).values())
TABLE_BYTES = CAPACITY * ROW_BYTES


def fio(directory: Path, mode: str, block: str) -> float:
    """Returns fio's rate in bytes per second. A write makes a new file, as a checkpoint does."""
    file = directory / "fio"
    if mode == "write":
        file.unlink(missing_ok=True)
        os.sync()
    flags = f"--name=peer --rw={mode} --bs={block} --size={TABLE_BYTES} --ioengine=io_uring --iodepth=64"
    command = [
        "fio",
        *flags.split(),
        f"--filename={file}",
        "--direct=1",
        "--end_fsync=1",
        "--output-format=json",
    ]
    (report,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["jobs"]
    return float(report["write" if mode == "write" else "read"]["bw_bytes"])


def rate(size: float, action: Callable[[], object]) -> float:
    os.sync()
    began = time.perf_counter()
    action()
    return size / (time.perf_counter() - began)


def share(operation: str, ours: list[float], peer: str, theirs: list[float], target: float | None) -> Line:
    """Makes a result line for our rate as a share of a peer's."""
    a, b = statistics.median(ours), statistics.median(theirs)
    line = Line(operation, f"{a / 1e9:.2f} GB/s", f"{peer}, {b / 1e9:.2f} GB/s", f"{a / b:.0%} of it")
    if target:
        line.target, line.met = f"{target:.0%}", a / b >= target
    return line


def fill(table: rlshm.Table) -> rlshm.Table:
    rows = pixel_rows(1000)
    for _ in range(CAPACITY // 1000):
        table.extend(rows)
    return table


def files_in(directory: Path) -> dict[int, int]:
    return {path.stat().st_ino: path.stat().st_size for path in directory.rglob("*") if path.is_file()}


def whole_checkpoints(job: rlshm.Job, directory: Path) -> Iterator[Line]:
    torchrl, dump = torchrl_buffer(pixel_rows(1000), CAPACITY), directory / "torchrl"
    rates: dict[str, list[float]] = {
        name: [] for name in ("write", "read", "checkpoint", "restore", "beside", "TorchRL")
    }
    for _ in range(ROUNDS):
        rates["write"].append(fio(directory, "write", "1m"))
        rates["checkpoint"].append(rate(TABLE_BYTES, lambda: job.checkpoint("first")))
        rates["read"].append(fio(directory, "read", "1m"))
        rates["beside"].append(rate(TABLE_BYTES, lambda: job.restore("first")))
        job.remove("replay")
        rates["restore"].append(rate(TABLE_BYTES, lambda: job.restore("first")))
        job.delete_checkpoint("first")
        rates["TorchRL"].append(rate(TABLE_BYTES, lambda: (torchrl.dumps(dump), os.sync())))  # type: ignore[func-returns-value]
        shutil.rmtree(dump)
    yield share("first checkpoint, 2.8 GB", rates["checkpoint"], "fio", rates["write"], 0.7)
    yield share(
        "first checkpoint, 2.8 GB", rates["checkpoint"], "TorchRL `dumps` and sync", rates["TorchRL"], None
    )
    yield share("restore, 2.8 GB", rates["restore"], "fio", rates["read"], 0.7)
    yield share("restore beside the live table", rates["beside"], "fio", rates["read"], None)


def timed_writer(table: rlshm.Table, commands: Any, stop: Any) -> None:
    """On each command, appends rows as fast as it can until `stop` is set.

    It sends True once it has written 1% of the table, and at the end the time of each row.
    """
    row = first_row(pixel_rows(1))
    while commands.recv():
        times = [time.monotonic()]
        while not stop.value:
            table.append(row)
            times.append(time.monotonic())
            if len(times) == NEW_ROWS:
                commands.send(True)
        commands.send(times)


def writers_during(job: rlshm.Job, table: rlshm.Table, full: bool) -> tuple[float, float]:
    """Returns the median share of its rate that a writer keeps in a checkpoint, and its longest stall."""
    spawn = multiprocessing.get_context("spawn")
    (commands, child_end), stop = spawn.Pipe(), spawn.RawValue("b")
    writer = spawn.Process(target=timed_writer, args=(table, child_end, stop), daemon=True)
    writer.start()

    def while_writing(action: Callable[[], object]) -> tuple[float, float]:
        stop.value = False
        commands.send(True)
        commands.recv()
        began = time.monotonic()
        action()
        ended, stop.value = time.monotonic(), True
        times = np.array(commands.recv())
        return ((times > began) & (times <= ended)).sum() / (ended - began), np.diff(times).max()

    kept, stalls = [], []
    for _ in range(ROUNDS):
        alone, _ = while_writing(lambda: time.sleep(0.2))
        names = [] if full else [job.checkpoint()]
        during, stall = while_writing(lambda: names.append(job.checkpoint()))  # noqa: B023
        kept.append(during / alone)
        stalls.append(stall)
        for name in names:
            job.delete_checkpoint(name)
    commands.send(False)
    writer.join()
    return statistics.median(kept), max(stalls)


def next_checkpoints(job: rlshm.Job, table: rlshm.Table, directory: Path) -> Iterator[Line]:
    operation = "next checkpoint, 1% new rows"
    job.checkpoint("first")
    before = files_in(directory)
    table.extend(pixel_rows(NEW_ROWS))
    job.checkpoint("next")
    written = sum(size for inode, size in files_in(directory).items() if inode not in before)
    part = written / TABLE_BYTES
    yield Line(
        f"{operation}: bytes",
        f"{written / 1e6:.1f} MB",
        "all, as TorchRL writes",
        f"{part:.1%}",
        "3%",
        part <= 0.03,
    )
    for name in job.checkpoints():
        job.delete_checkpoint(name)

    kept, stall = writers_during(job, table, full=False)
    yield Line(
        f"{operation}: a writer's rate", f"{kept:.0%}", "its rate alone", target="50%", met=kept >= 0.5
    )
    yield Line(f"{operation}: its longest stall", duration(stall), target="50 ms", met=stall <= 0.05)
    kept, stall = writers_during(job, table, full=True)
    yield Line("first checkpoint: a writer's rate", f"{kept:.0%}", "its rate alone")
    yield Line("first checkpoint: its longest stall", duration(stall))


def spill(job: rlshm.Job, directory: Path) -> Iterator[Line]:
    table = fill(job.table("spilled", CAPACITY, memory=TABLE_BYTES // 10))
    ours, theirs, samples = [], [], 200
    on_disk = 0.9  # rows that come from memory are not counted
    for _ in range(ROUNDS):
        theirs.append(fio(directory, "randread", "56k"))
        ours.append(
            rate(on_disk * samples * 256 * ROW_BYTES, lambda: all(table.sample(256) for _ in range(samples)))
        )
    yield share("sample 256 spilled pixel rows", ours, "fio at 56 KB", theirs, 0.7)


def run() -> Iterator[Line]:
    job, directory = rlshm.attach("disk"), Path(rlshm.status()["state_dir"])
    table = fill(job.table("replay", CAPACITY))
    yield from whole_checkpoints(job, directory)
    yield from next_checkpoints(job, table, directory)
    job.remove("replay")
    yield from spill(job, directory)
    job.destroy()
