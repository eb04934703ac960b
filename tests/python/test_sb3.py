"""rlshm.sb3 against Stable-Baselines3's own buffers."""

import gc
import io
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from processes import eventually, has_ended
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

import rlshm
from rlshm.sb3 import HerReplayBuffer, ReplayBuffer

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


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_gamma_and_n_steps_are_the_algorithms_and_learning_may_start_at_once():
    options = {
        "buffer_size": 100,
        "learning_starts": 0,
        "train_freq": 1,
        "n_steps": 3,
        "gamma": 0.5,
        "seed": 0,
    }
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **options)
    samples = model.learn(7).replay_buffer.sample(500)
    assert samples.rewards.unique().tolist() == [1, 1.5, 1.75]
    assert samples.discounts.unique().tolist() == [0.125, 0.25, 0.5]


def add_steps(buffer, numbers, done_at=None, info=None):
    for number in numbers:
        obs = np.full((buffer.n_envs, 2), number)
        buffer.add(obs, obs + 1, obs, 1.0, number == done_at, [info or {}] * buffer.n_envs)


class Counter(gymnasium.Env):
    observation_space, action_space, at = spaces.Box(0, 1e6, (1,)), spaces.Discrete(2), 0

    def reset(self, **_):
        self.at += 1000
        return np.float32([self.at]), {}

    def step(self, _):
        self.at += 1
        return np.float32([self.at]), 1.0, False, False, {}


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("reloads", [False, True])
def test_returns_stop_where_a_second_learn_resets_the_environment(tmp_path, resets, reloads):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3}}
    model = DQN("MlpPolicy", Counter(), buffer_size=50, learning_starts=99, **options).learn(8)
    if reloads:
        model.save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.learn(8, reset_num_timesteps=resets).replay_buffer
    for samples in buffer.sample(500), buffer._get_samples(np.arange(16)):
        steps = (samples.next_observations - samples.observations)[samples.observations == 1007]
        assert steps.unique().tolist() == [1 if resets else 3]


def test_writers_of_any_n_envs_share_a_table_and_keep_their_episodes_apart(job):
    one, three = (ReplayBuffer(100, BOX, BOX, "cpu", envs, job=job, n_steps=2) for envs in (1, 3))
    for step in range(40):
        add_steps(one, [step]), add_steps(three, [500 + step])
    assert one.table.capacity == len(three.table) == 100
    scaled = VecNormalize(make_vec_env("Pendulum-v1"), norm_obs=False)
    for buffer in one, three, pickle.loads(pickle.dumps(one)):
        for env in None, scaled:
            samples = buffer.sample(2000, env)
            steps = (samples.next_observations - samples.observations)[:, 0]
            assert (steps == torch.where(samples.observations[:, 0] % 500 == 39, 1, 2)).all()


def test_a_table_of_as_many_whole_steps_opens_and_another_is_refused(job):
    job.table("replay", 99)
    assert ReplayBuffer(100, BOX, BOX, "cpu", 3, job=job).table.capacity == 99
    with pytest.raises(rlshm.SchemaError, match="not 200"):
        ReplayBuffer(200, BOX, BOX, "cpu", 3, job=job)


def test_a_model_predicts_where_no_supervisor_runs(service, monkeypatch, tmp_path):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"job": "run"}}
    DQN("MlpPolicy", "CartPole-v1", buffer_size=10, **options).save(saved := io.BytesIO())
    monkeypatch.setenv("RLSHM_SOCKET", str(tmp_path / "none"))
    model = DQN.load(saved, make_vec_env("CartPole-v1"))
    assert model.predict(np.zeros(4, np.float32))[0] in (0, 1)
    with pytest.raises(rlshm.SupervisorGone):
        model.learn(5)


def test_a_time_limit_that_only_infos_shows_ends_a_return(job):
    buffer = ReplayBuffer(20, BOX, BOX, "cpu", job=job, n_steps=3, gamma=0.5)
    (
        add_steps(buffer, [0]),
        add_steps(buffer, [1], info={"TimeLimit.truncated": True}),
        add_steps(buffer, [2, 3]),
    )
    samples = buffer.sample(200)
    assert samples.rewards[samples.observations[:, 0] == 0].unique().tolist() == [1.5]
    assert not samples.dones.any()


