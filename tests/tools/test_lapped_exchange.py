"""Saving and exporting a table whose rows are overwritten between their listing and their reading."""

import os
import signal
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from processes import BUILD, Faults, eventually, is_stopped

import rlshm

SAVE = "__import__('rlshm.datasets').datasets.save(table, path)"


def overwrite(table: rlshm.Table, count: int) -> None:
    table.extend({"n": table.rows_written + np.arange(count)})


def lap_at_listings(pid: int, faults: Faults, table: rlshm.Table, counts: list[int]) -> None:
    """Overwrites so many rows after each listing. The point is armed for the first."""
    for number, count in enumerate(counts, 1):
        eventually(lambda: faults.fired() and is_stopped(pid))
        overwrite(table, count)
        if number < len(counts):
            faults.arm("table.listed", signal.SIGSTOP)
        os.kill(pid, signal.SIGCONT)


CASES = [([100], 100), ([100, 30], 70), ([100, 100, 100], 0)]


@pytest.mark.parametrize(("counts", "saved"), CASES)
def test_save_lists_the_rows_again_and_says_what_it_lost(
    job: rlshm.Job, remote: Any, tmp_path: Path, counts: list[int], saved: int
) -> None:
    overwrite(table := job.table("t", 100), 100)
    (path := tmp_path / "out.npz").write_text("older")
    saver = remote(faults=True, table=table, path=path)
    saver.run("import io, logging; logging.basicConfig(stream=(log := io.StringIO()))")
    saver.stop_at("table.listed", SAVE)
    lap_at_listings(saver.pid, saver.faults, table, counts)
    if saved:
        assert saver.result() == saved and np.load(path)["n"].tolist() == table[:saved]["n"].tolist()
    else:
        with pytest.raises(rlshm.NotFound, match="writers overwrote them all"):
            saver.result()
        assert path.read_text() == "older"
    assert ("30 of 100 rows were overwritten" in saver.run("log.getvalue()")) == (saved == 70)


@pytest.mark.parametrize(("counts", "saved"), CASES)
def test_so_does_export(job: rlshm.Job, tmp_path: Path, counts: list[int], saved: int) -> None:
    overwrite(table := job.table("t", 100), 100)
    faults = Faults(tmp_path / "faults")
    faults.arm("table.listed", signal.SIGSTOP)
    line = [BUILD / "faults/bin/rlshm", "export", table.handle, tmp_path / "out"]
    with subprocess.Popen(
        line, env=os.environ | faults.environment, stderr=subprocess.PIPE, text=True
    ) as export:
        try:
            lap_at_listings(export.pid, faults, table, counts)
            errors = export.communicate(timeout=30)[1]
        finally:
            export.kill()
    if saved:
        assert np.fromfile(tmp_path / "out/n.memmap", "i8").tolist() == table[:saved]["n"].tolist()
    else:
        assert "writers overwrote all rows" in errors and not list(tmp_path.glob("out*"))
    assert (export.returncode == 0) == (saved > 0) and ("30 of 100 rows" in errors) == (saved == 70)
