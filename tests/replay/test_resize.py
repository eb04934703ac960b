"""resize(): the rows, their ids, episodes and priorities stay, whoever is writing or dies."""

import signal

import numpy as np
import pytest
from processes import eventually

import rlshm


@pytest.fixture
def service(boot):
    return boot()


def rows(first, count):
    numbers = np.arange(first, first + count)
    return {"n": numbers, "obs": numbers[:, None] + np.arange(4), "done": np.zeros(count, bool)}


@pytest.mark.parametrize("options", [{}, {"alpha": 1.0}, {"frame_stack": {"obs": 4}}, {"backing": "file"}])
def test_a_table_grows_and_shrinks_and_keeps_its_newest_rows(job, options):
    table, other, head, first = job.table("t", 100, **options), job.table("t"), 0, 0
    for capacity, count in (100, 250), (1000, 0), (1000, 400), (70, 10), (90_000, 80_000), (300, 0):
        table.resize(capacity)
        first = max(first, head - capacity)
        table.extend(rows(head, count))
        head += count
        first = max(first, head - capacity)
        for _ in range(2):
            assert other.ids().tolist() == list(range(first, head)) and other.capacity == capacity
            assert job.status()["things"][0]["rows"] == head - first
            batch = other.sample(50)
            assert (batch["obs"][:, 3] == batch.ids + 3).all()
            job.checkpoint("saved")
            job.restore("saved")
    for capacity in 100, 300:
        assert job.table("t", capacity, **options).capacity == 300
    with pytest.raises(rlshm.SchemaError, match="capacity=300, not 1000"):
        job.table("t", 1000)


def test_episodes_priorities_epochs_cursors_and_limits_go_on(job):
    table = job.table("t", 100, alpha=1.0, min_size=5)
    table.extend(rows(0, 60), priority=np.arange(60) + 1)
    epoch, cursor = table.epoch(10), table.cursor("c", slice_len=50)
    seen = next(epoch).ids.tolist()
    assert cursor.take(1).ids[0, -1] == 49
    job.table("t").resize(200)
    table.update_priorities([0], 99)
    table.extend(rows(60, 60))
    assert table.sample_slices(1, 120).ids.tolist() == [list(range(120))]
    assert np.allclose(table.priorities([0, 59]), [99, 60]) and table.limits()["min_size"] == 5
    assert sorted(seen + [n for batch in epoch for n in batch.ids]) == list(range(60))
    assert cursor.take(1).ids.tolist() == [list(range(50, 100))]


def test_a_table_with_no_fields_and_a_cleared_one_have_the_new_capacity(job):
    table = job.table("t", 10)
    table.resize(20)
    table.extend(rows(0, 30))
    table.resize(25)
    table.clear()
    table.extend(rows(0, 30))
    assert len(table) == table.capacity == 25


def test_what_cannot_be_resized_is_refused_and_stays(job):
    table = job.table("t", 100, min_size=50)
    table.extend(rows(0, 60))
    for capacity, error in (0, "capacity="), (10, "min_size"), (1 << 30, "--memory"), (1 << 40, "1 to"):
        with pytest.raises(rlshm.Error, match=error):
            table.resize(capacity)
    assert (len(table), table.capacity) == (60, 100)


def test_busy_writers_and_updaters_lose_nothing(job, remote):
    table = job.table("t", 400_000, mutable="mark", like={"n": 0, "mark": 0}, episode_end=())
    writers = [remote(job=job, first=n * 10**6) for n in range(2)]
    for writer in writers:
        writer.run("table = job.table('t')")
        writer.start(
            "[table.update(table.append({'n': n, 'mark': -1}), {'mark': n})"
            " for n in range(first, first + 50_000)] and None"
        )
    resizes = 0
    while any(writer.is_busy() for writer in writers):
        table.resize(400_000 + (resizes := resizes + 1))
        writers[0].is_busy(0.01)
    [writer.result() for writer in writers]
    batch = table[:]
    assert sorted(batch["n"]) == [*range(50_000), *range(10**6, 10**6 + 50_000)]
    assert (batch["n"] == batch["mark"]).all() and resizes > 0
    assert (np.diff(table.sample_slices(1, 50_000)["n"]) == 1).all()


