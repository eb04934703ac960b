"""rlshm.torchrl and TorchRL's own buffer, driven by the same random calls."""

import inspect
import itertools
import pickle
import random
from collections import Counter

import pytest
import torch
from model_table import assert_follows
from tensordict import TensorDict, tensorclass
from torchrl import data as trl
from torchrl.data.replay_buffers import sample_units, samplers
from torchrl.data.replay_buffers.scheduler import LinearScheduler

import rlshm
from rlshm.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLACES = 24
NAMES = (f"table-{number}" for number in itertools.count())
# The table draws for these with its own random numbers, so only the distribution is TorchRL's.
DRAWN_BY_THE_TABLE = {
    "random": trl.RandomSampler,
    "prioritized": lambda: trl.PrioritizedSampler(PLACES, 0.7, 0.5),
    "slices": lambda: trl.SliceSampler(slice_len=2, end_key=("next", "done")),
    "slices by id": lambda: trl.SliceSampler(slice_len=3, traj_key="run", strict_length=False),
    "prioritized slices": lambda: trl.PrioritizedSliceSampler(PLACES, 0.7, 0.5, slice_len=2, traj_key="run"),
}
# These run as they are, so the same seed gives the same batch.
RUN_AS_THEY_ARE = {
    "epochs": trl.SamplerWithoutReplacement,
    "epochs in order": lambda: trl.SamplerWithoutReplacement(shuffle=False),
    "spans": lambda: trl.SliceSampler(slice_len=2, traj_key="run", span=True),
    "padded": lambda: trl.SliceSampler(slice_len=3, traj_key="run", strict_length=False, pad_output=True),
    "epochs of slices": lambda: trl.SliceSamplerWithoutReplacement(
        slice_len=2, traj_key="run", strict_length=False
    ),
    "other eps": lambda: trl.PrioritizedSampler(PLACES, 0.7, 0.5, eps=0.25),
}


def ours_for(job, sampler=None, places=PLACES, **options):
    table = job.table(next(NAMES), places, alpha=getattr(sampler, "alpha", None))
    return ReplayBuffer(table, sampler=sampler, **options)


def theirs_for(sampler=None, ndim=1, places=PLACES, **options):
    return trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(places, ndim=ndim), sampler=sampler, **options
    )


class Steps:
    """Makes the steps of one or two environments, whose episodes last 2 to 6 steps."""

    def __init__(self, chance, ndim):
        self.chance, self.ndim, self.serial = chance, ndim, itertools.count()
        self.runs = [[env, 3] for env in range(ndim)]

    def step(self, run):
        run[1] -= 1
        done, serial = torch.tensor([run[1] == 0]), next(self.serial)
        made = {
            "x": serial,
            "run": run[0],
            "td_error": self.chance.random() + 0.5,
            "wide": torch.full((20,), serial),
        }
        made |= {"agents": TensorDict({"seen": torch.rand(3, 2)}, [3]), "next": {"done": done}}
        if done:
            run[:] = run[0] + self.ndim, self.chance.randint(2, 6)
        return TensorDict(made)

    def __call__(self, count):
        data = torch.stack([torch.stack([self.step(run) for _ in range(count)]) for run in self.runs])
        return data if self.ndim == 2 else data[0]


def assert_equal(got, wanted):
    assert (got.shape, got["agents"].shape) == (wanted.shape, wanted["agents"].shape)
    assert got["index"].shape == wanted["index"].shape
    torch.testing.assert_close(got.exclude("index").to_dict(), wanted.exclude("index").to_dict())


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


MUTABLE = ["wide", "agents.seen", "td_error"]


def changeable(job, sampler=None, mutable=MUTABLE, **options):
    table = job.table(next(NAMES), PLACES, mutable=mutable)
    writer = trl.TensorDictRoundRobinWriter(track_generations=True)
    return ReplayBuffer(table, sampler=sampler, writer=writer, **options)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("seed", range(2))
