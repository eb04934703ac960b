"""Hindsight samples from a million steps shaped like Fetch's, at rest and beside a writer."""

import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from types import SimpleNamespace
from typing import Any

import numpy as np

import rlshm

from .measure import Line, faster, race
from .rows import Rows

CAPACITY, BATCH, ENVS, EPISODE = 1_000_000, 256, 16, 50
WIDTHS = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
ACTIONS = 4
RELABELLED = 204  # of a batch, with Stable-Baselines3's default of four new goals for each real one


def episodes() -> Rows:
    """Returns one episode of each environment, as [envs, steps, ...]."""
    chance = np.random.default_rng(0)
    states = {key: chance.random((ENVS, EPISODE + 1, width), np.float32) for key, width in WIDTHS.items()}
    return {
        "obs": {key: state[:, :-1] for key, state in states.items()},
        "next_obs": {key: state[:, 1:] for key, state in states.items()},
        "action": chance.random((ENVS, EPISODE, ACTIONS), np.float32),
        "reward": np.zeros((ENVS, EPISODE), np.float32),
        "done": np.tile(np.arange(EPISODE) == EPISODE - 1, (ENVS, 1)),
    }


def reward_of(achieved: Any, goal: Any) -> Any:
    return -(np.square(achieved - goal) @ np.ones(3, np.float32) > 0.05**2).astype(np.float32)


def sb3_buffer(rows: Rows) -> Any:
    # The writer's process imports this module too, and needs neither of these.
    from gymnasium import spaces
    from stable_baselines3 import HerReplayBuffer

    env: Any = SimpleNamespace(
        env_method=lambda _, achieved, goal, infos, indices: [reward_of(achieved, goal)]
    )
    observations = spaces.Dict({key: spaces.Box(0, 1, (width,)) for key, width in WIDTHS.items()})
    buffer = HerReplayBuffer(CAPACITY, observations, spaces.Box(0, 1, (ACTIONS,)), env, "cpu", ENVS)
    for step in np.arange(CAPACITY // ENVS) % EPISODE:
        before, after = ({key: rows[side][key][:, step] for key in WIDTHS} for side in ("obs", "next_obs"))
        rest = (rows[key][:, step] for key in ("action", "reward", "done"))
        buffer.add(before, after, *rest, [{}] * ENVS)
    return buffer


def keep_writing(table: rlshm.Table, stop: Event) -> None:
    """Writes about 100,000 rows a second."""
    writer, rows = table.writer(ENVS), episodes()
    while not stop.wait(ENVS * EPISODE / 100_000):
        writer.extend(rows)


def run() -> Iterator[Line]:
    rows, table = episodes(), rlshm.attach("hindsight").table("replay", CAPACITY)
    writer, theirs = table.writer(ENVS), sb3_buffer(rows)
    while table.rows_written < CAPACITY:
        writer.extend(rows)

    def sample() -> Any:
        return table.sample(BATCH, future={"goal": "next_obs.achieved_goal"})

    def relabel() -> None:
        batch = sample()
        goal, after = batch["goal"][:RELABELLED], batch["next_obs"]
        batch["obs"]["desired_goal"][:RELABELLED] = after["desired_goal"][:RELABELLED] = goal
        batch["reward"][:RELABELLED] = reward_of(after["achieved_goal"][:RELABELLED], goal)

    def lines(state: str) -> Iterator[Line]:
        times = race({"sample": sample, "relabel": relabel, "theirs": lambda: theirs.sample(BATCH)})
        for name, operation in (
            ("sample", f"hindsight: sample 256{state}"),
            ("relabel", "the same, with new rewards"),
        ):
            yield faster(operation, times[name], "Stable-Baselines3's `HerReplayBuffer`", times["theirs"], 10)

    yield from lines("")
    context = multiprocessing.get_context("spawn")
    stop, written = context.Event(), table.rows_written
    process = context.Process(target=keep_writing, args=(table, stop), daemon=True)
    process.start()
    while table.rows_written == written and process.is_alive():
        time.sleep(0.01)
    yield from lines(", beside a writer")
    stop.set()
    process.join()
    if process.exitcode:
        raise RuntimeError("the writer failed")
