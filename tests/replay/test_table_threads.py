"""Threads that write through one object."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from processes import command
from rows import EPISODE, assert_whole_slices, row, rows

import rlshm

REFUSED = r"table\.writer\(\)"


@pytest.fixture
def in_turns():
    """Writes one stream in pieces of these sizes, each on the thread that a letter names."""
    with ExitStack() as stack:
        threads = {name: stack.enter_context(ThreadPoolExecutor(1)) for name in "abc"}

        def write(target, letters, sizes):
            for name, first, count in zip(letters, np.cumsum([0, *sizes]), sizes, strict=False):
                threads[name].submit(target.extend, rows(1, first, count)).result()

        yield write


@pytest.mark.parametrize(
    ("letters", "sizes"),
    [("ab", [3, 20]), ("abcab", [EPISODE] * 5), ("abc", [3, EPISODE, 9])],
    ids=["one hand-over", "whole episodes", "a hand-over in each of two episodes"],
)
def test_hand_overs_keep_the_order(job, in_turns, letters, sizes):
    table = job.table("replay", 100)
    in_turns(table, letters, sizes)
    assert set(table.sample_slices(200, EPISODE).ids[:, 0]) == set(range(0, sum(sizes) - 6, EPISODE))


@pytest.mark.parametrize(
    ("letters", "sizes"),
    [("aba", [1, 1, 1]), ("abc", [2, 2, 2]), ("aba", [3, 4, 7])],
    ids=["back and forth", "three threads", "a return after another ended the episode"],
)
def test_turns_are_stored_but_have_no_order(job, in_turns, letters, sizes):
    table = job.table("replay", 100, frame_stack={"payload": 2})
    in_turns(table, letters, sizes)
    assert len(table) == len(next(table.epoch(100)).ids) == sum(sizes) and len(table.sample(9).ids) == 9
    for options in ({}, {"pad": True}, {"weighting": "episode"}):
        with pytest.raises(rlshm.SchemaError, match=REFUSED):
            table.sample_slices(1, 50, **options)


def test_the_refusal_reaches_other_processes_and_lasts_as_long_as_the_rows(boot, remote):
    service = boot()
    table = rlshm.attach("test").table("replay", 10)
    step = {"reward": 1.0, "terminated": False}
    waiting = remote(table=table)
    waiting.start("table.sample(1, n_step=9)")
    with ThreadPoolExecutor(1) as other:
        for _ in range(2):
            table.append(step), other.submit(table.append, step).result()
    with pytest.raises(rlshm.SchemaError, match=REFUSED):
        waiting.result()
    service.stop()
    boot()
    for _ in range(10):
        with pytest.raises(rlshm.SchemaError, match=REFUSED):
            table.sample(1, n_step=2)
        table.append(step)
    assert table.sample(100, n_step=2).ids.min() == 4


def test_a_plain_writer_is_one_stream_from_any_thread(job, in_turns, remote):
    table = job.table("replay", 100, alpha=1.0, frame_stack={"payload": 2})
    writer = table.writer()
    in_turns(writer, "abcabca", [1] * EPISODE)
    assert table.sample_slices(1, EPISODE).ids.tolist() == [list(range(EPISODE))]
    assert writer.append(row(1, 7), priority=3) == 7 and table.priorities([7]) == pytest.approx(3)
    writer.end_episode()
    assert remote(writer=writer).run("writer.extend(rows(2, 0, 2)).tolist()") == [8, 9]
    assert_whole_slices(table.sample_slices(100, 2))
    with pytest.raises(rlshm.SchemaError, match="envs="):
        writer.extend(rows(1, 0, 2), mask=np.ones(2, bool))


WORK = """
import threading
from concurrent.futures import ThreadPoolExecutor

def mapped_mb():
    return int(open("/proc/self/statm").read().split()[0]) >> 8

def loop(call):
    while not stop.is_set():
        try:
            call()
        except rlshm.Timeout:
            pass

def churn(count):
    for _ in range(count):
        table.clear(), table.extend(data), time.sleep(0.01)

stop, writer, data = threading.Event(), table.writer(), rows(1, 0, 21, width=4000)
pool = ThreadPoolExecutor()
calls = [
    lambda: (writer.extend(data), writer.end_episode(), time.sleep(0.001)),
    lambda: (assert_whole(table.sample_slices(8, 3, weighting="episode", timeout=1)), time.sleep(0.001)),
    lambda: table.sample_slices(1, 100, timeout=2),
]
loops = [pool.submit(loop, call) for call in calls]
"""


@pytest.mark.parametrize("options", [{}, {"frame_stack": {"payload": 2}}], ids=["plain", "frames"])
def test_clearing_under_threads_that_are_in_calls_frees_the_old_mappings(job, remote, options):
    client = remote(table=job.table("replay", 200, **options))
    client.run(WORK)
    client.run("churn(20)")
    before = client.run("mapped_mb()")
    client.run("churn(100)")  # each maps about 10 MB
    grown = client.run("min(churn(1) or mapped_mb() for _ in range(20))") - before
    assert client.run("stop.set() or [each.exception() for each in loops]") == [None] * 3
    assert grown < 200


def test_an_export_makes_no_episode_of_rows_whose_order_is_unknown(job, in_turns, directory):
    in_turns(job.table("replay", 100), "abab", [1] * 4)
    for arguments in ("export", "test", "replay"), ("import", "test", "copy"):
        assert command(*arguments, directory / "rows").returncode == 0
    assert job.table("copy").sample_slices(20, 2, pad=True).mask[:, 1].sum() == 0
