"""A real disk that fills up, with rlshm's own files or with others."""

import contextlib
import subprocess

import numpy as np
import pytest
from harm import flip, newest_checkpoint
from processes import eventually
from rows import blob, is_blob

import rlshm

pytestmark = pytest.mark.root("to mount a small file system")

ROW = {"x": np.zeros(10_000, np.uint8)}


def megabytes(count, value=0):
    return {"x": np.full((100 * count, 10_000), value, np.uint8)}


@contextlib.contextmanager
def filled_up(state):
    subprocess.run(["dd", "if=/dev/zero", f"of={state}/filler", "bs=4k"], stderr=subprocess.DEVNULL)
    yield
    (state / "filler").unlink()


def stop_and_start(service, boot):
    """Each stop leaves an automatic checkpoint."""
    assert service.stop() == 0
    return boot("--checkpoint-every", "never")


def save_twice(boot):
    """Leaves two automatic checkpoints of 15 MB that share nothing."""
    service = boot()
    for value in range(2):
        with rlshm.attach("earlier") as earlier:
            earlier.table("replay", 1500).extend(megabytes(15, value))
        service = stop_and_start(service, boot)


def test_a_spilling_table_wraps_around_on_a_disk_that_its_last_checkpoint_would_fill(small_disk, boot):
    small_disk("60M")
    service = boot()
    table = rlshm.attach("test").table("replay", 4000, memory="4M", like=ROW)
    table.extend(megabytes(40))
    service = stop_and_start(service, boot)
    for value in range(120):
        table.extend(megabytes(1, value))
    service.kill()
    boot()
    assert len(table) == 4000 and table.read(table.ids()[-1])["x"][0] > 60


def test_the_oldest_automatic_checkpoint_of_any_job_gives_way_and_the_last_never(small_disk, boot):
    small_disk("50M")
    save_twice(boot)
    job = rlshm.attach("test")
    job.table("replay", 5000).extend(megabytes(25))
    job.checkpoint("fits")
    assert len(rlshm.attach("earlier", defer_load=True).checkpoints()) == 1
    job.table("replay").extend(megabytes(25))
    with pytest.raises(rlshm.NoSpace):
        job.checkpoint("does not")
    job.destroy()
    assert (rlshm.attach("earlier").table("replay").sample(10)["x"] == 1).all()


def test_a_checkpoint_whose_successor_is_damaged_does_not_give_way(small_disk, boot, state):
    small_disk("50M")
    save_twice(boot)
    flip(max(newest_checkpoint(state).glob("*.chunk")), 5000)
    job = rlshm.attach("test")
    job.table("replay", 2500).extend(megabytes(25))
    with pytest.raises(rlshm.NoSpace):
        job.checkpoint()
    job.destroy()
    assert len(rlshm.attach("earlier", defer_load=True).checkpoints()) == 2


def test_the_check_at_creation_counts_what_named_checkpoints_will_keep(small_disk, boot):
    small_disk("60M")
    boot()
    job = rlshm.attach("test")
    job.table("first", 2000, memory="4M").extend(megabytes(20))
    job.checkpoint("named")
    with pytest.raises(rlshm.NoSpace, match="named checkpoints"):
        job.table("second", 2500, memory="4M", like=ROW)
    job.delete_checkpoint("named")
    job.table("second", 2500, memory="4M", like=ROW)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_durable_change_that_a_full_disk_refuses_is_not_made(small_disk, boot, state, restarts):
    small_disk("20M")
    service = boot()
    queue, count = rlshm.attach("test").queue("rollouts", durable=True), 0
    with filled_up(state):
        if restarts:
            service.crash()
        with pytest.raises(rlshm.NoSpace, match="nothing was changed"):
            while queue.put(blob(count, 20_000)):
                count += 1
        assert queue.stats()["puts"] == count and (count == 0) == restarts
        if not restarts:  # it can still be drained
            queue.take().acknowledge()

    def put():
        with contextlib.suppress(rlshm.NoSpace):
            return queue.put(blob(count, 20_000))

    eventually(put)
    service.kill()
    boot()
    numbers = range(not restarts, count + 1)
    assert queue.stats()["ready"] == len(numbers)
    assert all(
        is_blob(group.samples[0], n)
        for n, group in zip(numbers, queue.take(len(numbers)).groups, strict=True)
    )
