"""`rlshm.sb3.ReplayBuffer`, beside Stable-Baselines3's own."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

import rlshm.sb3

from ..measure import Side
from ..workload import Workload, once

# An observation's space, and the capacity.
INPUTS = {
    "small": (spaces.Box(-1, 1, (17,)), 100_000),
    "pixel": (spaces.Box(0, 255, (4, 84, 84), np.uint8), 10_000),
}
ACTIONS = spaces.Box(-1, 1, (6,))


def step(rows: str) -> tuple[Any, ...]:
    before, after = (INPUTS[rows][0].sample()[None] for _ in range(2))
    return before, after, ACTIONS.sample()[None], np.ones(1, np.float32), np.zeros(1, bool), [{}]


class Sb3(Workload):
    """Each side's first argument is "rlshm" or "original"."""

    @once
    def _buffer(self, whose: str, rows: str) -> Any:
        (observations, capacity), one_step = INPUTS[rows], step(rows)
        if whose == "rlshm":
            buffer = rlshm.sb3.ReplayBuffer(capacity, observations, ACTIONS, "cpu", job=self.job, name=rows)
        else:
            buffer = ReplayBuffer(capacity, observations, ACTIONS, "cpu")
        for _ in range(capacity):
            buffer.add(*one_step)
        return buffer

    def add(self, whose: str, rows: str) -> Side:
        buffer, one_step = self._buffer(whose, rows), step(rows)
        return lambda: buffer.add(*one_step)

    def sample(self, whose: str, rows: str) -> Side:
        buffer = self._buffer(whose, rows)
        return lambda: buffer.sample(256)
