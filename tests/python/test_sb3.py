"""rlshm.sb3 against Stable-Baselines3's own buffers."""

import gc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from processes import eventually, has_ended
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rlshm
from rlshm.sb3 import ReplayBuffer

BOX = spaces.Box(0, 1000, (2,))


def fill(space, *kinds):
    chance, made = (
        np.random.default_rng(1),
        [kind(30, space, BOX, "cpu", 3, **options) for kind, options in kinds],
    )
    for step in range(17):
        number = 10 * step + np.arange(3)
        pair = np.stack([number, number], 1).astype("f")
        obs = {"a": pair, "b": number} if isinstance(space, spaces.Dict) else pair if space == BOX else number
        done, late, reward = chance.random(3) < 0.3, chance.random(3) < 0.5, chance.random(3)
        for buffer in made:
            after = {k: v + 10 for k, v in obs.items()} if isinstance(obs, dict) else obs + 10
            buffer.add(
                obs,
                after,
                pair,
                reward,
                done | (step == 16),
                [{"TimeLimit.truncated": bool(each)} for each in late & done],
            )
    return made


def distinct(samples):
    parts = [part for each in samples[:5] for part in (each.values() if isinstance(each, dict) else [each])]
    if samples.discounts is not None:
        parts.append(samples.discounts * (1 - samples.dones))
    return [(part.dtype, part.shape) for part in parts], torch.cat(
        [part.float() for part in parts], 1
    ).unique(dim=0)


@pytest.mark.parametrize(
    ("space", "kind", "options"),
    [
        (BOX, buffers.ReplayBuffer, {}),
        (BOX, buffers.ReplayBuffer, {"handle_timeout_termination": False}),
        (spaces.Discrete(999), buffers.ReplayBuffer, {}),
        (spaces.Dict({"a": BOX, "b": spaces.Discrete(999)}), buffers.DictReplayBuffer, {}),
        (BOX, buffers.NStepReplayBuffer, {"n_steps": 3, "gamma": 0.9}),
    ],
)
@pytest.mark.parametrize("shares", [False, True])
def test_it_returns_what_the_original_does(job, space, kind, options, shares):
    ours, theirs = fill(
        space, (ReplayBuffer, options | {"job": job, "optimize_memory_usage": shares}), (kind, options)
    )
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    (our_types, got), (their_types, wanted) = distinct(ours.sample(2000)), distinct(theirs.sample(2000))
    assert our_types == their_types
    torch.testing.assert_close(got, wanted)
    ours.reset()
    assert ours.size() == 0


def test_saving_it_saves_the_rows_and_a_private_table_ends_with_its_buffer(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1", 2))
    options = {
        "replay_buffer_class": ReplayBuffer,
        "replay_buffer_kwargs": {"n_steps": 2},
        "buffer_size": 5000,
    }
    model = DQN("MlpPolicy", env, optimize_memory_usage=True, train_freq=100, **options).learn(6000)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    before = distinct(model.replay_buffer.sample(100_000))[1]
    supervisor = rlshm.status(model.replay_buffer.table.handle[len("rlshm:") :].split("#")[0])["pid"]
    del model
    gc.collect()
    eventually(lambda: has_ended(supervisor))

    model = DQN.load(tmp_path / "model", env)
    model.load_replay_buffer(tmp_path / "buffer")
    after = distinct(model.replay_buffer.sample(100_000))[1]
    assert (
        model.replay_buffer.size() == 2500
        and len(torch.cat([before, after]).unique(dim=0)) == len(after) <= len(before) + 2
    )
    assert model.learn(200).replay_buffer.table.rows_written == 5200


def test_gamma_is_the_algorithms_and_learning_may_start_at_once():
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100,
        learning_starts=0,
        train_freq=1,
        replay_buffer_kwargs={"n_steps": 3},
        gamma=0.5,
        replay_buffer_class=ReplayBuffer,
    )
    samples = model.learn(7).replay_buffer.sample(50)
    assert samples.rewards.unique().tolist() == [1.75] and samples.discounts.unique().tolist() == [0.125]
