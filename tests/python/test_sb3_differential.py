"""rlshm.sb3 and Stable-Baselines3's own buffers, driven by the same random calls."""

import copy
import inspect
import pickle
import warnings
from collections import Counter
from typing import Any

import numpy as np
import pytest
import torch
from gymnasium import spaces
from model_table import assert_follows
from stable_baselines3 import her
from stable_baselines3.common import buffers

import rlshm
import rlshm.sb3

BOX = spaces.Box(0, 1e4, (2,))
GOALS = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], BOX))
ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
ORIGINALS = {
    "ReplayBuffer": buffers.ReplayBuffer,
    "DictReplayBuffer": buffers.DictReplayBuffer,
    "NStepReplayBuffer": buffers.NStepReplayBuffer,
    "HerReplayBuffer": her.HerReplayBuffer,
}


class Scaling:
    """Has the calls of a VecNormalize. Clipping makes the order of scaling and summing matter."""

    def normalize_obs(self, obs):
        return {key: value / 2 for key, value in obs.items()} if isinstance(obs, dict) else obs / 2

    def normalize_reward(self, reward):
        return np.clip(reward * 3, 0, 2)


class GoalEnv:
    def env_method(self, name, achieved, desired, infos, indices):
        assert name == "compute_reward"
        return [(achieved - desired)[:, 0] + np.array([info.get("bonus", 0) for info in infos])]


def observation(space, numbers):
    if isinstance(space, spaces.Dict):
        return {key: observation(part, numbers + at / 4) for at, (key, part) in enumerate(space.items())}
    return np.stack([numbers, numbers], 1) if space == BOX else numbers.astype(int)


def random_step(chance, space, envs, serial):
    numbers = serial * envs + np.arange(envs, dtype=float)
    done = chance.random(envs) < 0.25
    infos = [{"TimeLimit.truncated": bool(each and chance.random() < 0.5), "bonus": serial} for each in done]
    obs, after = observation(space, numbers), observation(space, numbers + 5000)
    return obs, after, chance.random((envs, 2)), chance.integers(8, size=envs) / 8, done, infos


def assert_same_contents(ours, theirs, names=ARRAYS):
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    for name in names:
        got, wanted = getattr(ours, name), getattr(theirs, name)
        for key in wanted if isinstance(wanted, dict) else [slice(None)]:
            np.testing.assert_array_equal(got[key][: ours.size()], wanted[key][: ours.size()], strict=True)


def as_rows(samples):
    parts = [part for each in samples for part in (each.values() if isinstance(each, dict) else [each])]
    parts = [part for part in parts if part is not None]
    rows = torch.cat([part.double() for part in parts], 1).round(decimals=4)
    return [type(samples), *((part.dtype, part.shape) for part in parts)], rows


def assert_same_samples(ours, theirs, env, count=3000):
    (our_types, got), (their_types, wanted) = (
        as_rows(ours.sample(count, env)),
        as_rows(theirs.sample(count, env)),
    )
    assert our_types == their_types
    torch.testing.assert_close(got.unique(dim=0), wanted.unique(dim=0), atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("name", "space", "options"),
    [
        ("ReplayBuffer", BOX, {}),
        ("ReplayBuffer", spaces.Discrete(9999), {"handle_timeout_termination": False}),
        ("DictReplayBuffer", spaces.Dict({"a": BOX, "b": spaces.Discrete(9999)}), {}),
        ("NStepReplayBuffer", BOX, {"gamma": 0.5}),
        ("NStepReplayBuffer", BOX, {"n_steps": 1}),
        ("NStepReplayBuffer", BOX, {"n_steps": 5, "gamma": 0.5, "handle_timeout_termination": False}),
    ],
)
def test_random_calls(job, name, space, options, seed):
    chance, envs = np.random.default_rng(seed), 1 + seed % 3
    np.random.seed(seed)
    ours = getattr(rlshm.sb3, name)(8 * envs, space, BOX, "cpu", envs, job=job, **options)
    theirs = ORIGINALS[name](8 * envs, space, BOX, "cpu", envs, **options)
    calls, odds = ["add", "sample", "get", "end", "pickle", "reset"], [0.66, 0.15, 0.1, 0.05, 0.02, 0.02]
    for serial in range(70):
        call = chance.choice(calls, p=odds) if theirs.size() else "add"
        env = Scaling() if chance.random() < 0.4 else None
        if call == "add":
            step = random_step(chance, space, envs, serial)
            for buffer in ours, theirs:
                buffer.add(*copy.deepcopy(step))
        elif call == "sample":
            assert_same_samples(ours, theirs, env, 600)
        elif call == "get":
            places, found = chance.integers(theirs.size(), size=9), []
            for buffer in ours, theirs:
                np.random.seed(serial)
                found.append(as_rows(buffer._get_samples(places, env)))
            assert found[0][0] == found[1][0]
            torch.testing.assert_close(found[0][1], found[1][1], atol=2e-4, rtol=0)
        elif call == "end":
            for buffer in ours, theirs:
                buffer.dones[buffer.pos - 1, envs - 1] = True
        elif call == "pickle":
            ours = pickle.loads(pickle.dumps(ours))
        else:
            ours.reset(), theirs.reset()
        assert_same_contents(ours, theirs)


