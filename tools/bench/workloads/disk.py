"""Checkpoints, restores and spill, with a full table of 50,000 pixel rows, beside fio on the same disk."""

import json
import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rlshm

from ..data import first_row, pixel_rows, row_bytes
from ..measure import LEAST_ROUNDS, Side, Trial, seconds, threads
from ..peers import torchrl_buffer
from ..processes import NoFigure, output_of
from ..workload import SPAWN, Workload, once

CAPACITY = 50_000
NEW_ROWS = CAPACITY // 100
ROW_BYTES = row_bytes(pixel_rows(1))
TABLE_BYTES = CAPACITY * ROW_BYTES


def fio(file: Path, mode: str, block: str, depth: int, jobs: int) -> float:
    """Returns fio's rate in bytes per second. Each job has its own part of the file."""
    if not shutil.which("fio"):
        raise NoFigure("did not run: fio is not installed")
    if mode == "write":  # A checkpoint makes new files too.
        file.unlink(missing_ok=True)
        with file.open("wb") as new:
            os.posix_fallocate(new.fileno(), 0, TABLE_BYTES)
        os.sync()
    part = TABLE_BYTES // jobs >> 20 << 20
    flags = (
        f"--name=peer --rw={mode} --bs={block} --numjobs={jobs} --size={part} --offset_increment={part} "
        f"--ioengine=io_uring --iodepth={depth} --iodepth_batch_submit={depth // 4} "
        f"--iodepth_batch_complete_max={depth} --direct=1 --end_fsync=1 --norandommap --randrepeat=0 "
        "--gtod_reduce=1 --thread --group_reporting --output-format=json"
    )
    # With huge pages, as rlshm's memory has them, a block is one piece for the device.
    tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    (report,) = json.loads(output_of(["fio", *flags.split(), f"--filename={file}"], 120, tunables))["jobs"]
    return float(report["write" if mode == "write" else "read"]["bw_bytes"])


def rate(size: float, action: Callable[[], object]) -> float:
    os.sync()
    return size / seconds(action)


def fill(table: rlshm.Table) -> rlshm.Table:
    rows = pixel_rows(1000)
    for _ in range(CAPACITY // 1000):
        table.extend(rows)
    return table


def files_in(directory: Path) -> dict[int, int]:
    return {path.stat().st_ino: path.stat().st_size for path in directory.rglob("*") if path.is_file()}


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


class Disk(Workload):
    has_state_dir = True

    @once
    def _table(self) -> rlshm.Table:
        return fill(self.job.table("replay", CAPACITY))

    def _delete_checkpoints(self) -> None:
        for name in self.job.checkpoints():
            self.job.delete_checkpoint(name)

    def fio(self, mode: str, block: str, depth: int) -> Side:
        """The better of one job and as many jobs as rlshm has threads."""
        file = self.directory / "fio"
        if mode != "write" and not file.exists():
            fio(file, "write", "1m", 64, 1)
        return Trial(lambda: max(fio(file, mode, block, depth, jobs) for jobs in {1, threads()}))

    def checkpoint(self) -> Side:
        def first() -> float:
            found = rate(TABLE_BYTES, lambda: self.job.checkpoint("first"))
            self._delete_checkpoints()
            return found

        self._table()
        return Trial(first)

    def torchrl_dumps(self) -> Side:
        buffer, dump = torchrl_buffer(pixel_rows(1000), CAPACITY), self.directory / "torchrl"

        def save() -> None:
            buffer.dumps(dump)
            os.sync()

        def first() -> float:
            found = rate(TABLE_BYTES, save)
            shutil.rmtree(dump)
            return found

        return Trial(first)

    def restore(self, live_table: str) -> Side:
        def restore() -> float:
            if live_table == "removed":
                self.job.remove("replay")
            return rate(TABLE_BYTES, lambda: self.job.restore("saved"))

        self._table()
        if "saved" not in self.job.checkpoints():
            self.job.checkpoint("saved")
            self.during_race.callback(self._delete_checkpoints)
        return Trial(restore)

    def next_bytes(self) -> Side:
        """What a checkpoint writes after 1% new rows, as a share of the table."""
        table = self._table()
        self.job.checkpoint("first")
        before = files_in(self.directory)
        table.extend(pixel_rows(NEW_ROWS))
        self.job.checkpoint("next")
        written = sum(size for inode, size in files_in(self.directory).items() if inode not in before)
        self._delete_checkpoints()
        return written / TABLE_BYTES

    @once
    def _beside_writer(self, checkpoint: str) -> dict[str, float]:
        """Returns the median share of its rate that a writer keeps in a checkpoint, and its longest stall."""
        (commands, child_end), stop = SPAWN.Pipe(), SPAWN.RawValue("b")
        self.start(self.during_race, timed_writer, self._table(), child_end, stop)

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
        for _ in range(LEAST_ROUNDS):
            alone, _ = while_writing(lambda: time.sleep(0.2))
            if checkpoint == "next":
                self.job.checkpoint()
            during, stall = while_writing(self.job.checkpoint)
            kept.append(during / alone)
            stalls.append(stall)
            self._delete_checkpoints()
        commands.send(False)
        return {"rate": statistics.median(kept), "stall": max(stalls)}

    def writer(self, checkpoint: str, figure: str) -> Side:
        return self._beside_writer(checkpoint)[figure]

    def spill(self) -> Side:
        job = self.new_job(has_state_dir=True)
        table, samples = fill(job.table("spilled", CAPACITY, memory=TABLE_BYTES // 10)), 200
        from_disk = 0.9 * samples * 256 * ROW_BYTES  # Rows that come from memory are not counted.
        return Trial(lambda: rate(from_disk, lambda: all(table.sample(256) for _ in range(samples))))
