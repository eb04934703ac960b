"""Kept versions, reading by number or by name, and rollback."""

import numpy as np
import pytest
from processes import command
from rows import model, value_of

import rlshm


@pytest.fixture
def weights(job):
    return job.weights("policy")


def described(job):
    return job.status()["things"][0]


def test_a_kept_version_stays_until_it_is_released(job, weights):
    weights.publish(model(1))
    assert weights.keep("reference") == weights.keep("reference") == weights.keep("again", version=1) == 1
    for value in range(2, 9):
        weights.publish(model(value))
    assert weights.kept == described(job)["kept"] == {"reference": 1, "again": 1}
    for version in "reference", 1:
        assert weights.pull(state := model(0), version=version, check=True) == 1 and value_of(state) == 1
        assert value_of(weights.view(version=version)) == 1
    with pytest.raises(rlshm.SchemaError, match='version 1 is kept as "reference" already'):
        weights.keep("reference")
    assert weights.rollback("reference") == 9 and value_of(weights.view()) == 1
    assert weights.keep("reference", replace=True) == 9
    weights.release("again")
    assert weights.kept == {"reference": 9} and described(job)["buffers"] <= 2
    for call in weights.release, weights.rollback, lambda name: weights.view(version=name):
        with pytest.raises(rlshm.NotFound, match='no version is kept as "again"'):
            call("again")


def test_a_number_is_there_while_it_is_the_newest_or_held(weights):
    with pytest.raises(rlshm.NotFound, match="no version yet"):
        weights.keep("reference")
    weights.publish(model(1))
    held = weights.view(version=1)
    weights.publish(model(2))
    assert value_of(weights.view(version=1)) == 1
    del held
    with pytest.raises(rlshm.NotFound, match="version 1 is not in memory"):
        weights.view(version=1)
    with pytest.raises(rlshm.Timeout, match="version 3"):
        weights.view(version=3, timeout=0.01)
    with pytest.raises(rlshm.NotFound, match="no version 3 yet"):
        weights.rollback(3)
    with pytest.raises(rlshm.SchemaError, match="not both"):
        weights.pull(model(0), version=2, newer_than=1)


def test_names_are_checked_and_limited(weights):
    weights.publish(model(1))
    for name in "", "a\nb", "x" * 201:
        with pytest.raises(rlshm.SchemaError):
            weights.keep(name)
    for number in range(32):
        weights.keep(f"../{number}")
    with pytest.raises(rlshm.NoSpace, match="32 versions are kept already"):
        weights.keep("more")
    with pytest.raises(rlshm.Denied):
        rlshm.attach("test", read_only=True).weights("policy").release("../0")


def test_a_reader_that_is_stopped_before_its_pin_never_gets_another_version(weights, remote):
    weights.publish(model(1))
    weights.keep("reference")
    weights.publish(model(2))
    reader = remote(faults=True, weights=weights)
    reader.stop_at("weights.chosen", "(v := weights.view(version='reference')).version, value_of(v)")
    weights.keep("reference", replace=True)
    for value in range(3, 7):
        weights.publish(model(value))
    reader.resume()
    assert reader.result() == (2, 2)


def large(value):
    return {"w": np.full(5_000_000 + value, value, np.int64)}  # more than one chunk


def chunk_files(state, name):
    return {path.name for path in state.glob(f"jobs/*/checkpoint-*{name}/*.chunk")}


def test_kept_versions_survive_a_crash_and_a_power_cut_and_are_written_once(boot, state):
    service = boot()
    job = rlshm.attach("test")
    weights = job.weights("policy")
    for value, names in (1, ["first", "same"]), (2, []), (3, ["third"]), (4, ["newest"]):
        weights.publish(large(value))
        for name in names:
            weights.keep(name)
    job.checkpoint("a")
    weights.release("newest")
    weights.publish(large(5))
    weights.keep("newest")
    job.checkpoint("b")
    assert len(chunk_files(state, "1") & chunk_files(state, "2")) == 4
    for end in service.crash, lambda: (service.kill(), boot()):
        end()
        assert weights.kept == {"first": 1, "same": 1, "third": 3, "newest": 5}
        for name, version in weights.kept.items():
            assert weights.pull(found := large(version), version=name, check=True) == version
            assert (found["w"] == version).all()
    assert command("verify", state).returncode == 0 and weights.publish(large(6)) == 6


def test_a_salvage_loses_only_the_damaged_version(boot, state):
    boot()
    job = rlshm.attach("test")
    weights = job.weights("policy")
    for value in 1, 2, 3:
        weights.publish({"w": np.full(1000 * value, value)})
        weights.keep(str(value))
    job.checkpoint("saved")
    middle = sorted(state.glob("jobs/*/*/*.chunk"), key=lambda path: path.stat().st_size)[1]
    middle.write_bytes(bytes(middle.stat().st_size))
    (loss,) = job.restore("saved", salvage=True)
    assert (loss["lost"], loss["keys"]) == ("versions", ["2"])
    assert weights.kept == {"1": 1, "3": 3} and weights.view(version="1")["w"][0] == 1


def test_a_lack_of_memory_points_to_the_kept_versions(boot):
    boot("--memory", "64M")
    weights = rlshm.attach("test").weights("policy")
    with pytest.raises(rlshm.NoSpace, match=r"release\(name\)"):
        for name in "abcd":
            weights.publish({"w": np.zeros(20 << 20, "u1")})
            weights.keep(name)
