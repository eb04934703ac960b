"""A world model's replay step: slices of images come out, and new latents go back."""

import logging

import numpy as np
import torch

from ..data import Rows
from ..measure import Side, with_best_threads
from ..native import memcpy
from ..workload import Workload

CAPACITY, EPISODE, SLICES, LENGTH, LATENT_WORDS = 40_000, 500, 16, 64, 2560


def episode() -> Rows:
    return {
        "image": np.random.default_rng(0).integers(0, 256, (EPISODE, 64, 64, 3), np.uint8),
        "latent": np.zeros((EPISODE, LATENT_WORDS), np.float32),
        "next": {"done": np.arange(EPISODE)[:, None] == EPISODE - 1},
    }


class WriteBack(Workload):
    def step(self) -> Side:
        table, rows = self.job_for("torch").table("replay", CAPACITY, mutable=["latent"]), episode()
        for _ in range(CAPACITY // EPISODE):
            table.extend(rows)
        latents = torch.rand(SLICES, LENGTH, LATENT_WORDS)
        return lambda: table.update(table.sample_slices(SLICES, LENGTH).ids, {"latent": latents})

    def torchrl(self) -> Side:
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        storage, rows = LazyTensorStorage(CAPACITY), episode()
        buffer = TensorDictReplayBuffer(
            storage=storage, sampler=SliceSampler(slice_len=LENGTH, cache_values=True)
        )
        for _ in range(CAPACITY // EPISODE):
            buffer.extend(TensorDict(rows, [EPISODE]))
        latents = torch.rand(SLICES * LENGTH, LATENT_WORDS)

        def step() -> None:
            storage[:]["latent"][buffer.sample(SLICES * LENGTH)["index"].ravel()] = latents

        return with_best_threads(step)

    def flat_copy(self) -> Side:
        """Reads memory that is as cold as a sample's."""
        return memcpy(SLICES * LENGTH * (64 * 64 * 3 + 2 * 4 * LATENT_WORDS), sources=20)
