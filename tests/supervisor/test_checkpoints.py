"""Taking, listing, restoring and deleting checkpoints, and those that the supervisor takes by itself."""

import json
import os
import pty
import signal
import subprocess
import time

import pytest
from processes import COMMAND, command, eventually
from rows import assert_whole_slices, contents, model, row, rows, stored, value_of

import rlshm


@pytest.fixture
def service(boot):
    return boot()


def fill(job, first=0, count=3000):
    job.table("replay", capacity=2000).extend(rows(1, first, count))
    job.weights("policy").publish(model(first + count, 100_000))
    return contents(job)


def files_of(state):
    return {path.stat().st_ino: path.stat().st_size for path in state.rglob("*") if path.is_file()}


def test_restore_brings_back_every_resource_as_it_was(job):
    job.table("no fields", capacity=7, episode_end=())
    job.table("no rows", capacity=8, like=row(1, 0))
    job.table("file", capacity=50, backing="file").extend(rows(2, 0, 20, width=40_000))
    job.weights("no version")
    before, table = fill(job), job.table("replay")
    assert job.checkpoint("first") == "first"
    fill(job, 3000)
    job.remove("no rows")
    job.table("later", capacity=5)
    view = job.weights("policy").view()

    job.restore("first")
    assert contents(job) == before and value_of(view) == 6000
    assert_whole_slices(table.sample_slices(100, 7))
    assert table.append(row(1, 0)) == 3000 and job.weights("policy").publish(model(0)) == 2
    assert job.table("no fields", episode_end=()).append({"x": 1}) == 0


def test_names_and_deletion(job, state):
    fill(job)
    unnamed = job.checkpoint()
    for name in ("../a/b", "latest", "latest"):
        expected = fill(job, count=10)
        job.checkpoint(name)
    assert job.checkpoints() == [unnamed, "../a/b", "latest"] and len(list(state.rglob("manifest"))) == 3
    job.delete_checkpoint(unnamed)
    job.delete_checkpoint("../a/b")
    job.restore("latest")
    assert contents(job) == expected and job.checkpoints() == ["latest"]
    assert job.status()["disk_bytes"] == pytest.approx(sum(files_of(state).values()), abs=100)
    for call in (job.restore, job.delete_checkpoint):
        with pytest.raises(rlshm.NotFound, match='no checkpoint "absent"'):
            call("absent")
    for name in ("", "auto-7", "a\nb"):
        with pytest.raises(rlshm.SchemaError):
            job.checkpoint(name)


def test_only_what_is_new_is_written(job, state):
    table = job.table("replay", capacity=200_000)
    table.extend(rows(1, 0, 250_000))
    job.weights("policy").publish(model(1, 1_000_000))
    job.checkpoint("0")
    whole = sum(files_of(state).values())
    for step in range(1, 4):
        before = files_of(state)
        table.extend(rows(1, 248_000 + 2000 * step, 2000))
        job.checkpoint(str(step))
        assert sum(size for inode, size in files_of(state).items() if inode not in before) < whole / 100
    expected, before = contents(job), files_of(state)
    job.checkpoint("full", full=True)
    assert sum(files_of(state).values()) - sum(before.values()) > 0.99 * whole
    job.restore("3")
    assert contents(job) == expected


def test_frequent_checkpoints_do_not_pile_up_files(job, state):
    table = job.table("replay", capacity=50_000)
    for step in range(100):
        table.append(row(1, step))
        job.checkpoint("latest")
    assert len(list(state.rglob("*.chunk"))) <= 3
    job.restore("latest")
    assert stored(table).ids.tolist() == list(range(100))


def test_a_restored_job_does_not_reuse_the_chunks_of_the_future_it_left(job):
    table = job.table("replay", capacity=1000)
    table.extend(rows(1, 0, 100))
    job.checkpoint("fork")
    table.extend(rows(2, 0, 100))
    job.weights("policy").publish(model(2))
    job.checkpoint("one way")
    job.restore("fork")
    table.extend(rows(3, 0, 150))
    job.weights("policy").publish(model(3))
    expected = contents(job)
    job.restore(job.checkpoint("another"))
    assert contents(job) == expected


def test_without_waiting_it_is_the_instant_of_the_call(job):
    expected = fill(job)
    pending = job.checkpoint("step-1000", wait=False)
    fill(job, 3000)
    assert pending.result() == pending.result() == "step-1000"
    job.restore("step-1000")
    assert contents(job) == expected