def test_the_newest_rows_of_n_step_returns_come_up_as_often_as_the_others(job):
    np.random.seed(0)
    buffer, chance = rlshm.sb3.NStepReplayBuffer(12, BOX, BOX, "cpu", 2, job=job), np.random.default_rng(0)
    for serial in range(6):
        buffer.add(*random_step(chance, BOX, 2, serial)[:4], np.zeros(2), [{}, {}])
    assert_follows(buffer.sample(20_000).observations[:, 0].long(), Counter(range(12)))


def assert_same_seeded_sample(ours: Any, theirs: Any, seed: int) -> None:
    """Compares the batches that one seed gives, and the state in which they leave NumPy's generator."""
    found = []
    for buffer in ours, theirs:
        np.random.seed(seed)
        found.append((*buffer.sample(20), np.random.random()))
    torch.testing.assert_close(*found)


def test_making_a_hindsight_buffer_takes_no_random_number(job: rlshm.Job) -> None:
    np.random.seed(0)
    rlshm.sb3.HerReplayBuffer(14, GOALS, BOX, GoalEnv(), "cpu", job=job)
    assert np.random.random() == np.random.RandomState(0).random()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_random_calls_with_hindsight(job, strategy, seed):
    chance, envs = np.random.default_rng(seed), 1 + seed
    np.random.seed(seed)
    arguments = 14 * envs, GOALS, BOX, GoalEnv(), "cpu", envs
    options = {"goal_selection_strategy": strategy, "copy_info_dict": seed != 1, "n_sampled_goal": 1 + seed}
    ours = rlshm.sb3.HerReplayBuffer(*arguments, job=job, **options)
    theirs = her.HerReplayBuffer(*arguments, **options)
    for serial in range(70):
        call = chance.choice(["add", "sample", "truncate", "pickle"], p=[0.85, 0.07, 0.05, 0.03])
        if call == "add" or not theirs.size():
            step = random_step(chance, GOALS, envs, serial)
            step[4][(theirs.pos - theirs._current_ep_start) % 14 > 4] = True
            for buffer in ours, theirs:
                buffer.add(*copy.deepcopy(step))
        elif call == "sample" and theirs.ep_length.any():
            assert_same_samples(ours, theirs, Scaling() if serial % 2 else None, 5000)
        elif call == "truncate":
            with warnings.catch_warnings(record=True) as heard:
                warnings.simplefilter("always")
                ours.truncate_last_trajectory(), theirs.truncate_last_trajectory()
            assert len(heard) in (0, 2)
        elif call == "pickle":
            ours = pickle.loads(pickle.dumps(ours))
            ours.set_env(GoalEnv())
        assert_same_contents(ours, theirs, (*ARRAYS, "ep_start", "ep_length", "infos"))
        if theirs.ep_length.any():
            assert_same_seeded_sample(ours, theirs, serial)
    got, wanted = ours.sample(10_000), theirs.sample(200_000)

    def pairs(samples):
        return (samples.observations["observation"] * 1e4 + samples.observations["desired_goal"])[:, 0].long()

    assert_follows(pairs(got), Counter(pairs(wanted).tolist()))


@pytest.mark.parametrize("name", ORIGINALS)
def test_every_public_name_and_keyword_of_the_original_is_there(name):
    space = GOALS if name[0] in "DH" else BOX
    arguments = (4, space, BOX, GoalEnv()) if name == "HerReplayBuffer" else (4, space, BOX)
    ours, theirs = getattr(rlshm.sb3, name)(*arguments), ORIGINALS[name](*arguments)
    assert isinstance(ours, type(theirs))
    public = [each for each in dir(theirs) if not each.startswith("_")]
    assert [each for each in public if not hasattr(ours, each)] == []
    # These are inherited, and use only the buffer's other calls.
    inherited = {"extend", "set_env", "swap_and_flatten", "to_torch"}
    for each in public:
        if callable(getattr(theirs, each)) and each not in inherited:
            assert getattr(ours, each).__module__.startswith("rlshm.sb3"), each
            assert [*inspect.signature(getattr(ours, each)).parameters] == [
                *inspect.signature(getattr(theirs, each)).parameters
            ]
    wanted = [
        each for each in inspect.signature(type(theirs)).parameters.values() if each.default != each.empty
    ]
    got = inspect.signature(type(ours)).parameters
    assert [got[each.name].default for each in wanted] == [each.default for each in wanted]
