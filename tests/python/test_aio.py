"""rlshm.aio: waiting with no thread and no polling, and cancelling."""

import asyncio
import os
import pickle
import random
import signal
import threading
import time

import numpy as np
import pytest
from rows import blob, is_blob, model, value_of

import rlshm
import rlshm.aio


def run(test):
    async def attached():
        return await test(await rlshm.aio.attach("test"))

    return asyncio.run(attached())


async def take_one(queue, **options):
    async with await queue.take(**options) as lease:
        return lease.groups[0].samples[0]


def test_a_thousand_waiting_calls_use_a_few_threads_and_do_not_poll(service, monkeypatch):
    attempts, call = [], rlshm._core.call_for_loop
    monkeypatch.setattr(rlshm._core, "call_for_loop", lambda *given: attempts.append(1) or call(*given))

    async def test(job):
        queue, weights, before = await job.queue("q"), await job.weights("w"), threading.active_count()
        takes = asyncio.gather(*(take_one(queue) for _ in range(1000)))
        gets = asyncio.gather(*(job.get(str(n), timeout=None) for n in range(1000)))
        waits = asyncio.gather(*(weights.wait(1) for _ in range(1000)))
        count = -1
        while count != len(attempts):
            count = len(attempts)
            await asyncio.sleep(0.3)
        await asyncio.sleep(2)
        assert threading.active_count() - before <= 12 and len(attempts) - count <= 8
        await queue.put_many(range(1000)), await job.put_many({str(n): n for n in range(1000)})
        await weights.publish(model(1))
        assert await takes == await gets == list(range(1000)) and await waits == [1] * 1000

    run(test)


def test_timeouts_and_errors_are_those_of_the_blocking_calls(service):
    async def test(job):
        queue = await job.queue("q")
        first = asyncio.ensure_future(take_one(queue))
        for call in queue.take(timeout=0.1), job.get("key", timeout=0.1):
            began = time.monotonic()
            with pytest.raises(rlshm.Timeout, match=r"timed out after 0\.1 s waiting for"):
                await call
            assert time.monotonic() - began >= 0.1
        with pytest.raises(rlshm.NotFound):
            await job.get("key")
        with pytest.raises(rlshm.SchemaError, match="timeout="):
            await queue.take(2, timeout="soon")
        assert await pickle.loads(pickle.dumps(queue)).put(7) and await first == 7
        assert not await job.contains("key") and repr(queue).startswith("<rlshm.aio.Queue")

    run(test)


def test_cancelled_calls_lose_and_repeat_nothing_and_count_no_failure(service):
    async def cancelled(call, rng):
        task = asyncio.ensure_future(call)
        for _ in range(rng.randrange(3)):
            await asyncio.sleep(rng.random() * 3e-4)
            task.cancel()
        await asyncio.wait([task])
        return not task.cancelled() and task.result() is not False

    async def test(job):
        queue, rng, seen = await job.queue("q", max_attempts=1), random.Random(1), []

        async def consume():
            async with await queue.take(at_least=0) as lease:
                await asyncio.sleep(0)
                for group in lease.groups:
                    assert is_blob(group.samples[0], int(group.name))
                    seen.append(int(group.name))

        acknowledged = []
        for number in range(600):
            if await cancelled(queue.put(blob(number, 30_000), number), rng):
                acknowledged.append(number)
            await cancelled(consume(), rng)
        while (await queue.stats())["ready"]:
            await consume()
        stats = await queue.stats()
        assert len(seen) == len(set(seen)) == stats["puts"] and set(acknowledged) <= set(seen)
        assert stats["leased"] == stats["aside"] == 0 < stats["redelivered"] and len(acknowledged) < 600

    run(test)


def test_waiting_calls_outlast_a_crash_of_the_supervisor(start_service):
    service = start_service()

    async def test(job):
        gets = asyncio.gather(*(job.get(str(n), timeout=20) for n in range(20)))
        await asyncio.sleep(0.2)
        service.crash()
        rlshm.attach("test").put_many({str(n): n for n in range(20)})
        assert await gets == list(range(20))

    run(test)


def test_tables_streams_groups_and_checkpoints_are_awaited_too(boot):
    boot()

    async def pairs():
        for pair in model(5).items():
            yield pair

    async def test(job):
        table, weights = await job.table("t", 100), await job.weights("w")
        slices = asyncio.ensure_future(table.sample_slices(1, 50))
        await asyncio.gather(*(table.append({"n": n, "done": False}) for n in range(50)))
        assert (await slices)["n"].tolist() == [list(range(50))] and len(table) == 50
        assert sum([len(batch.ids) async for batch in await table.epoch(16)]) == 50
        assert await weights.publish(pairs(), like=model(5)) == weights.version == 1
        assert value_of(await weights.view()) == 5
        ranks = [await job.group("ranks", rank, 2) for rank in range(2)]
        assert [each[0] for each in await asyncio.gather(*(r.all_reduce(np.ones(1)) for r in ranks))] == [
            2,
            2,
        ]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ranks[0].barrier(), 0.05)
        assert await (await job.checkpoint("saved", wait=False)).result() == "saved"

    run(test)


