"""Damage is detected and named, and a failing disk costs neither a checkpoint nor the live job."""

import errno
import os
import random
import re

import pytest
from harm import flip, newest_checkpoint
from processes import command, eventually
from rows import contents, model, rows

import rlshm


def newer_format(path):
    with open(path, "r+b") as file:
        file.seek(8)
        file.write((3).to_bytes(4, "little"))


DAMAGE = {
    "flipped chunk": ("chunk", lambda path: flip(path, 5000), r"the checksum at byte \d+ is wrong"),
    "truncated chunk": ("chunk", lambda path: os.truncate(path, 4096), "truncated"),
    "missing chunk": ("chunk", os.unlink, "is missing"),
    "flipped manifest head": ("manifest", lambda path: flip(path, 300), "checksum of its head"),
    "flipped manifest body": ("manifest", lambda path: flip(path, 600), "checksum of its entries"),
    "truncated manifest": ("manifest", lambda path: os.truncate(path, 700), "truncated"),
    "empty manifest": ("manifest", lambda path: os.truncate(path, 0), "truncated"),
    "missing manifest": ("manifest", os.unlink, "is missing"),
    "newer format": ("manifest", newer_format, "format 3, which is newer"),
}


def change(job, number):
    job.table("replay", capacity=1000).extend(rows(number, 0, 1000))
    job.weights("policy").publish(model(number))
    return contents(job)


@pytest.fixture(params=DAMAGE)
def damaged(request, boot, state):
    """A job whose newest checkpoint is damaged, what the one before holds, and the error to expect."""
    service, job = boot(), rlshm.attach("test")
    earlier = change(job, 1)
    job.checkpoint("earlier")
    change(job, 2)
    job.checkpoint("newest")
    target, harm, cause = DAMAGE[request.param]
    path = min(newest_checkpoint(state).glob(f"*{target}"))
    harm(path)
    return service, job, earlier, f"{re.escape(str(path))}.*{cause}"


def test_damage_is_named_and_the_live_job_goes_on(damaged, state):
    _, job, earlier, error = damaged
    live = contents(job)
    with pytest.raises(rlshm.Corrupt, match=error):
        job.restore("newest")
    assert contents(job) == live and job.status()["memory_bytes"] < 220_000
    verified = command("verify", state)
    assert verified.returncode == 1 and re.search(f"DAMAGED  (newest: )?{error}", verified.stdout)
    assert "whole    job test, checkpoint earlier" in verified.stdout

    job.restore(job.checkpoint("after"))  # which must not lean on the damaged files
    assert contents(job) == live
    job.restore("earlier")
    assert contents(job) == earlier


def test_a_damaged_newest_checkpoint_is_neither_passed_over_nor_replaced(damaged, boot, state):
    service, job, earlier, error = damaged
    job.close()
    service.kill()
    before = sorted(state.rglob("*"))
    service = boot("--checkpoint-every", "0.01s", "--unload-after", "0.01s")
    for options in ({}, {"read_only": True}, {}):
        with pytest.raises(rlshm.Corrupt, match=f"{error}.*rlshm restore"):
            rlshm.attach("test", **options)
    with pytest.raises(rlshm.Corrupt):
        rlshm.attach("test", defer_load=True).table("replay", capacity=1000)
    service.stop()
    assert sorted(state.rglob("*")) == before

    boot()
    assert command("restore", "test", "earlier").returncode == 0
    assert contents(rlshm.attach("test")) == earlier


def test_any_flipped_byte_is_found(boot, state):
    boot()
    job, chance = rlshm.attach("test"), random.Random(1)
    change(job, 1)
    job.checkpoint("first")
    for path in state.glob("jobs/*/checkpoint-*/*"):
        size = path.stat().st_size
        for offset in [*range(0, 24, 3), size - 1, *chance.sample(range(size), 25)]:
            flip(path, offset)
            with pytest.raises(rlshm.Corrupt, match=path.name):
                job.restore("first")
            flip(path, offset)
    job.restore("first")


