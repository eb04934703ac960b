"""Mirrors beside writers that lap, stop and die, and on a GPU that fails."""

import random
import time

import pytest
from rows import assert_whole, row, rows, stored

import rlshm


@pytest.fixture
def learner(client):
    """Has a mirror, and a graph that draws from it without a refresh."""

    def start(capacity, width=8, count=2000):
        process = client(faults=True, capacity=capacity, width=width, count=count)
        process.run(
            "table = job.table('replay', capacity, like=row(1, 0, width)); use_new_stream(0)\n"
            "mirror, out = table.mirror(0), batch_like(row(1, 0, width), count); synchronize()\n"
            "with Graph() as graph: mirror.sample(count, out=out)"
        )
        return process

    return start


def replayed(process):
    batch, ids = process.run("graph.replay() or (to_host(out), to_host(out.ids))")
    assert_whole(batch)
    return batch, ids


def test_rows_that_are_lapped_while_their_copy_waits_are_dropped(job, learner):
    process, table = learner(100), job.table("replay")
    table.extend(rows(1, 0, 20))
    process.run("mirror.refresh()")
    table.extend(rows(1, 20, 336 + 8))  # the ring has 256 spare slots
    batch, ids = replayed(process)
    assert (batch["next"]["serial"] == ids).all() and set(ids) == set(range(8, 20))
    process.run("mirror.refresh()")
    assert set(replayed(process)[1]) == set(table.ids())


def test_a_loop_of_writes_and_replays_never_laps_its_own_copies(learner):
    process = learner(1000, count=10)
    process.run(
        "late = []\n"
        "for first in range(0, 10_000, 100):\n"
        " table.extend(rows(1, first, 100)); mirror.refresh()\n"
        " graph.replay(); late.append(queue_read(out.ids))\n"
        "synchronize()"
    )
    for number, ids in enumerate(process.run("late"), 1):
        assert max(100 * number - 1000, 0) <= ids.min() and ids.max() < 100 * number


def test_a_row_that_is_half_overwritten_during_the_copy_is_dropped(job, learner, remote):
    process, table = learner(100), job.table("replay")
    table.extend(rows(1, 0, 100))
    process.stop_at("mirror.noted", "mirror.refresh()")
    table.extend(rows(1, 100, 256))
    remote(faults=True, table=table).stop_at("table.filling", "table.append(row(2, 0))")
    process.resume()
    process.result()
    assert set(replayed(process)[1]) == set(range(1, 100))


def test_a_mirror_that_was_lapped_whole_gives_no_row_and_says_so(job, learner):
    process, table = learner(100), job.table("replay")
    table.extend(rows(1, 0, 20))
    process.run("mirror.refresh()")
    table.extend(rows(1, 20, 1000))
    batch, ids = process.run("graph.replay() or (to_host(out), to_host(out.ids))")
    assert (ids == -1).all() and not batch["payload"].any()
    with pytest.raises(rlshm.NotFound, match="found no row to draw"):
        process.run("mirror.refresh()")
    assert set(replayed(process)[1]) == set(table.ids())


@pytest.mark.parametrize("alpha", [None, 0.5], ids=["by the kernel", "by the host"])
def test_outside_a_graph_a_sample_that_writers_outrun_comes_from_the_table(job, client, alpha):
    table = job.table("replay", 100, like=row(1, 0), alpha=alpha)
    process = client(faults=True, table=table)
    process.run("mirror = table.mirror(0, fields=['next.serial'])")
    process.run("out = batch_like({'next': {'serial': 0}}, 2000, weights='f')")
    table.extend(rows(1, 0, 100))
    process.stop_at("mirror.noted", "to_host(mirror.sample(2000, out=out).ids), to_host(out)")
    table.extend(rows(1, 100, 1000))
    process.resume()
    ids, batch = process.result()
    assert set(ids) == set(table.ids()) and (batch["next"]["serial"] == ids).all()


@pytest.mark.parametrize("point", ["table.reserved", "table.claimed", "table.filling", "table.filled"])
@pytest.mark.parametrize("fate", ["resumed", "killed"])
def test_an_unfinished_row_comes_once_it_is_committed(job, learner, remote, point, fate):
    process, table = learner(100), job.table("replay")
    writer = remote(faults=True, table=table)
    table.extend(rows(1, 0, 5))
    writer.stop_at(point, "table.append(row(2, 0))")
    table.extend(rows(1, 5, 5))
    process.run("mirror.refresh()")
    assert set(replayed(process)[1]) == set(range(11)) - {5}
    if fate == "killed":
        writer.kill()
    else:
        writer.resume()
        writer.result()
    process.run("mirror.refresh()")
    assert set(replayed(process)[1]) == set(table.ids()) and len(table) == 10 + (fate == "resumed")


