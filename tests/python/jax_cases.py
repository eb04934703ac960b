"""JAX as a framework: pytrees in and out, types kept whole, and no array that changes.

test_jax.py runs these in a process of their own.
"""

import asyncio
import dataclasses
import functools
import os
import pickle
import sys
from collections import OrderedDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import output

import rlshm
import rlshm.aio

Moments = namedtuple("Moments", "count mean")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["step", "params", "moments", "key"], meta_fields=["apply"]
)
@dataclasses.dataclass(frozen=True)
class TrainState:
    """As Flax and Optax make them."""

    step: object
    params: object
    moments: object
    key: object
    apply: object = len


def train_state(value):
    params = OrderedDict(w=jnp.full((2, 3), value, jnp.bfloat16), b=jnp.full(3, value, jnp.float32))
    return TrainState(value, params, (Moments(jnp.int32(value), None), ()), jax.random.key(value))


@pytest.fixture
def job(service):
    return rlshm.attach("test", framework="jax")


def steps(count):
    return {
        "obs": jnp.arange(count, dtype=jnp.bfloat16),
        "next": {"reward": jnp.ones(count), "done": jnp.zeros(count, bool)},
    }


def assert_all_jax(tree):
    assert (leaves := jax.tree.leaves(tree)) and all(isinstance(leaf, jax.Array) for leaf in leaves)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jnp.asarray(one).dtype == jnp.asarray(other).dtype and jnp.all(one == other)


def test_every_batch_is_a_pytree_of_jax_arrays(job):
    table = job.table("replay", 100, alpha=1)
    table.extend(steps(20))
    device = jax.devices("cpu")[0]
    batches = [
        table.sample(4),
        table.sample(4, device="cpu"),
        table.sample_slices(2, 30, pad=True),
        table.read([3, 4]),
        *table.epoch(15),
        next(table.batches(4, slice_len=2, device=device)),
        pickle.loads(pickle.dumps(table)).sample(4),
        rlshm.open(table.handle, framework="jax").sample(4),
        asyncio.run(rlshm.aio.wrap(table).sample(4)),
    ]
    for batch in batches:
        assert_all_jax(batch)
        assert batch["obs"].dtype == jnp.bfloat16 and batch.ids.dtype == np.int64
        assert np.array_equal(batch["obs"], np.maximum(batch.ids, 0))
    with pytest.raises(rlshm.SchemaError, match="not one of JAX's devices"):
        table.sample(4, device="cpu:9")
    with pytest.raises(rlshm.SchemaError, match="immutable jax array"):
        table.sample(4, out=batches[0])


def test_jit_sees_the_labels_and_compiles_once(job):
    table, traces = job.table("replay", 100, alpha=1), []
    table.extend(steps(20))

    @jax.jit
    def errors(batch):
        traces.append(hasattr(batch, "ids"))
        return (batch["next"]["reward"] + batch.discounts) * batch.weights

    for _ in range(3):
        batch = table.sample(4, n_step=2, gamma=0.5, beta=0)
        table.update_priorities(batch.ids, errors(batch))
        assert np.allclose(table.priorities(batch.ids), 1.75)
    assert traces == [False]


@pytest.mark.parametrize("row", [Moments(jnp.int32(1), jnp.ones(2)), (jnp.int32(1), [jnp.ones(2)])])
def test_a_row_may_be_a_tuple(job, row):
    table = job.table("replay", 10, alpha=1)
    table.append(row)
    batch = table.sample(3)
    assert_all_jax([batch, batch.weights])
    assert jax.jit(lambda batch: batch[0].sum())(batch) == 3 and batch.ids.tolist() == [0, 0, 0]


def test_64_bits_are_kept_or_refused_by_name(job):
    tree = {"a": {"big": np.array([2**40]), "fine": np.array([1 + 1e-12])}}
    table, weights, queue = job.table("replay", 10), job.weights("policy"), job.queue("queue")
    table.extend(tree)
    weights.publish(tree)
    job.put("key", tree)
    queue.put(tree)

    def taken():
        with queue.take(1, stack=True) as lease:
            return lease.batch

    calls = [lambda: table.sample(1), weights.view, lambda: weights.get()[0], lambda: job.get("key"), taken]
    for call in calls:
        with pytest.raises(rlshm.SchemaError, match=r"field a\.big is int64, .* jax_enable_x64"):
            call()
    with jax.enable_x64():
        for found in [call() for call in calls]:
            assert_all_jax(found)
            assert (found["a"]["big"].item(), found["a"]["fine"].item()) == (2**40, 1 + 1e-12)
        like = weights.get()[0]
    with pytest.raises(rlshm.SchemaError, match=r"field a\.big of like= is int64"):
        weights.get(like=like, version=1)


def test_objects_and_rollouts_come_back_as_jax_arrays(job):
    job.put("state", train_state(3))
    for found in (job.get("state"), job.view("state")):
        assert found["step"] == 3 and found["moments"][0].count == 3
        assert_same(found["params"], dict(train_state(3).params))
        assert_same(found["key"], jax.random.key_data(jax.random.key(3)))
    queue = job.queue("queue")
    for length in (1, 2, 3):
        queue.put({"tokens": jnp.arange(length), "reward": 0.5})
    with queue.take(2, stack=True) as lease:
        assert_all_jax([lease.batch, lease.lengths, lease.mask])
        assert lease.batch["tokens"].tolist() == [[0, 0], [0, 1]] and lease.lengths["tokens"].tolist() == [
            1,
            2,
        ]
    with queue.take(1) as lease:
        assert_same(lease.groups[0].samples[0], {"tokens": jnp.arange(3), "reward": 0.5})


