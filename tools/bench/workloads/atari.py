"""A million Atari steps in tables that share their frames, or compress them too."""

from typing import Any

import ale_py
import gymnasium
import numpy as np

import rlshm

from ..data import Rows, as_tensordict
from ..measure import Side, with_best_threads
from ..workload import Workload, once, socket_of

CAPACITY = 1_000_000
TIMED_GAMES = "Pong", "Enduro"


@once
def play(name: str, least: int) -> Rows:
    """Plays whole episodes with a random policy, until they have at least `least` steps together."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    gymnasium.register_envs(ale_py)
    game = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{name}-v5", frameskip=1))
    env = gymnasium.wrappers.FrameStackObservation(game, 4)
    env.action_space.seed(0)
    steps: list[tuple[object, ...]] = []
    while len(steps) < least:
        (obs, _), done = env.reset(seed=len(steps)), False
        while not done:
            action = env.action_space.sample()
            after, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, np.float32(reward), done := terminated or truncated, after))
            obs = after
    obs, action, reward, ends, after = map(np.array, zip(*steps, strict=True))
    return {"obs": obs, "action": action, "reward": reward, "done": ends, "next": {"obs": after}}


def fill(table: rlshm.Table, rows: Rows, laps: float) -> rlshm.Table:
    """Writes the rows again and again, and checks that they come back as they were."""
    while table.rows_written < laps * table.capacity:
        table.extend(rows)
    batch = table.sample(5000)
    steps = batch.ids % len(rows["done"])
    assert len(table) == table.capacity
    assert np.array_equal(batch["obs"], rows["obs"][steps])
    assert np.array_equal(batch["next"]["obs"], rows["next"]["obs"][steps])
    return table


def sharing(job: rlshm.Job, capacity: int, **options: Any) -> rlshm.Table:
    return job.table("replay", capacity, frame_stack={"obs": 4}, next_of={"obs": "next.obs"}, **options)


class SharedFrames(Workload):
    @once
    def _table(self) -> rlshm.Table:
        return fill(sharing(self.job, CAPACITY, alpha=0.6), play("Pong", 8000), 1)

    def size(self) -> Side:
        self._table()
        return float(self.job.status()["memory_bytes"])

    def sample(self) -> Side:
        table = self._table()
        return lambda: table.sample(256)

    def sample_whole(self) -> Side:
        table = fill(self.new_job().table("whole", 20_000, alpha=0.6), play("Pong", 8000), 1)
        return lambda: table.sample(256)


class Compressed(Workload):
    def _job(self, name: str) -> rlshm.Job:
        return rlshm.attach(name, socket=socket_of(self.job))

    @once
    def _table(self, game: str) -> rlshm.Table:
        return fill(sharing(self._job(game), CAPACITY, compress=["obs"]), play(game, 4000), 1.1)

    def size(self, game: str) -> Side:
        self._table(game)
        job = self._job(game)
        if game not in TIMED_GAMES:
            self.during_race.callback(job.destroy)
            self.during_race.callback(play.cache_clear)  # type: ignore[attr-defined]
        return float(job.status()["memory_bytes"])

    def sample(self, game: str) -> Side:
        table = self._table(game)
        return lambda: table.sample(256)

    def sample_plain(self, game: str) -> Side:
        job = self._job("plain")
        self.during_race.callback(job.destroy)
        table = fill(sharing(job, 200_000), play(game, 4000), 1.1)
        return lambda: table.sample(256)

    def torchrl(self, game: str) -> Side:
        from torchrl.data import CompressedListStorage, ReplayBuffer

        buffer = ReplayBuffer(storage=CompressedListStorage(2000))
        buffer.extend(as_tensordict(play(game, 4000))[:2000])
        return with_best_threads(lambda: buffer.sample(256))