@pytest.mark.parametrize("cancelled_at", [1, 3])
def test_a_cancelled_stream_stops_and_publishes_nothing(service, cancelled_at):
    async def test(job):
        weights, loop, reached = await job.weights("policy"), asyncio.get_running_loop(), []

        async def cancel():
            task.cancel()
            await asyncio.sleep(0.01)

        def entries():
            for number in range(4):
                reached.append(number)
                if number == cancelled_at:
                    asyncio.run_coroutine_threadsafe(cancel(), loop).result()
                if number < 3:
                    yield str(number), np.ones(2, "f4")

        task = asyncio.create_task(weights.publish(entries(), like=dict.fromkeys("012", (2,))))
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (weights.version, reached[-1]) == (0, cancelled_at)

    run(test)


def test_a_take_that_is_cancelled_while_the_supervisor_is_slow_counts_no_failure(boot, monkeypatch):
    boot()
    pid, read, is_reading = rlshm.status()["pid"], rlshm._core.lease_read, threading.Event()

    def read_from_a_stopped_supervisor(*arguments):
        monkeypatch.setattr(rlshm._core, "lease_read", read)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.05)
        is_reading.set()
        return read(*arguments)

    async def test(job):
        queue = await job.queue("q", max_attempts=1)
        await queue.put(1)
        task = asyncio.create_task(queue.take())
        await asyncio.to_thread(is_reading.wait)
        task.cancel()
        await asyncio.sleep(0.3)
        os.kill(pid, signal.SIGCONT)
        await asyncio.wait([task])
        assert task.cancelled() and await take_one(queue, timeout=0.5) == 1

    monkeypatch.setattr(rlshm._core, "lease_read", read_from_a_stopped_supervisor)
    run(test)


def test_a_cursor_is_awaited(service):
    async def test(job):
        table = await job.table("t", 100, like={"n": 0}, mutable="n")
        cursor = await table.cursor("c", slice_len=3)
        waiting = asyncio.ensure_future(cursor.take(1))
        await asyncio.sleep(0.05)
        await table.update(await table.extend({"n": np.zeros(6, int)}), {"n": np.arange(6)})
        assert (await waiting).ids.tolist() == [[0, 1, 2]]
        assert (await table.sample_slices(1, 3, fresh=cursor))["n"].tolist() == [[3, 4, 5]]

    run(test)


def test_a_wait_for_a_prefetched_batch_is_cancelled(service):
    async def test(job):
        table = await job.table("t", 10, like={"n": 0})
        batches = await table.batches(2, timeout=5)
        began = time.monotonic()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.05)
        assert time.monotonic() - began < 4
        await table.append({"n": 7})
        assert (await anext(batches))["n"].tolist() == [7, 7]

    run(test)


def test_an_array_with_no_axes_is_one_index_for_all_samples(service):
    async def test(job):
        queue, first = await job.queue("q", group_size=2), np.array(0)
        assert await queue.put_many([1, 2], "g", first) == [True, True] and first == 0
        assert (await queue.stats())["ready"] == 1

    run(test)


def test_a_small_warm_get_takes_no_thread_and_still_lets_other_tasks_run(service, monkeypatch):
    attempts, call = [], rlshm._core.call_for_loop
    monkeypatch.setattr(rlshm._core, "call_for_loop", lambda *given: attempts.append(1) or call(*given))

    async def takes_a_thread(get):
        attempts.clear()
        return await get, bool(attempts)

    async def test(job):
        await job.put_many({"none": None, "large": blob(2, 300_000)})
        while (await takes_a_thread(job.get("none")))[1]:
            pass
        assert await takes_a_thread(job.get("none")) == (None, False)
        for _ in range(2):
            large, took_thread = await takes_a_thread(job.get("large"))
            assert is_blob(large, 2) and took_thread
        with pytest.raises(rlshm.NotFound, match="other"):
            await job.get("other")
        with pytest.raises(rlshm.SchemaError, match="timeout"):
            await job.get("none", timeout="soon")
        asyncio.get_running_loop().call_soon(job.sync.put, "none", 1)
        while await job.get("none") is None:
            pass

    run(test)


def test_a_first_get_does_not_stop_the_loop_while_the_supervisor_is_stopped(service):
    async def test(job):
        await job.put("key", 1)
        os.kill(pid := service.pid, signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.2, os.kill, pid, signal.SIGCONT)
        assert await job.get("key") == 1

    run(test)
