"""What language models need of weights: casts by pattern, partial loads, LoRA, packed tensors, optimizers."""

import copy
import json
import warnings

import peft
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, PerGroup, quantize_
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import rlshm
from rlshm._huggingface import config_files


@pytest.fixture
def weights(service):
    return rlshm.attach("test", framework="torch").weights("policy")


def llama(tied=False):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=tied))


def gpt_2(tied):
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=32, n_embd=16, n_head=2, n_layer=1, tie_word_embeddings=tied)
    )


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for key, value in wanted.items():
        assert got[key].dtype == value.dtype and torch.equal(got[key], value), key


@pytest.mark.parametrize("as_stream", [False, True])
def test_the_first_pattern_that_matches_casts(weights, as_stream):
    model = llama()
    model.register_buffer("scale", torch.ones(1))
    casts = {
        "*.gate_proj.*": torch.float16,
        "*norm*": None,
        "model.layers.[0].*": "float64",
        "*": torch.bfloat16,
    }
    if as_stream:
        weights.publish(model.state_dict().items(), like=model, dtype=casts)
    else:
        weights.publish(model, dtype=casts)
    wanted = {
        "model.layers.0.mlp.gate_proj.weight": torch.float16,
        "model.layers.0.input_layernorm.weight": torch.float32,
        "model.layers.0.mlp.up_proj.weight": torch.float64,
        "model.layers.1.mlp.up_proj.weight": torch.bfloat16,
        "scale": torch.float32,
    }
    view = weights.view()
    assert_same(
        {key: view[key] for key in wanted}, {key: model.state_dict()[key].to(wanted[key]) for key in wanted}
    )
    with pytest.raises(rlshm.SchemaError, match="floating-point"):
        weights.publish(model, dtype={"*": torch.int8})


def test_patterns_match_the_paths_of_a_nested_tree(weights):
    weights.publish({"a": [{"w": torch.ones(1)}, {"w": torch.ones(1)}]}, dtype={"a.1.w": torch.half})
    assert [each["w"].dtype for each in weights.view()["a"]] == [torch.float32, torch.half]


class Critic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = llama().model, torch.nn.Linear(16, 1)


