"""Stable-Baselines3's replay buffers, over a table."""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

from .. import _job
from .._common import whole_number
from .._errors import NotFound, SchemaError, SupervisorGone, Timeout
from .._following import read_stored
from .._options import DEFAULT_GAMMA
from .._supervisor import private_job
from .._table import Table
from .._writer import Writer
from ._returns import Successors, replace_rows, sum_returns
from ._ring import RingView
from ._rows import rewrite
from ._streams import LateFlags, Streams

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)
_TIME_LIMIT = "TimeLimit.truncated"


def _calling_algorithm() -> Any:
    """Returns the algorithm that is making or loading a buffer, or None.

    Stable-Baselines3 tells a buffer of another class neither its `gamma` and `n_steps`, nor when it resets
    the environments. So the algorithm is looked for on the call stack.
    """
    callers = OffPolicyAlgorithm._setup_model, OffPolicyAlgorithm.load_replay_buffer
    frame = inspect.currentframe()
    while frame and not any(frame.f_code is caller.__code__ for caller in callers):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _leaves(observation: Any) -> list[Any]:
    return (
        [observation[key] for key in sorted(observation)] if isinstance(observation, dict) else [observation]
    )


def _converted(value: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Converts a value as an assignment to one step of an array would."""
    array = np.asarray(value, dtype)
    if array.shape == shape:
        return array
    try:
        return array.reshape(shape)
    except ValueError:
        return np.broadcast_to(array, shape)


class ReplayBuffer(RingView, buffers.ReplayBuffer):  # type: ignore[misc]
    """A Stable-Baselines3 replay buffer that keeps an off-policy algorithm's steps in a table.

    Through `replay_buffer_kwargs`, `job` (a Job or a name) and `name` say where the table is, or `table` is
    one that exists. With neither, the table is private and ends with this object. `n_steps` and `gamma`, by
    default the algorithm's, give n-step returns. `frame_stack=4`, or the algorithm's `optimize_memory_usage`,
    stores each frame once. Other options go to `Job.table`. Dict observations work too.

    The buffer pickles as its rows, as `save_replay_buffer` needs. An unpickled buffer has the rows in a
    private table.
    """

    n_steps: int
    """The number of steps in each sampled return."""
    gamma: float
    """The discount factor of n-step returns."""
    optimize_memory_usage: bool
    """Whether the algorithm asked to store each observation once."""
    handle_timeout_termination: bool
    """Whether an episode that ends at a time limit counts as truncated, not as terminated."""

    _always_has_discounts = False
    # What belongs to one table, and so is made anew for the private table of an unpickled buffer.
    _LIVE: tuple[str, ...] = ("table", "_writer", "_successors", "_late_flags", "_notes", "_algorithm")

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        job: _job.Job | str | None = None,
        name: str = "replay",
        table: Table | str | None = None,
        n_steps: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        **options: Any,
    ) -> None:
        if table is not None and (job is not None or options or frame_stack):
            raise SchemaError("table= exists already, so it takes no job= and no options")
        if unknown := options.keys() - inspect.signature(_job.Job.table).parameters.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        # The parents' __init__ is skipped, because it would allocate the arrays and set the position.
        self.buffer_size, self.n_envs = max(buffer_size // n_envs, 1), int(n_envs)
        self.observation_space, self.obs_shape = observation_space, get_obs_shape(observation_space)
        self.action_space, self.action_dim = action_space, get_action_dim(action_space)
        self.device = get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        algorithm = _calling_algorithm()
        n_steps = getattr(algorithm, "n_steps", 1) if n_steps is None else n_steps
        self.n_steps = whole_number(n_steps, "n_steps=", 1)
        self.gamma = getattr(algorithm, "gamma", DEFAULT_GAMMA) if gamma is None else gamma
        self._capacity = max(buffer_size, n_envs)
        self._options = options | self._frame_options(frame_stack)
        self._job, self._name, self._given_table = job, name, table
        self._start(algorithm)
        # A model that is loaded only to predict needs no table. The first use reports a missing one.
        with contextlib.suppress(SupervisorGone, NotFound):
            if job is not None or table is not None:
                self.table  # noqa: B018

    def _frame_options(self, frames: int | None) -> dict[str, Any]:
        if not frames and not self.optimize_memory_usage:
            return {}
        is_dict = isinstance(self.obs_shape, dict)
        paths = [("observation", key) for key in self.obs_shape] if is_dict else [("observation",)]
        stacks = dict.fromkeys(paths, frames) if frames else None
        return {"frame_stack": stacks, "next_of": {path: ("next", *path) for path in paths}}

    def _start(self, algorithm: Any) -> None:
        """Sets up what this object knows of an empty table."""
        self._algorithm: Callable[[], Any] = (lambda: None) if algorithm is None else weakref.ref(algorithm)
        self._learning_since = None
        self._streams = Streams(self.n_envs, self.n_steps)
        self._late_flags = LateFlags()
        self._notes: dict[str, Any] = {}
        self._first_place = 0
        self._never = np.zeros(self.n_envs, bool)
        self._action_dtype = np.dtype(self._maybe_cast_dtype(self.action_space.dtype))
        # The types and shapes of one step of every environment.
        envs, space = self.n_envs, self.observation_space
        self._flag_shape, self._action_shape = (envs,), (envs, self.action_dim)
        self._obs_form: Any = (
            {key: (space[key].dtype, (envs, *shape)) for key, shape in self.obs_shape.items()}
            if isinstance(self.obs_shape, dict)
            else (space.dtype, (envs, *self.obs_shape))
        )

    def _notes_of(self, name: str, dtype: Any) -> Any:
        """Returns an array of this object's own, with an entry for each id modulo the capacity."""
        if name not in self._notes:
            self._notes[name] = np.zeros(self.table.capacity, dtype)
        return self._notes[name]

    @functools.cached_property
    def table(self) -> Table:
        """The table that holds the steps."""
        found = self._find_table() if self._given_table is None else self._given_table
        table: Table = _job.open(found) if isinstance(found, str) else _job.reopen(found)
        self._seed(table)
        self._capacity = table.capacity
        self.buffer_size = max(self._capacity // self.n_envs, 1)
        return table

    def _seed(self, table: Table) -> None:
        """Seeds the table from NumPy, so that the algorithm's seed holds for its draws too."""
        table.seed(int(np.random.randint(2**31)))

    def _find_table(self) -> Table:
        job = _job.attach(self._job) if isinstance(self._job, str) else self._job
        job = private_job(self) if job is None else job
        try:
            return job.table(self._name, self._capacity, **self._options)
        except SchemaError as error:
            # A table of the same number of whole steps serves too.
            try:
                return job.table(self._name, self._places, **self._options)
            except SchemaError:
                raise error from None

    @functools.cached_property
    def _writer(self) -> Writer:
        return self.table.writer(self.n_envs)

    @functools.cached_property
    def _successors(self) -> Successors:
        return Successors(self.table)

    def _observation(self, obs: Any) -> Any:
        form = self._obs_form
        if type(form) is dict:
            return {key: _converted(obs[key], dtype, shape) for key, (dtype, shape) in form.items()}
        return _converted(obs, form[0], form[1])

    def _step(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, timed_out: Any) -> Any:
        return {
            "observation": obs,
            "action": _converted(action, self._action_dtype, self._action_shape),
            "stream": self._streams.numbers,
            "next": {
                "observation": next_obs,
                "reward": _converted(reward, _FLOAT32, self._flag_shape)[:, None],
                "terminated": done if timed_out is self._never else done > timed_out,
                "truncated": timed_out,
            },
        }

    def _blank_step(self) -> dict[str, Any]:
        obs = self._observation(dict.fromkeys(self.obs_shape, 0) if isinstance(self.obs_shape, dict) else 0)
        return dict(self._step(obs, obs, 0, 0, self._never, self._never))

    def _timed_out(self, infos: Any) -> Any:
        if not self.handle_timeout_termination:
            return self._never
        if type(infos) is not list and isinstance(infos, Mapping):
            raise SchemaError(
                "infos is one dict for each environment, unless handle_timeout_termination=False"
            )
        for info in infos:
            if info.get(_TIME_LIMIT):
                return _converted([each.get(_TIME_LIMIT, False) for each in infos], _BOOL, self._flag_shape)
        return self._never

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one step of every environment."""
        obs, timed_out = self._observation(obs), self._timed_out(infos)
        done = _converted(done, _BOOL, self._flag_shape)
        if self._streams.pid != os.getpid():
            self._streams = Streams(self.n_envs, self.n_steps)
        algorithm = self._algorithm()
        if algorithm is not None and algorithm.start_time != self._learning_since:
            self._learning_since = algorithm.start_time
            if self._was_reset(obs):
                self._cut_episodes()
        step = self._step(obs, self._observation(next_obs), action, reward, done, timed_out)
        streams = self._streams
        streams.recent.append(self._writer.append(step))
        streams.steps += 1
        if True in done.tolist() or timed_out is not self._never:
            self._note_ends(np.flatnonzero(done | timed_out))

    def _note_ends(self, envs: Any) -> None:
        """Records that the newest steps of these environments ended their episodes."""
        streams = self._streams
        if self.n_steps > 1 or self._always_has_discounts:
            discounts = self._notes_of("final_discounts", np.float32)
            for env, length in zip(envs.tolist(), streams.open_steps[envs].tolist(), strict=True):
                for steps in range(1, min(length, len(streams.recent)) + 1):
                    discounts[streams.recent[-steps][env] % len(discounts)] = self.gamma**steps
        streams.episode_starts[envs] = streams.steps

    def _was_reset(self, obs: Any) -> bool:
        """Whether an open episode goes on from another observation than its last step led to."""
        is_open = self._streams.open_steps > 0
        if not is_open.any():
            return False
        try:
            expected = self.table.read(self._streams.recent[-1])["next"]["observation"]
        except NotFound:
            return True
        pairs = zip(_leaves(obs), _leaves(expected), strict=True)
        return any(new[is_open].tobytes() != old[is_open].tobytes() for new, old in pairs)

    def _cut_episodes(self) -> None:
        """Ends the open episodes, with no flag in their last rows."""
        self._writer.end_episode()
        self._streams = Streams(self.n_envs, self.n_steps)

    def _end_late(self, flag: str, envs: Any) -> None:
        """Ends the open episodes among these environments, as if their newest rows had the flag."""
        envs = envs[self._streams.open_steps[envs] > 0]
        if len(envs):
            self._late_flags.set(flag, self._streams.recent[-1][envs])
            for env in envs.tolist():
                self._writer.end_episode(env)
            self._note_ends(envs)

    def _terminate(self, envs: Any) -> None:
        self._end_late("terminated", envs)

    def _read(self, ids: Any) -> Any:
        return self._late_flags.apply(self.table.read(ids))

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draws a batch of transitions, as tensors on the buffer's device. `env`, a VecNormalize, scales
        them.
        """
        if self._job is None and self._given_table is None and not len(self.table):
            raise SchemaError("the buffer is empty, and has no other writer to wait for: add() a step first")
        if type(self)._get_samples is not ReplayBuffer._get_samples:
            return buffers.BaseBuffer.sample(self, batch_size, env)  # A subclass reads the rows its own way.
        if self._late_flags:
            self._late_flags.forget_before(self.table.rows_written - self._capacity)
        if self.n_steps == 1 and not self._always_has_discounts:
            return self._one_step_samples(self._late_flags.apply(self.table.sample(batch_size)), env)
        while True:
            with contextlib.suppress(NotFound):  # Other writers have overwritten a row that was chosen.
                return self._as_samples(self._draw_returns(batch_size, env), env)
            len(self.table)  # This raises if the table itself is what is gone.

    def _draw_returns(self, count: int, env: Any) -> Any:
        """Draws n-step returns, also from this object's newest rows, whose sums the table would wait for."""
        short = self._streams.count_open(self.n_steps - 1)
        try:
            batch = self._draw_whole_returns(count, env, 0 if short else None)
        except Timeout:
            # Waiting for more steps would hang, since this very process is to add them.
            if not any(self.table.limits().values()) and len(chains := self._open_chains()):
                return self._returns(chains[np.random.randint(len(chains), size=count)], env)
            batch = self._draw_whole_returns(count, env, None)
        wanted = np.random.binomial(count, short / max(len(self.table), short)) if short else 0
        if wanted and len(chains := self._open_chains()):
            rows = self._returns(chains[np.random.randint(len(chains), size=wanted)], env)
            places = np.random.permutation(count)[:wanted]
            replace_rows(batch, places, rows)
            batch.discounts[places] = rows.discounts
        return batch

    def _open_chains(self) -> Any:
        chains = self._streams.open_chains(self.n_steps)
        written = self.table.rows_written
        return chains[(chains[:, 0] >= written - len(self.table)) & (chains.max(1) < written)]

    def _draw_whole_returns(self, count: int, env: Any, timeout: float | None) -> Any:
        batch = self.table.sample(count, n_step=self.n_steps, gamma=self.gamma, timeout=timeout)
        if self._late_flags or (env is not None and getattr(env, "norm_reward", True)):
            return self._returns(self._successors.chains(batch.ids, self.n_steps), env)
        # After termination the table's discount is 0, and Stable-Baselines3's still counts the steps.
        ended = batch["next"]["terminated"].nonzero()[0]
        if len(ended):
            batch.discounts[ended] = self._notes_of("final_discounts", np.float32)[
                batch.ids[ended] % self._capacity
            ]
        return batch

    def _returns(self, chains: Any, env: Any) -> Any:
        return sum_returns(self._read, chains, self.gamma, lambda reward: self._normalize_reward(reward, env))

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        ids = self._ids_at(np.asarray(batch_inds), np.random.randint(0, self.n_envs, len(batch_inds)))
        if self.n_steps == 1 and not self._always_has_discounts:
            return self._one_step_samples(self._read(ids), env)
        return self._as_samples(self._returns(self._successors.chains(ids, self.n_steps), env), env)

    def _one_step_samples(self, batch: Any, env: Any) -> Any:
        if env is not None:
            batch["next"]["reward"] = self._normalize_reward(batch["next"]["reward"], env)
        return self._as_samples(batch, env)

    def _tensor(self, array: Any) -> Any:
        return torch.as_tensor(array, device=self.device)

    def _as_samples(self, batch: Any, env: Any) -> Any:
        """Converts a batch whose rewards are scaled already."""
        tensor = torch.from_numpy if getattr(self.device, "type", None) == "cpu" else self._tensor
        after, kind = batch["next"], ReplayBufferSamples
        obs, next_obs = batch["observation"], after["observation"]
        if env is not None:
            obs, next_obs = self._normalize_obs(obs, env), self._normalize_obs(next_obs, env)
        if isinstance(self.obs_shape, dict):
            kind = DictReplayBufferSamples
            obs = {key: tensor(obs[key]) for key in self.obs_shape}
            next_obs = {key: tensor(next_obs[key]) for key in self.obs_shape}
        else:
            obs, next_obs = tensor(obs), tensor(next_obs)
        dones = tensor(after["terminated"].astype(np.float32)[:, None])
        discounts = tensor(batch.discounts[:, None]) if hasattr(batch, "discounts") else None
        return kind(obs, tensor(batch["action"]), next_obs, dones, tensor(after["reward"]), discounts)

    def reset(self) -> None:
        """Empties the table, for all its clients."""
        self.table.clear()
        for name in {*self._LIVE} & vars(self).keys() - {"table", "_algorithm"}:
            delattr(self, name)
        self._start(self._algorithm())

    def __getstate__(self) -> dict[str, Any]:
        pieces = [self._late_flags.apply(batch) for batch in read_stored(self.table, self.table.ids())]
        ids = np.concatenate([np.zeros(0, np.int64), *(piece.ids for piece in pieces)])
        state = {key: value for key, value in vars(self).items() if key not in self._LIVE}
        kept = ("frame_stack", "next_of", "frame_axis")
        return state | {
            "_options": {key: value for key, value in self._options.items() if key in kept},
            "_job": None,
            "_given_table": None,
            "_first_place": (self._first_place + self.table.rows_written - len(ids)) % self._places,
            "ids": ids,
            "notes": {name: notes[ids % len(notes)] for name, notes in self._notes.items()},
            "rows": [dict(piece) for piece in pieces],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        pieces, old_ids, notes = state.pop("rows"), state.pop("ids", None), state.pop("notes", {})
        self.__dict__.update(state)
        self._job, self._name, self._given_table = None, "replay", None
        self._capacity = state.get("_capacity", self._places)
        self._start(_calling_algorithm())
        if not pieces:
            return
        self._first_place = state.get("_first_place", 0)
        if (saved := state.get("_streams")) is not None:
            self._streams = saved.moved(old_ids)
        rewrite(self.table, pieces, self._streams.numbers, self._writer)
        for name, values in notes.items():
            self._notes_of(name, values.dtype)[: len(values)] = values


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):  # type: ignore[misc]
    """A `ReplayBuffer` that is also an instance of Stable-Baselines3's `DictReplayBuffer`."""


class NStepReplayBuffer(ReplayBuffer, buffers.NStepReplayBuffer):  # type: ignore[misc]
    """A `ReplayBuffer` with the defaults of Stable-Baselines3's `NStepReplayBuffer`."""

    _always_has_discounts = True

    def __init__(
        self, *arguments: Any, n_steps: int = 3, gamma: float = DEFAULT_GAMMA, **options: Any
    ) -> None:
        super().__init__(*arguments, n_steps=n_steps, gamma=gamma, **options)
