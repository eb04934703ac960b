"""`rlshm export` and `import`, against tensordict, TorchRL and safetensors themselves."""

import collections
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import refusal, run
from rows import assert_whole, assert_whole_slices, rows, tree_map
from tensordict import TensorDict
from torchrl import data as trl

import rlshm
import rlshm.torchrl


def as_tensordict(first, count, writer=1):
    return TensorDict(tree_map(torch.as_tensor, rows(writer, first, count)), [count])


def everything(job, name):
    table = rlshm.open(job.table(name).handle, framework="tensordict")
    return table.read(table.ids())


def interleaved(job, **options):
    table = job.table("replay", 100, **options)
    writer = table.writer(3)
    for step in range(0, 45, 5):
        writer.extend(tree_map(lambda *leaves: np.stack(leaves), *(rows(env, step, 5) for env in range(3))))
    return table


def test_tensordict_loads_a_table_and_any_key_stays_a_key(job, tmp_path):
    awkward = {
        "../a/b é\n": torch.ones(9, 2).bfloat16(),
        "..": {"": torch.ones(9, dtype=torch.int8)},
        "none": torch.ones(9, 0),
    }
    job.table("replay", 5).extend(as_tensordict(0, 9).to_dict() | awkward)
    assert run("export", "test", "replay", tmp_path / "out") == {"rows": 5}
    assert os.listdir(tmp_path) == ["out"]
    assert (TensorDict.load_memmap(tmp_path / "out") == everything(job, "replay")).all()
    assert run("import", "test", "copy", f"{tmp_path}/out/") == {"rows": 5}
    assert (everything(job, "copy") == everything(job, "replay")).all()
    assert "exists" in refusal("export", job.table("replay").handle, tmp_path / "out")


@pytest.mark.parametrize("format", ["tensordict", "torchrl"])
def test_a_round_trip_keeps_interleaved_streams_apart(job, tmp_path, format):
    table = interleaved(job, frame_stack={"payload": 2})
    run("export", table.handle, tmp_path / "out", "--format", format)
    run("import", "test", "copy", tmp_path / "out")
    found = [job.table(name).sample_slices(3000, 3) for name in ("replay", "copy")]
    assert_whole_slices(found[1])
    assert np.array_equal(*(np.unique(batch["payload"], axis=0) for batch in found)) and set(found[0]) == set(
        found[1]
    )


def test_torchrl_loads_an_export_and_its_slices_mix_no_streams(job, tmp_path):
    run("export", interleaved(job).handle, tmp_path / "out", "--format=torchrl")
    buffer = trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(100), sampler=trl.SliceSampler(slice_len=3, truncated_key=None)
    )
    buffer.loads(tmp_path / "out")
    assert len(buffer) == 100
    assert_whole_slices(tree_map(torch.Tensor.numpy, buffer.sample(3000).view(-1, 3).to_dict()))


def test_torchrl_loads_priorities_and_goes_on_writing(job, tmp_path):
    ours = rlshm.torchrl.ReplayBuffer(job.table("replay", 50, alpha=0.5))
    ours.extend(as_tensordict(0, 20).set("td_error", torch.arange(1, 21.0)))
    ours.dumps(tmp_path)
    ours.dumps(tmp_path)
    theirs = trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(50), sampler=trl.PrioritizedSampler(50, 0.5, 0.4)
    )
    theirs.loads(tmp_path)
    batch = theirs.sample(500)
    torch.testing.assert_close(batch["priority_weight"], (batch["next", "serial"] + 1.0) ** -0.2)
    theirs.extend(as_tensordict(20, 5))
    assert theirs[:]["next", "serial"].tolist() == list(range(25))
    with pytest.raises(rlshm.SchemaError, match="has rows"):
        ours.loads(tmp_path)
    ours.empty()
    ours.loads(tmp_path)
    assert np.allclose(ours.table.priorities(ours.table.ids()), np.arange(1, 21))


