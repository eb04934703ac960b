"""What a table stores and gives back."""

import random
import threading
import weakref

import numpy as np
import pytest
from processes import eventually
from rows import assert_whole, assert_whole_slices, row, rows, stored, tree_map

import rlshm


def test_a_table_holds_exactly_its_newest_rows(job):
    table = job.table("replay", capacity=100)
    assert (len(table), list(table.ids()), table.capacity) == (0, [], 100)
    assert table.append(row(1, 0)) == 0
    assert list(table.extend(rows(1, 1, 49))) == list(range(1, 50))
    assert len(table) == 50
    table.extend(rows(1, 50, 1000))
    assert list(table.ids()) == list(stored(table)["next"]["serial"]) == list(range(950, 1050))
    assert len(table) == 100
    assert set(table.sample(5000).ids) == set(range(950, 1050))


@pytest.mark.parametrize("seed", range(12))
def test_any_history_matches_a_list_of_rows(job, seed):
    """Writers of each kind take turns. The model keeps each row with the one before it in its episode."""
    chance = random.Random(seed)
    capacity = chance.choice([1, 5, 64, 700, 3000, 20_000])
    table = job.table("replay", capacity, like={"serial": 0, "done": False})
    other, envs = job.table("replay"), table.writer(envs=3)
    before, last = [], {}

    def record(stream, serial, done):
        assert serial == len(before)
        before.append(last.pop(stream, None))
        if not done:
            last[stream] = serial

    for _ in range(40):
        steps = chance.choice([0, 1, 2, 30, 400])
        done = np.random.default_rng(chance.getrandbits(32)).random((2, 3, steps)) < [[[0.1]], [[0.8]]]
        if (writer := chance.choice([table, other, envs])) is envs:
            mask = done[1]
            serial = np.where(mask, len(before) + np.cumsum(mask.T).reshape(steps, 3).T - 1, -1)
            assert (envs.extend({"serial": serial, "done": done[0]}, mask=mask) == serial).all()
            for step, env in zip(*np.nonzero(mask.T), strict=True):
                record(env, serial[env, step], done[0, env, step])
        else:
            serial = len(before) + np.arange(steps)
            writer.extend({"serial": serial, "done": done[0, 0]})
            for step in range(steps):
                record(id(writer), serial[step], done[0, 0, step])
        if chance.random() < 0.3:
            envs.end_episode(env=1)
            other.end_episode()
            last.pop(1, None)
            last.pop(id(other), None)
        first = max(0, len(before) - capacity)
        assert len(table) == len(before) - first

    assert list(table.ids()) == list(table.read(table.ids())["serial"]) == list(range(first, len(before)))
    for length in {1, min(3, capacity), min(25, capacity)}:
        valid = {(last_row,) for last_row in range(first, len(before))}
        for _ in range(length - 1):
            valid = {(before[s[0]], *s) for s in valid if before[s[0]] is not None and before[s[0]] >= first}
        if not valid:
            with pytest.raises(rlshm.Timeout):
                table.sample_slices(1, length, timeout=0)
            continue
        table.seed(seed)
        batch = table.sample_slices(25 * len(valid), length)
        assert (batch["serial"] == batch.ids).all()
        assert set(map(tuple, batch.ids.tolist())) == valid


def test_the_mask_leaves_out_rows_of_one_step(job):
    envs = job.table("replay", capacity=100).writer(envs=3)
    for step in range(4):
        ids = envs.append(
            {"x": np.arange(3) * 10 + step, "done": np.zeros(3, bool)}, mask=[True, step != 1, False]
        )
        assert (ids[1] == -1) == (step == 1) and ids[2] == -1
    assert sorted(envs.table.read(envs.table.ids())["x"]) == [0, 1, 2, 3, 10, 12, 13]
    envs.end_episode()
    envs.append({"x": np.arange(3), "done": np.zeros(3, bool)})
    assert (envs.table.sample_slices(20, 4)["x"] == [0, 1, 2, 3]).all()


@pytest.mark.parametrize(
    ("options", "longest"),
    [
        ({}, 4),  # only the flags under `next` count
        ({"episode_end": "done"}, 2),
        ({"episode_end": ["life_lost"]}, 3),
        ({"episode_end": ("next", "truncated")}, 4),
        ({"episode_end": [("next", "truncated"), "life_lost"]}, 3),
        ({"episode_end": ()}, 12),
    ],
)
def test_which_fields_end_an_episode(job, options, longest):
    step = np.arange(1, 13)
    table = job.table("replay", capacity=100, **options)
    lost = np.where(step % 3 == 0, 1.0, -0.0)
    table.extend({"done": step % 2 == 0, "life_lost": lost, "next": {"truncated": (step % 4 == 0)[:, None]}})
    assert table.sample_slices(1, longest).ids.shape == (1, longest)
    with pytest.raises(rlshm.Timeout, match=f"{longest + 1} rows of one episode"):
        table.sample_slices(1, longest + 1, timeout=0.01)


