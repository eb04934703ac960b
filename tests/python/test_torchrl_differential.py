"""rlshm.torchrl and TorchRL's own buffer, driven by the same calls."""

import pickle
import random
from collections import Counter

import pytest
import torch
from model_table import assert_follows
from tensordict import TensorDict, tensorclass
from torchrl import data as trl
from torchrl.data.replay_buffers import samplers
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl_pairs import (
    DRAWN_BY_THE_TABLE,
    PLACES,
    RUN_AS_THEY_ARE,
    Steps,
    assert_equal,
    ours_for,
    theirs_for,
)

import rlshm
from rlshm.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_same_places(got, wanted, ndim):
    sizes = torch.tensor([PLACES // 2, 2]) if ndim == 2 else PLACES
    assert torch.equal(torch.as_tensor(got) % sizes, torch.as_tensor(wanted))


def assert_drawn_alike(ours, theirs):
    """Compares which rows come with which flags and weights, and how often."""

    def kinds(batch):
        flags = [batch.get(("next", name), batch["x"][:, None] < 0)[:, 0] for name in ("done", "truncated")]
        return batch["x"] * 4 + flags[0] * 2 + flags[1]

    got, wanted = ours.sample(1200), theirs.sample(24_000)
    assert {*got.keys(True)} == {*wanted.keys(True)} and got["index"].shape[1:] == wanted["index"].shape[1:]
    is_last = (
        (lambda batch: batch["next", "truncated"][:, 0]) if "truncated" in got["next"] else lambda _: ...
    )
    assert {*kinds(got).tolist()} <= {*kinds(wanted).tolist()}
    assert_follows(kinds(got)[is_last(got)], Counter(kinds(wanted)[is_last(wanted)].tolist()))
    if "priority_weight" in got:
        weights = torch.zeros(4 * int(wanted["x"].max()) + 4).index_put(
            (kinds(wanted),), wanted["priority_weight"]
        )
        torch.testing.assert_close(got["priority_weight"], weights[kinds(got)], rtol=1e-4, atol=0)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("kind", DRAWN_BY_THE_TABLE | RUN_AS_THEY_ARE)
def test_random_calls(job, tmp_path, kind, ndim):
    make, chance = (DRAWN_BY_THE_TABLE | RUN_AS_THEY_ARE)[kind], random.Random(f"{kind}{ndim}")
    torch.manual_seed(0)
    ours = ours_for(job, make(), ndim=ndim, generator=torch.Generator())
    theirs, steps = theirs_for(make(), ndim, generator=torch.Generator()), Steps(chance, ndim)
    odds = {
        "extend": 8,
        "add": 3,
        "get": 3,
        "sample": 4,
        "prioritize": 3,
        "pickle": 1,
        "state": 1,
        "dump": 1,
        "empty": 0.5,
    }
    for serial in range(45):
        call = chance.choices(list(odds), odds.values())[0] if len(theirs) else "extend"
        if call == "extend":
            data = steps(chance.randint(3, 7))
            assert_same_places(ours.extend(data.clone()), theirs.extend(data.clone()), ndim)
        elif call == "add" and ndim == 1:
            data = steps(1)[0]
            assert_same_places(ours.add(data.clone()), theirs.add(data.clone()), ndim)
        elif call == "get":
            for index in slice(1, None, 2), torch.tensor([0, 0]), [0, -1], (slice(None), ...):
                assert_equal(ours[index], theirs[index])
            assert_equal(ours.storage[-1], theirs.storage[-1])
            assert torch.equal(ours["x"], theirs["x"])
        elif call == "sample" and kind in DRAWN_BY_THE_TABLE:
            assert ours.can_sample(6) == theirs.can_sample(6)
            assert_drawn_alike(ours, theirs)
        elif call == "sample":
            ours._rng.manual_seed(serial), theirs._rng.manual_seed(serial)
            got, wanted = ours.sample(6), theirs.sample(6)
            assert_equal(got, wanted)
            assert_same_places(got["index"], wanted["index"], ndim)
            assert ours.sampler.ran_out == theirs.sampler.ran_out
        elif call == "prioritize" and ours.table.alpha:
            places = torch.randperm(len(theirs))[:3]
            index = places if ndim == 1 else torch.stack([places // 2, places % 2], -1)
            priority = torch.rand(3) + 0.5
            ours.update_priority(index, priority), theirs.update_priority(index, priority)
        elif call == "pickle":
            copy = pickle.loads(pickle.dumps(ours))
            assert_equal(copy[:], theirs[:])
            if "slices" not in kind:  # A copy is another writer, whose rows start an episode.
                ours = copy
        elif call == "state":
            our_state, their_state = ours.state_dict(), theirs.state_dict()
            ours.load_state_dict(their_state)
            theirs = theirs_for(make(), ndim)
            theirs.load_state_dict(our_state)
        elif call == "dump":
            ours.dumps(tmp_path / f"ours-{serial}"), theirs.dumps(tmp_path / f"theirs-{serial}")
            ours, theirs = ours_for(job, make(), ndim=ndim), theirs_for(make(), ndim)
            ours.loads(tmp_path / f"theirs-{serial}"), theirs.loads(tmp_path / f"ours-{serial}")
        elif call == "empty":
            forgets = chance.random() < 0.5
            ours.empty(forgets), theirs.empty(forgets)
        assert (len(ours), ours.write_count, ours.writer._cursor) == (
            len(theirs),
            theirs.write_count,
            theirs.writer._cursor,
        )


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_that_keep_the_best_rows(job, seed):
    chance, options = random.Random(seed), {"places": 7, "batch_size": 4}
    ours = ours_for(job, ndim=1, writer=trl.TensorDictMaxValueWriter("td_error"), **options)
    theirs, steps = theirs_for(writer=trl.TensorDictMaxValueWriter("td_error"), **options), Steps(chance, 1)
    for serial in range(15):
        data = steps(chance.randint(1, 9))
        if serial % 3:
            assert torch.equal(ours.extend(data.clone()), theirs.extend(data.clone()))
        else:
            assert ours.add(data[0].clone()) == theirs.add(data[0].clone())
        if serial == 8:  # as a new run would
            ours = ReplayBuffer(ours.table, ndim=1, writer=trl.TensorDictMaxValueWriter("td_error"))
        assert torch.equal(ours["x"], theirs["x"]) and torch.equal(ours["wide"], theirs["wide"])
    batch = ours.sample(50)
    assert torch.equal(theirs[batch["index"]]["x"], batch["x"])


def test_with_one_axis_a_row_is_a_whole_sequence(job, tmp_path):
    data = Steps(random.Random(0), 2)(4)
    data["td_error"] = torch.tensor([[0.0, 0, 0, 0], [0, 9, 0, 0]])
    ours = ours_for(job, trl.PrioritizedSampler(PLACES, 1.0, 0.5), ndim=1)
    ours.extend(data.clone())
    ours.load_state_dict(ours.state_dict())
    batch = ours.sample(3)
    assert (
        len(ours) == 2
        and batch.shape == batch["index"].shape == (3, 4)
        and batch["agents"].shape == (3, 4, 3)
    )
    assert (batch["x"] == data["x"][1]).all()
    ours.update_tensordict_priority(batch.set("td_error", torch.arange(4.0).expand(3, 4)))
    torch.testing.assert_close(ours.table.priorities([1]).item(), 3.0)


def test_an_ensemble_draws_from_tables(job):
    found = []
    for make in lambda sampler: ours_for(job, sampler), theirs_for:
        members = [
            make(trl.PrioritizedSampler(PLACES, 2.0, 1.0)),
            make(trl.PrioritizedSampler(PLACES, 1.0, 1.0)),
        ]
        for first, member in zip((0, 100), members, strict=True):
            for part in torch.arange(30).split(10):
                member.extend(TensorDict({"x": part + first, "td_error": (part == 27).float()}, [10]))
        found.append(trl.ReplayBufferEnsemble(*members, sample_from_all=True).sample(6)["x"].tolist())
    assert found[0] == found[1] == [[27] * 3, [127] * 3]


def test_priorities_go_by_place_but_a_late_update_is_dropped(job):
    sampler = trl.PrioritizedSampler(4, 1.0, 0.5)
    buffer = ours_for(job, sampler, places=4)
    buffer.extend(TensorDict({"x": torch.arange(4)}, [4]))
    early = buffer.sample(50).set("td_error", torch.full((50,), 9.0))
    buffer.extend(TensorDict({"x": torch.arange(4, 8)}, [4]))
    buffer.update_tensordict_priority(early), buffer.update_priority(early["index"], 9)
    (
        buffer.update_priority(torch.tensor([0]), 2),
        sampler.update_priority(1, 3),
        buffer.sampler.update_priority(6, 4),
    )
    assert buffer.table.priorities(buffer.table.ids()).round().tolist() == [2, 3, 4, 1]
    buffer.mark_update(0)
    assert round(buffer.table.priorities([4]).item()) == 4 and isinstance(
        buffer.sampler, trl.PrioritizedSampler
    )


def test_a_scheduler_changes_alpha(job):
    torch.manual_seed(0)
    data = Steps(random.Random(0), 1)(10)
    pair = (
        ours_for(job, trl.PrioritizedSampler(PLACES, 3.0, 1.0), ndim=1),
        theirs_for(trl.PrioritizedSampler(PLACES, 3.0, 1.0)),
    )
    for buffer in pair:
        buffer.extend(data.clone())
        LinearScheduler(buffer, "alpha", 1.0, 1).step()
    assert_drawn_alike(*pair)


@pytest.mark.parametrize("has_done", [False, True])
@pytest.mark.parametrize("options", [{}, {"episode_end": ()}])
def test_a_trajectory_key_alone_says_where_episodes_end(job, has_done, options):
    data = TensorDict({"x": torch.arange(12), "run": torch.arange(12) // 6}, [12])
    if has_done:
        data["next", "done"] = (data["x"] % 3 == 2)[:, None]
    buffer = ReplayBuffer(
        job.table("replay", 20, **options), sampler=trl.SliceSampler(traj_key="run", slice_len=5)
    )
    for part in data.split(3):
        buffer.extend(part.clone())
    assert buffer.sample(500, timeout=5)["x"][::5].unique().tolist() == [0, 1, 6, 7]
    if has_done and not options:
        with pytest.raises(rlshm.SchemaError, match=r"episode_end=\(\)"):
            ReplayBuffer(
                buffer.table, sampler=trl.SliceSampler(traj_key="run", slice_len=5), shared=True
            ).extend(data)


@pytest.mark.parametrize("kind", ["slices", "spans", "random", "epochs"])
def test_with_nothing_to_draw_a_sample_waits_or_fails(job, kind):
    buffer = ours_for(job, (DRAWN_BY_THE_TABLE | RUN_AS_THEY_ARE)[kind]())
    assert not buffer.can_sample(2)
    with pytest.raises(rlshm.Timeout):
        buffer.sample(2, timeout=0.01)
    with pytest.raises(RuntimeError, match="empty storage"):
        buffer.sample(2, wait=False)
    buffer.extend(Steps(random.Random(0), 1)(1))
    assert buffer.can_sample(2) == (kind in ("random", "epochs"))


@pytest.mark.parametrize("n_step", [None, 1])
def test_an_epoch_starts_again_when_rows_are_added(job, n_step):
    buffer = ours_for(job, trl.SamplerWithoutReplacement(), n_step=n_step)
    data = Steps(random.Random(0), 1)(20).set(("next", "reward"), torch.ones(20, 1)).exclude("wide")
    buffer.extend(data[:10]), buffer.sample(2), buffer.extend(data[10:])
    assert sorted(buffer.sample(20)["x"].tolist()) == list(range(20))


@pytest.mark.parametrize("kind", DRAWN_BY_THE_TABLE)
def test_a_subclass_of_a_sampler_gives_torchrls_batch_for_a_seed(job: rlshm.Job, kind: str) -> None:
    sampler, data = DRAWN_BY_THE_TABLE[kind](), Steps(random.Random(0), 1)(20)
    sampler.__class__ = type("Own", (type(sampler),), {})
    batches = []
    for buffer in ours_for(job, sampler, ndim=1), theirs_for(DRAWN_BY_THE_TABLE[kind]()):
        buffer.extend(data.clone())
        buffer.set_rng(torch.Generator().manual_seed(0))
        batches.append(buffer.sample(12))
    assert_equal(*batches)


def test_a_sampler_of_the_users_sees_every_field_and_others_rows(job):
    class Widest(samplers.RandomSampler):
        def sample(self, storage, batch_size):
            return storage[:]["wide"].sum(1).topk(batch_size).indices, {}

    buffer, steps = ours_for(job, Widest()), Steps(random.Random(0), 1)
    other = ReplayBuffer(buffer.table)
    for count, newest in (10, 9), (30, 39), (0, None), (45, 84):
        other.extend(steps(count)) if count else other.empty()
        assert newest is None or buffer.sample(2)["x"].tolist() == [newest, newest - 1]


def test_a_tensorclass_comes_back_as_one(job):
    @tensorclass
    class Step:
        x: torch.Tensor

    buffer = ours_for(job)
    buffer.extend(Step(x=torch.ones(5), batch_size=[5]))
    assert isinstance(buffer[0], Step) and buffer.sample(2).x.tolist() == [1, 1]