@pytest.fixture
def dumped(tmp_path):
    def dump(count):
        buffer = trl.TensorDictReplayBuffer(
            storage=trl.LazyTensorStorage(30), sampler=trl.PrioritizedSampler(30, 0.6, 0.4)
        )
        for first in range(0, count, 10):
            buffer.update_priority(
                buffer.extend(as_tensordict(first, 10)), torch.arange(first, first + 10) + 1.0
            )
        buffer.dumps(tmp_path / "dump")
        return tmp_path / "dump"

    return dump


@pytest.mark.parametrize("count", [20, 30, 70], ids=["filling", "full", "wrapped"])
def test_what_torchrl_wrote_is_imported_oldest_first(job, dumped, count):
    run("import", "test", "replay", dumped(count))
    table, first = job.table("replay", 30, alpha=0.6), max(count - 30, 0)
    assert (everything(job, "replay") == as_tensordict(first, count - first)).all()
    assert np.allclose(table.priorities(table.ids()), np.arange(first, count) + 1)


def test_two_batch_axes_need_the_time_axis_and_trajectory_ids_split_episodes(job, tmp_path):
    buffer = trl.TensorDictReplayBuffer(storage=trl.LazyTensorStorage(20, ndim=2))
    for first in (0, 6):
        buffer.extend(torch.stack([as_tensordict(first, 6, writer) for writer in (1, 2)]))
    buffer.dumps(tmp_path / "dump")
    assert "--time-axis" in refusal("import", "test", "replay", tmp_path / "dump")
    run("import", "test", "replay", tmp_path / "dump", "--time-axis=0")
    flat = torch.cat([as_tensordict(0, 5, writer) for writer in (1, 2)])
    flat.set(("collector", "traj_ids"), flat["writer"].long()).memmap(tmp_path / "flat")
    run("import", "test", "flat", tmp_path / "flat", "--capacity", "1e3")
    for name, rows_in_it in (("replay", 20), ("flat", 10)):
        assert len(job.table(name)) == rows_in_it
        assert_whole_slices(job.table(name).sample_slices(500, 3))


@pytest.mark.parametrize("harm", ["missing", "short"])
def test_each_missing_or_short_file_is_named_and_nothing_is_made(service, dumped, harm):
    folder = dumped(70)
    files = [
        path
        for path in folder.rglob("*.*")
        if path.name not in ("prefetch.pkl", "buffer_metadata.json", "mintree.memmap")
    ]
    assert len(files) == 11
    for path in files:
        content = path.read_bytes()
        path.unlink() if harm == "missing" else path.write_bytes(content[:-1])
        assert str(path) in refusal("import", "test", "replay", folder)
        path.write_bytes(content)
    assert rlshm.jobs() == []


def test_other_imports_that_cannot_work_say_why(job, dumped, tmp_path):
    folder = dumped(20)
    job.table("other", 100).append({"x": 1})
    TensorDict({"x": torch.ones(2), "note\x1b": "text"}, [2]).memmap(tmp_path / "text")
    for arguments, words in [
        (("other", folder), "there is no field"),
        (("new", folder, "--capacity=19"), "would hold only 19"),
        (("new", folder, "--capacity=1M"), "number of rows"),
        (("new", folder / "storage"), "the folder above"),
        (("new", folder / "writer/metadata.json"), "neither a folder nor a safetensors file"),
        (("new", tmp_path / "text"), "NonTensorData"),
        (("new", tmp_path / "absent"), "absent is missing"),
    ]:
        assert words in refusal("import", "test", *arguments)
    assert [(resource["name"], resource["rows"]) for resource in job.status()["things"]] == [("other", 1)]


def test_a_table_is_exported_while_writers_overwrite_it(job, remote, tmp_path):
    table = job.table("replay", 20_000)
    table.extend(rows(1, 0, 20_000, 512))
    remote(table=table).start("while True: table.extend(rows(2, 0, 70, 512)); time.sleep(0.001)")
    count = run("export", table.handle, tmp_path / "out")["rows"]
    found = tree_map(torch.Tensor.numpy, TensorDict.load_memmap(tmp_path / "out").to_dict())
    assert len(found["writer"]) == count > 0
    assert_whole(found)


