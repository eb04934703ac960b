"""Priorities: their rules, their faults in other libraries, and deaths."""

import numpy as np
import pytest
from model_table import assert_follows
from processes import eventually
from rows import assert_whole, assert_whole_slices, rows

import rlshm


@pytest.fixture
def table(job):
    made = job.table("replay", 1000, alpha=1.0)
    made.extend(rows(1, 0, 1000), priority=1)
    return made


def assert_drawn_by_priority(table):
    ids = table.ids()
    table.seed(1)
    assert_follows(
        table.sample(100_000).ids, dict(zip(ids.tolist(), table.priorities(ids) + 1e-8, strict=True))
    )


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), -1e-9, 1e300])
def test_a_bad_priority_changes_nothing(table, bad):
    for call in (
        lambda: table.update_priorities([0, 1], [5, bad]),
        lambda: table.extend(rows(1, 0, 2), priority=[5, bad]),
    ):
        with pytest.raises(rlshm.SchemaError, match="priority 1 is"):
            call()
    assert table.rows_written == 1000 and np.allclose(table.priorities(table.ids()), 1)
    assert table.writer(2).append(rows(1, 0, 2), np.array([True, False]), priority=[5, bad]).tolist() == [
        1000,
        -1,
    ]


def test_priorities_may_be_one_for_all_for_each_row_or_for_each_slice(table):
    ids = np.arange(6).reshape(2, 3)
    for given, wanted in [(2, 2), (ids[..., None] / 2, ids / 2), (np.float16([3, 4]), [[3], [4]])]:
        table.update_priorities(ids, given)
        assert np.allclose(table.priorities(ids), wanted)
    for wrong in ([1, 2, 3], np.ones((3, 2)), np.ones(0), "1", None, [True, False]):
        with pytest.raises(rlshm.SchemaError, match="priorities"):
            table.update_priorities(ids, wrong)
    with pytest.raises(rlshm.SchemaError, match="ids are integers"):
        table.update_priorities([0.5], 1)
    with pytest.raises(rlshm.Denied):
        rlshm.open(table.handle, read_only=True).update_priorities(0, 1)


def test_a_late_update_does_not_land_on_the_slots_new_row(table):
    table.extend(rows(1, 1000, 500), priority=1)
    table.update_priorities([*range(500), -1, 1500, 2000, 500 + (1000 << 32)], 1e6)
    assert np.allclose(table.priorities(table.ids()), 1) and np.isnan(table.priorities(0))


def test_an_early_outlier_does_not_set_new_rows_priority_for_good(table):
    table.update_priorities(5, 1e9)
    outlier = table.extend(rows(1, 1000, 1))
    assert table.priorities(outlier) == pytest.approx(1e9)
    table.update_priorities([5, *outlier], 2)
    assert table.priorities(table.extend(rows(1, 1001, 1))) == pytest.approx(2)


def test_huge_and_tiny_priorities_leave_no_trace_and_no_empty_slot_is_drawn(job):
    table, chance = job.table("replay", 70_000, alpha=1.0), np.random.default_rng(1)
    ids = table.extend(rows(1, 0, 300))
    for _ in range(2000):
        table.update_priorities(chance.choice(ids, 50), 10.0 ** chance.uniform(-20, 20, 50))
    table.update_priorities(ids, ids % 3 * 1e-8)
    assert_drawn_by_priority(table)


