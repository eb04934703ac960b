"""The suites. Each gets a new supervisor and a new process, since torch's RPC starts only once in one."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import rlshm

from . import (
    atari,
    compressed,
    disk,
    hindsight,
    llm,
    memory,
    model,
    pixel,
    ranks,
    replay,
    scale,
    shared,
    small,
    store,
    write_back,
)
from .measure import Line

SUITES = {
    "small": small.run,
    "pixel": pixel.run,
    "replay": replay.run,
    "hindsight": hindsight.run,
    "atari": atari.run,
    "compressed": compressed.run,
    "write-back": write_back.run,
    "model": model.run,
    "shared": shared.run,
    "store": store.run,
    "llm": llm.run,
    "ranks": ranks.run,
    "memory": memory.run,
    "disk": disk.run,
    "scale": scale.run,
}


def _run_here(name: str, directory: str) -> list[Line]:
    lines = []
    with (
        tempfile.TemporaryDirectory(dir=directory) as scratch,
        rlshm.serve(state_dir=scratch if name in ("disk", "store", "scale") else None),
    ):
        for line in SUITES[name]():
            print(line, flush=True)
            lines.append(line)
    return lines


def run_suite(name: str, directory: str) -> list[Line]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_here, name, directory).result()
