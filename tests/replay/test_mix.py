"""Batches from several tables."""

import pickle

import numpy as np
import pytest
from rows import assert_future, assert_uniform, assert_whole, assert_whole_slices, row, rows

import rlshm


@pytest.fixture
def tables(job):
    """The second is prioritized, and has its fields in another order."""
    online, offline = job.table("online", 50), job.table("offline", 30, alpha=1.0)
    online.extend(rows(0, 0, 70))
    offline.extend(dict(reversed(rows(1, 0, 30).items())))
    return online, offline


def test_shares_are_exact_and_rows_uniform(tables):
    online, offline = tables
    online.seed(1)
    offline.seed(2)
    mixed = rlshm.mix({online: 3, offline: 7})
    batch = mixed.sample(10_000)
    assert_whole(batch)
    assert batch.sources.tolist() == batch["writer"].tolist() == [0] * 3000 + [1] * 7000
    assert (batch.ids == batch["next"]["serial"]).all()
    assert_uniform(batch.ids[:3000], range(20, 70))
    assert_uniform(batch.ids[3000:], range(30))
    assert {mixed.sample(10).sources.sum() for _ in range(300)} == {7} and len(mixed.sample(0).ids) == 0
    assert repr(pickle.loads(pickle.dumps(mixed))) == "<rlshm.Mix: 0.3 of 'online', 0.7 of 'offline'>"


def test_a_share_that_is_not_whole_is_right_on_average(tables):
    tables[0].seed(1)
    mixed = rlshm.mix(dict(zip(tables, (0.95, 0.05), strict=True)))
    counts = [mixed.sample(4).sources.sum() for _ in range(2000)]
    assert set(counts) == {0, 1} and abs(np.mean(counts) - 0.2) < 0.04


def test_priorities_go_to_each_rows_own_table(job, tables):
    online, offline = tables
    third = job.table("third", 30, alpha=4.0)
    third.extend(rows(2, 0, 30))
    mixed = rlshm.mix({online: 1, offline: 1, third: 1})
    batch = mixed.sample_slices(300, 2)
    mixed.update_priorities(batch, 1.0 + batch.sources)
    for table, source in (offline, 1), (third, 2):
        np.testing.assert_allclose(table.priorities(batch.ids[batch.sources == source]), 1 + source, 1e-5)
    with pytest.raises(rlshm.SchemaError, match="priority"):
        mixed.update_priorities(batch, 1e20)
    assert offline.priorities(offline.ids()).max() < 3
    offline.update_priorities(offline.ids(), np.arange(1.0, 31))
    batch = rlshm.mix({online: 1, offline: 1}).sample(40, beta=1.0)
    np.testing.assert_allclose(batch.weights, np.r_[np.ones(20), 1 / (batch.ids[20:] + 1)], 1e-5)


def test_the_options_of_a_sample(tables):
    mixed = rlshm.mix(dict.fromkeys(tables, 0.5))
    slices = mixed.sample_slices(6, 4)
    assert mixed.sample_slices(6, 4, out=slices) is slices
    assert_whole_slices(slices)
    assert slices.sources.tolist() == slices["writer"][:, 0].tolist() == [0, 0, 0, 1, 1, 1]
    assert (np.diff(mixed.sample_slices(4, 20, cross_episodes=True)["next"]["serial"]) == 1).all()
    padded = mixed.sample_slices(40, 9, pad=True, fields=["writer"])
    assert (
        list(padded) == ["writer"]
        and (padded.mask == (padded.ids >= 0)).all()
        and not padded.mask[:, 7].any()
    )
    assert_future(next(mixed.batches(64, future={"later": "payload"})))


def test_returns_from_tables_that_spill_or_share_frames(boot):
    boot()
    job, count = rlshm.attach("test", framework="tensordict"), 3000
    step = np.arange(count)
    written = {"obs": step[:, None] + np.zeros(100, int), "reward": np.ones(count), "terminated": step < 0}
    written["next"] = {"obs": written["obs"] + 1}
    spilled, shared = job.table("a", count, memory="1M"), job.table("b", count, next_of={"obs": "next.obs"})
    for table in spilled, shared:
        table.extend(written)
    batch = rlshm.mix({spilled: 1, shared: 3}).sample(64, n_step=3, gamma=0.5)
    assert batch.shape == (64,) and batch.sources.sum() == 48 and (batch.discounts == 0.125).all()
    assert (batch["reward"] == 1.75).all() and (batch["next", "obs"] == batch.ids[:, None] + 3).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": 1}, 'table "other" has field extra, and table "online" lacks it'),
        ({"next": {"serial": 1}}, 'table "online" has field next.done, and table "other" lacks it'),
        ({"payload": np.zeros(3, int)}, r'field payload is int64\[8\] in table "online" and int64\[3\]'),
        ({"payload": np.zeros(8)}, r"field payload is int64\[8\] .* and float64\[8\]"),
    ],
)
def test_fields_must_agree_unless_they_are_left_out(job, tables, change, message):
    other = job.table("other", 5)
    other.append(row(1, 0) | change)
    mixed = rlshm.mix({tables[0]: 1, other: 1})
    with pytest.raises(rlshm.SchemaError, match=message):
        mixed.sample(4)
    assert mixed.sample(4, fields=["writer"])["writer"].tolist() == [0, 0, 1, 1]


def test_a_sample_that_times_out_is_not_counted_and_a_share_of_zero_is_not_awaited(job, tables):
    limited = job.table("limited", 100, samples_per_insert=1, tolerance=50)
    limited.extend(rows(0, 0, 10))
    empty = job.table("empty", 10, like=row(0, 0))
    for _ in range(5):
        with pytest.raises(rlshm.Timeout, match='a row in table "empty"'):
            rlshm.mix({limited: 1, empty: 1}).sample(60, timeout=0)
    assert len(rlshm.mix({limited: 1, empty: 0}).sample(50, timeout=0).ids) == 50


def test_bad_arguments(job, tables):
    online, offline = tables
    as_torch = rlshm.attach("test", framework="torch").table("online")
    for shares, message in [
        ({}, "a mix is a dict"),
        ([online], "a mix is a dict"),
        ({"online": 1}, "a mix is a dict"),
        ({online: 0}, "not all 0"),
        ({online: 2, offline: -1}, "at least 0"),
        ({online: float("nan")}, "finite"),
        ({online: 1, as_torch: 1}, "one framework"),
        ({job.table("online"): 1 for _ in range(65)}, "1 to 64 tables"),
    ]:
        with pytest.raises(rlshm.SchemaError, match=message):
            rlshm.mix(shares).sample(1)
    plain = rlshm.mix({online: 1})
    batch = plain.sample(2)
    for call, message in [
        (lambda: plain.sample(2, beta=0.5), "beta= needs a table with alpha="),
        (lambda: plain.update_priorities(batch, 1), "needs a table with alpha="),
        (lambda: plain.update_priorities(batch.ids, 1), "by the batch itself"),
        (lambda: plain.sample(2, out=online.sample(2)), "no .sources"),
        (
            lambda: rlshm.mix({offline: 1}).update_priorities(
                rlshm.mix({online: 1, offline: 1}).sample(2), 1
            ),
            "source 1",
        ),
    ]:
        with pytest.raises(rlshm.SchemaError, match=message):
            call()
