"""Every sampler against the plain model, in every kind of table."""

import copy
import itertools

import numpy as np
import pytest
from model_table import SHARING, Game, Model, assert_follows, play, stacked
from rows import tree_map

import rlshm

GAMMA, BETA = 0.9, 0.7


def check(table, model, length, pad, weighting, n_step):
    expected = model.slices(length or 1, pad, weighting, n_step or 1)
    options = {"timeout": 0} | ({"n_step": n_step, "gamma": GAMMA} if n_step else {})
    options |= {} if model.alpha is None else {"beta": BETA}

    def draw(count):
        if length:
            return table.sample_slices(count, length, pad=pad, weighting=weighting, **options)
        return table.sample(count, **options)

    if not expected:
        with pytest.raises(rlshm.Timeout):
            draw(1)
        return
    batch = draw(40 * len(expected) if table.name == "resident" else 8 * len(expected))
    ids = batch.ids.reshape(len(batch.ids), -1)
    assert_follows(ids[:, 0], {id: chance for id, (chance, _) in expected.items()})
    if model.alpha is not None and weighting == "episode":
        even = copy.copy(model)
        even.leaf = lambda id: 1
        unbiased = even.slices(length, pad, weighting, n_step or 1)
        weights = np.array([expected[id][0] / unbiased[id][0] for id in ids[:, 0]]) ** -BETA
        np.testing.assert_allclose(batch.weights, weights / weights.max(), 1e-5)
    elif model.alpha is not None:
        least = min(map(model.leaf, model.ids()))
        np.testing.assert_allclose(
            batch.weights, [(model.leaf(id) / least) ** -BETA for id in ids[:, 0]], 1e-5
        )
    for index in range(min(len(ids), 25)):
        chains = expected[ids[index, 0]][1]
        assert ids[index].tolist() == [chain[0] for chain in chains] + [-1] * (ids.shape[1] - len(chains))
        rows, discounts = zip(*(model.transition(chain, GAMMA) for chain in chains), strict=True)
        tree_map(lambda got, wanted: assert_padded(got[index], wanted, length), dict(batch), stacked(rows))  # noqa: B023
        if n_step:
            assert_padded(batch.discounts[index], np.array(discounts), length)
    if pad:
        assert (batch.mask == (ids >= 0)).all()


def assert_padded(got, wanted, length):
    got = got if length else got[None]
    assert np.allclose(got[: len(wanted)], wanted, 1e-6, 0) and not got[len(wanted) :].any()


@pytest.mark.parametrize("spills", [False, True], ids=["resident", "spilling"])
@pytest.mark.parametrize("sharing", [{}, SHARING], ids=["plain", "shared"])
@pytest.mark.parametrize("alpha", [None, 0.8], ids=["uniform", "prioritized"])
def test_samplers_agree_with_the_model(boot, alpha, sharing, spills):
    boot()
    job, capacity = rlshm.attach("test"), 150
    memory = ("280K" if sharing else "140K") if spills else None
    table = job.table("spilling" if spills else "resident", capacity, alpha=alpha, memory=memory, **sharing)
    model, game = (
        Model(capacity, alpha),
        Game(np.random.default_rng([bool(alpha), bool(sharing), spills]), 600),
    )
    writers = [table, table.writer(3), table.writer(1)]
    table.seed(1)
    for steps in (2, 15, 20, 70):
        play(table, writers, model, game, steps)
        assert table.ids().tolist() == model.ids() and len(table) == len(model.ids())
        for length, pad, weighting, n_step in itertools.product(
            (0, 1, 4), (False, True), ("slice", "episode"), (None, 3)
        ):
            if length or (not pad and weighting == "slice"):
                check(table, model, length, pad, weighting, n_step)
        check(table, model, 40, False, "slice", None)
        for n_step in (None, 3):
            batches = list(table.epoch(32, n_step=n_step))
            assert sorted(id for batch in batches for id in batch.ids) == sorted(
                model.slices(n_step=n_step or 1)
            )
            assert all(len(batch["obs"]) == 32 for batch in batches[:-1])
    assert bool(job.status()["disk_bytes"]) == spills
    job.restore(job.checkpoint())
    assert table.ids().tolist() == model.ids()
    for options in [(0, False, "slice", None), (4, True, "episode", None), (0, False, "slice", 3)]:
        check(table, model, *options)


