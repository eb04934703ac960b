"""Pulling an imported model folder into a transformers model whose own names differ from the folder's."""

import pytest
import safetensors.torch
import torch
import transformers
from processes import command

import rlshm

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "mixtral": {"num_local_experts": 3, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt_neox": {},
    "gpt2": {},
}


def new_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | CONFIGS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def imported(job, model, path):
    model.save_pretrained(path)
    assert command("import", "test", "policy", path).returncode == 0
    return job.weights("policy")


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_import_is_pulled_in_place(job, tmp_path, kind):
    model, reader = new_model(kind), new_model(kind)
    addresses = [each.data_ptr() for each in reader.parameters()]
    assert imported(job, model, tmp_path).pull(reader) == 1
    assert_same(reader, model)
    assert [each.data_ptr() for each in reader.parameters()] == addresses


def test_the_folder_of_a_base_model_fills_a_model_with_a_tied_head(job, tmp_path):
    model, reader = new_model("gpt2"), new_model("gpt2")
    imported(job, model.transformer, tmp_path).pull(reader)
    assert_same(reader, model)


def test_a_model_from_a_fused_folder_takes_experts_that_lie_apart(job, tmp_path):
    new_model("mixtral").save_pretrained(tmp_path / "fused", save_original_format=False)
    reader = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    imported(job, model := new_model("mixtral"), tmp_path / "apart").pull(reader)
    assert_same(reader, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_local_experts": 4}, r"no field .*experts\.3\.w"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* is missing from this model"),
        ({"intermediate_size": 40}, r"experts\.0\.w"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(job, tmp_path, changes, message):
    weights, reader = imported(job, new_model("mixtral"), tmp_path), new_model("mixtral", **changes)
    before = safetensors.torch.save({key: value.clone() for key, value in reader.state_dict().items()})
    with pytest.raises(rlshm.SchemaError, match=message):
        weights.pull(reader)
    torch.testing.assert_close(reader.state_dict(), safetensors.torch.load(before), rtol=0, atol=0)


PULL_SHARDED = """
import torch, transformers
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
job = rlshm.attach("test")
job.weights("policy").pull(model, group=job.group("ranks", rank, 2))
whole = {key: value.full_tensor().numpy() for key, value in model.state_dict().items()}
"""


def test_ranks_pull_their_shards_of_fused_experts(job, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    imported(job, model := new_model("mixtral"), tmp_path)
    ranks = [remote(rank=rank, folder=str(tmp_path)) for rank in range(2)]
    for rank in ranks:
        rank.start(PULL_SHARDED)
    for rank in ranks:
        rank.result()
    whole = {key: torch.from_numpy(value) for key, value in ranks[1].run("whole").items()}
    torch.testing.assert_close(whole, dict(model.state_dict()), rtol=0, atol=0)
