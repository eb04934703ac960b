"""The cut, under writers that run, stop and die, and a supervisor that dies."""

import signal

import numpy as np
import pytest
from processes import command, eventually
from rows import assert_whole_slices, contents, model, row, rows, stored

import rlshm


@pytest.fixture
def service(boot):
    return boot(faults=True)


def serials(batch, writer):
    return batch["next"]["serial"][batch["writer"] == writer].tolist()


@pytest.mark.parametrize(
    "point", ["table.reserved", "table.recorded", "table.claimed", "table.filling", "table.filled"]
)
@pytest.mark.parametrize("memory", [None, "4M"], ids=["in memory", "spilling"])
def test_a_stopped_writer_neither_blocks_a_checkpoint_nor_loses_a_row(job, remote, point, memory):
    table = job.table("replay", capacity=1_000_000, memory=memory, like=row(1, 0))
    stopped = remote(faults=True, table=table)
    stopped.run("table.extend(rows(9, 0, 10))")
    stopped.stop_at(
        point, "table.extend(rows(9, 10, 20))", skip=4 if point in ("table.claimed", "table.filled") else 0
    )
    running = [remote(table=table, number=number, stop=job.weights("stop")) for number in (1, 2)]
    for writer in running:
        writer.start(
            "count = 0\nwhile not stop.version:\n"
            " table.extend(rows(number, count, 50)); count += 50; time.sleep(0.001)"
        )
    eventually(lambda: len(table) > 5000)

    acknowledged = stored(table)
    job.checkpoint("first", timeout=30)
    job.weights("stop").publish({})
    stopped.resume()
    for writer in (stopped, *running):
        writer.result()
    counts = {9: 30} | {number: writer.run("count") for number, writer in enumerate(running, 1)}
    job.checkpoint("second")
    for writer in (stopped, *running):
        writer.kill()

    job.restore("first")
    first = stored(table)
    assert set(acknowledged.ids) <= set(first.ids) and serials(first, 9) == serials(acknowledged, 9)
    assert all(serials(first, number) == list(range(len(serials(first, number)))) for number in counts)
    job.restore("second")
    second = stored(table)
    assert all(serials(second, number) == list(range(count)) for number, count in counts.items())
    assert_whole_slices(table.sample_slices(200, 7))


def test_a_full_ring_is_saved_whole_while_a_fast_writer_laps_it(job, remote):
    table = job.table("replay", capacity=70_000)
    table.extend(rows(1, 0, 70_000, width=30))
    writer = remote(table=table)
    writer.start("batch = rows(2, 0, 700, width=30)\nwhile True: table.extend(batch)")
    eventually(lambda: table.ids()[0] > 0)
    names = [job.checkpoint() for _ in range(4)]
    writer.kill()
    for name in names:
        job.restore(name)
        batch = stored(table)
        assert (
            len(batch.ids) >= 70_000 - 2 * 64
            and (np.diff(batch["next"]["serial"]) % 700 == 1)[1000:].mean() > 0.9
        )


def test_all_resources_are_cut_at_one_instant(job, remote):
    """The writer goes round the resources in order, so a checkpoint may catch it at only one place."""
    tables = [job.table(name, capacity=1_000_000, like={"n": 0}) for name in "abc"]
    writer = remote(tables=tables[::-1], weights=job.weights("policy"))
    writer.start(
        "n = 0\nwhile True:\n n += 1\n for t in tables: t.append({'n': n})\n"
        " if n % 500 == 0: weights.publish({'n': n})"
    )
    job.weights("policy").wait(1)
    names = [job.checkpoint() for _ in range(15)]
    writer.kill()
    for name in names:
        job.restore(name)
        a, b, c = (table.read(table.ids()[-1])["n"] for table in tables)
        assert a <= b <= c <= a + 1 and c - 500 <= job.weights("policy").view()["n"] <= a


def test_a_writer_waits_only_for_rows_that_the_disk_still_needs(service, job):
    table = job.table("replay", capacity=2048)
    table.extend(rows(1, 0, 1000))
    job.weights("policy").publish(model(1))
    expected = contents(job)
    with service.faults.holding("checkpoint.copying") as reached:
        pending = job.checkpoint("first", wait=False)
        reached()
        table.extend(rows(1, 1000, 1304), timeout=0)  # up to the last spare slot
        for _ in range(5):
            with pytest.raises(rlshm.Timeout, match="a checkpoint to copy"):
                table.append(row(1, 2304), timeout=0.01)
        for value in range(2, 6):
            job.weights("policy").publish(model(value), timeout=5)
    assert table.append(row(1, 2304)) == 2304  # giving up left no gap
    job.restore(pending.result())
    assert contents(job) == expected


def test_a_writer_ignores_a_dead_supervisors_hold(boot):
    service, job = boot(faults=True), rlshm.attach("test")
    table = job.table("replay", capacity=100)
    table.extend(rows(1, 0, 100))
    with service.faults.holding("checkpoint.copying") as reached:
        pending = job.checkpoint("first", wait=False)
        reached()
        service.go_down()
    table.extend(rows(1, 100, 1000), timeout=10)
    service.come_back()
    with pytest.raises(rlshm.SupervisorGone, match="take another"):
        pending.result()
    assert job.checkpoints() == [] and len(stored(table).ids) == 100


def test_a_table_removed_during_a_checkpoint_is_in_it(service, job):
    job.table("replay", capacity=100_000, memory="1M").extend(rows(1, 0, 50_001))
    job.table("plain", capacity=100_000).extend(rows(1, 0, 50_000))
    expected = contents(job)
    with service.faults.holding("checkpoint.copying") as reached:
        pending = job.checkpoint(wait=False)
        reached()
        job.remove("replay")
        job.remove("plain")
    job.restore(pending.result())
    assert contents(job) == expected


@pytest.mark.parametrize(
    "point",
    [
        "checkpoint.frozen",
        "checkpoint.copying",
        "checkpoint.written",
        "checkpoint.committed",
        "restore.built",
        "supervisor.resource_added",
        "supervisor.segment_added",
        "restore.replacing",
        "restore.replaced",
        "supervisor.retiring",
    ],
)
def test_the_supervisor_can_die_at_each_step(boot, state, point):
    service, job = boot(faults=True), rlshm.attach("test")
    tables = job.table("replay", capacity=1000), job.table("spilled", capacity=20_000, memory="512K")

    def change(number):
        for table in tables:
            table.extend(rows(number, 0, 3001), timeout=20)
        job.weights("policy").publish(model(number))
        return contents(job)

    for skip in range(100):
        expected = change(skip)
        if point.startswith("checkpoint"):
            service.faults.arm(point, signal.SIGKILL, skip)
        name = job.checkpoint()
        change(-1)
        if not point.startswith("checkpoint"):
            service.faults.arm(point, signal.SIGKILL, skip)
        job.restore(name)
        assert contents(job) == expected and len(job.checkpoints()) == skip + 1
        if not service.faults.fired():
            break
    (service.faults.directory / point).unlink()
    assert service.status()["restarts"] == skip > 0 and command("verify", state).returncode == 0
    eventually(
        lambda: not list(state.glob("jobs/*/partial-*")) and len(list((state / "spill").iterdir())) == 1
    )
    assert job.status()["memory_bytes"] == sum(resource["bytes"] for resource in job.status()["things"])
