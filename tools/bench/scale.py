"""Ten times the usual rows, keys and tensors. Each figure is per item, so it should stay the same."""

import os
import signal
import time
from collections.abc import Callable, Iterator

import numpy as np

import rlshm

from .measure import Line, race, within
from .memory import process_status
from .rows import small_rows

USUAL = 1_000_000
USUAL_TENSORS = 149  # as GPT-2 has
MARGIN = 1.5

Figures = dict[str, float]


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def memory(job: rlshm.Job) -> int:
    """Returns the job's memory plus the supervisor's private memory, in bytes."""
    return int(job.status()["memory_bytes"]) + 1024 * process_status(rlshm.status()["pid"], "RssAnon")


def crash(job: rlshm.Job) -> None:
    os.kill(rlshm.status()["pid"], signal.SIGKILL)
    job.status()


def of_rows(job: rlshm.Job, count: int) -> Figures:
    rows, table = small_rows(USUAL // 100), job.table("replay", count)
    table.extend(rows)

    def fill() -> None:
        for _ in range(count // (USUAL // 100)):
            table.extend(rows)

    return {
        "write": seconds(fill),
        "list": seconds(table.ids),
        "checkpoint": seconds(job.checkpoint),
        "memory": memory(job),
    }


def of_keys(job: rlshm.Job, count: int) -> Figures:
    def each(call: Callable[..., object], *arguments: object) -> None:
        for number in range(count):
            call(f"rollout/{number}", *arguments)

    return {
        "put": seconds(lambda: each(job.put, 0.5)),
        "get": seconds(lambda: each(job.get)),
        "list": seconds(job.keys),
        "memory": memory(job),
        "restart": seconds(lambda: crash(job)),
    }


def of_tensors(job: rlshm.Job, count: int) -> Figures:
    state = {f"layers.{number}.weight": np.ones(256, np.float32) for number in range(count)}
    weights = job.weights("policy")
    times = race(
        {"publish": lambda: weights.publish(state), "pull": lambda: weights.pull(state), "view": weights.view}
    )
    return times | {"memory": job.status()["memory_bytes"]}


def compare(unit: str, usual: int, measure: Callable[[rlshm.Job, int], Figures]) -> Iterator[Line]:
    found = []
    for count in usual, 10 * usual:
        job = rlshm.attach(f"{count} {unit}s")
        found.append({name: value / count for name, value in measure(job, count).items()})
        job.destroy()
    few, many = found
    for name in few:
        operation, among = f"{name}, for each {unit} of {10 * usual:,}", f"of {usual:,}"
        if name != "memory":
            yield within(operation, many[name], among, few[name], MARGIN)
            continue
        ratio = many[name] / few[name]
        yield Line(
            operation,
            f"{many[name]:.0f} bytes",
            f"{among}, {few[name]:.0f} bytes",
            f"{ratio:.2f}x",
            f"within {MARGIN:g}x",
            ratio <= MARGIN,
        )


def run() -> Iterator[Line]:
    yield from compare("row", USUAL, of_rows)
    yield from compare("tensor", USUAL_TENSORS, of_tensors)
    yield from compare("key", USUAL, of_keys)
