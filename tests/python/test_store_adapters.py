"""rlshm.torchstore and rlshm.mooncake."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

import rlshm
import rlshm.torchstore as ts
from rlshm.mooncake import MooncakeDistributedStore


def test_torchstore(service):
    async def main():
        await ts.initialize()
        await ts.put("small", torch.ones(3))
        await ts.put_batch(
            {"small": torch.arange(3.0), "large": torch.ones(1000, 1000), "object": {"a": [1]}}
        )
        into = torch.zeros(3)
        assert await ts.get("small", inplace_tensor=into) is into and into.tolist() == [0, 1, 2]
        found = await ts.get_batch(["large", "object"])
        assert found["large"].sum() == 1e6 and found["object"] == {"a": [1]}
        await ts.delete("large")
        assert await ts.keys() == ["object", "small"] and not await ts.exists("large")
        with pytest.raises(KeyError):
            await ts.get("large")
        with pytest.raises(RuntimeError, match="policy"):
            await ts.get_state_dict("policy")

        model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        await ts.put_state_dict(model.state_dict(), "policy")
        partial = {"bias": torch.zeros(2)}
        with pytest.raises(ValueError, match="weight"):
            await ts.get_state_dict("policy", partial)
        assert (
            not partial["bias"].any() and len(await ts.get_state_dict("policy", partial, strict=False)) == 2
        )
        await ts.get_state_dict("policy", user_state_dict=other.state_dict())
        assert torch.equal(other.weight, model.weight) and torch.equal(partial["bias"], model.bias)
        await ts.shutdown()

    asyncio.run(main())
    assert rlshm.jobs() == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: ts.get("t", torch.zeros(2, 2), SimpleNamespace(offsets=(1, 2), local_shape=(2, 2))),
            "no part",
        ),
        (
            lambda: ts.get("t", torch.zeros(2, 2), SimpleNamespace(offsets=(0, 0), local_shape=(1, 2))),
            "shape",
        ),
        (lambda: ts.get("t", torch.zeros(2, 3, dtype=torch.int8)), "not torch.int8"),
        (lambda: ts.get_state_dict("d", {"list": [torch.zeros(1)], "step": 0}), "cannot fill a list of 1"),
        (
            lambda: ts.get_state_dict("d", {"list": [None, None], "step": torch.zeros(())}),
            "cannot fill a tensor",
        ),
        (lambda: ts.get_state_dict("d", torch.nn.Linear(1, 1), strict=False), "cannot fill a module"),
    ],
)
def test_torchstore_fills_only_what_fits(service, call, words):
    async def main():
        await ts.put_batch({"t": torch.ones(2, 3), "d": {"list": [torch.ones(1), torch.ones(1)], "step": 1}})
        try:
            await call()
        finally:
            await ts.shutdown()

    with pytest.raises(rlshm.SchemaError, match=words):
        asyncio.run(main())


def test_mooncake(start_service):
    start_service("--memory", "8M")
    store = MooncakeDistributedStore()
    assert store.setup("localhost", "P2PHANDSHAKE", 1 << 30, 1 << 30, "tcp", "", "localhost:50051") == 0
    assert (store.put("a", b"old"), store.put("a", b"new"), store.get("a")) == (0, 0, b"old")
    assert (store.upsert("a", bytearray(100_000)), store.get_size("a")) == (0, 100_000)
    assert store.put_batch(["b", "c"], [b"", b"3"]) == 0 and store.get_batch(["b", "c", "d"]) == [
        b"",
        b"3",
        b"",
    ]
    assert store.batch_put_tensor(["t", "tree"], [torch.eye(2), [{"reward": 0.5}]]) == [0, 0]
    tensor, tree, missing = store.batch_get_tensor(["t", "tree", "d"])
    assert torch.equal(tensor, torch.eye(2)) and (tree, missing) == ([{"reward": 0.5}], None)
    assert (store.put("big", bytes(9 << 20)), store.put("text", "text"), store.remove("d")) == (
        -200,
        -600,
        -704,
    )
    assert [store.get(""), store.is_exist(""), store.get_size("tree"), store.put_parts("p", "x")] == [
        b"",
        *[-600] * 3,
    ]
    assert (store.remove("a"), store.batch_is_exist(["a", "b"]), store.remove_all(), store.close()) == (
        0,
        [0, 1],
        4,
        0,
    )
