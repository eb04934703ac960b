"""Each limit of docs/limits.md that no other test reaches: there is room up to it, and a refusal past it."""

import itertools
import resource

import numpy as np
import pytest
from rows import row

import rlshm


@pytest.fixture(autouse=True)
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("needs a hard limit of 4,096 open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def count_until_refused(make):
    made = []
    with pytest.raises(rlshm.NoSpace, match="already has"):
        for number in itertools.count():
            made.append(make(str(number)))
    return len(made)


def test_attachments(service):
    assert count_until_refused(lambda _: rlshm.attach("test", timeout=10)) in (
        1023,
        1024,
    )  # a status may linger


def test_jobs(service):
    assert count_until_refused(lambda name: rlshm.attach(name, timeout=10).close()) == 1024


def test_resources(job):
    assert count_until_refused(lambda name: job.table(name, 5, timeout=10).close()) == 4096


def test_marks(job):
    queue = job.queue("rollouts")
    first = queue.mark()
    assert count_until_refused(lambda _: queue.mark()) == 4095
    queue.release(first)
    assert queue.mark() > first


def test_writers(job):
    table, one = job.table("replay", 5, like={"x": 0}), {"x": np.zeros(1, int)}

    def writer(_):
        (made := table.writer(1)).append(one, timeout=10)
        return made

    assert count_until_refused(writer) == 4096


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda job, n: job.table(str(n), 5).append({str(i): 0 for i in range(n)}), 256),
        (lambda job, n: job.table(str(n), 5).append({"x": np.zeros((1,) * n)}), 10),
        (lambda job, n: job.put("array", np.zeros((1,) * n)), 12),
        (lambda job, n: job.put("k" * n, 1), 1024),
        (lambda job, n: job.put("tree", {"k" * n: 1}), 1024),
        (lambda job, n: job.put("tree", [None] * (n - 1)), 1 << 20),
        (lambda job, n: job.weights("w" * n), 200),
        (lambda job, n: job.table("replay", 5).writer(n), 1 << 20),
        (lambda job, n: job.queue(str(n), group_size=n), 4096),
        (lambda job, n: job.group(str(n), 0, n), 512),
        (lambda job, n: job.table(str(n), 5, frame_stack={"x": n}).append({"x": np.zeros((n, 1))}), 256),
    ],
)
def test_a_size(job, call, most):
    call(job, most)
    with pytest.raises((rlshm.SchemaError, rlshm.NoSpace), match=str(most)):
        call(job, most + 1)


def test_sizes_that_no_machine_could_hold_are_refused_before_any_work(job):
    table = job.table("replay", 5)
    table.append(row(1, 0))
    for call in (
        lambda: job.table("vast", 1 << 32),
        lambda: table.sample(1 << 31),
        lambda: table.sample(1, n_step=65_537, reward="payload"),
        lambda: job.put("vast", np.broadcast_to(np.uint8(0), [(4 << 40) + 1])),
        lambda: job.table("wide", 1).append({"x": np.broadcast_to(np.uint8(0), [(16 << 30) + 1])}),
    ):
        with pytest.raises((rlshm.SchemaError, rlshm.NoSpace)):
            call()
