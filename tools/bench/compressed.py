"""A million Atari steps in a table that compresses its frames."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import CompressedListStorage, ReplayBuffer

import rlshm

from .atari import CAPACITY, play
from .measure import Line, faster, race, within
from .rows import Rows

OTHER_GAMES = (
    "Asterix",
    "BeamRider",
    "Breakout",
    "Enduro",
    "MsPacman",
    "Qbert",
    "Riverraid",
    "Seaquest",
    "SpaceInvaders",
)


def filled(job: rlshm.Job, rows: Rows, capacity: int, compress: list[str]) -> rlshm.Table:
    table = job.table(
        "compressed" if compress else "whole",
        capacity,
        frame_stack={"obs": 4},
        next_of={"obs": "next.obs"},
        compress=compress,
    )
    while table.rows_written < 1.1 * capacity:
        table.extend(rows)
    batch = table.sample(1000)
    assert len(table) == capacity and np.array_equal(batch["obs"], rows["obs"][batch.ids % len(rows["done"])])
    return table


def size_line(job: rlshm.Job, game: str, most_gb: float) -> Line:
    gb = job.status()["memory_bytes"] / 1e9
    return Line(
        f"1M steps of {game}, compressed",
        f"{gb:.2f} GB",
        "its frames, 7.06 GB",
        "",
        f"{most_gb} GB",
        gb <= most_gb,
    )


def speed_lines(job: rlshm.Job, game: str, rows: Rows, table: rlshm.Table) -> Iterator[Line]:
    whole, peer = filled(job, rows, 200_000, []), ReplayBuffer(storage=CompressedListStorage(2000))
    peer.extend(TensorDict(rows, [len(rows["done"])])[:2000].apply(torch.as_tensor))
    times = race(
        {
            "rlshm": lambda: table.sample(256),
            "whole": lambda: whole.sample(256),
            "peer": lambda: peer.sample(256),
        }
    )
    operation = f"{game}: sample 256, compressed"
    yield faster(operation, times["rlshm"], "TorchRL's CompressedListStorage", times["peer"], 10)
    yield within(operation, times["rlshm"], "rlshm, not compressed", times["whole"], 3)


def run() -> Iterator[Line]:
    for game in "Pong", *OTHER_GAMES:
        with rlshm.attach(game) as job:
            table = filled(job, rows := play(game, 4000), CAPACITY, ["obs"])
            yield size_line(job, game, 0.5 if game == "Pong" else 1.0)
            if game in ("Pong", "Enduro"):
                yield from speed_lines(job, game, rows, table)
            job.destroy()
