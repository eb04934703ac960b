"""Runs the benchmarks and prints a table of ratios. Exits with 1 if a target is missed."""

import argparse
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from .measure import HEADER
from .publish import publish
from .suites import SUITES, run_suite


def describe_machine() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = names[0].split(": ")[1] if names else platform.machine()
    peers = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "torch", "torchrl", "tensordict", "cpprb")
    )
    cores = len(os.sched_getaffinity(0))
    return (
        f"{processor}, {cores} cores, Linux {platform.release()}, Python {platform.python_version()}; {peers}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)"
    )
    parser.add_argument(
        "--directory", default="/var/tmp", help="on the disk to measure (default: %(default)s)"
    )
    parser.add_argument("--publish", action="store_true", help="put a whole run into docs/, with its chart")
    options = parser.parse_args()
    if options.publish and options.suites:
        parser.error("--publish takes all the suites")
    chosen = options.suites or list(SUITES)
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")  # peers listen on loopback only
    print(describe_machine(), HEADER, sep="\n\n", flush=True)
    lines = [line for name in chosen for line in run_suite(name, options.directory)]
    if options.publish:
        publish(describe_machine(), lines)
    return 1 if any(line.met is False for line in lines) else 0


if __name__ == "__main__":
    sys.exit(main())
