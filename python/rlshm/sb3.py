"""A replay buffer for Stable-Baselines3: `SAC(..., replay_buffer_class=rlshm.sb3.ReplayBuffer)`."""

import contextlib
import inspect
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from . import _job
from ._errors import NotFound, SchemaError, Timeout
from ._options import DEFAULT_GAMMA
from ._results import map_tree
from ._supervisor import private_job
from ._table import Table

__all__ = ["ReplayBuffer"]

_PIECE_ROWS = 4096


def _calling_algorithm() -> Any:
    """Returns the algorithm that is making a buffer, or None.

    Stable-Baselines3 passes `gamma` only to its own buffer class, so the algorithm is looked for on the call
    stack.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not OffPolicyAlgorithm._setup_model.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """A Stable-Baselines3 replay buffer that keeps an off-policy algorithm's steps in a table.

    Through `replay_buffer_kwargs`, `job` (a Job or a name) and `name` say where the table is, or `table` is
    one that exists. With neither, the table is private and ends with this object. `n_steps` gives n-step
    returns, by the algorithm's `gamma`. `frame_stack=4`, or the algorithm's `optimize_memory_usage`, stores
    each frame once. Other options go to `Job.table`. Dict observations work too.

    The buffer pickles as its rows, as `save_replay_buffer` needs. An unpickled buffer has the rows in a
    private table.
    """

    table: Table
    """The table that holds the steps."""
    n_steps: int
    """The number of steps in each sampled return."""
    gamma: float
    """The discount factor of n-step returns."""
    optimize_memory_usage: bool
    """Whether the algorithm asked to store each observation once."""
    handle_timeout_termination: bool
    """Whether an episode that ends at a time limit counts as truncated, not as terminated."""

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
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | None = None,
        **options: Any,
    ) -> None:
        # The parent's __init__ is skipped, because it would allocate the arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage, self.handle_timeout_termination = (
            optimize_memory_usage,
            handle_timeout_termination,
        )
        self.n_steps = n_steps
        self.gamma = getattr(_calling_algorithm(), "gamma", DEFAULT_GAMMA) if gamma is None else gamma
        self._options = options | self._frame_options(frame_stack)
        if table is not None and (job is not None or options or frame_stack):
            raise SchemaError("table= exists already, so it takes no job= and no options")
        self._open(_job.attach(job) if isinstance(job, str) else job, name, table)

    def _frame_options(self, frames: int | None) -> dict[str, Any]:
        if not frames and not self.optimize_memory_usage:
            return {}
        is_dict = isinstance(self.obs_shape, dict)
        paths = [("observation", key) for key in self.obs_shape] if is_dict else [("observation",)]
        stacks = dict.fromkeys(paths, frames) if frames else None
        return {"frame_stack": stacks, "next_of": {path: ("next", *path) for path in paths}}

    def _open(self, job: _job.Job | None, name: str, table: Table | str | None) -> None:
        if table is None:
            job = private_job(self) if job is None else job
            table = job.table(name, self.buffer_size * self.n_envs, **self._options)
        self.table = _job.open(table if isinstance(table, str) else table.handle)
        self.table.seed(int(np.random.randint(2**31)))  # so the algorithm's seed holds here too
        self._writer = self.table.writer(self.n_envs)
        self._steps_added = 0
        # Each row names its environment's stream, so that unpickling can rebuild the episodes.
        self._streams = secrets.randbits(62) + np.arange(self.n_envs)

    def _observations(self, obs: Any) -> Any:
        space = self.observation_space
        if isinstance(self.obs_shape, dict):
            return {
                k: np.asarray(obs[k], space[k].dtype).reshape(-1, *shape)
                for k, shape in self.obs_shape.items()
            }
        return np.asarray(obs, space.dtype).reshape(-1, *self.obs_shape)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one step of every environment."""
        done = np.asarray(done, bool).reshape(self.n_envs)
        timed_out = [
            self.handle_timeout_termination and info.get("TimeLimit.truncated", False) for info in infos
        ]
        truncated = done & np.asarray(timed_out, bool)
        action = np.asarray(action, self._maybe_cast_dtype(self.action_space.dtype))
        self._steps_added += 1
        self._writer.append(
            {
                "observation": self._observations(obs),
                "action": action.reshape(self.n_envs, self.action_dim),
                "stream": self._streams,
                "next": {
                    "observation": self._observations(next_obs),
                    "reward": np.asarray(reward, np.float32).reshape(self.n_envs, 1),
                    "terminated": done & ~truncated,
                    "truncated": truncated,
                },
            }
        )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draws a batch of transitions, as tensors on the buffer's device. `env`, a VecNormalize, scales
        them.
        """
        if self.n_steps == 1:
            return self._as_samples(self.table.sample(batch_size), env)
        steps = self.n_steps
        # Waiting for more steps would hang, since this very process is to add them.
        if 0 < self._steps_added < steps:
            with contextlib.suppress(Timeout):
                return self._as_samples(
                    self.table.sample(batch_size, n_step=steps, gamma=self.gamma, timeout=0), env
                )
            steps = self._steps_added
        return self._as_samples(self.table.sample(batch_size, n_step=steps, gamma=self.gamma), env)

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        return self._as_samples(self.table.read(self.table.ids()[batch_inds]), env)

    def _as_samples(self, batch: Any, env: Any) -> Any:
        after = batch["next"]
        parts = {
            "observations": self._normalize_obs(batch["observation"], env),
            "actions": batch["action"],
            "next_observations": self._normalize_obs(after["observation"], env),
            "dones": after["terminated"].astype(np.float32)[:, None],
            "rewards": self._normalize_reward(after["reward"], env),
        }
        if hasattr(batch, "discounts"):
            parts["discounts"] = batch.discounts[:, None]
        kind = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(**map_tree(lambda array: torch.as_tensor(array, device=self.device), parts))

    def size(self) -> int:
        """Returns how many steps the buffer holds. As for `buffer_size`, a step is a row of every
        environment.
        """
        return len(self.table) // int(self.n_envs)

    def reset(self) -> None:
        """Empties the table, for all its clients."""
        self.table.clear()
        self._steps_added = 0

    @property
    def pos(self) -> int:
        """The index at which Stable-Baselines3's own ring would store the next step."""
        return int(self.table.rows_written // self.n_envs % self.buffer_size)

    @pos.setter
    def pos(self, _: int) -> None:
        """Ignores the value. The base class sets `pos`, but it follows from the table."""

    @property
    def full(self) -> bool:
        """Whether the table has been filled to its capacity."""
        return self.table.rows_written >= self.table.capacity

    @full.setter
    def full(self, _: bool) -> None:
        """Ignores the value. The base class sets `full`, but it follows from the table."""

    @property
    def dones(self) -> "_DonesProxy":
        """A write-only stand-in for the array of done flags. Setting any entry ends the current episodes."""
        return _DonesProxy(self)

    def _read_in_pieces(self) -> Iterator[Any]:
        ids = self.table.ids()
        for first in range(0, len(ids), _PIECE_ROWS):
            wanted = ids[first : first + _PIECE_ROWS]
            while len(wanted):
                with contextlib.suppress(NotFound):
                    yield dict(self.table.read(wanted))
                    break
                wanted = wanted[1 + len(wanted) // 16 :]  # other writers have overwritten the oldest

    def __getstate__(self) -> dict[str, Any]:
        live = ("table", "_writer", "_streams")
        state = {key: value for key, value in vars(self).items() if key not in live}
        state["_options"] = {key: self._options.get(key) for key in ("frame_stack", "next_of")}
        state["_options"]["frame_axis"] = self._options.get("frame_axis", 0)
        state["buffer_size"] = -(-self.table.capacity // self.n_envs)
        return state | {"rows": list(self._read_in_pieces())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pieces = state.pop("rows")
        self.__dict__.update(state)
        self._open(None, "replay", None)
        if not pieces:
            return
        streams = np.unique(np.concatenate([piece["stream"] for piece in pieces]))
        writer = self.table.writer(len(streams))
        while pieces:
            piece = pieces.pop(0)
            stream = np.searchsorted(streams, piece["stream"])
            counts = np.bincount(stream, minlength=len(streams))
            mask = np.arange(counts.max()) < counts[:, None]
            order = np.zeros(mask.shape, np.int64)
            order[mask] = np.argsort(stream, kind="stable")
            writer.extend(map_tree(lambda leaf: leaf[order], piece), mask)  # noqa: B023
        writer.end_episode()


class _DonesProxy:
    """Ends the episodes when an algorithm sets the newest of `dones`, as it does after a reset."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer

    def __setitem__(self, _: int, __: bool) -> None:
        self._buffer._writer.end_episode()
