"""A million steps of Pong in a table that shares frames."""

from collections.abc import Iterator

import ale_py
import gymnasium
import numpy as np

import rlshm

from .measure import Line, faster, race
from .rows import Rows

CAPACITY, PLAYED = 1_000_000, 8000


def play(name: str = "Pong", least: int = PLAYED) -> Rows:
    """Plays whole episodes with a random policy, until they have at least `least` steps together."""
    gymnasium.register_envs(ale_py)
    game = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{name}-v5", frameskip=1))
    env = gymnasium.wrappers.FrameStackObservation(game, 4)
    env.action_space.seed(0)
    steps: list[tuple[object, ...]] = []
    while len(steps) < least:
        (obs, _), done = env.reset(seed=len(steps)), False
        while not done:
            action = env.action_space.sample()
            after, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, np.float32(reward), done := terminated or truncated, after))
            obs = after
    obs, action, reward, ends, after = map(np.array, zip(*steps, strict=True))
    return {"obs": obs, "action": action, "reward": reward, "done": ends, "next": {"obs": after}}


def run() -> Iterator[Line]:
    rows, job = play(), rlshm.attach("atari")
    table = job.table("replay", CAPACITY, alpha=0.6, frame_stack={"obs": 4}, next_of={"obs": ("next", "obs")})
    while table.rows_written < CAPACITY:
        table.extend(rows)
    held, batch = job.status()["memory_bytes"], table.sample(5000)
    exact = all(
        (got["obs"] == wanted["obs"][batch.ids % len(rows["done"])]).all()
        for got, wanted in ((batch, rows), (batch["next"], rows["next"]))
    )
    whole = f"stored whole, {2 * rows['obs'][0].nbytes * CAPACITY / 1e9:.0f} GB"
    met = held <= 7.6e9 and exact and len(table) == CAPACITY
    yield Line("1M steps of Pong, with priorities", f"{held / 1e9:.2f} GB", whole, "", "7.6 GB", met)

    plain = job.table("plain", 20_000, alpha=0.6)
    while plain.rows_written < plain.capacity:
        plain.extend(rows)
    times = race({"shared": lambda: table.sample(256), "plain": lambda: plain.sample(256)})
    yield faster(
        "Pong: prioritized 256, frames shared", times["shared"], "rlshm, stored whole", times["plain"]
    )
