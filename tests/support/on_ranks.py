"""What the ranks that torchrun starts for test_shards.py do."""

import asyncio
import collections
import copy
import gc
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import Service
from tensordict import TensorDict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import rlshm
import rlshm.torchstore as ts
from rlshm.distributed import relay


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def gpt_2(files):
    from transformers import AutoModelForCausalLM

    job, mesh = rlshm.attach("test", framework="torch"), init_device_mesh("cpu", (dist.get_world_size(),))
    model, weights = AutoModelForCausalLM.from_pretrained(files), job.weights("policy")
    whole = {key: value.clone() for key, value in model.state_dict().items()}
    fully_shard(model, mesh=mesh)
    assert weights.publish(model) == 1
    view = weights.view()
    assert view["lm_head.weight"].data_ptr() == view["transformer.wte.weight"].data_ptr()
    assert view.keys() == whole.keys() and all(torch.equal(view[key], whole[key]) for key in whole)

    columns = {
        key: spread(torch.zeros_like(value), mesh, [Shard(value.ndim - 1)]) for key, value in whole.items()
    }
    for parameter in model.parameters():
        parameter.detach().zero_()
    for target in columns, model:
        assert weights.pull(target, group=job.group(type(target).__name__), check=True) == 1
    for key, value in [*columns.items(), *model.state_dict().items()]:
        assert torch.equal(value.to_local(), spread(whole[key], mesh, value.placements).to_local()), key