def test_random_changes_in_place(job, tmp_path, seed, ndim):
    chance, handles = random.Random(seed), []
    torch.manual_seed(seed)
    ours, steps = changeable(job, ndim=ndim, mutable=MUTABLE), Steps(chance, ndim)
    theirs = theirs_for(ndim=ndim, writer=trl.TensorDictRoundRobinWriter(track_generations=True))
    calls = ["extend", "patch"] * 3 + ["set_", "set_at_", "update_", "assign", "write_all", "empty", "load"]
    for serial, drawn in enumerate(chance.sample(calls * 5, len(calls) * 5)):
        call = drawn if len(theirs) else "extend"
        if call in ("assign", "write_all") and ndim == 2 and len(theirs) < PLACES:
            call = "extend"  # TorchRL assigns along two axes only in a full ring.
        stored = theirs.storage[:].clone() if len(theirs) else None
        if call == "extend":
            data = steps(chance.randint(3, 7))
            indexes = [buffer.extend(data.clone()) for buffer in (ours, theirs)]
            stamps = [
                buffer.writer.generations_of(at) for buffer, at in zip((ours, theirs), indexes, strict=True)
            ]
            assert torch.equal(*stamps)
            handles.append((indexes, stamps[0]))
        elif call == "patch":
            indexes, stamp = chance.choice(handles[-4:])
            rows = torch.randint(len(stamp), (4,))
            given = {"generation": stamp[rows], "patch": {"wide": torch.randint(99, (len(stamp), 20))[rows]}}
            if serial % 2:
                given |= {"version_key": "td_error", "version": 2 * torch.rand(4), "require_newer": True}
            got = ours.submit_update_if_present(index=indexes[0][rows], **given).result()
            wanted = theirs.update_if_present(index=indexes[1][rows], **given)
            assert torch.equal(got.updated, wanted.updated) and got.stale_count == wanted.stale_count
        elif call == "set_":
            value = torch.rand_like(stored["agents", "seen"])
            assert ours.set_(("agents", "seen"), value) is ours
            theirs.set_(("agents", "seen"), value)
        elif call == "set_at_":
            for index in (
                1,
                -1,
                slice(1, None, 2),
                torch.tensor([2, 0]),
                (..., 3),
                (0, 1),
                stored["x"] % 2 == 0,
            ):
                value = torch.randint_like(stored["wide"][index], 99)
                ours.set_at_("wide", value, index), theirs.set_at_("wide", value, index)
                assert torch.equal(ours["wide"], theirs["wide"])
        elif call == "update_":
            values = stored.select("wide", "td_error").apply(lambda leaf: leaf + 1).set("other", stored["x"])
            keys = chance.choice([None, ["wide"]])
            ours.update_(values, keys_to_update=keys), theirs.update_(values, keys_to_update=keys)
        elif call == "assign":
            for index in 0, slice(1, 3), torch.tensor([1, 0]), (slice(None), 1):
                if not isinstance(index, int if ndim == 2 else tuple):
                    rows = theirs[index].clone()
                    rows["wide"] += 1
                    ours[index], theirs[index] = rows, rows
        elif call == "write_all":
            rows = theirs.read_all_in_order(2).clone()
            rows["agents", "seen"] += 1
            ours.write_all(rows, 2), theirs.write_all(rows, 2)
        elif call == "empty":
            ours.empty(), theirs.empty()
        elif serial % 2:
            ours.load_state_dict(ours.state_dict())
        else:
            ours.dumps(tmp_path / str(serial))
            ours = changeable(job, ndim=ndim)
            ours.loads(tmp_path / str(serial))
        if call == "load":  # The ids start again, and the places stay.
            handles = [([indexes[1]] * 2, stamp) for indexes, stamp in handles]
        if len(theirs):
            assert_equal(ours[:], theirs[:])


