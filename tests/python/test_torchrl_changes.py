"""Changing rlshm.torchrl's rows in place, as TorchRL's own buffer does."""

import random

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as trl
from torchrl.data.replay_buffers.sample_units import Sequence
from torchrl_pairs import NAMES, PLACES, RUN_AS_THEY_ARE, Steps, assert_equal, theirs_for

import rlshm
from rlshm.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


def test_the_revision_moves_with_each_change_and_with_others_writes(job: rlshm.Job) -> None:
    buffer, steps = changeable(job), Steps(random.Random(0), 1)
    calls = [
        lambda: buffer.extend(steps(4)),
        lambda: buffer.set_at_("td_error", 2.0, 0),
        lambda: ReplayBuffer(buffer.table).extend(steps(4)),
        lambda: (buffer.empty(), buffer.extend(steps(8))),
    ]
    for revision, call in enumerate(calls, 1):
        call()
        assert [buffer.storage._mutation_revision for _ in range(2)] == [revision] * 2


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


def test_torchrls_cache_of_episodes_sees_another_clients_change_of_a_flag(job):
    buffer = ReplayBuffer(job.table("flags", 8, mutable=["next.done"], episode_end=()), ndim=1)
    buffer.extend(TensorDict({"obs": torch.arange(8), ("next", "done"): torch.arange(8) % 4 == 3}, [8]))

    def from_first_row():
        return Sequence(length=4).expand(torch.tensor([0]), {}, buffer.storage)[0].tolist()

    assert from_first_row() == [0, 1, 2, 3]
    job.table("flags").update([1], {"next": {"done": torch.tensor([True])}})
    assert from_first_row() == [0, 1, 1, 1]
