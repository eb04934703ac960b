"""Shared trees."""

import pickle
import signal

import numpy as np
import pytest
import torch
from processes import eventually
from tensordict import TensorDict

import rlshm


def like():
    zeros = np.zeros((2, 3), "f")
    return {"a": zeros, "b": zeros, "inner": {"steps": 7, "pair": (np.ones(2), np.arange(3)[::-1])}}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("backing", ["memory", "file"])
def test_writes_are_seen_at_once_and_outlast_the_writer(service, remote, framework, backing):
    job = rlshm.attach("test", framework=framework)
    stack = job.shared("workers", like(), count=3, backing=backing)
    whole = stack["a"]
    worker = remote(tree=pickle.loads(pickle.dumps(rlshm.open(stack.handle)[1])))
    worker.run("tree['a'] += 1; tree['inner']['steps'] += 1; tree['inner', 'pair'] = (5, [1, 2, 3])")
    worker.kill()
    assert whole.sum((1, 2)).tolist() == [0, 6, 0] and not stack["b"].any()
    assert stack["inner", "steps"].tolist() == [7, 8, 7] and stack[-2]["inner"]["pair"][1].tolist() == [
        1,
        2,
        3,
    ]
    stack[2] = stack[1]
    stack["b"] = torch.arange(3.0)
    assert whole[2].all() and stack[0]["b"].tolist() == [[0, 1, 2]] * 2 and list(stack) == ["a", "b", "inner"]
    assert (job.status()["disk_bytes"] > 0) == (backing == "file")


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_bad_assignment_changes_nothing(service, framework):
    tree = rlshm.attach("test", framework=framework).shared("tree", like())
    for key, value in ("a", np.ones(4)), ("a", "text"), (("inner", "steps"), 0.5), ("inner", {"steps": 1}):
        with pytest.raises(rlshm.SchemaError):
            tree.update({"b": 1, key: value})
    with pytest.raises(rlshm.NotFound, match="has no c"):
        tree["c"] = 1
    with pytest.raises(rlshm.Denied):
        rlshm.open(tree.handle, read_only=True)["b"] = 1
    assert not tree["b"].any()


def test_opening_again_keeps_the_values_and_checks_the_options(job):
    job.shared("tree", like())["a"] = 3
    assert job.shared("tree", like())["a"].all() and job.shared("tree").count is None
    for options, words in (
        ({"like": like(), "count": 2}, "count="),
        ({"backing": "file"}, "backing="),
        ({"like": like() | {"a": np.zeros((2, 3))}}, "float64"),
        ({"like": {"a": np.zeros(1)}}, "field a"),
        ({"like": {"a": "text"}}, "a is a str, and a shared tree is .* of arrays"),
    ):
        with pytest.raises(rlshm.SchemaError, match=words):
            job.shared("tree", **options)
    with pytest.raises(rlshm.Timeout):
        job.shared("missing", timeout=0.05)


def test_a_tensordict_goes_both_ways(service):
    stack = rlshm.attach("test", framework="tensordict").shared(
        "stack", TensorDict({"a": torch.ones(4)}, [4]), count=2
    )
    stack.to_tensordict()[1].zero_()
    assert stack["a"].tolist() == [[1] * 4, [0] * 4]


def test_a_forked_child_shares_the_arrays_that_it_inherits(job, remote):
    tree = job.shared("tree", like())
    remote(tree=tree).run("a = tree['a']\nif not os.fork(): a += 1; tree['b'] = 2; os._exit(0)\nos.wait()")
    assert tree["a"].min() == 1 and tree["b"].min() == 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_creator_that_dies_or_stops_holds_nobody_up(job, remote, how):
    creator = remote(faults=True)
    (creator.die_at if how == signal.SIGKILL else creator.stop_at)(
        "weights.filled", "rlshm.attach('test').shared('tree', {'a': 1})['a']"
    )
    job.shared("tree", {"a": 2}, timeout=10)["a"] += 1
    if how == signal.SIGSTOP:
        creator.resume()
        assert creator.result() == 3
    assert job.shared("tree")["a"] == 3
    creator.kill()
    job.remove("tree")
    eventually(lambda: job.status()["memory_bytes"] == 0)


@pytest.mark.parametrize("backing", ["memory", "file"])
def test_it_survives_a_restart_and_each_checkpoint_has_its_values_then(boot, backing):
    service, job = boot(), rlshm.attach("test")
    stack = job.shared("stack", like(), count=2, backing=backing)
    member = stack[1]
    for value in 1, 2:
        member["a"] = value
        job.checkpoint(f"at-{value}")
        service.crash()
    for value in 1, 2:
        job.restore(f"at-{value}")
        assert member["a"].min() == value and job.status()["things"][0]["backing"] == backing


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_number_that_does_not_fit_is_refused(service, framework):
    stack = rlshm.attach("test", framework=framework).shared("s", like={"a": np.zeros(1, np.int8)}, count=2)
    with pytest.raises(rlshm.SchemaError, match="300"):
        stack["a"] = 300
    assert not stack["a"].any() and 1 in stack and 5 not in stack and "b" not in stack