def test_a_refused_change_changes_nothing(job):
    buffer = changeable(job, trl.SliceSampler(slice_len=2, traj_key="run"), ["wide", "run"])
    buffer.extend(Steps(random.Random(0), 1)(5))
    before = buffer[:]
    for key, words in ("x", "x is not in the table's mutable="), ("run", "end by run"), ("new", "field new"):
        with pytest.raises(rlshm.SchemaError, match=words):
            buffer[:] = before.clone().update({"wide": before["wide"] + 1, key: before["x"] + 9})
    assert_equal(buffer[:], before)


def test_a_late_change_skips_rows_that_are_gone(job):
    buffer, steps = changeable(job), Steps(random.Random(0), 1)
    index = buffer.extend(steps(4))
    rows = buffer[index].set("wide", torch.full((4, 20), -1))
    buffer.extend(steps(PLACES - 2))
    buffer[index] = rows
    assert buffer["wide"][:4, 0].tolist() == [PLACES, PLACES + 1, -1, -1]


def test_places_change_after_another_buffer_has_replaced_the_rows(job):
    buffer, steps = changeable(job), Steps(random.Random(0), 1)
    buffer.extend(steps(4))
    other = ReplayBuffer(buffer.table)
    other.empty()
    other.extend(steps(4))
    assert (buffer.set_("wide", torch.full((4, 20), -1))["wide"] == -1).all()


def test_generations_are_stale_once_a_load_has_moved_the_rows(job):
    buffer, loaded = changeable(job), changeable(job)
    index = buffer.extend(Steps(random.Random(0), 1)(PLACES + 5))[-PLACES:]
    patch = {"wide": torch.full((PLACES, 20), -1)}
    loaded.load_state_dict(buffer.state_dict())
    late = loaded.update_if_present(index=index, generation=buffer.writer.generations_of(index), patch=patch)
    assert late.stale_count == PLACES and (loaded["wide"] >= 0).all()
    places = torch.arange(PLACES)
    loaded.update_if_present(index=places, generation=loaded.writer.generations_of(places), patch=patch)
    assert (loaded["wide"] == -1).all()


def test_a_sampler_sees_changes_and_keeps_its_epoch(job):
    buffer = changeable(job, RUN_AS_THEY_ARE["epochs of slices"]())
    buffer.extend(Steps(random.Random(0), 1)(20))
    runs = buffer["run"].unique().tolist()
    seen = []
    for serial in range(len(runs)):
        buffer.table.update(buffer.table.ids(), {"td_error": torch.full((len(buffer),), float(serial))})
        seen.append(int(buffer.sample(2)["run"][0]))
        assert (buffer.sampler._outline.storage[:]["td_error"] == serial).all()
        assert buffer.sampler.ran_out == (len(seen) == len(runs))
    assert sorted(seen) == runs


# What the base class does with these needs nothing but the calls that are compared or refused here.
INHERITED = """
    append_transform as_dataset batch_size can_sample client dim_extend dump export initialized
    insert_transform is_alive load mark_update next read_all_in_order register_load_hook
    register_save_hook sampler save service_backend set_rng shutdown start stats storage synchronize
    transform write_count writer
"""


def test_every_public_name_of_the_original_is_overridden_or_known_to_hold():
    public = {name for name in dir(trl.TensorDictReplayBuffer) if not name.startswith("_")}
    overridden = vars(ReplayBuffer).keys() | vars(ReplayBuffer.__base__).keys()
    assert public - overridden == set(INHERITED.split())
    for name in public & overridden:
        ours, theirs = (
            inspect.signature(getattr(kind, name)).parameters
            for kind in (ReplayBuffer, trl.TensorDictReplayBuffer)
        )
        assert "_" in ours or [*ours][: len(theirs)] == [*theirs], name


