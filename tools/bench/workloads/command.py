"""The `rlshm` command on a small and a large table, from its start to its exit."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np

import rlshm

from ..data import pixel_rows, row_bytes, small_rows
from ..measure import Call, Side
from ..workload import Workload, once, socket_of

EXECUTABLE = Path(rlshm.__file__).parent / "bin" / "rlshm"
INPUTS = {"small": (small_rows, 10_000), "pixel": (pixel_rows, 5000)}


def command(*arguments: str | Path) -> None:
    subprocess.run([EXECUTABLE, *arguments], check=True, stdout=subprocess.DEVNULL)


def table_bytes(rows: str) -> int:
    make_rows, count = INPUTS[rows]
    return count * row_bytes(make_rows(1))


class Command(Workload):
    """Every floor starts the command too, which prints its version and ends."""

    has_state_dir = True

    @once
    def _job(self, rows: str) -> rlshm.Job:
        (make_rows, count), job = INPUTS[rows], rlshm.attach(rows, socket=socket_of(self.job))
        job.table("replay", count).extend(make_rows(count))
        return job

    def start_only(self) -> Side:
        return lambda: command("--version")

    def status(self) -> Side:
        self._job("small")
        return lambda: command("status", "--json")

    def checkpoint(self, rows: str) -> Side:
        self._job(rows)
        return lambda: command("checkpoint", rows, "--full")

    def export(self, rows: str) -> Side:
        self._job(rows)
        path = self.directory / "exported"
        return Call(lambda: command("export", rows, "replay", path), lambda _: shutil.rmtree(path, True), 1)

    def import_(self, rows: str) -> Side:
        self._job(rows)
        command("export", rows, "replay", path := self.directory / rows)
        return lambda: command("import", rows, "replay", path)

    def write_file(self, rows: str) -> Side:
        path, data = self.directory / "file", np.ones(table_bytes(rows), np.uint8)

        def write() -> None:
            command("--version")
            with path.open("wb") as file:
                file.write(data.data)
                file.flush()
                os.fsync(file.fileno())

        return Call(write, lambda _: path.unlink(missing_ok=True), 1)

    def read_file(self, rows: str) -> Side:
        path, data = self.directory / "file", np.ones(table_bytes(rows), np.uint8)
        data.tofile(path)

        def read() -> None:
            command("--version")
            with path.open("rb", buffering=0) as file:
                file.readinto(data.data)

        return read
