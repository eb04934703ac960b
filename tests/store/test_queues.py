"""Rollout queues."""

import pickle
import random
import shutil
import signal
import time

import pytest
from power import Disk, read_trace
from processes import ROOT, command, eventually
from rows import blob, is_blob, model

import rlshm


def fill(queue, *names, size=2, version=1, length=10):
    for name in names:
        for index in range(size):
            queue.put(blob(index, length), group=name, index=index, version=version)


def names(lease):
    assert all(is_blob(sample, i) for group in lease.groups for i, sample in enumerate(group.samples))
    return [group.name for group in lease.groups]


def drain(queue):
    with queue.take(queue.stats()["ready"], timeout=5) as lease:
        return names(lease)


def counts(queue):
    return {key: value for key, value in queue.stats().items() if value and key not in ("group_size", "puts")}


@pytest.fixture
def queue(job):
    return job.queue("rollouts", group_size=2)


def test_whole_groups_come_in_the_order_in_which_they_were_completed(queue):
    assert queue.put(blob(1, 100_000), "a", 1, version=4) and not queue.put(blob(1, 100_000), "a", 1)
    fill(queue, "b")
    with pytest.raises(rlshm.Timeout, match="1 groups are ready, 0 leased and 1 incomplete"):
        queue.take(2, timeout=0.05)
    queue.put(blob(0, 5), "a", 0)
    with pickle.loads(pickle.dumps(queue)).take(2) as lease:
        assert names(lease) == ["b", "a"] and lease.groups[1].versions == [None, 4]
    assert not queue.put(blob(0, 5), "a", 0) and not queue.put(blob(1, 100_000), "a", 1)
    assert counts(queue) == {"acknowledged": 2, "duplicates": 3}


def test_groups_come_again_first_after_an_error_a_dropped_lease_or_a_death(queue, remote):
    fill(queue, "a", "b", "c")
    with pytest.raises(ZeroDivisionError), queue.take(2):
        raise ZeroDivisionError
    assert names(queue.take(2)) == ["a", "b"]  # and after this second failure they go behind
    taker, waiting = remote(queue=queue), remote(queue=queue)
    taker.run("lease = queue.take(2)")
    waiting.start("[group.name for group in queue.take(3).groups]")
    assert waiting.is_busy(0.2)
    taker.kill()
    assert waiting.result() == ["c", "b", "a"] and counts(queue) == {"ready": 3, "redelivered": 9}


def test_a_group_is_as_stale_as_its_oldest_sample(job):
    weights = job.weights("policy")
    queue = job.queue("rollouts", group_size=2, max_lag=2, weights=weights)
    weights.publish(model(1), version=3)
    queue.put(blob(0, 1), "mixed", 0, version=1)
    queue.put(blob(1, 1), "mixed", 1, version=3)
    queue.put(blob(0, 1), "half", 0, version=1)
    fill(queue, "fresh", version=2)
    weights.publish(model(1), version=4)
    fill(queue, "late", version=1)
    assert not queue.put(blob(1, 1), "half", 1, version=4)
    assert drain(queue) == ["fresh"] and queue.stats()["stale"] == 3
    with pytest.raises(rlshm.SchemaError, match="needs its version="):
        queue.put(1, "other")


def test_a_new_group_waits_for_room_and_closing_ends_the_takers_wait(job, remote):
    queue = job.queue("rollouts", group_size=2, capacity=2)
    queue.put(blob(0, 10), "c", 0)
    fill(queue, "a", "b", "c")
    writer = remote(queue=queue)
    writer.start("queue.put(blob(0, 50_000), 'd', 0), queue.put(blob(1, 1), 'd', 1)")
    with queue.take(2):
        assert writer.is_busy(0.2)
    assert writer.result() == (True, True) and names(queue.take(2)) == ["c", "d"]
    with queue.take(1):
        writer.start("len(queue.take(2).groups)")
    assert writer.is_busy(0.2)
    queue.close()
    assert writer.result() == 1 and drain(queue) == ["d"] and not queue.take(2)
    with pytest.raises(rlshm.SchemaError, match="closed"):
        fill(queue, "e")
    queue.reopen()
    fill(queue, "e")


