"""The `rlshm` command on a small and a large table, from its start to its exit."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import safetensors.numpy

import rlshm

from ..data import pixel_rows, row_bytes, small_rows
from ..measure import Call, Side
from ..processes import status_number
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

    @once
    def _model_folder(self, arrays: int, files: int) -> Path:
        """A model of 1 GB, with the names of a mixture of experts."""
        folder, array = self.directory / f"model-{arrays}-{files}", np.ones(1_000_000_000 // arrays, np.uint8)
        names = [
            f"model.layers.{each // 400}.mlp.experts.{each % 400}.up_proj.weight" for each in range(arrays)
        ]
        file_of = {name: f"{each * files // arrays}.safetensors" for each, name in enumerate(names)}
        folder.mkdir()
        for file in set(file_of.values()):
            safetensors.numpy.save_file(
                {name: array for name in names if file_of[name] == file}, folder / file
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
        (folder / "config.json").write_text("{}")
        self.during_race.callback(shutil.rmtree, folder)
        return folder

    def import_memory(self, arrays: int, files: int) -> Side:
        """The most private memory that the command is seen to have."""
        most, folder = 0, self._model_folder(arrays, files)
        self.during_race.callback(self.job.remove, "model")
        with subprocess.Popen(
            [EXECUTABLE, "import", self.job.name, "model", folder], stdout=subprocess.DEVNULL
        ) as child:
            while child.poll() is None:
                with contextlib.suppress(StopIteration):
                    most = max(most, 1024 * status_number(child.pid, "RssAnon"))
        assert child.returncode == 0
        return most
