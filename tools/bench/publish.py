"""Putting a run into the documentation: its tables, and the README's chart."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from .measure import PACES
from .report import PACE_WORDS, amount, compared_with, ratio, times
from .row import Result

DOCS = Path(__file__).parents[2] / "docs"
DIFFERS = 1.25  # A pace is published if it changes rlshm's time, or the ratio, by more than this.

# Each bar's row, label and peer.
BARS = [
    ("program.trainer.rpc-local", "pixel collectors and a light trainer", "TorchRL and gloo"),
    ("program.collector.shared", "TorchRL's collector, pixel rows", "its shared buffer"),
    ("small.sample.numpy", "sample 256 rows of 66 bytes", "NumPy"),
    ("small.sample.torchrl", "sample 256 rows of 66 bytes", "TorchRL"),
    ("small.sample.rpc", "sample 256 rows of 66 bytes", "TorchRL over RPC"),
    ("small.slices.torchrl", "write 128 rows, sample slices", "TorchRL"),
    ("small.prioritized.cpprb", "prioritized sample and update", "cpprb"),
    ("pixel.sample.torchrl", "sample 256 Atari rows", "TorchRL"),
    ("readers.broadcast.gloo", "196 MB of weights to 3 readers", "gloo"),
    ("store.put-1kb.mooncake", "put 1 KB", "Mooncake"),
    ("store.put-1kb.torchstore", "put 1 KB", "torchstore"),
    ("ranks.sum-100mb.gloo", "sum 100 MB over 2 ranks", "gloo"),
]
LEFT, DECADE, ROW, TOP, WIDTH = 370, 100, 26, 44, 800


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'


def chart(results: Sequence[Result]) -> str:
    costs = {result.row.name: result.cost for result in results}
    bars = [(label, peer, 1 / cost) for name, label, peer in BARS if (cost := costs.get(name))]
    bottom = TOP + ROW * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 24, "How many times faster rlshm is, through Python (log scale)", 'font-weight="bold"'),
    ]
    for power in range(4):
        x = LEFT + power * DECADE
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#ccc"/>')
        parts.append(_text(x, bottom + 18, f"{10**power:,}x", 'text-anchor="middle" fill="#666"'))
    for index, (label, peer, factor) in enumerate(bars):
        y, length = TOP + index * ROW, max(math.log10(factor), 0) * DECADE
        parts += [
            _text(12, y + 14, label),
            _text(LEFT - 8, y + 14, f"than {peer}", 'text-anchor="end" fill="#666"'),
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="19" fill="#2b6cb0"/>',
            _text(LEFT + length + 6, y + 14, times(factor, int(factor < 20)), 'font-weight="bold"'),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rows = [f"| {' | '.join(cells)} |" for cells in (header, *lines)]
    return "\n".join([f"### {title}\n", rows[0], "|" + "---|" * len(header), *rows[1:], "\n"])


def _differs(one: Result, other: Result) -> bool:
    return any(
        max(a / b, b / a) > DIFFERS
        for a, b in ((one.ours, other.ours), (one.cost, other.cost))
        if isinstance(a, float) and isinstance(b, float)
    )


def tables(results: Sequence[Result]) -> str:
    """The figures alone. Targets are for those who run the benchmarks, and stay on the console."""
    by_name = {result.row.name: result for result in results}
    sections: dict[str, list[list[str]]] = {}
    paced = []
    for result in results:
        row = result.row
        if row.pace != "tight" and row.name.removesuffix(f".{row.pace}") in by_name:
            continue
        cells = [row.operation + PACE_WORDS[row.pace], amount(result.ours, row.unit)]
        sections.setdefault(row.section, []).append([*cells, compared_with(result), ratio(result)])
        others = [by_name[name] for pace in PACES[1:] if (name := f"{row.name}.{pace}") in by_name]
        if any(_differs(result, other) for other in others):
            figures = [[amount(each.ours, row.unit), ratio(each)] for each in (result, *others)]
            paced.append([row.operation, row.label, *(", ".join(filter(None, pair)) for pair in figures)])
    header = ["Operation", "rlshm", "Compared with", "Result"]
    parts = [_table(title, header, lines) for title, lines in sections.items()]
    if paced:
        header = ["Operation", "Compared with", "In a tight loop", "One every 2 ms", "Every core busy"]
        parts.append(_table("Small calls at a program's pace", header, paced))
    return "".join(parts)


def publish(machine: str, runs: int, results: Sequence[Result]) -> None:
    page = DOCS / "performance.md"
    source = "One run" if runs == 1 else f"Each row is the median of {runs} runs"
    section = f"## Results\n\n{source}: {machine}.\n\n{tables(results)}"
    page.write_text(
        re.sub(
            r"## Results\n.*?(?=^## )", lambda _: section, page.read_text(), flags=re.DOTALL | re.MULTILINE
        )
    )
    (DOCS / "speed.svg").write_text(chart(results))
