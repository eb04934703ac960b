"""A run cannot harm another, or take its data unawares."""

import numpy as np
import pytest
from processes import command, eventually
from rows import blob, model, rows

import rlshm

OPENERS = {
    "replay": "job.table('replay')",
    "policy": "job.weights('policy')",
    "rollouts": "job.queue('rollouts')",
    "tree": "job.shared('tree')",
}


def filled(name="test", **options):
    job = rlshm.attach(name, **options)
    job.table("replay", 100).extend(rows(1, 0, 7))
    job.weights("policy").publish(model(1))
    job.queue("rollouts").put(1)
    job.shared("tree", like=model(1))
    return job


@pytest.mark.parametrize("name", OPENERS)
def test_a_removal_is_refused_while_another_writer_has_that_name_open(boot, remote, name):
    service, job = boot(), filled()
    job.checkpoint("full")
    other, onlooker = remote(job=job), remote()
    onlooker.run(f"job = rlshm.attach('test', read_only=True); held = {OPENERS[name]}")
    other.run(f"held = {OPENERS[name]}")
    service.crash()
    with pytest.raises(rlshm.Denied, match=f"pid {other.pid} has it open.*force=True"):
        job.remove(name)
    for each in OPENERS.keys() - {name}:
        job.remove(each)
    other.run("del held")
    job.remove(name)
    other.kill()
    job.restore("full")  # which the onlooker does not prevent
    holder = remote(job=job)
    holder.run(f"held = {OPENERS[name]}")
    job.remove(name, force=True)
    assert name not in [each["name"] for each in job.status()["things"]]


def test_a_name_stays_open_after_a_stop(boot, remote):
    service, job = boot(), filled()
    other = remote(table=job.table("replay"))
    service.stop()
    boot()
    assert other.run("len(table)") == 7
    with pytest.raises(rlshm.Denied):
        job.remove("replay")


@pytest.mark.parametrize("stops_again", [False, True])
def test_a_client_that_slept_through_a_stop_does_not_join_the_next_run(boot, remote, stops_again):
    service, job = boot(), filled()
    old = remote(table=job.table("replay"))
    old.run("len(table)")
    service.stop()
    service = boot()
    new = filled(mode="replace")
    if stops_again:
        service.stop()
        boot()
    with pytest.raises(rlshm.NotFound, match="another run"):
        old.run("table.extend(rows(2, 0, 1))")
    assert len(new.table("replay")) == 7


def test_replace_starts_empty_and_keeps_named_checkpoints(boot, remote):
    boot()
    filled(config={"seed": 1}).checkpoint("best")
    other = remote()
    other.run("job = rlshm.attach('test')")
    for call in lambda: rlshm.attach("test", mode="replace"), rlshm.attach("test").destroy:
        with pytest.raises(rlshm.Denied, match=f"pid {other.pid} is attached"):
            call()
    job = rlshm.attach("test", mode="replace", force=True, config={"seed": 2})
    assert not job.resumed and job.status()["things"] == [] and job.config == {"seed": 2}
    with pytest.raises(rlshm.NotFound, match="destroyed"):
        other.run("job.put('key', 1)")
    job.restore("best")
    assert len(job.table("replay")) == 7 and job.config == {"seed": 1}
    assert not rlshm.attach("absent", mode="replace").resumed
    for options in {"mode": "replace", "read_only": True}, {"force": True}:
        with pytest.raises(rlshm.SchemaError):
            rlshm.attach("test", **options)


CONFIG = {"lr": 3e-4, "env": {"id": "Pong", "sticky": True}, "layers": [64, 64], "seed": 1, "clip": None}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 1e-4}, "lr was 0.0003 and is 0.0001 now"),
        ({"env": {"id": "Breakout", "sticky": False}}, 'env.id was "Pong" and is "Breakout" now, env.sticky'),
        ({"layers": [64, 64, 64]}, r"layers\[2\] was missing and is 64"),
        ({"layers": [64]}, r"layers\[1\] was 64 and is missing"),
        ({"clip": 0.2}, "clip was None"),
        ({"new": 1}, "new was missing"),
    ],
)
def test_a_resumed_job_names_what_differs_in_its_config(boot, change, named):
    service = boot()
    rlshm.attach("test", config=CONFIG)
    service.stop()
    boot()
    with pytest.raises(rlshm.SchemaError, match=named):
        rlshm.attach("test", config=CONFIG | change)
    same = dict(reversed(CONFIG.items())) | {"layers": (64, np.int64(64)), "seed": 1.0}
    job = rlshm.attach("test", config=same)
    assert job.config == rlshm.attach("test").config == CONFIG
    job.set_config(CONFIG | change)
    assert rlshm.attach("test", config=CONFIG | change, read_only=True).resumed


