"""Stable-Baselines3's hindsight replay buffer, over a table."""

import contextlib
import copy
import functools
import warnings
from typing import Any

import numpy as np
from stable_baselines3 import her
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from .._errors import Error, NotFound, SchemaError
from .._table import Table
from ._buffer import DictReplayBuffer
from ._episodes import Episodes

_GOAL = ["next.observation.achieved_goal"]


class _NoEpisode(Error, RuntimeError):
    pass


def _goal_ids(episodes: Episodes, positions: Any, strategy: Any) -> Any:
    """Chooses for each position a row of its episode, whose next achieved goal is to be the goal."""
    ends = episodes.ends.take(positions)
    if strategy is GoalSelectionStrategy.FINAL:
        return episodes.ids.take(ends - 1)
    earliest = positions if strategy is GoalSelectionStrategy.FUTURE else episodes.starts.take(positions)
    return episodes.ids.take(np.random.randint(earliest, ends))


class HerReplayBuffer(DictReplayBuffer, her.HerReplayBuffer):  # type: ignore[misc]
    """A Stable-Baselines3 `HerReplayBuffer` that keeps its steps in a table.

    The arguments are those of the original, and those of `ReplayBuffer` that say where the table is. Samples
    come from the finished episodes of all the table's writers. With `copy_info_dict`, the infos stay in this
    process, so all rows must be its own.
    """

    env: Any
    """The VecEnv whose `compute_reward` gives the rewards for new goals."""
    n_sampled_goal: int
    """The number of transitions with a new goal for each one with its own."""
    her_ratio: float
    """The share of a sample that gets new goals."""
    goal_selection_strategy: Any
    """Where in the episode a new goal comes from, as a `GoalSelectionStrategy`."""
    copy_info_dict: bool
    """Whether `compute_reward` gets the steps' infos."""

    _LIVE = (*DictReplayBuffer._LIVE, "_episodes")

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        for option in "n_steps", "gamma", "alpha", "min_size", "samples_per_insert", "tolerance":
            if options.get(option) is not None:
                raise SchemaError(
                    f"HerReplayBuffer draws single steps evenly and at once, so it takes no {option}="
                )
        if not {"achieved_goal", "desired_goal"} <= set(getattr(observation_space, "spaces", ())):
            raise SchemaError('observation_space must be a Dict with "achieved_goal" and "desired_goal"')
        strategy = goal_selection_strategy
        strategy = KEY_TO_GOAL_STRATEGY.get(strategy.lower()) if isinstance(strategy, str) else strategy
        if not isinstance(strategy, GoalSelectionStrategy):
            raise SchemaError(
                f'goal_selection_strategy={goal_selection_strategy!r} is not "future", "final" or "episode"'
            )
        self.env, self.goal_selection_strategy, self.copy_info_dict = env, strategy, copy_info_dict
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)
        options["n_steps"] = 1
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )

    @functools.cached_property
    def _episodes(self) -> Episodes:
        if self.table.alpha is not None or any(self.table.limits().values()):
            raise SchemaError("HerReplayBuffer cannot follow a table's alpha= or its rate limits")
        return Episodes(self.table)

    def _seed(self, table: Table) -> None:
        """Does nothing. NumPy draws the rows, and taking a seed from it would change which."""

    def _update_episodes(self) -> bool:
        return self._episodes.update(self.table.rows_written - min(len(self.table), self._places))

    def _step(self, *values: Any) -> Any:
        # A row's number in its episode tells any reader whether the episode's start is still stored.
        return super()._step(*values) | {"step": self._streams.open_steps}

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one step of every environment."""
        super().add(obs, next_obs, action, reward, done, infos)
        if self.copy_info_dict:
            slots = self._streams.recent[-1] % self._capacity
            self._notes_of("infos", object)[slots] = infos
            self._notes_of("info_streams", np.int64)[slots] = self._streams.numbers

    def _cut_episodes(self) -> None:
        self._end_late("truncated", np.arange(self.n_envs))

    def truncate_last_trajectory(self) -> None:
        """Ends the open episodes, so that their steps can be sampled. Warns if there are any."""
        envs = np.flatnonzero(self._streams.open_steps)
        if len(envs):
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. "
                "To go on with that episode, load the buffer with truncate_last_traj=False.",
                stacklevel=2,
            )
            self._end_late("truncated" if self.handle_timeout_termination else "terminated", envs)

    def _end_late(self, flag: str, envs: Any) -> None:
        super()._end_late(flag, envs)
        self._episodes.refresh()
        for stream in self._streams.numbers[envs].tolist():
            self._episodes.finish(stream)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draws a batch from the finished episodes. Its last rows have new goals, and the rewards for those.

        Raises RuntimeError if no episode has finished.
        """
        relabelled = int(self.her_ratio * batch_size)
        first_new = batch_size - relabelled
        while True:
            if not self._update_episodes():
                raise _NoEpisode(
                    "Unable to sample before the end of the first episode: raise learning_starts above an "
                    "episode's length"
                )
            episodes = self._episodes
            drawn = episodes.draw(batch_size, self._first_place, self._places)
            positions = np.concatenate([drawn[relabelled:], drawn[:relabelled]])  # the original's order
            goal_ids = _goal_ids(episodes, positions[first_new:], self.goal_selection_strategy)
            with contextlib.suppress(NotFound):  # Other writers have overwritten a row that was chosen.
                batch = self._read(episodes.ids.take(positions))
                goals = self.table.read(goal_ids, fields=_GOAL)["next"]["observation"]["achieved_goal"]
                break
        if len(goals):
            self._relabel(batch, slice(first_new, None), goals)
        return self._one_step_samples(batch, env)

    def _relabel(self, batch: Any, rows: slice, goals: Any) -> None:
        if self.env is None:
            raise SchemaError("the buffer has no env to compute rewards with: call set_env() first")
        after = batch["next"]
        batch["observation"]["desired_goal"][rows] = after["observation"]["desired_goal"][rows] = goals
        if self.copy_info_dict:
            infos = copy.deepcopy(self._infos_of(batch.ids[rows], batch["stream"][rows]))
        else:
            infos = [{} for _ in range(len(goals))]
        achieved = after["observation"]["achieved_goal"][rows]
        rewards = self.env.env_method("compute_reward", achieved, goals, infos, indices=[0])[0]
        after["reward"][rows] = np.asarray(rewards).reshape(-1, 1)

    def _infos_of(self, ids: Any, streams: Any) -> Any:
        slots = ids % self._capacity
        if (self._notes_of("info_streams", np.int64)[slots] != streams).any():
            raise SchemaError(
                "copy_info_dict=True keeps infos in this process, and the table has others' rows"
            )
        return self._notes_of("infos", object)[slots]

    @property
    def infos(self) -> Any:
        """Each step's info with `copy_info_dict`, and otherwise empty dicts, as a read-only array."""

        def infos_of(rows: Any) -> Any:
            return self._infos_of(rows.ids, rows["stream"]) if self.copy_info_dict else {}

        return self._array("infos", infos_of, blank=np.array({}))

    @property
    def ep_start(self) -> Any:
        """The index at which each step's episode starts, as a read-only array."""

        def starts_of(rows: Any) -> Any:
            return ((rows.ids + self._first_place) // self.n_envs - rows["step"]) % self.buffer_size

        return self._array("ep_start", starts_of, blank=np.int64(0))

    @property
    def ep_length(self) -> Any:
        """The length of each step's episode, or 0 if it cannot be sampled, as a read-only array."""
        self._update_episodes()
        return self._array("ep_length", lambda rows: self._episodes.lengths(rows.ids), blank=np.int64(0))

    @property
    def _current_ep_start(self) -> Any:
        return (self.pos - self._streams.open_steps) % self.buffer_size

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}
