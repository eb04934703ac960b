"""fields=, future= and cross_episodes=, against the plain model in every kind of table."""

import itertools

import numpy as np
import pytest
from model_table import SHARING, Game, Model, assert_follows, play
from rows import EPISODE, assert_future, assert_whole, row, rows

import rlshm

GAMMA = 0.9
FIELDS = [None, ["action"], ["next"], ["obs", ("next", "reward")], ["next.obs", "action"]]
FUTURE = {"goal": "next.obs", "outcome": "next", "again": ("next", "obs")}


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {path: leaf for key, each in tree.items() for path, leaf in flat(each, f"{prefix}{key}.").items()}


def chosen(tree, fields):
    names = [name if isinstance(name, str) else ".".join(name) for name in fields or tree]
    return {path: leaf for path, leaf in flat(tree).items() if path in names or path.split(".")[0] in names}


def check_future(model, id, added):
    """The added fields are those of one step of the row's episode, from the row on."""
    (step,) = (each for each in model.later(id) if same(model.rows[each]["next"], added["outcome"]))
    assert (added["goal"] == model.rows[step]["next"]["obs"]).all() and (
        added["again"] == added["goal"]
    ).all()


def same(wanted, got):
    return all(np.array_equal(wanted[key], got[key]) for key in wanted)


def check(table, model, chance, length, crosses, pad, n_step):
    expected = model.slices(length, pad, n_step=n_step or 1, crosses=crosses)
    fields, future = FIELDS[chance.integers(len(FIELDS))], FUTURE if chance.random() < 0.6 else None
    options = {"fields": fields, "future": future, "cross_episodes": crosses, "pad": pad, "timeout": 0}
    options |= {"n_step": n_step, "gamma": GAMMA} if n_step else {}
    if not expected:
        with pytest.raises(rlshm.Timeout):
            table.sample_slices(1, length, **options)
        return
    batch = table.sample_slices(12 * len(expected), length, **options)
    assert_follows(batch.ids[:, 0], {id: weight for id, (weight, _) in expected.items()})
    added = {name: batch.pop(name) for name in future or ()}
    for index in range(8):
        chains = expected[batch.ids[index, 0]][1]
        assert batch.ids[index].tolist() == [chain[0] for chain in chains] + [-1] * (length - len(chains))
        assert not any(leaf[index, len(chains) :].any() for leaf in flat(batch | added).values())
        for step, chain in enumerate(chains):
            wanted, discount = model.transition(chain, GAMMA)
            assert flat(batch).keys() == chosen(wanted, fields).keys()
            for path, leaf in chosen(wanted, fields).items():
                assert np.allclose(flat(batch)[path][index, step], leaf), path
            assert not n_step or np.isclose(batch.discounts[index, step], discount)
            if future:
                outcome = {key: leaf[index, step] for key, leaf in added["outcome"].items()}
                goals = {name: added[name][index, step] for name in ("goal", "again")}
                check_future(model, chain[0], goals | {"outcome": outcome})


@pytest.mark.parametrize("kind", ["plain", "prioritized", "frames", "spilled", "all"])
def test_every_pairing_follows_the_model(boot, kind):
    boot()
    chance, spills = np.random.default_rng(list(kind.encode())), kind in ("spilled", "all")
    alpha = 0.8 if kind in ("prioritized", "all") else None
    options = (SHARING if kind in ("frames", "all") else {}) | (
        {"memory": "280K" if kind == "all" else "140K"} if spills else {}
    )
    table = rlshm.attach("test").table("replay", 150, alpha=alpha, **options)
    model, game = Model(table.capacity, alpha), Game(chance, 600 if spills else 4)
    writers = [table, table.writer(2), table.writer(3)]
    table.seed(1)
    for steps in (3, 60):
        play(table, writers, model, game, steps)
        for pairing in itertools.product([1, 9], [False, True], [False, True], [None, 3]):
            check(table, model, chance, *pairing)
        for fields in FIELDS:
            parts = list(table.epoch(32, fields=fields))
            assert sorted(np.concatenate([part.ids for part in parts]).tolist()) == model.ids()
            read = table.read(parts[0].ids, fields=fields)
            assert flat(read).keys() == chosen(model.rows[0], fields).keys() and same(
                flat(read), flat(parts[0])
            )
            assert same(chosen(model.rows[read.ids[0]], fields), {k: v[0] for k, v in flat(read).items()})
    assert bool(rlshm.attach("test").status()["disk_bytes"]) == spills


