"""A disk that decays or loses files costs nothing that has a whole copy, and a salvage gets the rest."""

import contextlib
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from harm import file_with, flip, flip_text, newest_checkpoint
from processes import command, eventually
from rows import blob, contents, is_blob, model, rows, stored, value_of

import rlshm


def texts(queue):
    with queue.take(queue.stats()["ready"], timeout=5) as lease:
        return [group.samples[0] for group in lease.groups]


def fill_queue(job, name="rollouts", count=50):
    queue = job.queue(name, durable=True)
    for number in range(count):
        queue.put(f"{name} {number:03}")
    return queue


def journal_of(state, name="rollouts"):
    return file_with(state.glob("jobs/*/journal-*"), f"{name} 000".encode())


def chunks(state):
    return newest_checkpoint(state).glob("*.chunk")


def is_whole(state):
    return command("verify", state).returncode == 0


def marked(job):
    """Each kind, with a text by which its file is found."""
    text = np.frombuffer(b"in the table", np.uint8)
    job.table("texts", 10).append({"text": text})
    job.weights("marked").publish({"text": "in the weights"})
    job.put("key", "in the store")
    job.queue("queue").put("in the queue")
    return [f"in the {kind}".encode() for kind in ("table", "weights", "store", "queue")]


def check_marked(job):
    assert job.table("texts").read(0)["text"].tobytes() == b"in the table"
    assert job.weights("marked").view()["text"] == "in the weights" and job.get("key") == "in the store"
    assert texts(job.queue("queue")) == ["in the queue"]


@pytest.mark.parametrize("asks", [False, True], ids=["on the timer", "in place of the timer"])
def test_the_scrub_repairs_every_checkpoint_that_shares_a_decayed_file(boot, state, asks):
    boot("--checkpoint-every", "0.5s")
    job = rlshm.attach("test")
    markers = marked(job)
    job.checkpoint("best")
    (best,) = [each for each in state.glob("jobs/*/checkpoint-*") if not (each / "automatic").exists()]
    for text in markers:
        flip_text(file_with(best.glob("*.chunk"), text), text)
    eventually(lambda: (not asks or job.checkpoint("latest")) and is_whole(best))
    job.restore("best")
    check_marked(job)


@pytest.mark.parametrize("how", ["stop", "unload", "unchanged"])
def test_files_are_read_before_memory_is_given_up(boot, state, how):
    service = boot("--checkpoint-every", "never", "--unload-after", "0.1s")
    job = rlshm.attach("test")
    markers = marked(job)
    job.checkpoint()
    if how == "unchanged":
        service.stop()
        service, job = boot(), rlshm.attach("test", read_only=True)
        del markers[2:]  # objects and samples stay on the disk until they are used
    for text in markers:
        flip_text(file_with(chunks(state), text), text)
    job.close()
    if how == "unload":
        eventually(lambda: service.status()["unloaded_jobs"])
    else:
        assert service.stop() == 0
        boot()
    check_marked(rlshm.attach("test"))


def test_a_spilled_file_is_read_before_its_objects_leave_memory_again(start_service, state):
    start_service("--state-dir", state, "--memory", "32M")
    job = rlshm.attach("test")
    job.put("key", {"text": "in the store", "data": np.zeros(500_000)})
    job.restore(job.checkpoint())
    eventually(lambda: job.get("key") and job.status()["memory_bytes"] > 1_000_000)
    flip_text(file_with(state.glob("spill/*/*"), b"in the store"), b"in the store")
    job.table("large", 29_000, like={"x": np.zeros(1000, np.uint8)})
    assert min(resource["bytes"] for resource in job.status()["things"]) < 1_000_000
    assert job.get("key")["text"] == "in the store"


@pytest.mark.parametrize("harm", ["deleted", "flipped in a copy"])
def test_a_file_comes_back_from_another_checkpoint(boot, state, harm):
    service, job = boot(), rlshm.attach("test")
    markers = marked(job)
    job.checkpoint("earlier")
    job.table("later", 10).append({"x": 1})
    service.stop()
    for text in markers:
        path = file_with(chunks(state), text)
        content = path.read_bytes()
        path.unlink()
        if harm != "deleted":
            path.write_bytes(content)
            flip_text(path, text)
    boot()
    job = rlshm.attach("test", defer_load=True)
    assert harm == "deleted" or job.restore(salvage=True) == []
    check_marked(job)