FOLLOWED = {
    "sampler": lambda: lambda: trl.SamplerWithoutReplacement(shuffle=False),
    "sample_unit": lambda: sample_units.Sequence(length=2),
    "writer": lambda: trl.TensorDictRoundRobinWriter(track_generations=True),
    "collate_fn": lambda: lambda batch: batch.set("collated", batch["x"] + 1),
    "pin_memory": torch.cuda.is_available,
    "prefetch": lambda: 2,
    "transform": lambda: lambda batch: batch.set("place", batch["index"] % PLACES),
    "transform_factory": lambda: lambda: lambda batch: batch.set("twice", 2 * batch["x"]),
    "batch_size": lambda: 3,
    "dim_extend": lambda: 0,
    "generator": torch.Generator,
    "shared": lambda: True,
    "compilable": lambda: True,
    "delayed_init": lambda: True,
    "transport": lambda: "direct",
}
REFUSED = {
    "storage": trl.ListStorage(3),
    "checkpointer": trl.FlatStorageCheckpointer(),
    "consume_after_n_samples": 1,
    "service_backend": "ray",
    "service_backend_options": {"remote_config": {}},
    "transport_options": {"a": 1},
}


@pytest.mark.parametrize(
    "keyword", sorted(inspect.signature(trl.ReplayBuffer.__init__).parameters.keys() - {"self"})
)
def test_each_keyword_is_followed_or_refused(job, keyword):
    if keyword in REFUSED:
        with pytest.raises(ValueError, match=keyword):
            ours_for(job, **{keyword: REFUSED[keyword]})
        return
    batches, data = [], Steps(random.Random(0), 1)(30)
    for make in lambda **options: ours_for(job, ndim=1, **options), theirs_for:
        in_order = trl.SamplerWithoutReplacement(shuffle=False)
        buffer = make(**{"sampler": in_order, "batch_size": 4, keyword: FOLLOWED[keyword]()})
        for part in data.split(10):
            buffer.extend(part.clone())
        batches.append(buffer.sample())
        buffer.shutdown()
    assert_equal(*batches)
    assert batches[0].device == batches[1].device


def test_the_inherited_calls(job, tmp_path):
    found, data = [], Steps(random.Random(0), 1)(20)
    for buffer in ours_for(job, ndim=1, batch_size=2), theirs_for(batch_size=2):
        buffer.extend(data.clone())
        buffer.append_transform(lambda batch: batch.set("twice", 2 * batch["x"]))
        previous = buffer.set_sampler(trl.SamplerWithoutReplacement(shuffle=False))
        runs = [each.data["x"].tolist() for each in buffer.query(trajectory_key="run")]
        drawn = [buffer.next()["twice"].tolist(), [each["x"].tolist() for each in buffer]]
        found.append(
            [
                type(previous),
                runs,
                drawn,
                buffer.read_all_in_order(3)["x"].tolist(),
                buffer.stats(),
                19 in buffer.storage,
                20 in buffer.storage,
            ]
        )
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda buffer: buffer.set_("x", torch.ones(5)), r"set_\(\)"),
        (lambda buffer: buffer.set_at_("x", 1, 0), "set_at_"),
        (lambda buffer: buffer.update_({"x": torch.ones(5)}), "update_"),
        (lambda buffer: buffer.__setitem__("x", torch.ones(5)), "assigning"),
        (lambda buffer: buffer.write_all(buffer[[1, 0]]), "write_all"),
        (lambda buffer: buffer.update_if_present(index=0, generation=0, patch={}), "update_if_present"),
        (lambda buffer: buffer.submit_update_if_present(index=0, generation=0, patch={}), "submit_update"),
        (lambda buffer: ReplayBuffer(buffer.table, mutable=["x"]), "mutable="),
        (lambda buffer: buffer.writer.write_at(0, buffer[0]), "write_at"),
        (lambda buffer: buffer.set_storage(trl.ListStorage(1)), "set_storage"),
        (lambda buffer: buffer.set_writer(trl.ImmutableDatasetWriter()), "writer="),
        (lambda buffer: buffer.as_remote(), "as_remote"),
        (lambda buffer: buffer.register_save_hook(print), "register_save_hook"),
        (lambda buffer: buffer.register_load_hook(print), "register_load_hook"),
        (lambda buffer: buffer.storage.state_dict(), "state_dict"),
        (lambda buffer: buffer.add(buffer[:].refine_names("time")), "extend"),
        (lambda buffer: (buffer.extend(buffer[:4].view(2, 2)), buffer.query()), "ndim=2"),
        (
            lambda buffer: (
                buffer.set_sampler(RUN_AS_THEY_ARE["spans"]()),
                buffer.extend(buffer[:4].view(2, 2)),
            ),
            "ndim=2",
        ),
        (lambda buffer: ReplayBuffer(buffer.table, sampler=RUN_AS_THEY_ARE["spans"](), n_step=2), "n_step="),
        (lambda buffer: ReplayBuffer(buffer.table, ndim=2)[0], "ndim=2"),
        (lambda buffer: ReplayBuffer(buffer.table, ndim=3), "ndim="),
    ],
)
def test_what_cannot_be_followed_is_refused(job, call, words):
    buffer = ours_for(job)
    buffer.extend(Steps(random.Random(0), 1)(5))
    with pytest.raises(rlshm.SchemaError, match=words):
        call(buffer)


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


