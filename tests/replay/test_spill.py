"""Tables that are larger than their memory."""

import os
import signal
import time

import numpy as np
import pytest
from processes import eventually, open_files, process_status
from rows import EPISODE, assert_uniform, assert_whole, assert_whole_slices, contents, row, rows, stored

import rlshm

MIB = 1 << 20


@pytest.fixture
def service(boot):
    return boot()


def spilled_bytes(state):
    total = 0
    for path in (state / "spill").rglob("*.chunk"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total


@pytest.fixture
def table(job):
    """About a fifth of it is in memory."""
    wrapped = job.table("replay", capacity=3000, memory="144K")
    wrapped.extend(rows(1, 0, 7000))
    wrapped.seed(1)
    assert job.status()["memory_bytes"] <= 144 << 10
    return wrapped


def test_it_holds_exactly_its_newest_rows(table):
    assert len(table) == 3000 and stored(table)["next"]["serial"].tolist() == list(range(4000, 7000))
    ids = np.random.default_rng(0).integers(4000, 7000, (20, 30))
    assert (table.read(ids)["next"]["serial"] == ids).all()
    with pytest.raises(rlshm.NotFound):
        table.read([3999])


def test_rows_and_slices_are_uniform_over_memory_and_disk(table):
    batch = table.sample(60_000)
    assert_whole(batch)
    assert_uniform(batch.ids, range(4000, 7000))
    valid = [first for first in range(4000, 6998) if first % EPISODE <= EPISODE - 3]
    for size in (50, 20_000):  # by rejection, and from the list
        batches = [table.sample_slices(size, 3) for _ in range(40_000 // size)]
        assert_whole_slices(batches[0])
        assert_uniform(np.concatenate([batch.ids[:, 0] for batch in batches]), valid)


def test_a_rare_slice_on_disk_is_found_and_none_is_an_answer(job):
    table, done = job.table("replay", capacity=50_000, memory="256K"), np.ones(50_000, bool)
    done[100:109] = False
    table.extend({"done": done})
    assert (table.sample_slices(3, 10).ids == np.arange(100, 110)).all()
    with pytest.raises(rlshm.Timeout):
        table.sample_slices(1, 11, timeout=0)


def test_racing_writers_samplers_and_checkpoints_with_bounded_disk_use(job, remote, state):
    table = job.table("replay", capacity=40_000, memory="1M", like=row(1, 0, width=30))
    writers = [remote(table=table, number=number) for number in (1, 2)]
    for writer in writers:
        writer.start("[table.extend(rows(number, n, 500, 30)).size for n in range(0, 200_000, 500)]")
    while any(writer.is_busy() for writer in writers):
        assert_whole(table.sample(64))
        assert_whole_slices(table.sample_slices(8, 4))
        job.checkpoint("latest")
        assert spilled_bytes(state) < 1.2 * 40_000 * job.status()["things"][0]["row_bytes"]
    for writer in writers:
        writer.result()
    assert len(table) == len(stored(table).ids) > 39_000


def test_a_dead_writers_gap_is_left_out_on_disk_too(job, table, remote):
    remote(faults=True, table=table).die_at("table.filled", "table.extend(rows(2, 0, 2))", skip=1)
    table.extend(rows(1, 7000, 2000))
    for _ in range(2):
        assert len(table) == len(stored(table).ids) == 2999 and 7001 not in table.sample(30_000).ids
        with pytest.raises(rlshm.NotFound):
            table.read([7001])
        job.restore(job.checkpoint())


def test_it_goes_on_after_a_restore_and_leaves_the_checkpoint_whole(job, table, state):
    expected = contents(job)
    job.checkpoint("first")
    for _ in range(2):
        table.extend(rows(2, 0, 5000))
        assert (stored(table)["writer"] == 2).all()
        job.restore("first")
        assert contents(job) == expected
    job.remove("replay")
    eventually(lambda: not list((state / "spill").iterdir()))


def test_without_a_supervisor_it_is_read_whole_and_written_until_its_ring_is_full(boot, remote):
    service, job = boot(), rlshm.attach("test")
    table = job.table("replay", capacity=3000, memory="144K")
    table.extend(rows(1, 0, 3000))
    writer = remote(table=table)
    time.sleep(0.2)
    service.go_down()
    table.extend(rows(1, 3000, 100), timeout=0)
    assert len(stored(table).ids) == 3000
    writer.start("table.extend(rows(1, 3100, 2000))")
    assert writer.is_busy(1)
    service.come_back()
    writer.result()
    assert stored(table)["next"]["serial"].tolist() == list(range(2100, 5100))


@pytest.mark.parametrize("point", ["spill.written", "spill.indexed", "spill.dropping"])
def test_the_supervisor_can_die_at_each_step_of_spilling(boot, state, point):
    service, job = boot(faults=True), rlshm.attach("test")
    table = job.table("replay", capacity=3000, memory="144K")
    for lap in range(3):
        service.faults.arm(point, signal.SIGKILL, skip=lap)
        table.extend(rows(1, 5000 * lap, 5000))
    assert stored(table)["next"]["serial"].tolist() == list(range(12_000, 15_000))
    assert service.status()["restarts"] == 3
    eventually(lambda: spilled_bytes(state) == job.status()["things"][0]["spilled_bytes"])


def test_a_sampler_stopped_while_its_chunk_is_deleted_draws_again(table, remote):
    sampler = remote(faults=True, table=table)
    sampler.stop_at("spill.reading", "table.sample(1000)")
    table.extend(rows(2, 0, 7000))
    sampler.resume()
    assert_whole(sampler.result())


def test_a_damaged_chunk_is_named_and_never_returned(table, state):
    time.sleep(0.2)
    for path in (state / "spill").rglob("*.chunk"):
        with open(path, "r+b") as file:
            file.seek(50)
            file.write(b"\xff")
    with pytest.raises(rlshm.Corrupt, match=rf'table "replay": {state}/spill/\w+/\w+\.chunk is damaged'):
        stored(table)


def test_a_forked_child_reads_from_disk_too(table, remote):
    parent = remote(table=table)
    parent.run("stored(table)")
    files = open_files(parent.pid)
    parent.run("if not os.fork(): os._exit(len(stored(table).ids) != 3000)")
    assert parent.run("len(stored(table).ids), os.wait()[1]") == (3000, 0) and open_files(parent.pid) == files


def test_options_that_cannot_work_are_refused(job):
    with pytest.raises(rlshm.SchemaError, match="is too little"):
        job.table("replay", capacity=1000, memory="1M", like=row(1, 0, width=100_000))
    with pytest.raises(rlshm.NoSpace, match="on disk and"):
        job.table("replay", capacity=10**9, memory="1G", like=row(1, 0, width=4000))
    with pytest.raises(rlshm.SchemaError, match="is not a size"):
        job.table("replay", capacity=1000, memory="much")
    assert job.status()["things"] == []
    job.table("fits", capacity=1000, memory="1 gb").extend(rows(1, 0, 5000))
    assert job.status()["disk_bytes"] == 0 and job.status()["memory_bytes"] < MIB
    with pytest.raises(rlshm.SchemaError, match=r"memory=1\.0 GiB"):
        job.table("fits", memory="2G")


@pytest.mark.unsanitized
def test_ten_times_its_memory_stays_within_the_limit(service, job, state):
    limit, width, step = 512 * MIB, 7000, 50
    capacity, pid = 10 * limit // (8 * width), service.pid

    def private():
        return 1024 * sum(int(process_status(each, "RssAnon")) for each in (pid, os.getpid()))

    batch, out = rows(1, 0, step, width), rows(1, 0, 64, width)
    before, peak = private(), 0
    table = job.table("replay", capacity, memory=limit)
    for first in range(0, capacity + 1000, step):
        table.extend(batch)
        if first % 1000 == 0:
            assert_whole(table.sample(64, out=out))
            peak = max(peak, private() - before + 1024 * int(process_status(pid, "RssShmem")))
    assert len(table) == capacity and peak < 1.1 * limit
    assert 9 * limit < spilled_bytes(state) < 10.3 * limit
    ids = table.sample(2000).ids
    assert ids.min() < 2000 and ids.max() > capacity
    job.destroy()


def lost_rows(job):
    return job.status()["things"][0]["lost_rows"]


@pytest.mark.parametrize("found_by", ["a reader", "a full checkpoint", "any checkpoint"])
def test_a_damaged_chunk_costs_only_its_own_rows(job, table, state, found_by):
    job.weights("policy").publish({"x": 1})
    assert len(table) == 3000
    time.sleep(0.2)
    paths = sorted((state / "spill").rglob("*.chunk"), key=lambda path: path.read_bytes()[8:16][::-1])
    path = paths[
        0 if found_by == "a full checkpoint" else 5
    ]  # by their first links; the oldest has partly left
    path.write_bytes(b"" if found_by == "any checkpoint" else bytes(path.stat().st_size))
    if found_by == "a reader":
        with pytest.raises(rlshm.Corrupt, match=path.name):
            stored(table)
        eventually(lambda: lost_rows(job))
    name = job.checkpoint(full=found_by == "a full checkpoint")
    left = 3000 - eventually(lambda: lost_rows(job))
    assert 2800 < left == len(table) == len(stored(table).ids)
    job.restore(name)
    assert len(stored(table).ids) == left and job.weights("policy").version == 1


def test_a_checkpoint_during_a_repair_does_not_keep_the_damaged_file(boot, state):
    service = boot(faults=True)
    job = rlshm.attach("test")
    table = job.table("replay", capacity=3000, memory="144K")
    table.extend(rows(1, 0, 3000))
    path = min((state / "spill").rglob("*.chunk"), key=lambda path: path.stat().st_mtime_ns)
    path.write_bytes(bytes(path.stat().st_size))
    with service.faults.holding("spill.repairing") as await_hold:
        with pytest.raises(rlshm.Corrupt, match=path.name):
            stored(table)
        await_hold()
        name = job.checkpoint()
    job.restore(name)
    assert 2800 < len(stored(table).ids) < 3000


def test_restores_leave_no_descriptor_behind(job, table):
    name, counts = job.checkpoint(), set()
    for _ in range(5):
        job.restore(name)
        table.sample(100)
        counts.add(open_files(os.getpid()))
    assert len(counts) == 1
