"""A table's fields, its options, and its rows by position."""

import itertools

import numpy as np
import pytest
from rows import row, rows

import rlshm


def test_fields(job):
    table = job.table("replay", 10)
    assert table.fields == {}
    table.append(row(1, 0))
    assert job.table("replay").fields == {
        "writer": ("int32", ()),
        "payload": rlshm.Field(dtype="int64", shape=(8,)),
        "next.serial": ("int64", ()),
        "next.done": ("bool", ()),
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0.0, "episode_end": [], "backing": "memory", "numa": "interleave"},
        {"memory": 2**20, "min_size": 5, "samples_per_insert": 2.0, "tolerance": 900.0},
        {"frame_stack": {"obs": 4}, "next_of": {"obs": "next.obs", "x": "y"}, "frame_axis": -1},
        {"episode_end": {"over": "all"}, "terminated": "over", "truncated": None, "next_fields": ["y"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_are_those_that_made_the_table(boot, options):
    boot()
    job = rlshm.attach("test")
    job.table("replay", 1000, **options)
    stored = rlshm.attach("test", read_only=True).table("replay").options
    assert stored == {"capacity": 1000, **options} == job.table("copy", **stored).options


def test_options_follow_other_clients(job):
    table, other = job.table("replay", 10, like=row(1, 0), min_size=2), job.table("replay", truncated=None)
    other.set_limits(min_size=4)
    assert table.options == {"capacity": 10, "min_size": 4, "truncated": None}


def test_positions_are_those_of_a_list_also_around_gaps(job, remote):
    table = job.table("replay", 20)
    table.extend(rows(1, 0, 25))
    for first in (25, 27):
        remote(faults=True, table=table).die_at("table.filling", "table.extend(rows(2, 0, 3))")
        table.extend(rows(1, first, 2))
    ids, serials = table.ids().tolist(), list(range(11, 29))  # Each death has left one gap.
    bounds = [None, 0, 1, 5, 18, 99, 10**30, -1, -3, -5, -18, -99]
    for part in itertools.starmap(slice, itertools.product(bounds, bounds, [None, 3, -1, -2])):
        assert (
            table[part].ids.tolist() == ids[part] and table[part]["next"]["serial"].tolist() == serials[part]
        )
    assert [table[at]["next"]["serial"] for at in range(-18, 18)] == serials * 2
    assert table[np.int64(-1)]["payload"].shape == (8,)
    for at in (18, -19):
        with pytest.raises(IndexError):
            table[at]
    with pytest.raises(rlshm.SchemaError, match="position or a slice"):
        table["payload"]
    with pytest.raises(TypeError):
        iter(table)


def test_a_slice_leaves_out_rows_that_are_overwritten_meanwhile(job, remote):
    table = job.table("replay", 1000)
    table.extend(rows(1, 0, 1000))
    reader = remote(faults=True, table=table)
    reader.stop_at("table.checked", "table[:]")
    table.extend(rows(2, 0, 600))
    reader.resume()
    batch = reader.result()
    assert 0 < batch.ids[0] <= 600
    assert batch.ids.tolist() == batch["next"]["serial"].tolist() == list(range(batch.ids[0], 1000))
