"""Power is cut after each write and sync, and the job comes back as before the call or as after it."""

import random
import shutil

import pytest
from power import Disk, read_trace
from processes import command
from rows import contents, model, rows

import rlshm


def record_history(job, trace):
    """Each call as the trace's size at its start and its end, and what the job then comes back with."""
    history = []

    def change(number):
        job.table("replay", capacity=300).extend(rows(number, 0, 200))
        job.table("spilled", capacity=1500, memory="144K").extend(rows(number, 0, 100 * number))
        job.weights("policy").publish(model(number))

    def step(call, *arguments):
        began = trace.stat().st_size
        call(*arguments)
        history.append((began, trace.stat().st_size, {} if call == job.destroy else contents(job)))

    change(2)
    step(job.checkpoint, "first")
    change(1)
    step(job.checkpoint, "second")
    job.table("replay").extend(rows(3, 0, 10))
    step(job.checkpoint, "second")  # which deletes the one before
    step(job.restore, "first")
    step(job.destroy)
    return history


@pytest.mark.timeout(300)
@pytest.mark.parametrize("fate", ["keep", "drop", "tear"])
def test_the_old_or_the_new_checkpoint_loads_whole(boot, state, tmp_path, monkeypatch, fate):
    trace, after_cut, chance = tmp_path / "trace", tmp_path / "after", random.Random(1)
    state.mkdir()
    with monkeypatch.context() as traced:
        traced.setenv("RLSHM_FILE_TRACE", str(trace))
        service = boot(faults=True)
    history = record_history(rlshm.attach("test"), trace)
    service.kill()

    disk, outcomes = Disk(state.stat().st_ino), []
    for words, data, position in read_trace(trace):
        disk.apply(words, data)
        finished = [{}] + [expected for _, ended, expected in history if ended <= position]
        allowed = finished[-1:] + [expected for began, ended, expected in history if began < position < ended]
        disk.write_out(after_cut, fate, chance)
        verified = command("verify", after_cut)
        assert verified.returncode == 0 or "no checkpoint in" in verified.stderr, (words, verified.stderr)
        with rlshm.serve(state_dir=after_cut):
            outcomes.append(contents(rlshm.attach("test", read_only=True)) if rlshm.jobs() else {})
        assert outcomes[-1] in allowed, words
        shutil.rmtree(after_cut)
    assert len(outcomes) > 60 and all(expected in outcomes for _, _, expected in history)


def test_a_checkpoint_of_more_files_than_stay_open_is_synced_whole(boot, state, tmp_path, monkeypatch):
    trace, after_cut = tmp_path / "trace", tmp_path / "after"
    state.mkdir()
    with monkeypatch.context() as traced:
        traced.setenv("RLSHM_FILE_TRACE", str(trace))
        service = boot(faults=True)
    job = rlshm.attach("test")
    for number in range(140):
        job.table(f"table-{number}", capacity=10).extend(rows(number, 0, 10))
    job.checkpoint()
    expected = contents(job)
    service.kill()
    disk = Disk(state.stat().st_ino)
    for words, data, _ in read_trace(trace):
        disk.apply(words, data)
    disk.write_out(after_cut, "drop", random.Random(1))
    with rlshm.serve(state_dir=after_cut):
        assert contents(rlshm.attach("test", read_only=True)) == expected