def test_get_gives_a_new_tree_of_the_same_classes(job):
    weights, like = job.weights("policy"), train_state(0)
    weights.publish(train_state(1))
    first, version = weights.get(like=like, newer_than=0)
    assert version == 1 and not first.params["w"].committed
    assert weights.get(like=first, newer_than=version)[0] is first
    weights.publish(jax.jit(lambda state: state)(train_state(2)))  # The step is an array now.
    second, version = weights.get(like=first, newer_than=version)
    weights.publish(train_state(3))
    third, _ = weights.get(like=jax.eval_shape(lambda: like))
    for value, state in enumerate([like, first, second, third]):
        assert_same(state, train_state(value))
    with pytest.raises(rlshm.SchemaError, match=r"params\.b"):
        weights.get(like=dataclasses.replace(like, params=like.params | {"b": jnp.ones(4)}))
    with pytest.raises(rlshm.SchemaError, match=r"immutable jax array.*weights\.get"):
        weights.pull({"w": jnp.ones(2)})


def test_get_serves_the_other_frameworks_and_casts_as_pull_does(job):
    import torch

    @rlshm.register
    @dataclasses.dataclass
    class Layer:
        w: object
        name: str

    weights = rlshm.attach("test").weights("policy")
    weights.publish([Layer(np.ones(2), "one"), np.ones(2)])
    like = [Layer(np.zeros(2, np.float32), ""), torch.zeros(2).half()]
    (layer, tensor), _ = weights.get(like=like)
    assert (layer.w.dtype, layer.w.tolist(), layer.name) == (np.float32, [1, 1], "one")
    assert (tensor.dtype, tensor.tolist()) == (torch.float16, [1, 1])
    assert not like[0].w.any() and not like[1].any()
    weights.get()[0][1][:] = 5
    assert weights.view()[1].tolist() == [1, 1]


@pytest.mark.parametrize("size", [16, 1 << 18])
def test_no_array_changes_when_rlshm_uses_its_memory_again(job, size):
    table, weights, held = job.table("replay", 1), job.weights("policy"), []
    negated = jax.jit(jnp.negative, donate_argnums=0)
    for value in range(30):
        tree = {"x": np.full(size, value, np.float32)}
        table.append(tree)
        weights.publish(tree)
        job.put("key", tree)
        negated(weights.view()["x"]), negated(job.view("key")["x"])
        found = [
            table.sample(1),
            weights.get(like={"x": jnp.zeros(size)})[0],
            weights.view(),
            job.view("key"),
        ]
        if value % 3 == 0:
            held += [(value, each["x"]) for each in found]
    job.destroy()
    assert all((np.asarray(array) == value).all() for value, array in held)


def test_an_array_with_no_value_is_refused_by_name(job):
    with pytest.raises(rlshm.SchemaError, match="field x is being traced"):
        jax.jit(lambda x: job.put("key", {"x": x}))(1)
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(rlshm.SchemaError, match="field x has been deleted"):
        job.put("key", {"x": gone})


SHARDED = """
import jax, numpy as np, rlshm
job = rlshm.attach("test", framework="jax")
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
tree = {"w": jax.device_put(np.arange(4, dtype="f"), split)}
weights, table = job.weights("w"), job.table("t", 4)
weights.publish(tree), table.extend(tree)
found = weights.get(like=tree)[0]["w"]
print(found.tolist(), found.sharding == table.sample(2, device=split)["w"].sharding == split)
"""


def test_sharded_arrays_go_in_and_come_out(service):
    printed = output(
        sys.executable, "-c", SHARDED, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    )
    assert printed == "[0.0, 1.0, 2.0, 3.0] True\n"


def test_selections_positions_and_mixes(job):
    online, offline = job.table("online", 10), job.table("offline", 10, alpha=1.0)
    online.extend(steps(10))
    offline.extend(steps(10) | {"extra": jnp.zeros(10)})
    mixed, options = rlshm.mix({online: 1, offline: 1}), {"fields": ["obs"], "future": {"goal": "obs"}}
    batch = next(mixed.batches(8, device="cpu", **options))
    for each in batch, online.sample(4, **options), online[-3:], online[0]:
        assert_all_jax(each)
    assert jax.jit(lambda rows: (rows["goal"] >= rows["obs"]).all())(batch)
    assert type(batch.sources) is np.ndarray and batch.sources.tolist() == [0] * 4 + [1] * 4
    mixed.update_priorities(batch, jnp.full(8, 3.0))
    np.testing.assert_allclose(offline.priorities(batch.ids[4:]), 3, 1e-5)


def test_a_cursor_gives_jax_arrays_and_a_refused_take_takes_nothing(job):
    table = job.table("t", 10, ragged="tokens")
    table.extend(
        {"wide": np.ones(4), "tokens": [np.arange(n, dtype="i4") for n in range(4)], "text": ["a"] * 4}
    )
    cursor = table.cursor("c", slice_len=2)
    for call in lambda: cursor.take(1), lambda: table.sample_slices(1, 2, fresh=cursor):
        with pytest.raises(rlshm.SchemaError, match="wide"):
            call()
    with pytest.raises(rlshm.SchemaError, match="device="):
        cursor.take(1, fields=["tokens"], device="cpu:99")
    batch = cursor.take(1, fields=["tokens", "text"])
    assert isinstance(batch["tokens"], jax.Array) and batch.ids.tolist() == [[0, 1]]
    assert batch["text"] == [["a", "a"]] and batch.lengths["tokens"].tolist() == [[0, 1]]
