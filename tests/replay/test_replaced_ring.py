"""A call goes on rightly when its table's ring is replaced under it, by another process or thread."""

import numpy as np
import pytest


@pytest.fixture
def service(boot):
    return boot()


@pytest.mark.parametrize(
    ("call", "check"),
    [
        ("table.update([3], {'mark': [7]})", "result == 1 and table[3]['mark'] == 7"),
        ("table.update_priorities([3], 9)", "round(table.priorities([3])[0]) == 9"),
        ("table.end_episode()", "9 in table.sample(500, n_step=3).ids"),
        ("len(table)", "result == 10"),
        ("table.ids().tolist()", "result == list(range(10))"),
        ("table[:]['mark'].tolist()", "result == [0] * 10"),
        ("table.epoch(5)", "sum(len(batch.ids) for batch in result) == 10"),
    ],
)
def test_a_call_that_meets_two_resizes_does_not_take_the_table_for_empty(job, remote, call, check):
    table = job.table("t", 100, mutable="mark", alpha=1.0, truncated=None)
    caller = remote(faults=True, job=job, row={"mark": 0, "reward": 1.0, "terminated": False})
    caller.run("table = job.table('t'); [table.append(row) for _ in range(10)]")
    table.resize(200)
    caller.stop_at("table.reopened", f"result = {call}")
    table.resize(300)
    caller.resume()
    caller.result()
    assert caller.run(f"bool({check})")


ROWS = "{'n': np.arange(50), 'obs': np.arange(50)[:, None] + np.arange(4), 'done': np.zeros(50, bool)}"
NEW_ROW = "{'n': 50, 'obs': np.arange(50, 54), 'done': False}"


@pytest.mark.parametrize("options", [{}, {"frame_stack": {"obs": 4}}, {"compress": "obs"}])
@pytest.mark.parametrize(
    ("point", "call", "check"),
    [
        ("window.opening", "table.rows_written", "result == 50"),
        ("window.opening", "table.ids().tolist()", "result == list(range(50))"),
        ("window.opening", "len(next(epoch).ids)", "result == 50"),
        ("window.opening", "cursor.missed", "result == 0"),
        ("window.opened", "table.priorities([0, 49]).round().tolist()", "result == [1, 50]"),
        ("window.opened", "table[:]['n'].tolist()", "result == list(range(50))"),
        ("window.opened", "len(table)", "result == 50"),
        ("window.opened", "len(cursor.take(4).ids)", "result == 4 and cursor.missed == 0"),
        ("sample.weighing", "table.sample(1, beta=1.0)", "abs(result.weights * (result.ids + 1) - 1) < 1e-3"),
        ("table.recorded", f"table.append({NEW_ROW})", "table.read([result])['obs'][0, 0] == 50"),
    ],
)
def test_a_call_is_right_when_another_thread_resizes_meanwhile(job, remote, options, point, call, check):
    job.table("t", 100, alpha=1.0, **options)
    user = remote(faults=True, job=job)
    user.run(f"table = job.table('t'); table.extend({ROWS}, priority=np.arange(50) + 1)")
    user.run("epoch, cursor = table.epoch(50), table.cursor('c', slice_len=10); cursor.take(1)")
    user.run("from concurrent.futures import ThreadPoolExecutor; thread = ThreadPoolExecutor(1)")
    with user.faults.holding(point) as await_hold:
        user.run(f"called = thread.submit(lambda: {call})")
        await_hold()
        user.run("job.table('t').resize(200)")
    user.run("result = called.result()")
    assert user.run(f"bool({check})"), user.run("repr(result)")


def test_no_fresh_slice_is_lost_when_another_thread_resizes_while_gaps_are_filled(job, remote):
    table = job.table("t", 1000, episode_end=())
    table.extend({"step": np.arange(1000)})
    user = remote(faults=True, table=table, cursor=table.cursor("c", slice_len=100))
    user.run("from concurrent.futures import ThreadPoolExecutor; thread = ThreadPoolExecutor(1)")
    with user.faults.holding("sample.refilling") as await_refill:
        with user.faults.holding("cursor.found") as await_found:
            user.run("called = thread.submit(table.sample_slices, 12, 100, fresh=cursor)")
            await_found()
            table.extend({"step": np.arange(1000, 1400)})  # over some of the slices that were found
        await_refill()
        user.run("table.resize(2000)")
    assert set(user.run("called.result()['step'][:, 0].tolist()")) >= set(range(400, 1000, 100))