def test_a_spilled_file_comes_back_from_a_checkpoint(boot, state):
    boot()
    job = rlshm.attach("test")
    table = job.table("replay", 3000, memory="2M")
    table.extend({"x": np.ones((2000, 512))})
    job.checkpoint()
    min(state.glob("spill/*/*.chunk"), key=lambda path: path.stat().st_mtime).unlink()

    def reads():
        with contextlib.suppress(rlshm.Corrupt):
            return table.read(np.arange(2000))["x"].all()

    eventually(reads)
    assert job.status()["things"][0]["lost_rows"] == 0


def test_a_newest_checkpoint_that_is_missing_is_not_passed_over(boot, state, tmp_path):
    service, job = boot(), rlshm.attach("test")
    for name in "earlier", "deleted on purpose":
        job.put(name, 1)
        job.checkpoint(name)
    job.delete_checkpoint("deleted on purpose")
    assert is_whole(state)
    service.stop()
    shutil.rmtree(missing := newest_checkpoint(state))
    for path in state, missing.parent, shutil.copytree(missing.parent, tmp_path / "copy"):
        assert f"{missing.name} is missing" in command("verify", path).stdout
    boot()
    with pytest.raises(rlshm.Corrupt, match=f"{missing.name} is missing"):
        rlshm.attach("test")
    job = rlshm.attach("test", defer_load=True)
    assert [loss["kind"] for loss in job.restore(salvage=True)] == ["checkpoint"]
    assert job.keys() == ["earlier"] and is_whole(state)


def test_a_damaged_automatic_checkpoint_is_pruned_and_a_named_one_is_kept(boot, state):
    boot("--checkpoint-every", "0.2s")
    job = rlshm.attach("test")
    job.put("key", 1)
    job.checkpoint("named")
    eventually(lambda: len(job.checkpoints()) > 1)
    harmed = list(state.glob("jobs/*/checkpoint-*"))
    for each in harmed:
        (each / "manifest").unlink(missing_ok=True)
    eventually(lambda: sum(each.exists() for each in harmed) == 1)
    assert not any((each / "automatic").exists() for each in harmed)


