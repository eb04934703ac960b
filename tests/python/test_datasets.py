"""rlshm.datasets and `rlshm import`, with files that NumPy, h5py and Pillow write."""

import io
import json
import os
import sys
import tracemalloc
import zipfile
from collections import namedtuple

import h5py
import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from processes import command, eventually
from rows import assert_whole, assert_whole_slices, rows, tree_map

import rlshm
from rlshm import datasets
from rlshm.datasets import _source


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(_source, "PIECE_BYTES", 200)


def everything(table):
    return table.read(table.ids())


def assert_nothing_is_left(job):
    assert [each["name"] for each in job.status()["things"] if each["kind"] != "store"] == []
    assert job.keys() == []


def d4rl(count=20):
    """Episodes end by termination at row 4, and by a time limit at row 12."""
    step = np.arange(count)
    return {
        "observations": np.stack([step, -step], 1).astype(np.float32),
        "next_observations": np.stack([step + 0.5, -step], 1).astype(np.float32),
        "actions": np.zeros((count, 1), np.float32),
        "rewards": np.ones((count, 1), np.float32),
        "terminals": step == 4,
        "timeouts": step == 12,
        "infos/qpos": np.stack([step] * 3, 1).astype(">f8"),
    }


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options if np.ndim(array) else {})
    return path


def write(path, arrays, form):
    if form.startswith("hdf5"):
        return write_hdf5(path / "data.hdf5", arrays, compression="gzip" if form == "hdf5-gzip" else None)
    (np.savez if form == "npz" else np.savez_compressed)(path / "data.npz", **arrays)
    return path / "data.npz"


every_form = pytest.mark.parametrize("form", ["npz", "npz-deflated", "hdf5", "hdf5-gzip"])


def episode(number, steps, ending="terminations"):
    """The arrays of one Minari episode, whose observations count up from 100 times its number."""
    seen = 100.0 * number + np.arange(steps + 1)
    flags = {
        name: (np.arange(steps) == steps - 1) & (name == ending) for name in ("terminations", "truncations")
    }
    arrays = {"observations": seen, "actions": np.arange(steps), "rewards": np.ones(steps, int), **flags}
    return {f"episode_{number}/{name}": array for name, array in (arrays | {"infos/seen": seen}).items()}


def write_minari(folder, arrays):
    (folder / "data").mkdir()
    write_hdf5(folder / "data" / "main_data.hdf5", arrays, chunks=True)
    return folder


def slice_starts(table, field, length):
    return sorted(set(table.sample_slices(2000, length)[field].reshape(2000, -1)[:, 0].tolist()))


@every_form
def test_steps_load_with_their_episodes_and_returns(job, tmp_path, small_pieces, form):
    extras = {"gamma": 0.99} if "npz" in form else {"metadata/algorithm": "SAC", "metadata/fc0": np.ones(7)}
    table = datasets.load(job, "offline", write(tmp_path, d4rl() | extras, form))
    batch = everything(table)
    assert table.capacity == 20 and set(batch) == {name.split("/")[0] for name in d4rl()}
    assert np.array_equal(batch["infos"]["qpos"], d4rl()["infos/qpos"])
    assert batch["rewards"].shape == ((20, 1) if "npz" in form else (20,))
    assert slice_starts(table, "observations", 5) == [0, 5, 6, 7, 8, 13, 14, 15]
    batch = table.sample(500, n_step=3, gamma=0.5)
    found = {
        int(seen[0]): (reward.item(), discount.item(), after[0].item())
        for seen, reward, discount, after in zip(
            batch["observations"], batch["rewards"], batch.discounts, batch["next_observations"], strict=True
        )
    }
    assert [found[row] for row in (0, 3, 11, 19)] == [
        (1.75, 0.125, 2.5),
        (1.5, 0, 4.5),
        (1.5, 0.25, 12.5),
        (1, 0.5, 19.5),
    ]
    assert table.limits()["min_size"] is None
    job.remove("offline")
    assert_nothing_is_left(job)


