"""Values come back as they went in, or are refused by their path."""

import collections
import importlib.util
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import rlshm
from rlshm._convert import DeviceArray

Step = collections.namedtuple("Step", "obs reward done")
Swapped = collections.namedtuple("Swapped", "done obs reward")
SCALARS = [
    np.True_,
    np.int8(-3),
    np.uint64(2**64 - 1),
    np.float16(0.1),
    np.float32(0.1),
    np.float64(0.1),
    ml_dtypes.bfloat16(1.5),
]


def round_trips(job, value):
    """Gives the value back from everything that stores whole trees."""
    job.put("key", value)
    weights, queue = job.weights("weights"), job.queue("queue")
    weights.publish([value])
    queue.put(value)
    with queue.take(1) as lease:
        yield lease.groups[0].samples[0]
    yield from (job.get("key"), job.view("key"), job.group("alone", 0, 1).all_gather(value)[0])
    if job.framework != "tensordict":
        yield weights.view()[0]


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensordict"])
def test_numpy_scalars_keep_their_type(service, framework):
    value = {str(index): scalar for index, scalar in enumerate([*SCALARS, 0.1])}
    for got in round_trips(rlshm.attach("test", framework=framework), value):
        assert got == value and list(map(type, got.values())) == list(map(type, value.values()))


def test_scalars_are_replaced_in_a_target_and_never_cast(job):
    weights = job.weights("weights")
    weights.publish({"scalars": SCALARS, "array": np.ones(2)}, dtype=np.float16)
    zeros = [type(scalar)(0) for scalar in SCALARS]
    weights.pull(target := {"scalars": list(zeros), "array": np.zeros(2)})
    job.put("key", SCALARS)
    for got in target["scalars"], job.get("key", into=list(zeros)):
        assert got == SCALARS and list(map(type, got)) == list(map(type, SCALARS))
    assert not any(zeros) and weights.view()["array"].dtype == np.float16
    job.put("key", np.float32(2))
    assert job.get("key", into=np.zeros((), "f")) == 2
    with pytest.raises(rlshm.SchemaError, match="field x is of type float32"):
        job.group("alone", 0, 1).all_reduce({"x": np.float32(1)})


def test_big_integers_and_odd_text_survive_a_checkpoint(boot):
    boot()
    job = rlshm.attach("test")
    value = json.loads(
        r'{"a\u0000": "\u0000", "a": "x\udc00", "\ud800": {"\u0000\udfff": NaN}, "\u00c0\u0080": 0}'
    )
    value["\ud800"]["\0\udfff"] = [2**63, -(2**63) - 1, -(7**9000), "0x10"]
    assert all(got == value and list(got) == list(value) for got in round_trips(job, value))
    job.restore(job.checkpoint())
    target = value | {"a\0": None, "\ud800": {"\0\udfff": [0, 2**70, None, ""]}}
    assert job.get("key") == value == job.get("key", into=target)
    table = job.table("table", 4)
    assert table.read([table.append({"a\0b": 1, "a\0c": 2})]) == {"a\0b": 1, "a\0c": 2}
    assert job.status()["things"]


def test_an_ordered_dict_keeps_its_order(job):
    value = collections.OrderedDict(a=1, b=2)
    value.move_to_end("a")
    job.put("key", value)
    assert list(job.get("key")) == ["b", "a"]


def test_a_mask_is_never_dropped(job):
    masked = np.ma.masked_equal([1.0, -1.0], -1)
    job.put("key", {"x": np.ones(2)})
    shared = job.shared("shared", like={"x": np.zeros(2)})
    for call in (
        lambda: job.queue("queue").put({"x": masked}),
        lambda: job.put("key", {"x": np.ma.masked}),
        lambda: job.get("key", into={"x": masked}),
        lambda: job.table("table", 4, like={"x": np.ones((1, 2))}).append({"x": [masked]}),
        lambda: shared.update({"x": masked}),
    ):
        with pytest.raises(rlshm.SchemaError, match=r"x .*is a masked array"):
            call()


@pytest.mark.parametrize("option", [{"copy": True}, {"dl_device": (1, 0)}, {"dl_device": (2, 1)}])
def test_a_device_array_refuses_a_copy_and_another_device(option):
    with pytest.raises(BufferError, match="DeviceArray"):
        DeviceArray(None, 0).__dlpack__(**option)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_nothing_writes_into_a_jax_array(job, remote):
    job.table("table", 4).append({"x": np.ones(2, "f")})
    job.put("key", {"x": np.ones((1, 2), "f")})
    process = remote(job=job)  # JAX starts threads, which other tests would fork.
    process.run("import jax.numpy as jnp; target = {'x': jnp.zeros((1, 2))}")
    for call in (
        "job.table('table').sample(1, out=target)",
        "job.get('key', into=target)",
        "job.group('alone', 0, 1).broadcast(target)",
    ):
        with pytest.raises(rlshm.SchemaError, match="field x is an immutable jax array"):
            process.run(call)
    assert process.run("job.put('key', target), job.get('key')['x'].tolist()") == (True, [[0, 0]])


