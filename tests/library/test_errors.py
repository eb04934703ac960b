"""Bad input gets a clear error, and changes nothing."""

import copy
import re

import numpy as np
import pytest
import torch
from rows import model, row, rows

import rlshm

GOOD = {
    "obs": np.zeros(4, np.float32),
    "n": np.int8(0),
    "next": {"reward": np.zeros(1, np.float32), "done": False},
}


def refused(words, kind=rlshm.SchemaError):
    return pytest.raises(kind, match=re.escape(words))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda r: r["next"].update(reward=np.zeros(3, np.float32)),
            "field next.reward is float32[1], but this row has float32[3]",
        ),
        (lambda r: r.update(obs=np.zeros((1, 4))), "field obs is float32[4], but this row has float64[1, 4]"),
        (lambda r: r.update(obs=1.0), "field obs is float32[4], but this row has float64"),
        (lambda r: r["next"].pop("done"), "field next.done is missing"),
        (lambda r: r["next"].update(info=1), "there is no field next.info"),
        (lambda r: r.update(m=r.pop("n")), "field n is missing"),
        (lambda r: r.update(n=1.0), "field n is int8, and float64 does not convert"),
        (lambda r: r.update(n=128), "field n is int8, and a value given as int64 does not fit"),
        (lambda r: r.update(n=2**70), "field n is an integer of more than 64 bits"),
        (
            lambda r: r.update(obs=np.full(4, 1e300)),
            "field obs is float32[4], and a value given as float64 does not",
        ),
        (lambda r: r["next"].update(done=1), "field next.done is bool, and int64 does not convert"),
        (lambda r: r.update(n="3"), "field n is of type str"),
        (lambda r: r.update(n=None), "field n is of type NoneType"),
        (lambda r: r.update(n={"x": 1}), "field n is of type dict"),
        (lambda r: r.update(next=np.zeros(2)), "field next must be a dict"),
        (lambda r: r.update(obs=np.zeros(4, complex)), "field obs has the type complex128"),
        (lambda r: r.update(obs=[1, [2, 3]]), "field obs is not a regular array"),
        (lambda r: r.update(obs=torch.zeros(4, device="meta")), "field obs is on meta"),
        (lambda r: r.update(obs=torch.zeros(4).to_sparse()), "field obs is not a dense tensor"),
        (lambda r: r.update(obs=torch.zeros(4, dtype=torch.complex64)), "field obs has an element type"),
    ],
)
def test_a_wrong_row_is_named_and_not_written(job, change, words):
    table = job.table("replay", capacity=10, like=GOOD)
    rlshm.attach("test", framework="torch")
    wrong = copy.deepcopy(GOOD)
    change(wrong)
    with refused(f'table "replay": {words}'):
        table.append(wrong)
    assert len(table) == 0 and table.append(GOOD) == 0


def test_one_bad_value_stops_the_whole_batch(job):
    table = job.table("replay", capacity=1000, like={"a": np.int8(0), "b": 0})
    with refused("field a is int8, and a value"):
        table.extend({"a": np.arange(129), "b": np.arange(129)})
    with refused("field b is int64, so these rows must have int64[5], not int64[4]"):
        table.extend({"a": np.arange(5), "b": np.arange(4)})
    with refused("must have int8[3], not int64[2]"):
        table.writer(envs=3).append({"a": np.arange(2), "b": np.arange(2)})
    for mask in ([True], [0, 1], [[True, True]]):
        with refused("mask= must"):
            table.writer(envs=2).append({"a": np.arange(2), "b": np.arange(2)}, mask=mask)
    assert len(table) == 0


def test_a_refused_first_write_does_not_fix_the_fields(job):
    table = job.table("replay", capacity=10)
    loop = {}
    loop["self"] = loop
    for write, words in [
        (lambda: table.extend({"a": np.zeros(3), "b": np.zeros(2)}), "field b has 2 entries on axis 0"),
        (lambda: table.extend({"a": [np.zeros(2)] * 2}), "field a is a list"),
        (lambda: table.extend([{"a": np.zeros(2)}] * 2), "the top level is a list"),
        (lambda: table.extend({"a": 1.0}), "field a lacks a leading axis"),
        (lambda: table.append({"a": 1, "info": {"name": None}}), "field info.name is of type NoneType"),
        (lambda: table.append({1.5: 1}), "has the key 1.5"),
        (lambda: table.append(np.zeros(3)), "a row is a dict, list or tuple"),
        (lambda: table.append({}), "1 to 256 fields, not 0"),
        (lambda: table.append({str(i): i for i in range(257)}), "1 to 256 fields, not 257"),
        (lambda: table.append({"x" * 2000: 1}), "longer than 1024 bytes"),
        (lambda: table.append({"a": np.zeros([1] * 11)}), "field a has more than 10 axes"),
        (lambda: table.append(loop), "nested deeper than 32 levels"),
    ]:
        with refused(words):
            write()
    assert table.append({str(i): i for i in range(256)}) == 0
    assert table.sample(1)["255"] == 255