@pytest.mark.parametrize("point", ["move.built", "move.replacing", "move.replaced", "supervisor.removing"])
def test_the_supervisors_death_in_a_resize_loses_nothing(start_service, remote, point):
    service = start_service(faults=True)
    job = rlshm.attach("test")
    table = job.table("t", 100, frame_stack={"obs": 4})
    table.extend(rows(0, 50))
    service.faults.arm(point, signal.SIGKILL, skip=1)
    resizer = remote(job=job)
    resizer.start("job.table('t').resize(100_000)")
    head = 50
    while resizer.is_busy(0.005):
        table.extend(rows(head, 1))
        head += 1
    resizer.result()
    batch = table[-100:]
    assert batch["obs"][:, 0].tolist() == list(range(max(head - 100, 0), head)) and table.capacity == 100_000
    eventually(lambda: service.status()["restarts"] == 1 and len(job.status()["things"]) == 1)


def test_streams_start_again_after_a_restore_to_before_the_first_write(job):
    table = job.table("t", 100)
    first, second = table.writer(), table.writer()
    job.checkpoint("empty")
    first.extend(rows(0, 1))
    job.restore("empty")
    second.extend(rows(100, 2))
    first.extend(rows(2, 2))
    assert {tuple(each) for each in table.sample_slices(200, 2)["n"].tolist()} == {(100, 101), (2, 3)}


@pytest.mark.parametrize("how", ["resized", "restored"])
def test_a_default_priority_stays_one(job, how):
    table = job.table("t", 100, alpha=1.0)
    table.extend(rows(0, 1), priority=1000)
    table.extend(rows(1, 1))
    table.update_priorities([0], 2)
    job.checkpoint("saved")
    table.resize(200) if how == "resized" else job.restore("saved")
    table.extend(rows(2, 1))
    assert np.allclose(table.priorities([0, 1, 2]), [2, 1000, 2])


@pytest.mark.parametrize("later_rows", [0, 60_000])
@pytest.mark.parametrize("meanwhile", ["nothing", "a resize", "a deleted checkpoint"])
def test_a_checkpoint_has_the_end_of_an_episode_that_was_saved_before(job, later_rows, meanwhile):
    table = job.table("t", 100_000, truncated=None)
    other, steps = table.writer(), {"reward": np.ones(5), "terminated": np.zeros(5, bool)}
    table.extend(steps)
    other.extend({"reward": np.ones(later_rows), "terminated": np.ones(later_rows, bool)})
    job.checkpoint("open")
    table.end_episode()
    if meanwhile == "a resize":
        table.resize(200_000)
    elif meanwhile == "a deleted checkpoint":
        other.extend(steps)
        job.checkpoint("deleted")
        job.delete_checkpoint("deleted")
    job.checkpoint("ended")
    job.restore("ended")
    assert any(4 in batch.ids for batch in table.epoch(10_000, n_step=3))


def test_an_episode_that_ends_during_a_resize_stays_ended(job, remote):
    table = job.table("t", 100, truncated=None)
    table.extend({"reward": np.ones(5), "terminated": np.zeros(5, bool)})
    writer = remote(faults=True, job=job)
    writer.run("table = job.table('t'); table.append({'reward': 1.0, 'terminated': False})")
    writer.stop_at("table.ending", "table.end_episode()")
    table.resize(200)
    writer.resume()
    writer.result()
    assert 5 in table.sample(500, n_step=3).ids


def test_a_resize_that_fails_gives_back_what_the_frames_took(job):
    table = job.table("t", 100, frame_stack={"obs": 4})
    table.extend(rows(0, 50) | {"wide": np.zeros((50, 1 << 14))})
    before = job.status()["things"][0]["bytes"]
    with pytest.raises(rlshm.NoSpace, match="--memory"):
        table.resize(1_000_000)
    assert job.status()["things"][0]["bytes"] == before and table[:]["obs"][:, 0].tolist() == list(range(50))
