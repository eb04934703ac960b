"""A table that shares frames returns what a plain one does."""

from concurrent.futures import ThreadPoolExecutor

import ale_py
import gymnasium
import numpy as np
import pytest
from model_table import Game, stacked
from processes import eventually
from rows import tree_map

import rlshm

SHARING = {"frame_stack": {"obs": 4}, "next_of": {"obs": ("next", "obs")}}


class LifeLoss(gymnasium.Wrapper):
    """A lost life ends an episode, and the reset after it is one more step of the same game."""

    lives, over = 0, True

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        lost, self.lives, self.over = info["lives"] < self.lives, info["lives"], terminated or truncated
        return obs, reward, terminated or lost, truncated, info

    def reset(self, **options):
        obs, *_, info = self.env.reset(**options) if self.over else self.env.step(1)
        self.lives = info["lives"]
        return obs, info


def breakout(padding):
    game = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(
        LifeLoss(gymnasium.wrappers.TimeLimit(game, 90)), 4, padding_type=padding
    )


@pytest.fixture(scope="module")
def steps():
    gymnasium.register_envs(ale_py)
    envs = gymnasium.vector.SyncVectorEnv([lambda: breakout("reset"), lambda: breakout("zero")])
    envs.action_space.seed(1)
    (obs, _), resetting, played = envs.reset(seed=1), np.zeros(2, bool), []
    for _ in range(900):
        after, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        played.append(
            (
                {
                    "obs": obs,
                    "next": {
                        "obs": after,
                        "reward": reward,
                        "terminated": terminated,
                        "truncated": truncated,
                    },
                },
                ~resetting,
            )
        )
        obs, resetting = after, terminated | truncated
    assert all(sum(step["next"][end].sum() for step, _ in played) > 5 for end in ("terminated", "truncated"))
    return played


def assert_same(shared, plain):
    assert shared.ids().tolist() == plain.ids().tolist()
    tree_map(np.testing.assert_array_equal, dict(shared.read(plain.ids())), dict(plain.read(plain.ids())))


@pytest.mark.parametrize(
    "options",
    [
        SHARING,
        SHARING | {"memory": "2M"},
        SHARING | {"frame_axis": -1},
        {"next_of": SHARING["next_of"]},
        {"frame_stack": {"obs": 4, "next.obs": 4}},
    ],
    ids=["both", "spilling", "last axis", "next only", "stacks only"],
)
def test_real_atari_frames_come_back_bit_for_bit(boot, steps, options):
    boot()
    job = rlshm.attach("test")
    shared, plain = job.table("shared", 500, **options), job.table("plain", 500)
    writers = shared.writer(2), plain.writer(2)
    for number, (step, mask) in enumerate(steps):
        if "frame_axis" in options:
            step = tree_map(lambda leaf: np.moveaxis(leaf, 1, -1) if leaf.ndim > 1 else leaf, step)
        for writer in writers:
            writer.append(step, mask)
        if number == 600:
            job.restore(job.checkpoint())
        if number % 299 == 0:
            assert_same(shared, plain)
    batch = shared.sample_slices(16, 5)
    tree_map(np.testing.assert_array_equal, dict(batch), dict(plain.read(batch.ids)))


def test_a_million_steps_of_pong_fit_in_their_frames_and_a_little_more(start_service, steps):
    start_service("--memory", "7000M")
    job, row = rlshm.attach("test"), tree_map(lambda leaf: leaf[0], steps[0][0])
    with pytest.raises(rlshm.NoSpace, match="its frames: needs") as refusal:
        job.table("replay", 1_000_000, like=row, alpha=0.6, **SHARING)
    assert float(str(refusal.value).split("needs ")[1].split()[0]) * 2**30 < 7.5e9
    assert job.status()["things"] == [] and job.status()["memory_bytes"] == 0


def test_rows_that_never_continue_are_stored_whole_at_the_cost_of_the_oldest(job):
    chance = np.random.default_rng(1)
    table = job.table("replay", 3000, alpha=1.0, **SHARING)
    obs = chance.integers(256, size=(2, 4000, 4, 2000), dtype=np.uint8)
    table.extend({"obs": obs[0], "next": {"obs": obs[1], "done": np.zeros(4000, bool)}})
    ids = table.ids()
    assert 600 < len(table) == len(ids) < 700 and ids.tolist() == list(range(ids[0], 4000))
    for batch in (table.read(ids), table.sample(2000), table.sample_slices(100, 9)):
        assert (batch["obs"] == obs[0][batch.ids]).all() and (batch["next"]["obs"] == obs[1][batch.ids]).all()
    with pytest.raises(rlshm.NotFound):
        table.read(ids[0] - 1)


