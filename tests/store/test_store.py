"""The keyed store."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from processes import eventually
from rows import blob, is_blob

import rlshm

SIZES = [10, 3000, 100_000, 1_000_000]  # int64s: in the request, in a shared slab, in one of its own


def memory(job):
    return job.status()["memory_bytes"]


def test_any_tree_comes_back_as_your_own(job):
    ragged = [
        {"tokens": np.arange(n), "reward": n / 2, "ids": [1, (None, True)], 3: b"\0x", "é": ""}
        for n in range(4)
    ]
    for value in ragged, 5, None, "text", b"b" * 100_000, {}, (np.zeros((0, 3)),):
        job.put("a/../b \n#", value)
        assert repr(job.get("a/../b \n#")) == repr(job.view("a/../b \n#")) == repr(value)
    for size in SIZES:
        job.put("x", blob(1, size))
        job.get("x")["data"][:] = 9
        assert is_blob(job.get("x"), 1) and not job.view("x")["data"].flags.writeable


def test_keys_deletion_and_waiting(job, remote):
    for key in "b/2", "a", "b/10", "b":
        job.put(key, key)
    assert job.keys() == ["a", "b", "b/10", "b/2"] and job.keys("b/") == ["b/10", "b/2"] and not job.keys("c")
    assert not job.put("a", 1, replace=False) and job.get("a") == "a"
    job.delete("a")
    assert "a" not in job and "b" in job
    for call in job.get, job.view, job.delete:
        with pytest.raises(rlshm.NotFound, match='key "a"'):
            call("a")
    with pytest.raises(rlshm.Timeout, match='key "a" to be put'):
        job.get("a", timeout=0.05)
    reader = remote()
    reader.start("rlshm.attach('test', read_only=True).get('a', timeout=None)")
    assert reader.is_busy(0.3)
    job.put("a", 7)
    assert reader.result() == 7
    with pytest.raises(rlshm.Denied):
        rlshm.attach("test", read_only=True).put("a", 1)
    assert job.table("objects", 5).name == "objects" and not rlshm.attach("other").keys()


def test_a_module_and_its_optimizer_go_in_and_come_back_in_place(job):
    model, other = torch.nn.Linear(200, 100), torch.nn.Linear(200, 100)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    job.put("model", model.state_dict())
    job.put("optimizer", optimizer.state_dict())
    assert job.get("model", into=other) is other and torch.equal(other.weight, model.weight)
    restored = torch.optim.AdamW(other.parameters())
    restored.load_state_dict(rlshm.attach("test", framework="torch").get("optimizer"))
    assert torch.equal(restored.state[other.bias]["exp_avg"], optimizer.state[model.bias]["exp_avg"])
    assert rlshm.attach("test", framework="tensordict").get("model").flatten_keys()["bias"].shape == (100,)
    with pytest.raises(
        rlshm.SchemaError, match=r"weight is float32\[100, 200\], but this model has float32\[99, 200\]"
    ):
        job.get("model", into=torch.nn.Linear(200, 99))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: nested(40), rlshm.SchemaError, r"a\.a\.a.* deeper than 32"),
        (lambda: {"x": [1, {"y": object()}]}, rlshm.SchemaError, r"x\[1\]\.y is of type object"),
        (lambda: {"x": [0] * 2_000_000}, rlshm.SchemaError, "x takes the tree past"),
        (lambda: {"x": {"big": np.broadcast_to(0.0, 10**11)}}, rlshm.NoSpace, r"x\.big has 745"),
    ],
    ids=["deep", "unknown", "many", "large"],
)
def test_a_value_is_refused_by_its_path(job, make, error, words):
    job.put("key", 1)
    for put in lambda value: job.put("key", value), job.queue("queue").put:
        with pytest.raises(error, match=words):
            put(make())
    assert job.get("key") == 1


@pytest.mark.parametrize("key", ["", "k" * 1025, "a\0", 7], ids=["empty", "long", "NUL", "number"])
def test_a_bad_key_is_refused(job, key):
    with pytest.raises(rlshm.SchemaError, match="a key"):
        job.put(key, 1)


def test_a_view_outlasts_its_key_and_keeps_its_writes_also_in_a_forked_child(job, remote):
    viewer = remote()
    job.put("x", blob(1, 500_000))
    viewer.run("job = rlshm.attach('test'); view = job.view('x'); r, w = os.pipe()")
    viewer.run("if not (child := os.fork()): os.read(r, 1); os._exit(is_blob(view, 1))")
    viewer.run("del view")
    rlshm.attach("test", framework="torch").view("x")["data"].fill_(5)
    assert is_blob(job.get("x"), 1)
    for number in range(2, 9):
        job.put("x", blob(number, 500_000))
    job.delete("x")
    assert viewer.run("os.write(w, b'.') and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 1
    eventually(lambda: memory(job) == 0)


def test_memory_follows_what_is_stored_though_survivors_are_scattered(job):
    for number in range(30_000):
        job.put(f"kept-{number}" if number % 100 == 0 else "churned", blob(number, 1000))
    assert memory(job) < 300 * 8000 * 4
    assert all(is_blob(job.get(f"kept-{number}"), number) for number in range(0, 30_000, 100))


def test_with_no_disk_a_full_store_refuses_and_evicts_nothing(start_service):
    start_service("--memory", "32M")
    job, count = rlshm.attach("test"), 0
    with pytest.raises(rlshm.NoSpace, match="--state-dir"):
        while job.put(str(count), blob(count, 3000)):
            count += 1
    assert count * 24_000 > 29 << 20 and all(is_blob(job.get(str(n)), n) for n in range(count))
    for key in job.keys(""):
        job.delete(key)
    assert job.table("replay", 500_000, like={"x": 1}).capacity


@pytest.mark.unsanitized
def test_a_million_keys(boot):
    service, job = boot(), rlshm.attach("test")
    for number in range(1_000_000):
        job.put(f"rollout/{number}", number)
    assert memory(job) < 160e6 and job.keys("rollout/99999") == [
        "rollout/99999",
        *(f"rollout/99999{n}" for n in range(10)),
    ]
    job.checkpoint()
    service.kill()
    boot()
    assert len(job.keys()) == 1_000_000 and job.get("rollout/765432") == 765432


def test_a_store_of_ten_times_its_memory_returns_every_object_and_gives_way(start_service, state):
    def boot():
        return start_service("--state-dir", state, "--memory", "48M")

    service, job, chance, sizes = boot(), rlshm.attach("test"), random.Random(1), []
    while sum(sizes) * 8 < 480 << 20:
        sizes.append(chance.choices(SIZES, [20, 20, 8, 1])[0])
        job.put(str(len(sizes)), blob(len(sizes), sizes[-1]))
        assert len(sizes) % 100 or memory(job) <= 48 << 20

    def assert_intact(step):
        for number in range(1, len(sizes) + 1, step):
            value = (job.get if number % 2 else job.view)(str(number))
            assert is_blob(value, number) and len(value["data"]) == sizes[number - 1]

    assert_intact(1)
    assert job.table("replay", 1_000_000, like={"x": 1}).capacity  # of 32 MB
    job.remove("replay")
    service.crash()
    assert_intact(3)
    job.checkpoint("all")
    service.kill()
    boot()
    assert_intact(1)
    for number in range(1, len(sizes) + 1):
        if (number - 1) % 10:
            job.delete(str(number))
    job.delete_checkpoint("all")
    eventually(lambda: job.status()["disk_bytes"] < 4 * 8 * sum(sizes[::10]))
    assert_intact(10)
    job.destroy()
    eventually(lambda: not any((state / "spill").iterdir()))


def test_a_checkpoint_writes_only_new_objects_and_they_come_back_to_memory(boot, state):
    boot()
    job = rlshm.attach("test")
    for number in range(40):
        job.put(str(number), blob(number, 200_000))
    job.checkpoint("first")
    before = job.status()["disk_bytes"]
    job.put("0", blob(99, 100))
    job.checkpoint("second")
    assert job.status()["disk_bytes"] - before < 100_000
    job.restore("first")
    assert memory(job) < 100_000
    assert eventually(lambda: all(is_blob(job.get(str(n)), n) for n in range(40)) and memory(job) > 64e6)


def test_a_damaged_file_is_named_and_costs_only_its_objects(start_service, state):
    start_service("--state-dir", state, "--memory", "16M")
    job, lost = rlshm.attach("test"), []
    for number in range(20):
        job.put(str(number), blob(number, 200_000))
    victim = min((state / "spill").glob("*/*.chunk"), key=os.path.getmtime)
    with open(victim, "r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    for number in range(20):
        try:
            assert is_blob(job.get(str(number)), number)
        except rlshm.Corrupt as error:
            lost.append(victim.name in str(error))
    assert lost == [True]


def test_a_full_disk_refuses_the_put_and_loses_nothing(start_service, state):
    service, count = start_service("--state-dir", state, "--memory", "16M", faults=True), 0
    job = rlshm.attach("test")
    service.faults.arm("io.allocate", 28)
    with pytest.raises(rlshm.NoSpace, match=r"cannot spill.*No space left"):
        while job.put(str(count), blob(count, 200_000)):
            count += 1
    assert all(is_blob(job.get(str(n)), n) for n in range(count))


@pytest.mark.parametrize("point", ["slab.chosen", "slab.pinned", "object.writing", "object.written"])
def test_a_stopped_or_killed_writer_harms_nothing(boot, remote, point):
    boot()
    job = rlshm.attach("test")
    job.put("x", blob(1, 3000))
    stopped, killed = remote(faults=True), remote(faults=True)
    stopped.stop_at(point, "rlshm.attach('test').put('x', blob(2, 3000))")
    killed.die_at(point, "rlshm.attach('test').put('x', blob(3, 3000))")
    assert is_blob(job.get("x"), 1)
    job.checkpoint()
    for number in range(100):
        job.put(f"other-{number % 5}", blob(number, 3000))
    stopped.resume()
    stopped.result()
    stopped.kill()
    job.restore(job.checkpoint())
    assert is_blob(job.get("x"), 2) and all(is_blob(job.get(f"other-{n % 5}"), n) for n in range(95, 100))


@pytest.mark.parametrize("point", ["slab.chosen", "slab.pinned"])
def test_a_stopped_reader_gets_a_whole_object(job, remote, point):
    job.put("x", blob(1, 100_000))
    reader = remote(faults=True)
    reader.stop_at(point, "rlshm.attach('test').get('x')")
    for number in range(2, 20):
        job.put("x", blob(number, 100_000))
    reader.resume()
    assert is_blob(reader.result(), 19 if point == "slab.chosen" else 1)


def test_a_reader_that_is_stopped_before_a_spill_file_finds_the_newer_object(boot, remote, state):
    boot("--memory", "32M")
    job, reader = rlshm.attach("test"), remote(faults=True)
    for number in range(64):
        job.put(str(number), blob(number, 125_000))
    reader.stop_at("slab.reading", "rlshm.attach('test').get('0')")
    for number in range(64):
        job.delete(str(number))
    job.put("0", blob(100, 125_000))
    eventually(lambda: rlshm.status() and not any(path.is_file() for path in state.glob("spill/**/*")))
    reader.resume()
    assert is_blob(reader.result(), 100)


def test_a_supervisor_that_dies_again_as_it_recovers_loses_nothing(start_service):
    service = start_service(faults=True)
    job = rlshm.attach("test")
    job.put("x", blob(1, 3000))
    service.faults.arm("supervisor.recovered", signal.SIGKILL)
    service.crash()
    eventually(service.faults.fired)
    job.put("y", blob(2, 3000))
    assert is_blob(job.get("x"), 1) and is_blob(job.get("y"), 2) and service.status()["restarts"] == 2


@pytest.mark.parametrize(
    "point",
    [
        "index.adding",
        "index.added",
        "index.pointed",
        "index.removed",
        "slab.begun",
        "slab.vacated",
        "slab.spilling",
    ],
)
def test_the_supervisor_may_die_at_any_point(start_service, state, point):
    service = start_service("--state-dir", state, "--memory", "4M", faults=True)
    job, chance, expected = rlshm.attach("test"), random.Random(point), {}
    service.faults.arm(point, signal.SIGKILL, skip=5)
    for number in range(400):
        key = str(chance.randrange(100))
        if key in expected and chance.random() < 0.3:
            job.delete(key)
            del expected[key]
        else:
            job.put(key, blob(number, chance.choice([10, 3000, 30_000])))
            expected[key] = number
    assert service.status()["restarts"] == 1 and job.keys() == sorted(expected)
    assert all(is_blob(job.get(key), number) for key, number in expected.items())


def test_a_small_value_that_stands_for_a_vast_tree_is_refused_by_its_path(job):
    value = [0]
    for _ in range(30):
        value = [value, value]
    with pytest.raises(rlshm.SchemaError, match=r"\[0\]\[0\].* takes the tree past 1048576 nodes"):
        job.put("vast", value)
