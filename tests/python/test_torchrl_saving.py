"""Saving and loading rlshm.torchrl's buffer."""

import random

import pytest
import torch
from torchrl import data as trl
from torchrl_pairs import PLACES, Steps, ours_for, theirs_for

import rlshm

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
