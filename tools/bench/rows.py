"""The rows that the benchmarks store, in the form that each library likes best."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

EPISODE = 128

Rows = dict[str, Any]


def small_rows(count: int) -> Rows:
    """12 leaves and 66 bytes, as a TorchRL CartPole collector makes them, in episodes of 128 steps."""
    random = np.random.default_rng(0)
    step = np.arange(count) % EPISODE
    last = (step == EPISODE - 1)[:, None]
    return {
        "action": random.integers(2, size=(count, 1)),
        "observation": random.random((count, 4), np.float32),
        "step_count": step,
        **{name: np.zeros(count, bool) for name in ("done", "terminated", "truncated")},
        "next": {
            "observation": random.random((count, 4), np.float32),
            "reward": np.ones((count, 1), np.float32),
            "step_count": step + 1,
            "done": last,
            "terminated": last.copy(),
            "truncated": np.zeros((count, 1), bool),
        },
    }


def pixel_rows(count: int) -> Rows:
    """Two stacks of four Atari frames, 56 KB."""
    random = np.random.default_rng(0)
    return {
        "obs": random.integers(256, size=(count, 4, 84, 84), dtype=np.uint8),
        "action": random.integers(6, size=count),
        "reward": random.random(count, np.float32),
        "done": np.zeros(count, bool),
        "next": {"obs": random.integers(256, size=(count, 4, 84, 84), dtype=np.uint8)},
    }


def first_row(rows: Rows) -> Rows:
    return {key: first_row(value) if isinstance(value, dict) else value[0] for key, value in rows.items()}


def flattened(rows: Rows) -> Rows:
    flat = {key: value for key, value in rows.items() if key != "next"}
    return flat | {f"next_{key}": value for key, value in rows["next"].items()}


def as_tensors(rows: Rows) -> Rows:
    return {k: as_tensors(v) if isinstance(v, dict) else torch.as_tensor(v) for k, v in rows.items()}


def as_tensordict(rows: Rows) -> Any:
    return TensorDict(as_tensors(rows), batch_size=[len(rows["action"])])
