"""Repeats, failing groups, closed queues and versions that were lost."""

import numpy as np
import pytest
from processes import eventually
from rows import blob, is_blob, model

import rlshm


def epoch(queue, number, size=2, length=3):
    return [queue.put(blob(number + index, length), "prompt", index) for index in range(size)]


@pytest.mark.parametrize("size", [1, 2, 40])
@pytest.mark.parametrize("length", [3, 10_000])
def test_other_content_from_a_live_writer_is_refused(boot, size, length):
    service = boot()
    queue = rlshm.attach("test").queue("rollouts", group_size=size)
    assert all(epoch(queue, 0, size, length))
    for step in service.crash, lambda: queue.take().acknowledge(), service.crash:
        step()
        assert not any(epoch(queue, 0, size, length))
        with pytest.raises(rlshm.SchemaError, match=rf'index {size - 1} of group "prompt".*repeats="new"'):
            queue.put(blob(-1, length), "prompt", size - 1)
    assert queue.stats()["puts"] == size


def test_a_writer_that_starts_again_repeats_nothing_and_is_told(job, remote, caplog):
    queue = job.queue("rollouts", group_size=2)
    first = remote(queue=queue)
    first.run("queue.put(blob(0, 3), 'prompt', 0)")
    first.kill()
    job.status()
    assert epoch(queue, 5) == [False, True] and "writer that has gone" in caplog.text
    assert [each["number"] for each in queue.take().groups[0].samples] == [0, 6]


@pytest.mark.parametrize("size", [1_100_003, 2_260_001])
def test_a_large_sample_is_the_same_with_and_without_a_backlog(job, size):
    queue, random = job.queue("rollouts"), np.random.default_rng(0)
    samples = [
        {"dense": random.integers(256, size=size, dtype=np.uint8), "strided": random.random(40_001)[::3]}
        for _ in range(12)
    ]
    assert all(queue.put(sample, f"prompt {n}", 0) for n, sample in enumerate(samples))
    assert not any(queue.put(sample, f"prompt {n}", 0) for n, sample in enumerate(samples))
    assert not job.queue("rollouts").put(samples[-1], "prompt 11", 0)
    with queue.take(12) as lease:
        np.testing.assert_equal([group.samples[0] for group in lease.groups], samples)


def test_a_sample_under_a_name_that_the_queue_made_is_not_dropped(job):
    strict, lenient = job.queue("strict"), job.queue("lenient", repeats="new")
    names = []
    for queue in strict, lenient:
        queue.put(1)
        with queue.take(1) as lease:
            names.append(lease.groups[0].name)
    with pytest.raises(rlshm.SchemaError, match="leave group= out"):
        strict.put(2, names[0])
    assert lenient.put(2, names[1]) and lenient.take(1).groups[0].samples == [2]


def test_repeats_can_be_skipped_or_be_new_groups(job):
    skipping, renewing = (job.queue(how, group_size=2, repeats=how) for how in ("skip", "new"))
    assert [*epoch(skipping, 0), *epoch(skipping, 10)] == [True, True, False, False]
    assert all(epoch(renewing, 0))
    renewing.take().acknowledge()
    assert renewing.put(blob(10, 3), "prompt", 0) and renewing.put(blob(20, 3), "prompt", 0)
    assert renewing.put(blob(11, 3), "prompt", 1) and renewing.put(blob(21, 3), "prompt", 1)
    assert not any(epoch(renewing, 20))
    with renewing.take(2) as lease:
        assert [group.name for group in lease.groups] == ["prompt"] * 2
        assert [[each["number"] for each in group.samples] for group in lease.groups] == [[10, 11], [20, 21]]
    for options in {"repeats": "skip"}, {"repeats": "raise"}, {"repeats": "again"}:
        with pytest.raises(rlshm.SchemaError, match="repeats="):
            job.queue("new", **options)


def test_a_limit_of_none_does_not_open_a_queue_that_has_it(job):
    job.queue("rollouts", capacity=4, max_attempts=2, expire=9, max_lag=1, weights=job.weights("policy"))
    for option in "capacity", "max_attempts", "expire", "max_lag":
        with pytest.raises(rlshm.SchemaError, match=f"another {option}="):
            job.queue("rollouts", **{option: None})
        job.queue("plain", **{option: None})


def test_a_group_that_kills_its_takers_goes_behind_and_one_given_back_does_not(job, remote):
    queue = job.queue("rollouts")
    for name in "poison", "a", "b":
        queue.put(1, name)
    for _ in range(5):
        queue.take().give_back()
    for _ in range(2):
        taker = remote(queue=queue)
        assert taker.run("(lease := queue.take()).groups[0].name") == "poison"
        taker.kill()
        job.status()
    assert [group.name for group in queue.take(3).groups] == ["a", "b", "poison"]


def test_a_closed_queue_ends_when_no_other_lease_can_come_back(job, remote):
    queue = job.queue("rollouts")
    for name in "ab":
        queue.put(1, name)
    queue.close()
    other, idle = remote(queue=queue), remote(queue=queue)
    other.run("lease = queue.take()")
    with queue.take():
        assert not queue.take(timeout=5)  # it holds a lease itself, so it must not wait
    idle.start("(lease := queue.take(5)).groups[0].name")
    assert idle.is_busy(0.2)
    other.run("lease.give_back()")
    assert idle.result() == "a"
    other.start("bool(queue.take())")
    assert other.is_busy(0.2)
    idle.run("lease.acknowledge()")
    assert other.result() is False


def test_a_version_that_does_not_exist_yet_is_refused(job):
    weights = job.weights("policy")
    queue = job.queue("rollouts", max_lag=1, weights=weights)
    with pytest.raises(rlshm.SchemaError, match=r"version=2 is above the newest.* is 1"):
        queue.put(1, version=weights.publish(model(1)) + 1)
    assert queue.stats()["puts"] == 0


def test_groups_of_versions_that_a_power_cut_took_are_set_aside(boot):
    service, job = boot(), rlshm.attach("test")
    weights = job.weights("policy")
    queue = job.queue("rollouts", group_size=2, durable=True, max_lag=9, weights=weights)
    weights.publish(model(1))
    job.checkpoint()
    weights.publish(model(2))
    for name, versions in {"kept": (1, 1), "mixed": (1, 2), "half": (2,)}.items():
        for index, version in enumerate(versions):
            queue.put(blob(index, 3), name, index, version)
    service.kill()
    boot()
    assert weights.publish(model(3)) == 2
    assert queue.aside() == ["half", "mixed"] and queue.stats()["ready"] == 1
    queue.requeue("mixed")
    assert all(is_blob(group.samples[1], 1) for group in queue.take(2).groups)


def test_groups_that_share_a_name_are_listed_aside_by_it(job):
    queue = job.queue("rollouts", repeats="new", group_size=2, expire=0.05)
    for sample in 1, 2:
        queue.put(sample, "prompt", 0)
    eventually(lambda: queue.aside() == ["prompt", "prompt"])
