"""Types, strides, trees and frameworks."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from rows import assert_whole, rows, stored, tree_map
from tensordict import TensorDict, lazy_stack

import rlshm

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
TYPES = [
    "bool",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
    "float32",
    "float64",
    *NARROW,
]


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", TYPES)
def test_each_type_crosses_between_numpy_and_torch(job, name):
    values = np.array([[0, 1, 3], [1, 0, 96]]).astype(getattr(ml_dtypes, name, name))
    table = job.table("replay", capacity=10)
    as_torch = rlshm.open(table.handle, framework="torch")
    table.extend({"x": values, "scalar": values[:, 1]})
    batch = as_torch.read([0, 1])
    assert batch["x"].dtype == getattr(torch, name) and bits(batch["x"]) == values.tobytes()
    as_torch.extend(batch)
    table.append({"x": values[0], "scalar": values[0, 1]})
    back = table.read([2, 3, 4])
    assert back["x"].dtype == values.dtype and back["x"][:2].tobytes() == values.tobytes()
    assert back["scalar"].astype(int).tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_casts_agree_with_torch(job, name, step):
    dtype, weights = getattr(torch, name), rlshm.attach("test", framework="torch").weights("policy")
    every = (
        torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.uint16}[dtype.itemsize]).view(dtype)
    )
    exact = every.float()
    halfway = (exact[1:] + exact[:-1]) / 2
    noise = (
        torch.randint(-(2**31), 2**31, (100_001,), generator=torch.manual_seed(0)).int().view(torch.float32)
    )
    source = torch.cat([exact, halfway, halfway.nextafter(exact[1:]), halfway.nextafter(exact[:-1]), noise])
    source = source.repeat_interleave(step)[::step]

    weights.publish({"x": source}, dtype=dtype)
    integers = {1: torch.int8, 2: torch.int16}[dtype.itemsize]
    # Older releases of torch give NaN where float8_e4m3fn, which has no infinity, overflows.
    in_range = source.clamp(-448, 448) if name == "float8_e4m3fn" else source
    got, wanted = weights.view()["x"], in_range.to(dtype)
    assert torch.equal(got.float().isnan(), source.isnan())
    assert torch.equal(got.view(integers)[~source.isnan()], wanted.view(integers)[~source.isnan()])

    widened = torch.empty(len(source) * step)[::step]
    weights.pull({"x": widened})
    torch.testing.assert_close(widened, wanted.float(), rtol=0, atol=0, equal_nan=True)


LAYOUTS = {
    "reversed": lambda a: a[::-1].copy()[::-1],
    "every other": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "column-major": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "subclass": lambda a: a.view(np.recarray),
    "lists": np.ndarray.tolist,
    "tensor": torch.from_numpy,
    "transposed tensor": lambda a: torch.from_numpy(np.asfortranarray(a)),
    "other DLPack": lambda a: type("Array", (), {"__dlpack__": lambda _: a.__dlpack__()})(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_stores_the_same_values(job, layout):
    table = job.table("replay", capacity=100)
    table.extend(tree_map(LAYOUTS[layout], rows(1, 0, 20)))
    by_env = tree_map(lambda *parts: np.stack(parts), rows(2, 0, 10), rows(3, 0, 10))
    table.writer(envs=2).extend(tree_map(LAYOUTS[layout], by_env))
    batch = stored(table)
    assert batch["writer"].tolist() == [1] * 20 + [2, 3] * 10
    assert batch["next"]["serial"].tolist() == [*range(20), *np.repeat(range(10), 2)]


def test_tensors_are_detached_expanded_and_resolved(job):
    table = job.table("replay", capacity=10)
    parameter = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    negated = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    for _ in range(2):
        table.extend({"a": parameter, "b": parameter * 2, "c": torch.tensor(7).expand(2), "d": negated})
    assert tree_map(np.ndarray.tolist, table.read([2, 3])) == {
        "a": [1, 2],
        "b": [2, 4],
        "c": [7, 7],
        "d": [-2, -4],
    }


@pytest.mark.parametrize("code", "?bhilqBHILQefd")
def test_a_numpy_scalar_is_stored_as_it_is(job, code):
    values = np.array([1, 0, -3, 100]).astype(code)
    table = job.table("replay", capacity=4)
    found = table.read([table.append({"x": value}) for value in values])["x"]
    assert found.dtype == values.dtype and found.tolist() == values.tolist()


def test_scalars_and_wider_arrays_are_converted(job):
    like = {
        "reward": np.zeros(1, np.float32),
        "obs": np.zeros(2, np.float16),
        "n": np.uint8(0),
        "big": np.uint64(0),
    }
    table = job.table("replay", capacity=10, like=like)
    table.append({"reward": 1, "obs": np.array([0.1, -np.inf]), "n": 255, "big": 2**64 - 1})
    table.append({"big": np.int8(3), "n": True, "obs": (1, 2), "reward": np.float64(0.5)})
    batch = table.read([0, 1])
    assert tree_map(lambda leaf: leaf.dtype, batch) == tree_map(lambda leaf: leaf.dtype, like)
    assert tree_map(np.ndarray.tolist, batch) == {
        "reward": [[1], [0.5]],
        "obs": [[float(np.float16(0.1)), -np.inf], [1, 2]],
        "n": [255, 1],
        "big": [2**64 - 1, 3],
    }


def test_the_shape_of_a_tree_survives(job):
    table = job.table("replay", capacity=10)
    Step = collections.namedtuple("Step", ["observation", "extras"])
    table.append(Step((np.ones(2), 3), {7: [np.int8(1), np.ones(0)], "a.b": {}}))
    batch = table.sample(1)
    assert isinstance(batch, tuple) and batch.ids.tolist() == [0]
    (vector, number), extras = batch
    assert type(batch[0]) is tuple and vector.tolist() == [[1, 1]] and number.tolist() == [3]
    assert list(extras) == [7, "a.b"] and extras["a.b"] == {} and extras[7][1].shape == (1, 0)
    assert table.sample(1, out=batch) is batch


def test_tensordicts_go_in_and_come_out(service):
    table = rlshm.attach("test", framework="tensordict").table("replay", capacity=100)
    steps = TensorDict(tree_map(torch.from_numpy, rows(1, 0, 20)), batch_size=[20])
    table.append(steps[0])
    table.extend(steps[1:10])
    assert torch.equal(table.extend(lazy_stack(list(steps[10:]))), torch.arange(10, 20))
    for batch, shape in [
        (table.sample(5), (5,)),
        (table.sample_slices(2, 3), (2, 3)),
        (table.read([4]), (1,)),
    ]:
        assert isinstance(batch, TensorDict) and batch.batch_size == shape
        assert (batch == steps[batch.ids]).all()
    batch = table.sample(50)
    assert table.sample(50, out=batch) is batch and (batch == steps[batch.ids]).all()


def test_a_batch_pickles_with_its_ids(job):
    table = job.table("replay", capacity=10)
    table.extend(rows(1, 0, 10))
    batch = pickle.loads(pickle.dumps(table.sample(4)))
    assert_whole(batch)
    assert (batch.ids == batch["next"]["serial"]).all()


def test_a_torch_without_the_exchange_api_goes_through_capsules(job, remote):
    process = remote()
    process.run("import torch; torch.Tensor.__dlpack_c_exchange_api__ = None")
    process.run("table = rlshm.attach('test', framework='torch').table('replay', 10)")
    process.run("table.extend({'x': torch.arange(6.0, requires_grad=True).view(2, 3).T.bfloat16()})")
    assert process.run("table.sample(1, out=table.read([2]))['x'].dtype") == torch.bfloat16
    assert process.run("table.read([0, 1, 2])['x'].tolist()") == [[0, 3], [1, 4], [2, 5]]
    process.run("job = rlshm.attach('test', framework='torch'); x = torch.tensor([0.5, -3.0])")
    process.run("job.put('narrow', [x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2)]); job.put('wide', x)")
    assert process.run("[each.float().tolist() for each in job.get('narrow')]") == [[0.5, -3]] * 2
    process.run("loss = x.requires_grad_().square().sum(); job.get('wide', into=x)")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        process.run("loss.backward()")
