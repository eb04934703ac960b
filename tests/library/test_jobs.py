"""Jobs, handles, private supervisors, waiting and threads."""

import json
import logging
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import command, eventually, has_ended
from rows import assert_whole, assert_whole_slices, model, row, rows, value_of

import rlshm


def test_a_job_is_opened_or_created_by_name(service):
    with pytest.raises(rlshm.NotFound):
        rlshm.attach("run-7", mode="open")
    assert not rlshm.attach("run-7", mode="new").resumed
    assert rlshm.attach("run-7").resumed and rlshm.attach("run-7", mode="open").resumed
    with pytest.raises(rlshm.SchemaError, match="exists"):
        rlshm.attach("run-7", mode="new")
    assert not rlshm.attach("other").resumed
    assert rlshm.jobs() == ["other", "run-7"]


def test_a_destroyed_job_attaches_empty(job, remote):
    table = job.table("replay", capacity=10)
    table.append(row(1, 0))
    waiting = remote(weights=job.weights("policy"))
    waiting.start("weights.wait(1)")
    job.destroy(force=True)
    for call in (lambda: table.append(row(1, 1)), lambda: job.table("replay", 5), waiting.result):
        with pytest.raises(rlshm.NotFound, match="destroyed"):
            call()
    again = rlshm.attach("test")
    assert not again.resumed and again.status()["things"] == [] and again.status()["memory_bytes"] == 0
    assert len(rlshm.open(again.table("replay", capacity=5).handle)) == 0


def test_an_object_follows_its_name_across_a_removal(job):
    table = job.table("replay", capacity=10)
    table.extend(rows(1, 0, 3))
    rlshm.attach("test").remove("replay")
    for call in (lambda: table.sample(1), lambda: job.remove("replay"), lambda: rlshm.open(table.handle)):
        with pytest.raises(rlshm.NotFound):
            call()
    job.table("replay", capacity=10)
    assert table.append(row(1, 3)) == 0
    job.remove("replay")
    job.table("replay", capacity=10, like={"other": 0})
    with pytest.raises(rlshm.SchemaError):
        table.append(row(1, 4))


def test_handles_open_and_pickle_with_their_options(service, remote):
    job = rlshm.attach("run 7", framework="torch")
    table, weights = job.table('../rollouts/"é"', capacity=10), job.weights("policy")
    table.append(row(1, 0))
    assert job.handle == f"rlshm:{service.socket}#run 7" and weights.handle == f"{job.handle}/policy"
    for resource in (job, table, weights):
        again = pickle.loads(pickle.dumps(resource))
        assert (type(again), again.handle, again.framework) == (type(resource), resource.handle, "torch")
    assert isinstance(pickle.loads(pickle.dumps(table)).sample(1).ids, torch.Tensor)
    assert len(job.status()["clients"]) == 1
    reader = remote(table=rlshm.open(table.handle + "\n", read_only=True))
    assert reader.run("len(table)") == 1
    with pytest.raises(rlshm.Denied):
        reader.run("table.append(row(1, 1))")


def test_closing_detaches(job):
    with rlshm.attach("test") as second, second.table("replay", capacity=10) as table:
        assert [client["pid"] for client in job.status()["clients"]] == [os.getpid()] * 2
    assert len(job.status()["clients"]) == 1
    with pytest.raises(rlshm.Error, match="closed"):
        table.sample(1)


def test_serve_sets_the_socket_and_cleans_up(monkeypatch, remote):
    monkeypatch.setenv("RLSHM_SOCKET", "/outer")
    with rlshm.serve(memory="8 mb") as supervisor:
        pid = supervisor.pid
        assert remote().run("rlshm.attach('child').name") == "child"
        assert rlshm.jobs() == ["child"] and rlshm.status()["budget_bytes"] == 8 << 20
    assert os.environ["RLSHM_SOCKET"] == "/outer"
    assert has_ended(pid) and not Path(supervisor.socket).parent.exists()


