"""A row of the benchmark: what it compares, its target, and how far a result is from that target."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .measure import Figure, Pace

Unit = Literal["s", "B", "B/s", "/s", "share"]


@dataclass(frozen=True)
class Goal:
    """How a row is judged. With no bound, the row has no target, and shows only its ratio.

    faster:   a peer is at least `bound` times slower.
    within:   rlshm takes at most `bound` times what a floor takes.
    share:    rlshm reaches at least `bound` of another rate.
    at_most:  rlshm's own figure is at most `bound`.
    at_least: rlshm's own figure is at least `bound`.
    beyond:   rlshm's figure exceeds a floor's by at most `bound`.
    """

    kind: Literal["faster", "within", "share", "at_most", "at_least", "beyond"]
    bound: float | None = None
    in_every_run: bool = False


@dataclass(frozen=True)
class Row:
    """A comparison of two sides. A side is a method of the workload's class, with its arguments."""

    name: str
    workload: str  # "module.Class", in bench.workloads
    section: str
    operation: str
    ours: str
    label: str  # of the other side
    other: str | None
    goal: Goal
    pace: Pace = "tight"
    unit: Unit = "s"

    @property
    def race(self) -> tuple[str, ...]:
        """Rows with the same suite, call and pace are measured together, and share their sides."""
        return (*self.name.split(".")[:2], self.pace)

    @property
    def sides(self) -> list[str]:
        return [self.ours, self.other] if self.other else [self.ours]


@dataclass(frozen=True)
class Result:
    row: Row
    ours: Figure
    other: Figure | None = None

    @property
    def cost(self) -> float | None:
        """rlshm's cost as a multiple of the other side's. None unless both have a figure."""
        if isinstance(self.ours, str) or isinstance(self.other, str | None):
            return None
        return (
            _divide(self.other, self.ours) if self.row.unit.endswith("/s") else _divide(self.ours, self.other)
        )

    @property
    def gap(self) -> float | None:
        """How many times rlshm falls short of its target or, with no target, of the other side."""
        kind, bound = self.row.goal.kind, self.row.goal.bound
        if isinstance(self.ours, str):
            return math.inf if self.failed else None
        if bound is None:
            return self.cost
        if kind == "at_most":
            return self.ours / bound
        if kind == "at_least":
            return _divide(bound, self.ours)
        if self.cost is None or isinstance(self.other, str | None):
            return None
        if kind == "beyond":
            return self.ours / (self.other + bound)
        return self.cost / bound if kind == "within" else self.cost * bound

    @property
    def failed(self) -> bool:
        """True if rlshm's side raised or hung. A side that lacks something it needs has not failed."""
        return isinstance(self.ours, str) and not self.ours.startswith("did not run")

    @property
    def met(self) -> bool | None:
        if self.failed:
            return False
        return None if self.row.goal.bound is None or self.gap is None else self.gap <= 1


def _divide(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf


def select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    """Returns the rows that match, in the table's order. A pattern with no match is a LookupError.

    A row's name selects that row alone. Anything else is a shell pattern for a name, or for its first parts.
    """
    names = [row.name for row in rows]
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        if pattern in names:
            found = [pattern]
        else:
            found = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")
        if not found:
            raise LookupError(f"no row matches {pattern!r}; --list shows them")
        chosen.update(found)
    return [row for row in rows if row.name in chosen]


def worst_first(results: Sequence[Result]) -> list[Result]:
    """Sorts by the gap. Results that have none come last."""
    return sorted(results, key=lambda result: math.inf if result.gap is None else -result.gap)


def median_run(runs: Sequence[Result]) -> Result:
    """Returns the run of one row that has the median gap, so that its two figures belong together.

    Returns instead a run in which rlshm failed, or the worst run if every run must meet the target.
    """
    if failed := [run for run in runs if run.failed]:
        return failed[0]
    if judged := [run for run in runs if run.gap is not None]:
        ordered = worst_first(judged)
        return ordered[0 if runs[0].row.goal.in_every_run else (len(ordered) - 1) // 2]
    measured = sorted((run for run in runs if not isinstance(run.ours, str)), key=lambda run: run.ours)
    return measured[len(measured) // 2] if measured else runs[0]