def test_groups_that_fail_or_expire_are_set_aside_and_kept(job):
    queue = job.queue("rollouts", group_size=2, max_attempts=2, expire=0.2)
    fill(queue, "poison", "rotten")
    queue.put(blob(0, 1), "slow", 0)
    for error in None, "a failure", None, "another":
        queue.take(2).give_back(error)
    time.sleep(0.25)
    assert queue.aside() == ["poison", "rotten", "slow"]
    assert counts(queue) == {"aside": 3, "redelivered": 6, "failed": 2, "expired": 1}
    with pytest.raises(rlshm.SchemaError, match="only 1 samples"):
        queue.requeue("slow")
    queue.put(blob(1, 1), "slow", 1)
    queue.requeue("slow")
    queue.requeue("poison")
    queue.discard("rotten")
    assert drain(queue) == ["slow", "poison"] and not queue.aside()


def test_a_rewind_replays_all_since_its_mark_and_a_release_frees_it(job):
    weights = job.weights("policy")
    queue = job.queue("rollouts", group_size=2, max_lag=0, weights="policy")
    weights.publish(model(1))
    fill(queue, *"abcd", length=200_000)
    queue.take().acknowledge()
    first, same = queue.mark(), queue.mark()
    queue.release(first)
    queue.take().acknowledge()
    later = queue.mark()
    queue.take().acknowledge()
    weights.publish(model(1), version=9)
    queue.rewind(same)
    assert drain(queue) == ["b", "c"] and queue.stats()["stale"] == 1
    for gone in first, later:
        with pytest.raises(rlshm.NotFound, match=f"no mark {gone}"):
            queue.rewind(gone)
    queue.release(same)
    eventually(lambda: job.status()["memory_bytes"] < 100_000)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda job: job.queue("rollouts", group_size=3), "another group_size="),
        (lambda job: job.queue("rollouts").put(1, "a", 2), "index=2 is not in a group of 2"),
        (lambda job: job.queue("rollouts").put(1), "needs its group="),
        (lambda job: job.queue("rollouts").take(0), "at least 1"),
        (lambda job: job.queue("new", max_lag=1), "needs the weights="),
        (lambda job: job.queue("new", durable=True), "no state directory"),
        (lambda job: job.queue("new", capacity=2).take(3), "capacity of 2"),
        (lambda job: job.weights("rollouts"), "name of the job's queue"),
    ],
)
def test_what_cannot_work_is_refused(job, queue, call, words):
    with pytest.raises(rlshm.SchemaError, match=words):
        call(job)


def test_options_can_be_chosen_until_the_first_put(job):
    early = job.queue("rollouts")
    job.queue("rollouts", group_size=2)
    fill(early, "a")
    assert drain(early) == ["a"]


@pytest.mark.parametrize("skip", range(0, 45, 4))
def test_the_supervisor_may_die_in_any_change(boot, skip):
    service = boot(faults=True)
    queue = rlshm.attach("test").queue("rollouts", group_size=2, durable=skip % 8 == 0)
    mark = queue.mark()
    service.faults.arm("index.changed", signal.SIGKILL, skip)
    fill(queue, *"abc")
    with queue.take(2) as lease:
        assert names(lease) == ["a", "b"]
    assert drain(queue) == ["c"]
    queue.rewind(mark)
    assert drain(queue) == ["a", "b", "c"] and service.status()["restarts"] == 1
    assert (queue.stats()["retained"], queue.stats()["ready"]) == (3, 0)


