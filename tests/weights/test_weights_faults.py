"""Whole data and no hostages, for weights: publishers and readers killed, and stopped and resumed."""

import random
import time

import pytest
from processes import eventually
from rows import model, value_of

BEFORE_COMMIT = [("request.pushed", 0), ("weights.granted", 0), ("object.writing", 0), ("weights.filled", 0)]


@pytest.fixture
def weights(job):
    published = job.weights("policy")
    published.publish(model(1))
    return published


def buffers(job):
    return job.status()["things"][0]["buffers"]


@pytest.mark.parametrize(("point", "skip"), [*BEFORE_COMMIT, ("weights.committed", 0)])
def test_a_killed_publisher_leaves_a_whole_version_and_no_buffer(job, weights, remote, point, skip):
    for _ in range(3):
        remote(faults=True, weights=weights).die_at(point, "weights.publish(model(2))", skip)
    view = weights.view()
    assert (view.version, value_of(view)) == ((4, 2) if point == "weights.committed" else (1, 1))
    assert buffers(job) <= 2
    assert weights.publish(model(3)) == view.version + 1


@pytest.mark.parametrize(("point", "skip"), BEFORE_COMMIT)
def test_a_stopped_publisher_delays_nobody_and_its_version_comes_last(weights, remote, point, skip):
    publisher = remote(faults=True, weights=weights)
    publisher.stop_at(point, "weights.publish(model(-1))", skip)
    views = []
    for value in range(2, 8):
        assert weights.publish(model(value), timeout=5) == value
        views.append(weights.view())
    publisher.resume()
    assert publisher.result() == 8 and value_of(weights.view()) == -1
    assert [value_of(view) for view in views] == list(range(2, 8))


@pytest.mark.parametrize(("point", "version"), [("weights.chosen", 6), ("weights.pinned", 1)])
@pytest.mark.parametrize(
    "read", ["weights.pull(state := model(0)), value_of(state)", "(v := weights.view()).version, value_of(v)"]
)
def test_a_reader_resumed_after_its_buffer_could_be_reused_gets_a_whole_version(
    weights, remote, point, version, read
):
    reader = remote(faults=True, weights=weights)
    reader.stop_at(point, read)
    for value in range(2, 7):
        weights.publish(model(value), timeout=5)
    reader.resume()
    assert reader.result() == (version, version)


def test_a_dead_readers_versions_are_freed(job, weights, remote):
    reader = remote(weights=weights, views=[])
    for value in range(2, 10):
        reader.run("views.append(weights.view())")
        weights.publish(model(value))
    assert buffers(job) == 9
    reader.kill()
    assert buffers(job) == 2


def test_publishers_and_readers_killed_and_stopped_at_random_times(job, weights, remote):
    size, chance = 400_000, random.Random(1)
    weights.publish(model(0, size))
    forever = {
        "publisher": "states = model(number, size), model(-number, size)\n"
        "while True: [weights.publish(s) for s in states]",
        "reader": "state = model(0, size)\n"
        "while True: weights.pull(state), value_of(state), value_of(weights.view())",
    }

    def new(role, number):
        process = remote(weights=weights, size=size, number=number)
        process.start(forever[role])
        return role, process

    running, state, seen = [new("publisher", 1), new("publisher", 2), new("reader", 0)], model(0, size), [0]
    for number in range(3, 18):
        for _ in range(5):
            _, stopped = chance.choice(running)
            stopped.stop()
            weights.wait(seen[-1] + 2, timeout=20)
            seen.append(weights.pull(state))
            value_of(state)
            stopped.resume()
            time.sleep(chance.random() / 200)
        role, victim = running.pop(chance.randrange(3))
        assert victim.is_busy(), victim.result()
        victim.kill()
        running.append(new(role, number))
    for _, process in running:
        assert process.is_busy(), process.result()
        process.kill()
    assert seen == sorted(set(seen))
    weights.pull(state)
    eventually(lambda: buffers(job) <= 2)
