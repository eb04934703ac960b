"""Whole data and no hostages, for tables: writers and samplers killed, and stopped and resumed."""

import random
import time

import pytest
from processes import eventually
from rows import assert_whole, assert_whole_slices, row, rows, stored

import rlshm

CAPACITY = 2048  # so a run is 8 rows
LAP = CAPACITY + 256

# A point, the passes to skip, and how many rows the writer has then committed and still holds.
POINTS = [
    ("table.reserved", 1, 8, 0),
    ("table.recorded", 1, 8, 0),
    ("table.claimed", 10, 8, 3),
    ("table.filling", 5, 8, 8),
    ("table.filled", 10, 10, 6),
    ("table.committed", 10, 11, 5),
]


@pytest.fixture
def table(job):
    full = job.table("replay", capacity=CAPACITY)
    full.extend(rows(1, 0, LAP))
    return full


def check(table):
    assert len(table) == len(stored(table).ids)
    assert_whole(table.sample(20_000))
    assert_whole_slices(table.sample_slices(5000, 3))


@pytest.mark.parametrize(("point", "skip", "committed", "held"), POINTS)
def test_a_killed_writer_leaves_whole_rows_and_its_slots_come_back(
    service, table, remote, point, skip, committed, held
):
    remote(faults=True, table=table).die_at(point, "table.extend(rows(2, 0, 20))", skip)
    check(table)
    batch = stored(table)
    assert batch["next"]["serial"][batch["writer"] == 2].tolist() == list(range(committed))
    assert service.status()["repairs"] == held
    ids = table.extend(rows(1, LAP, LAP))
    assert ids[-1] - ids[0] == LAP - 1 and len(table) == CAPACITY


@pytest.mark.parametrize(("point", "skip", "committed", "held"), POINTS)
def test_a_writer_resumed_after_the_ring_has_lapped_it_damages_nothing(
    table, remote, point, skip, committed, held
):
    writer = remote(faults=True, table=table)
    writer.stop_at(point, "table.extend(rows(2, 0, 20))", skip)
    ids = table.extend(rows(1, LAP, 2 * LAP + 100), timeout=0)
    assert ids[-1] - ids[0] + 1 - len(ids) == 2 * held  # it was passed over, once in each lap
    check(table)
    before = stored(table)

    writer.resume()
    written = writer.result()
    check(table)
    after = stored(table)
    assert len(set(written)) == 20 and (written[1:] > written[:-1]).all()
    assert set(after.ids[after["writer"] == 1]) == set(before.ids[before.ids >= after.ids[0]])
    assert after["next"]["serial"][after["writer"] == 2].tolist() == list(range(committed + held, 20))


def test_reaping_spares_the_claims_of_living_writers(service, table, remote):
    dead, living = remote(faults=True, table=table), remote(faults=True, table=table)
    dead.stop_at("table.recorded", "table.extend(rows(2, 0, 8))")
    table.extend(rows(1, LAP, LAP - 8))
    living.stop_at(
        "table.filling", "table.extend(rows(3, 0, 8))"
    )  # in the very slots that the other recorded
    dead.kill()
    assert service.status()["repairs"] == 0
    living.resume()
    assert (table.read(living.result())["writer"] == 3).all()


@pytest.mark.parametrize("point", ["table.checked", "table.copying"])
@pytest.mark.parametrize(
    "draw", ["assert_whole(b := table.sample(50))", "assert_whole_slices(b := table.sample_slices(9, 3))"]
)
def test_a_sampler_that_is_overtaken_draws_again(table, remote, point, draw):
    sampler = remote(faults=True, table=table)
    sampler.stop_at(point, f"{draw} or b")
    ids = table.extend(rows(2, 0, LAP))
    sampler.resume()
    batch = sampler.result()
    assert (batch["writer"] == 2).all() and (batch["next"]["serial"] == batch.ids - ids[0]).all()


def test_a_read_that_is_overtaken_says_so(table, remote):
    reader = remote(faults=True, table=table)
    reader.stop_at("table.copying", "table.read([1000])")
    table.extend(rows(2, 0, LAP))
    reader.resume()
    with pytest.raises(rlshm.NotFound):
        reader.result()


def test_a_sleeper_wakes_though_the_writer_died_before_waking_it(job, remote):
    table = job.table("replay", capacity=10, like=row(1, 0))
    sampler = remote(table=table)
    sampler.start("table.sample(1)")
    assert sampler.is_busy(0.3)
    remote(faults=True, table=table).die_at("table.committed", "table.append(row(1, 0))")
    assert_whole(sampler.result())


def test_a_client_stopped_in_the_middle_of_a_request_delays_nobody(job, remote):
    client = remote(faults=True, job=job)
    client.stop_at("request.pushed", "job.table('mine', 5).capacity")
    assert job.table("other", capacity=5, timeout=5).append(row(1, 0)) == 0
    client.resume()
    assert client.result() == 5


@pytest.mark.parametrize(("capacity", "width"), [(5000, 8), (40, 20_000)])
def test_writers_killed_and_stopped_at_random_times(job, remote, capacity, width):
    table, chance = job.table("replay", capacity), random.Random(capacity)
    table.extend(rows(0, 0, capacity, width))
    memory = job.status()["memory_bytes"]
    # Made once, so that nearly all of a writer's time goes into writing.
    forever = f"batch = rows(number, 0, 7 * {capacity // 10}, {width})\nwhile True: table.extend(batch)"

    def new_writer(number):
        writer = remote(table=table, number=number)
        writer.start(forever)
        return writer

    def sample_for_a_while():
        for _ in range(chance.randrange(1, 30)):
            assert_whole(table.sample(16, timeout=10))
            assert_whole_slices(table.sample_slices(4, 3, timeout=10))

    writers = [new_writer(number) for number in (1, 2)]
    for number in range(3, 15):
        for _ in range(5):
            stopped = chance.choice(writers)
            stopped.stop()
            sample_for_a_while()
            stopped.resume()
            time.sleep(chance.random() / 200)
        victim = writers.pop(chance.randrange(2))
        assert victim.is_busy()
        victim.kill()
        sample_for_a_while()
        writers.append(new_writer(number))
    for writer in writers:
        writer.kill()

    eventually(lambda: len(job.status()["clients"]) == 1)
    ids = table.extend(rows(0, 0, capacity + 256, width))
    assert ids[-1] - ids[0] + 1 == len(ids) and len(stored(table).ids) == capacity
    assert job.status()["memory_bytes"] == memory and rlshm.status()["repairs"] > 0
