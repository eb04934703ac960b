"""Results in words, for the console and for the manual."""

from collections.abc import Sequence

from .measure import Figure, duration
from .row import Result, Row, Unit

PACE_WORDS = {"tight": "", "paced": ", one call every 2 ms", "busy": ", with every core busy"}


def amount(figure: Figure, unit: Unit) -> str:
    if isinstance(figure, str):
        return figure.replace("|", "/")
    if unit == "s":
        return duration(figure)
    if unit == "share":
        return f"{100 * figure:.3g}%"
    if unit == "/s":
        return f"{figure:,.{int(figure < 100)}f} a second"
    if unit == "B/s":
        return f"{figure / 1e9:.2f} GB/s"
    for scale, name in (1e9, "GB"), (1e6, "MB"), (1e3, "KB"):
        if figure >= 0.9995 * scale:
            return f"{figure / scale:.3g} {name}"
    return f"{figure:.3g} bytes"


def compared_with(result: Result) -> str:
    row = result.row
    return row.label if result.other is None else f"{row.label}, {amount(result.other, row.unit)}"


def times(factor: float, decimals: int) -> str:
    """Writes a factor with up to three significant digits."""
    digits = len(str(round(factor)))
    return f"{round(factor, 3 - digits):,.{max(min(decimals, 3 - digits), 0)}f}x"


def ratio(result: Result) -> str:
    cost, row = result.cost, result.row
    if not cost:
        return ""
    if row.goal.kind == "share" or (row.unit.endswith("/s") and cost > 1):
        return f"{1 / cost:.0%} of it"
    if row.goal.kind == "faster" and cost <= 1:
        return f"{times(1 / cost, 1)} faster"
    return f"{times(cost, 2)} the time" if row.unit == "s" else times(cost, 2)


def target(row: Row) -> str:
    bound = row.goal.bound
    if bound is None:
        return ""
    words = {
        "faster": f"{bound:g}x",
        "within": f"within {bound:g}x",
        "share": f"{bound:.0%}",
        "at_most": f"at most {amount(bound, row.unit)}",
        "at_least": f"at least {amount(bound, row.unit)}",
        "beyond": f"at most {amount(bound, row.unit)} more",
    }
    return words[row.goal.kind] + (" in every run" if row.goal.in_every_run else "")


def cells(result: Result) -> list[str]:
    verdict = {True: ": met", False: ": MISSED", None: ""}[result.met]
    return [
        "" if result.gap is None else f"{result.gap:.2f}",
        result.row.name,
        amount(result.ours, result.row.unit),
        compared_with(result),
        ratio(result),
        "FAILED" if result.failed else target(result.row) + verdict,
    ]


def columns(lines: Sequence[Sequence[str]]) -> str:
    """Aligns the cells. A rare long one, such as a reason for a failure, does not widen its column."""
    widths = [min(max(map(len, column)), 48) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def summary(results: Sequence[Result]) -> str:
    return columns([["Gap", "Row", "rlshm", "Compared with", "Result", "Target"], *map(cells, results)])


def listing(rows: Sequence[Row]) -> str:
    def what(row: Row) -> str:
        return row.operation + PACE_WORDS[row.pace] + (f"; against {row.label}" if row.other else "")

    return columns([[row.name, target(row), what(row)] for row in rows])