def test_a_lease_outlives_the_supervisor_and_a_checkpoint_hands_it_out_again(boot):
    service, job = boot(), rlshm.attach("test")
    queue = job.queue("rollouts", group_size=2)
    fill(queue, "a", "b")
    with queue.take():
        service.crash()
        job.checkpoint("leased")
        assert names(queue.take()) == ["b"]
    job.restore("leased")
    assert drain(queue) == ["a", "b"]


def test_a_durable_queue_comes_back_with_no_checkpoint_until_it_is_restored_or_removed(boot):
    def reboot(service):
        service.kill()
        return boot(), rlshm.attach("test")

    service, job = boot(), rlshm.attach("test")
    fill(job.queue("rollouts", group_size=2, durable=True), "a")
    service, job = reboot(service)
    assert job.resumed and job.queue("rollouts").stats()["ready"] == 1
    job.checkpoint("one")
    fill(job.queue("rollouts"), "b", length=3_000_000)
    service, job = reboot(service)
    assert names(job.queue("rollouts").take(2)) == ["a", "b"]
    job.restore("one")
    service, job = reboot(service)
    assert drain(job.queue("rollouts")) == ["a"]
    job.delete_checkpoint("one")
    job.remove("rollouts")
    assert not reboot(service)[1].resumed


def test_the_journal_stays_small_and_may_be_larger_than_the_memory(start_service, state):
    service = start_service("--state-dir", state, "--memory", "16M")
    queue = rlshm.attach("test").queue("rollouts", group_size=2, durable=True)
    for number in range(60):
        fill(queue, number, length=100_000)
        queue.take().acknowledge()
    assert sum(path.stat().st_size for path in state.glob("jobs/*/journal-*")) < 40e6
    fill(queue, *range(100, 130), length=100_000)
    service.crash()
    fill(queue, 130)
    service.kill()
    start_service("--state-dir", state, "--memory", "16M")
    assert drain(queue) == [str(number) for number in range(100, 131)]


@pytest.mark.parametrize("call", ["io.write", "io.sync"])
def test_a_put_whose_write_fails_returns_once_a_new_journal_has_it(boot, call):
    service = boot(faults=True)
    queue = rlshm.attach("test").queue("rollouts", durable=True)
    service.faults.arm(call, 5)
    assert queue.put(blob(0, 10), "a") and service.faults.fired()
    service.kill()
    boot()
    assert drain(queue) == ["a"]


def test_a_damaged_journal_is_named_and_not_passed_over(boot, state):
    service = boot()
    fill(rlshm.attach("test").queue("rollouts", group_size=2, durable=True), "a", "b")
    service.kill()
    (journal,) = state.glob("jobs/*/journal-*")
    assert command("verify", state).returncode == 0
    with open(journal, "r+b") as file:
        file.seek(4096 + 100)
        file.write(b"damage")
    assert journal.name in command("verify", state).stdout + command("verify", state).stderr
    boot()
    with pytest.raises(rlshm.Corrupt, match=journal.name):
        rlshm.attach("test")


@pytest.mark.parametrize("fate", ["keep", "drop", "tear"])
def test_a_power_cut_loses_nothing_that_has_returned(boot, state, tmp_path, monkeypatch, fate):
    trace, after_cut, chance, history = tmp_path / "trace", tmp_path / "after", random.Random(1), []
    state.mkdir()
    with monkeypatch.context() as traced:
        traced.setenv("RLSHM_FILE_TRACE", str(trace))
        service = boot(faults=True)
    job = rlshm.attach("test")

    def state_of(queue):
        stats = queue.stats()
        return stats["puts"], stats["ready"] + stats["leased"], stats["retained"], stats["marks"]

    def step(call, *arguments):
        result = call(*arguments)
        history.append((trace.stat().st_size, state_of(queue)))
        return result

    queue = job.queue("rollouts", group_size=2, durable=True)
    mark = step(queue.mark)
    for name in "abcd":
        for index in range(2):
            step(queue.put, blob(index, 1500), name, index)
        if name == "b":
            step(job.checkpoint)
            step(queue.take(2).acknowledge)
        if name == "c":
            service.crash()  # so the journal is written anew
    step(queue.rewind, mark)
    step(queue.release, mark)
    step(queue.take(3).acknowledge)
    service.kill()

    disk, seen = Disk(state.stat().st_ino), set()
    for words, data, position in read_trace(trace):
        disk.apply(words, data)
        returned = [(0, 0, 0, 0)] + [expected for ended, expected in history if ended <= position]
        allowed = returned[-1:] + [expected for ended, expected in history if ended > position][:1]
        disk.write_out(after_cut, fate, chance)
        with rlshm.serve(state_dir=after_cut, checkpoint_every="never"):
            revived = rlshm.attach("test").queue("rollouts")
            found = state_of(revived)
            assert found in allowed, words
            assert not found[1] or len(drain(revived)) == found[1]
        seen.add(found)
        shutil.rmtree(after_cut)
    assert seen >= {expected for _, expected in history}


