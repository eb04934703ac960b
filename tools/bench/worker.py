"""Measures races of one workload, in a process of its own, and reports each step to the runner."""

import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from .measure import race
from .processes import NoFigure
from .workload import Workload


def workload_class(name: str) -> type[Workload]:
    module, _, title = name.partition(".")
    found: type[Workload] = getattr(importlib.import_module(f"bench.workloads.{module}"), title)
    return found


def main(descriptor: str, directory: str, name: str, races: str) -> None:
    """Writes a line of JSON for each side that gets its turn, for each race's figures, and for a failure."""

    def report(**message: object) -> None:
        os.write(int(descriptor), json.dumps(message).encode() + b"\n")

    os.set_inheritable(int(descriptor), False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ.update(JAX_PLATFORMS="cpu")
    workload = workload_class(name)(Path(directory))
    with workload.until_end:
        try:
            for workload.pace, names in json.loads(races):
                with workload.during_race:
                    sides = {}
                    for side in names:
                        report(turn=side)
                        sides[side] = workload.side(side)
                    report(figures=race(sides, workload.pace, lambda side: report(turn=side)))
        except NoFigure as reason:
            report(no_figure=str(reason))
        except Exception as error:
            traceback.print_exc()
            report(no_figure=f"failed: {error!r:.160}")


if __name__ == "__main__":
    main(*sys.argv[1:])