def test_a_wrong_output_or_size_is_refused(job):
    table = job.table("replay", capacity=10)
    table.append({"x": np.zeros(2, np.float32), "done": False})
    frozen = np.zeros((4, 2), np.float32)
    frozen.flags.writeable = False
    for x, words in [
        (np.zeros((4, 2)), "the output must have float32[4, 2], not float64[4, 2]"),
        (np.zeros((2, 4), np.float32).T, "not contiguous"),
        (frozen, "field x is read-only"),
        ([[0, 0]] * 4, "field x is of type list"),
    ]:
        with refused(words):
            table.sample(4, out={"x": x, "done": np.zeros(4, bool)})
    for call in [
        lambda: table.sample(4, out=table.sample(5)),
        lambda: table.sample(-1),
        lambda: table.sample(2**40),
        lambda: table.sample("4"),
        lambda: table.sample(1, timeout="soon"),
        lambda: table.sample_slices(1, 0),
        lambda: table.sample_slices(1, 11),
        lambda: table.read([0.5]),
        lambda: table.writer(envs=0),
        lambda: table.writer(envs=2).end_episode(env=2),
    ]:
        with pytest.raises(rlshm.SchemaError):
            call()


def test_what_needs_episodes_says_how_to_get_them(job):
    table = job.table("replay", capacity=10, like={"x": 0})
    for call in (lambda: table.sample_slices(1, 2), table.end_episode):
        with refused("episode_end=()"):
            call()
    with refused("episode_end= names dome, which is not a field"):
        job.table("typo", capacity=10, episode_end="dome").append({"done": False})
    assert job.table("typo", capacity=10, episode_end="done").append({"done": False}) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"capacity": 11}, "capacity=10, not 11"),
        ({"backing": "file"}, 'backing="auto", not "file"'),
        ({"numa": 0}, "numa="),
        ({"episode_end": "x"}, "episode_end="),
        ({"like": {"x": 0.5}}, "field x is int64, but this row has float64"),
        ({"like": {"y": 0}}, "field x is missing"),
        ({"capacity": 0}, "at least 1"),
        ({"backing": "disk"}, 'is not "auto"'),
    ],
)
def test_other_options_do_not_open_a_table(job, options, words):
    job.table("replay", capacity=1e1, like={"x": 0})
    with refused(words):
        job.table("replay", **options)
    with refused("is the name of the job's table"):
        job.weights("replay")


@pytest.mark.parametrize("capacity", [10**6, 10**9, 10**30])
def test_an_oversized_table_leaves_nothing(job, capacity):
    with refused('table "replay"', rlshm.NoSpace):
        job.table("replay", capacity=capacity, like=row(1, 0, width=1000))
    assert (job.status()["things"], job.status()["memory_bytes"]) == ([], 0)


def test_a_table_found_too_large_at_its_first_write_can_be_declared_smaller(job):
    with refused(
        "needs 7.5 GiB and 1.0 GiB of the supervisor's 1.0 GiB is free: pass memory=", rlshm.NoSpace
    ):
        job.table("replay", capacity=10**6).append(row(1, 0, width=1000))
    assert job.table("replay", capacity=10).append(row(1, 0, width=1000)) == 0


def test_a_missing_supervisor_is_an_error_at_once(service, directory):
    (directory / "file").touch()
    for name in ("absent", "file"):
        with refused(f"no supervisor listens at {directory / name}: start one", rlshm.SupervisorGone):
            rlshm.attach("test", socket=directory / name)
    with refused("at most 107 bytes"):
        rlshm.attach("test", socket="/tmp/" + "x" * 200)
    assert rlshm.jobs() == []


def test_read_only_refuses_every_write(job):
    with refused('no job "absent"', rlshm.NotFound):
        rlshm.attach("absent", read_only=True)
    job.table("replay", capacity=10).extend(rows(1, 0, 5))
    job.weights("policy").publish(model(1))
    reader = rlshm.attach("test", read_only=True)
    table, weights = reader.table("replay"), reader.weights("policy")
    for write in [
        lambda: table.append(row(1, 0)),
        lambda: table.writer(envs=2),
        table.end_episode,
        lambda: weights.publish(model(2)),
        lambda: reader.remove("replay"),
        reader.destroy,
    ]:
        with refused("read-only", rlshm.Denied):
            write()
    with pytest.raises(rlshm.Timeout):
        reader.table("new", capacity=10, timeout=0.01)
    assert len(table.sample(3).ids) == 3 and weights.pull(model(0)) == weights.view().version == 1
    assert (len(table), len(job.status()["things"])) == (5, 2)


@pytest.mark.parametrize(
    "name", ["", " a", "a\n", "a#b", "\x1b[2J", "a\0b", "\udcff", "\u202e", "x" * 201, 7]
)
def test_unusable_names_are_refused(job, name):
    for call in (rlshm.attach, lambda n: job.table(n, capacity=1), job.weights):
        with pytest.raises(rlshm.SchemaError) as error:
            call(name)
        assert str(error.value).isprintable()


def test_errors_are_also_the_builtin_ones():
    pairs = [
        (rlshm.SchemaError, ValueError),
        (rlshm.NoSpace, MemoryError),
        (rlshm.Timeout, TimeoutError),
        (rlshm.NotFound, KeyError),
        (rlshm.Denied, PermissionError),
        (rlshm.SupervisorGone, RuntimeError),
        (rlshm.Corrupt, RuntimeError),
    ]
    for ours, builtin in pairs:
        assert issubclass(ours, rlshm.Error) and issubclass(ours, builtin) and str(ours("why")) == "why"
