"""What the ranks that torchrun starts for test_shards.py do."""

import asyncio
import sys

import pytest
import torch
import torch.distributed as dist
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
            assert "weights" not in [thing["kind"] for thing in rlshm.attach("TorchStore").status()["things"]]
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
    with pytest.raises(rlshm.StageError, match="rank 0: Timeout"):
        relay(weights, timeout=0)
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


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"gpt_2": gpt_2, "meshes": meshes, "relay": between_supervisors}[sys.argv[1]](*sys.argv[2:])
    dist.barrier()
    dist.destroy_process_group()
