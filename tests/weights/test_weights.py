"""Publishing, pulling, binding and viewing."""

import contextlib
import copy
import os

import numpy as np
import pytest
import torch
from processes import eventually
from rows import model, value_of
from tensordict import TensorDict
from torch import nn

import rlshm


@pytest.fixture
def weights(service):
    return rlshm.attach("test", framework="torch").weights("policy")


def network(tied=True):
    layers = nn.Sequential(nn.Embedding(5000, 64), nn.BatchNorm1d(64), nn.Linear(64, 5000, bias=False))
    if tied:
        layers[2].weight = layers[0].weight
    layers(torch.arange(9))  # moves the running statistics
    return layers.eval()


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_versions_count_up_and_pull_copies_in_place(weights):
    source, target = network(), network()
    address = target[0].weight.data_ptr()
    assert weights.version == 0
    with pytest.raises(rlshm.Timeout, match='version 1 of weights "policy"'):
        weights.pull(target, newer_than=0, timeout=0.01)
    assert [weights.publish(network()), weights.publish(source.state_dict())] == [1, 2]
    assert weights.pull(target, newer_than=2) == 2 and not torch.equal(target[0].weight, source[0].weight)
    assert weights.pull(target, newer_than=1) == weights.version == weights.wait(1) == 2
    assert_same(source, target)
    assert target[0].weight.data_ptr() == address


@pytest.mark.parametrize("load", ["pull", "bind"])
def test_tied_parameters_are_stored_once_and_stay_tied(job, weights, load):
    source, target = network(), network()
    weights.publish(source)
    assert job.status()["memory_bytes"] < 1.1 * source[0].weight.nbytes
    view = weights.view()
    assert view["0.weight"].data_ptr() == view["2.weight"].data_ptr()
    weights.publish({key: value.clone() for key, value in source.state_dict().items()})
    getattr(weights, load)(target)
    assert_same(source, target)
    assert target[0].weight is target[2].weight
    weights.publish(network(tied=False))
    with pytest.raises(rlshm.SchemaError, match=r"0\.weight and 2\.weight are tied"):
        getattr(weights, load)(target)


def test_bind_keeps_its_version_until_the_next_bind(job, weights):
    source, target = network(), network()
    weights.publish(source)
    buffer = target[1].running_mean
    assert weights.bind(target) == 1 and target[1].running_mean is buffer
    for _ in range(5):
        weights.publish(latest := network())
    assert_same(source, target)
    assert torch.equal(target(torch.arange(3)), source(torch.arange(3)))
    for _ in range(20):
        assert weights.bind(target) == weights.publish(latest) - 1
    assert_same(latest, target)
    assert job.status()["things"][0]["buffers"] <= 3


def test_a_write_through_a_view_or_a_bound_parameter_stays_there(job, weights, remote):
    source, bound = network(), network()
    weights.publish(source)
    weights.bind(bound)
    with torch.no_grad():
        bound[0].weight.zero_()
    weights.view()["1.bias"].fill_(9)
    with pytest.raises(ValueError, match="read-only"):
        job.weights("policy").view()["1.bias"][0] = 9
    seen = remote(weights=job.weights("policy")).run("{k: v.copy() for k, v in weights.view().items()}")
    torch.testing.assert_close({k: torch.from_numpy(v) for k, v in seen.items()}, dict(source.state_dict()))
    weights.bind(bound)
    assert_same(source, bound)


def test_any_array_of_a_view_keeps_its_version(job):
    weights = job.weights("policy")
    weights.publish(model(1))
    part = weights.view()["b"][10:]
    tensor = rlshm.open(weights.handle, framework="torch").view()["a"][10:]
    for value in range(2, 9):
        weights.publish(model(value))
    assert (part == 1).all() and (tensor == 1).all()


def test_dtype_casts_floating_point_entries_only(weights):
    source, target = network(), network()
    weights.publish(source, dtype=torch.bfloat16)
    view = weights.view()
    assert (view["0.weight"].dtype, view["1.num_batches_tracked"].dtype) == (torch.bfloat16, torch.int64)
    with pytest.raises(rlshm.SchemaError, match="convert the model, or pull"):
        weights.bind(target)
    weights.pull(target)
    assert torch.equal(target[0].weight, source[0].weight.bfloat16().float())
    weights.bind(target.bfloat16())
    assert_same(source.bfloat16(), target)
    for wrong in (torch.int8, "half precision"):
        with pytest.raises(rlshm.SchemaError, match="floating-point"):
            weights.publish(source, dtype=wrong)


