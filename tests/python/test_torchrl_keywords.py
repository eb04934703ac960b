"""Each name and keyword of TorchRL's buffer is followed by rlshm.torchrl, or refused."""

import inspect
import pickle
import random
import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as trl
from torchrl.data.replay_buffers import sample_units
from torchrl_pairs import (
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


# What the base class does with these needs nothing but the calls that are compared or refused here.
INHERITED = """
    append_transform as_dataset batch_size can_sample client dim_extend dump export initialized
    insert_transform is_alive load mark_update next read_all_in_order register_load_hook
    register_save_hook sampler save service_backend set_rng shutdown start stats storage synchronize
    transform write_count writer
"""


def test_every_public_name_of_the_original_is_overridden_or_known_to_hold():
    public = {name for name in dir(trl.TensorDictReplayBuffer) if not name.startswith("_")}
    overridden = {name for kind in ReplayBuffer.__mro__ if "rlshm" in kind.__module__ for name in vars(kind)}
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
    ("options", "name"), [({"storage": trl.LazyTensorStorage(3)}, "storage="), ({}, "ListStorage")]
)
def test_a_call_that_was_written_for_torchrl_is_refused_by_name(options, name):
    with pytest.raises(rlshm.SchemaError, match=f"{name} is refused: pass a table"):
        rlshm.torchrl.ReplayBuffer(batch_size=2, **options)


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
        (lambda buffer: buffer.storage._storage, "_storage is refused"),
        (
            lambda buffer: (buffer.set_sampler(trl.SliceSampler(slice_len=2)), buffer.sampler._cache),
            "_cache is refused",
        ),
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


def test_a_prioritized_buffer_has_the_names_of_torchrls(job: rlshm.Job) -> None:
    buffer = ours_for(job, trl.PrioritizedSampler(PLACES, 0.7, 0.5))
    assert [
        name
        for name in dir(trl.TensorDictPrioritizedReplayBuffer)
        if name not in dir(buffer) and name[0] != "_"
    ] == []
    buffer.update_priority(buffer.extend(Steps(random.Random(0), 1)(5))[2], 7)
    assert [round(float(each)) for each in buffer.prioritized_sampler._max_priority] == [7, 2]
    assert not hasattr(ours_for(job), "prioritized_sampler")


def test_rows_lose_their_gradients_with_a_warning(job: rlshm.Job) -> None:
    buffer, data = ours_for(job), TensorDict({"next": {"x": torch.ones(3, requires_grad=True)}}, [3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.extend(data.detach()), buffer.extend(data.detach())
    with pytest.warns(UserWarning, match="without their gradients"):
        buffer.extend(data)
    assert len(buffer) == 9 and not buffer.sample(2).requires_grad


def test_compiled_code_writes_and_samples(job):
    buffer = ours_for(job, compilable=True, batch_size=2)

    @torch.compile(backend="eager")
    def cycle(values):
        buffer.extend(TensorDict({"x": values + 1}, [3]))
        return buffer.sample()["x"] * 2

    assert cycle(torch.ones(3)).tolist() == [4, 4] and len(pickle.loads(pickle.dumps(buffer))) == 3