def test_each_later_step_is_as_likely_also_in_an_open_episode(job):
    table = job.table("replay", 30)
    envs = table.writer(2)
    for serial in range(2 * EPISODE + 4):
        envs.append({"env": np.arange(2), "serial": [serial] * 2, "done": [serial % EPISODE == 6] * 2})
    table.seed(1)
    batch = table.sample(40_000, future={"goal": "serial", "whose": "env"})
    assert (batch["whose"] == batch["env"]).all()
    ends = {serial: min(serial - serial % EPISODE + EPISODE, 18) for serial in range(3, 18)}
    chances = {100 * at + goal: 1 / (end - at) for at, end in ends.items() for goal in range(at, end)}
    assert_follows(100 * batch["serial"] + batch["goal"], chances)


@pytest.mark.parametrize("gaps", [[0] * 9, [2] * 9, [0] * 5 + [1] * 4, [3, 0, 0, 0, 1, 1, 1, 1, 5]], ids=str)
def test_an_episode_is_followed_however_its_ids_are_spaced(job, gaps):
    table, written = job.table("replay", capacity=23), []
    own, other = table.writer(), table.writer()
    for step, gap in enumerate(gaps * 6):
        written.append(own.append({"step": step, "done": False}))
        for _ in range(gap):
            other.append({"step": -1, "done": True})
        kept = {number for number, id in enumerate(written) if id >= table.rows_written - 23}
        batch = table.sample(5000, future={"later": "step"})
        is_own = batch["step"] >= 0
        assert set(zip(batch["step"][is_own], batch["later"][is_own], strict=True)) <= {
            (early, late) for early in kept for late in kept if early <= late
        }
        assert set(batch["later"][batch["step"] == min(kept)]) >= {min(kept), max(kept)}
        if len(kept) >= 3:
            steps = table.sample_slices(50, 3, weighting="episode")["step"]
            assert (np.diff(steps) == 1).all() and set(steps.flat) <= kept


def test_seeds_out_batches_and_epochs(job):
    table = job.table("replay", 100)
    table.extend(rows(1, 0, 100))
    options = {"future": {"later": "payload"}}
    table.seed(3)
    first = table.sample(64, **options)
    table.seed(3)
    again = table.sample(64, **options)
    assert (first["later"] == again["later"]).all()
    assert table.sample(64, out=again, **options) is again and (first.ids != again.ids).any()
    parts = list(table.epoch(64, **options))
    assert [len(part["later"]) for part in parts] == [64, 36]
    for batch in again, *parts, next(table.batches(4, slice_len=20, cross_episodes=True, **options)):
        assert_future(batch)
    drawn = table.batches(4, fields=iter(["next"]))
    assert [list(next(drawn)) for _ in range(4)] == [["next"]] * 4
    with pytest.raises(rlshm.SchemaError, match="no field later"):
        table.sample(64, out=again)
    table.clear()
    table.extend(rows(2, 0, 10))
    assert_future(table.sample(64, **options))


def test_tensordicts_and_tuples(job):
    table = rlshm.attach("test", framework="tensordict").table("replay", 100)
    table.extend(rows(1, 0, 20))
    batch = table.sample_slices(3, 10, cross_episodes=True, fields=["next.serial"], future={"to": "next"})
    assert batch.shape == (3, 10) and set(batch.keys(True, True)) == {
        ("next", "serial"),
        ("to", "serial"),
        ("to", "done"),
    }
    pairs = job.table("pairs", 10, episode_end=())
    pairs.append((1, 2.5))
    assert [leaf.tolist() for leaf in pairs.sample(1, fields=["[1]"])] == [[2.5]]
    with pytest.raises(rlshm.SchemaError, match="plain dicts"):
        pairs.sample(1, future={"goal": "[0]"})


