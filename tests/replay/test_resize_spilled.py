"""resize() of tables with memory=, whose rows may move between memory and disk."""

import signal
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from harm import file_with, flip_text
from processes import command, eventually

import rlshm

TABLES: dict[str, dict[str, Any]] = {
    "plain": {},
    "priorities": {"alpha": 1.0},
    "whole frames": {"frame_stack": {"obs": 4}},
    "packed": {"frame_stack": {"obs": 4}, "compress": "obs", "alpha": 1.0},
}


@pytest.fixture
def service(boot: Any) -> Any:
    return boot(faults=True)


def frames(numbers: Any) -> Any:
    return (numbers[:, None, None] + np.arange(4)[:, None]) * 0x9E3779B97F4A7C1 + np.arange(16) ** 9


def rows(first: int, count: int) -> dict[str, Any]:
    numbers = np.arange(first, first + count)
    return {"n": numbers, "obs": frames(numbers), "done": np.zeros(count, bool)}


def assert_has(table: rlshm.Table, first: int, head: int) -> None:
    batch = table[:]
    assert (
        batch.ids.tolist() == batch["n"].tolist() == list(range(first, head)) and len(table) == head - first
    )
    assert np.array_equal(batch["obs"], frames(batch.ids))


def spill_folders(state: Path) -> int:
    return len(list(state.glob("spill/*")))


@pytest.mark.parametrize("kind", TABLES)
def test_rows_stay_as_a_table_starts_and_stops_spilling(job: rlshm.Job, state: Path, kind: str) -> None:
    table, other = job.table("t", 500, memory="1M", **TABLES[kind]), job.table("t")
    head = first = 0
    steps = (
        (500, 700),
        (20_000, 0),
        (20_000, 15_000),
        (20_001, 9000),
        (40_000, 100),
        (9000, 3000),
        (300, 50),
        (9000, 20_000),
    )
    for capacity, count in steps:
        table.resize(capacity)
        first = max(first, head - capacity)
        assert not head or other[0]["n"] == first
        priority = {"priority": np.arange(head, head + count) + 1.0} if "alpha" in TABLES[kind] else {}
        table.extend(rows(head, count), **priority)
        head += count
        first = max(first, head - capacity)
        for _ in range(2):
            assert_has(other, first, head)
            assert not priority or np.allclose(
                other.priorities([first, head - 1]), [first + 1, head], rtol=1e-5
            )
            eventually(lambda: len(other) + len(table) and job.status()["memory_bytes"] <= 1 << 20)
            job.checkpoint("saved")
            job.restore("saved")
    assert command("verify", state).returncode == 0
    eventually(lambda: spill_folders(state) <= 2)


def test_streams_and_cursors_go_on_and_files_of_the_same_size_are_kept(job: rlshm.Job, state: Path) -> None:
    table = job.table("t", 20_000, memory="1M")
    table.extend(rows(0, 10_000))
    cursor = table.cursor("c", slice_len=6000)
    cursor.take(1)
    oldest = file_with(state.glob("spill/*/*"), frames(np.arange(1)).tobytes())
    inode = oldest.stat().st_ino
    table.resize(30_000)
    table.extend(rows(10_000, 2000))
    eventually(lambda: not oldest.exists())
    assert [path.stat().st_ino for path in state.glob(f"spill/*/{oldest.name}")] == [inode]
    assert cursor.take(1).ids.tolist() == [list(range(6000, 12_000))]
    assert table.sample_slices(1, 12_000).ids.tolist() == [list(range(12_000))]


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_busy_writers_and_readers_lose_nothing(job: rlshm.Job, remote: Any, kind: str) -> None:
    table = job.table("t", 40_000, memory="1M", **TABLES[kind])
    table.extend(rows(0, 5000))
    writer, reader = remote(table=table, rows=rows(5000, 20_000)), remote(table=table, oldest=rows(0, 100))
    writer.start(
        "for n in range(0, 20_000, 50):\n"
        "    table.extend({k: v[n : n + 50] for k, v in rows.items()}); time.sleep(0.002)"
    )
    reader.start(
        "while table.capacity != 41_000:\n"
        "    assert len(table) >= 5000 and (table.read(oldest['n'])['obs'] == oldest['obs']).all()\n"
        "    batch = table.sample(20); assert (batch['obs'][:, 0, 0] == batch['n'] * 0x9E3779B97F4A7C1).all()"
    )
    resizes = 0
    while writer.is_busy(0.02):
        table.resize(40_000 + (resizes := resizes + 1) % 2 * 5000)
    table.resize(41_000)
    writer.result(), reader.result()
    batch = table[:]
    assert batch["n"].tolist() == list(range(25_000)) and np.array_equal(batch["obs"], frames(batch["n"]))
    assert resizes > 1


@pytest.mark.parametrize(
    "point", ["checkpoint.copying", "move.built", "move.replacing", "move.replaced", "supervisor.removing"]
)
def test_the_supervisors_death_loses_no_row_and_leaves_no_file(
    service: Any, job: rlshm.Job, state: Path, point: str
) -> None:
    table = job.table("t", 10_000, memory="1M")
    table.extend(rows(0, 12_000))
    service.faults.arm(point, signal.SIGKILL)
    table.resize(200_000)
    table.extend(rows(12_000, 5000))
    assert_has(table, 2000, 17_000)
    eventually(lambda: service.status()["restarts"] == 1 and spill_folders(state) == 1)


def test_a_resize_that_fails_changes_nothing(job: rlshm.Job, state: Path) -> None:
    table = job.table("t", 10_000, memory="1M")
    table.extend(rows(0, 10_000))
    with pytest.raises(rlshm.SchemaError, match="is too little"):
        table.resize(10**8)
    text = frames(np.arange(1)).tobytes()
    flip_text(damaged := file_with(state.glob("spill/*/*"), text), text)
    inode = damaged.stat().st_ino
    with pytest.raises(rlshm.Corrupt):
        table.resize(200_000)
    assert table.capacity == 10_000 and spill_folders(state) == 1
    eventually(lambda: damaged.stat().st_ino != inode)  # The row is given up before the file is replaced.
    assert len(table) == 9999
    table.resize(200_000)
    assert_has(table, 1, 10_000)


@pytest.mark.root("to mount a small disk")
def test_the_disk_must_have_room_for_the_new_capacity(small_disk: Any, boot: Any) -> None:
    small_disk("20M")
    boot()
    table = rlshm.attach("test").table("t", 10_000, memory="1M")
    table.extend(rows(0, 10_000))
    with pytest.raises(rlshm.NoSpace, match="on disk"):
        table.resize(100_000)
    table.extend(rows(10_000, 5000))
    assert_has(table, 5000, 15_000)


@pytest.mark.parametrize("call", ["len(table)", "len(table.ids())", "20_000 - table[0]['n']"])
def test_rows_are_counted_again_if_their_files_go_meanwhile(
    job: rlshm.Job, remote: Any, state: Path, call: str
) -> None:
    table = job.table("t", 20_000, memory="1M", **TABLES["whole frames"])
    table.extend(rows(0, 20_000))
    counter, folders = remote(faults=True, table=table), list(state.glob("spill/*"))
    counter.stop_at("table.counting", call)
    table.resize(30_000)
    eventually(lambda: not any(folder.exists() for folder in folders))
    counter.resume()
    assert counter.result() == 20_000
