"""Compressed fields, text, bytes and ragged arrays."""

import random

import numpy as np
import pytest
import torch
from chats import as_columns, assert_chats, chat

import rlshm

FRAMES = {"frame_stack": {"obs": 4}, "next_of": {"obs": "next.obs"}, "compress": ["obs"]}


@pytest.fixture
def service(boot):
    return boot()


def frame(number, noise):
    """A screen with one thing that moves, of which the first `noise` rows cannot be compressed."""
    screen = np.tile(np.arange(40, dtype="u1"), (40, 1))
    screen[number % 40, number // 40 % 40] = 255
    screen[:noise] = np.random.default_rng(number % 2**32).integers(0, 256, (noise, 40))
    return screen


def steps(first, count, noise=0, axis=0):
    frames = [frame(n, noise) for n in range(first, first + count + 4)]
    stacks = np.stack([np.stack(frames[n : n + 4], axis) for n in range(count + 1)])
    numbers = np.arange(first, first + count)
    return {
        "n": numbers,
        "noise": np.full(count, noise),
        "obs": stacks[:-1],
        "next": {"obs": stacks[1:]},
        "done": numbers % 25 == 24,
    }


def assert_right(batch, axis=0):
    obs, after = (each.reshape(-1, *each.shape[-3:]) for each in (batch["obs"], batch["next"]["obs"]))
    for i, (number, noise) in enumerate(zip(batch["n"].ravel(), batch["noise"].ravel(), strict=True)):
        wanted = steps(number, 1, noise, axis)
        assert np.array_equal(obs[i], wanted["obs"][0]) and np.array_equal(after[i], wanted["next"]["obs"][0])


def memory(job):
    return job.status()["memory_bytes"]


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("options", [FRAMES, {"compress": ["obs", "next"]}, FRAMES | {"memory": "1M"}])
def test_compressed_rows_come_back_whole_as_compression_gets_worse(job, axis, options):
    table = job.table("t", 1500, alpha=0.5, frame_axis=axis if "frame_stack" in options else 0, **options)
    for lap, noise in enumerate([0, 3, 40, 0]):
        table.extend(steps(lap * 1100, 1100, noise, axis))
        assert len(table) == min(1500, 1100 * (lap + 1))
        for batch in table.sample(20), table.sample_slices(3, 6), table[:3], table[-3:]:
            assert_right(batch, axis)
        if lap == 2:
            job.checkpoint("saved")
            job.restore("saved")
    assert (table[:]["n"] == np.arange(2900, 4400)).all()


def test_compression_saves_memory_and_the_ring_stops_growing(job):
    table, rows = job.table("t", 20_000, **FRAMES), steps(0, 1000)
    for _ in range(25):
        table.extend(rows)
    full = memory(job)
    for _ in range(25):
        table.extend(rows)
    assert len(table) == 20_000 and memory(job) <= full < 20_000 * 1600 / 3


def test_spilled_blocks_are_deleted_once_their_rows_are_gone(service, job):
    table, rows = job.table("t", 1000, memory="1M", **FRAMES), steps(0, 500, noise=40)
    for _ in range(20):
        table.extend(rows)
    assert 1e6 < job.status()["things"][0]["spilled_bytes"] < 4e6
    assert_right(table[:5])


def test_a_write_that_does_not_fit_is_refused_and_costs_no_row(start_service):
    start_service("--memory", "16M")
    table, written = rlshm.attach("test").table("t", 20_000, **FRAMES), 0
    with pytest.raises(rlshm.NoSpace, match="more --memory"):
        while True:
            table.extend(steps(written, 500, noise=40))
            written += 500
    assert len(table) >= written > 1000
    assert_right(table[:20])


def test_environments_n_step_returns_and_resizes(job):
    table = job.table("t", 600, truncated=None, **FRAMES)
    writer = table.writer(3)
    for first in range(0, 300, 50):
        parts = [steps(1000 * env + first, 50) | {"reward": np.ones(50, "f4")} for env in range(3)]
        writer.extend(torch.utils._pytree.tree_map(lambda *each: np.stack(each), *parts))
        table.resize(600 + first)
    batch = table.sample(40, n_step=3, gamma=1.0)
    for obs, number, length in zip(batch["next"]["obs"], batch["n"], batch["reward"], strict=True):
        assert np.array_equal(obs[0], frame(number + int(length), 0))
    assert_right(table.sample_slices(2, 150, cross_episodes=True))


@pytest.mark.parametrize("size", [1, 70, 300, 7056, 61_440, 61_441, 200_000])
def test_frames_of_any_size_come_back_as_the_codec_changes(job, size):
    table, rng = job.table("t", 300, compress="x"), np.random.default_rng(size)
    rows = np.tile((np.arange(size) // 500).astype("u1"), (300, 1))
    rows[np.arange(300), rng.integers(size, size=300)] += 1
    for noisy in slice(70, 73), slice(130, 180):
        rows[noisy] = rng.integers(256, size=rows[noisy].shape)
    table.extend({"x": rows})
    batch = table.sample(500)
    assert np.array_equal(table[:]["x"], rows) and np.array_equal(batch["x"], rows[batch.ids])


def test_a_frame_that_looks_like_a_zstd_dictionary_is_no_different(job):
    table, rows = job.table("t", 9, compress="x"), np.full((9, 100), 0xEC30A437, "u4")
    table.extend({"x": rows})
    assert np.array_equal(table[:]["x"], rows)


def test_damaged_bytes_are_corrupt_and_never_a_wrong_frame(job):
    table, rng, found = job.table("t", 40, **FRAMES), random.Random(0), 0
    table.extend(steps(0, 40, noise=1))
    with open("/proc/self/maps") as maps:
        starts = [int(line.split("-")[0], 16) for line in maps if "rlshm" in line and " rw-s " in line]
    with open("/proc/self/mem", "r+b", buffering=0) as memory:

        def peek(address, size):
            memory.seek(address)
            return memory.read(size)

        [ring] = [start for start in starts if b"\x28\xb5\x2f\xfd" in peek(start + 4096, 1024)]
        for _ in range(300):
            address = ring + 4096 + 128 * rng.randrange(80) + rng.randrange(24, 128)
            byte = peek(address, 1)
            memory.seek(address), memory.write(bytes([byte[0] ^ 1 << rng.randrange(8)]))
            try:
                assert np.array_equal(table[:]["obs"], steps(0, 40, noise=1)["obs"])
            except rlshm.Corrupt as error:
                found += "are damaged" in str(error)
            memory.seek(address), memory.write(byte)
    assert found > 100


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensordict"])
@pytest.mark.parametrize("options", [{}, {"compress": ["prompt", "seq"], "alpha": 1.0}, {"memory": "1M"}])
def test_variable_fields_through_every_call(service, framework, options):
    job = rlshm.attach("test", framework=framework)
    job.table("t", 200, ragged=["seq"], **options)
    table = job.table("t")
    table.extend(as_columns([chat(n) for n in range(300)]))
    for n in range(300, 320):
        table.append(chat(n))
    job.checkpoint("saved")
    job.restore("saved")
    cursor = table.cursor("c", slice_len=3)
    batches = [
        table.sample(9),
        table.sample_slices(4, 3),
        table.sample_slices(4, 3, fresh=cursor),
        table[-7:],
        table[0],
    ]
    batches += [
        cursor.take(99, at_least=1),
        *table.epoch(90),
        next(table.batches(5)),
        rlshm.mix({table: 1}).sample(4),
    ]
    for batch in batches:
        assert_chats(batch)
    assert len(table) == 200 and table.fields["seq.boxes"] == ("float32", (None, 4))
    assert table.fields["prompt"] == ("str", ()) and table.options["ragged"] == ["seq"]


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensordict"])
def test_a_padded_batch_is_written_back_with_its_own_lengths(service, framework):
    job = rlshm.attach("test", framework=framework)
    first, second = (job.table(name, 20, ragged=["seq"]) for name in "ab")
    first.extend(as_columns([chat(n) for n in range(20)]))
    second.extend(first[:])
    assert_chats(second[:])


def test_lengths_that_no_longer_fit_never_cut_a_value(job):
    table = job.table("t", 20, ragged="x")
    table.extend({"x": [[1], [2, 3, 4]]})
    batch = table[:]
    batch["x"] = batch["x"][::-1]
    with pytest.raises(rlshm.SchemaError, match=r"x does not fit the batch's \.lengths"):
        table.extend(batch)
    batch["x"] = [[7] * 4, [8] * 5]
    assert table.read(table.extend(batch)).lengths["x"].tolist() == [4, 5]


def test_the_limit_of_spilled_values_holds_for_every_write(job):
    table, blob = job.table("t", 2000, memory="1M"), bytes(30_000)
    with pytest.raises(rlshm.NoSpace, match="the most for its memory="):
        table.extend({"blob": [blob] * 2000})
    for _ in range(20):
        with pytest.raises(rlshm.NoSpace):
            table.extend({"blob": [blob] * 50})
    assert len(table) * len(blob) > 25 << 20 and table[0]["blob"] == blob


def test_values_as_users_give_them(job):
    table = job.table("t", 20, ragged="tokens", episode_end=())
    table.extend({"tokens": [[], [1, 2]], "text": np.array(["a", "bc"])})
    table.append({"tokens": torch.arange(6, dtype=torch.int16)[::2], "text": "\udc80"})
    table.extend({"tokens": np.ones((1, 2), "u1"), "text": ("d",)})
    table.writer(2).extend({"tokens": [[[5]], [[6]]], "text": [["e"], ["f"]]}, mask=[[False], [True]])
    batch = table[:]
    assert batch["tokens"].tolist() == [[0, 0, 0], [1, 2, 0], [0, 2, 4], [1, 1, 0], [6, 0, 0]]
    assert batch["text"] == ["a", "bc", "\udc80", "d", "f"] and batch.lengths["tokens"].tolist() == [
        0,
        2,
        3,
        2,
        1,
    ]
    padded = table.sample_slices(30, 5, pad=True, fields=["text"])
    assert all(texts[-1] == "" for texts in padded["text"])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"tokens": [[0.5]]}, "tokens is int64, and a value given as float64 does not fit"),
        ({"tokens": [[[1]]]}, r"tokens is int64\[any\]"),
        ({"tokens": ["abc"]}, "tokens"),
        ({"tokens": [np.broadcast_to(0, (1 << 25) + 1)]}, "at most 256 MiB"),
        ({"text": "a"}, "text must be a list with a value for each row"),
        ({"text": [b"a"]}, "text is text"),
        ({"text": ["a", "b"]}, "text"),
    ],
)
def test_a_wrong_value_stores_nothing(job, wrong, message):
    table = job.table("t", 20, ragged="tokens", like={"tokens": np.arange(3), "text": "example"})
    with pytest.raises(rlshm.SchemaError, match=message):
        table.extend({"tokens": [[1]], "text": ["a"]} | wrong)
    assert table.rows_written == 0