def optimizer_state():
    """Publishes an optimizer's state if there is none, and otherwise loads it into a fresh optimizer."""
    import peft

    job, mesh = rlshm.attach("test", framework="torch"), init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    plain = peft.get_peft_model(layers, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    model = fully_shard(copy.deepcopy(plain), mesh=mesh)
    optimizers = [
        torch.optim.AdamW([p for p in each.parameters() if p.requires_grad]) for each in (plain, model)
    ]

    def step(which):
        (plain, model)[which](torch.ones(2, 5)).square().sum().backward()
        optimizers[which].step()
        optimizers[which].zero_grad()

    weights, state = job.weights("policy"), job.weights("optimizer")
    step(0)
    if state.version == 0:
        step(1)
        assert weights.publish(model) == state.publish(optimizers[1]) == 1
    else:
        assert weights.pull(model) == state.pull(optimizers[1], group=job.group("ranks")) == 1
    step(0), step(1)
    merged = job.weights("merged")
    with torch.no_grad():  # This leaves the root's parameters gathered.
        model(torch.ones(2, 5))
    merged.publish(model, merge=True)
    torch.testing.assert_close(dict(merged.view()), dict(plain.merge_and_unload().state_dict()))
    dist.barrier()
    streamed = job.weights("streamed")
    streamed.publish(model.named_parameters(), like=model)
    streamed.publish(model.named_parameters())
    for key, value in model.named_parameters():
        assert torch.equal(streamed.view()[key], value.full_tensor())


def meshes():
    mesh, weights = init_device_mesh("cpu", (2, 2)), rlshm.attach("test", framework="torch").weights("policy")
    layouts = [
        [Shard(0), Shard(1)],
        [Replicate(), Shard(0)],
        [Shard(0), Shard(0)],
        [_StridedShard(0, split_factor=2), Shard(0)],
    ]
    for shape in (8, 6), (7, 5), (1, 3):
        whole = torch.arange(shape[0] * shape[1] * 1.0).view(shape)
        for source in layouts:
            weights.publish({"w": spread(whole, mesh, source)})
            assert torch.equal(weights.view()["w"], whole), (shape, source)
            for layout in layouts:
                weights.pull({"w": (target := spread(whole * 0, mesh, layout))})
                assert torch.equal(target.to_local(), spread(whole, mesh, layout).to_local())
            dist.barrier()
    with pytest.raises(rlshm.SchemaError, match="w is a DTensor that is Partial"):
        weights.publish({"w": DTensor.from_local(whole, mesh, [Partial(), Replicate()])})

    whole = torch.arange(35.0).view(7, 5)
    asyncio.run(ts.put_state_dict({"w": spread(whole, mesh, layouts[0]), "step": 3}, "policy"))
    target = {"w": spread(whole * 0, mesh, layouts[1]), "step": 0}
    assert asyncio.run(ts.get_state_dict("policy", target))["step"] == 3 and torch.equal(
        target["w"].full_tensor(), whole
    )
    assert torch.equal(asyncio.run(ts.get_state_dict("policy"))["w"], whole)

    async def replace_and_delete():
        await asyncio.gather(*(ts.put(key, spread(whole, mesh, layouts[0])) for key in "abc"))
        if dist.get_rank() == 0:
            await ts.delete("a"), await ts.put("b", 1), await ts.delete("c"), await ts.delete("policy")
            assert "weights" not in [
                resource["kind"] for resource in rlshm.attach("TorchStore").status()["things"]
            ]
        await ts.put("a", spread(whole + 1, mesh, layouts[0]))
        assert torch.equal(await ts.get("a"), whole + 1)

    dist.barrier()
    asyncio.run(replace_and_delete())
    assert rlshm.attach("test").weights("policy").publish([spread(whole, mesh, layouts[0])]) == 13
    with pytest.raises(rlshm.SchemaError, match="only publish"):
        rlshm.attach("test").put("key", spread(whole, mesh, layouts[0]))


def between_supervisors(first, second):
    weights = rlshm.attach("test", socket=second if dist.get_rank() else first, framework="torch").weights(
        "policy"
    )
    # A group that outlives its destruction keeps gloo's threads, which can abort the interpreter's exit.
    gc.disable()
    group = dist.new_group()
    with pytest.raises(rlshm.StageError, match="rank 0: Timeout"):
        relay(weights, group, timeout=0)
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    assert group() is None
    for version in 1, 3:
        tied = torch.full((300, 200), version, dtype=torch.bfloat16)
        if dist.get_rank() == 0:
            weights.publish(
                {"a": tied, "b": tied, 7: (torch.tensor(1), torch.zeros(0), b"\xff", 0.1, None)},
                version=version,
            )
        assert relay(weights, dist.group.WORLD) == relay(weights) == weights.version == version
        view = weights.view()
        assert (
            torch.equal(view["a"], tied)
            and view["a"].data_ptr() == view["b"].data_ptr()
            and view[7][2:] == (b"\xff", 0.1, None)
        )


def with_table(size=3):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
    layers.register_buffer("table", torch.arange(size * 1.0), persistent=False)
    return layers


def same_path(directory):
    """Each rank has a supervisor of its own, with the same socket path, as containers would."""
    (own := Path(directory) / f"rank-{dist.get_rank()}").mkdir()
    os.chdir(own)
    socket = Path("/proc/self/cwd/socket")
    service = Service(own / "socket", ["--memory", "256M"], None)
    try:
        job = rlshm.attach("test", socket=socket, framework="tensordict")
        weights, values = job.weights("policy"), job.weights("values")
        assert weights.handle == f"rlshm:{socket}#test/policy"
        torch.manual_seed(0)
        trained = with_table()
        stats = collections.namedtuple("Stats", "mean count")(np.float32(0.5), 10**5000)
        if dist.get_rank() == 0:
            weights.publish(trained)
            values.publish([stats, TensorDict({"x": torch.ones(2, 3)}, [2]), np.True_])
        assert relay(weights) == weights.version == relay(values) == 1
        with torch.device("meta"):
            generator = with_table()
        weights.pull(generator)
        assert torch.equal(generator.table, trained.table) and "table" not in weights.view()
        assert torch.equal(generator[1].weight, trained[1].weight)
        got, _, flag = rlshm.open(values.handle, framework="torch").view()
        assert (
            got == stats
            and got._fields == stats._fields
            and type(got.mean) is np.float32
            and flag is np.True_
        )
        if dist.get_rank() == 0:
            values.publish(TensorDict({"x": torch.ones(2, 3)}, [2]))
        assert relay(values) == 2 and values.view().batch_size == (2,)
    finally:
        service.stop()


def whole_tensors():
    weights, mesh = rlshm.attach("test", framework="torch").weights("policy"), init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    trained = fully_shard(with_table(), mesh=mesh)
    for step in range(1, 41):
        whole = {key: value.full_tensor() + step // 2 for key, value in trained.state_dict().items()}
        assert weights.publish(whole) == step  # Every other step has the values of the one before.
    dist.barrier()
    numbers = torch.tensor(weights.publish({"rank": dist.get_rank()}))
    dist.all_reduce(numbers)
    assert numbers == 41 + 42

    weights.publish(trained)
    with torch.device("meta"):
        generator = fully_shard(with_table(), mesh=mesh)
    weights.pull(generator)
    assert torch.equal(generator(torch.ones(4)), trained(torch.ones(4))) and generator.table.tolist() == [
        0,
        1,
        2,
    ]
    dist.barrier()
    assert weights.publish(fully_shard(with_table(3 + dist.get_rank()), mesh=mesh)) == 44
    with torch.device("meta"), pytest.raises(rlshm.SchemaError, match=r"no field table.*non-persistent"):
        weights.pull(with_table())


if __name__ == "__main__":
    if sys.argv[1] == "same_path":
        dist.init_process_group()  # With no backend named, the relay must still choose the CPU.
    else:
        dist.init_process_group("gloo")
    cases = {
        "gpt_2": gpt_2,
        "meshes": meshes,
        "optimizer_state": optimizer_state,
        "relay": between_supervisors,
    }
    (cases | {"same_path": same_path, "whole_tensors": whole_tensors})[sys.argv[1]](*sys.argv[2:])
    dist.barrier()
    dist.destroy_process_group()