def test_a_checkpoint_after_a_lost_file_writes_it_again(boot, state):
    boot()
    job = rlshm.attach("test")
    expected = change(job, 1)
    job.checkpoint("first")
    for path in state.rglob("*.chunk"):
        path.unlink()
    job.restore(job.checkpoint("second"))
    assert contents(job) == expected


@pytest.mark.parametrize(
    ("call", "number", "kind"),
    [
        ("sync", errno.EIO, rlshm.Error),
        ("write", errno.EIO, rlshm.Error),
        ("write", errno.ENOSPC, rlshm.NoSpace),
        ("allocate", errno.ENOSPC, rlshm.NoSpace),
        ("create", errno.ENOSPC, rlshm.NoSpace),
        ("mkdir", errno.EDQUOT, rlshm.NoSpace),
        ("link", errno.ENOSPC, rlshm.NoSpace),
        ("rename", errno.EIO, rlshm.Error),
    ],
)
def test_each_call_of_a_checkpoint_can_fail(boot, state, tmp_path, monkeypatch, call, number, kind):
    monkeypatch.setenv("RLSHM_FILE_TRACE", str(tmp_path / "trace"))  # so that writes go through the layer too
    service, job = boot(faults=True), rlshm.attach("test")
    earlier = change(job, 1)
    job.checkpoint("earlier")
    for skip in range(100):
        job.table("replay").extend(rows(2, 0, 2000), timeout=10)  # so no hold was left behind
        service.faults.arm(f"io.{call}", number, skip)
        try:
            job.checkpoint("later")
            break
        except kind as error:
            assert re.search(f"{state}.*: {os.strerror(number)}", str(error)) and job.checkpoints() == [
                "earlier"
            ]
    # The last rename is of the file that names the newest checkpoint, which is then made anew.
    assert skip > 0 and service.faults.fired() == (call == "rename"), "a failure went unnoticed"
    assert max(state.glob("jobs/*/newest-*")).name[-8:] == newest_checkpoint(state).name[-8:]
    (service.faults.directory / f"io.{call}").unlink(missing_ok=True)
    live = contents(job)
    for name, expected in [("earlier", earlier), ("later", live)]:
        job.restore(name)
        assert contents(job) == expected
    assert not list(state.glob("jobs/*/partial-*"))


@pytest.mark.root("to mount a small disk")
def test_a_full_disk_shows_and_passes(small_disk, boot, state, capfd):
    small_disk("8M")
    service, job = boot("--checkpoint-every", "0.1s", "--unload-after", "0.1s"), rlshm.attach("test")
    earlier = change(job, 1)
    job.checkpoint("earlier")
    spilling = job.table("spilling", capacity=20_000, memory="512K")
    spilling.extend(rows(1, 0, 10))
    with pytest.raises(OSError, match="No space"):
        (state / "filler").write_bytes(bytes(9 << 20))

    with pytest.raises(rlshm.NoSpace, match=f"{state}.*No space left"):
        job.checkpoint("later")
    with pytest.raises(rlshm.NoSpace, match=f"its memory is full, and it cannot write {state}/spill"):
        spilling.extend(rows(1, 10, 10_000))
    assert "No space left" in eventually(lambda: job.status()["checkpoint_error"])
    assert "automatic checkpoint failed" in command("status").stdout
    assert "automatic checkpoint failed" in capfd.readouterr().err
    assert "replay" in contents(job) and service.status()["restarts"] == 0

    (state / "filler").unlink()
    eventually(lambda: not job.status()["checkpoint_error"] and not job.status()["things"][-1]["spill_error"])
    spilling.extend(rows(2, 0, 10_000))
    job.restore("earlier")
    assert contents(job) == earlier


def test_a_job_that_cannot_be_saved_stays_loaded_and_fails_the_stop(boot):
    service = boot("--unload-after", "0.05s", "--checkpoint-every", "1h", faults=True)
    service.faults.arm("io.sync", errno.EIO)
    change(rlshm.attach("test"), 1)
    assert "Input/output error" in eventually(lambda: service.status()["jobs"][0]["checkpoint_error"])
    assert service.status()["unloaded_jobs"] == []
    service.faults.arm("io.sync", errno.EIO)
    assert service.stop() == 1