JOURNAL_HARM = {
    "cut at a batch": lambda path: os.truncate(path, 8192),
    "last batch flipped": lambda path: flip_text(path, b"rollouts 049"),
    "start flipped": lambda path: flip(path, 10),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("harm", JOURNAL_HARM)
def test_a_journal_that_lacks_an_acknowledged_change_is_damage(boot, state, harm):
    service, job = boot(), rlshm.attach("test")
    fill_queue(job), fill_queue(job, "healthy")
    service.kill()
    JOURNAL_HARM[harm](journal_of(state))
    verified = command("verify", state)
    assert verified.returncode == 1 and "DAMAGED  rollouts: " in verified.stdout
    assert "whole    job test, journal of queue healthy" in verified.stdout
    boot()
    with pytest.raises(rlshm.Corrupt, match=r"journal-.*--salvage"):
        rlshm.attach("test")
    job = rlshm.attach("test", defer_load=True)
    (loss,) = job.restore(salvage=True)
    assert (loss["kind"], loss["name"]) == ("queue", "rollouts") and len(texts(job.queue("healthy"))) == 50
    kept = {"cut at a batch": 1, "last batch flipped": 49, "start flipped": 50, "deleted": 0}[harm]
    assert not kept or texts(job.queue("rollouts")) == [f"rollouts {number:03}" for number in range(kept)]
    eventually(lambda: is_whole(state))


@pytest.mark.parametrize("harm", JOURNAL_HARM)
@pytest.mark.parametrize("when", ["before the stop", "after the stop", "before a checkpoint and a kill"])
def test_a_journal_costs_nothing_where_a_whole_copy_exists(boot, state, harm, when):
    service, job = boot(), rlshm.attach("test")
    fill_queue(job)
    if when == "after the stop":
        service.stop()
    JOURNAL_HARM[harm](journal_of(state))
    if when.endswith("kill"):
        job.checkpoint()
        service.kill()
    service.stop()
    boot()
    assert len(texts(rlshm.attach("test").queue("rollouts"))) == 50


@pytest.mark.parametrize("also_later", [False, True])
def test_a_checkpoint_stands_in_for_the_start_of_a_journal(boot, state, also_later):
    service, job = boot(), rlshm.attach("test")
    queue = fill_queue(job)
    job.checkpoint()
    queue.take(5).acknowledge()
    for number in range(50, 60):
        queue.put(f"rollouts {number:03}")
    service.kill()
    journal = journal_of(state)
    flip(journal, 3)
    for number in (20, 55)[: 1 + also_later]:
        flip_text(journal, f"rollouts {number:03}".encode())
    for again in False, True:
        service, job = boot(), rlshm.attach("test", defer_load=True)
        if also_later and not again:
            assert job.restore(salvage=True)[0]["lost"] == "changes"
        kept = [f"rollouts {number:03}" for number in range(5, 60) if not (also_later and number == 55)]
        lease = job.queue("rollouts").take(len(kept), timeout=5)
        assert [group.samples[0] for group in lease.groups] == kept
        lease.give_back()
        job.queue("rollouts").mark()  # which waits for a new journal
        service.kill()


def test_a_salvage_skips_damage_in_the_middle_and_sets_short_groups_aside(boot, state):
    service, job = boot(), rlshm.attach("test")
    queue = job.queue("rollouts", group_size=2, durable=True)
    for number in range(20):
        queue.put(f"rollouts {number:03}", number // 2, number % 2)
    service.kill()
    flip_text(journal_of(state), b"rollouts 007")
    boot()
    said = command("restore", "test", "--salvage")
    assert said.returncode == 0 and 'lost of queue "rollouts": changes' in said.stdout
    assert queue.aside() == ["3"] and queue.put("rollouts 007", 3, 1)
    queue.requeue(3)
    assert sorted(texts(queue)) == [f"rollouts {number:03}" for number in range(0, 20, 2)]


@pytest.mark.parametrize(("damaged", "kept"), [(True, 50), (False, 0)])
def test_a_restore_keeps_the_journals_only_of_a_job_that_cannot_come_back(boot, state, damaged, kept):
    service, job = boot(), rlshm.attach("test")
    job.queue("rollouts", durable=True)
    job.checkpoint("old")
    job.put("key", "in the store")
    fill_queue(job)
    job.close()
    service.stop()
    if damaged:
        file_with(chunks(state), b"in the store").unlink()
    boot()
    assert command("restore", "test", "old").returncode == 0
    assert rlshm.attach("test").queue("rollouts").stats()["ready"] == kept


def test_a_salvage_lists_exactly_what_each_kind_has_lost(boot, state):
    service, job = boot(), rlshm.attach("test")
    table = job.table("replay", 1000, alpha=1)
    table.extend(rows(1, 0, 1000))
    job.weights("policy").publish({"text": "in the weights"})
    job.weights("healthy").publish(model(3))
    for number in range(10):
        job.put(f"key {number}", {"text": f"object {number}", "data": np.arange(2000)})
    job.queue("queue").put("in the queue", "lost group")
    del table
    job.close()
    service.stop()
    for text in np.int64(500_003).tobytes(), b"in the weights", b"in the queue":
        flip_text(file_with(chunks(state), text), text)
    slab = file_with(chunks(state), b"object 4")
    flip(slab, slab.read_bytes().index(b"object 4") + 8000)

    service, job = boot(), rlshm.attach("test", defer_load=True)
    with pytest.raises(rlshm.Corrupt, match="salvage=True"):
        job.restore()
    lost = {each["name"]: (each["lost"], each["count"], each["keys"]) for each in job.restore(salvage=True)}
    assert lost == {
        "replay": ("rows", 1, []),
        "policy": ("everything", None, []),
        "objects": ("objects", 1, ["key 4"]),
        "queue": ("samples", 1, ["lost group"]),
    }
    for _ in range(2):
        assert stored(job.table("replay")).ids.tolist() == [n for n in range(1000) if n != 500]
        assert 500 not in job.table("replay").sample(20_000).ids
        assert 501 in job.table("replay").sample_slices(20_000, 2, pad=True).ids
        assert [job.get(key)["text"] for key in job.keys("key")] == [
            f"object {n}" for n in range(10) if n != 4
        ]
        assert value_of(job.weights("healthy").view()) == 3 and job.queue("queue").aside() == ["lost group"]
        assert service.stop() == 0
        service = boot()


def test_a_salvage_finds_the_entries_around_a_hole_in_an_index(boot, state):
    service, job = boot(), rlshm.attach("test")
    queue = job.queue("queue")
    for number in range(1000):
        job.put(f"key {number:03}", blob(number, 2))
        queue.put(blob(number, 2), f"group {number}")
    job.close()
    service.stop()
    flip_text(file_with(chunks(state), b"key 500"), b"key 500")
    flip(file_with(chunks(state), b"group 500"), 20)  # with the queue's own entry
    boot()
    lost = json.loads(command("restore", "test", "--salvage", "--json").stdout)["lost"]
    assert sorted((each["name"], each["count"]) for each in lost) == [("objects", None), ("queue", None)]
    job = rlshm.attach("test")
    assert 850 < len(job.keys()) < 1000 and all(
        is_blob(job.get(key), int(key[4:])) for key in job.keys("key")
    )
    queue.put(blob(1000, 2), "group 1000")
    ready = queue.stats()["ready"]
    assert ready > 950
    groups = queue.take(ready).groups
    assert all(is_blob(each.samples[0], int(each.name[6:])) for each in groups)
    assert groups[-1].name == "group 1000"


def test_a_salvage_goes_back_one_checkpoint_only_for_a_lost_manifest(boot, state):
    service, job = boot(), rlshm.attach("test")
    job.table("replay", 100).extend(rows(1, 0, 10))
    earlier = contents(job)
    job.checkpoint("earlier")
    job.table("replay").extend(rows(1, 10, 10))
    job.close()
    service.stop()
    (newest_checkpoint(state) / "manifest").unlink()
    boot()
    job = rlshm.attach("test", defer_load=True)
    assert [loss["kind"] for loss in job.restore(salvage=True)] == ["checkpoint"] and contents(job) == earlier
    assert job.restore("earlier", salvage=True) == []


@pytest.mark.parametrize(
    "harm", ["misnamed", "not a directory", "journal renamed", "job renamed", "name lost"]
)
def test_verify_agrees_with_a_load(boot, state, harm):
    service = boot()
    fill_queue(rlshm.attach("test"), count=1)
    service.stop()
    newest = newest_checkpoint(state)
    {
        "misnamed": lambda: shutil.copytree(newest, newest.with_name("checkpoint-7")),
        "not a directory": newest.with_name("checkpoint-00000007").touch,
        "journal renamed": lambda: shutil.copy(journal_of(state), newest.with_name("journal-" + "0" * 32)),
        "job renamed": lambda: newest.parent.rename(newest.parent.with_name("0" * 32)),
        "name lost": newest.with_name("name").unlink,
    }[harm]()
    assert is_whole(state) == (harm == "name lost")
    boot()
    if harm == "name lost":
        assert rlshm.jobs() == ["test"] and texts(rlshm.attach("test").queue("rollouts"))
    else:
        with pytest.raises(rlshm.Error):
            rlshm.attach("test", mode="open")


@pytest.mark.parametrize("how", ["deleted", "moved", "job deleted"])
def test_a_state_directory_that_vanishes_is_written_again_from_memory(boot, state, how):
    service, job = boot(), rlshm.attach("test")
    table, queue = job.table("replay", 20_000, memory="1M"), fill_queue(job, count=3)
    table.extend(rows(1, 0, 20_000))
    job.checkpoint()
    if how == "moved":
        state.rename(state.with_name("elsewhere"))
    else:
        doomed = state if how == "deleted" else next(state.glob("jobs/*"))
        # A pass fails if the spiller adds a file meanwhile.
        eventually(lambda: subprocess.run(["rm", "-r", doomed], check=False).returncode == 0)
    assert queue.put("acknowledged")
    assert ("deleted or replaced" in command("doctor").stdout) == (how != "job deleted")
    table.extend(rows(1, 20_000, 20_000))
    assert len(stored(table).ids) == 20_000
    assert queue.put("too")
    service.kill()
    boot()
    assert texts(queue)[3:] == ["acknowledged", "too"]


def test_a_salvage_never_discards_the_changes_of_a_job_that_is_loaded(boot):
    boot()
    job = rlshm.attach("test")
    job.put("saved", 1), job.checkpoint("early"), job.put("unsaved", 2)
    with pytest.raises(rlshm.SchemaError, match="give its name"):
        job.restore(salvage=True)
    assert job.keys() == ["saved", "unsaved"]
    assert job.restore("early", salvage=True) == [] and job.keys() == ["saved"]
