"""rlshm.torchstore and rlshm.mooncake."""

import asyncio
import ctypes
import json
import os
from types import SimpleNamespace

import pytest
import store_calls
import torch

import rlshm
import rlshm.torchstore as ts
from rlshm.mooncake import MooncakeDistributedStore, ReplicateConfig

REAL = json.loads(store_calls.RECORD.read_text())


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
    assert store.put_batch(["b", "c"], [b"2", b"3"]) == 0 and store.get_batch(["b", "c", "d"]) == [
        b"2",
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
    assert [store.get(""), store.put("", b"1"), store.get_size("tree"), store.put_parts("p", "x")] == [
        b"",
        *[-600] * 3,
    ]
    assert (store.remove("a"), store.batch_is_exist(["a", "b"]), store.remove_all(), store.close()) == (
        0,
        [0, 1],
        4,
        0,
    )


def test_torchstore_answers_random_calls_as_the_real_one_did(service):
    assert asyncio.run(store_calls.drive_torchstore(ts)) == REAL["torchstore"]["answers"]


def test_torchstore_has_every_public_name_and_keyword():
    assert [name for name in REAL["torchstore"]["names"] if not hasattr(ts, name)] == []
    assert store_calls.torchstore_keywords(ts) == REAL["torchstore"]["keywords"]


def test_a_state_dict_goes_with_all_its_keys_or_with_its_name(service):
    async def main():
        client = await ts.client()
        for names in ["net"], ["net/w", "net/MAPPING"]:
            await ts.put_state_dict({"w": torch.ones(1)}, "net")
            assert await client.keys() == ["net/MAPPING", "net/w"] and await client.exists("net")
            ts.reset_client()
            await client.delete_batch(names)
            assert rlshm.attach(ts.DEFAULT_TORCHSTORE_NAME).keys() == []
        for call in (
            ts.put_state_dict({}, "net", direct_rdma=True),
            ts.get_state_dict("net", direct_rdma=True),
        ):
            with pytest.raises(rlshm.SchemaError, match="direct_rdma"):
                await call
        with pytest.raises(rlshm.SchemaError, match="one machine"):
            await ts.initialize_spmd(env=ts.spmd.SPMDEnv(0, 0, 2, 1, "localhost", 1))
        await ts.shutdown()

    asyncio.run(main())


ON_A_RANK = """
import asyncio, os, torch, torch.distributed as dist, rlshm.torchstore as ts
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
os.environ |= {"MASTER_ADDR": "localhost", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
asyncio.run(ts.initialize_spmd(ts.LocalRankStrategy()))
whole = DTensor.from_local(torch.full((2,), rank), init_device_mesh("cpu", (2,)), [Replicate()])
for number in range(1 + rank):
    asyncio.run(ts.put(f"rank-{rank}.{number}", whole))
"""


def test_ranks_share_a_private_store_and_put_replicated_tensors_alone(remote, monkeypatch, tmp_path):
    monkeypatch.delenv("RLSHM_SOCKET", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    ranks = [remote(rank=rank, port=str(os.getpid()), meeting=tmp_path / "meeting") for rank in range(2)]
    [each.start(ON_A_RANK) for each in ranks]
    [each.result() for each in ranks]
    assert ranks[0].run("asyncio.run(ts.keys())") == ["rank-0.0", "rank-1.0", "rank-1.1"]
    assert ranks[0].run("asyncio.run(ts.get('rank-1.1')).tolist()") == [1, 1]
    socket = ranks[1].run("os.environ['RLSHM_SOCKET']")
    ranks[0].start("asyncio.run(ts.shutdown())")
    assert ranks[0].is_busy(0.2) and ranks[1].run("asyncio.run(ts.exists('rank-0.0'))")
    ranks[1].run("asyncio.run(ts.shutdown())"), ranks[0].result()
    assert not os.path.exists(socket)


def test_mooncake_answers_random_calls_as_the_real_one_did(service):
    store = MooncakeDistributedStore()
    assert store.setup() == 0
    assert store_calls.drive_mooncake(store, ReplicateConfig) == REAL["mooncake"]["answers"]


def test_each_of_mooncakes_calls_is_there_or_is_refused_by_name():
    store = MooncakeDistributedStore()
    for name in REAL["mooncake"]["names"]:
        if not hasattr(store, name):
            with pytest.raises(rlshm.SchemaError, match=name):
                getattr(store, name)


def test_mooncake_touches_only_registered_memory_and_gives_no_tensor_as_bytes(service):
    store, memory = MooncakeDistributedStore(), torch.zeros(8, dtype=torch.uint8)
    address = memory.data_ptr()
    assert (store.put("a", b"1234"), store.get_into("a", address, 8), store.register_buffer(address, 8)) == (
        0,
        -600,
        0,
    )
    assert store.batch_get_into(["a", "a"], [address + 4, address + 5], [4, 4]) == [4, -600]
    assert (
        store.batch_put_from(["b"], [address + 3], [2])
        == store.batch_upsert_from(["a"], [address], [1])
        == [0]
    )
    handle = store.get_buffer("b")
    assert handle and bytes(memoryview(handle)) == ctypes.string_at(handle.ptr(), len(handle)) == b"\0001"
    assert (store.get_batch(["a", "b"]), store.get_buffer("b").size()) == ([b"\0", b"\0001"], 2)
    assert (store.unregister_buffer(address), store.put_from("c", address, 1)) == (0, -600)
    assert (store.put_tensor("t", torch.ones(2)), store.get("t"), store.get_size("t")) == (0, b"", -600)


def test_a_put_changes_a_state_dict_only_as_asked(service):
    async def main():
        await ts.put_state_dict({"a": 1, "b": 2, "c": 3}, "net")
        with pytest.raises(rlshm.SchemaError):
            await ts.put("net/a", object())
        assert await ts.get("net") == {"a": 1, "b": 2, "c": 3}
        await asyncio.gather(ts.put("net/a", 4), ts.put("net/b", 5))
        assert await ts.get_state_dict("net") == {"a": 4, "b": 5, "c": 3}
        await ts.put_state_dict({"a": 1, "b": 2, "c": 3}, "net")
        await ts.put("net", torch.ones(1))
        assert await ts.keys() == ["net"]
        await ts.shutdown()

    asyncio.run(main())


def test_mooncake_keeps_a_job_read_only(job):
    assert MooncakeDistributedStore(rlshm.open(job.handle, read_only=True)).job.read_only
