"""Hindsight samples from a million steps shaped like Fetch's, at rest and beside a writer."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import rlshm

from ..data import Rows
from ..measure import Side
from ..workload import Workload, once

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


def keep_writing(table: rlshm.Table) -> None:
    """Writes about 100,000 rows a second."""
    writer, rows = table.writer(ENVS), episodes()
    while True:
        time.sleep(ENVS * EPISODE / 100_000)
        writer.extend(rows)


class Hindsight(Workload):
    writer: Any = None

    @once
    def _table(self) -> rlshm.Table:
        rows, table = episodes(), self.job.table("replay", CAPACITY)
        writer = table.writer(ENVS)
        while table.rows_written < CAPACITY:
            writer.extend(rows)
        return table

    def _start_writer(self) -> None:
        if self.writer and self.writer.is_alive():
            return
        table = self._table()
        written, self.writer = table.rows_written, self.start(self.during_race, keep_writing, table)
        while table.rows_written == written:
            assert self.writer.is_alive(), "the writer failed"
            time.sleep(0.01)

    def sample(self, state: str) -> Callable[[], Any]:
        table = self._table()
        if state == "written":
            self._start_writer()
        return lambda: table.sample(BATCH, future={"goal": "next_obs.achieved_goal"})

    def relabel(self, state: str) -> Side:
        sample = self.sample(state)

        def relabel() -> None:
            batch = sample()
            goal, after = batch["goal"][:RELABELLED], batch["next_obs"]
            batch["obs"]["desired_goal"][:RELABELLED] = after["desired_goal"][:RELABELLED] = goal
            batch["reward"][:RELABELLED] = reward_of(after["achieved_goal"][:RELABELLED], goal)

        return relabel

    @once
    def sb3(self) -> Side:
        buffer = sb3_buffer(episodes())
        return lambda: buffer.sample(BATCH)
