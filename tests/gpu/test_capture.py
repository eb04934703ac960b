"""CUDA graphs, under the fake driver's rules for a capture."""

import gc
import threading

import numpy as np
import pytest
from rows import assert_whole, model, row, rows, value_of

import rlshm


def fresh_rows(job, gpu):
    table, like = job.table("replay", 50), {"obs": 0, "reward": np.float32(0), "terminated": False}
    steps = {"obs": np.arange(200), "reward": np.ones(200, "f"), "terminated": np.zeros(200, bool)}

    def write(first, end):
        table.extend({key: column[first:end] for key, column in steps.items()})

    write(0, 10)
    gpu.use_new_stream(0)
    mirror, out = table.mirror(0), gpu.batch_like(like, 1000, discounts="f")
    with gpu.Graph() as graph:
        mirror.sample(1000, n_step=3, gamma=0.5, out=out)

    def replay():
        graph.replay()
        return gpu.to_host(out["obs"])

    first, second = replay(), replay()
    assert set(first) == set(second) == set(range(8)) and (first != second).any()
    write(10, 200)
    assert set(replay()) == set(range(8))
    mirror.refresh()
    assert set(replay()) == set(range(150, 198)) and set(gpu.to_host(out["reward"])) == {1.75}
    table.end_episode()
    mirror.refresh()
    assert set(replay()) == set(range(150, 200)) and set(gpu.to_host(out.discounts)) == {0.125, 0.25, 0.5}
    table.clear()
    write(100, 105)
    mirror.refresh()
    del mirror
    rlshm.release_gpu_memory()
    assert set(replay()) == {100, 101, 102} and gpu.cuda.fake_registrations() == 0


def test_each_replay_draws_fresh_rows_even_after_the_mirror_is_dropped(inside):
    inside(fresh_rows)


def seeded(job, gpu):
    table, runs = job.table("replay", 50), []
    table.extend(rows(1, 0, 50))
    gpu.use_new_stream(0)
    mirror, out = table.mirror(0), gpu.batch_like(row(1, 0), 20)
    gpu.synchronize()
    regions = gpu.cuda.fake_regions()
    for _ in range(2):
        table.seed(1)
        with gpu.Graph() as graph:
            mirror.sample(20, out=out)
        runs.append([graph.replay() or gpu.to_host(out.ids).tolist() for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1] and gpu.cuda.fake_regions() == regions + 2
    mirror.close()
    assert gpu.cuda.fake_regions() == regions - 1


def test_each_captured_sample_has_its_own_memory_and_follows_the_seed(inside):
    inside(seeded)


def refused(job, gpu):
    table, weights = job.table("replay", 50), job.weights("on gpu", device=0)
    others = [job.table("by priority", 50, alpha=1.0), job.table("limited", 50, samples_per_insert=1)]
    for each in (table, *others):
        each.extend(rows(1, 0, 10))
    gpu.use_new_stream(0)
    mirror, prioritized, limited = (each.mirror(0) for each in (table, *others))
    out, state, step = (
        gpu.batch_like(row(1, 0), 8, weights="f"),
        gpu.place(model(1), 0),
        gpu.place(row(1, 0), 0),
    )
    weights.publish(state)
    with gpu.Graph() as graph:
        for call in (
            mirror.refresh,
            lambda: prioritized.sample(8, out=out),
            lambda: limited.sample(8, out=out),
            lambda: table.mirror(0),
            lambda: table.sample(8, out=dict(out)),
            lambda: table.append(step),
            lambda: table.writer().append(step, wait=False),
            lambda: others[0].update_priorities(out.ids, 1.0),
            lambda: weights.publish(state),
            lambda: weights.pull(state),
            lambda: job.put("key", state),
        ):
            with pytest.raises(rlshm.SchemaError, match="CUDA graph"):
                call()
        mirror.sample(8, out=out)
    graph.replay()
    assert_whole(gpu.to_host(out))
    assert (len(table), weights.version) == (10, 1)


def test_calls_that_cannot_be_captured_are_refused_and_leave_the_capture_whole(inside):
    inside(refused)


def undisturbed(job, gpu, in_thread):
    table, weights, on_host = job.table("replay", 50), job.weights("on gpu", device=0), job.weights("on host")
    table.extend(rows(1, 0, 10))
    own = gpu.use_new_stream(0)
    state, out, step = gpu.place(model(1), 0), gpu.batch_like(row(1, 0), 8), gpu.place(rows(1, 0, 300), 0)
    weights.publish(state)
    on_host.publish(state)
    other = job.table("other", 1000)
    writer = other.writer()
    writer.extend(gpu.place(rows(2, 0, 5), 0), wait=False)
    held = [weights.view(device=0), on_host.view(device=0), job.shared("tree", model(1), device=0)["a"]]
    held += [table.mirror(0), writer, weights, on_host]
    mirror, regions = table.mirror(0), gpu.cuda.fake_regions()
    del writer, weights, on_host

    def let_go():
        held.clear()
        gc.collect()

    def work_beside():
        let_go()
        other.extend(step)
        other.sample(300, out=step)

    gpu.synchronize()
    with gpu.Graph():
        if in_thread:
            thread = threading.Thread(target=work_beside)
            rlshm._convert.current_stream = lambda _: 0 if threading.current_thread() is thread else own.value
            thread.start()
            thread.join()
        else:
            let_go()
            rlshm.release_gpu_memory()
        mirror.sample(8, out=out)
    assert len(other) == (305 if in_thread else 5) and gpu.cuda.fake_regions() >= regions
    rlshm.release_gpu_memory()
    assert gpu.cuda.fake_regions() <= regions - 5 and gpu.cuda.fake_registrations() == 1


@pytest.mark.parametrize("in_thread", [False, True], ids=["by the capturing thread", "by another"])
def test_no_finalizer_and_no_sample_or_write_ruins_a_capture(inside, in_thread):
    inside(undisturbed, in_thread)


def dropped_views(job, gpu):
    weights = job.weights("policy", device=0)
    for value in range(1, 10):  # the budget has room for two
        weights.publish({"a": np.full(1 << 19, value), "b": np.full(1 << 19, value)})
        assert value_of(gpu.to_host(weights.view(device=0))) == value


def test_the_next_call_releases_a_view_that_was_dropped(inside):
    inside(dropped_views)