@pytest.mark.parametrize("form", ["npz-deflated", "hdf5"])
def test_time_limits_and_next_observations_are_worked_out(job, tmp_path, small_pieces, form):
    arrays = {name: array for name, array in d4rl().items() if name not in ("timeouts", "next_observations")}
    path = write(tmp_path, arrays, form)
    timed = everything(datasets.load(job, "timed", path, max_episode_steps=5))
    assert np.flatnonzero(timed["timeouts"]).tolist() == [9, 14, 19]
    batch = everything(datasets.load(job, "next", path, max_episode_steps=6, add_next=True))
    seen = batch["observations"][:, 0]
    assert seen.tolist() == [row for row in range(19) if row not in (10, 16)]
    assert np.array_equal(batch["next_observations"][:, 0], seen + (seen != 4))
    assert seen[batch["timeouts"]].tolist() == [9, 15, 18]
    with pytest.raises(rlshm.SchemaError, match="give max_episode_steps="):
        datasets.load(job, "unknown", path, add_next=True)


def test_minari_episodes_become_transitions(job, tmp_path):
    endings = ["terminations", "truncations", None] * 4
    arrays = {name: array for n, how in enumerate(endings) for name, array in episode(n, 3, how).items()}
    arrays["episode_7/rewards"] = np.full(3, 0.5)
    table = datasets.load(job, "offline", write_minari(tmp_path, arrays))
    batch = everything(table)
    assert batch["observations"].tolist() == [100 * n + step for n in range(12) for step in range(3)]
    assert np.array_equal(batch["next_observations"], batch["observations"] + 1) and "infos" not in batch
    assert batch["rewards"].sum() == 34.5
    assert slice_starts(table, "observations", 3) == list(range(0, 1200, 100))
    batch = table.sample(2000, n_step=5, gamma=0.5)
    discounts = dict(zip(batch["observations"], batch.discounts, strict=True))
    assert [discounts[seen] for seen in (1, 101, 201)] == [0, 0.25, 0.25]
    chosen = everything(datasets.load(job, "infos", tmp_path, fields=["infos.seen", "next_infos"]))
    assert set(chosen) == {"infos", "next_infos"}
    assert np.array_equal(chosen["next_infos"]["seen"], chosen["infos"]["seen"] + 1)


def test_minari_tuples_and_pictures_are_decoded_and_text_is_named(job, tmp_path):
    files = [io.BytesIO() for _ in range(4)]
    for file, noise in zip(files, [1, 50, 100, 200], strict=True):
        Image.fromarray(np.random.randint(noise, size=(32, 40, 3), dtype=np.uint8)).save(file, "JPEG")
    arrays = episode(0, 3)
    arrays["episode_0/actions/_index_0"] = arrays["episode_0/actions/_index_1"] = arrays.pop(
        "episode_0/actions"
    )
    del arrays["episode_0/observations"]
    with h5py.File(write_hdf5(tmp_path / "a.hdf5", arrays), "a") as file:
        encoded = [np.frombuffer(each.getvalue(), np.uint8) for each in files]
        file.create_dataset("episode_0/observations/image", data=encoded, dtype=h5py.vlen_dtype(np.uint8))
        file["episode_0/observations/mission"] = ["go"] * 4
    with pytest.raises(rlshm.SchemaError, match="array episode_0/observations/mission holds text"):
        datasets.load(job, "offline", tmp_path / "a.hdf5")
    fields = ["actions", "observations.image", "next_observations.image"]
    batch = everything(datasets.load(job, "offline", tmp_path / "a.hdf5", fields=fields))
    pictures = np.stack([Image.open(file) for file in files])
    assert np.array_equal(batch["observations"]["image"], pictures[:-1])
    assert np.array_equal(batch["next_observations"]["image"], pictures[1:])
    assert isinstance(batch["actions"], tuple) and batch["actions"][1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "array", "text"),
    [
        ("observations", np.zeros(3), "episode_1/observations has 3 rows, and an episode of 3 steps needs 4"),
        ("actions", np.zeros(2), "episode_1/actions has 2 rows"),
        ("actions", np.zeros((3, 2)), r"episode_1/actions has rows of shape \(2,\)"),
        ("rewards", None, "episode_1/rewards is missing"),
        ("extra", np.zeros(3), "extra is in only one of episode_0 and episode_1"),
    ],
)
def test_a_wrong_minari_episode_is_named(job, tmp_path, name, array, text):
    arrays = episode(0, 3) | episode(1, 3) | {f"episode_1/{name}": array}
    with pytest.raises(rlshm.SchemaError, match=text):
        datasets.load(
            job, "offline", write_minari(tmp_path, {k: v for k, v in arrays.items() if v is not None})
        )
    assert_nothing_is_left(job)