@pytest.mark.parametrize("load", ["pull", "bind"])
@pytest.mark.parametrize(
    ("last", "words"),
    [
        (lambda: [nn.Linear(3, 5)], r"field 1.weight is float32\[4, 3\], but this model has float32\[5, 3\]"),
        (lambda: [nn.Linear(3, 4, bias=False)], "field 1.bias is missing from this model"),
        (lambda: [nn.Linear(3, 4), nn.PReLU()], "there is no field 2.weight"),
    ],
)
def test_a_mismatch_changes_nothing(weights, load, last, words):
    weights.publish(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 4)))
    target = nn.Sequential(nn.Linear(3, 3), *last())
    before = copy.deepcopy(target)
    with pytest.raises(rlshm.SchemaError, match=words):
        getattr(weights, load)(target)
    assert_same(before, target)
    with pytest.raises(rlshm.Timeout):
        weights.wait_adopted(1, timeout=0)


def test_an_optimizers_state_fits(weights):
    def stepped(rate):
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(layer.parameters(), lr=rate, betas=(rate, 0.9))
        layer(torch.randn(2)).sum().backward()
        optimizer.step()
        return optimizer.state_dict() | {"note": [f"é{rate}", str(rate).encode(), None]}

    source, target = stepped(0.1), stepped(0.2)
    weights.publish(source)
    weights.pull(target)
    for state in (target, weights.view()):
        torch.testing.assert_close(state["state"], source["state"], rtol=0, atol=0)
        assert (state["param_groups"], state["note"]) == (source["param_groups"], source["note"])
    with pytest.raises(rlshm.SchemaError, match=r"field a\[1\] is of type set"):
        weights.publish({"a": [0, set()]})
    assert weights.version == 1


class Scaled(nn.Linear):
    """Saves a value that is no tensor, and a tensor that is not its own memory."""

    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale, self.shift = scale, torch.tensor(scale)

    def get_extra_state(self):
        return {"scale": self.scale, "shift": self.shift.clone()}

    def set_extra_state(self, state):
        self.scale, self.shift = state["scale"], state["shift"]


@pytest.mark.parametrize("load", ["pull", "bind"])
def test_extra_state_and_wrappers(weights, load):
    source, target = Scaled(1.0), Scaled(2.0)
    weights.publish(nn.DataParallel(source))
    getattr(weights, load)(target)
    assert (target.scale, target.shift) == (1, 1) and torch.equal(target.weight, source.weight)


def test_tensordict_weights(service):
    weights = rlshm.attach("test", framework="tensordict").weights("policy")
    source, target = network(), network()
    weights.publish(TensorDict.from_module(source))
    weights.pull(TensorDict.from_module(target))
    assert_same(source, target)
    view = weights.view()
    assert view.version == 1 and torch.equal(view["1", "running_var"], source[1].running_var)


def test_a_model_may_change_size(job):
    weights = job.weights("policy")
    for size in (10, 3_000_000, 3_000_000, 10, 10, 10):
        weights.publish(model(size, size))
        assert value_of(weights.view()) == size
    assert job.status()["memory_bytes"] < 100_000


def test_wait_adopted_counts_live_readers(job, remote):
    weights = job.weights("policy")
    readers = [remote(weights=weights) for _ in range(3)]
    weights.publish(model(1))
    for reader in readers:
        reader.run("weights.pull(model(0)); weights.pull(model(0))")
    weights.wait_adopted(1, readers=3, timeout=0)
    publisher = remote(weights=weights)
    publisher.start("weights.wait_adopted(weights.publish(model(2)), readers=2)")
    readers[0].run("weights.wait(2); weights.pull(model(0))")
    readers[0].kill()
    eventually(lambda: len(job.status()["things"][0]["readers"]) == 2)
    readers[1].run("weights.view().version")
    assert publisher.is_busy(0.3)
    readers[2].run("weights.pull(model(0))")
    assert publisher.result() is None


def test_when_readers_pin_all_memory_the_publisher_is_told_who(job, remote):
    weights, large = job.weights("policy"), {"x": np.zeros(300 << 20, np.uint8)}
    reader = remote(weights=weights, views=[])
    for _ in range(3):
        weights.publish(large)
        reader.run("views.append(weights.view())")
    with pytest.raises(rlshm.NoSpace, match=f"pid {reader.pid} holds version 1") as error:
        weights.publish(large)
    assert str(os.getpid()) not in str(error.value)
    reader.run("del views[0]")
    assert weights.publish(large) == 4


def test_a_publisher_with_a_timeout_waits_for_a_reader_to_let_go(job, remote):
    weights, large = job.weights("policy"), {"x": np.zeros(400 << 20, np.uint8)}
    publisher = remote(weights=weights)
    weights.publish(large)
    view = weights.view()
    weights.publish(large)
    with pytest.raises(rlshm.NoSpace, match=f"pid {os.getpid()} holds version 1"):
        weights.publish(large, timeout=1)
    publisher.start("weights.publish({'x': np.zeros(400 << 20, np.uint8)}, timeout=60)")
    assert publisher.is_busy(0.5)
    del view
    assert publisher.result() == 3
    with pytest.raises(rlshm.NoSpace):  # No reader is in the way, so there is nothing to wait for.
        job.weights("other").publish({"x": np.zeros(2 << 30, np.uint8)}, timeout=1000)


