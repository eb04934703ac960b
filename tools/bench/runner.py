"""Runs rows: each workload in a new process, and every side under a deadline."""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from .measure import Figure
from .processes import process_group
from .row import Result, Row

DEADLINE_S = 200  # for a side to set itself up, or to do one round
WORKER = [sys.executable, "-m", "bench.worker"]


def _grouped(rows: Sequence[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _messages(workload: str, races: object, directory: str, deadline_s: float) -> Iterator[dict[str, Any]]:
    """Starts a worker and yields its reports. The last says why the worker can report no more."""
    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory(dir=directory) as scratch, open(reading, "rb", buffering=0) as pipe:
        command = [*WORKER, str(writing), scratch, workload, json.dumps(races)]
        with process_group(command, pass_fds=[writing], stdout=sys.stderr) as worker:
            os.close(writing)
            while select.select([pipe], [], [], deadline_s)[0]:
                if not (line := pipe.readline()):
                    with suppress(subprocess.TimeoutExpired):
                        worker.wait(10)
                    yield {"no_figure": f"failed: its process ended with status {worker.returncode}"}
                    return
                yield json.loads(line)
            yield {"no_figure": f"hung: ended after {deadline_s:g} s"}


def _run_workload(rows: Sequence[Row], directory: str, deadline_s: float) -> Iterator[Result]:
    """A side that fails or hangs is left out, and a new worker goes on from the race that it was in."""
    races = _grouped(rows, lambda row: row.race)
    reasons: dict[str, Figure] = {}
    while races:
        plan = [
            (
                race[0].pace,
                list(dict.fromkeys(side for row in race for side in row.sides if side not in reasons)),
            )
            for race in races
        ]
        suspects, has_failed = [side for _, sides in plan for side in sides], False
        for message in _messages(rows[0].workload, plan, directory, deadline_s):
            if "turn" in message:
                suspects = [message["turn"]]
            elif "figures" in message:
                figures = reasons | message["figures"]
                yield from (Result(row, *(figures[side] for side in row.sides)) for row in races.pop(0))
            elif not has_failed:
                reasons |= dict.fromkeys(suspects, message["no_figure"])
                has_failed = True
        if all(side in reasons for race in races for row in race for side in row.sides):
            yield from (Result(row, *(reasons[side] for side in row.sides)) for race in races for row in race)
            return


def run(rows: Sequence[Row], directory: str, deadline_s: float = DEADLINE_S) -> Iterator[Result]:
    for of_workload in _grouped(rows, lambda row: row.workload):
        yield from _run_workload(of_workload, directory, deadline_s)