def test_a_million_rows_are_drawn_to_the_last_digit(job):
    table = job.table("replay", 1 << 20, alpha=0.5)
    table.extend({"x": np.zeros(1 << 20, bool)})
    table.seed(1)
    drawn = table.sample(2_000_000).ids
    for digits in (drawn % 4096, drawn // 256):
        assert_follows(digits, dict.fromkeys(range(4096), 1))


def test_prioritized_slices_hold_once_the_ring_has_wrapped(table):
    for first in range(1000, 3500, 250):
        table.extend(rows(1, first, 250), priority=np.arange(250))
        assert_whole_slices(table.sample_slices(500, 5))


def test_a_saved_prioritized_table_loads_and_old_ids_are_dropped(boot):
    service = boot()
    job = rlshm.attach("test")
    table = job.table("replay", 5000, alpha=0.6)
    table.extend(rows(1, 0, 7000), priority=np.arange(7000))
    job.checkpoint()
    table.update_priorities(np.arange(2000, 2100), 0.5)
    job.checkpoint("saved")
    saved, later = table.priorities(table.ids()), table.extend(rows(1, 7000, 10))
    job.restore("saved")
    job.table("replay").extend(rows(2, 0, 10), priority=7)
    table.update_priorities(later, 99)
    assert np.allclose(table.priorities(later), 7)
    job.restore("saved")
    service.stop()
    boot()
    table = rlshm.attach("test").table("replay", 5000, alpha=0.6)
    assert (table.priorities(table.ids()) == saved).all() and table.sample(100_000).weights.max() <= 1


@pytest.mark.parametrize("point", ["priorities.changed", "priorities.summed"])
def test_the_supervisor_finishes_a_dead_updaters_work(service, table, remote, point):
    remote(faults=True, table=table).die_at(point, "table.update_priorities([3, 500, 999], 1000)", 1)
    eventually(lambda: service.status()["repairs"])
    assert_drawn_by_priority(table)


def test_a_stopped_updater_writes_no_stale_sum(table, remote):
    updater = remote(faults=True, table=table)
    updater.stop_at("priorities.summed", "table.update_priorities(3, 50)")
    table.update_priorities(4, 500)
    updater.resume()
    updater.result()
    assert_drawn_by_priority(table)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("point", ["table.reserved", "table.claimed", "table.filled", "table.committed"])
def test_rows_that_never_came_are_not_drawn_however_high_their_priority(
    service, table, remote, point, read_only
):
    table.update_priorities(np.arange(3), 1e20)  # which the next rows push out
    writer, sampler = remote(faults=True, table=table), rlshm.open(table.handle, read_only=read_only)
    writer.stop_at(point, "table.extend(rows(2, 0, 3), priority=[1, 1e20, 1e20])")
    for _ in ("stopped", "dead"):
        assert_whole(sampler.sample(1000, timeout=5))
        writer.kill()
        service.status()
    assert_drawn_by_priority(sampler)


def test_rows_that_cannot_be_drawn_yet_pass_no_outlier_on(job):
    table = job.table("tail", 200, alpha=0.6)
    writer = table.writer(4)
    for step in range(200):
        ids = writer.append({"reward": np.ones(4), "terminated": np.zeros(4, bool)})
        if step == 5:
            table.update_priorities(ids[:1], 1e6)
        elif step > 5:
            table.update_priorities(table.sample(64, n_step=3).ids, 0.5)
    assert table.priorities(ids) == pytest.approx(0.5)


def test_after_a_clear_every_row_is_gone(job):
    table = job.table("cleared", 10, alpha=0.5)
    ids = table.extend({"x": np.ones(4)})
    table.clear()
    table.update_priorities(ids, 1.0)
    assert np.isnan(table.priorities(ids)).all()


@pytest.mark.parametrize(
    "call", ["table.sample_slices(200, 2, beta=1)", "table.sample(200, n_step=2, beta=1)"]
)
def test_a_row_that_leaves_while_it_is_chosen_gets_no_wrong_weight(job, remote, call):
    table = job.table("t", 1000, alpha=1.0)
    steps = {"reward": np.ones(1000), "terminated": np.zeros(1000, bool)}
    table.extend(steps, priority=np.where(np.arange(1000) == 500, 1, 100))
    sampler = remote(faults=True, table=table)
    sampler.stop_at("sample.proposed", f"(lambda batch: (batch.ids, batch.weights))({call})")
    table.extend({name: column[:200] for name, column in steps.items()}, priority=100)
    sampler.resume()
    ids, weights = sampler.result()
    assert weights == pytest.approx(np.where(ids.reshape(200, -1)[:, 0] == 500, 1, 0.01), rel=1e-3)


@pytest.mark.parametrize("short_episodes", [0, 3000])  # These start no slice, so the starts get listed.
def test_weights_undo_the_priorities_within_each_episode_when_episodes_are_drawn_evenly(job, short_episodes):
    table = job.table("t", 4000, alpha=1.0)
    priorities = np.array([1, 1, 1, 7, 100, 300, 7])  # The last row of an episode starts no slice.
    table.extend({"done": np.isin(np.arange(7), [3, 6])}, priority=priorities)
    table.extend({"done": np.ones(short_episodes, bool)}, priority=np.ones(short_episodes))
    table.seed(1)
    batch = table.sample_slices(2000, 2, weighting="episode", beta=1)
    expected = np.array([1, 1, 1, np.nan, 2, 2 / 3]) / 2
    assert batch.weights == pytest.approx(expected[batch.ids[:, 0]], rel=1e-4)
