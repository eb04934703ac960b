"""Putting a run into the documentation: its table, and the README's chart."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from .measure import Line

DOCS = Path(__file__).parents[2] / "docs"

# Each bar's label, and its line's operation and peer.
BARS = [
    ("sample 256 rows", "small: sample 256", "NumPy"),
    ("sample 256 rows", "small: sample 256", "TorchRL"),
    ("sample 256 rows", "small: sample 256", "TorchRL over RPC"),
    ("write 128 rows, sample slices", "small: extend 128, then 4 slices of 8", "TorchRL"),
    ("prioritized sample and update", "small: prioritized 256 and update", "cpprb"),
    ("sample 256 Atari rows", "pixel: sample 256", "TorchRL"),
    ("196 MB of weights to 3 readers", "Linear: to 3 readers, with `bind`", "gloo"),
    ("put 1 KB", "store: put 1 KB", "Mooncake"),
    ("put 1 KB", "store: put 1 KB", "torchstore"),
    ("sum 100 MB over 2 ranks", "2 ranks: sum of 100 MB", "gloo"),
]
LEFT, DECADE, ROW, TOP, WIDTH = 370, 100, 26, 44, 800


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{words}</text>'


def chart(lines: Sequence[Line]) -> str:
    ratios = {(line.operation, line.compared_with.rpartition(", ")[0]): line.ratio for line in lines}
    bars = [
        (label, peer, ratio) for label, operation, peer in BARS if (ratio := ratios.get((operation, peer)))
    ]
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
    for index, (label, peer, ratio) in enumerate(bars):
        y, length = TOP + index * ROW, max(math.log10(ratio), 0) * DECADE
        parts += [
            _text(12, y + 14, label),
            _text(LEFT - 8, y + 14, f"than {peer}", 'text-anchor="end" fill="#666"'),
            f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="19" fill="#2b6cb0"/>',
            _text(LEFT + length + 6, y + 14, f"{ratio:,.{int(ratio < 20)}f}x", 'font-weight="bold"'),
        ]
    return "\n".join([*parts, "</svg>\n"])


def table(lines: Sequence[Line]) -> str:
    """The figures alone. Targets are for those who run the benchmarks, and stay on the console."""
    rows = [f"| {line.operation} | {line.ours} | {line.compared_with} | {line.result} |" for line in lines]
    return "\n".join(["| Operation | rlshm | Compared with | Result |", "|---|---|---|---|", *rows])


def publish(machine: str, lines: Sequence[Line]) -> None:
    page = DOCS / "performance.md"
    results = f"## Results\n\nOne run: {machine}.\n\n{table(lines)}\n\n"
    page.write_text(
        re.sub(
            r"## Results\n.*?(?=^## )", lambda _: results, page.read_text(), flags=re.DOTALL | re.MULTILINE
        )
    )
    (DOCS / "speed.svg").write_text(chart(lines))
