"""Every row, and every valid slice, is equally likely."""

import numpy as np
import pytest
from rows import EPISODE, assert_uniform, rows

import rlshm


@pytest.fixture
def table(job):
    wrapped = job.table("replay", capacity=1000)
    wrapped.extend(rows(1, 0, 2500))
    wrapped.seed(1)
    return wrapped


@pytest.mark.parametrize("batch_size", [1, 256])
def test_rows_are_uniform(table, batch_size):
    drawn = np.concatenate([table.sample(batch_size).ids for _ in range(100_000 // batch_size)])
    assert_uniform(drawn, range(1500, 2500))
    assert_uniform(
        (drawn[:-1:2] - 1500) // 50 * 20 + (drawn[1::2] - 1500) // 50, range(400)
    )  # and independent


@pytest.mark.parametrize("num_slices", [4, 50_000], ids=["by rejection", "from the list"])
def test_slices_are_uniform(table, num_slices):
    drawn = np.concatenate(
        [table.sample_slices(num_slices, 4).ids[:, 0] for _ in range(50_000 // num_slices)]
    )
    assert_uniform(drawn, [first for first in range(1500, 2497) if first % EPISODE <= EPISODE - 4])


def test_rare_slices_are_found(job):
    table = job.table("replay", capacity=200_000)
    done = np.ones(200_000, bool)
    done[123_456 : 123_456 + 14] = False
    table.extend({"done": done})
    table.seed(1)
    assert_uniform(table.sample_slices(6000, 10).ids[:, 0], range(123_456, 123_462))
    with pytest.raises(rlshm.Timeout):
        table.sample_slices(1, 16, timeout=0)


def test_gaps_left_by_a_dead_writer_do_not_favour_their_neighbours(job, remote):
    table = job.table("replay", capacity=20_000)
    table.extend(rows(1, 0, 100))
    remote(faults=True, table=table).die_at("table.filled", "table.extend(rows(2, 0, 50))", skip=10)
    table.extend(rows(1, 100, 100))
    table.seed(1)
    assert len(table) == 210
    assert_uniform(np.concatenate([table.sample(64).ids for _ in range(500)]), table.ids())


def test_a_seed_repeats_and_unseeded_objects_differ(job, table):
    def draws(of):
        return of.sample(20).ids.tolist(), of.sample_slices(5, 3).ids.tolist(), of.sample(20).ids.tolist()

    first, other = draws(table), job.table("replay")
    assert draws(other) != draws(job.table("replay"))
    other.seed(1)
    assert draws(other) == first and first[0] != first[2]
    other.seed(2)
    assert draws(other) != first
