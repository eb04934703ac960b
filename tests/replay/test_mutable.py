"""Mutable fields: updates are whole, outlive kills, and are saved."""

import random

import numpy as np
import pytest
import torch
from processes import eventually

import rlshm

WIDTH = 300


@pytest.fixture
def service(boot):
    return boot()


def rows(first, count):
    ids = np.arange(first, first + count)
    latent = {"deter": np.repeat(ids.astype("f4")[:, None], WIDTH, 1), "stoch": ids.astype("i2")}
    return {"id": ids, "latent": latent, "reward": np.ones(count, "f4"), "done": ids % 10 == 9}


def values(numbers):
    numbers = np.asarray(numbers)
    return {"latent": {"deter": np.repeat(numbers.astype("f4")[..., None], WIDTH, -1), "stoch": numbers}}


def latents(batch):
    """The number that each row's latents have, which must be whole."""
    deter, stoch = batch["latent"]["deter"], batch["latent"]["stoch"]
    assert (deter == stoch[..., None]).all()
    return stoch


@pytest.fixture
def table(job):
    table = job.table("t", 50, mutable=["latent"], alpha=0.5)
    table.extend(rows(0, 60))
    return table


def test_updates_agree_with_a_dict_through_laps_resizes_and_restores(job, table):
    rng, head, capacity = random.Random(0), 60, 50
    model = {n: n for n in range(10, 60)}
    for _ in range(300):
        action = rng.random()
        if action < 0.3:
            count = rng.randrange(1, 70)
            table.extend(rows(head, count))
            model |= {n: n for n in range(head, head + count)}
            head += count
        elif action < 0.9:
            ids = [rng.randrange(-1, head + 5) for _ in range(rng.randrange(12))]
            ids += list(model)[-3:] * 2
            new = [rng.randrange(-999, 0) for _ in ids]
            assert table.update(ids, values(new)) == sum(each in model for each in ids)
            model |= {each: value for each, value in zip(ids, new, strict=True) if each in model}
        elif action < 0.95:
            table.resize(capacity := rng.randrange(5, 200))
        else:
            job.checkpoint("saved")
            table.update(list(model), values([7] * len(model)))
            job.restore("saved")
        model = {n: value for n, value in model.items() if n >= head - capacity}
        assert dict(zip(table.ids(), latents(table[:]), strict=True)) == model


def test_one_field_changes_alone_and_every_kind_of_sample_sees_it(table):
    batch = table.sample_slices(4, 5)
    table.update(batch.ids, {"latent.stoch": torch.full((4, 5), -1)})
    changed = table.read(batch.ids)
    assert (changed["latent"]["stoch"] == -1).all() and (
        changed["latent"]["deter"][..., 0] == batch.ids
    ).all()
    table.update(table.ids(), values(-table.ids()))
    for each in table.sample(9), table.sample_slices(3, 4, cross_episodes=True), next(table.epoch(7)):
        assert (latents(each) == -each.ids).all()
    goal = table.sample(64, future={"goal": "latent.stoch"}, fields=["id"])
    assert (-goal["goal"] // 10 == goal["id"] // 10).all()


def test_n_step_returns_use_relabelled_rewards(job):
    table = job.table("t", 50, mutable=["reward"], truncated=None)
    table.extend(rows(0, 10))
    table.update(table.ids(), {"reward": np.full(10, 2.0)})
    batch = table.sample(50, n_step=3, gamma=1.0)
    assert (batch["reward"] == 2 * np.minimum(3, 10 - batch.ids)).all()


def test_a_large_update_with_repeated_ids_keeps_the_last_value(job):
    table = job.table("t", 4000, mutable="latent")
    table.extend(rows(0, 4000))
    table.update(np.tile(np.arange(4000), 2), values(np.arange(8000)))
    assert (latents(table[:]) == np.arange(4000, 8000)).all()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"id": [1]}, "field id is not in mutable="),
        ({"nope": [1]}, "there is no field nope"),
        ({"latent": {"deter": np.zeros((1, 3))}}, r"latent.deter is float32\[300\] and the ids are"),
        ({"latent": {"deter": np.zeros((1, WIDTH)), "stoch": [1 << 20]}}, "does not fit"),
        ({"latent": {"stoch": [0.5]}}, "cannot be float64"),
    ],
)
def test_a_wrong_update_changes_nothing(table, wrong, message):
    with pytest.raises(rlshm.SchemaError, match=message):
        table.update([59], wrong)
    assert latents(table[-1]) == 59


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutable": ["latent"], "memory": "1M"}, "mutable= does not go with memory="),
        ({"mutable": ["done"]}, "ends episodes"),
        ({"mutable": ["lat"]}, "names lat, which is not a field"),
        ({"mutable": ["latent"], "compress": ["latent.deter"]}, "is in mutable="),
    ],
)
def test_pairings_that_cannot_be_are_refused_by_name(job, options, message):
    with pytest.raises(rlshm.SchemaError, match=message):
        job.table("t", 50, **options).extend(rows(0, 1))