def test_weights_go_both_ways_as_safetensors(job, tmp_path):
    types = [
        torch.bool,
        torch.int8,
        torch.uint16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float32,
        torch.float64,
    ]
    state = {str(dtype): torch.arange(3).to(dtype) for dtype in types} | {
        "scalar": torch.tensor(2),
        "empty": torch.ones(0, 2),
    }

    def assert_equal(got, wanted):
        assert {k: (v.dtype, v.shape, v.double().tolist()) for k, v in got.items()} == {
            k: (v.dtype, v.shape, v.double().tolist()) for k, v in wanted.items()
        }

    job.weights("policy").publish(state | {"tied": [{"x": state["scalar"]}]})
    assert run("export", "test", "policy", tmp_path / "ours") == {"arrays": 10}
    assert_equal(safetensors.torch.load_file(tmp_path / "ours"), state | {"tied.0.x": state["scalar"]})
    safetensors.torch.save_file(state, tmp_path / "theirs", {"format": "pt"})
    run("import", "test", "policy", tmp_path / "theirs")
    assert_equal(rlshm.open(job.weights("policy").handle, framework="torch").view(), state)

    content = (tmp_path / "theirs").read_bytes()
    for size in (0, 20, len(content) - 1):
        (tmp_path / "theirs").write_bytes(content[:size])
        assert f"{tmp_path}/theirs is too short" in refusal("import", "test", "policy", tmp_path / "theirs")
    job.weights("policy").publish({"step": 3})
    assert "step is a plain value" in refusal("export", "test", "policy", tmp_path / "more")
    assert sorted(os.listdir(tmp_path)) == ["ours", "theirs"]


@pytest.mark.parametrize("format", ["tensordict", "torchrl"])
def test_the_file_that_keeps_episodes_apart_is_missed(job, tmp_path, format):
    run("export", interleaved(job).handle, tmp_path / "out", "--format", format)
    next(tmp_path.rglob("rlshm-episodes")).unlink()
    assert "rlshm-episodes" in refusal("import", job.name, "copy", tmp_path / "out")


