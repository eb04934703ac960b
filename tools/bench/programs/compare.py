"""The command line of a whole program: it runs each side in processes of its own, under a deadline."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Mapping

from ..measure import threads
from ..processes import LOCAL_ONLY, NoFigure, output_of

SECONDS, WARM_UP_S = 3.0, 0.75
PATIENCE_S = 90  # A side has hung if it takes this much longer than it should be timed for.


def at_best_threads(rate_in: Callable[[float], float], seconds: float) -> float:
    """Warms up with each number of torch's threads, and then times the program with the better one."""
    import torch

    rates = {}
    for count in sorted({1, threads()}):
        torch.set_num_threads(count)
        rates[count] = rate_in(WARM_UP_S)
    torch.set_num_threads(max(rates, key=rates.__getitem__))
    return rate_in(seconds)


def rate_of(module: str, side: str, seconds: float = SECONDS) -> float:
    output = output_of(
        [sys.executable, "-m", module, f"--here={side}", f"--seconds={seconds}"], seconds + PATIENCE_S
    )
    return float(output.rpartition("rate: ")[2].split()[0])


def compare(module: str, about: str | None, sides: Mapping[str, Callable[[float], float]], unit: str) -> None:
    """Each side runs the program for some seconds, and returns its rate. The first is rlshm's."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="how long to time each side")
    parser.add_argument("--here", choices=sides, help="run one side in this process, with no deadline")
    options = parser.parse_args()
    os.environ.update(LOCAL_ONLY)
    if options.here:
        print(f"rate: {sides[options.here](options.seconds)} {unit}", flush=True)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the side's processes are ended too
    rates: dict[str, float] = {}
    for side in sides:
        try:
            rates[side] = rate_of(module, side, options.seconds)
        except NoFigure as reason:
            print(f"{side}: {reason}", flush=True)
            continue
        has_ratio = side != "rlshm" and "rlshm" in rates
        ratio = f"; rlshm makes {rates['rlshm'] / rates[side]:.1f} times as many" if has_ratio else ""
        print(f"{side}: {rates[side]:,.1f} {unit}{ratio}", flush=True)
