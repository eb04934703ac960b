"""The supervisor can die."""

import os
import random
import signal
import time

import pytest
from processes import eventually, has_ended, open_files
from rows import assert_whole, model, row, rows, stored, value_of

import rlshm


@pytest.fixture
def service(start_service):
    return start_service("--memory", "1G", faults=True)


def test_tables_work_while_it_is_down_and_other_calls_wait(service, job, remote):
    table, weights = job.table("replay", capacity=100, like=row(1, 0)), job.weights("policy")
    weights.publish(model(1))
    view, publisher, newcomer = weights.view(), remote(weights=weights), remote()
    service.go_down()

    table.extend(rows(1, 0, 500), timeout=0)
    table.writer(envs=2).append(rows(2, 0, 2), timeout=0)
    assert_whole(table.sample(50, timeout=0))
    assert len(table) == 100 and weights.version == weights.pull(model(0), timeout=0) == 1
    with pytest.raises(rlshm.SupervisorGone):
        job.status(timeout=0.1)
    publisher.start("[weights.publish(model(value)) for value in (2, 3, 4)]")
    newcomer.start("len(rlshm.open(handle))", handle=table.handle)
    assert publisher.is_busy(0.3) and newcomer.is_busy()

    service.come_back()
    assert publisher.result() == [2, 3, 4] and newcomer.result() == 100
    assert value_of(view) == 1  # its pin was counted before anything was granted
    assert service.status()["restarts"] == 1 and len(stored(job.table("replay")).ids) == 100


def test_a_writer_that_died_meanwhile_is_reaped_even_if_the_reaper_dies_too(service, job, remote):
    table = job.table("replay", capacity=2048, like=row(1, 0))
    writer = remote(faults=True, table=table)
    service.go_down()
    writer.die_at("table.filling", "table.extend(rows(2, 0, 8))")
    service.faults.arm("supervisor.reaping", signal.SIGKILL, skip=3)
    service.come_back()
    assert len(job.status()["clients"]) == 1 and service.faults.fired()
    ids = table.extend(rows(1, 0, 5000))
    assert ids[-1] - ids[0] == 4999


def scenario():
    """Every request that changes something, each of which must take effect exactly once."""
    job = rlshm.attach("scenario", mode="new")
    assert not job.resumed
    small, large = job.table("small", capacity=10), job.table("large", capacity=100_000, like=row(1, 0))
    assert small.append(row(1, 0)) == large.append(row(1, 0)) == 0
    weights = job.weights("policy")
    for value in (1, 2, 3):
        assert weights.publish(model(value, 200_000)) == value == value_of(weights.view())
    job.remove("large")
    assert [resource["name"] for resource in job.status()["things"]] == ["small", "policy"]
    assert len(stored(job.table("small")).ids) == 1
    job.destroy()


@pytest.mark.parametrize(
    "point",
    [
        "job_created",
        "admitted",
        "resource_added",
        "fd_stored",
        "segment_added",
        "granted",
        "committed",
        "retiring",
        "removing",
        "destroying",
        "served",
    ],
)
def test_it_can_die_at_each_step_of_each_request(service, point):
    scenario()

    def files():
        time.sleep(0.05)
        return open_files(service.fd_holder.pid), open_files(service.pid)

    settled = eventually(lambda: (first := files()) == files() and first)
    for skip in range(100):
        service.faults.arm(f"supervisor.{point}", signal.SIGKILL, skip)
        scenario()
        if not service.faults.fired():
            break
    (service.faults.directory / f"supervisor.{point}").unlink()
    status = service.status()
    assert status["restarts"] == skip > 0 and (status["jobs"], status["memory_bytes"]) == ([], 0)
    eventually(lambda: all(now <= before for now, before in zip(files(), settled, strict=True)))


def test_it_can_die_at_random_times(service, job, remote):
    table, weights, chance = job.table("replay", capacity=1000), job.weights("policy"), random.Random(1)
    publisher, reader = remote(weights=weights, job=job), remote(weights=weights, table=table)
    publisher.start(
        "version = 0\n"
        "while not job.weights('stop').version:\n"
        "    version += 1\n"
        "    assert weights.publish(model(version)) == version\n"
        "    job.table('passing', 50_000).append(row(1, 0)); job.remove('passing')"
    )
    reader.start(
        "while True: view = weights.view(); table.append(row(1, 0)); assert value_of(view) == view.version"
    )
    for crashes in range(40):
        eventually(lambda least=crashes // 3: weights.version >= least)
        time.sleep(chance.random() / 30)
        service.crash()
    job.weights("stop").publish({})
    publisher.result()
    assert reader.is_busy(), reader.result()
    assert weights.version == publisher.run("version") > 10 and service.status()["restarts"] == 40


def test_a_stopped_supervisor_is_a_timeout_and_the_call_can_be_made_again(service, job):
    weights, pid = job.weights("policy"), service.pid
    os.kill(pid, signal.SIGSTOP)
    for _ in range(2):
        with pytest.raises(rlshm.Timeout):
            weights.publish(model(1), timeout=0.1)
    os.kill(pid, signal.SIGCONT)
    assert weights.publish(model(2)) == 1 and value_of(weights.view()) == 2


def test_a_supervisor_told_to_stop_is_started_again_with_its_streams(service, job):
    table, pid = job.table("replay", capacity=100), service.pid
    table.extend(rows(1, 0, 3))
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: has_ended(pid))
    table.extend(rows(1, 3, 3))
    assert table.sample_slices(1, 6, timeout=5).ids.tolist() == [[0, 1, 2, 3, 4, 5]]


def test_after_a_full_stop_nothing_is_written_into_the_void(service, start_service, job):
    table = job.table("replay", capacity=100)
    table.append(row(1, 0))
    assert service.stop() == 0 and not os.path.exists(service.socket)
    with pytest.raises(rlshm.SupervisorGone):
        table.append(row(1, 1), timeout=0.1)
    start_service()
    with pytest.raises(rlshm.NotFound):
        table.append(row(1, 1))
    fresh = rlshm.attach("test").table("replay", capacity=100)
    with pytest.raises(rlshm.NotFound, match="another run"):
        table.append(row(1, 1))
    assert len(fresh) == 0


def test_a_dead_supervisors_socket_can_be_used_again(start_service):
    service = start_service()
    pid = service.pid
    service.kill()
    assert start_service().pid != pid


@pytest.mark.unsanitized
def test_a_call_without_a_timeout_gives_up_after_thirty_seconds(service, job):
    weights = job.weights("policy")
    service.go_down()
    with pytest.raises(rlshm.SupervisorGone, match=r"has not answered for 30\.\d s"):
        weights.wait(1)
