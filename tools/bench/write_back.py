"""A world model's replay step: slices of images come out, and new latents go back."""

from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import rlshm

from .measure import Line, faster, race, within

CAPACITY, SLICES, LENGTH, LATENT_WORDS = 40_000, 16, 64, 2560


def run() -> Iterator[Line]:
    rng = np.random.default_rng(0)
    episode = {
        "image": rng.integers(0, 256, (500, 64, 64, 3), np.uint8),
        "latent": np.zeros((500, LATENT_WORDS), np.float32),
        "next": {"done": np.arange(500)[:, None] == 499},
    }
    table = rlshm.attach("dreamer", framework="torch").table("replay", CAPACITY, mutable=["latent"])
    storage = LazyTensorStorage(CAPACITY)
    peer = TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=LENGTH, cache_values=True))
    while table.rows_written < CAPACITY:
        table.extend(episode)
        peer.extend(TensorDict(episode, [500]))
    latents = torch.rand(SLICES, LENGTH, LATENT_WORDS)

    def ours() -> None:
        table.update(table.sample_slices(SLICES, LENGTH).ids, {"latent": latents})

    def theirs() -> None:
        storage[:]["latent"][peer.sample(SLICES * LENGTH)["index"].ravel()] = latents.flatten(0, 1)

    # The floor reads as cold memory as a sample does, with as many threads.
    step_bytes = SLICES * LENGTH * (64 * 64 * 3 + 2 * 4 * LATENT_WORDS)
    source, target = torch.ones(20, step_bytes, dtype=torch.uint8), torch.ones(step_bytes, dtype=torch.uint8)
    times = race({"rlshm": ours, "peer": theirs, "copy": lambda: target.copy_(source[rng.integers(20)])})
    operation = f"sample {SLICES}x{LENGTH} images, write back 10 KB a row"
    yield faster(operation, times["rlshm"], "TorchRL", times["peer"], 4)
    yield within(operation, times["rlshm"], "a flat copy", times["copy"], 1.25)
