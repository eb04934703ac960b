"""Text, bytes and ragged fields through `rlshm export`, `rlshm import` and rlshm.datasets."""

import json
import tracemalloc
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from chats import as_columns, assert_chats, chat
from processes import command
from tensordict import TensorDict
from torchrl import data as trl

import rlshm
from rlshm import datasets
from rlshm.datasets import _source


@pytest.fixture
def table(job: rlshm.Job) -> rlshm.Table:
    made = job.table("chats", 400, ragged=["seq"], compress=["prompt"], alpha=0.5)
    made.extend(as_columns([chat(n) for n in range(300)]), priority=np.arange(300) + 1)
    return made


def run(*arguments: Any) -> None:
    ended = command(*arguments)
    assert (ended.returncode, ended.stderr) == (0, "")


def assert_is_copy(copy: rlshm.Table, table: rlshm.Table) -> None:
    assert copy.fields == table.fields and copy[:]["n"].tolist() == list(range(300))
    assert_chats(copy[:])
    assert np.allclose(copy.priorities([0, 299]), [1, 300], rtol=1e-4)
    assert copy.options["ragged"] == ["seq.tokens", "seq.boxes"]
    assert (copy.sample_slices(50, 5)["n"][:, 0] % 5 == 0).all()


def assert_padded(rows: Any) -> None:
    for row in rows:
        wanted, prompt, boxes = chat(int(row["n"])), row["prompt"], row["seq", "boxes"]
        assert prompt["values"][: prompt["lengths"]].numpy().tobytes().decode() == wanted["prompt"]
        assert np.array_equal(boxes["values"][: boxes["lengths"]], wanted["seq"]["boxes"])
        assert not boxes["values"][boxes["lengths"] :].any()


@pytest.mark.parametrize("form", ["tensordict", "torchrl"])
def test_the_command_exports_what_tensordict_and_torchrl_read_and_imports_it(
    job: rlshm.Job, table: rlshm.Table, tmp_path: Path, form: str
) -> None:
    run("export", table.handle, tmp_path / "out", "--format", form)
    run("import", "test", "copy", tmp_path / "out")
    assert_is_copy(job.table("copy"), table)
    run("import", "test", "chats", tmp_path / "out")
    assert_chats(table[:])
    if form == "tensordict":
        assert_padded(TensorDict.load_memmap(tmp_path / "out"))
    else:
        buffer = trl.TensorDictPrioritizedReplayBuffer(
            alpha=0.5, beta=0.4, storage=trl.LazyMemmapStorage(400)
        )
        buffer.loads(tmp_path / "out")
        assert_padded(buffer.sample(20))


def test_values_that_are_all_empty(job: rlshm.Job, tmp_path: Path) -> None:
    table = job.table("t", 5, ragged="x", like={"text": "", "x": np.zeros((0, 2), "i2")})
    table.extend({"text": ["", ""], "x": [[], []]})
    run("export", table.handle, tmp_path / "out")
    datasets.save(table, tmp_path / "out.npz")
    run("import", "test", "imported", tmp_path / "out")
    for copy in job.table("imported"), datasets.load(job, "loaded", tmp_path / "out.npz"):
        assert copy.fields == table.fields and copy[:]["text"] == ["", ""]


@pytest.mark.parametrize("harm", ["long", "negative", "form", "missing"])
def test_a_damaged_folder_is_refused_by_name(
    job: rlshm.Job, table: rlshm.Table, tmp_path: Path, harm: str
) -> None:
    run("export", table.handle, out := tmp_path / "out")
    if harm in ("long", "negative"):
        np.full(300, 10**9 if harm == "long" else -1).tofile(out / "prompt/lengths.memmap")
    elif harm == "form":
        (out / "meta.json").write_text((out / "meta.json").read_text().replace('"text"', '"poem"'))
    else:
        meta = json.loads((out / "prompt/meta.json").read_text())
        del meta["lengths"]
        (out / "prompt/meta.json").write_text(json.dumps(meta))
    ended = command("import", "test", "copy", out)
    assert ended.returncode == 1 and "out/prompt " in ended.stderr
    assert [each["name"] for each in job.status()["things"]] == ["chats"]


@pytest.mark.parametrize("compress", [False, True])
def test_an_npz_has_the_values_end_to_end(
    job: rlshm.Job, table: rlshm.Table, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, compress: bool
) -> None:
    monkeypatch.setattr(_source, "PIECE_BYTES", 20_000)
    path = tmp_path / "out.npz"
    assert datasets.save(table, path, compress=compress) == 300
    with np.load(path) as arrays:
        tokens = np.split(arrays["seq/tokens/values"], np.cumsum(arrays["seq/tokens/lengths"])[:-1])
    assert all(np.array_equal(value, chat(n)["seq"]["tokens"]) for n, value in enumerate(tokens))
    assert_is_copy(datasets.load(job, "copy", path), table)
    assert_chats(datasets.load(job, "chats", path, exists="append")[:])
    some = datasets.load(job, "some", path, fields=["prompt", "seq.boxes"])
    assert list(some.fields) == ["prompt", "seq.boxes"] and some[7]["prompt"] == chat(7)["prompt"]
    datasets.save(table, path, fields=["blob"])
    assert datasets.load(job, "blobs", path)[:]["blob"] == table[:]["blob"]


def test_an_npz_keeps_odd_text_types_and_trees(job: rlshm.Job, tmp_path: Path) -> None:
    row = ("\udc80\0", {"x": np.ones(3, ml_dtypes.bfloat16)})
    table = job.table("t", 5, ragged=["[1].x"], like=row)
    table.append(row)
    datasets.save(table, tmp_path / "out.npz")
    assert repr(datasets.load(job, "copy", tmp_path / "out.npz")[:]) == repr(table[:])


def test_lengths_that_do_not_fit_the_values_are_named(
    job: rlshm.Job, table: rlshm.Table, tmp_path: Path
) -> None:
    datasets.save(table, tmp_path / "out.npz")
    with zipfile.ZipFile(tmp_path / "out.npz") as whole, zipfile.ZipFile(tmp_path / "bad.npz", "w") as bad:
        bad.comment = whole.comment
        for name in whole.namelist():
            bad.writestr(name, whole.read(name.replace("blob/lengths", "prompt/lengths")))
    with pytest.raises(rlshm.Corrupt, match="array blob/lengths does not add up"):
        datasets.load(job, "copy", tmp_path / "bad.npz")


def test_large_values_are_saved_and_loaded_in_bounded_memory(job: rlshm.Job, tmp_path: Path) -> None:
    table = job.table("t", 200, compress="blob")
    table.extend({"blob": [bytes(1 << 20)] * 200})
    tracemalloc.start()
    try:
        datasets.save(table, tmp_path / "out.npz")
        assert len(datasets.load(job, "copy", tmp_path / "out.npz", compress="blob")) == 200
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
