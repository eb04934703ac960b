"""Saving and loading rlshm.torchrl's buffer."""

import itertools
import os
import random

import pytest
import torch
from torchrl import data as trl
from torchrl_pairs import PLACES, Steps, ours_for, theirs_for

import rlshm
from rlshm.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("through", ["state_dict", "dumps"])
def test_interleaved_episodes_and_settings_survive_saving(job, tmp_path, through):
    def make(beta, **options):
        sampler = trl.PrioritizedSliceSampler(PLACES, 0.5, beta, slice_len=2, end_key=("next", "done"))
        return ours_for(job, sampler, **options)

    saved, loaded = make(0.9, batch_size=400), make(0.1)
    saved.extend(Steps(random.Random(0), 2)(15))
    if through == "dumps":
        saved.dumps(tmp_path), loaded.loads(tmp_path)
    else:
        loaded.load_state_dict(saved.state_dict())
    got, wanted = loaded.sample(), saved.sample()
    assert (loaded.sampler.beta, loaded.write_count, got["agents"].shape) == (0.9, 30, (400, 3))
    assert {*got.keys(True)} == {*wanted.keys(True)}
    assert torch.equal(got["x"].view(-1, 2).unique(dim=0), wanted["x"].view(-1, 2).unique(dim=0))


def test_a_dump_that_lacks_a_file_is_not_loaded(job, tmp_path):
    theirs, ours = theirs_for(), ours_for(job, ndim=1)
    theirs.extend(Steps(random.Random(0), 1)(5)), theirs.dumps(tmp_path)
    (tmp_path / "storage/next/done.memmap").unlink()
    with pytest.raises(rlshm.Error, match="next lacks a file"):
        ours.loads(tmp_path)
    assert len(ours) == 0


@pytest.mark.parametrize("failing", range(6))
def test_an_interrupted_dump_leaves_the_earlier_one(job, tmp_path, monkeypatch, failing):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("*dump*/**/*") if path.is_file()}

    def rename(path, target):
        os.rename(path, target)
        if next(calls) == failing:
            raise KeyboardInterrupt

    ours, steps, calls = ours_for(job, ndim=1), Steps(random.Random(0), 1), itertools.count()
    ours.extend(steps(3)), ours.dumps(tmp_path / "dump"), ours.extend(steps(3))
    before = files()
    monkeypatch.setattr(type(tmp_path), "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        ours.dumps(tmp_path / "dump")
    assert files() == before


def test_a_read_only_buffer_loads_no_dump(job, tmp_path):
    theirs, table = theirs_for(), ours_for(job, ndim=1).table
    theirs.extend(Steps(random.Random(0), 1)(5)), theirs.dumps(tmp_path)
    with pytest.raises(rlshm.Denied):
        ReplayBuffer(rlshm.open(table.handle, read_only=True), ndim=1).loads(tmp_path)
    assert len(table) == 0
