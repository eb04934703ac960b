"""Writing rows that are on a GPU, at once and deferred."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from rows import model, row, rows, stored

import rlshm


def packed(job, gpu):
    table = job.table("replay", 5000, alpha=1.0, like=row(1, 0))
    envs, mask = table.writer(4096), np.arange(4096) % 3 > 0
    step = gpu.place(rows(1, 0, 4096), 0, transposed=True) | {"writer": np.ones(4096, np.int8)}
    arguments = {"mask": gpu.OnGpu(mask), "priority": gpu.OnGpu(np.arange(4096.0))}
    copies, pageable, launches = (
        gpu.variable("copies"),
        gpu.variable("pageable_bytes"),
        gpu.cuda.fake_launches,
    )
    before = copies.value, pageable.value, launches()
    ids = envs.append(step, **arguments)
    assert (copies.value, pageable.value, launches()) == (before[0] + 1, before[1], before[2] + 1)
    assert ((ids >= 0) == mask).all() and (stored(table)["next"]["serial"] == np.flatnonzero(mask)).all()
    np.testing.assert_allclose(table.priorities(ids[mask]), np.flatnonzero(mask), rtol=1e-6)


def test_one_kernel_packs_rows_mask_and_priorities_and_one_copy_moves_them(inside):
    inside(packed)


def deferred(job, gpu):
    table = job.table("replay", 100)
    envs, step = table.writer(2), gpu.place(rows(1, 0, 2), 0)
    step["writer"] = np.ones(2, np.int32)
    gpu.variable("stalled").value = True  # so a call that waited would never end
    assert envs.append(step, wait=False) is None and len(table) == 0 and table.rows_written == 0
    step["writer"][:] = 7  # the caller's arrays are its own again at once
    step["payload"].write(np.zeros((2, 8), int))
    gpu.variable("stalled").value = False
    if not os.fork():
        envs.flush()
        os._exit(len(table))
    assert os.wait()[1] == 0
    calls = [
        envs.flush,
        envs.end_episode,
        lambda: envs.append(rows(2, 0, 2), mask=np.zeros(2, bool)),
        lambda: envs.extend(
            {key: value[:, None][:, :0] for key, value in rows(2, 0, 2).items() if key != "next"}
            | {"next": {"serial": np.zeros((2, 0), int), "done": np.zeros((2, 0), bool)}}
        ),
    ]
    for number, call in enumerate(calls, 1):
        call()
        assert len(table) == 2 * number
        envs.append(gpu.place(rows(1, 2 * number, 2), 0), wait=False)
    envs.close()
    with pytest.raises(rlshm.Error, match="closed"):
        envs.append(rows(1, 0, 2))
    table.writer().append(gpu.place(row(1, 10), 0), wait=False)
    assert table.writer().append(row(1, 11), wait=False) is None
    assert stored(table)["next"]["serial"].tolist() == list(range(12))


def test_a_deferred_write_is_stored_by_the_next_call_or_by_the_end_of_its_writer(inside):
    inside(deferred)


def test_a_deferred_write_is_stored_when_the_program_ends(job, client):
    process = client()
    process.run("envs = job.table('replay', 10).writer(3); envs.append(place(rows(1, 0, 3), 0), wait=False)")
    process.process.stdin.close()
    assert process.process.wait(30) == 0 and len(stored(job.table("replay")).ids) == 3


def errors(job, gpu):
    table = job.table("replay", 100, like=row(1, 0))
    envs, step = table.writer(2), gpu.place(rows(1, 0, 2), 0)
    for words, arguments in {
        "payload is int64": {"rows": step | {"payload": gpu.OnGpu(np.zeros((2, 9), int))}},
        "does not convert": {"rows": step | {"writer": gpu.OnGpu(np.zeros(2, "f"))}},
        "must be of type bool": {"rows": step, "mask": gpu.OnGpu(np.zeros(2, "f"))},
        "made with alpha=": {"rows": step, "priority": 1.0},
    }.items():
        with pytest.raises(rlshm.SchemaError, match=words):
            envs.append(**arguments, wait=False)
    envs.append(step | {"writer": gpu.OnGpu(np.full(2, 1 << 40))}, wait=False)
    with pytest.raises(rlshm.SchemaError, match=r"an earlier write with wait=False failed.*does not fit"):
        envs.append(step)
    assert len(table) == 0 and envs.append(step).tolist() == [0, 1]


def test_the_schema_is_checked_at_once_and_the_values_by_the_next_call(inside):
    inside(errors)


def limited(job, gpu):
    table = job.table("replay", 100, min_size=1, samples_per_insert=1, tolerance=4)
    writer = table.writer()
    writer.extend(gpu.place(rows(1, 0, 20), 0), wait=False)
    with pytest.raises(rlshm.Timeout, match="not yet stored"):
        writer.flush(timeout=0.05)
    assert 0 < len(table) < 20
    table.set_limits(samples_per_insert=None)
    writer.flush()
    assert stored(table)["next"]["serial"].tolist() == list(range(20))


def test_after_a_timeout_the_rest_of_a_deferred_write_is_stored_once(inside):
    inside(limited)


def one_timeout(job, gpu, name):
    table = job.table(name, 100, min_size=1, samples_per_insert=1, tolerance=4)
    writer = table.writer()
    writer.extend(gpu.place(rows(1, 0, 20), 0), wait=False)
    gpu.synchronize()
    began = time.monotonic()
    with pytest.raises(rlshm.Timeout):
        if name == "host":
            # The deferred rows get through after most of the timeout, and then these wait.
            threading.Timer(1.5, lambda: [table.sample(4, timeout=5) for _ in range(5)]).start()
            writer.extend(rows(1, 20, 50), timeout=2)
        else:
            # The deferred rows wait for the rate limit, once this write has waited for the supervisor.
            table.clear()
            pid = rlshm.status()["pid"]
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(1.5, os.kill, (pid, signal.SIGCONT)).start()
            writer.extend(gpu.place(rows(1, 20, 1), 0), wait=False, timeout=2)
    assert 2 <= time.monotonic() - began < 3.2
    table.set_limits(samples_per_insert=None)


@pytest.mark.parametrize("name", ["host", "deferred"])
def test_a_write_and_the_deferred_one_before_it_share_one_timeout(inside, name):
    inside(one_timeout, name)


def busy(job, gpu):
    table, weights = job.table("replay", 100), job.weights("policy")
    weights.publish(model(1))
    state, step = gpu.place(model(2), 0), gpu.place(row(1, 0), 0)
    gpu.variable("stalled").value = True
    for call in (lambda **given: table.append(step, **given), lambda **given: weights.pull(state, **given)):
        began = time.monotonic()
        with pytest.raises(rlshm.Timeout, match="the work that is queued on cuda:0"):
            call(timeout=0)
        assert time.monotonic() - began >= 1
    for call in (lambda: weights.publish(state), lambda: job.put("key", state)):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    gpu.variable("stalled").value = False
    assert (len(table), weights.version, gpu.to_host(state)["a"][0]) == (0, 1, 2)


def test_a_wait_for_the_gpu_honours_the_timeout_and_ctrl_c_and_changes_nothing(inside):
    inside(busy)
