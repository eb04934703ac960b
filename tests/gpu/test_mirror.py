"""Mirrors on the fake driver: what they give, and what they refuse."""

import pickle
import threading

import numpy as np
import pytest
from rows import assert_uniform, assert_whole, assert_whole_slices, row, rows

import rlshm


def drawn(gpu, mirror, count, ordinal=0, **options):
    out = mirror.sample(count, out=gpu.batch_like(row(1, 0), count, ordinal), **options)
    batch = gpu.to_host(out)
    assert_whole(batch)
    return batch, gpu.to_host(out.ids)


def random_tables(job, gpu, seeds):
    from mirrored import check_random_table

    gpu.allocate_like_torch()
    job = rlshm.attach("random", framework="torch")
    for seed in seeds:
        check_random_table(job, seed, gpu.to_host)
        gpu.free_arrays()


@pytest.mark.parametrize("seeds", [range(21), range(21, 42)], ids=str)
def test_a_mirror_gives_the_hosts_rows_for_every_type_with_returns_and_frames(inside, seeds):
    inside(random_tables, seeds)


def uniform(job, gpu):
    table = job.table("replay", 300)
    table.extend(rows(1, 0, 450))
    mirror = table.mirror(0)
    table.seed(1)
    assert_uniform(drawn(gpu, mirror, 30_000)[1], range(150, 450))
    runs = []
    for seed in (1, 1, 2):
        table.seed(seed)
        runs.append([drawn(gpu, mirror, 20)[1].tolist() for _ in range(2)])
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_rows_are_uniform_and_follow_the_tables_seed(inside):
    inside(uniform)


def rare(job, gpu):
    table, done = job.table("replay", 2000), np.arange(2000) % 700 == 5
    step = {"reward": np.ones(2000, "f"), "terminated": done}
    table.writer(2000).append(step)
    out = gpu.batch_like({"reward": np.float32(0), "terminated": False}, 6000, discounts="f")
    table.seed(1)
    table.mirror(0).sample(6000, n_step=2, out=out)
    assert_uniform(gpu.to_host(out.ids), [5, 705, 1405])


def test_the_few_rows_that_can_be_drawn_are_found_and_are_equally_likely(inside):
    inside(rare)


def by_priority(job, gpu):
    table = job.table("replay", 10, alpha=1.0)
    table.extend(rows(1, 0, 3), priority=[1.0, 2.0, 4.0])
    mirror, out = table.mirror(0), gpu.batch_like(row(1, 0), 7000, weights="f")
    ids = gpu.to_host(mirror.sample(7000, beta=1.0, out=out).ids)
    np.testing.assert_allclose(np.bincount(ids), [1000, 2000, 4000], rtol=0.15)
    np.testing.assert_allclose(gpu.to_host(out.weights), 0.5**ids)
    table.update_priorities(out.ids, gpu.OnGpu((ids == 0).astype("f")))
    assert not gpu.to_host(mirror.sample(7000, out=out).ids).any()


def test_the_host_chooses_by_priority_and_takes_the_ids_back_from_the_gpu(inside):
    inside(by_priority)


def many(job, gpu):
    table = job.table("wide", 5)
    wide = {f"f{i}": np.full(i % 5, i, np.int16) for i in range(200)}
    table.append(wide)
    np.testing.assert_equal(
        gpu.to_host(table.mirror(0).sample(2, out=gpu.batch_like(wide, 2))), dict(table.sample(2))
    )
    table = job.table("long", 50)
    table.extend({"x": np.arange(50, dtype=np.int8)})
    out = table.mirror(0).sample(300_000, out=gpu.batch_like({"x": np.int8(0)}, 300_000))
    ids = gpu.to_host(out.ids)
    assert (gpu.to_host(out["x"]) == ids).all() and (ids[:1000] != ids[1 << 18 :][:1000]).any()


def test_more_fields_and_more_rows_than_one_launch_takes(inside):
    inside(many)


def costs(job, gpu):
    table = job.table("replay", 5000)
    table.extend(rows(1, 0, 1000))
    mirror, out = table.mirror(0), gpu.batch_like(row(1, 0), 64)
    copies, pageable, launches = (
        gpu.variable("copies"),
        gpu.variable("pageable_bytes"),
        gpu.cuda.fake_launches,
    )
    before = copies.value, pageable.value, launches()
    gpu.variable("stalled").value = True  # so a call that waited would never end
    mirror.sample(64, out=out)
    assert (copies.value, launches()) == (before[0], before[2] + 2)
    table.extend(rows(1, 1000, 100))
    mirror.sample(64, out=out)
    assert (copies.value, pageable.value) == (before[0] + 2, before[1])


def test_a_sample_is_two_launches_and_no_wait_and_a_row_crosses_once(inside):
    inside(costs)


def several(job, gpu):
    table = job.table("replay", 100)
    table.extend(rows(1, 0, 10))
    tables = [table, table, rlshm.open(table.handle, read_only=True)]
    mirrors = [each.mirror(ordinal) for ordinal, each in enumerate(tables)]
    table.extend(rows(1, 10, 150))
    for ordinal, mirror in enumerate(mirrors):
        assert set(drawn(gpu, mirror, 3000, ordinal)[1]) == set(range(60, 160))
    registered = gpu.cuda.fake_registrations()
    for mirror in mirrors:
        mirror.close()
    assert gpu.cuda.fake_registrations() == 0
    return registered