def test_a_sampler_of_the_users_sees_every_field_and_others_rows(job):
    class Widest(samplers.RandomSampler):
        def sample(self, storage, batch_size):
            return storage[:]["wide"].sum(1).topk(batch_size).indices, {}

    buffer, steps = ours_for(job, Widest()), Steps(random.Random(0), 1)
    other = ReplayBuffer(buffer.table)
    for count, newest in (10, 9), (30, 39), (0, None), (45, 84):
        other.extend(steps(count)) if count else other.empty()
        assert newest is None or buffer.sample(2)["x"].tolist() == [newest, newest - 1]


@pytest.mark.parametrize("through", ["state_dict", "dumps"])
def test_interleaved_episodes_and_settings_survive_saving(job, tmp_path, through):
    def make(beta, **options):
        sampler = trl.PrioritizedSliceSampler(PLACES, 0.5, beta, slice_len=2, end_key=("next", "done"))
        return ours_for(job, sampler, **options)

    saved, loaded = make(0.9, batch_size=400), make(0.1)
    saved.extend(Steps(random.Random(0), 2)(15))
    if through == "dumps":
        saved.dumps(tmp_path), loaded.loads(tmp_path)
    else:
        loaded.load_state_dict(saved.state_dict())
    got, wanted = loaded.sample(), saved.sample()
    assert (loaded.sampler.beta, loaded.write_count, got["agents"].shape) == (0.9, 30, (400, 3))
    assert {*got.keys(True)} == {*wanted.keys(True)}
    assert torch.equal(got["x"].view(-1, 2).unique(dim=0), wanted["x"].view(-1, 2).unique(dim=0))


def test_a_dump_that_lacks_a_file_is_not_loaded(job, tmp_path):
    theirs, ours = theirs_for(), ours_for(job, ndim=1)
    theirs.extend(Steps(random.Random(0), 1)(5)), theirs.dumps(tmp_path)
    (tmp_path / "storage/next/done.memmap").unlink()
    with pytest.raises(rlshm.Error, match="next lacks a file"):
        ours.loads(tmp_path)
    assert len(ours) == 0


def test_a_tensorclass_comes_back_as_one(job):
    @tensorclass
    class Step:
        x: torch.Tensor

    buffer = ours_for(job)
    buffer.extend(Step(x=torch.ones(5), batch_size=[5]))
    assert isinstance(buffer[0], Step) and buffer.sample(2).x.tolist() == [1, 1]


def test_compiled_code_writes_and_samples(job):
    buffer = ours_for(job, compilable=True, batch_size=2)

    @torch.compile(backend="eager")
    def cycle(values):
        buffer.extend(TensorDict({"x": values + 1}, [3]))
        return buffer.sample()["x"] * 2

    assert cycle(torch.ones(3)).tolist() == [4, 4] and len(pickle.loads(pickle.dumps(buffer))) == 3