@pytest.mark.parametrize("width", [0, 3, 100, 600, 40_000])
def test_rows_of_any_size_come_back(job, width):
    table = job.table("replay", capacity=300)
    table.extend(rows(1, 0, 400, width))
    assert len(stored(table).ids) == 300
    assert_whole(table.sample(70))
    assert_whole_slices(table.sample_slices(20, 4))


def test_out_is_filled_in_place(job):
    table = job.table("replay", capacity=1000)
    table.extend(rows(1, 0, 1000))
    for draw in (lambda **out: table.sample(64, **out), lambda **out: table.sample_slices(16, 4, **out)):
        batch = draw()
        payload, ids, earlier = batch["payload"], batch.ids, batch.ids.copy()
        assert draw(out=batch) is batch
        assert batch["payload"] is payload and batch.ids is ids and (ids != earlier).any()
        assert (batch["next"]["serial"] == ids).all()
        assert_whole(draw(out=tree_map(np.zeros_like, dict(batch))))


@pytest.mark.parametrize("width", [8, 5000])
def test_a_batch_is_never_changed_by_later_ones(job, width):
    table = job.table("replay", capacity=1000)
    table.extend(rows(1, 0, 1000, width))
    part = table.sample(16)["payload"][3:]
    buffer = memoryview(table.sample(16).ids)
    watched = weakref.ref(table.sample(16)["writer"])
    expected = part.copy(), buffer.tolist()
    for _ in range(5):
        batch = table.sample(16)
        assert batch["writer"] is not watched()
        assert_whole(batch)
        batch["next"]["serial"].flags.writeable = False
        batch["payload"].resize(16 * width)
        batch["next"]["done"].dtype = np.int8
    assert (part == expected[0]).all() and buffer.tolist() == expected[1]
    assert (
        table.sample(16)["next"]["serial"].flags.writeable and table.sample(16)["next"]["done"].dtype == bool
    )


def test_read_follows_the_shape_of_its_ids(job):
    table = job.table("replay", capacity=10)
    with pytest.raises(rlshm.NotFound):
        table.read([0])
    table.extend(rows(1, 0, 15))
    assert table.read(7)["payload"].shape == (8,)
    assert table.read([])["payload"].shape == (0, 8)
    assert table.read(np.array([[5, 7], [6, 14]]).T)["next"]["serial"].tolist() == [[5, 6], [7, 14]]
    for missing in (4, 15, -1):
        with pytest.raises(rlshm.NotFound, match=f"no row {missing}"):
            table.read([5, missing])


def test_a_sampler_waits_for_the_table_its_fields_and_its_rows(job, remote):
    sampler = remote(job=job)
    sampler.start("job.table('replay').sample_slices(2, 3)")
    assert sampler.is_busy(0.1)
    table = job.table("replay", capacity=10)
    for serial in range(3):
        assert sampler.is_busy(0.1)
        table.append(row(1, serial))
    assert sampler.result().ids.tolist() == [[0, 1, 2]] * 2


def test_writers_race_to_fix_the_fields(job, remote):
    job.table("replay", capacity=2_000_000)
    writers = [remote(job=job) for _ in range(3)]
    for writer, first in zip(
        writers,
        ["{'a': 1.0, 'b': 2}", "{'b': 2, 'a': np.float32(1)}", "{'a': 1.0, 'b': np.int8(2)}"],
        strict=True,
    ):
        writer.start(f"job.table('replay').append({first})")
    assert sorted(writer.result() for writer in writers) == [0, 1, 2]
    batch = job.table("replay").read([0, 1, 2])
    assert (batch["a"] == 1).all() and (batch["b"] == 2).all()


def test_both_spellings_of_a_nested_key_open_a_table(job):
    job.table("replay", capacity=10, episode_end=("next", "done")).append(row(1, 0))
    assert len(job.table("replay", episode_end="next.done")) == 1


def test_batches_are_drawn_ahead_until_the_iterator_is_dropped(job):
    table = job.table("replay", capacity=100)
    threading.Timer(0.3, table.extend, [rows(1, 0, 100)]).start()
    single, sliced = table.batches(8, device="cpu"), table.batches(4, slice_len=3, prefetch=1)
    for _ in range(10):
        assert_whole(next(single))
        assert_whole_slices(next(sliced))
    del single
    job.remove("replay")
    with pytest.raises(rlshm.NotFound):
        list(sliced)
    eventually(lambda: not any(thread.name == "rlshm-prefetch" for thread in threading.enumerate()))
    with pytest.raises(rlshm.SchemaError, match='framework="torch"'):
        table.sample(1, device="cuda:0")