@every_form
def test_arrays_that_differ_in_length_are_named(job, tmp_path, form):
    with pytest.raises(rlshm.SchemaError, match=r"data\.\w+: array actions has 19 rows, and \S+ has 20"):
        datasets.load(job, "offline", write(tmp_path, d4rl() | {"actions": np.zeros(19)}, form))
    assert_nothing_is_left(job)


def noise():
    return {name: np.random.default_rng(0).random((20_000, 2)) for name in ("a", "b", "c")}


@every_form
def test_a_file_that_is_cut_short_names_the_array(job, tmp_path, form):
    path = write(tmp_path, noise(), form)
    size = path.stat().st_size
    for share, name in [(0.9, "c"), (0.5, "b"), (0.2, "a")]:
        os.truncate(path, int(size * share))
        with pytest.raises(
            rlshm.Corrupt, match=rf"array [{name}-c]\b" if "hdf5" in form else f"in array {name}"
        ):
            datasets.load(job, "offline", path)
    for length in (2000, 100, 33, 9):
        os.truncate(path, length)
        with pytest.raises(rlshm.Corrupt, match="cut short"):
            datasets.load(job, "offline", path)
    assert_nothing_is_left(job)


@pytest.mark.parametrize("form", ["npz", "npz-deflated", "hdf5-gzip"])
def test_damage_late_in_a_file_changes_nothing(job, tmp_path, monkeypatch, form):
    monkeypatch.setattr(_source, "PIECE_BYTES", 50_000)
    path = write(tmp_path, noise(), form)
    with path.open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(bytes(100))
    with pytest.raises(rlshm.Corrupt, match="array c is damaged"):
        datasets.load(job, "offline", path)
    assert_nothing_is_left(job)
    table = job.table("offline", 20_000)
    with pytest.raises(rlshm.Corrupt, match="array c is damaged"):
        datasets.load(job, "offline", path)
    assert table.rows_written == 0


def test_an_array_that_the_index_has_lost_is_missed(job, tmp_path):
    path = write(tmp_path, d4rl(), "npz")
    path.write_bytes(b"actions.npz".join(path.read_bytes().rsplit(b"actions.npy", 1)))
    with pytest.raises(rlshm.Corrupt, match="lacks array actions"):
        datasets.load(job, "offline", path)


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_wrong_files_are_refused_and_nothing_is_unpickled(job, tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=np.ones(3), infos={"a": LeavesATrace(tmp_path / "unpickled")})
    with pytest.raises(rlshm.SchemaError, match="array infos holds text or Python objects"):
        datasets.load(job, "offline", path)
    with pytest.raises(rlshm.SchemaError, match="fields= names y, which the file does not have"):
        datasets.load(job, "offline", path, fields=["x", "y"])
    with pytest.raises(rlshm.SchemaError, match="3 rows, and the table would hold only 2"):
        datasets.load(job, "offline", path, 2, fields=["x"])
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "short.npz", "w") as short:
        short.writestr("x.npy", whole.read("x.npy")[:-1])
    with pytest.raises(rlshm.Corrupt, match=r"array x .* 23 bytes of 24"):
        datasets.load(job, "offline", tmp_path / "short.npz")
    with pytest.raises(rlshm.SchemaError, match=r"neither an \.npz nor HDF5"):
        datasets.load(job, "offline", __file__)
    with pytest.raises(rlshm.SchemaError, match="only hdf5 is read"):
        datasets.load(job, "offline", tmp_path)
    assert_nothing_is_left(job)
    assert len(datasets.load(job, "offline", path, fields=["x"])) == 3
    assert not (tmp_path / "unpickled").exists()