def test_several_stacks_of_other_types_and_a_stream_that_pauses(job):
    options = {"frame_stack": {"rgb": 2, "state": 3}, "next_of": {"state": "after"}, "frame_axis": 1}
    shared, plain = job.table("shared", 200, **options), job.table("plain", 200)
    slow = shared.writer(1), plain.writer(1)
    film = np.random.default_rng(1).normal(size=(5, 3000))

    def step(at):
        return {
            "rgb": film[:, 3 * at : 3 * at + 6],
            "state": film[:, at : at + 3].astype("f"),
            "after": film[:, at + 1 : at + 4].astype("f"),
        }

    for at in range(900):
        shared.append(step(at)), plain.append(step(at))
        if at % 400 == 0:
            [writer.append(stacked([step(at // 400)])) for writer in slow]
    assert_same(shared, plain)


@pytest.mark.parametrize("point", ["frames.written", "table.filled", "table.committed"])
def test_a_stopped_or_killed_writer_leaves_whole_stacks(job, remote, point):
    table, game = (
        job.table("replay", 50, frame_stack={"obs": 3}, next_of={"obs": "next.obs"}),
        Game(np.random.default_rng(1), 64),
    )
    played = [game.step(0) | {"action": np.int64(number)} for number in range(1000)]
    everything, writer = stacked(played), remote(faults=True, table=table, some=stacked(played[:20]))

    def check():
        batch = table.read(table.ids())
        tree_map(
            lambda got, all: np.testing.assert_array_equal(got, all[batch["action"]]), dict(batch), everything
        )

    table.extend(everything)
    writer.stop_at(point, "table.extend(some)")
    table.extend(everything)
    writer.resume()
    writer.result()
    check()
    writer.die_at(point, "table.extend(some)")
    check()


def test_frames_are_part_of_their_table(start_service, remote):
    service = start_service()
    job = rlshm.attach("test")
    table = job.table("replay", 1000, next_of={"a": "b"})
    other = remote(table=table)
    other.run("table.append({'a': np.ones(9000), 'b': np.ones(9000)})")
    service.crash()
    (described,) = job.status()["things"]
    assert described["bytes"] > 72e6 and table.sample(1)["b"].sum() == 9000
    job.remove("replay", force=True)
    with pytest.raises(rlshm.NotFound):
        other.run("table.sample(1)")
    eventually(lambda: job.status()["memory_bytes"] == 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"frame_stack": {"absent": 4}}, "names absent, which is not a field"),
        ({"frame_stack": {"obs": 3}}, "not 3 frames along axis 0"),
        ({"frame_stack": {"obs": 4}, "frame_axis": 2}, "along axis 2"),
        ({"frame_stack": 4}, "is not a dict"),
        ({"frame_stack": {"obs": 0}}, "at least 1"),
        ({"frame_stack": {"obs": 1000}}, "1 to 256"),
        ({"next_of": {"obs": "other"}}, "not the next value"),
        ({"next_of": {"obs": "obs"}}, "twice"),
        ({"frame_stack": {"done": 1}}, "ends episodes"),
        ({"frame_axis": 1}, "frame_stack="),
        ({"alpha": -1}, "from 0 to 4"),
    ],
)
def test_options_that_do_not_fit_the_row_are_refused(job, options, words):
    with pytest.raises(rlshm.SchemaError, match=words):
        job.table(
            "replay", 10, like={"obs": np.zeros((4, 5)), "other": np.zeros(4), "done": False}, **options
        )
    assert job.status()["things"] == []


def test_other_options_than_the_tables_are_refused(job):
    job.table("replay", 10, alpha=0.5, **SHARING)
    job.table("replay", 10, frame_stack={"next.obs": 4}, next_of={"obs": "next.obs"})
    for options in ({"alpha": 0.6}, {"frame_stack": {"obs": 4}}):
        with pytest.raises(rlshm.SchemaError, match="it exists with"):
            job.table("replay", 10, **options)


def test_rows_that_lost_their_frames_have_no_priority(job):
    table, chance = job.table("short", 2000, alpha=1.0, next_of={"o": "next_o"}), np.random.default_rng(1)
    for count, priority in (1, 1e-6), (1, 1e6), (1500, 1.0):
        first, second = chance.integers(256, size=(2, count, 20_000), dtype=np.uint8)
        table.extend({"o": first, "next_o": second}, priority=priority)
    assert np.isnan(table.priorities([0, 1])).all()
    assert table.sample(100).weights == pytest.approx(1)


def test_a_clear_fails_no_other_client(job):
    table, frames = job.table("cleared", 500, next_of={"o": "next_o"}), np.zeros((8, 4096), np.uint8)
    writer, reader, clears = rlshm.open(table.handle), rlshm.open(table.handle), iter(range(60))

    def until_cleared(call):
        while clears.__length_hint__():
            call()

    with ThreadPoolExecutor() as pool:
        calls = (
            lambda: writer.extend({"o": frames, "next_o": frames}),
            lambda: len(reader) + len(reader.ids()),
        )
        loops = [pool.submit(until_cleared, call) for call in calls]
        for _ in clears:
            eventually(lambda: table.rows_written or any(loop.done() for loop in loops))
            table.clear()
        assert [loop.exception() for loop in loops] == [None, None]
