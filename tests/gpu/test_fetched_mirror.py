"""Mirrors of tables with compressed, text or ragged fields, and of tables that spill."""

from typing import Any

import numpy as np
import pytest
from rows import assert_whole, rows

import rlshm

PACKED = {"compress": ["payload"]}
TABLES = {"packed": PACKED, "spilled": {"memory": "144K"}, "both": PACKED | {"memory": "400K"}}


def random_tables(job: rlshm.Job, gpu: Any, seeds: range) -> None:
    from mirrored import check_random_table

    gpu.allocate_like_torch()
    job = rlshm.attach("random", framework="torch")
    for seed in seeds:
        check_random_table(job, seed, gpu.to_host, compress=["obs", "next", "f1"][: seed % 3 + 1])
        gpu.free_arrays()


def test_a_mirror_of_compressed_fields_gives_the_hosts_rows_with_returns_and_frames(inside: Any) -> None:
    inside(random_tables, range(21))


@pytest.fixture
def learner(client: Any) -> Any:
    """Has a mirror, and a graph that draws from it without a refresh."""

    def start(kind: str, capacity: int, width: int = 8) -> Any:
        process = client(faults=True, capacity=capacity, width=width, chosen=TABLES[kind])
        process.run(
            "table = job.table('replay', capacity, like=row(1, 0, width), **chosen); use_new_stream(0)\n"
            "mirror, out = table.mirror(0), batch_like(row(1, 0, width), 3000); synchronize()\n"
            "with Graph() as graph: mirror.sample(3000, out=out)"
        )
        return process

    return start


def drawn(process: Any, replays: int = 1) -> set[int]:
    found: set[int] = set()
    for _ in range(replays):
        batch, ids = process.run("graph.replay() or (to_host(out), to_host(out.ids))")
        assert_whole(batch)
        found |= set(ids.tolist())
    return found


@pytest.mark.parametrize("kind", TABLES)
def test_a_graph_draws_every_row_through_laps_and_a_clear(job: rlshm.Job, learner: Any, kind: str) -> None:
    process, table = learner(kind, 3000), job.table("replay")
    for first in range(0, 7500, 2500):
        table.extend(rows(1, first, 2500))
        process.run("mirror.refresh()")
        assert drawn(process, 25) == set(table.ids().tolist())
    assert kind == "packed" or job.status()["things"][-1]["spilled_bytes"] > 0
    batch = process.run("to_host(mirror.sample(3000, out=out))")
    assert_whole(batch)
    table.clear()
    table.extend(rows(1, 0, 9))
    process.run("mirror.refresh()")
    assert drawn(process) == set(range(9))


def test_a_row_that_was_unfinished_comes_with_a_later_refresh(
    job: rlshm.Job, learner: Any, remote: Any
) -> None:
    process, table, writer = learner("packed", 100), job.table("replay"), remote(faults=True, job=job)
    writer.stop_at("table.filled", "job.table('replay').append(row(2, 0))", skip=1)
    table.extend(rows(1, 0, 9))
    process.run("mirror.refresh()")
    assert drawn(process) == set(range(1, 10))
    writer.resume()
    writer.result()
    process.run("mirror.refresh()")
    assert drawn(process) == set(range(10))


@pytest.mark.parametrize("count", [1500, 6000], ids=["moved", "lapped"])
def test_a_refresh_that_is_stopped_while_the_blocks_move_or_are_lapped(
    job: rlshm.Job, learner: Any, count: int
) -> None:
    process, table = learner("packed", 2000, width=512), job.table("replay")
    noisy = np.random.default_rng(0).integers(1 << 62, size=(count + 100, 512))
    table.extend(rows(1, 0, 100, 512) | {"payload": noisy[:100]})
    process.stop_at("mirror.fetching", "mirror.refresh()")
    table.extend(rows(1, 100, count, 512) | {"payload": noisy[100:]})
    process.resume()
    process.result()
    batch, ids = process.run("graph.replay() or (to_host(out), to_host(out.ids))")
    if count == 1500:
        assert set(ids) == set(range(100)) and np.array_equal(batch["payload"], noisy[ids])
    else:
        assert set(ids) == {-1} and not batch["payload"].any()


def variable(job: rlshm.Job, gpu: Any) -> None:
    gpu.allocate_like_torch()
    table = rlshm.attach("chats", framework="torch").table("t", 9, ragged="seq.tokens", compress="image")
    for n in range(5):
        table.append(
            {"n": n, "text": "a" * n, "seq": {"tokens": [1] * (n + 1), "n": n}, "image": np.full(99, n)}
        )
    mirror = table.mirror(0)
    batch = gpu.to_host(dict(mirror.sample(100)))
    assert list(batch) == ["n", "seq", "image"] and list(batch["seq"]) == ["n"]
    assert set(batch["n"]) == set(range(5)) and (batch["image"] == batch["n"][:, None]).all()
    for name, call in [
        ("text", lambda: table.mirror(0, fields=["n", "text"])),
        ("seq.tokens", lambda: table.mirror(0, fields=["seq"])),
        ("text", lambda: mirror.sample(1, fields=["text"])),
        ("seq.tokens", lambda: mirror.sample(1, fields=["seq.tokens"])),
        ("text", lambda: job.table("only", 9, like={"text": ""}).mirror(0)),
    ]:
        with pytest.raises(rlshm.SchemaError, match=f"field {name} is text, bytes or ragged"):
            call()


def test_a_mirror_holds_the_fixed_fields_and_refuses_the_others_by_name(inside: Any) -> None:
    inside(variable)


def spilled_slices(job: rlshm.Job, gpu: Any) -> None:
    gpu.allocate_like_torch()
    options = {"frame_stack": {"obs": 4}, "memory": "400K", "alpha": 1.0, "truncated": None}
    table, n = rlshm.attach("stacks", framework="torch").table("t", 4000, **options), np.arange(5000)
    obs = (n[:, None] + np.arange(4))[:, :, None] * np.ones(16, "i8")
    table.extend({"obs": obs, "reward": n.astype("f4"), "done": n % 500 == 499})
    mirror = table.mirror(0)
    batch = mirror.sample_slices(50, 3, n_step=2, gamma=1.0)
    ids, batch = gpu.to_host(batch.ids), gpu.to_host(dict(batch))
    assert ids.min() < 2000 and np.array_equal(batch["obs"], obs[ids])
    assert np.array_equal(batch["reward"], np.where(ids % 500 == 499, ids, 2 * ids + 1))
    seen = np.concatenate([gpu.to_host(each.ids) for each in mirror.epoch(1000)])
    assert sorted(seen) == table.ids().tolist()


def test_the_host_chooses_among_spilled_rows_and_frames(inside: Any) -> None:
    inside(spilled_slices)


def plain_spilled_slices(job: rlshm.Job, gpu: Any) -> None:
    gpu.allocate_like_torch()
    table = rlshm.attach("plain", framework="torch").table("t", 20_000, memory="200K", episode_end=())
    table.extend({"n": np.arange(20_000)})
    batch = table.mirror(0).sample_slices(50, 3)
    ids = gpu.to_host(batch.ids)
    assert ids.min() < 10_000 and (np.diff(ids) == 1).all() and np.array_equal(gpu.to_host(batch["n"]), ids)


def test_slices_of_a_plain_table_that_spills(inside: Any) -> None:
    inside(plain_spilled_slices)