def test_a_value_far_larger_than_the_ring_makes_it_grow(job):
    table, large = job.table("t", 3), np.random.default_rng(0).bytes(30_000_000)
    for blob in b"a", large, b"b":
        table.append({"blob": blob})
    assert table[:]["blob"] == [b"a", large, b"b"]
    with pytest.raises(rlshm.SchemaError, match="out= does not go with blob"):
        table.sample(3, out=table.sample(3))


WRITE = (
    "[job.table('t').append({'n': n, 'text': str(n) * 2000}) for n in range(first, first + count)] and None"
)


@pytest.mark.parametrize("point", ["table.reserved", "table.claimed", "table.filled", "frames.written"])
def test_a_writer_stopped_among_its_blocks_harms_no_other_row(job, remote, point):
    table = job.table("t", 2000, like={"n": 0, "text": ""})
    stopped, other = remote(faults=True, job=job, first=0, count=1), remote(job=job, first=1, count=1500)
    stopped.stop_at(point, WRITE)
    other.run(WRITE)
    stopped.resume()
    stopped.result()
    batch = table[:]
    assert sorted(batch["n"]) == list(range(1501)) and batch["text"] == [str(n) * 2000 for n in batch["n"]]


def test_a_mix_refuses_variable_fields_that_differ(job):
    tables = [job.table("a", 9, ragged="x"), job.table("b", 9, ragged="x"), job.table("c", 9)]
    for table, value in zip(tables, [np.ones(2, "u1"), np.ones(2, "i8"), "text"], strict=True):
        table.append({"x": value})
    for other, message in (tables[1], r"\[0\] in table"), (tables[2], "in only one of"):
        with pytest.raises(rlshm.SchemaError, match=message):
            rlshm.mix({tables[0]: 1, other: 1}).sample(2)