def ranks(remote, queue, count=2):
    started = [remote(queue=queue, rank=rank, count=count) for rank in range(count)]
    for each in started:
        each.run("group = rlshm.attach('test').group('trainers', rank, count)")
    return started


@pytest.mark.parametrize("body", ["pass", "group.barrier()"], ids=["at the end", "in a call"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_ranks_acknowledge_only_if_all_exit_cleanly(queue, remote, body, culprit):
    fill(queue, "a", "b")
    both = ranks(remote, queue)
    for rank, each in enumerate(both):
        each.start(f"with queue.take(2, ranks=group) as lease: {'1 / 0' if rank == culprit else body}")
    with pytest.raises(ZeroDivisionError):
        both[culprit].result()
    with pytest.raises(rlshm.StageError, match="ZeroDivisionError"):
        both[1 - culprit].result()
    for each in both:
        each.start("with queue.take(2, ranks=group) as lease: pass")
    for each in both:
        each.result()
        assert [group.name for group in each.run("lease.groups")] == ["a", "b"]
    assert counts(queue) == {"redelivered": 2, "acknowledged": 2}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_ranks_death_ends_the_others_wait_and_their_lease(queue, remote, victim):
    both = ranks(remote, queue)
    for each in both:
        each.start("queue.take(1, ranks=group, timeout=0.3)")
    for each in both:
        with pytest.raises(rlshm.Timeout):
            each.result()
    fill(queue, "a")
    both[victim].start("lease = queue.take(1, ranks=group)")
    both[1 - victim].start("with queue.take(1, ranks=group): queue.take(1, ranks=group)")
    both[victim].result()
    both[victim].kill()
    with pytest.raises(rlshm.PeerDied):
        both[1 - victim].result()
    assert eventually(lambda: queue.stats()["ready"]) and drain(queue) == ["a"]


def test_what_format_1_stored_of_objects_opens(boot, state):
    shutil.copytree(ROOT / "tests/stored/format-1-objects", state)
    boot()
    job = rlshm.attach("fixture")
    assert job.keys() == ["large", "é"] and is_blob(job.get("large"), 3) and job.get("é") == (1, None, "x")
    assert (
        job.shared("stack")["a"].tolist() == [[0, 0], [4, 4]]
        and job.weights("policy").pull(model(0, 4), check=True) == 1
    )
    queue = job.queue("rollouts", group_size=2, max_lag=3, weights="policy", durable=True)
    queue.rewind(job.view("large")["mark"])
    assert drain(queue) == ["a", "b", "c"]
    job.restore("saved")
    assert counts(queue) == {"incomplete": 1, "ready": 1, "retained": 1, "acknowledged": 1, "marks": 1}


def test_a_lag_cannot_be_measured_by_weights_that_are_not_there(job):
    job.weights("policy")
    with pytest.raises(rlshm.NotFound, match='weights "polcy"'):
        job.queue("misspelt", max_lag=1, weights="polcy").put(1, version=1)
