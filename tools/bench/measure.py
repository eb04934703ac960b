"""Timing contenders against each other, and the lines of the result table."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

ROUNDS = 15
ROUND_S = 0.05
PACED_ROUNDS = 300
PACE_S = 0.002

HEADER = "| Operation | rlshm | Compared with | Result | Target |\n|---|---|---|---|---|"

Contenders = Mapping[str, Callable[[], object]]


@dataclass
class Line:
    """One row of the result table."""

    operation: str
    ours: str
    compared_with: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None
    ratio: float | None = None  # how many times faster

    def __str__(self) -> str:
        verdict = {True: ": met", False: ": MISSED", None: ""}[self.met]
        cells = [self.operation, self.ours, self.compared_with, self.result, self.target + verdict]
        return f"| {' | '.join(cells)} |"


def _per_call(action: Callable[[], object], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        action()
    return (time.perf_counter() - began) / calls


def race(contenders: Contenders) -> dict[str, float]:
    """Returns each contender's seconds per call, as the median of several rounds.

    The contenders alternate within each round, so that noise hits them alike.
    """
    calls = {}
    for name, action in contenders.items():
        _per_call(action, 3)
        calls[name] = max(2, int(ROUND_S / _per_call(action, 3)))

    def warmed(name: str) -> float:
        time.sleep(0.02)  # the last contender's threads stop spinning
        contenders[name]()
        return _per_call(contenders[name], calls[name])

    return medians([{name: warmed(name) for name in contenders} for _ in range(ROUNDS)])


def paced(contenders: Contenders, between: Callable[[], object] = lambda: None) -> dict[str, float]:
    """Returns each contender's median seconds per call, when a program makes one call every 2 ms.

    `between` runs, untimed, after each round.
    """
    rounds = []
    for _ in range(PACED_ROUNDS):
        rounds.append({name: _after_pause(action) for name, action in contenders.items()})
        between()
    return medians(rounds)


def _after_pause(action: Callable[[], object]) -> float:
    time.sleep(PACE_S)
    return _per_call(action, 1)


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}


def duration(seconds: float) -> str:
    scale, unit = (1e9, "ns") if seconds < 1e-7 else (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.3g} {unit}" if value < 999 else f"{value:.0f} {unit}"


def faster(operation: str, ours: float, peer: str, theirs: float, target: float | None = None) -> Line:
    """Makes a line that says how many times faster than a peer rlshm is."""
    ratio = theirs / ours
    line = Line(
        operation, duration(ours), f"{peer}, {duration(theirs)}", f"{ratio:,.1f}x faster", ratio=ratio
    )
    if ratio < 1:
        line.result = f"{1 / ratio:.2f}x the time"
    if target is not None:
        line.target, line.met = f"{target:g}x", ratio >= target
    return line


def within(operation: str, ours: float, floor: str, theirs: float, target: float) -> Line:
    """Makes a line that says how close rlshm comes to a lower bound, such as a plain copy."""
    ratio = ours / theirs
    compared_with = f"{floor}, {duration(theirs)}"
    return Line(
        operation,
        duration(ours),
        compared_with,
        f"{ratio:.2f}x the time",
        f"within {target:g}x",
        ratio <= target,
    )


def against_all(operation: str, times: Mapping[str, float], targets: Mapping[str, float]) -> Iterator[Line]:
    """Yields a line for each peer in `times`, compared with the entry "rlshm"."""
    for peer, theirs in times.items():
        if not peer.startswith("rlshm"):
            yield faster(operation, times["rlshm"], peer, theirs, targets.get(peer))
