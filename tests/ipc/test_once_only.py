"""A request takes effect once and its caller learns the true outcome, or it takes none."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import eventually, has_ended, is_stopped
from rows import blob, is_blob, model, rows

import rlshm


def prepared():
    job = rlshm.attach("test", config={"lr": 1})
    job.put("old", 1)
    job.table("replay", 100).extend(rows(1, 0, 10))
    job.weights("policy").publish(model(1))
    job.weights("policy").keep("kept")
    job.queue("rollouts").put("first", "first")
    job.checkpoint("saved")
    job.put("later", 1)
    return job


def state_of(job):
    resources = {each["name"]: each for each in job.status()["things"]}
    return {
        "keys": job.keys(),
        "rows": resources.get("replay", {}).get("rows"),
        "min_size": resources.get("replay", {}).get("min_size"),
        "version": resources["policy"]["version"],
        "kept": sorted(resources["policy"]["kept"]),
        "queue": [resources["rollouts"][key] for key in ("ready", "marks", "closed", "duplicates")],
        "config": job.config,
        "checkpoints": job.checkpoints(),
    }


OPEN = "table, weights, queue = job.table('replay'), job.weights('policy'), job.queue('rollouts')"
# Each call, what it returns, and what it changes.
CHANGES = {
    "job.put('new', 1, replace=False, timeout=t)": (True, {"keys": ["later", "new", "old"]}),
    "job.put('new', blob(1, 50_000), replace=False, timeout=t)": (True, {"keys": ["later", "new", "old"]}),
    "job.put('old', 2, replace=False, timeout=t)": (False, {}),
    "job.delete('old', timeout=t)": (None, {"keys": ["later"]}),
    "queue.put(1, timeout=t)": (True, {"queue": [2, 0, 0, 0]}),
    "queue.put(1, 'named', timeout=t)": (True, {"queue": [2, 0, 0, 0]}),
    "queue.put_many([1, 2], ['a', 'b'], timeout=t)": ([True, True], {"queue": [3, 0, 0, 0]}),
    "job.put_many({'new': 1, 'old': 1}, timeout=t)": (None, {"keys": ["later", "new", "old"]}),
    "weights.keep('new', timeout=t)": (1, {"kept": ["kept", "new"]}),
    "weights.release('kept', timeout=t)": (None, {"kept": []}),
    "queue.mark(timeout=t) > 0": (True, {"queue": [1, 1, 0, 0]}),
    "queue.close(timeout=t)": (None, {"queue": [1, 0, 1, 0]}),
    "weights.publish(model(2), timeout=t)": (2, {"version": 2}),
    "table.clear(timeout=t)": (None, {"rows": 0}),
    "table.set_limits(min_size=5, timeout=t)": (None, {"min_size": 5}),
    "job.remove('replay', force=True, timeout=t)": (None, {"rows": None, "min_size": None}),
    "job.set_config({'lr': 2}, timeout=t)": (None, {"config": {"lr": 2}}),
    "job.checkpoint('new', timeout=t)": ("new", {"checkpoints": ["saved", "new"]}),
    "job.delete_checkpoint('saved', timeout=t)": (None, {"checkpoints": []}),
}


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: is_stopped(pid))


def test_a_call_that_gives_up_on_a_stopped_supervisor_changes_nothing(boot, remote):
    service, job = boot(), prepared()
    before, pid = state_of(job), service.pid
    callers = {call: remote(job=job) for call in CHANGES}
    interrupted = remote(job=job)
    for caller in [*callers.values(), interrupted]:
        caller.run(f"t = 0.01; {OPEN}")
    stop(pid)
    interrupted.start("job.delete('old')")
    for call, caller in callers.items():
        caller.start(call)
    for caller in callers.values():
        with pytest.raises(rlshm.Timeout):
            caller.result()
    interrupted.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        interrupted.result()
    os.kill(pid, signal.SIGCONT)
    for caller in [*callers.values(), interrupted]:
        assert caller.run("job.get('old')") == 1  # after whatever it had left in its mailbox
    assert state_of(job) == before


@pytest.mark.parametrize("call", CHANGES)
def test_a_supervisor_killed_at_any_point_gives_the_true_outcome(boot, remote, call):
    service, job, kills = boot(faults=True), prepared(), 0
    job.checkpoint("start")
    caller = remote(job=job)
    points = "claimed", "served", "resource_added", "removing", "committed", "kept"
    points = [f"supervisor.{each}" for each in points] + ["index.added", "index.changed", "disk_task.claimed"]
    for point, skip in [(point, skip) for point in points for skip in range(2)]:
        caller.run(f"t = None; {OPEN}")
        before, (returned, change) = state_of(job), CHANGES[call]
        change = {key: value for key, value in change.items() if key != "checkpoints"}
        service.faults.arm(point, signal.SIGKILL, skip)
        assert caller.run(call) == returned, point
        kills += service.faults.fired()
        (service.faults.directory / point).unlink(missing_ok=True)
        after = state_of(job)
        saved = [name for name in after.pop("checkpoints") if name != "start"]
        assert saved == CHANGES[call][1].get("checkpoints", ["saved"]), point
        assert after == {key: change.get(key, before[key]) for key in after}, point
        caller.run("job = table = weights = queue = None")
        job.restore("start")
        for name in {"new"} & set(job.checkpoints()):
            job.delete_checkpoint(name)
        if "saved" not in job.checkpoints():
            job.checkpoint("saved")
        caller.run("None", job=job)
    assert kills >= 2


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_a_call_waits_past_its_timeout_and_ctrl_c_once_its_change_has_begun(boot, remote, ending):
    service, job = boot(faults=True), prepared()
    caller, pid = remote(job=job), service.pid
    service.faults.arm("index.added", signal.SIGSTOP)
    caller.start("job.put('new', 1, replace=False, timeout=0)")
    eventually(lambda: is_stopped(pid))
    assert caller.is_busy(1)
    os.kill(pid, ending)
    assert caller.result() is True

    service.faults.arm("index.removed", signal.SIGSTOP)
    pid = service.pid
    caller.start("job.delete('new')")
    eventually(lambda: is_stopped(pid))
    caller.process.send_signal(signal.SIGINT)
    assert caller.is_busy(0.3)
    os.kill(pid, ending)
    with pytest.raises(KeyboardInterrupt):
        caller.result()
    assert "new" not in job


def test_an_interrupted_change_is_not_made_again_over_a_later_one(boot, remote):
    service, job = boot(faults=True), prepared()
    table, slow, pid = job.table("replay"), remote(job=job), service.pid
    slow.run(OPEN)
    for call, point in ("job.put('old', 'slow')", "index.pointed"), ("table.clear()", "supervisor.removing"):
        service.faults.arm(point, signal.SIGSTOP)
        slow.start(call)
        eventually(lambda pid=pid: is_stopped(pid))
        slow.stop()
        service.crash(pid)
        job.put("old", "later")
        written = table.extend(rows(2, 0, 3))
        slow.resume()
        slow.result()
        assert job.get("old") == "later" and set(written) <= set(table.ids())
        pid = service.pid


def test_threads_get_their_own_answers_from_a_slow_supervisor(boot):
    service, job = boot(faults=True), prepared()
    queue = job.queue("rollouts")
    calls = [
        lambda: job.put("new", blob(1, 9), replace=False),
        lambda: job.delete("old"),
        lambda: queue.put(1),
        lambda: job.get("later"),
    ]
    with ThreadPoolExecutor(len(calls)) as threads:
        with service.faults.holding("supervisor.served") as reached:
            started = [threads.submit(call) for call in calls]
            reached()
            time.sleep(0.4)
        assert [each.result() for each in started] == [True, None, True, 1]
    assert is_blob(job.get("new"), 1) and queue.stats()["ready"] == 2


@pytest.mark.parametrize(
    ("call", "point"),
    [("restore('saved'", "restore.built"), ("checkpoint('saved'", "checkpoint.copying")],
)
def test_disk_work_whose_caller_has_timed_out_takes_no_effect(boot, call, point):
    service, job = boot(faults=True), prepared()
    before = state_of(job)
    with service.faults.holding(point), pytest.raises(rlshm.Timeout):
        eval(f"job.{call}, timeout=0.3)")
    assert state_of(job) == before
    job.restore("saved")
    assert job.keys() == ["old"]


def test_disk_work_that_has_passed_its_point_of_no_return_is_waited_for(boot, remote):
    service, job = boot(faults=True), prepared()
    caller = remote(job=job)
    with service.faults.holding("checkpoint.written") as reached:
        caller.start("job.checkpoint('new', timeout=1)")
        reached()
        assert caller.is_busy(1.5)
    assert caller.result() == "new"


def test_a_clear_that_is_killed_never_loses_the_table(boot, remote):
    service, job = boot(faults=True), prepared()
    for point in "supervisor.resource_added", "supervisor.removing", "supervisor.retiring":
        table, pid = job.table("replay"), service.pid
        table.extend(rows(1, 0, 5))
        caller = remote(table=table)
        service.faults.arm(point, signal.SIGSTOP)
        caller.start("table.clear()")
        eventually(lambda pid=pid: is_stopped(pid))
        caller.kill()
        service.crash(pid)
        assert has_ended(pid) and len(table) == 0 and job.table("replay", timeout=1).capacity == 100
        assert [each["name"] for each in job.status()["things"]].count("replay") == 1


def test_a_shared_tree_is_saved_as_it_was_when_the_call_returned(boot):
    service, job = boot(faults=True), rlshm.attach("test")
    job.table("replay", 100).extend(rows(1, 0, 10))
    trees = [job.shared(name, like=model(1, 300_000), backing=name) for name in ("memory", "file")]
    with service.faults.holding("checkpoint.written") as reached:
        pending = job.checkpoint("now", wait=False)
        for tree in trees:
            tree.update(model(2, 300_000))
        reached()
    job.restore(pending.result())
    assert all((tree[key] == 1).all() for tree in trees for key in "ab")