@pytest.mark.parametrize("load", ["pull", "bind"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_partial_and_renamed_load_takes_the_keys_that_both_have(weights, load, device):
    policy = llama()
    weights.publish(policy)
    with torch.device(device):
        critic = Critic()
    head = critic.head.weight
    load = getattr(weights, load)
    with pytest.raises(rlshm.SchemaError, match="no array of this model's: it has keys like trunk"):
        load(critic, strict=False)
    with pytest.raises(rlshm.SchemaError, match="there is no field head"):
        load(critic, rename=lambda key: key.replace("trunk", "model"))
    assert load(critic, strict=False, rename=lambda key: key.replace("trunk", "model")) == 1
    assert_same(critic.trunk.state_dict(), policy.model.state_dict())
    assert critic.head.weight is head and head.device.type == device
    tokens = torch.arange(4)[None]
    assert torch.equal(critic.trunk(tokens)[0], policy.model(tokens)[0])


def test_a_partial_pull_of_a_tree_keeps_what_the_version_lacks_and_checks_the_rest(weights):
    weights.publish({"head": torch.ones(2), "nested": {"a": torch.ones(1), "b": 1}, "step": 7})
    tied = torch.zeros(2)
    tree = {
        "embedding": tied,
        "head": tied,
        "nested": {"a": torch.zeros(1), "c": "own"},
        "count": 0,
        "more": [1],
    }
    weights.pull(tree, strict=False, rename={"count": "step"})
    assert (
        tied.sum() == 2
        and tree["nested"] == {"a": 1, "c": "own"}
        and (tree["count"], tree["more"]) == (7, [1])
    )
    with pytest.raises(rlshm.SchemaError, match=r"head is float32\[2\], but this model has float32\[3\]"):
        weights.pull({"head": torch.zeros(3)}, strict=False)
    with pytest.raises(rlshm.SchemaError, match="gives both a and b the name head"):
        weights.pull({"a": torch.zeros(2), "b": torch.zeros(2)}, rename=lambda key: "head")


def trained_lora(base, **options):
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model.eval()


ADAPTERS = {
    "plain": (llama, False, {"target_modules": "all-linear"}),
    "tied": (llama, True, {"target_modules": ["q_proj"], "use_rslora": True}),
    "DoRA": (llama, False, {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "embedding": (llama, False, {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved head": (llama, True, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    "tokens": (llama, True, {"target_modules": ["v_proj"], "trainable_token_indices": [1, 2]}),
    "parameters": (llama, False, {"target_modules": [], "target_parameters": ["down_proj.weight"]}),
    "transposed": (gpt_2, True, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_bias": True}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_lora_equals_merge_and_unload_and_leaves_the_model_alone(weights, kind, dtype):
    make, tied, options = ADAPTERS[kind]
    with warnings.catch_warnings(action="ignore"):
        model = trained_lora(make(tied).to(dtype), **options)
        before, tokens = copy.deepcopy(model.eval()), torch.arange(4)[None]
        assert weights.publish(model, merge=True) == 1
        assert_same(model.state_dict(), before.state_dict())
        assert torch.equal(model(tokens).logits, before(tokens).logits)
        assert_same(weights.view(), before.merge_and_unload().state_dict())


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_an_adapter_that_tied_layers_do_not_share_is_refused(weights, targets):
    with pytest.raises(
        rlshm.SchemaError, match=r"embed_tokens.weight and lm_head.weight are tied.*ensure_weight"
    ):
        weights.publish(trained_lora(llama(tied=True), target_modules=targets), merge=True)
    assert weights.version == 0


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["v_proj"], "trainable_token_indices": [1, 2]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_an_adapter_that_tied_layers_share_is_published_as_it_computes(weights, options):
    model, tokens = trained_lora(llama(tied=True), **options), torch.arange(4)[None]
    weights.publish(model, merge=True)
    weights.pull(reader := llama(tied=True))
    torch.testing.assert_close(reader(tokens).logits, model(tokens).logits, atol=1e-3, rtol=1e-3)


def test_merge_takes_a_model_with_no_adapter_and_refuses_what_it_cannot_merge(weights):
    weights.publish(model := llama(), merge=True)
    assert_same(weights.view(), model.state_dict())
    prompted = peft.get_peft_model(
        model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for wrong, message in (prompted, "learned prompt"), (model.state_dict(), "merge= is for a module"):
        with pytest.raises(rlshm.SchemaError, match=message):
            weights.publish(wrong, merge=True)


def quantized(**options):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))
    quantize_(model, Int8WeightOnlyConfig(**options))
    return model


@pytest.mark.parametrize("load", ["pull", "bind"])
@pytest.mark.parametrize("as_stream", [False, True])
def test_a_quantized_tensor_is_kept_as_it_is(weights, load, as_stream):
    source, target, inputs = quantized(), quantized(), torch.randn(2, 32)
    for dtype in torch.bfloat16, None:
        if as_stream:
            weights.publish(source.state_dict().items(), like=source, dtype=dtype)
        else:
            weights.publish(source, dtype=dtype)
        assert torch.equal(weights.view()["0.weight"]["scale"], source[0].weight.scale)
    getattr(weights, load)(target)
    assert type(target[0].weight) is type(source[0].weight) and torch.equal(target(inputs), source(inputs))
    for other in quantized(granularity=PerGroup(16)), torch.nn.Sequential(torch.nn.Linear(32, 32), source[1]):
        with pytest.raises(rlshm.SchemaError, match=r"0\.weight"):
            weights.pull(other)


def step(model, optimizer):
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.SGD])
def test_a_fresh_optimizer_goes_on_as_the_stored_one(weights, kind):
    model = torch.nn.Linear(3, 2)
    step(model, optimizer := kind(model.parameters(), lr=0.25))
    weights.publish(optimizer)
    twin = copy.deepcopy(model)
    weights.pull(fresh := kind(twin.parameters(), lr=1.0))
    step(model, optimizer), step(twin, fresh)
    assert_same(twin.state_dict(), model.state_dict())
    with pytest.raises(rlshm.SchemaError, match=r"groups of \[2\] parameters, but this one has \[1\]"):
        weights.pull(kind([twin.bias], lr=1.0))


@pytest.mark.parametrize("option", [{"rename": {}}, {"strict": False}])
def test_an_optimizer_is_not_pulled_in_part(weights, option):
    with pytest.raises(rlshm.SchemaError, match=f"{next(iter(option))}="):
        weights.pull(torch.optim.Adam(torch.nn.Linear(2, 2).parameters()), **option, timeout=0)


def test_the_config_follows_each_change_to_its_model():
    def config():
        return json.loads(bytes(config_files(model, None)["huggingface/config.json"]))

    model = llama(tied=True)
    model.config.inner = GPT2Config(sizes=[1])
    assert config()["dtype"] == "float32"
    model.to(torch.bfloat16)
    assert config()["dtype"] == "bfloat16"
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    assert config()["tie_word_embeddings"] is False
    model.config.inner.sizes.append(2)
    assert config()["inner"]["sizes"] == [1, 2]