def test_namedtuples_keep_their_names_and_are_loaded_by_them(job):
    value = {"step": Step(np.arange(2), 0.5, Step(1, 2, 3))}
    for got in round_trips(job, value):
        step = pickle.loads(pickle.dumps(got))["step"]
        assert step._fields == Step._fields and step.obs.tolist() == [0, 1] and step.done.done == 3
    got = job.get("key", into={"step": Swapped(Swapped(0, 0, 0), np.zeros(2, int), 0.0)})["step"]
    assert type(got) is Swapped and got.done == Swapped(3, 1, 2) and got.obs[1] == 1 and got.reward == 0.5
    assert job.get("key", into={"step": (np.zeros(2, int), 0.0, [0, 0, 0])})["step"][1:] == (0.5, [1, 2, 3])
    renamed = collections.namedtuple("Renamed", "obs cost done")(np.zeros(2, int), 0.0, (0, 0, 0))
    with pytest.raises(rlshm.SchemaError, match=r"no field step\.cost"):
        job.get("key", into={"step": renamed})


def test_a_table_of_namedtuples(job):
    table = job.table("table", 10, like=Step(np.zeros(2), 0.0, False))
    assert not len(job.table("table", like=Swapped(False, np.zeros(2), 0.0)))
    table.append(Swapped(False, [1, 2], 3))
    table.append(([4, 5], 6, True))
    table.append(Step([7, 8], 9, True))
    obs, reward, _ = batch = table.sample_slices(1, 2, timeout=5)
    assert obs.tolist() == [[[1, 2], [4, 5]]] and reward is batch.reward and batch.ids.tolist() == [[0, 1]]
    assert table.sample_slices(1, 2, out=batch) is batch and pickle.loads(pickle.dumps(batch)).ids.size == 2
    assert sorted(reward for each in table.epoch(2) for reward in each.reward) == [3, 6, 9]
    with pytest.raises(rlshm.SchemaError, match="field reward is missing"):
        table.append(collections.namedtuple("Renamed", "obs cost done")([0, 0], 0, False))

    unnamed = job.table("unnamed", 10, like=(0, 0, 0))
    job.table("unnamed", like=Step(0, 0, 0)).append(Step(1, 2, 3))
    assert unnamed.read([0]) == (1, 2, 3)


def test_a_field_with_the_name_of_a_label_is_not_overwritten(job, caplog):
    table = job.table("table", 10)
    table.append(collections.namedtuple("Row", "mask done")(False, True))
    assert table.sample(1).mask.tolist() == [False] and not caplog.text
    with pytest.raises(rlshm.SchemaError, match=r"out= has no \.mask"):
        table.sample_slices(1, 1, pad=True, out=table.sample_slices(1, 1))
    padded = table.sample_slices(1, 1, pad=True)
    assert padded.mask.all() and not padded[0].any() and "field of that name is at [0]" in caplog.text


def test_a_shared_namedtuple_is_assigned_by_name(job):
    shared = job.shared("shared", like={"step": Step(0, 0, 0)})
    shared["step"] = Swapped(done=3, obs=1, reward=2)
    assert shared.arrays()["step"] == (1, 2, 3) and shared["step", "reward"] == shared["step"][1] == 2


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_shared_tree_refuses_integers_that_would_wrap(service, framework):
    shared = rlshm.attach("test", framework=framework).shared("shared", like={"x": np.zeros(2, np.int8)})
    shared["x"] = np.array([-128, 127])
    for value in np.array([1, 128]), torch.tensor([-129, 0]), np.int16(200):
        with pytest.raises(rlshm.SchemaError, match=r"x cannot take that value: -?\d+ does not fit int8"):
            shared["x"] = value
    assert shared["x"].tolist() == [-128, 127]


def test_a_tensordict_keeps_its_batch_size(service):
    job = rlshm.attach("test", framework="tensordict")
    text = NonTensorStack(NonTensorData("a"), NonTensorData("b"))
    inner = TensorDict({"x": torch.rand(2, 3, 4)}, [2, 3])
    value = TensorDict({"inner": inner, "empty": TensorDict({}, [2, 5]), "text": text, "same": "hi"}, [2])
    for got, step in round_trips(job, [value, 7]):
        assert (got.batch_size, got["inner"].batch_size, got["empty"].batch_size) == ((2,), (2, 3), (2, 5))
        assert torch.equal(got["inner", "x"], inner["x"]) and got[1]["text"] == "b" and step == 7
        assert got["same"] == "hi"
    job.weights("weights").publish(inner)
    assert job.weights("weights").view().batch_size == (2, 3)
    assert type(rlshm.attach("test", framework="torch").get("key")[0]["inner"]) is dict