def test_the_option_is_stored_and_compared(job, table):
    assert job.table("t").options["mutable"] == ["latent"]
    with pytest.raises(rlshm.SchemaError, match="another mutable="):
        job.table("t", mutable=["latent", "id"])


def test_a_late_update_spares_the_rows_that_have_reused_its_ids(job, table):
    ids = table.sample(8).ids
    table.clear()
    job.table("t").extend(rows(0, 60))
    assert table.update(ids, values([-1] * 8)) == 0


@pytest.fixture
def updater(remote, table):
    return lambda: remote(faults=True, table=table, new=values([-5]))


@pytest.mark.parametrize("point", ["cell.filled", "cell.swapped"])
@pytest.mark.parametrize("overtaken", [False, True])
def test_an_updaters_death_loses_no_cell(job, table, updater, point, overtaken):
    for number in range(3):
        other = updater()
        other.stop_at(point, f"table.update([{50 + number}], new)")
        assert latents(table.read([50 + number])) == [-5 if point == "cell.swapped" else 50 + number]
        if overtaken:
            table.update([50 + number], values([-6]))
        other.kill()
        eventually(lambda: len(job.status()["clients"]) == 1)
        for shift in range(2):
            table.update(table.ids(), values(table.ids() + 1 - shift))
            assert (latents(table[:]) == table.ids() + 1 - shift).all()


def test_a_stopped_updater_cannot_touch_the_row_that_takes_its_slot(table, updater):
    other = updater()
    other.stop_at("cell.filled", "table.update([59], new)")
    table.extend(rows(60, 1000))
    other.resume()
    assert other.result() == 0 and (latents(table[:]) == table.ids()).all()


def test_a_stopped_reader_copies_again(table, updater):
    other = updater()
    other.stop_at("cell.found", "table.read([59])['latent']['stoch'].tolist()")
    table.update([59, 58], values([-1, -2]))
    other.resume()
    assert other.result() == [-1]


def test_a_salvage_drops_rows_whose_cells_are_lost(state, job, table):
    job.checkpoint("saved")
    largest = max((path for path in state.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    [loss] = job.restore("saved", salvage=True)
    assert loss["lost"] == "rows" and len(table) == 50 - loss["count"] < 50
    assert (latents(table[:]) == table.ids()).all() and set(table.sample(2000).ids) <= set(table.ids())


def test_mutable_fields_may_all_be_empty(job):
    table, ids = job.table("empty", 1000, mutable=["h"], alpha=1.0), np.arange(1000)
    table.extend({"id": ids, "h": np.zeros((1000, 0), "f4")})
    assert table.update(ids, {"h": np.zeros((1000, 0), "f4")}, timeout=5) == 1000
    with pytest.raises(rlshm.SchemaError):
        job.table("plain", 9, like={"id": 0}).update([0], {"h": {}})
    job.checkpoint("saved")
    job.restore("saved")
    assert np.array_equal(table[:]["id"], ids) and np.allclose(table.priorities(ids), 1)
