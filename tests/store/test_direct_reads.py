"""Reads of the keyed store that do without the supervisor."""

import contextlib
import os
import random
import signal

import numpy as np
import pytest
from forks import assert_true_in_a_child
from processes import eventually, is_stopped
from rows import blob, is_blob

import rlshm

ATTACH = "job = rlshm.attach('test')"


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: is_stopped(pid))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def stopped_at(service, point, writer, code, skip=0):
    pid = service.pid
    service.faults.arm(point, signal.SIGSTOP, skip)
    writer.start(code)
    try:
        eventually(lambda: is_stopped(pid))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
    writer.result()


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("fate", ["stopped", "down"])
def test_warm_reads_answer_while_the_supervisor_cannot(start_service, remote, read_only, fate):
    service = start_service()
    job = rlshm.attach("test")
    job.put_many({"small": blob(1, 10), "large": blob(2, 300_000)})
    table = job.table("replay", 10)
    table.append({"a": 5})
    reader = remote()
    reader.run(
        f"job = rlshm.attach('test', read_only={read_only}); table = job.table('replay'); into = blob(0, 10)"
    )
    reads = """(job.get("small"), job.get_many(["large", "small"]), job.get("small", into=into),
        "large" in job, "other" in job, table.read([0])["a"].tolist())"""
    reader.run(reads)
    if fate == "down":
        service.go_down()
    with stopped(service.pid) if fate == "stopped" else contextlib.nullcontext():
        small, many, into, *rest = reader.run(reads)
        assert all(is_blob(each, 1) for each in (small, many[1], into)) and is_blob(many[0], 2)
        assert rest == [True, False, [5]]
        for call in "job.get('other')", "job.get_many(['small', 'other'])":
            with pytest.raises(rlshm.NotFound, match='key "other": nothing is stored'):
                reader.run(call)


@pytest.mark.parametrize("change", ["job.put('0', -1)", "job.delete('0')", "job.put('new', 1)"])
def test_a_reader_does_not_wait_for_a_half_made_change(start_service, remote, change):
    service = start_service(faults=True)
    job, writer, reader = rlshm.attach("test"), remote(), remote()
    job.put_many({str(number): number for number in range(250)})
    look = "{key: job.get(key) for key in [*map(str, range(250)), 'new'] if key in job}"
    writer.run(ATTACH), reader.run(ATTACH), reader.run(look)
    with stopped_at(service, "lookup.changing", writer, change):
        during = reader.run(look)
    assert during == {key: job.get(key) for key in job.keys("")}


@pytest.mark.parametrize("skip", range(4))
def test_nobody_sees_a_part_of_a_batch(start_service, remote, skip):
    service = start_service(faults=True)
    job, writer, readers = rlshm.attach("test"), remote(), {key: remote() for key in ("a", "b", "other")}
    job.put_many(dict.fromkeys(readers, 0))
    writer.run(ATTACH)
    for key, reader in readers.items():
        reader.run(ATTACH), reader.run(f"job.get({key!r})")
    with stopped_at(service, "lookup.changing", writer, "job.put_many({'a': 1, 'b': 1})", skip):
        for key, reader in readers.items():
            reader.start(f"job.get({key!r})")
        assert readers.pop("other").result() == 0
        early = {key: reader.result() for key, reader in readers.items() if not reader.is_busy(0.3)}
    assert len(set(early.values())) <= 1
    assert all(reader.result() == 1 for key, reader in readers.items() if key not in early)


@pytest.mark.parametrize("meanwhile", ["replace", "delete", "grow", "restart"])
@pytest.mark.parametrize("point", ["lookup.reading", "slab.chosen", "slab.pinned"])
def test_a_stopped_reader_gets_what_the_key_has_had(boot, remote, point, meanwhile):
    service = boot()
    job, reader = rlshm.attach("test"), remote(faults=True)
    job.put("key", blob(1, 100_000))
    reader.run(ATTACH), reader.run("job.get('key')")
    reader.stop_at(point, "job.get('key')")
    if meanwhile == "grow":
        job.put_many({str(number): number for number in range(5000)})
    elif meanwhile == "restart":
        service.crash()
    elif meanwhile == "delete":
        job.delete("key")
    for number in range(5):
        job.put("other", blob(10 + number, 100_000)), job.put("key", blob(2, 100_000))
    reader.resume()
    found = reader.result()
    assert found["number"] in (1, 2) and is_blob(found, found["number"])
    assert is_blob(reader.run("job.get('key')"), 2)


@pytest.mark.parametrize("point", ["index.pointed", "lookup.changing"])
def test_a_change_that_the_supervisor_died_in_is_seen(start_service, point):
    service = start_service(faults=True)
    job = rlshm.attach("test")
    job.put("key", 1)
    assert job.get("key") == 1
    service.faults.arm(point, signal.SIGKILL)
    job.put("key", 2)
    assert service.faults.fired() and job.get("key") == 2


def test_nothing_old_is_read_after_a_restore_a_fork_or_the_end_of_the_job(boot):
    boot()
    job = rlshm.attach("test")
    job.put("key", 1)
    saved = job.checkpoint()
    job.put_many({"key": 2, "other": 3})
    assert job.get("key") == 2
    job.restore(saved)
    assert job.get("key") == 1 and "other" not in job
    assert_true_in_a_child(lambda: job.get("key") == 1 and "other" not in job)
    rlshm.attach("test").destroy(force=True)
    with pytest.raises(rlshm.NotFound, match="destroyed"):
        job.get("key")


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_dict_as_it_grows_and_shrinks(job, seed):
    chance, model = random.Random(seed), {}
    for step in range(60_000):
        key = str(chance.randrange(12_000))
        if chance.random() < (0.7 if step < 30_000 else 0.05):
            job.put(key, step)
            model[key] = step
        elif model.pop(key, None) is not None:
            job.delete(key)
        key = str(chance.randrange(12_000))
        assert (job.get(key) if key in job else None) == model.get(key)
        if step % 7000 == 0:
            job.status()
    assert dict(zip(model, job.get_many(list(model)), strict=True)) == model


def test_what_is_read_often_spills_last(start_service, state, remote):
    service = start_service("--state-dir", state, "--memory", "32M")
    job, reader = rlshm.attach("test"), remote()
    job.put("hot", blob(1, 200_000))
    reader.run("job = rlshm.attach('test', read_only=True)")
    for number in range(60):
        job.put(str(number), np.zeros(200_000))
        reader.run("job.get('hot')['number']")
        with stopped(service.pid):
            assert reader.run("job.get('hot')['number']") == 1
    (store,) = job.status()["things"]
    assert store["spilled_bytes"] > 50e6