@pytest.mark.parametrize(
    "label", [{"collector": {"traj_ids": np.zeros((2, 10), int)}}, {}], ids=["same", "none"]
)
def test_torchrl_tells_two_writers_apart_whatever_their_trajectory_ids(job, tmp_path, label):
    table = job.table("replay", 20)
    table.writer(2).extend({"x": np.arange(20).reshape(2, 10), "done": np.zeros((2, 10), bool)} | label)
    run("export", table.handle, tmp_path / "out", "--format", "torchrl")
    buffer = trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(20), sampler=trl.SliceSampler(slice_len=4)
    )
    buffer.loads(tmp_path / "out")
    slices = buffer.sample(2000)["x"].reshape(-1, 4)
    assert (slices[:, 0] // 10 == slices[:, -1] // 10).all()


def test_an_import_waits_for_no_sampler_and_ends_its_last_episode(job, tmp_path):
    table = job.table("replay", 2000)
    table.extend({"reward": np.ones(2000), "terminated": np.zeros(2000, bool)})
    run("export", table.handle, tmp_path / "out")
    copy = job.table("copy", 2000, samples_per_insert=4, min_size=10)
    run("import", copy.handle, tmp_path / "out")
    copy.append({"reward": 1.0, "terminated": True}, timeout=0)
    copy.set_limits(samples_per_insert=None)
    assert sum(len(batch.ids) for batch in copy.epoch(500, n_step=3)) == 2000


@pytest.mark.parametrize("name", ["done", "terminals", "timeouts", "is_last", ("next", "truncations")])
def test_an_import_ends_episodes_at_each_field_that_a_table_knows(job, tmp_path, name):
    steps = TensorDict({"step": torch.arange(30), name: torch.arange(30) % 3 == 2}, [30])
    steps.memmap(tmp_path / "steps")
    run("import", "test", "replay", tmp_path / "steps")
    assert set(job.table("replay").sample_slices(200, 3)["step"][:, 0] % 3) == {0}


def test_the_default_export_keeps_alpha_and_the_priorities(job, tmp_path):
    table = interleaved(job, alpha=0.7)
    table.update_priorities(table.ids(), everything(job, "replay")["payload"][:, 0])
    run("export", table.handle, tmp_path / "out")
    assert (TensorDict.load_memmap(tmp_path / "out") == everything(job, "replay")).all()
    run("import", "test", "copy", tmp_path / "out")
    copy = job.table("copy")
    assert copy.alpha == 0.7
    assert np.allclose(copy.priorities(copy.ids()), everything(job, "copy")["payload"][:, 0], rtol=1e-5)
    np.full(100, np.nan).tofile(tmp_path / "out/rlshm-priorities")
    assert "nan at 0, which is no priority" in refusal("import", "test", "more", tmp_path / "out")
    os.truncate(tmp_path / "out/rlshm-priorities", 799)
    assert "rlshm-priorities is too short" in refusal("import", "test", "more", tmp_path / "out")


def test_a_folder_that_was_written_over_with_fewer_rows_is_imported(job, tmp_path):
    for count in (9, 5):
        TensorDict({"x": torch.arange(count)}, [count]).memmap(tmp_path)
    run("import", "test", "replay", tmp_path)
    assert everything(job, "replay")["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "tree",
    [
        {"a.b": {"w": torch.ones(2), 3: [torch.ones(1).half(), ()]}, "lr": np.float32(0.5), "none": {}},
        [collections.namedtuple("Pair", "x y")(torch.arange(2), (torch.zeros(0),))],
        TensorDict({"a": {"b": torch.ones(2, 3)}}, [2]),
    ],
    ids=["dicts", "sequences", "tensordict"],
)
def test_nested_weights_come_back_as_they_were(job, tmp_path, tree):
    job.weights("policy").publish(tree)
    run("export", "test", "policy", tmp_path / "out")
    run("import", "test", "copy", tmp_path / "out")
    framework = "tensordict" if isinstance(tree, TensorDict) else "torch"
    views = [
        rlshm.open(job.weights(name).handle, framework=framework).get()[0] for name in ("policy", "copy")
    ]
    assert repr(views[0]) == repr(views[1])
    job.weights("copy").pull(tree)


def test_an_outline_that_is_stale_is_ignored_and_a_damaged_one_refused(job, tmp_path):
    job.weights("policy").publish({"a": {"b": np.ones(1), "c": np.ones(1)}})
    run("export", "test", "policy", tmp_path / "out")
    with safetensors.safe_open(tmp_path / "out", "pt") as file:
        metadata = file.metadata()
    edited = {"a.b": torch.ones(1), "other": torch.ones(1)}
    safetensors.torch.save_file(edited, tmp_path / "edited", metadata)
    run("import", "test", "copy", tmp_path / "edited")
    assert set(job.weights("copy").view()) == set(edited)
    for outline in ("{", '{"kind": "dict"}', '{"kind": "list", "children": [7]}'):
        safetensors.torch.save_file(edited, tmp_path / "edited", {"rlshm_tree": outline})
        assert "is damaged" in refusal("import", "test", "copy", tmp_path / "edited")


def test_compressed_and_mutable_fields_are_exported(job, tmp_path):
    table = job.table("replay", 9, compress="x", mutable="y")
    table.update(table.extend({"x": np.ones((3, 99)), "y": np.zeros(3)}), {"y": [1, 2, 3]})
    run("export", "test", "replay", tmp_path / "out")
    run("import", "test", "copy", tmp_path / "out")
    assert everything(job, "copy")["y"].tolist() == [1, 2, 3] and everything(job, "copy")["x"].sum() == 297


def test_fields_with_the_names_that_torchrl_uses_are_not_lost(job, tmp_path):
    job.table("indexed", 10).extend({"index": np.arange(6) * 7})
    run("export", job.name, "indexed", tmp_path / "indexed", "--format", "torchrl")
    run("import", job.name, "back", tmp_path / "indexed")
    assert everything(job, "back")["index"].tolist() == [0, 7, 14, 21, 28, 35]
    job.table("named", 10).extend({"episode": list("aabb"), "done": np.arange(4) % 2 == 1})
    assert "field episode" in refusal("export", job.name, "named", tmp_path / "named", "--format", "torchrl")
    assert not (tmp_path / "named").exists()