def test_infos_may_be_one_dict_if_they_are_not_read(job):
    step = *np.ones((3, 1, 2)), 1.0, False, {"final_obs": None}
    with pytest.raises(rlshm.SchemaError, match="handle_timeout_termination"):
        ReplayBuffer(5, BOX, BOX, job=job).add(*step)
    ReplayBuffer(5, BOX, BOX, job=job, handle_timeout_termination=False).add(*step)
    assert len(job.table("replay")) == 1


def test_the_arrays_index_as_numpy_does(job):
    buffer = ReplayBuffer(8, BOX, BOX, "cpu", 2, job=job)
    add_steps(buffer, range(6))
    whole = np.asarray(buffer.observations)
    assert whole[:, 0, 0].tolist() == [4, 5, 2, 3] and buffer.observations.mean() == 3.5
    for index in -1, np.s_[::-2, 1], ([3, 0, 3], [0, 1, 1]), np.s_[..., 0], whole > 3, np.s_[1, :, [0]], None:
        np.testing.assert_array_equal(buffer.observations[index], whole[index], strict=True)
    np.testing.assert_array_equal(1 - buffer.observations * buffer.actions, 1 - whole**2)
    with pytest.raises(IndexError):
        buffer.rewards[4]
    with pytest.raises(ValueError, match="read-only"):
        buffer.rewards[0][0] = 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda buffer: buffer.rewards.__setitem__(0, 1), "rewards cannot be assigned"),
        (lambda buffer: buffer.rewards.__imul__(2), "rewards cannot be changed"),
        (lambda buffer: buffer.dones.__setitem__(0, True), "dones cannot be assigned"),
        (lambda buffer: buffer.dones.__setitem__(2, False), "dones cannot be assigned"),
        (lambda buffer: setattr(buffer, "pos", 0), "pos follows"),
        (lambda buffer: setattr(buffer, "full", True), "full can be set only"),
        (lambda buffer: (buffer.reset(), buffer.sample(1)), "is empty"),
    ],
)
def test_what_a_table_cannot_do_is_refused(change, words):
    buffer = ReplayBuffer(8, BOX, BOX)
    add_steps(buffer, range(3))
    with pytest.raises(rlshm.SchemaError, match=words):
        change(buffer)


def test_an_empty_buffer_that_is_declared_full_has_zeros(job):
    buffer = ReplayBuffer(3000, BOX, BOX, "cpu", 2, job=job)
    buffer.full = True
    assert (buffer.size(), buffer.pos) == (1500, 0) and not buffer.sample(9).observations.any()


def test_sample_goes_through_a_subclasses_get_samples(job):
    class Doubling(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return 2 * super()._get_samples(batch_inds, env).rewards

    add_steps(buffer := Doubling(8, BOX, BOX, "cpu", job=job), range(3))
    assert buffer.sample(2).tolist() == [[2], [2]]


def hindsight(job, **options):
    env = make_vec_env(lambda: BitFlippingEnv(3), seed=0)
    options = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"job": job} | options}
    return DQN("MultiInputPolicy", env, buffer_size=50, learning_starts=999, seed=0, **options)


def test_hindsight_draws_from_other_writers_also_after_they_empty_the_table(job):
    actor, learner = hindsight(job), hindsight(job, goal_selection_strategy="final").replay_buffer
    with pytest.raises(RuntimeError, match="first episode"):
        learner.sample(1)
    for steps in 20, 32, 200:
        actor.replay_buffer.reset()
        actor.learn(steps)
        samples = learner.sample(500)
        reached = (samples.next_observations["achieved_goal"] == samples.observations["desired_goal"]).all(1)
        assert torch.equal(samples.rewards[:, 0] == 0, reached) and 0 < reached.sum() < 500
        np.testing.assert_array_equal(learner.ep_length, actor.replay_buffer.ep_length)
    with pytest.raises(rlshm.SchemaError, match="copy_info_dict"):
        hindsight(job, copy_info_dict=True).replay_buffer.sample(50)


@pytest.mark.parametrize("option", [{"n_steps": 2}, {"alpha": 0.5}, {"goal_selection_strategy": "random"}])
def test_hindsight_refuses_what_it_cannot_follow(job, option):
    with pytest.raises(rlshm.SchemaError, match=f"{min(option)}="):
        hindsight(job, **option)


def test_a_read_only_table_stays_so(job):
    assert ReplayBuffer(
        10, BOX, BOX, table=rlshm.open(job.table("t", 10).handle, read_only=True)
    ).table.read_only