def test_restore_is_refused_while_another_process_is_attached(job, remote):
    fill(job)
    job.checkpoint("first")
    live, other = fill(job, 3000), remote(job=job)
    with pytest.raises(rlshm.Denied, match=f"pid {other.pid}"):
        job.restore("first")
    assert contents(job) == live
    other.kill()
    job.restore("first")
    assert contents(job) != live


def test_a_restore_that_does_not_fit_leaves_the_job(boot):
    boot("--memory", "100M")
    job = rlshm.attach("test")
    job.table("replay", capacity=8000).append(row(1, 0, width=1000))
    job.checkpoint("first")
    with pytest.raises(rlshm.NoSpace, match="remove what it has first"):
        job.restore("first")
    assert len(job.table("replay")) == 1
    job.remove("replay")
    job.restore("first")
    assert len(job.table("replay")) == 1


def test_a_job_comes_back_from_its_newest_checkpoint_or_the_one_it_was_restored_to(boot):
    service, job = boot(), rlshm.attach("test")
    first = fill(job)
    job.checkpoint("first")
    second = fill(job, 3000)
    job.checkpoint("second")
    fill(job, 6000)
    service.kill()

    service = boot()
    assert (
        rlshm.jobs() == service.status()["unloaded_jobs"] == ["test"]
        and service.status()["memory_bytes"] == 0
    )
    with pytest.raises(rlshm.SchemaError, match="exists"):
        rlshm.attach("test", mode="new")
    job = rlshm.attach("test", mode="open")
    assert job.resumed and contents(job) == second
    job.restore("first")
    service.kill()
    boot()
    assert contents(rlshm.attach("test", read_only=True)) == first


def test_every_acknowledged_row_survives_stop_and_start_under_a_running_writer(boot, remote):
    service, table = boot(), rlshm.attach("test").table("replay", capacity=5_000_000, like={"serial": 0})
    writer = remote(table=table, stop=rlshm.attach("test").weights("stop"))
    writer.start(
        "count = 0\nwhile not stop.version: table.append({'serial': count}); count += 1; time.sleep(0)"
    )
    for _ in range(3):
        before = len(table)
        eventually(lambda: len(table) > before + 100)  # noqa: B023
        assert service.stop() == 0
        service = boot()
    rlshm.attach("test").weights("stop").publish({})
    writer.result()
    assert table.read(table.ids())["serial"].tolist() == list(range(writer.run("count")))


def test_the_timer_keeps_the_last_two_and_all_that_were_asked_for(boot):
    boot("--checkpoint-every", "0.05s")
    job = rlshm.attach("test")
    fill(job)
    job.checkpoint("mine")
    seen = set()
    eventually(lambda: seen.update(job.checkpoints()) or len(seen) > 6)
    names = eventually(lambda: len(names := job.checkpoints()) == 3 and names)
    assert names[0] == "mine" and all(name.startswith("auto-") for name in names[1:])


def test_an_idle_job_is_saved_once_and_unloaded(boot, state):
    service = boot("--unload-after", "0.3s", "--checkpoint-every", "0.1s")
    with rlshm.attach("test") as job:
        expected, handle = fill(job), job.table("replay").handle
        time.sleep(0.5)
        assert service.status()["unloaded_jobs"] == []
    eventually(lambda: service.status()["unloaded_jobs"] == ["test"])
    assert service.status()["memory_bytes"] == 0
    files = files_of(state)
    assert len(rlshm.open(handle, read_only=True)) == 2000
    assert contents(rlshm.attach("test", read_only=True)) == expected
    eventually(lambda: service.status()["unloaded_jobs"] == ["test"])
    assert files_of(state) == files  # reading changed nothing


def test_destroy_keeps_named_checkpoints_but_the_job_attaches_empty(boot, state):
    service = boot()
    expected = fill(rlshm.attach("kept"))
    rlshm.attach("kept").checkpoint("named")
    fill(rlshm.attach("gone"))
    service.stop()
    service = boot()
    for name in ("kept", "gone"):
        rlshm.attach(name).destroy()
    service.kill()

    boot()
    assert (
        rlshm.jobs() == []
        and len(list(state.rglob("manifest"))) == len(list((state / "jobs").iterdir())) == 1
    )
    job = rlshm.attach("kept")
    assert not job.resumed and contents(job) == {} and job.checkpoints() == ["named"]
    job.restore("named")
    assert contents(job) == expected


def test_a_private_supervisor_saves_its_jobs_when_it_ends(state):
    with rlshm.serve(state_dir=state, checkpoint_every="never", unload_after=3600):
        expected = fill(rlshm.attach("test"))
        with pytest.raises(rlshm.Denied, match="another supervisor is using it"):
            rlshm.serve(state_dir=state)
    with rlshm.serve(state_dir=state):
        assert contents(rlshm.attach("test")) == expected


