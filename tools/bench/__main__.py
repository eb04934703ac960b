"""Runs rows of the benchmark, and prints them with the worst gap first. Exits with 1 if a target is missed.

The gap is how many times a row falls short of its target or, if it has none, of its floor or peer.
"""

import argparse
import os
import platform
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path

from . import report
from .publish import publish
from .row import Result, median_run, select, worst_first
from .runner import DEADLINE_S, run
from .table import ROWS


def describe_machine() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].split(": ")[1] if names else platform.machine()
    peers = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "torch", "torchrl", "tensordict", "cpprb")
    )
    cores, linux = len(os.sched_getaffinity(0)), platform.release().partition("-")[0]
    return f"{processor}, {cores} cores, Linux {linux}, Python {platform.python_version()}; {peers}"


def make_parser() -> argparse.ArgumentParser:
    suites = ", ".join(dict.fromkeys(row.name.partition(".")[0] for row in ROWS))
    parser = argparse.ArgumentParser(prog="bench", description=__doc__, epilog=f"The suites: {suites}.")
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="a name, its first parts, or a shell pattern (default: all)")
    add("--list", action="store_true", help="show the rows and their targets, and run nothing")
    add("--targets", action="store_true", help="only the rows that have a target")
    add("--runs", type=int, default=1, help="give each row's median of this many runs")
    add("--directory", default="/var/tmp", help="on the disk to measure (default: %(default)s)")
    add(
        "--deadline",
        type=float,
        default=DEADLINE_S,
        help="seconds until a side has hung (default: %(default)s)",
    )
    add("--publish", action="store_true", help="put all the rows into docs/, with their chart")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    if options.publish and (options.rows or options.targets):
        parser.error("--publish takes all the rows")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    try:
        rows = [row for row in select(ROWS, options.rows) if row.goal.bound or not options.targets]
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        print(report.listing(rows))
        return 0

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are ended too
    print(describe_machine(), end="\n\n", flush=True)
    began = time.monotonic()
    runs: dict[str, list[Result]] = {row.name: [] for row in rows}
    for _ in range(options.runs):
        for result in run(rows, options.directory, options.deadline):
            runs[result.row.name].append(result)
            progress = "  ".join(filter(None, report.cells(result)[1:]))
            print(f"[{time.monotonic() - began:4.0f} s] {progress}", file=sys.stderr, flush=True)
    results = [median_run(of_row) for of_row in runs.values()]
    print("", report.summary(worst_first(results)), sep="\n")
    if options.publish:
        publish(describe_machine(), options.runs, results)
    return 1 if any(result.met is False for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