@pytest.mark.parametrize(("switch", "registered"), [("none", 2), ("no-registering", 0)])
def test_several_gpus_and_processes_mirror_one_table(inside, client, switches, switch, registered):
    (switches / switch).touch()
    other = client("3")
    other.run("mirror = job.table('replay', 100, like=row(1, 0)).mirror('cuda:0')")
    assert inside(several) == registered
    assert set(other.run("to_host(mirror.sample(3000, out=batch_like(row(1, 0), 3000)).ids)")) == set(
        range(60, 160)
    )


def streams(job, gpu):
    table = job.table("replay", 100, like=row(1, 0))
    mirror = table.mirror(0)
    for first in range(0, 20, 5):
        gpu.use_new_stream(0)
        table.extend(rows(1, first, 5))
        mirror.refresh()
        gpu.use_new_stream(0)
        assert set(drawn(gpu, mirror, 500)[1]) == set(range(first + 5))


def test_a_change_of_stream_is_ordered(inside):
    inside(streams)


def waits(job, gpu):
    table = job.table("replay", 100, like=row(1, 0), min_size=10, samples_per_insert=2, tolerance=10)
    mirror = table.mirror(0)
    with pytest.raises(rlshm.Timeout, match="min_size=10"):
        drawn(gpu, mirror, 4, timeout=0.05)
    threading.Timer(0.1, lambda: (table.extend(rows(1, 0, 10)), mirror.refresh())).start()
    drawn(gpu, mirror, 10)
    with pytest.raises(rlshm.Timeout, match="samples_per_insert"):
        drawn(gpu, mirror, 10, timeout=0.05)
    table.set_limits(min_size=None, samples_per_insert=None)
    table.clear()
    threading.Timer(0.1, lambda: table.extend(rows(2, 0, 7))).start()
    out = gpu.place(dict(table.sample_slices(5, 3)), 0)
    with pytest.raises(rlshm.SchemaError, match=r"has no \.ids"):
        mirror.sample_slices(5, 3, out=out)
    out = rlshm.Batch(out)
    out.ids = gpu.OnGpu(np.zeros((5, 3), int))
    assert_whole_slices(gpu.to_host(mirror.sample_slices(5, 3, out=out)))


def test_a_sample_waits_for_rows_and_limits_as_the_tables_does(inside):
    inside(waits)


def replaced(job, gpu):
    table = job.table("replay", 100)
    table.extend(rows(1, 0, 10))
    mirror = table.mirror(0)
    job.checkpoint("ten")
    table.extend(rows(2, 0, 10))
    assert set(drawn(gpu, mirror, 500)[0]["writer"]) == {1, 2}
    job.restore("ten")
    table.extend(rows(3, 0, 10))
    assert set(drawn(gpu, mirror, 500)[0]["writer"]) == {1, 3}
    assert gpu.cuda.fake_registrations() == 1
    job.remove("replay")
    job.table("replay", 200).extend(rows(4, 0, 10))
    with pytest.raises(rlshm.SchemaError):
        drawn(gpu, mirror, 1)


def test_a_mirror_follows_a_restore_and_refuses_another_table(inside):
    inside(replaced)


def refusals(job, gpu):
    table = job.table("replay", 100)
    step = {"obs": np.zeros(3, "f"), "reward": np.float32(1), "terminated": False}
    table.append(step)
    mirror = table.mirror(0, fields="obs")
    on_host = gpu.batch_like({"obs": step["obs"]}, 4)
    on_host["obs"] = np.zeros((4, 3), "f")
    for words, call in {
        "a mirror is on a GPU": lambda: table.mirror("cpu"),
        "there is no cuda:9": lambda: table.mirror("cuda:9"),
        "names action, which is not a field": lambda: table.mirror(0, fields=["obs", "action"]),
        "names no field": lambda: table.mirror(0, fields=[]),
        "attach with framework": lambda: mirror.sample(4),
        "must be on cuda:0": lambda: mirror.sample(4, out=on_host),
        "pass an earlier batch of the mirror": lambda: mirror.sample(
            4, out=gpu.batch_like({"obs": step["obs"]}, 4, 1)
        ),
        "there is no field reward": lambda: mirror.sample(4, out=gpu.batch_like(step, 4)),
        "needs field reward, .* add it to fields=": lambda: mirror.sample(
            4, n_step=2, out=gpu.batch_like({"obs": step["obs"]}, 4, discounts="f")
        ),
    }.items():
        with pytest.raises(rlshm.SchemaError, match=words):
            call()
    assert mirror.sample(0, out=gpu.batch_like({"obs": step["obs"]}, 0))
    with pytest.raises(TypeError, match="pass its table"):
        pickle.dumps(mirror)
    mirror.close()
    with pytest.raises(rlshm.Error, match="closed"):
        mirror.refresh()


def test_what_a_mirror_refuses(inside):
    inside(refusals)


def too_large(job, gpu):
    table = job.table("pixels", 11_000, like={"pixels": np.zeros(100_000, "B"), "action": 0})
    with pytest.raises(
        rlshm.NoSpace, match=r"needs 1\.1 GiB for 11000 rows, and cuda:0 has 1\.0 GiB free.*fields="
    ):
        table.mirror(0)
    assert table.mirror(0, fields=["action"]).nbytes < 40 << 20


def test_a_mirror_that_does_not_fit_is_refused_with_the_sizes(inside):
    inside(too_large)
