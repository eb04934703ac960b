"""Ten times the rows, keys, tensors, leases and clients.

Each figure is for one item or call, so it should not grow.
A side's last argument is the count. Each count has a supervisor of its own.
"""

import itertools
import multiprocessing
import os
import signal
import time
from typing import Any

import numpy as np

import rlshm

from ..data import Rows, first_row, small_rows
from ..measure import Action, Call, Side, seconds
from ..processes import status_number
from ..workload import Workload, once, socket_of, supervisor_pid
from .store import SMALL_SAMPLE

CHUNK = 10_000  # rows in one write


def memory(job: rlshm.Job) -> int:
    """Returns the job's memory plus the supervisor's private memory, in bytes."""
    return int(job.status()["memory_bytes"]) + 1024 * status_number(supervisor_pid(job), "RssAnon")


def pass_one(queue: rlshm.Queue) -> None:
    queue.put(SMALL_SAMPLE)
    queue.take(1).acknowledge()


class Scale(Workload):
    @once
    def _job(self, count: int) -> rlshm.Job:
        return self.new_job(self.has_state_dir)


class PlainRows(Scale):
    has_state_dir = True

    @once
    def _filled(self, count: int) -> tuple[rlshm.Table, float]:
        rows, table = small_rows(CHUNK), self._job(count).table("replay", count)
        table.extend(rows)
        return table, Call(lambda: table.extend(rows)).seconds(count // CHUNK)

    def write(self, count: int) -> Side:
        return self._filled(count)[1] / count

    def list(self, count: int) -> Side:
        return Call(self._filled(count)[0].ids, weight=1 / count)

    def checkpoint(self, count: int) -> Side:
        self._filled(count)
        return seconds(self._job(count).checkpoint) / count

    def memory(self, count: int) -> Side:
        self._filled(count)
        return memory(self._job(count)) / count


class Keys(Scale):
    has_state_dir = True

    @once
    def fill(self, count: int) -> Side:
        """Puts every key, so the figure includes each growth of the index."""
        job = self._job(count)

        def put_all() -> None:
            for first in range(0, count, 1000):
                job.put_many({f"rollout/{number}": 0.5 for number in range(first, first + 1000)})

        return seconds(put_all) / count

    def _filled(self, count: int) -> rlshm.Job:
        self.fill(count)
        return self._job(count)

    def put(self, count: int) -> Side:
        """Each key is new. The rounds add too few to matter to the other rows."""
        job, numbers = self._filled(count), itertools.count(count)
        return Call(lambda: job.put(f"rollout/{next(numbers)}", 0.5), most_calls=2000)

    def get(self, count: int) -> Side:
        """The first read has the supervisor make its lookup table, which is given time."""
        job, numbers = self._filled(count), itertools.count()
        for _ in range(30):
            job.get("rollout/0")
            time.sleep(0.1)
        return lambda: job.get(f"rollout/{next(numbers) % count}")

    def list(self, count: int) -> Side:
        return Call(self._filled(count).keys, weight=1 / count)

    def memory(self, count: int) -> Side:
        return memory(self._filled(count)) / count

    def restart(self, count: int) -> Side:
        job = self._filled(count)
        os.kill(supervisor_pid(job), signal.SIGKILL)
        return seconds(job.status) / count


class Tensors(Scale):
    def _published(self, count: int, name: str = "policy") -> tuple[rlshm.Weights, dict[str, Any]]:
        state = {f"layers.{number}.weight": np.ones(256, np.float32) for number in range(count)}
        weights = self._job(count).weights(name)
        for _ in range(3):
            weights.publish(state)
        return weights, state

    def call(self, name: str, count: int) -> Side:
        weights, state = self._published(count)
        actions: dict[str, Action] = {
            "publish": lambda: weights.publish(state),
            "pull": lambda: weights.pull(state),
            "view": weights.view,
            "stream": lambda: weights.publish(iter(state.items())),
        }
        return Call(actions[name], weight=1 / count)

    def memory(self, count: int) -> Side:
        self._published(count)
        return float(self._job(count).status()["memory_bytes"] / count)

    def with_kept(self, name: str, count: int) -> Side:
        weights, state = self._published(149, f"{name}-{count}")
        for number in range(count):
            weights.publish(state)
            weights.keep(str(number))
        return (
            (lambda: weights.publish(state))
            if name == "publish"
            else (lambda: weights.pull(state, version="0"))
        )


class Features(Scale):
    """Tables with compressed, text or mutable fields, and hindsight and cursors."""

    @once
    def _table(self, feature: str, count: int) -> tuple[rlshm.Table, Rows]:
        rows, random = small_rows(CHUNK), np.random.default_rng(0)
        options: dict[str, Any] = {}
        if feature == "compressed":
            rows["screen"] = random.integers(4, size=(CHUNK, 32), dtype=np.uint8).repeat(32, axis=1)
            options["compress"] = ["screen"]
        elif feature == "text":
            rows["prompt"] = ["word " * length for length in random.integers(20, 200, CHUNK)]
        elif feature == "mutable":
            options["mutable"] = ["observation"]
        table = self._job(count).table(feature, count, **options)
        while table.rows_written < 1.1 * count:
            table.extend(rows)
        return table, rows

    def write(self, feature: str, count: int) -> Side:
        table, rows = self._table(feature, count)
        return Call(lambda: table.extend(rows), weight=1 / CHUNK)

    def sample(self, feature: str, count: int) -> Side:
        table, _ = self._table(feature, count)
        return lambda: table.sample(256)

    def update(self, count: int) -> Side:
        (table, _), values = self._table("mutable", count), {"observation": np.ones((256, 4), np.float32)}
        return lambda: table.update(table.sample(256).ids, values)

    def hindsight(self, count: int) -> Side:
        table, _ = self._table("plain", count)
        table.sample(256, future={"goal": "next.observation"})  # The first builds the index of episodes.
        return lambda: table.sample(256, future={"goal": "next.observation"})

    def cursor(self, count: int) -> Side:
        """The cursor starts at the oldest row, and stays about a whole table behind the writer."""
        (table, _), episode = self._table("plain", count), small_rows(128)
        cursor = table.cursor("learner", slice_len=64)
        cursor.take(2)
        return lambda: (table.extend(episode), cursor.take(2))


class Batches(Scale):
    def _queue(self, name: str, count: int) -> rlshm.Queue:
        return self._job(count).queue(name)

    def store(self, name: str, count: int) -> Side:
        job, values = self._job(count), {str(number): SMALL_SAMPLE for number in range(count)}
        job.put_many(values)
        action: Action = (lambda: job.put_many(values)) if name == "put" else (lambda: job.get_many(values))
        return Call(action, weight=1 / count)

    def queue(self, count: int) -> Side:
        queue, samples = self._queue("batches", count), [SMALL_SAMPLE] * count

        def pass_all() -> None:
            queue.put_many(samples)
            queue.take(count).acknowledge()

        return Call(pass_all, weight=1 / count)

    def forward(self, count: int) -> Side:
        """The groups go back and forth between two queues."""
        first, second = self._queue("first", count), self._queue("second", count)
        first.put_many([SMALL_SAMPLE] * count)
        ways = itertools.cycle([(first, second), (second, first)])

        def forward() -> None:
            source, target = next(ways)
            source.take(count).forward(target)

        return Call(forward, weight=1 / count)

    def among_groups(self, count: int) -> Side:
        queue = self._queue("backlog", count)
        for _ in range(count // 1000):
            queue.put_many([SMALL_SAMPLE] * 1000)
        return lambda: pass_one(queue)

    def among_leases(self, count: int) -> Side:
        queue = self._queue("leased", count)
        queue.put_many([SMALL_SAMPLE] * count)
        leases = [queue.take(1) for _ in range(count)]
        self.during_race.callback(leases.clear)
        return lambda: pass_one(queue)


def client_calls(socket: str) -> dict[str, Action]:
    """Attaches, makes each call once, and returns the calls."""
    job = rlshm.attach("bench", socket=socket)
    table, weights, queue = job.table("replay", 100_000), job.weights("policy"), job.queue("rollouts")
    row, state = first_row(small_rows(1)), {"weight": np.ones(256, np.float32)}
    actions: dict[str, Action] = {
        "append": lambda: table.append(row),
        "sample": lambda: table.sample(256),
        "put": lambda: job.put("key", SMALL_SAMPLE),
        "get": lambda: job.get("key"),
        "queue": lambda: pass_one(queue),
        "publish": lambda: weights.publish(state),
        "pull": lambda: weights.pull(state),
        "attach": lambda: rlshm.attach("bench", socket=socket).close(),
    }
    for action in actions.values():
        action()
    return actions


def idle_client(socket: str, ready: Any) -> None:
    _held = client_calls(socket)
    ready.release()
    signal.pause()


class Clients(Scale):
    @once
    def _calls(self, count: int) -> dict[str, Action]:
        job, context = self._job(count), multiprocessing.get_context("forkserver")
        job.table("replay", 100_000).extend(small_rows(100_000))
        context.set_forkserver_preload([__name__])
        ready = context.Semaphore(0)
        for _ in range(count):
            client = context.Process(target=idle_client, args=(socket_of(job), ready), daemon=True)
            client.start()
            self.until_end.callback(client.kill)
            assert ready.acquire(timeout=30), "a client failed"
        return client_calls(socket_of(job))

    def call(self, name: str, count: int) -> Side:
        return self._calls(count)[name]
