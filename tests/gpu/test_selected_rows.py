"""fields=, future=, cross_episodes= and mixes, through mirrors and device= on the fake driver."""

import numpy as np
import pytest
from rows import assert_future, assert_whole, rows

import rlshm

LATER = {"later": "payload"}


def as_torch(gpu):
    gpu.allocate_like_torch()
    return rlshm.attach("test", framework="torch")


def random_tables(_, gpu, seeds):
    from mirrored import RandomTable, as_bytes, assert_same_rows

    job, goals_checked = as_torch(gpu), 0
    for seed in seeds:
        made = RandomTable(job, seed)
        made.write(60)
        made.table.seed(seed)
        table, fields = made.table, made.chance.sample(["f0", "f2", "reward", "obs", "next"], 2)
        episodes = table.sample_slices(400, table.capacity, pad=True).ids.tolist()
        with table.mirror(0) as mirror:
            for returns in ({}, {"n_step": 3}):
                everything = next(table.epoch(table.capacity, **returns))
                for batch in (
                    mirror.sample(50, fields=fields, **returns),
                    mirror.sample_slices(5, 4, fields=fields, cross_episodes=True, pad=True, **returns),
                    mirror.sample(20, fields=fields, future={"goal": "next.obs"}, **returns),
                ):
                    goals = batch.pop("goal", None)
                    assert set(batch) == set(fields)
                    assert_same_rows(batch, everything, gpu.to_host)
                for id, goal in zip(gpu.to_host(batch.ids).tolist(), gpu.to_host(goals), strict=True):
                    for episode in [each for each in episodes if id in each][:1]:
                        later = table.read([each for each in episode if each >= id])["next"]["obs"]
                        assert any((as_bytes(obs) == as_bytes(goal)).all() for obs in later)
                        goals_checked += 1
        gpu.free_arrays()
    assert goals_checked > 20 * len(seeds)  # half of those drawn


def test_a_mirror_gives_the_hosts_rows_with_any_selection(inside):
    inside(random_tables, range(10))


def future_and_device(_, gpu):
    table = as_torch(gpu).table("replay", 100)
    table.extend(rows(1, 0, 140))
    mirror, only = table.mirror(0), table.mirror(0, fields=["next"])
    parts = list(mirror.epoch(64, future=LATER))
    assert sorted(np.concatenate([gpu.to_host(part.ids) for part in parts])) == list(range(40, 140))
    batch = mirror.sample(500, future=LATER)
    for each in *parts, mirror.sample(500, future=LATER, out=batch), table.sample(50, future=LATER, device=0):
        assert_future(gpu.to_host(each))
    drawn = gpu.to_host(batch)
    assert set(drawn["later"][:, 0] // 1000 - gpu.to_host(batch.ids)) == set(range(7))
    padded = mirror.sample_slices(4, 9, pad=True, future=LATER)
    assert (gpu.to_host(padded["later"]).any(-1) == gpu.to_host(padded.mask)).all()
    assert list(table.sample(4, fields=["writer"], device=0)) == ["writer"]
    assert list(only.sample(4, future={"at": "next.serial"})) == ["next", "at"]
    for options in {"future": LATER}, {"fields": ["payload"]}:
        with pytest.raises(rlshm.SchemaError, match="this mirror lacks field payload"):
            only.sample(4, **options)
    gpu.use_new_stream(0)
    serials = mirror.sample(300, fields=["next.serial"])
    with gpu.Graph() as graph:
        mirror.sample(300, fields=["next.serial"], out=serials)
        with pytest.raises(rlshm.SchemaError, match=r"future=.*cannot capture"):
            mirror.sample(500, future=LATER, out=batch)
    table.extend(rows(1, 140, 100))
    mirror.refresh()
    graph.replay()
    assert gpu.to_host(serials["next"]["serial"]).min() >= 140


def test_futures_reach_the_gpu_and_only_selected_fields_can_be_captured(inside):
    inside(future_and_device)


def mixes(_, gpu):
    job = as_torch(gpu)
    online, offline = job.table("online", 50), job.table("offline", 50, alpha=1.0)
    online.extend(rows(0, 0, 50))
    offline.extend(rows(1, 0, 50))
    mirrors = rlshm.mix({online.mirror(0): 1, offline.mirror(0): 2})
    for batch in (
        rlshm.mix({online: 1, offline: 2}).sample(9, future=LATER, device=0),
        mirrors.sample(9, future=LATER),
    ):
        assert_future(gpu.to_host(batch))
        assert batch.sources.tolist() == gpu.to_host(batch["writer"]).tolist() == [0] * 3 + [1] * 6
        assert (gpu.to_host(batch.weights) == 1).all()
    batch = mirrors.sample(9)
    assert_whole(gpu.to_host(batch))
    batch.ids = gpu.to_host(batch.ids)
    assert (batch.ids == gpu.to_host(batch["next"]["serial"])).all()
    mirrors.update_priorities(batch, 5.0)
    np.testing.assert_allclose(offline.priorities(batch.ids[3:]), 5, 1e-5)
    for call, message in [
        (lambda: rlshm.mix({online: 1, offline.mirror(0): 1}), "only tables, or only mirrors"),
        (lambda: rlshm.mix({online.mirror(1): 1, offline.mirror(0): 1}), "on one GPU"),
        (lambda: mirrors.sample(9, device=0), "no device="),
        (lambda: mirrors.batches(9), "no batches"),
    ]:
        with pytest.raises(rlshm.SchemaError, match=message):
            call()


def test_a_mix_goes_to_the_gpu_or_is_of_mirrors(inside):
    inside(mixes)


def test_a_mirror_refuses_mutable_fields_and_a_resize(client):
    user = client()
    user.run("table = job.table('t', 9, mutable='a', compress='b', like=dict.fromkeys('abc', np.ones(3)))")
    for fields in None, ["a"]:
        with pytest.raises(rlshm.SchemaError, match="field a is in mutable="):
            user.run("table.mirror(0, fields=fields)", fields=fields)
    with pytest.raises(rlshm.SchemaError, match="resized"):
        user.run("mirror = table.mirror(0, fields=['c']); table.resize(20); mirror.refresh()")
