"""The short ways through rlshm.torchrl's `sample` and `extend` give what the general ways give."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as trl
from torchrl_pairs import NAMES, PLACES

import rlshm
from rlshm.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class General(ReplayBuffer):
    def _extend_plainly(self, data: Any) -> None:
        return None

    def _sample_plainly(self, size: int | None, timeout: float | None, waits: bool) -> None:
        return None


def steps(first: int, *shape: int) -> Any:
    x = torch.arange(first, first + torch.Size(shape).numel()).view(shape)
    return TensorDict({"x": x, "pair": {"y": torch.stack([x, -x], -1)}}, shape)


def described(data: Any) -> Any:
    if not isinstance(data, TensorDict):
        return data.tolist(), vars(data)
    return data.shape, data.device, data.is_locked, [(key, described(each)) for key, each in data.items()]


def with_nested_batch_size(data: Any) -> Any:
    data["pair"].batch_size = (*data.shape, 2)
    return data


CHANGES: dict[str, Callable[[Any], Any]] = {
    "nothing": lambda buffer: None,
    "transform": lambda buffer: buffer.append_transform(lambda batch: batch.set("z", batch["x"] + 1)),
    "inverse": lambda buffer: buffer.append_transform(lambda rows: rows.set("x", -rows["x"]), invert=True),
    "sampler": lambda buffer: buffer.set_sampler(trl.SamplerWithoutReplacement()),
    "generations": lambda buffer: buffer.set_writer(trl.TensorDictRoundRobinWriter(track_generations=True)),
    "generator": lambda buffer: buffer.set_rng(torch.Generator().manual_seed(1)),
    "empty": lambda buffer: buffer.empty(),
    "environments": lambda buffer: buffer.extend(steps(50, 2, 3)),
}
ROWS: list[Callable[[Any], Any]] = [
    lambda data: data,
    lambda data: data.lock_(),
    lambda data: data.to("cpu"),
    lambda data: data[:0],
    lambda data: data.set("priority_weight", data["x"]).set("index", data["x"]),
    with_nested_batch_size,
]


@pytest.mark.parametrize("ndim", [None, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_the_results_are_those_of_the_general_ways(job: rlshm.Job, change: str, ndim: int | None) -> None:
    if change == "environments" and ndim:
        change = "nothing"
    results = []
    for kind in ReplayBuffer, General:
        torch.manual_seed(0)
        buffer, seen = kind(job.table(next(NAMES), PLACES), ndim=ndim, batch_size=4), []
        for serial, prepare in enumerate(ROWS * 2):
            if serial == len(ROWS):
                CHANGES[change](buffer)
            data = prepare(steps(5 * serial, 5))
            index = buffer.extend(data)
            batch, info = buffer.sample(return_info=True)
            seen += [index.tolist(), described(data), described(batch), described(buffer[-1]), buffer.stats()]
            seen.append({key: value.tolist() for key, value in info.items()})
        results.append(seen)
    assert results[0] == results[1]


@pytest.mark.parametrize("ends_without_done", [0, 0.1])
def test_episodes_end_where_the_trajectory_id_changes(job: rlshm.Job, ends_without_done: float) -> None:
    torch.manual_seed(0)
    done = torch.rand(300) < 0.2
    ends = done | (torch.rand(300) < ends_without_done)
    data = steps(0, 300).set(("next", "done"), done[:, None])
    data["collector", "traj_ids"] = ends.cumsum(0) - ends.long()
    buffer, taken = ReplayBuffer(job.table("replay", 300)), 0
    for part in data.split(3):
        if buffer._extend_plainly(part) is None:
            buffer.extend(part)
        else:
            taken += 1
    starts = buffer.table.sample_slices(20_000, 2)["x"][:, 0]
    assert starts.unique().tolist() == (~ends[:-1]).nonzero()[:, 0].tolist() and taken > 50


def test_the_shortcuts_are_taken_and_keep_the_errors(job: rlshm.Job) -> None:
    buffer = ReplayBuffer(job.table("replay", PLACES), wait=False)
    buffer.extend(steps(0, 5)), buffer.extend(steps(5, 5))
    assert buffer._extend_plainly(steps(10, 5)) is not None and buffer._sample_plainly(2, None, False)
    with pytest.raises(rlshm.SchemaError, match="pair is missing"):
        buffer.extend(steps(0, 5).exclude("pair"))
    assert len(buffer) == 15
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty storage"):
        buffer.sample(2)


def test_a_sample_is_a_tensordict_like_any_other(job: rlshm.Job) -> None:
    table = rlshm.open(job.table("replay", PLACES, alpha=0.5).handle, framework="tensordict")
    table.extend(steps(0, 5))
    batch = table.sample(3)
    wanted = TensorDict(batch.to_dict(), [3])
    assert described(batch) == described(wanted) and vars(batch["pair"]).keys() == vars(wanted["pair"]).keys()
    assert torch.equal(batch.ids, batch["x"]) and batch.weights.shape == (3,)
    assert torch.stack([batch, wanted]).lock_()["pair", "y"].shape == (2, 3, 2)
