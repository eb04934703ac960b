"""Compaction of slabs and journals, promised space, and many open leases."""

import itertools
import random
import signal

import numpy as np
import pytest
from forks import assert_true_in_a_child
from processes import command, eventually
from rows import blob, is_blob

import rlshm


@pytest.mark.parametrize(("seed", "largest"), [(0, 1_000_000), (1, 300_000), (2, 3000)])
def test_a_store_with_no_disk_takes_data_up_to_most_of_its_budget(start_service, seed, largest):
    budget = (128 if largest > 3000 else 16) << 20
    start_service("--memory", str(budget))
    job, chance, sizes, total = rlshm.attach("test"), random.Random(seed), {}, 0
    for number in range(1500 if largest > 3000 else 10_000):
        size = int(largest ** chance.uniform(0.4, 1))
        while 8 * (total + size) > 0.7 * budget:
            gone = chance.choice(list(sizes))
            job.delete(str(gone))
            total -= sizes.pop(gone)
        job.put(str(number), blob(number, size))
        sizes[number], total = size, total + size
    assert all(is_blob(job.get(str(number)), number) for number in sizes)


@pytest.mark.parametrize("sizes", [[1000], [4000], [50_000], [8, 1000]], ids=str)
def test_a_full_store_refuses_and_takes_data_again_after_deletes(start_service, sizes):
    start_service("--memory", "32M")
    job, values = rlshm.attach("test"), [np.ones(size, np.uint8) for size in sizes]

    def fill(prefix):
        with pytest.raises(rlshm.NoSpace, match="delete some objects"):
            for count in itertools.count():
                job.put(f"{prefix}{count}", values[count % len(values)], timeout=20)
        return count

    count = fill("old")
    assert count * np.mean(sizes) > 0.5 * (32 << 20)
    for number in range(count):
        if number % 4 < 2:
            job.delete(f"old{number}")
    assert fill("new") > 0.4 * count


@pytest.mark.parametrize("filler", ["keys", "tables"])
def test_nothing_takes_the_memory_that_compaction_needs(start_service, filler):
    start_service("--memory", "24M")
    job, value = rlshm.attach("test"), bytes(1000)
    job.put_many({str(number): value for number in range(15_000)})
    for size in 100, 1:
        with pytest.raises(rlshm.NoSpace):
            for number in itertools.count():
                if filler == "keys":
                    job.put_many({f"{size}/{number}/{each}": value for each in range(size)})
                else:
                    job.table(f"{size}/{number}", 5 * size, like={"obs": np.zeros(1000, np.uint8)})
    for number in range(0, 15_000, 2):
        job.delete(str(number))
    job.put_many({f"new/{number}": value for number in range(2000)})


