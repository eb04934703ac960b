"""What a released version stored opens in this one. The files under stored/ are never written again."""

import shutil

import numpy as np
import pytest
from processes import ROOT, command
from rows import assert_future, assert_whole_slices, rows, stored
from write_format_2 import SCREENS, VALUE

import rlshm


def test_format_1(boot, state):
    shutil.copytree(ROOT / "tests/stored" / "format-1", state)
    assert command("verify", state).returncode == 0
    boot()
    job = rlshm.attach("fixture é", mode="open")
    replay, spilled = job.table("replay", capacity=50), job.table("spilled", capacity=1500, memory="144K")
    assert job.checkpoints() == ["first", "second"]
    assert stored(replay).ids.tolist() == stored(replay)["next"]["serial"].tolist() == list(range(15, 65))
    assert stored(spilled)["next"]["serial"].tolist() == list(range(200, 1700))
    assert_whole_slices(replay.sample_slices(20, 7))
    assert_whole_slices(spilled.sample_slices(20, 7))
    for table in replay, spilled:
        batch = table.sample_slices(20, 16, cross_episodes=True, future={"later": "payload"})
        assert_future(batch)
        assert (np.diff(batch["next"]["serial"]) == 1).all()
    assert (
        len(job.table("declared", capacity=9, episode_end="over")) == job.weights("unpublished").version == 0
    )

    first, halves, flag = job.table("mixed", episode_end=()).read(0)
    assert (first["pixels"] == np.arange(1200).astype(np.uint8).reshape(30, 40)).all() and first[3] == 1.5
    assert (str(halves.dtype), halves.astype(int).tolist(), flag) == ("bfloat16", [1, 2], True)
    view = job.weights("policy").view()
    assert (
        view.version == 2
        and (view["a"] == np.arange(20_000)).all()
        and np.shares_memory(view["a"], view["b"])
    )
    assert view["meta"] == [None, True, 7, 0.5, "é", b"\0", (1,)]

    spilled.extend(rows(2, 1700, 1000))
    job.restore(job.checkpoint())
    assert stored(spilled)["next"]["serial"].tolist() == list(range(1200, 2700))
    job.restore("first")
    assert stored(replay).ids.tolist() == list(range(10, 60))


def test_format_1_with_priorities_frames_and_limits(boot, state):
    shutil.copytree(ROOT / "tests/stored" / "format-1", state)
    boot()
    table = rlshm.attach("replay options").table(
        "replay", 20, frame_stack={"obs": 2}, next_of={"obs": "next.obs"}
    )
    batch = table.read(ids := table.ids())
    assert (
        ids.tolist() == list(range(5, 25)) and np.allclose(table.priorities(ids), ids) and table.alpha == 0.5
    )
    assert (batch["obs"] == ids[:, None] + [0, 1]).all() and (batch["next"]["obs"] == batch["obs"] + 1).all()
    assert table.limits() == {"min_size": 3, "samples_per_insert": 2, "tolerance": 50}
    assert sorted(next(table.epoch(20, n_step=3)).ids) == ids.tolist()


def test_format_2(boot, state):
    shutil.copytree(ROOT / "tests/stored" / "format-2", state)
    assert command("verify", state).returncode == 0
    boot()
    with pytest.raises(rlshm.SchemaError, match="gamma"):
        rlshm.attach("fixture", config={"gamma": 0.9})
    job = rlshm.attach("fixture", config={"gamma": 0.5})
    batch = next(job.table("replay").epoch(10, n_step=3, gamma=0.5))
    assert sorted(zip(batch.ids, batch["obs2"], batch.discounts, strict=True)) == [
        (1, 4, 0.125),
        (2, 4, 0.25),
        (3, 4, 0.5),
    ]
    packed = job.table("packed", 4)
    batch = packed[:]
    assert (packed.capacity, batch.ids.tolist(), batch["latent"].tolist()) == (
        8,
        [2, 3, 4, 5],
        [0, 0, 0, 0.5],
    )
    assert (batch["obs"] == np.arange(500) + (batch.ids == 3)[:, None]).all() and batch["text"][0] == "éé"
    assert batch["tokens"][1].tolist() == [0, 1, 2, 0, 0] and batch.lengths["tokens"].tolist() == [2, 3, 4, 5]
    assert len(packed.cursor("learner").take(1, at_least=0).ids) == 0
    assert np.array_equal(job.table("screens")[:]["obs"], SCREENS)
    value = job.get("value")
    assert value == VALUE and type(value["pair"].right) is np.float32
    queue = job.queue("rollouts", durable=True, repeats="new")
    assert not queue.put("second", "prompt")
    groups = [(group.name, *group.samples) for group in queue.take(3).groups]
    assert groups == [("prompt", "first"), ("prompt", "second"), ("other", "third")]