def test_a_row_whose_frames_are_gone_is_gone_whichever_fields_are_read(job):
    table = job.table("replay", 400, frame_stack={"obs": 4})
    film = np.random.default_rng(0).integers(256, size=(400, 4, 10_000), dtype=np.uint8)
    table.extend({"obs": film, "action": np.arange(400)})
    assert 0 < len(table) < 400
    assert set(table.sample(5000, fields="action")["action"]) == set(table.ids())
    assert table[0]["action"] == table.ids()[0] and table[:3].ids.tolist() == table.ids()[:3].tolist()
    with pytest.raises(rlshm.NotFound):
        table.read([0], fields=["action"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["writer", "pay"]}, "fields= names pay, which is not a field"),
        ({"fields": []}, "fields= names no field"),
        ({"fields": 3}, "fields= is a field's name or a list"),
        ({"fields": [3]}, "fields= names a field as"),
        ({"future": {"goal": "next.goal"}}, "future= names next.goal, which is not a field"),
        ({"future": {"writer": "payload"}}, "future= would add writer"),
        ({"future": {"": "payload"}}, "has a name"),
        ({"future": ["payload"]}, "future= is a dict"),
        ({"future": {("a", "b"): "payload"}}, "future= is a dict"),
        ({"future": {str(n): "next" for n in range(200)}}, "more than 256 arrays"),
        ({"cross_episodes": True, "weighting": "episode"}, 'cross_episodes=.*weighting="episode"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused_before_any_wait(job, options, message):
    with pytest.raises(rlshm.SchemaError, match=message):
        job.table("replay", 10, like=row(1, 0)).sample_slices(1, 2, **options)


def test_tables_without_fields_or_episodes(job):
    table = job.table("replay", 10)
    assert list(table.epoch(4, fields=["x"])) == []
    with pytest.raises(rlshm.NotFound):
        table.read([0], fields=["x"])
    with pytest.raises(rlshm.Timeout):
        table.sample(1, fields=["x"], timeout=0.01)
    table.extend({"x": np.arange(5)})
    assert table.sample_slices(1, 5, cross_episodes=True)["x"].tolist() == [[0, 1, 2, 3, 4]]
    with pytest.raises(rlshm.Timeout, match="6 rows of one stream"):
        table.sample_slices(1, 6, cross_episodes=True, timeout=0.01)
    with pytest.raises(rlshm.SchemaError, match="no field says where an episode ends"):
        table.sample(1, future={"goal": "x"})


# The ring has 356 slots, so the first write takes some of the rows that were drawn, and the second takes all.
@pytest.mark.parametrize("point", ["table.checked", "table.future_chosen"])
@pytest.mark.parametrize("written", [300, 400])
def test_a_sampler_that_is_lapped_between_a_row_and_its_future_draws_again(job, remote, point, written):
    table = job.table("replay", 100)
    table.extend(rows(1, 0, 100))
    sampler = remote(faults=True, table=table)
    sampler.stop_at(point, "table.sample(200, future={'later': 'payload'})")
    table.extend(rows(2, 0, written))
    sampler.resume()
    batch = sampler.result()
    assert_future(batch)
    assert written < 400 or (batch["writer"] == 2).all()


def test_beside_writers_that_lap_the_table(job, remote):
    table = job.table("replay", 400, like=row(1, 0))
    for writer in [remote(table=table, number=number) for number in (1, 2)]:
        writer.start("for first in range(0, 10**9, 5): table.extend(rows(number, first, 5))")
    rounds = 0
    while rounds < 200 or table.rows_written < 50 * table.capacity:
        rounds += 1
        assert_future(table.sample(64, future={"later": "payload"}))
        slices = table.sample_slices(4, 20, cross_episodes=True, pad=bool(table.rows_written % 2))
        if getattr(slices, "mask", np.True_).all():
            assert_whole(slices)
            assert (np.diff(slices["next"]["serial"]) == 1).all() and not np.diff(slices["writer"]).any()
        assert_whole(table[:])
        assert_whole(table[0])