def test_more_unfinished_rows_than_one_piece_can_skip(job, learner, remote):
    process, table = learner(100), job.table("replay")
    writer = remote(faults=True, table=table)
    for serial in range(40):
        table.append(row(1, serial))
        writer.faults.arm("table.claimed", 9)
        writer.run("(os.fork() and os.wait()) or table.append(row(2, 0))")
    process.run("mirror.refresh()")
    assert set(replayed(process)[1]) == set(table.ids()) == set(range(0, 80, 2))


@pytest.mark.parametrize("alpha", [None, 0.5], ids=["by the kernel", "by the host"])
def test_writers_that_lap_the_ring_are_killed_and_stopped_at_random(service, job, client, remote, alpha):
    chance, table = random.Random(1), job.table("replay", 300, like=row(1, 0, 64), alpha=alpha)

    def new_writer(number):
        writer = remote(table=table, number=number)
        writer.start(
            "for at in range(0, 1 << 40, 9): table.extend(rows(number, at, 9, 64)); time.sleep(1e-5)"
        )
        return writer

    writers, process = [new_writer(1), new_writer(2)], client(table=table)
    process.run("mirror, out = table.mirror(0), batch_like(row(1, 0, 64), 9000, weights='f')")
    for number in range(3, 15):
        process.start("[assert_whole(to_host(mirror.sample(9000, out=out))) for _ in range(2)]")
        time.sleep(chance.random() / 100)
        victim = chance.randrange(2)
        writers[victim].kill()
        writers[victim] = new_writer(number)
        if number == 8:
            service.crash()
        process.result()
        [writer.stop() for writer in writers]
        ids, batch = process.run("to_host(mirror.sample(9000, out=out).ids), to_host(out)")
        assert set(ids) == set(table.ids())
        assert (batch["payload"] == table.read(ids)["payload"]).all()
        [writer.resume() for writer in writers]


@pytest.mark.parametrize("launch", [1, 2, 3, 4])
def test_a_failed_launch_is_an_error_and_the_next_call_is_whole(job, learner, launch):
    process, table = learner(100), job.table("replay")
    table.extend(rows(1, 0, 90))
    process.run("mirror.refresh()")
    table.extend(rows(1, 90, 10))
    with pytest.raises(rlshm.Error, match='table "replay": CUDA\'s cuLaunchKernel failed with 701'):
        process.run(f"variable('failed_launch').value = {launch}; mirror.sample(count, out=out)")
    process.run("mirror.refresh()")
    assert set(replayed(process)[1]) == set(range(100)) and len(stored(table).ids) == 100


@pytest.mark.parametrize(
    ("trouble", "words"), [("lost", "the GPU is lost to this process"), ("failed_launch", "cuLaunchKernel")]
)
def test_a_failing_gpu_leaves_the_table_and_the_weights_whole(job, client, learner, trouble, words):
    process, table = learner(100), job.table("replay")
    table.extend(rows(1, 0, 10))
    process.run(
        "on_gpu = job.weights('on gpu', device=0); on_gpu.publish(model(1)); weights.publish(model(1))\n"
        "state, step = place(model(2), 0), place(rows(2, 0, 3), 0); mirror.refresh(); synchronize()"
    )
    for call in (
        "mirror.sample(count, out=out)",
        "table.extend(step)",
        "table.writer().extend(step, wait=False)",
        "weights.publish(state)",
        "on_gpu.publish(state)",
        "on_gpu.pull(state)",
        "table.mirror(0)",
    ):
        with pytest.raises(rlshm.Error, match=words):
            process.run(f"variable('{trouble}').value = 1; {call}")
    process.run("mirror.close(); table.append(row(1, 10))")
    assert len(stored(table).ids) == 11
    assert client().run("value_of(weights.view()), value_of(job.weights('on gpu').view())") == (1, 1)


def test_on_a_full_gpu_a_new_mirror_is_refused_and_the_rest_goes_on(job, learner, switches):
    process = learner(100)
    process.run("step = place(rows(1, 0, 30), 0)")
    (switches / "full").touch()
    with pytest.raises(rlshm.NoSpace, match=r"has 1\.0 MiB free"):
        process.run("table.mirror(0)")
    process.run("table.writer().extend(step, wait=False); mirror.refresh()")
    assert set(replayed(process)[1]) == set(range(30))