def test_without_a_state_directory_the_disk_is_an_error(start_service):
    start_service()
    job = rlshm.attach("test")
    for call in (
        job.checkpoint,
        job.checkpoints,
        job.restore,
        lambda: job.table("replay", 10**6, memory="1M"),
    ):
        with pytest.raises(rlshm.SchemaError, match="--state-dir"):
            call()


def test_read_only_lists_but_does_not_change(job):
    job.checkpoint("first")
    reader = rlshm.attach("test", read_only=True)
    assert reader.checkpoints() == ["first"]
    for call in (reader.checkpoint, reader.restore, reader.delete_checkpoint):
        with pytest.raises(rlshm.Denied):
            call("first")


def test_the_commands(service, state):
    expected = fill(rlshm.attach("test"))
    assert command("checkpoint", "test", "first").stdout == "first\n"
    fill(rlshm.attach("test"), 3000)
    name = json.loads(command("checkpoint", "test", "--json", "--full").stdout)["checkpoint"]
    assert [line.split()[0] for line in command("checkpoint", "test", "--list").stdout.splitlines()] == [
        "first",
        name,
    ]
    assert command("restore", "test", "first").stdout == "restored first\n"
    assert contents(rlshm.attach("test")) == expected
    assert command("checkpoint", "test", name, "--delete").returncode == 0
    (verdict,) = json.loads(command("verify", state, "--json").stdout)
    assert (verdict["job"], verdict["name"], verdict["damage"]) == ("test", "first", None)
    assert command("verify", verdict["path"] + "/").stdout.startswith("whole")
    for arguments, words in [
        (["checkpoint", "typo"], 'no job "typo"'),
        (["restore", "test", "typo"], 'no checkpoint "typo"'),
        (["restore"], "usage"),
        (["verify", state / "spill"], "no checkpoint in"),
    ]:
        result = command(*arguments)
        assert result.returncode != 0 and words in result.stderr and "\r" not in result.stderr
    assert rlshm.jobs() == ["test"]


def test_a_terminal_gets_progress(boot):
    service = boot(faults=True)
    fill(rlshm.attach("test"))
    screen, terminal = pty.openpty()
    with service.faults.holding("checkpoint.copying", skip=1) as reached:
        process = subprocess.Popen([COMMAND, "checkpoint", "test"], stderr=terminal)
        reached()
        assert os.read(screen, 200).startswith(b"\rcheckpoint [")
    assert process.wait(30) == 0


def test_ctrl_c_ends_the_wait_and_leaves_no_checkpoint(boot, remote):
    service, job = boot(faults=True), rlshm.attach("test")
    caller = remote(job=job)
    fill(job)
    with service.faults.holding("checkpoint.copying") as reached:
        caller.start("job.checkpoint('first')")
        reached()
        caller.process.send_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            caller.result()
    assert job.checkpoint("second") == "second" and job.checkpoints() == ["second"]


@pytest.mark.parametrize("removed", ["checkpoint-*", "checkpoint-*/*.chunk"])
def test_an_unchanged_job_is_saved_again_if_its_checkpoint_has_gone(boot, state, removed):
    service = boot()
    expected = fill(rlshm.attach("test"))
    service.stop()
    service = boot()
    assert contents(rlshm.attach("test", read_only=True)) == expected
    subprocess.run(["rm", "-r", *state.glob(f"jobs/*/{removed}")], check=True)
    assert service.stop() == 0
    boot()
    assert contents(rlshm.attach("test")) == expected


def test_a_new_supervisor_waits_for_one_that_is_still_saving(boot, state, remote):
    service, rerun = boot(faults=True), remote(state=state)
    expected = fill(rlshm.attach("test"))
    with service.faults.holding("checkpoint.copying") as reached:
        service.fd_holder.terminate()
        reached()
        rerun.start("rlshm.serve(state) and contents(rlshm.attach('test'))")
        assert rerun.is_busy(0.6)
    assert rerun.result() == expected
    rerun.run("rlshm.attach('test').destroy()")


def test_a_copied_checkpoint_is_used_or_its_name_is_corrected(job, state):
    expected = fill(job)
    job.checkpoint("first")
    (original,) = state.glob("jobs/*/checkpoint-*")
    subprocess.run(["cp", "-r", original, original.with_name("checkpoint-2")], check=True)
    with pytest.raises(rlshm.Corrupt, match="must be named checkpoint-00000002"):
        job.restore()
    original.with_name("checkpoint-2").rename(original.with_name("checkpoint-00000002"))
    job.restore()
    assert contents(job) == expected
