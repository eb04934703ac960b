"""Writers that stop or die between a row's blocks or frames and the row itself."""

import signal
from typing import Any

import numpy as np
import pytest
from processes import eventually

import rlshm

# Each row is one value of 2,000 bytes that cannot be compressed, which its number decides.
DEFINE = """
def noise(n): return np.random.default_rng(n).integers(0, 256, (1, 2000), "u1")
def write(first, count):
    table = job.table("t")
    return [table.append({"n": n, "x": noise(n), "y": noise(n + 1)}) for n in range(first, first + count)][-1]
"""
LIKE = {"n": 0, "x": np.zeros((1, 2000), "u1"), "y": np.zeros((1, 2000), "u1")}
TABLES = {
    "packed": {"compress": ["x", "y"]},
    "spilled": {"compress": ["x", "y"], "memory": "1M"},
    "whole frames": {"next_of": {"x": "y"}},
}


@pytest.fixture
def service(boot: Any) -> Any:
    return boot()


def writers(job: rlshm.Job, remote: Any) -> list[Any]:
    started = [remote(faults=True, job=job), remote(job=job)]
    for each in started:
        each.run(DEFINE)
    return started


def assert_all_can_be_read(table: rlshm.Table) -> None:
    batch = table.read(table.ids())
    for number, value in zip(batch["n"], batch["x"], strict=True):
        assert np.array_equal(value, np.random.default_rng(number).integers(0, 256, (1, 2000), "u1"))


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("point", ["frames.written", "table.committed", "table.reserved"])
def test_a_writer_that_is_lapped_before_its_row_stores_a_whole_row(
    job: rlshm.Job, remote: Any, kind: str, point: str
) -> None:
    table = job.table("t", 500, like=LIKE, **TABLES[kind])
    stopped, other = writers(job, remote)
    other.run("write(1, 1500)")
    before = job.status()["memory_bytes"]
    stopped.stop_at(point, "write(0, 1)")
    other.run("write(2000, 6000)")
    stopped.resume()
    row_id = stopped.result()
    other.run("write(9000, 450)")
    assert table.read(row_id)["n"] == 0 and len(table) == 500
    assert_all_can_be_read(table)
    assert job.status()["memory_bytes"] <= 2 * before


@pytest.mark.parametrize("kind", ["packed", "spilled"])
@pytest.mark.parametrize("point", ["table.reserved", "table.claimed", "table.filled"])
def test_a_row_that_is_committed_late_has_its_blocks(
    job: rlshm.Job, remote: Any, kind: str, point: str
) -> None:
    """The writer stops twice, so its row has a new id and blocks that are older than any other row's."""
    table = job.table("t", 500, like=LIKE, **TABLES[kind])
    stopped, other = writers(job, remote)
    other.run("write(1, 1500)")
    stopped.stop_at("frames.written", "write(0, 1)")
    other.run("write(2000, 450)")
    stopped.faults.arm(point, signal.SIGSTOP)
    stopped.resume()
    eventually(stopped.faults.fired)
    stopped.await_stop()
    other.run("write(3000, 400)")
    stopped.resume()
    row_id = stopped.result()
    other.run("write(4000, 50)")
    assert table.read(row_id)["n"] == 0
    assert_all_can_be_read(table)


def test_writers_that_die_with_room_for_their_blocks_leave_the_room(job: rlshm.Job, remote: Any) -> None:
    table, large = job.table("t", 3, memory="1M", like={"blob": b""}), 10_000_000
    for _ in range(6):
        remote(faults=True, job=job).die_at(
            "blocks.have_room", f"job.table('t').append({{'blob': bytes({large})}})"
        )
    table.append({"blob": bytes(large)})
    assert table[0]["blob"] == bytes(large)


def test_a_writer_whose_room_is_taken_overwrites_no_other_row(job: rlshm.Job, remote: Any) -> None:
    """The ring moves while the writer is stopped, and the other rows fill the new one."""
    table = job.table("t", 5000, like={"blob": b""})
    stopped = remote(faults=True, job=job)
    stopped.stop_at("blocks.have_room", "job.table('t').append({'blob': bytes(1_400_000)})")
    for _ in range(12_000):
        table.append({"blob": bytes(2000)})
    stopped.resume()
    assert table.read(stopped.result())["blob"] == bytes(1_400_000)
    assert len(table[:]["blob"]) == len(table) == 5000