def test_an_epoch_skips_rows_that_are_overwritten_meanwhile_and_is_seeded(job):
    table = job.table("replay", 100)
    assert list(table.epoch(10)) == []
    table.extend({"x": np.arange(100)})
    orders = [table.seed(seed) or next(table.epoch(1000)).ids.tolist() for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2] != sorted(orders[2])
    epoch = table.epoch(10)
    first = next(epoch).ids.tolist()
    table.extend({"x": np.arange(100, 150)})
    assert sorted(x for batch in epoch for x in batch["x"]) == sorted(set(range(50, 100)) - set(first))


@pytest.mark.parametrize(
    ("flags", "discounts"),
    [
        ({"terminated": 1}, [0.25, 0, 0]),
        ({"done": 1, "truncated": 1}, [0.25, 0.25, 0.5]),
        ({"done": 1, "truncated": 0}, [0.25, 0, 0]),
        ({"done": 1, "terminated": 0}, [0.25, 0.25, 0.5]),
        ({"terminated": 1, "truncated": 1}, [0.25, 0, 0]),
    ],
)
def test_n_step_in_flat_rows(job, flags, discounts):
    table = job.table("replay", 10)
    ends = {name: np.array([0, 0, value], bool) for name, value in flags.items()}
    table.extend({"obs": np.arange(3), "next_obs": np.arange(1, 4), "pay": np.float16([1, 2, 4]), **ends})
    batch = table.sample(200, n_step=2, gamma=0.5, reward="pay")
    found = zip(batch["obs"], batch["next_obs"], batch["pay"], batch.discounts, strict=True)
    assert sorted(set(found)) == list(zip([0, 1, 2], [2, 3, 3], [2, 4, 4], discounts, strict=True))
    assert table.sample(200, n_step=2, gamma=0.5, reward="pay", out=batch) is batch


@pytest.mark.parametrize("framework", ["torch", "tensordict"])
def test_labels_come_in_the_framework_and_survive_pickling(service, framework):
    import pickle

    table = rlshm.attach("test", framework=framework).table("replay", 10, alpha=1.0, truncated=None)
    table.extend({"reward": np.ones(3), "done": np.array([0, 0, 1], bool)})
    batch = table.sample_slices(2, 4, pad=True, n_step=1)
    for each in (batch, pickle.loads(pickle.dumps(batch))) if framework == "torch" else (batch,):
        assert [str(label.dtype) for label in (each.weights, each.discounts, each.mask)] == [
            "torch.float32"
        ] * 2 + ["torch.bool"]
    assert [len(part.ids) for part in table.epoch(2)] == [2, 1]
    assert next(table.batches(2, n_step=2, beta=1.0)).discounts.shape == (2,)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("sample(1, beta=0.4)", "alpha="),
        ("sample(1, gamma=0.9)", "without n_step="),
        ("sample(1, n_step=0)", "at least 1"),
        ("sample(1, n_step=2, gamma=1.5)", "0 to 1"),
        ("sample(1, n_step=2, gamma=float('nan'))", "finite"),
        ("sample(1, n_step=2, reward='absent')", "no field absent"),
        ("sample(1, n_step=2, reward='count')", "floating-point"),
        ("sample(1, n_step=2, out=table.sample(1))", "no .discounts"),
        ("sample_slices(1, 2, weighting='trajectory')", '"slice" or "episode"'),
        ("epoch(0)", "at least 1"),
        ("update_priorities([0], 1.0)", "alpha="),
        ("append({'reward': 1.0, 'count': 1, 'done': True}, priority=1)", "alpha="),
    ],
)
def test_a_wrong_option_is_named(job, call, words):
    table = job.table("replay", 10)
    table.append({"reward": 1.0, "count": 1, "done": True})
    with pytest.raises(rlshm.SchemaError, match=words):
        eval(f"table.{call}")
    assert len(table) == 1


def test_an_object_that_has_not_been_used_keeps_its_fields_through_a_clear(job):
    table = job.table("t", 10, like={"x": np.float32(0)})
    reader = job.table("t")
    table.clear()
    assert reader[:]["x"].shape == (0,)
    table.append({"x": 1.0})
    assert table[:]["x"].dtype == reader[:]["x"].dtype == np.float32


def test_clear_empties_a_table_for_everyone_and_keeps_its_options(job, remote):
    table = job.table("replay", 10, alpha=0.5, next_of={"a": "b"})
    other = remote(table=table)
    other.run("table.append({'a': 1, 'b': 2})")
    used = job.status()["memory_bytes"]
    table.clear()
    assert (len(table), other.run("len(table)"), table.alpha) == (0, 0, 0.5)
    assert other.run("table.append({'a': 2, 'b': 3})") == 0 and table.sample(1)["a"] == 2
    assert job.status()["memory_bytes"] == used
