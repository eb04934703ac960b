"""Rows and their blocks or frames, when writers stop or die between the two, or a disk loses one."""

import shutil
import signal
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from harm import file_with, flip_text, newest_checkpoint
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


def noise(number: int) -> Any:
    return np.random.default_rng(number).integers(0, 256, (1, 2000), "u1")


def assert_all_can_be_read(table: rlshm.Table) -> None:
    batch = table.read(table.ids())
    for number, value in zip(batch["n"], batch["x"], strict=True):
        assert np.array_equal(value, noise(number))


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


def salvage(
    boot: Any, service: Any, state: Path, text: bytes, is_file_lost: bool = False
) -> tuple[rlshm.Job, Any]:
    """Harms the one record that has the text, or its whole file, while the supervisor is down."""
    service.stop()
    for older in sorted(state.glob("jobs/*/checkpoint-*"))[:-1]:
        shutil.rmtree(older)
    file = file_with(newest_checkpoint(state).glob("*.chunk"), text)
    file.unlink() if is_file_lost else flip_text(file, text)
    boot()
    job = rlshm.attach("test", defer_load=True)
    return job, job.restore(salvage=True)


@pytest.mark.parametrize("is_file_lost", [False, True])
@pytest.mark.parametrize("kind", TABLES)
def test_a_salvage_gives_up_the_rows_whose_blocks_are_lost(
    boot: Any, service: Any, state: Path, kind: str, is_file_lost: bool
) -> None:
    count, wide = 1500, np.zeros(1000, "u1")  # With memory=, the rows spill as well as their blocks.
    with rlshm.attach("test") as job:
        table = job.table("t", count, alpha=1.0, **TABLES[kind])
        for n in range(count):
            table.append(
                {
                    "n": n,
                    "x": noise(n),
                    "y": noise(n + 1 if kind == "whole frames" else n + count),
                    "wide": wide,
                }
            )
    job, (loss,) = salvage(boot, service, state, noise(100)[0, 1000:1016].tobytes(), is_file_lost)
    assert (loss["kind"], loss["name"], loss["lost"]) == ("table", "t", "rows")
    for _ in range(2):
        table = job.table("t")
        gone = set(range(count)) - set(table.ids().tolist())
        assert len(gone) == loss["count"] == count - len(table) < count and 100 in gone
        assert is_file_lost or gone == ({99, 100} if kind == "whole frames" else {100})
        assert np.isnan(table.priorities([100])).all() and not gone & set(table.sample(500).ids.tolist())
        assert_all_can_be_read(table)
        job.checkpoint("again")
        job.restore("again")


def test_a_lost_key_frame_costs_the_rows_that_need_it_and_no_other(
    boot: Any, service: Any, state: Path
) -> None:
    with rlshm.attach("test") as job:
        writer = job.table("t", 200, compress="x").writer(2)
        for _ in range(32):
            writer.append({"x": np.stack([noise(0), noise(1)])})
    job, (loss,) = salvage(boot, service, state, noise(0)[0, 1000:1016].tobytes())
    assert loss["count"] == 32 and job.table("t").ids().tolist() == list(range(1, 64, 2))
    assert (job.table("t")[:]["x"] == noise(1)).all()


@pytest.mark.parametrize("capacity", [3, 300])
@pytest.mark.parametrize("kind", TABLES)
def test_writers_that_keep_lapping_each_other_all_finish(
    job: rlshm.Job, remote: Any, kind: str, capacity: int
) -> None:
    table = job.table("t", capacity, like=LIKE, **TABLES[kind])
    rounds = 10 if kind == "spilled" else 100
    busy = [remote(table=table, rounds=rounds, first=1000 * n) for n in range(4)]
    for each in busy:
        each.run(DEFINE)
        each.run(
            "n = np.arange(first, first + 200); x, y = (np.stack([noise(i + d) for i in n]) for d in (0, 1))"
        )
    for each in busy:
        each.start("for _ in range(rounds): table.extend({'n': n, 'x': x, 'y': y}, timeout=20)")
    for each in busy:
        each.result()
    assert_all_can_be_read(table)
    # A row that finds its blocks given up after it has taken an id leaves a gap. How many do depends on
    # the scheduler: about 1%.
    assert 800 * rounds <= table.rows_written < 1000 * rounds and len(table) > 0
