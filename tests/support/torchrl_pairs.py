"""Pairs of buffers, rlshm.torchrl's and TorchRL's own, and steps to fill them with."""

import itertools

import torch
from tensordict import TensorDict
from torchrl import data as trl

from rlshm.torchrl import ReplayBuffer

PLACES = 24
NAMES = (f"table-{number}" for number in itertools.count())
# The table draws for these with its own random numbers, so only the distribution is TorchRL's.
DRAWN_BY_THE_TABLE = {
    "random": trl.RandomSampler,
    "prioritized": lambda: trl.PrioritizedSampler(PLACES, 0.7, 0.5),
    "slices": lambda: trl.SliceSampler(slice_len=2, end_key=("next", "done")),
    "slices by id": lambda: trl.SliceSampler(slice_len=3, traj_key="run", strict_length=False),
    "prioritized slices": lambda: trl.PrioritizedSliceSampler(PLACES, 0.7, 0.5, slice_len=2, traj_key="run"),
}
# These run as they are, so the same seed gives the same batch.
RUN_AS_THEY_ARE = {
    "epochs": trl.SamplerWithoutReplacement,
    "epochs in order": lambda: trl.SamplerWithoutReplacement(shuffle=False),
    "spans": lambda: trl.SliceSampler(slice_len=2, traj_key="run", span=True),
    "padded": lambda: trl.SliceSampler(slice_len=3, traj_key="run", strict_length=False, pad_output=True),
    "epochs of slices": lambda: trl.SliceSamplerWithoutReplacement(
        slice_len=2, traj_key="run", strict_length=False
    ),
    "other eps": lambda: trl.PrioritizedSampler(PLACES, 0.7, 0.5, eps=0.25),
}


def ours_for(job, sampler=None, places=PLACES, **options):
    table = job.table(next(NAMES), places, alpha=getattr(sampler, "alpha", None))
    return ReplayBuffer(table, sampler=sampler, **options)


def theirs_for(sampler=None, ndim=1, places=PLACES, **options):
    return trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(places, ndim=ndim), sampler=sampler, **options
    )


class Steps:
    """Makes the steps of one or two environments, whose episodes last 2 to 6 steps."""

    def __init__(self, chance, ndim):
        self.chance, self.ndim, self.serial = chance, ndim, itertools.count()
        self.runs = [[env, 3] for env in range(ndim)]

    def step(self, run):
        run[1] -= 1
        done, serial = torch.tensor([run[1] == 0]), next(self.serial)
        made = {
            "x": serial,
            "run": run[0],
            "td_error": self.chance.random() + 0.5,
            "wide": torch.full((20,), serial),
        }
        made |= {"agents": TensorDict({"seen": torch.rand(3, 2)}, [3]), "next": {"done": done}}
        if done:
            run[:] = run[0] + self.ndim, self.chance.randint(2, 6)
        return TensorDict(made)

    def __call__(self, count):
        data = torch.stack([torch.stack([self.step(run) for _ in range(count)]) for run in self.runs])
        return data if self.ndim == 2 else data[0]


def assert_equal(got, wanted):
    assert (got.shape, got["agents"].shape) == (wanted.shape, wanted["agents"].shape)
    assert got["index"].shape == wanted["index"].shape
    torch.testing.assert_close(got.exclude("index").to_dict(), wanted.exclude("index").to_dict())
