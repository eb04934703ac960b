"""Cursors: each slice of each stream comes once."""

import pickle
import random
import signal

import numpy as np
import pytest

import rlshm


@pytest.fixture
def service(boot):
    return boot()


def steps(stream, first, count):
    numbers = np.arange(first, first + count)
    return {"stream": np.full(count, stream), "step": numbers, "done": numbers % 3 == 2}


def slices_in(batch):
    assert (np.diff(batch["step"]) == 1).all() and (np.diff(batch["stream"]) == 0).all()
    return list(zip(batch["stream"][:, 0].tolist(), batch["step"][:, 0].tolist(), strict=True))


@pytest.mark.parametrize("options", [{}, {"memory": "256K"}])
@pytest.mark.parametrize("length", [1, 7])
def test_slices_come_once_in_the_order_of_their_last_rows(job, options, length):
    table, rng = job.table("t", 50_000, **options), random.Random(length)
    cursor = table.cursor("learner", slice_len=length)
    writers, heads, ready = [table.writer() for _ in range(5)], [0] * 5, []
    for _ in range(400):
        stream, count = rng.randrange(5), rng.choice([1, 2, 9, 200])
        writers[stream].extend(steps(stream, heads[stream], count))
        ends = range(heads[stream] + 1, heads[stream] + count + 1)
        ready += [(stream, end - length) for end in ends if end % length == 0]
        heads[stream] += count
        count = rng.randrange(12)
        assert slices_in(pickle.loads(pickle.dumps(cursor)).take(count, at_least=0)) == ready[:count]
        del ready[:count]
    assert slices_in(cursor.take(len(ready))) == ready and cursor.missed == 0
    with pytest.raises(rlshm.Timeout, match="1 new slices"):
        cursor.take(1, timeout=0.01)


def test_every_row_is_taken_or_counted_as_missed(job):
    table, rng, head, taken = job.table("t", 50), random.Random(0), 0, []
    table.extend(steps(0, 0, 0))
    cursor = table.cursor("c", slice_len=8)
    for _ in range(200):
        table.extend(steps(0, head, count := rng.randrange(70)))
        head += count
        taken += cursor.take(rng.randrange(4), at_least=0)["step"].ravel().tolist()
    taken += cursor.take(6, at_least=0)["step"].ravel().tolist()
    assert taken == sorted(set(taken)) and 0 <= head - len(taken) - cursor.missed < 8 < cursor.missed


@pytest.mark.parametrize("before", ["no fields", "no rows", "rows", "cleared"])
def test_rows_that_leave_before_the_first_take_are_missed(job, before):
    table, early = job.table("t", 40), {"rows": 70, "cleared": 70}.get(before, 0)
    if before != "no fields":
        table.extend(steps(0, 0, early))
    cursor = table.cursor("c", slice_len=4)
    assert cursor.missed == 0
    if before == "cleared":
        table.clear()
    table.extend(steps(0, early, 100))
    missed = 100 if before == "rows" else 60
    assert cursor.missed == missed
    assert cursor.take(1)["step"][0, 0] == early + 60 and cursor.missed == missed


def test_rows_stay_missed_when_the_table_grows_before_the_first_take(job):
    table = job.table("t", 40)
    cursor = table.cursor("c", slice_len=4)
    table.extend(steps(0, 0, 100))
    table.resize(200)
    assert cursor.missed == 60
    assert cursor.take(1)["step"][0, 0] == 60 and cursor.missed == 60


def test_rows_that_leave_the_disk_during_a_take_are_missed(job, remote):
    table, taken = job.table("t", 5000, memory="256K", like=steps(0, 0, 1) | {"wide": np.zeros(40)}), 0
    cursor, writer = table.cursor("c", slice_len=1), remote(table=table)
    row = steps(0, 0, 1) | {"wide": np.zeros(40)}
    writer.start("[table.append(row) for _ in range(100_000)] and None", row=row)
    while writer.is_busy():
        taken += len(cursor.take(300, at_least=0).ids)
    writer.result()
    assert taken + len(cursor.take(5000, at_least=0).ids) + cursor.missed == 100_000


def test_a_checkpoint_has_the_place_and_clear_and_remove_forget_it(job):
    table = job.table("t", 100)
    table.extend(steps(0, 0, 40))
    cursor, other = table.cursor("c", slice_len=10), table.cursor("../other", slice_len=4)
    cursor.take(1)
    job.checkpoint("saved")
    cursor.take(2)
    job.restore("saved")
    assert slices_in(table.cursor("c").take(1)) == [(0, 10)] and slices_in(other.take(1)) == [(0, 0)]
    other.remove()
    assert slices_in(other.take(1)) == [(0, 0)]
    table.clear()
    table.extend(steps(1, 0, 10))
    assert slices_in(cursor.take(1)) == [(1, 0)]


