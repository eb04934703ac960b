"""Timing sides against each other: in a tight loop, one call every 2 ms, or with every core busy."""

import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

Pace = Literal["tight", "paced", "busy"]
PACES: tuple[Pace, ...] = ("tight", "paced", "busy")

ROUNDS, ROUND_S = 9, 0.025
LEAST_ROUNDS, SLOW_SIDE_S = 3, 1.0  # A slow call gets the rounds that fit, but never fewer than these.
SETTLE_S = 0.01
PACED_ROUNDS, PACED_CALLS, PACE_S = 4, 25, 0.002

Figure = float | str
"""A measurement, or the reason why there is none."""


@dataclass
class Call:
    """A call for the harness to time. Its figure is the seconds of one call, times `weight`."""

    action: Callable[[], object]
    prepare: Callable[[int], object] = lambda calls: None  # Runs, untimed, before that many calls.
    most_calls: int = 10**6  # after one `prepare`
    weight: float = 1

    def seconds(self, calls: int) -> float:
        action, began = self.action, time.perf_counter()
        for _ in range(calls):
            action()
        return time.perf_counter() - began


@dataclass
class Trial:
    """A measurement that makes its own figure, and is repeated a few times."""

    figure: Callable[[], float]


@dataclass
class BestOf:
    """A peer or a floor with several settings. Each round tries them all, and counts the quickest."""

    calls: Sequence[Call]


Action = Callable[[], object]
Side = Action | Call | BestOf | Trial | float


def seconds(action: Action) -> float:
    return Call(action).seconds(1)


def threads() -> int:
    """Returns how many threads rlshm uses for a large copy. Every floor gets as many."""
    return int(os.environ.get("RLSHM_THREADS") or min(len(os.sched_getaffinity(0)), 8))


def with_best_threads(action: Action) -> BestOf:
    """Gives a call into torch as many threads as rlshm has, or one, which is quicker on busy cores."""
    import torch

    def setting(count: int) -> Call:
        return Call(action, lambda _: torch.set_num_threads(count))

    return BestOf([setting(count) for count in sorted({1, threads()})])


def duration(seconds: float) -> str:
    scale, unit = (1e9, "ns") if seconds < 1e-7 else (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def _loop(call: Call, calls: int) -> float:
    call.prepare(calls)
    return call.seconds(calls) / calls


def _tight_rounds(call: Call) -> Iterator[float]:
    each_s = _loop(call, 1)
    if each_s < SLOW_SIDE_S / ROUNDS:
        _loop(call, 1)  # Weights and batches alternate between two buffers.
        each_s = _loop(call, 1)
    if each_s < ROUND_S / 20:
        each_s = _loop(call, min(10, call.most_calls))
    calls = max(1, min(int(ROUND_S / each_s), call.most_calls))
    for _ in range(max(LEAST_ROUNDS, min(int(SLOW_SIDE_S / each_s), ROUNDS))):
        time.sleep(SETTLE_S)  # The last side's threads stop spinning.
        if each_s < ROUND_S:
            _loop(call, 1)
        yield _loop(call, calls) * call.weight


def _paced_rounds(call: Call) -> Iterator[float]:
    for _ in range(PACED_ROUNDS):
        _loop(call, 1)
        call.prepare(PACED_CALLS)
        times = []
        for _ in range(PACED_CALLS):
            time.sleep(PACE_S)
            times.append(call.seconds(1))
        yield statistics.median(times) * call.weight


def _rounds(side: Side, pace: Pace) -> Iterator[float]:
    if isinstance(side, float | int):
        yield side
    elif isinstance(side, Trial):
        yield from (side.figure() for _ in range(LEAST_ROUNDS))
    elif isinstance(side, BestOf):
        for figures in zip_longest(*(_rounds(call, pace) for call in side.calls), fillvalue=math.inf):
            yield min(figures)
    else:
        call = side if isinstance(side, Call) else Call(side)
        yield from _paced_rounds(call) if pace == "paced" else _tight_rounds(call)


@contextmanager
def _busy_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            # The spinner ends by itself if this process is killed. Both commands are built into the shell.
            spinner = stack.enter_context(subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"]))
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {core})
        yield


def race(
    sides: Mapping[str, Side], pace: Pace = "tight", on_turn: Callable[[str], object] = lambda name: None
) -> dict[str, float]:
    """Returns each side's figure, as its median round. The sides take turns, so noise hits them alike."""
    running = {name: _rounds(side, pace) for name, side in sides.items()}
    figures: dict[str, list[float]] = {name: [] for name in sides}
    with ExitStack() as stack:
        if pace == "busy":
            stack.enter_context(_busy_cores())
        while running:
            for name in list(running):
                on_turn(name)
                if (figure := next(running[name], None)) is None:
                    del running[name]
                else:
                    figures[name].append(figure)
    return {name: float(statistics.median(rounds)) for name, rounds in figures.items()}
