"""Rate limits."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rows import row, rows

import rlshm


def count_until_blocked(call):
    for count in range(100_000):
        try:
            call()
        except rlshm.Timeout:
            return count
    raise AssertionError("it never waits")


def test_samples_wait_for_min_size(job, remote):
    table = job.table("replay", 100, min_size=10)
    sampler = remote(table=table)
    sampler.start("len(next(table.epoch(50)).ids)")
    table.extend(rows(1, 0, 9))
    with pytest.raises(rlshm.Timeout, match="min_size=10"):
        table.sample_slices(1, 2, timeout=0.05)
    assert sampler.is_busy(0.3)
    table.extend(rows(1, 9, 1))
    assert sampler.result() == 10


def test_the_band_is_reverbs(job):
    table = job.table("replay", 1000, min_size=20, samples_per_insert=2.5, tolerance=10)
    write, sample = lambda: table.extend(rows(1, 6, 1), timeout=0), lambda: table.sample(1, timeout=0)
    assert [count_until_blocked(call) for call in (sample, write, sample, write, sample)] == [
        0,
        24,
        20,
        8,
        20,
    ]
    table.extend(rows(1, 0, 8))
    with pytest.raises(rlshm.Timeout, match="samples_per_insert"):
        table.extend(rows(1, 0, 4), timeout=0)
    with pytest.raises(rlshm.Timeout, match="rows of one episode"):
        table.sample_slices(1, 9, timeout=0)  # which costs nothing
    assert (len(table), count_until_blocked(lambda: table.sample_slices(2, 1, timeout=0))) == (40, 10)


@pytest.mark.parametrize(
    "options", [{"tolerance": 40}, {}, {"tolerance": 40, "alpha": 0.5, "frame_stack": {"payload": 4}}]
)
def test_writers_and_samplers_keep_the_ratio_through_deaths(job, remote, options):
    table = job.table("replay", 500, min_size=100, samples_per_insert=4, like=row(1, 0), **options)
    writers = [remote(table=table) for _ in range(2)]
    for writer in writers:
        writer.start("while True: table.extend(rows(1, 0, 333))")
    for _ in range(500):
        table.sample(64, timeout=20)
    writers[0].kill()
    for _ in range(500):
        table.sample(64, timeout=20)
    assert abs((table.rows_written - 100) * 4 - 64_000) <= 3 * options.get("tolerance", 1024)


def test_limits_change_while_others_wait_and_survive_restarts(boot, remote):
    service = boot()
    job = rlshm.attach("test")
    table = job.table("replay", 1000, samples_per_insert=1, tolerance=10)
    table.set_limits(tolerance=20)
    writer = remote(table=table)
    writer.start("len(table.extend(rows(1, 0, 50)))")
    assert writer.is_busy(0.5) and len(table) < 50
    table.set_limits(samples_per_insert=None)
    assert writer.result() == 50
    table.set_limits(samples_per_insert=3, tolerance=30, min_size=5)
    table.sample(10)
    service.crash()
    writer.kill()
    job.restore(job.checkpoint())
    assert table.limits() == {"min_size": 5, "samples_per_insert": 3, "tolerance": 30}
    assert count_until_blocked(lambda: table.sample(1, timeout=0)) == 20
    for ratio in (1, 3):
        job.table("replay", 1000, samples_per_insert=ratio)
    with pytest.raises(rlshm.SchemaError, match="set_limits"):
        job.table("replay", 1000, samples_per_insert=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_size": 11}, "more than the 10 rows"),
        ({"samples_per_insert": 0}, "above 0"),
        ({"samples_per_insert": float("inf")}, "finite"),
        ({"tolerance": 5}, "without samples_per_insert"),
        ({"samples_per_insert": 8, "tolerance": 7}, "too narrow"),
    ],
)
def test_limits_that_cannot_work_are_refused(job, options, words):
    for call in (lambda: job.table("new", 10, **options), lambda: job.table("old", 10).set_limits(**options)):
        with pytest.raises(rlshm.SchemaError, match=words):
            call()


def test_a_sample_that_could_never_fit_the_band_is_refused(job):
    table = job.table("replay", 100, samples_per_insert=2, tolerance=10)
    table.extend(rows(1, 0, 5))
    with pytest.raises(rlshm.SchemaError, match="make it at least 11"):
        table.sample(19)


@pytest.mark.parametrize(
    ("envs", "draw"),
    [
        (16, lambda t: t.sample_slices(16, 64, timeout=20)),
        (1024, lambda t: t.sample(256, n_step=3, timeout=20)),
    ],
    ids=["slices", "n_step"],
)
def test_writers_go_on_until_there_is_something_to_draw(job, envs, draw):
    table = job.table("replay", 100_000, samples_per_insert=32, min_size=100)
    writer, step = table.writer(envs), {"reward": np.ones(envs), "terminated": np.zeros(envs, bool)}
    with ThreadPoolExecutor() as pool, pytest.raises(rlshm.Timeout):
        drawn = pool.submit(draw, table)
        while True:
            writer.append(step, timeout=1)
    assert drawn.result().ids.min() >= 0 and len(table) <= 70 * envs


def test_a_read_only_client_neither_spends_nor_widens_the_band(job):
    table = job.table("replay", 10_000, samples_per_insert=1, like=row(1, 0))
    table.extend(rows(1, 0, 256))
    onlooker = rlshm.open(table.handle, read_only=True)
    assert len(onlooker.sample(5000, timeout=0).ids) == 5000 and len(next(onlooker.epoch(256)).ids) == 256
    with pytest.raises(rlshm.Timeout, match="rows of one episode"):
        onlooker.sample_slices(1, 50, timeout=0.05)
    assert count_until_blocked(lambda: table.append(row(1, 0), timeout=0)) == 0
    assert count_until_blocked(lambda: table.sample(1, timeout=0)) == 512


@pytest.mark.parametrize("option", ["alpha", "min_size", "samples_per_insert", "tolerance"])
def test_none_given_outright_does_not_open_a_table_that_has_the_option(job, option):
    job.table("with", 100, alpha=0.0, min_size=5, samples_per_insert=2, tolerance=10)
    with pytest.raises(rlshm.SchemaError, match=f"{option}="):
        job.table("with", 100, **{option: None})
    job.table("without", 100)
    assert job.table("without", 100, **{option: None}).alpha is None


def test_changed_limits_lock_out_neither_the_creator_nor_an_open_object(job):
    job.table("replay", 100, min_size=None).set_limits(min_size=2)
    table = job.table("replay", min_size=2)
    job.table("replay", 100, min_size=None).set_limits(min_size=3)
    table.clear()
    assert table.append(row(1, 0)) == 0 and table.limits()["min_size"] == 3


def test_clients_that_change_different_limits_undo_nothing(job, remote):
    table = job.table("replay", 1000)
    other = remote(table=table)
    other.start(
        "for n in range(1, 1001): table.set_limits(min_size=n); assert table.limits()['min_size'] == n"
    )
    for ratio in range(1, 1001):
        table.set_limits(samples_per_insert=ratio)
        assert table.limits()["samples_per_insert"] == ratio
    other.result()


@pytest.mark.parametrize("skip", range(3))
@pytest.mark.parametrize(
    "change", [{"min_size": 7}, {"samples_per_insert": 40, "tolerance": 50}], ids=["one", "two"]
)
def test_a_change_of_limits_is_whole_if_the_supervisor_dies_in_it(start_service, change, skip):
    service = start_service(faults=True)
    first = {"min_size": 5, "samples_per_insert": 2, "tolerance": 10}
    table = rlshm.attach("test").table("replay", 100, like=row(1, 0), **first)
    service.faults.arm("supervisor.setting_limits", signal.SIGKILL, skip)
    table.set_limits(**change)
    assert service.status()["restarts"] == 1 and table.limits() == first | change
