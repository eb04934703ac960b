"""Writes stored/format-2: what format 2 adds. It may be run again only until that format is released."""

import collections
import shutil
import tempfile
from pathlib import Path

import numpy as np
from harm import file_with, flip_text
from processes import ROOT

import rlshm

Pair = collections.namedtuple("Pair", "left right")
VALUE = {"pair": Pair(1, np.float32(0.5)), "big": -(2**70), "nul\0": "\ud800"}
SCREENS = np.eye(80, 2000, dtype=np.uint8)  # The first are stored by zstd, and the later ones by LZ4.


def fill(job):
    table = job.table("replay", 10, terminated="dead", truncated="late", next_fields=["obs2"])
    for n in range(4):
        text = np.frombuffer(f"row number {n}".encode(), np.uint8)
        table.append({"text": text, "obs2": n + 1, "reward": 1.0, "dead": False, "late": n == 3})
    packed = job.table("packed", 4, mutable="latent", compress="obs", ragged="tokens")
    for n in range(6):
        packed.append(
            {"obs": np.arange(500) + (n == 3), "tokens": np.arange(n), "text": "é" * n, "latent": 0.0}
        )
    packed.update([5], {"latent": [0.5]})
    packed.cursor("learner", slice_len=3).take(1)
    packed.resize(8)
    job.table("screens", 80, compress="obs").extend({"obs": SCREENS})
    job.put("value", VALUE)
    queue = job.queue("rollouts", durable=True, repeats="new")
    queue.put("first", "prompt")
    queue.put("second", "prompt")


def main():
    state = Path(tempfile.mkdtemp()) / "state"
    with rlshm.serve(state_dir=state), rlshm.attach("fixture", config={"gamma": 0.5}) as job:
        fill(job)
    flip_text(
        file_with(max(state.glob("jobs/*/checkpoint-*")).glob("*.chunk"), b"row number 0"), b"row number 0"
    )
    with rlshm.serve(state_dir=state), rlshm.attach("fixture", defer_load=True) as job:
        job.restore(salvage=True)
        job.checkpoint("salvaged")
        job.queue("rollouts").put("third", "other")
    for older in sorted(state.glob("jobs/*/checkpoint-*"))[:-1]:
        shutil.rmtree(older)
    target = ROOT / "tests/stored" / "format-2"
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(state / "jobs", target / "jobs")
    shutil.rmtree(state.parent)


if __name__ == "__main__":
    main()