def test_serve_reports_why_it_cannot_start(directory):
    (directory / "file").touch()
    with pytest.raises(rlshm.SchemaError, match='"lots" is not a size'):
        rlshm.serve(memory="lots")
    with pytest.raises(rlshm.Error, match="state directory"):
        rlshm.serve(state_dir=directory / "file")


def test_a_private_supervisor_ends_with_its_caller_and_not_with_the_callers_thread(remote):
    caller = remote()
    caller.run(
        "import threading; thread = threading.Thread(target=rlshm.serve); thread.start(); thread.join()"
    )
    pid, socket = caller.run("time.sleep(0.2) or rlshm.status()['pid'], os.environ['RLSHM_SOCKET']")
    caller.kill()
    eventually(lambda: has_ended(pid) and not Path(socket).parent.exists())


def test_the_status_command(job):
    job.table("replay", capacity=10).extend(rows(1, 0, 4))
    job.weights("policy").publish(model(1))
    text = command("status").stdout
    assert f"clients: {os.getpid()}" in text and "4 of 10 rows" in text and "version 1" in text
    assert json.loads(command("status", "--json").stdout)["jobs"] == [job.status()]


def test_the_command_explains_its_refusals(service, directory):
    (directory / "notes").write_text("precious")
    for arguments, status, words in [
        (["serve"], 1, "already listens"),
        (["serve", "--socket", directory / "notes"], 1, "is not a socket"),
        (["serve", "--memory", "8 gigs"], 1, "is not a size"),
        (["status", "--socket", directory / "absent"], 1, "no supervisor listens"),
        (["status", "extra"], 2, "usage: rlshm status"),
        (["sreve"], 2, "usage: rlshm COMMAND"),
    ]:
        result = command(*arguments)
        assert result.returncode == status and words in result.stderr
    assert (directory / "notes").read_text() == "precious" and rlshm.jobs() == []


@pytest.mark.parametrize(
    "wait",
    ["job.table('absent')", "job.table('empty', 5, like=row(1, 0)).sample(1)", "job.weights('w').wait(1)"],
)
def test_ctrl_c_ends_a_wait(job, remote, wait):
    process = remote(job=job)
    process.start(wait)
    assert process.is_busy(0.3)
    process.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        process.result()
    assert process.run("job.status()['name']") == "test"


def test_a_signal_handler_may_call_in_during_a_wait(job, remote):
    process = remote(job=job)
    process.run(
        "import signal; signal.signal(signal.SIGALRM, lambda *_: job.table('late', 5).append(row(1, 0)))"
    )
    assert process.run("signal.setitimer(0, 0.1) and job.table('late').sample(1).ids.tolist()") == [0]


def test_a_long_wait_is_logged_once_and_lets_other_threads_run(job, caplog):
    weights = job.weights("policy")
    threading.Timer(10.8, weights.publish, [model(1)]).start()
    with caplog.at_level(logging.WARNING, "rlshm"):
        assert weights.wait(1) == 1
    assert caplog.messages == ['still waiting for version 1 of weights "policy"']


def test_threads_share_objects(job):
    table, weights = job.table("replay", capacity=500), job.weights("policy")

    def work(number):
        own = job.table("replay")
        for step in range(60):
            own.extend(rows(number, step * 14, 14, width=4000))
            assert_whole(table.sample(16))
            assert_whole_slices(table.sample_slices(2, 3))
            weights.publish(model(number, 50_000))
            weights.pull(state := model(0, 50_000))
            assert value_of(state) in range(4) and job.status()["name"] == "test"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert weights.version == 240


def test_a_pickle_whose_name_has_gone_to_another_kind_is_refused(job):
    pickled = pickle.dumps(job.table("name", 5))
    job.remove("name")
    job.weights("name")
    with pytest.raises(rlshm.SchemaError):
        pickle.loads(pickled)