def test_views_by_the_publisher_or_by_the_waiter_are_no_adoption(job, remote):
    def has_a_reader(waiter, version):
        with contextlib.suppress(rlshm.Timeout):
            return waiter.wait_adopted(version, timeout=0) is None
        return False

    weights, other = job.weights("policy"), rlshm.attach("test").weights("policy")
    weights.publish(model(1))
    job.weights("policy").view()
    assert not has_a_reader(weights, 1) and not has_a_reader(other, 1)
    other.view()
    assert has_a_reader(weights, 1) and not has_a_reader(other, 1)
    other.pull(model(0))
    other.publish(model(2))
    other.view()
    weights.view()  # It has published before, but not this version.
    assert has_a_reader(other, 2) and has_a_reader(weights, 1) and not has_a_reader(weights, 2)

    publisher = remote(weights=weights)
    publisher.run("weights.publish(model(3))")
    clients = len(job.status()["clients"])
    publisher.kill()
    eventually(lambda: len(job.status()["clients"]) == clients - 1)
    remote(weights=weights).run("weights.view().version")  # It may have the publisher's place.
    assert has_a_reader(weights, 3)


def test_buffers_of_an_old_size_make_room_though_readers_have_them_mapped(job, remote):
    weights, reader = job.weights("policy"), remote(job=job)
    reader.run("weights, state = job.weights('policy'), {'x': np.zeros(250 << 20, np.uint8)}")
    for _ in range(2):
        weights.publish({"x": np.zeros(250 << 20, np.uint8)})
        reader.run("weights.pull(state)")
    reader.start("weights.wait(3)")
    assert weights.publish({"x": np.zeros(700 << 20, np.uint8)}) == reader.result() == 3


def test_newer_than_notices_weights_that_were_made_anew(job):
    weights, state = job.weights("policy"), model(0)
    for value in (1, 2, 3):
        weights.publish(model(value))
    assert weights.pull(state, newer_than=9) == 3 and value_of(state) == 0
    weights.pull(state)
    job.remove("policy")
    job.weights("policy").publish(model(7))
    assert weights.pull(state, newer_than=3) == 1 and value_of(state) == 7


def test_a_reader_that_already_has_the_newest_counts(job, remote):
    weights = job.weights("policy")
    remote(weights=weights).run(
        "weights.pull(model(1), newer_than=version)", version=weights.publish(model(1))
    )
    assert weights.wait_adopted(1, timeout=0) is None


def test_compiled_parts_have_plain_keys_and_a_view_can_be_saved(weights, tmp_path):
    source, target = nn.Sequential(Scaled(1.0)), nn.Sequential(torch.compile(Scaled(2.0)))
    weights.publish(source)
    weights.pull(target)
    assert target[0].scale == 1 and torch.equal(target[0].weight, source[0].weight)
    torch.save(weights.view(), tmp_path / "saved")
    assert torch.equal(torch.load(tmp_path / "saved")["0.weight"], source[0].weight)


def test_autograd_notices_a_write_in_place(weights):
    table, layer = rlshm.attach("test", framework="torch").table("replay", capacity=5), nn.Linear(2, 2)
    table.append({"x": torch.ones(2)})
    weights.publish(layer)
    batch = table.sample(3)
    for overwrite in (lambda: table.sample(3, out=batch), lambda: weights.pull(layer)):
        loss = layer(layer(batch["x"])).sum()
        overwrite()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert weights.pull(nn.Linear(2, 2)) == weights.bind(nn.Linear(2, 2)) == 1


def buffers(job):
    return next(each["buffers"] for each in job.status()["things"] if each["name"] == "policy")


def test_the_second_buffer_is_made_ahead_and_gives_way(job, remote):
    state, weights = {"a": np.ones(40 << 20, np.uint8)}, job.weights("policy")
    weights.publish(state)
    eventually(lambda: buffers(job) == 2)
    weights.publish(state)
    assert buffers(job) == 2
    job.remove("policy")

    publisher = remote()
    publisher.run(
        "job = rlshm.attach('test'); job.weights('policy').publish({'a': np.ones(40 << 20, np.uint8)})"
    )
    job.table("large", 960).append({"a": np.zeros(1 << 20, np.uint8)})
    assert buffers(job) == 1
    job.remove("large"), job.remove("policy")

    publisher.run("job.weights('policy').publish({'a': np.ones(40 << 20, np.uint8)})")
    eventually(lambda: buffers(job) == 2)
    publisher.kill()
    eventually(lambda: buffers(job) == 1)
    assert job.weights("policy").view()["a"].all()
