"""Forked children, and processes that exec."""

import os
import signal

import pytest
from processes import eventually, has_ended
from rows import assert_whole_slices, model, rows, stored

# Runs `code` in a child, and gives its result.
IN_CHILD = """
def in_child(code):
    import pickle
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, pickle.dumps(eval(code)))
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    return pickle.loads(os.read(reading, 65536))
"""

# A child that stays until it is told to look at the view, or to exec.
LINGERING = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
if not (child := os.fork()):
    signal.sigwait([signal.SIGUSR1])
    open(report, "w").write(str(value_of(view)))
    os.execvp("sleep", ["sleep", "60"])
"""


def test_a_child_has_its_own_stream_and_random_state(job, remote):
    table = job.table("replay", capacity=1000)
    parent = remote(table=table, weights=job.weights("policy"))
    parent.run(IN_CHILD)
    parent.run("table.extend(rows(1, 0, 3)); table.seed(1)")
    assert parent.run("in_child('table.extend(rows(2, 3, 3)).tolist()')") == [3, 4, 5]
    parent.run("table.extend(rows(1, 3, 3))")
    assert_whole_slices(table.sample_slices(500, 2))
    assert (table.sample_slices(5, 6).ids == [0, 1, 2, 6, 7, 8]).all()

    draw = "table.sample(30).ids.tolist()"
    assert len({str(parent.run(code)) for code in (f"in_child('{draw}')", f"in_child('{draw}')", draw)}) == 3
    assert parent.run("weights.publish(model(1)), in_child('weights.publish(model(2, 10**6))')") == (1, 2)
    assert len(job.status()["clients"]) == 2


def test_forking_while_other_threads_are_in_calls(job, remote):
    parent = remote(table=job.table("replay", capacity=50), weights=job.weights("policy"))
    parent.run(IN_CHILD)
    parent.run("work = 'table.extend(big).size, weights.publish(state) > 0'")
    parent.run("big, state = rows(1, 0, 21, width=20_000), model(1, 500_000)")
    parent.run(
        "import threading; threading.Thread(target=lambda: [eval(work) for _ in iter(int, 1)]).start()"
    )
    assert parent.run("[in_child(work) for _ in range(30)]") == [(21, True)] * 30


@pytest.fixture
def family(job, remote, directory):
    """A parent, and a child that inherited a view of version 1."""
    table, weights = job.table("replay", capacity=10), job.weights("policy")
    weights.publish(model(1))
    table.extend(rows(1, 0, 2))
    parent = remote(faults=True, table=table, weights=weights, report=directory / "report")
    parent.run("view = weights.view()")
    parent.run(LINGERING)
    child = parent.run("child")
    yield parent, child
    os.kill(child, signal.SIGKILL)


def test_a_child_does_not_keep_its_dead_parent_alive(service, job, family):
    parent, child = family
    parent.die_at("table.filling", "table.append(row(2, 0))")
    assert len(job.status()["clients"]) == 1 and service.status()["repairs"] == 2
    assert len(stored(job.table("replay")).ids) == 2 and not has_ended(child)


@pytest.mark.parametrize("parent_does", ["del view", "os.execvp('sleep', ['sleep', '60'])"])
def test_an_inherited_view_lasts_until_the_child_execs(job, family, directory, parent_does):
    parent, child = family
    weights = job.weights("policy")
    parent.start(parent_does)
    eventually(lambda: not parent.is_busy() or len(job.status()["clients"]) == 1)
    for value in range(2, 8):
        weights.publish(model(value))
    os.kill(child, signal.SIGUSR1)
    eventually(lambda: "sleep" in os.readlink(f"/proc/{child}/exe"))
    assert (directory / "report").read_text() == "1"
    eventually(
        lambda: weights.publish(model(9, 10)) and job.status()["things"][1]["bytes"] <= 28672 + 2 * 4096
    )


def test_a_client_that_closes_its_descriptors_is_not_taken_for_dead(job, remote):
    weights = job.weights("policy")
    weights.publish(model(1))
    client = remote(weights=weights)
    client.run("view = weights.view(); os.closerange(3, 1000)")
    for value in range(2, 8):
        weights.publish(model(value))
    assert client.run("value_of(view)") == 1 and len(job.status()["clients"]) == 2


def test_a_first_write_imports_nothing_that_a_fork_could_interrupt(job, remote):
    writer = remote(table=job.table("replay", capacity=50))
    writer.run("import sys; before = set(sys.modules); table.extend(rows(1, 0, 5))")
    assert writer.run("[name for name in set(sys.modules) - before if name.startswith('rlshm')]") == []
