"""What a table's calls do across restarts, clears, timeouts and interrupts, and what their callers learn."""

import signal
import threading

import numpy as np
import pytest
from processes import eventually
from rows import row, rows

import rlshm


@pytest.mark.parametrize("options", [{}, {"frame_stack": {"payload": 2}}], ids=["plain", "frames"])
def test_a_write_that_times_out_says_which_rows_it_stored(job, options):
    table = job.table("replay", 100, samples_per_insert=1, tolerance=10, **options)
    table.extend({"payload": np.zeros((10, 2), int)}), table.sample(19)  # which makes room for 19 rows
    batch = {"payload": np.arange(120).reshape(3, 20, 2)}
    mask = np.arange(60).reshape(3, 20) % 4 > 0
    with pytest.raises(rlshm.Timeout, match="only the first 19 rows") as caught:
        table.writer(3).extend(batch, mask, timeout=0)
    ids = caught.value.ids
    assert sorted(ids[ids >= 0]) == table.ids()[10:].tolist() and (ids[~mask] == -1).all()
    assert (table.read(ids[ids >= 0])["payload"] == batch["payload"][ids >= 0]).all()


def test_an_interrupted_write_says_which_rows_it_stored(job, remote):
    table = job.table("replay", 100, samples_per_insert=1, tolerance=20)
    table.extend(rows(2, 0, 20)), table.sample(39)
    writer = remote(table=table)
    writer.start("table.extend(rows(1, 0, 90))")
    eventually(lambda: len(table) == 59)
    writer.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as caught:
        writer.result()
    assert caught.value.ids.tolist() == list(range(20, 59)) + [-1] * 51


def test_a_signal_during_a_write_that_finishes_does_not_hide_its_ids(job, remote):
    table = job.table("replay", 100, like=row(1, 0))
    writer = remote(table=table, faults=True)
    with writer.faults.holding("table.committed") as reached:
        writer.start("table.extend(rows(1, 0, 5))")
        reached()
        writer.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as caught:
        writer.result()
    assert caught.value.ids.tolist() == table.ids().tolist() == list(range(5))


def test_a_late_end_of_episode_leaves_the_mark_of_the_slots_next_row(job, remote):
    step = {"reward": 1.0, "terminated": False}
    table = job.table("replay", 4)
    writer = remote(faults=True, table=table, step=step)
    writer.run("table.append(step)")
    writer.stop_at("table.ending", "table.end_episode()")
    while table.rows_written < 4 + 256:  # a lap of the ring
        table.append(step)
    last = table.append(step | {"terminated": True})
    writer.resume()
    writer.result()
    assert last in next(table.epoch(4, n_step=3)).ids


def test_batches_time_out_and_go_on(boot):
    service = boot()
    table = rlshm.attach("test").table("replay", 10)
    batches = table.batches(2, prefetch=1, timeout=0)
    with pytest.raises(rlshm.Timeout, match="replay"):
        next(batches)
    table.append(row(1, 0))

    def drawn():
        try:
            return next(batches)
        except (rlshm.Timeout, rlshm.SupervisorGone):
            return None

    assert eventually(drawn).ids.tolist() == [0, 0]
    service.stop()
    with pytest.raises(rlshm.SupervisorGone):
        for _ in range(1000):
            next(batches)
    boot()
    assert eventually(drawn).ids.tolist() == [0, 0]
    batches.close()
    eventually(lambda: all(thread.name != "rlshm-prefetch" for thread in threading.enumerate()))


def test_an_epoch_goes_on_across_a_restart(boot):
    service = boot()
    table = rlshm.attach("test").table("replay", 100)
    table.extend(rows(1, 0, 30))
    epoch = table.epoch(10)
    first = next(epoch).ids.tolist()
    service.stop()
    boot()
    assert sorted(first + [id for batch in epoch for id in batch.ids]) == list(range(30))


def test_a_batch_drawn_before_a_restart_is_updated_after_it(boot):
    service = boot()
    table = rlshm.attach("test").table("replay", 100, alpha=1.0)
    old = table.extend(rows(1, 0, 10))
    service.stop()
    boot()
    new = rlshm.open(table.handle).extend(rows(1, 10, 10))
    table.update_priorities(np.concatenate([old, new]), 5.0)
    assert table.priorities(table.ids()) == pytest.approx([5] * 20)


def test_after_a_rewind_only_an_objects_own_lost_ids_are_skipped(boot):
    boot()
    job = rlshm.attach("test")
    table, updater = job.table("replay", 100, alpha=1.0), job.table("replay")
    updater.update_priorities(table.extend(rows(1, 0, 4)), 1.0)
    job.checkpoint("four")
    table.extend(rows(1, 4, 4))
    job.restore("four")
    job.table("replay").extend(rows(2, 0, 8))
    table.update_priorities(np.arange(12), 2.0)
    assert updater.priorities(np.arange(12)) == pytest.approx([2] * 4 + [1] * 4 + [2] * 4)
    updater.update_priorities([4], 3.0)
    table.update_priorities([5], 4.0)  # its own batch has come back, so this id is a current one
    assert table.priorities([4, 5]) == pytest.approx([3, 4])


def test_batches_drawn_ahead_of_a_clear_change_no_new_row(job):
    actor, learner = job.table("replay", 100, alpha=1.0), job.table("replay")
    actor.extend(rows(1, 0, 10))
    ahead = [learner.sample(8).ids for _ in range(3)]
    actor.clear()
    ids = actor.extend(rows(2, 0, 10))
    for stale in ahead:
        learner.update_priorities(stale, 9.0)
    assert actor.priorities(ids) == pytest.approx([1] * 10)
    learner.update_priorities(ids, 2.0)
    assert actor.priorities(ids) == pytest.approx([2] * 10)
