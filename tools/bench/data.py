"""The rows that the benchmarks store, in the form that each library likes best."""

from collections.abc import Callable
from typing import Any

import numpy as np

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


def row_bytes(rows: Rows) -> int:
    return sum(value.nbytes for value in flattened(first_row(rows)).values())


def _mapped(convert: Callable[[Any], Any], tree: Rows) -> Rows:
    return {k: _mapped(convert, v) if isinstance(v, dict) else convert(v) for k, v in tree.items()}


def as_tensors(tree: Rows) -> Rows:
    import torch

    return _mapped(torch.as_tensor, tree)


def as_tensordict(tree: Rows) -> Any:
    """Rows, which have an action, get their batch axis. Any other tree gets none."""
    from tensordict import TensorDict

    return TensorDict(as_tensors(tree), batch_size=[len(tree["action"])] if "action" in tree else [])


def as_jax(tree: Rows) -> Rows:
    """Keeps the 64-bit types, so that JAX moves as many bytes as the others do."""
    import jax

    jax.config.update("jax_enable_x64", True)
    return _mapped(jax.numpy.asarray, tree)


def in_framework(framework: str, tree: Rows) -> Any:
    converters: dict[str, Callable[[Rows], Any]] = {
        "torch": as_tensors,
        "tensordict": as_tensordict,
        "jax": as_jax,
    }
    return tree if framework == "numpy" else converters[framework](tree)


def finished(framework: str, action: Callable[[], object]) -> Callable[[], object]:
    """JAX may return arrays before it has filled them, so its calls wait for their results."""
    if framework != "jax":
        return action
    import jax

    jax.config.update("jax_enable_x64", True)
    return lambda: jax.block_until_ready(action())