def test_fresh_slices_come_first_and_the_rest_at_random(job):
    table = job.table("t", 100, alpha=1.0)
    table.extend(steps(0, 0, 35), priority=np.arange(35) + 1)
    cursor = table.cursor("c", slice_len=10)
    batch = table.sample_slices(8, 10, fresh=cursor)
    assert slices_in(batch)[:3] == [(0, 0), (0, 10), (0, 20)] and (batch.weights[:3] == 1).all()
    assert (batch.ids == batch["step"]).all() and len(cursor.take(1, at_least=0).ids) == 0
    for wrong, message in ({"pad": True}, "fresh= does not go"), ({"slice_len": 5}, "slice_len=10, not 5"):
        with pytest.raises(rlshm.SchemaError, match=message):
            table.sample_slices(**{"num_slices": 2, "slice_len": 10, "fresh": cursor} | wrong)
    with pytest.raises(rlshm.SchemaError, match="draws ahead"):
        table.batches(2, slice_len=10, fresh=cursor)
    with pytest.raises(rlshm.SchemaError, match="another table"):
        job.table("other", 10).sample_slices(2, 10, fresh=cursor)


def test_limits_are_refused_at_once(job):
    table = job.table("t", 50_000)
    writer = table.writer(7001)
    for _ in range(3):
        writer.append(steps(0, 0, 7001))
    with pytest.raises(rlshm.NoSpace, match="at most 7000 streams"):
        table.cursor("0", slice_len=2).take(1)
    with pytest.raises(rlshm.NoSpace, match="at most 32 cursors"):
        [table.cursor(str(n), slice_len=2) for n in range(33)]
    with pytest.raises(rlshm.SchemaError, match="more than the table holds"):
        table.cursor("1").take(25_001)
    with pytest.raises(rlshm.NotFound, match='no cursor "x"'):
        table.cursor("x")


def test_streams_that_have_ended_give_way(job):
    table = job.table("t", 200_000)
    cursor = table.cursor("c", slice_len=10)
    for _ in range(3):
        writer = table.writer(4096)
        for step in range(11):
            writer.append(steps(0, 0, 4096) | {"step": np.full(4096, step)})
        assert len(slices_in(cursor.take(4096))) == 4096


@pytest.mark.parametrize(("writers", "envs"), [(1, 7001), (2, 4000)])
def test_too_many_streams_that_go_on_are_refused(job, writers, envs):
    table = job.table("t", 100_000, like={"x": 0}, episode_end=())
    cursor = table.cursor("c", slice_len=2)
    with pytest.raises(rlshm.NoSpace, match="at most 7000 streams"):
        for writer in [table.writer(envs) for _ in range(writers)] * 2:
            writer.extend({"x": np.zeros((envs, 3), int)})
            cursor.take(20_000, at_least=0)


@pytest.mark.parametrize("point", ["table.reserved", "table.filled"])
def test_a_stopped_writer_delays_only_its_own_stream(job, remote, point):
    table = job.table("t", 100_000)
    table.extend(steps(0, 0, 2))
    cursor, other = table.cursor("c", slice_len=4), remote(faults=True, job=job)
    other.stop_at(point, "job.table('t').extend(rows)", rows=steps(1, 0, 100))
    table.extend(steps(0, 2, 6))
    assert slices_in(cursor.take(50, at_least=1)) == [(0, 0), (0, 4)]
    other.resume()
    other.result()
    assert slices_in(cursor.take(50, at_least=1)) == [(1, first) for first in range(0, 100, 4)]


def test_takers_in_two_processes_share_the_slices(job, remote):
    table = job.table("t", 10_000)
    table.extend(steps(0, 0, 8000))
    takers = [remote(cursor=table.cursor("c", slice_len=4)) for _ in range(2)]
    for taker in takers:
        taker.start("[cursor.take(1)['step'][0, 0] for _ in range(1000)]")
    assert sorted(takers[0].result() + takers[1].result()) == list(range(0, 8000, 4))


@pytest.mark.parametrize("point", ["cursor.moving", "cursor.moved"])
def test_the_supervisors_death_in_a_take_repeats_and_loses_nothing(start_service, point):
    service = start_service(faults=True)
    table = rlshm.attach("test").table("t", 100)
    table.extend(steps(0, 0, 12))
    cursor = table.cursor("c", slice_len=4)
    service.faults.arm(point, signal.SIGKILL, skip=1)
    assert [slices_in(cursor.take(1)) for _ in range(3)] == [[(0, 0)], [(0, 4)], [(0, 8)]]
    assert service.status()["restarts"] == 1


def test_a_fresh_slice_whose_first_row_is_gone_leaves_the_batch_as_it_was(job):
    table = job.table("t", 100, episode_end=(), like={"id": 0})
    slow, fast, cursor, head = table.writer(), table.writer(), table.cursor("c", slice_len=4), 0
    for writer, count in (slow, 1), (fast, 60), (slow, 2), (fast, 60), (slow, 1):
        cursor.take(20, at_least=0)
        writer.extend({"id": np.arange(head, head := head + count)})
    batch = table.sample_slices(2, 4, fresh=cursor)
    assert np.array_equal(batch.ids, batch["id"])


def test_rows_that_were_unfinished_at_a_take_and_then_left_are_missed(job, remote):
    table = job.table("t", 100)
    table.extend(steps(0, 0, 4))
    cursor, other = table.cursor("c", slice_len=4), remote(faults=True, job=job)
    other.stop_at("table.filled", "job.table('t').extend(rows)", rows=steps(1, 0, 8))
    assert slices_in(cursor.take(50, at_least=1)) == [(0, 0)]
    other.resume()
    other.result()
    table.extend(steps(0, 4, 100))
    assert len(cursor.take(50, at_least=1).ids) == 25 and cursor.missed == 8
