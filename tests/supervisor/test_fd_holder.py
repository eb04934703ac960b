"""The fd holder, the socket and the default state directory."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import restricted
from processes import COMMAND, Service, command, eventually, has_ended
from rows import blob, contents, is_blob, model, rows, value_of

import rlshm


def filled():
    job = rlshm.attach("test")
    job.table("replay", 100).extend(rows(1, 0, 50))
    job.weights("policy").publish(model(1))
    return job


def test_the_fd_holder_and_the_supervisor_can_die_in_turn_with_no_disk(start_service):
    service, job = start_service(), filled()
    before, identity = contents(job), service.status()["id"]
    for _ in range(3):
        service.kill_fd_holder()
        service.crash()
        assert contents(job) == contents(rlshm.attach("test")) == before
    assert service.status()["id"] == identity
    pid = service.pid
    service.stop()
    assert has_ended(pid) and not os.path.exists(service.socket)


def test_a_private_supervisor_whose_fd_holder_was_killed_still_ends_at_close():
    with rlshm.serve() as private:
        job, status = filled(), rlshm.status()
        os.kill(status["keeper_pid"], signal.SIGKILL)
        eventually(lambda: rlshm.status()["keeper_pid"] == status["pid"])
        assert len(job.table("replay")) == 50
        pid = private.pid
    eventually(lambda: has_ended(pid) and has_ended(status["pid"]))


def test_all_that_was_made_beside_a_stopped_fd_holder_outlives_the_supervisor(start_service):
    service, job = start_service(), rlshm.attach("test")
    service.fd_holder.send_signal(signal.SIGSTOP)
    for number in range(700):
        job.table(str(number), 10, timeout=10).append({"x": number})
    for number in range(0, 700, 2):
        job.remove(str(number))
    service.crash()
    service.come_back()
    assert [job.table(str(n)).read(0)["x"] for n in range(1, 700, 2)] == list(range(1, 700, 2))
    assert len(job.status()["things"]) == 350


def test_no_call_uses_memory_that_no_supervisor_will_take_over(boot, remote):
    service, job = boot(), filled()
    job.shared("tree", like=model(1))
    job.checkpoint()
    table, weights, waiting = job.table("replay"), job.weights("policy"), remote(job=job)
    waiting.run("empty = job.table('replay')")
    waiting.start("len(empty.sample_slices(1, 20, timeout=50).ids)")
    writer = table.writer(envs=1)
    service.kill()
    for call in lambda: table.extend(rows(1, 50, 1), timeout=0), lambda: table.sample(1, timeout=0):
        with pytest.raises(rlshm.SupervisorGone):
            call()
    boot()
    new = rlshm.attach("test")
    new.weights("policy").publish(model(2))
    own = model(0)
    assert weights.pull(own, newer_than=1) == 2 and value_of(own) == 2
    assert writer.append(rows(2, 0, 1))[0] in new.table("replay").ids()
    long_episode = rows(3, 0, 20)
    long_episode["next"]["done"][:] = False
    new.table("replay").extend(long_episode)
    assert waiting.result() == 1


def test_a_client_is_told_when_its_job_has_come_back_from_disk(boot, caplog):
    service, job = boot(), filled()
    job.checkpoint()
    service.kill()
    boot()
    job.put("key", 1)
    assert "has only what was saved on disk" in caplog.text


def test_a_deleted_socket_comes_back_with_its_directory_and_outlives_a_restart(directory, monkeypatch):
    (folder := directory / "sockets").mkdir()
    monkeypatch.setenv("RLSHM_SOCKET", str(folder / "socket"))
    service = Service(folder / "socket")
    try:
        job = filled()
        for remove in (folder / "socket").unlink, lambda: shutil.rmtree(folder):
            remove()
            eventually((folder / "socket").exists)
            assert contents(rlshm.attach("test")) == contents(job)
            service.crash()
            assert job.weights("policy").publish(model(2), timeout=10)
    finally:
        service.stop()


def test_an_fd_holder_leaves_the_socket_of_a_newer_supervisor(start_service):
    old = start_service()
    os.kill(pid := old.pid, signal.SIGSTOP)
    os.unlink(old.socket)
    new = start_service()
    os.kill(pid, signal.SIGCONT)
    assert old.stop() == 0 and new.pid != pid


def test_with_no_flags_each_socket_keeps_its_jobs_across_a_stop(start_service, directory, monkeypatch):
    monkeypatch.setenv("RLSHM_STATE_DIR", "")
    monkeypatch.setenv("XDG_STATE_HOME", str(directory / "home"))
    service = start_service()
    filled().put("key", blob(1, 100))
    where = Path(service.status()["state_dir"])
    assert "already listens" in command("serve").stderr
    assert service.stop() == 0 and where.is_relative_to(directory / "home")
    assert os.uname().nodename.split(".")[0].split("_")[0] in where.name

    other = subprocess.Popen([COMMAND, "serve", "--socket", directory / "other"])
    eventually((directory / "other").exists)
    assert rlshm.jobs(directory / "other") == []
    other.terminate()
    assert other.wait(30) == 0
    (directory / "link").symlink_to(directory)
    start_service("--socket", directory / "link" / "socket")
    assert is_blob(rlshm.attach("test", mode="open").get("key"), 1)


def test_an_unusable_default_names_the_way_out(start_service, directory, monkeypatch):
    (directory / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(directory / "file"))
    refused = command("serve")
    assert refused.returncode == 1 and "--state-dir none" in refused.stderr
    assert start_service("--state-dir", "none").status()["state_dir"] is None
    with rlshm.serve():
        assert rlshm.status()["state_dir"] is None


def test_a_tilde_is_a_home_in_each_path(start_service, directory, monkeypatch):
    monkeypatch.setenv("HOME", str(directory))
    assert start_service("--state-dir=~/kept").status()["state_dir"] == str(directory / "kept")
    assert rlshm.attach("test", socket="~/socket").handle == f"rlshm:{directory}/socket#test"
    assert "home directory that is not known" in command("serve", "--state-dir=~nobody-here/x").stderr


@pytest.mark.unsanitized
def test_a_kernel_that_cannot_populate_a_mapping_serves_all_the_same(start_service):
    start_service(preexec_fn=restricted.refuse_populate)
    table = rlshm.attach("test").table("replay", 100_000)
    table.extend(rows(1, 0, 100_000))
    assert len(table) == 100_000