@pytest.mark.parametrize(("size", "restarts"), [(4000, False), (50_000, True)])
@pytest.mark.parametrize("taker", ["store", "queue", "table", "weights"])
def test_half_empty_blocks_make_room_for_another_job(start_service, taker, size, restarts):
    service = start_service("--memory", "64M")
    owner, other, count = rlshm.attach("owner"), rlshm.attach("other"), 0
    with pytest.raises(rlshm.NoSpace):
        while True:
            owner.put(str(count), blob(count, size // 8))
            count += 1
    for number in range(0, count, 2):
        owner.delete(str(number))
    if restarts:
        service.crash()
    piece = np.ones(1 << 17, np.uint8)
    with pytest.raises(rlshm.NoSpace, match=r"at most [23]\d\.\d MiB more can be freed"):
        other.table("too large", 400, like={"obs": piece})
    if taker == "table":
        other.table("replay", 128, like={"obs": piece})
    elif taker == "weights":
        other.weights("policy").publish({"w": np.tile(piece, 64)})
    for number in range(128 if taker in ("store", "queue") else 0):
        other.put(str(number), piece) if taker == "store" else other.queue("rollouts").put(piece)
    assert all(is_blob(owner.get(str(number)), number) for number in range(1, count, 2))


@pytest.mark.parametrize(("size", "batch"), [(100, 100), (1000, 100), (1000, 5000), (50_000, 20)])
def test_a_store_that_batches_have_filled_takes_data_after_a_few_deletes(start_service, size, batch):
    start_service("--memory", "24M")
    job, value, count = rlshm.attach("test"), bytes(size), 0
    for step in batch, 1:
        with pytest.raises(rlshm.NoSpace):
            while True:
                job.put_many(dict.fromkeys(map(str, range(count, count + step)), value))
                count += step
    for number in range(0, count, 5):
        job.delete(str(number))
    for number in range(count // 10):
        job.put(f"new/{number}", value)


@pytest.mark.parametrize("event", ["nothing", "restart", "restore", "emptying"])
def test_sparse_slabs_are_evacuated_in_steps_among_many_keys(boot, event):
    service = boot()
    job, small = rlshm.attach("test"), {f"small/{number}": number for number in range(60_000)}
    job.put_many(small)
    saved, before = job.checkpoint(), job.status()["memory_bytes"]
    for number in range(4000):
        if number == 2000 and event == "emptying":
            for key in job.keys(""):
                job.delete(key)
            job.status()
            job.put_many(small)
        elif number == 2000 and event != "nothing":
            service.crash() if event == "restart" else job.restore(saved)
        job.put(f"changing/{number % 10}" if number % 20 else f"kept/{number}", blob(number, 10_000))
    eventually(lambda: job.status()["memory_bytes"] < before + (100 << 20))  # of 320 MB that were put
    first = 0 if event in ("nothing", "restart") else 2000
    assert all(is_blob(job.get(f"kept/{number}"), number) for number in range(first, 4000, 20))
    assert list(job.get_many(small)) == list(small.values())


def test_a_table_waits_for_the_memory_of_a_mostly_dead_store(start_service):
    start_service("--memory", "400M")
    job = rlshm.attach("test")
    for first in range(0, 60_000, 1000):
        job.put_many({str(number): bytes(4000) for number in range(first, first + 1000)})
    job.put_many({str(number): 1 for number in range(60_000) if number % 4})
    like = {"obs": np.zeros(1000, np.uint8)}
    job.table("replay", 220_000, like=like)
    with pytest.raises(rlshm.NoSpace):
        job.table("second", 220_000, like=like, timeout=20)
    assert set(job.get_many([str(number) for number in range(0, 60_000, 4)])) == {bytes(4000)}


@pytest.mark.parametrize("event", ["checkpoint", "restart", "restore", "status", "fork"])
@pytest.mark.parametrize("size", [4000, 200_000])
def test_promised_space_is_used_once_and_may_lapse(boot, event, size):
    service = boot()
    job = rlshm.attach("test")
    for number in range(4):
        job.put("first", blob(number, size))
    saved = job.checkpoint() if event == "restore" else None
    for _ in range(4):
        job.put("first", blob(3, size))
    if event == "fork":
        assert_true_in_a_child(lambda: job.put("child", blob(7, size)))
    else:
        {"restart": service.crash, "restore": lambda: job.restore(saved)}.get(
            event, getattr(job, event, None)
        )()
    job.put("second", blob(5, size)), job.put("third", blob(6, size))
    expected = {"first": 3, "second": 5, "third": 6} | ({"child": 7} if event == "fork" else {})
    job.restore(job.checkpoint())
    assert all(is_blob(job.get(key), number) for key, number in expected.items())


def test_a_steady_large_put_is_one_request(start_service):
    service = start_service(faults=True)
    job = rlshm.attach("test")
    for number in range(8):
        job.put("key", blob(number, 300_000))
    service.faults.arm("supervisor.claimed", signal.SIGKILL, 10)
    for number in range(10):
        job.put("key", blob(number, 300_000))
    assert not service.faults.fired()


def journals(state):
    return list(state.glob("jobs/*/journal-*"))


@pytest.mark.parametrize("fate", ["ends", "crash", "power cut", "io.write", "io.sync"])
def test_a_queue_works_while_its_journal_is_compacted(boot, state, fate):
    service = boot(faults=True)
    queue, chance, waiting = rlshm.attach("test").queue("rollouts", durable=True), random.Random(1), {}

    def put():
        name = f"{chance.getrandbits(64):x}"  # both before and after the keys that have been copied
        waiting[name] = chance.randrange(1000)
        queue.put(blob(waiting[name], 60_000), name)

    def step():
        put()
        with queue.take() as lease:
            (group,) = lease.groups
            assert is_blob(group.samples[0], waiting.pop(group.name))

    for _ in range(150):
        put()
    (journal,) = journals(state)
    first = journal.stat().st_ino
    while len(journals(state)) == 1 and journal.stat().st_ino == first:
        step()
    if fate == "crash":
        service.crash()
    elif fate.startswith("io."):
        service.faults.arm(fate, 5, 1)
    step()
    while fate != "power cut" and journal.stat().st_ino == first:
        step()
    service.kill()
    assert command("verify", state).returncode == 0
    boot()
    with queue.take(len(waiting), timeout=20) as lease:
        assert all(is_blob(group.samples[0], waiting.pop(group.name)) for group in lease.groups)
    assert not waiting and not queue.take(at_least=0)
    eventually(lambda: journals(state) == [journal])


def test_thousands_of_leases_end_each_in_its_own_way(start_service):
    service = start_service()
    queue = rlshm.attach("test").queue("rollouts")
    queue.put_many([np.array(number) for number in range(6000)])
    leases = [queue.take(2) for _ in range(3000)]
    service.crash()
    random.Random(1).shuffle(leases)
    returned = [int(group.samples[0]) for lease in leases[::3] for group in lease.groups]
    for number, lease in enumerate(leases):
        lease.acknowledge() if number % 3 else lease.give_back()
    assert [int(group.samples[0]) for group in queue.take(2000).groups] == sorted(returned)
    assert queue.stats()["acknowledged"] == 4000