def test_a_bad_config_changes_nothing(job):
    job.put("key", 1)
    for config, why in (
        ({"model": object()}, "model is of type object"),
        ({"a": "x" * 70_000}, "the limit is"),
    ):
        with pytest.raises(rlshm.SchemaError, match=why):
            rlshm.attach("test", mode="replace", config=config)
    assert job.get("key") == 1 and job.config is None


def test_the_first_client_says_what_it_resumes(boot, caplog):
    service = boot()
    rlshm.attach("empty").table("replay", 10)
    rlshm.attach("empty")
    job = filled()
    rlshm.attach("test"), rlshm.attach("test", read_only=True)
    assert not caplog.records
    job.close()
    service.stop()
    boot()
    rlshm.attach("test")
    (line,) = caplog.messages
    assert "s ago" in line and 'table "replay" (rows: 7)' in line and 'weights "policy" (version: 1)' in line


def test_an_onlooker_that_mistypes_a_name_is_told_at_once(job):
    onlooker = rlshm.attach("test", read_only=True)
    for call in onlooker.table, onlooker.weights, onlooker.queue, onlooker.shared:
        with pytest.raises(rlshm.NotFound, match='"repaly"'):
            call("repaly")
        with pytest.raises(rlshm.Timeout):
            call("repaly", timeout=0.01)


def test_idle_jobs_give_up_their_memory_oldest_first_and_lose_nothing(start_service, state):
    service = start_service("--state-dir", state, "--memory", "64M", "--unload-after", "never")
    for number in range(2):
        with rlshm.attach(f"run {number}") as job:
            job.table("replay", 20_000).extend(rows(number, 0, 10, width=128))
        eventually(lambda: not any(each["clients"] for each in service.status()["jobs"]))
    live = rlshm.attach("live")
    with pytest.raises(rlshm.NoSpace):
        live.table("too large", 80_000, like=rows(0, 0, 1, width=128))
    assert service.status()["unloaded_jobs"] == []
    live.weights("policy").publish(blob(0, 3_000_000))
    assert service.status()["unloaded_jobs"] == ["run 0"]
    assert len(rlshm.attach("run 0").table("replay")) == 10
    assert service.status()["unloaded_jobs"] == ["run 1"]


def test_rm_forces_a_removal_only_when_told_to(job, remote):
    filled()
    remote(table=job.table("replay"))
    assert command("rm", "test", "replay").returncode == 1
    assert command("rm", "test", "replay", "--force").returncode == 0
    assert command("rm", "test", "--all", "--force").returncode == 0


@pytest.mark.unsanitized
def test_torchstore_shuts_down_only_a_store_that_nobody_else_uses(service, remote):
    first, second = remote(), remote()
    for each in first, second:
        each.run("import asyncio, rlshm.torchstore as ts; asyncio.run(ts.initialize())")
    first.run("asyncio.run(ts.put('key', 7)); asyncio.run(ts.shutdown())")
    assert second.run("asyncio.run(ts.get('key'))") == 7
    second.run("asyncio.run(ts.shutdown())")
    assert rlshm.jobs() == []


def test_the_config_is_saved_with_a_new_durable_queue(boot):
    service, job = boot(), rlshm.attach("test", config={"env": "A"})
    job.queue("rollouts", durable=True).put("of A")
    eventually(job.checkpoints)
    service.kill()
    boot()
    with pytest.raises(rlshm.SchemaError, match='env was "A"'):
        rlshm.attach("test", config={"env": "B"})
    assert rlshm.attach("test", config={"env": "A"}).queue("rollouts").stats()["ready"] == 1