def test_a_compressed_file_is_loaded_and_saved_in_bounded_memory(job, tmp_path, capsys):
    frames = np.broadcast_to((np.arange(1600) % 251).astype(np.uint8)[:, None], (1600, 100_000))
    np.savez_compressed(tmp_path / "a.npz", frames=frames, turned=np.arange(4800).reshape(3, 1600).T)
    tracemalloc.start()
    table = datasets.load(job, "offline", tmp_path / "a.npz", progress=True)
    datasets.save(table, tmp_path / "b.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 2
    last = table.read([1599])
    assert (last["frames"] == 1599 % 251).all() and last["turned"].tolist() == [[1599, 3199, 4799]]
    assert "load offline: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("compress", [False, True])
def test_a_round_trip_keeps_streams_apart_and_the_priorities(job, tmp_path, small_pieces, compress):
    table = job.table("replay", 100, alpha=0.7)
    writer = table.writer(3)
    for step in range(0, 45, 5):
        writer.extend(tree_map(lambda *leaves: np.stack(leaves), *(rows(env, step, 5) for env in range(3))))
    table.update_priorities(table.ids(), everything(table)["payload"][:, 0])
    assert datasets.save(table, tmp_path / "out.npz", compress=compress) == 100
    assert os.listdir(tmp_path) == ["out.npz"]
    with np.load(tmp_path / "out.npz") as saved:
        assert sorted(saved["next/serial"]) == sorted(everything(table)["next"]["serial"])
    copy = datasets.load(job, "copy", tmp_path / "out.npz")
    assert copy.alpha == 0.7
    assert np.allclose(copy.priorities(copy.ids()), everything(copy)["payload"][:, 0], rtol=1e-5)
    assert_whole_slices(copy.sample_slices(3000, 3))
    for each in (table, copy):
        each.update_priorities(each.ids(), 1)
    assert slice_starts(copy, "payload", 3) == slice_starts(table, "payload", 3)


def test_a_round_trip_keeps_any_tree_and_ends_that_no_field_shows(job, tmp_path):
    table = rlshm.attach("test").table("replay", 10, episode_end=())
    for first in (0, 3):
        step = np.arange(first, first + 3)
        pair = namedtuple("Pair", "a b")(step.astype(ml_dtypes.bfloat16), step.astype(ml_dtypes.float8_e5m2))
        table.extend({"step": step, "../a/b": pair, "..": {7: (np.ones((3, 0)),)}})
        table.end_episode()
    datasets.save(table, tmp_path / "out.npz")
    assert not any(".." in name.split("/") for name in zipfile.ZipFile(tmp_path / "out.npz").namelist())
    copy = datasets.load(job, "copy", tmp_path / "out.npz")
    assert repr(everything(copy)) == repr(everything(table))
    assert slice_starts(copy, "step", 3) == [0, 3]
    datasets.save(table, tmp_path / "out.npz", fields=["step"])
    assert list(everything(datasets.load(job, "part", tmp_path / "out.npz"))) == ["step"]


def test_a_round_trip_keeps_what_the_fields_mean(job, tmp_path):
    named = {"terminated": "fell", "truncated": None, "next_fields": ["after"]}
    table, step = job.table("replay", 10, **named), np.arange(6)
    table.extend({"seen": step, "after": step + 1, "reward": np.ones(6), "fell": step % 3 == 2})
    datasets.save(table, tmp_path / "out.npz")
    copy = datasets.load(job, "copy", tmp_path / "out.npz")
    batch = copy.sample(100, n_step=4)
    assert np.array_equal(batch["after"], batch["seen"] // 3 * 3 + 3) and not batch.discounts.any()
    assert slice_starts(datasets.load(job, "part", tmp_path / "out.npz", fields=["seen"]), "seen", 3) == [
        0,
        3,
    ]


def test_saving_beside_a_writer_gives_whole_rows(job, tmp_path, remote):
    table = job.table("replay", 50_000)
    table.extend(rows(1, 0, 50_000))
    writer = remote(table=table)
    writer.start(
        "import time\nfor n in range(50_000, 90_000, 20):\n table.extend(rows(1, n, 20))\n time.sleep(1e-4)"
    )
    eventually(lambda: table.rows_written > 50_000)
    count = datasets.save(table, tmp_path / "out.npz")
    copy = datasets.load(job, "copy", tmp_path / "out.npz")
    assert 0 < len(copy) == count
    assert_whole(everything(copy))
    assert_whole_slices(copy.sample_slices(1000, 4))


def test_a_table_that_exists_is_kept_or_appended_to_past_its_rate_limit(job, tmp_path):
    path = write(tmp_path, d4rl(), "npz")
    table = datasets.load(job, "offline", path, 100, min_size=3, samples_per_insert=2, tolerance=4)
    assert table.limits() == {"min_size": 3, "samples_per_insert": 2, "tolerance": 4}
    with pytest.raises(rlshm.SchemaError, match="has rows already"):
        datasets.load(job, "offline", path)
    assert len(datasets.load(job, "offline", path, exists="keep")) == 20
    assert len(datasets.load(job, "offline", path, exists="append")) == 40
    table.set_limits(samples_per_insert=None, tolerance=None)
    assert slice_starts(table, "observations", 8) == [5]


STALLED_LOAD = """
import time
from rlshm.datasets import _load, _source, load
_source.PIECE_BYTES, write = 200, _load._write_piece
_load._write_piece = lambda *piece: (write(*piece), time.sleep(100))
load(job, "offline", path)
"""


@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_killed_load_gives_no_samples_and_is_done_again(job, tmp_path, remote, is_made_first):
    if is_made_first:
        job.table("offline", 50, min_size=2)
    path = write(tmp_path, d4rl(), "npz")
    loader = remote(job=job, path=path)
    loader.start(STALLED_LOAD)
    part = job.table("offline", timeout=30)
    eventually(lambda: len(part) > 0)
    with pytest.raises(rlshm.Timeout, match="still being loaded"):
        datasets.load(job, "offline", path, exists="keep", timeout=0.1)
    loader.kill()
    with pytest.raises(rlshm.Timeout, match="min_size=20"):
        part.sample(1, timeout=0.05)
    table = datasets.load(job, "offline", path, exists="keep")
    assert everything(table)["observations"][:, 0].tolist() == list(range(20))
    assert part.sample(1, timeout=5).ids.shape == (1,) and job.keys() == []
    assert (table.capacity, table.limits()["min_size"]) == ((50, 2) if is_made_first else (20, None))


def test_the_command_imports_through_python_and_a_name_stays_a_name(job, tmp_path):
    def run(*words, python=sys.executable):
        return command("import", *words, cwd=tmp_path, env=os.environ | {"RLSHM_PYTHON": python})

    name = "-c $(touch ran); touch ran"
    write(tmp_path, d4rl(), "hdf5").rename(tmp_path / f"{name}.hdf5")
    (tmp_path / "numpy.py").write_text("open('ran', 'w')")
    ended = run("--capacity", "1e2", "--fields", "actions,infos", "--json", "--", "new", name, f"{name}.hdf5")
    assert json.loads(ended.stdout) == {"rows": 20}, ended.stderr
    table = rlshm.attach("new").table(name)
    assert table.capacity == 100 and set(everything(table)) == {"actions", "infos"}
    assert not (tmp_path / "ran").exists()

    write_minari(tmp_path, episode(0, 3))
    assert run(job.table("offline", 10).handle, ".").stdout == "imported 3 rows\n"
    os.truncate(write(tmp_path, noise(), "npz"), 1000)
    ended = run("test", "cut", "data.npz")
    assert (ended.returncode, ended.stderr) == (
        1,
        "rlshm: data.npz: the file is cut short or damaged in array a\n",
    )
    ended = run("test", "cut", "data.npz", python="/bin/false")
    assert ended.returncode == 1 and "pip install" in ended.stderr
