"""Queues: small and large samples through each interface, batches, and a durable queue's backlog."""

import itertools
import os
from typing import Any

import numpy as np

import rlshm

from ..data import finished, in_framework
from ..measure import Call, Side, seconds
from ..native import CCall, memcpy
from ..workload import Workload
from .store import BATCH, SMALL_SAMPLE

BACKLOG, BACKLOG_SAMPLE = 1000, np.ones(1 << 20, np.uint8)


def drain(queue: rlshm.Queue) -> None:
    queue.take(10**6, at_least=0).acknowledge()


class Queues(Workload):
    has_state_dir = True
    numbers = itertools.count()

    def _queue(self, framework: str = "numpy", **options: Any) -> rlshm.Queue:
        """Returns a new queue, which is removed after the race."""
        name = f"queue-{next(self.numbers)}"
        self.during_race.callback(self.job.remove, name)
        return self.job_for(framework).queue(name, **options)

    def put(self, weight: int = 1) -> Side:
        queue = self._queue()
        return Call(lambda: queue.put(SMALL_SAMPLE), lambda _: drain(queue), weight=weight)

    def put_batch(self) -> Side:
        queue, samples = self._queue(), [SMALL_SAMPLE] * BATCH
        return Call(lambda: queue.put_many(samples), lambda _: drain(queue))

    def take(self) -> Side:
        queue = self._queue()
        return Call(
            lambda: queue.take(1).acknowledge(), lambda calls: queue.put_many([SMALL_SAMPLE] * calls), 1000
        )

    def store_call(self, name: str) -> Side:
        job = self.job
        job.put("key", SMALL_SAMPLE)
        return (lambda: job.put("key", SMALL_SAMPLE)) if name == "put" else (lambda: job.get("key"))

    def passing(self, interface: str, size: int, count: int = 1) -> Side:
        """Puts `count` samples, takes them and acknowledges them."""
        trees = [{"value": np.ones(size, np.uint8)} for _ in range(count)]
        if interface == "c":
            self.job.status()  # The C side finds this workload's supervisor.
            return CCall("pass", trees[0], "queue", f"c-{size}")
        queue, samples = self._queue(interface), [in_framework(interface, tree) for tree in trees]

        def through() -> object:
            for sample in samples:
                queue.put(sample)
            with queue.take(count) as lease:
                return [group.samples for group in lease.groups]

        return finished(interface, through)

    def two_copies(self, size: int) -> Side:
        return memcpy(size, sources=2, weight=2)

    def group(self, kind: str) -> Side:
        queue = self._queue(group_size=8, durable=kind == "durable")
        sample, names = {"tokens": np.arange(1000), "reward": 1.0}, itertools.count()

        def one_group() -> None:
            name = next(names)
            for index in range(8):
                queue.put(sample, name, index)
            queue.take().acknowledge()

        return one_group

    def backlog_stall(self) -> Side:
        """The longest call while over twice the backlog passes through, so the journal is rewritten."""
        queue = self._queue(durable=True)
        times = [seconds(lambda: queue.put(BACKLOG_SAMPLE)) for _ in range(BACKLOG)]
        leases: list[rlshm.Lease] = []
        for _ in range(BACKLOG * 22 // 10):
            times.append(seconds(lambda: queue.put(BACKLOG_SAMPLE)))
            times.append(seconds(lambda: leases.append(queue.take(1))))
            times.append(seconds(leases.pop().acknowledge))
        return max(times)

    def longest_sync(self) -> Side:
        """The longest that the disk takes to append one sample and sync it."""
        path = self.directory / "sync"
        self.during_race.callback(path.unlink)
        os.sync()
        with path.open("wb", buffering=0) as file:

            def append() -> None:
                file.write(BACKLOG_SAMPLE.data)
                os.fdatasync(file.fileno())

            return max(seconds(append) for _ in range(BACKLOG))
