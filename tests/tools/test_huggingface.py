"""`rlshm import` and `export` of Hugging Face model folders, against transformers itself."""

import json
import os
import resource
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from commands import refusal, run
from processes import command
from transformers import AutoModelForCausalLM

INDEX = "model.safetensors.index.json"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MODELS = {
    "untied": ("llama", SIZES | {"tie_word_embeddings": False}),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 3}),
    "qwen3_moe": (
        "qwen3_moe",
        SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
}


def export(path, *options):
    return run("export", "test", "policy", path, "--format", "huggingface", *options)


def new_model(kind, **changes):
    model_type, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(1, 12)[None]).logits


def load(path):
    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return model


def arrays_in(path):
    files = [safetensors.numpy.load_file(file) for file in path.glob("*.safetensors")]
    return {name: array.tolist() for file in files for name, array in file.items()}


@pytest.fixture
def folder(tmp_path):
    """A model folder of two files, written without transformers."""
    path = tmp_path / "model"
    path.mkdir()
    for name in "ab":
        safetensors.numpy.save_file({name: np.full(3, ord(name))}, path / f"{name}.safetensors")
    (path / INDEX).write_text(
        json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}, indent=1)
    )
    (path / "config.json").write_text('{\n "model_type": "llama",\n "vocab_size": 64\n}')
    (path / "tokenizer.json").write_text("{}")
    return path


@pytest.mark.parametrize(
    ("kind", "saving"),
    [
        ("untied", {}),
        ("tied", {}),
        ("gpt2", {}),
        ("tied", {"max_shard_size": "20KB"}),
        ("mixtral", {"max_shard_size": "20KB"}),
        ("mixtral", {"save_original_format": False}),
        ("qwen3_moe", {}),
    ],
)
def test_a_folder_comes_back_as_it_went_in(job, tmp_path, kind, saving):
    model = new_model(kind)
    model.save_pretrained(tmp_path / "in", **saving)
    arrays = arrays_in(tmp_path / "in")
    assert run("import", "test", "policy", tmp_path / "in") == {"arrays": len(arrays)}
    assert export(tmp_path / "out") == {"arrays": len(arrays)}
    assert arrays_in(tmp_path / "out") == arrays
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))


def test_smollm2_goes_from_the_hubs_cache_to_a_folder_with_its_tokenizer(job, tmp_path):
    try:
        snapshot = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.json", "*.safetensors", "*.txt"],
            ignore_patterns=["*/*"],
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded here: {error}")
    assert os.path.islink(f"{snapshot}/model.safetensors")
    run("import", "test", "policy", snapshot)
    export(tmp_path / "out", "--shard-size", "100M")
    assert len(list((tmp_path / "out").glob("model-0000?-of-00003.safetensors"))) == 3
    assert torch.equal(logits(load(tmp_path / "out")), logits(load(snapshot)))
    chat = [{"role": "user", "content": "Hello"}]
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(path) for path in (tmp_path / "out", snapshot))
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    shutil.rmtree(tmp_path / "out")


def test_an_imported_tied_model_binds_and_is_stored_once(job, tmp_path):
    model, reader = new_model("tied"), new_model("tied")
    model.save_pretrained(tmp_path / "in")
    run("import", "test", "policy", tmp_path / "in")
    view = job.weights("policy").view()
    assert np.shares_memory(view["lm_head.weight"], view["model.embed_tokens.weight"])
    job.weights("policy").bind(reader)
    assert torch.equal(logits(reader), logits(model))


@pytest.mark.parametrize("kind", MODELS)
def test_a_published_model_is_exported(job, tmp_path, kind):
    model = new_model(kind)
    job.weights("policy").publish(model)
    export(tmp_path / "out", "--shard-size", "16K")
    assert (tmp_path / "out" / INDEX).exists()
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))


def test_a_kept_version_is_exported(job, tmp_path):
    weights, first = job.weights("policy"), new_model("tied")
    weights.publish(first)
    weights.keep("best")
    for _ in range(3):
        weights.publish(new_model("tied"))
    for version in ("best", "1"):
        export(tmp_path / version, "--version", version)
        assert torch.equal(logits(load(tmp_path / version)), logits(first))
    for version in ("worst", "2", "0", "99"):
        assert version in refusal("export", "test", "policy", tmp_path / "none", "--version", version)
    assert sorted(os.listdir(tmp_path)) == ["1", "best"]


def test_later_versions_get_the_imported_files_while_those_fit(job, folder, tmp_path):
    (folder / "modeling_llama.py").write_text("raise SystemExit")
    run("import", "test", "policy", folder)
    job.weights("policy").publish({"a": np.ones(2)})
    export(tmp_path / "plain")
    assert sorted(os.listdir(tmp_path / "plain")) == ["config.json", "model.safetensors", "tokenizer.json"]
    job.weights("policy").publish(new_model("tied"))
    export(tmp_path / "same")
    assert (tmp_path / "same" / "tokenizer.json").exists()
    assert json.loads((tmp_path / "same" / "config.json").read_text())["hidden_size"] == 32
    job.weights("policy").publish(new_model("tied", vocab_size=65))
    ended = command("export", "test", "policy", tmp_path / "other", "--format", "huggingface")
    assert ended.returncode == 0 and "tokenizer is left out" in ended.stderr
    assert not (tmp_path / "other" / "tokenizer.json").exists()


def test_a_refused_export_leaves_nothing(job, tmp_path):
    job.weights("policy").publish({"a": np.ones(2)})
    job.table("replay", 4).append({"x": 1})
    job.queue("rollouts")
    for name, options, message in [
        ("policy", ["--format", "huggingface"], "came with no config.json"),
        ("policy", ["--format", "huggingface", "--shard-size", "big"], "big"),
        ("policy", ["--shard-size", "1G"], "is for --format huggingface"),
        ("replay", ["--format", "huggingface"], "tensordict or torchrl"),
        ("replay", ["--version", "1"], "are for weights"),
        ("rollouts", [], "neither a table nor weights"),
    ]:
        assert message in refusal("export", "test", name, tmp_path / "out", *options)
    assert os.listdir(tmp_path) == []


def test_json_from_windows_or_with_pythons_infinity_is_read(job, folder, tmp_path):
    config = {"time_step_limit": [-np.inf, np.inf], "note": 'a "NaN\\', "length": 10**30}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    run("import", "test", "policy", folder)
    export(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == config
    assert json.loads((tmp_path / "out" / "tokenizer.json").read_text()) == {}
    assert arrays_in(tmp_path / "out") == {"a": [97] * 3, "b": [98] * 3}


def test_the_index_decides_between_two_files_with_one_name(job, folder):
    safetensors.numpy.save_file(
        {"a": np.zeros(1), "b": np.ones(1), "c": np.ones(2)}, folder / "b.safetensors"
    )
    run("import", "test", "policy", folder)
    view = job.weights("policy").view()
    assert {name: array.tolist() for name, array in view.items()} == {"a": [97] * 3, "b": [1], "c": [1, 1]}
    safetensors.numpy.save_file({"a": np.zeros(1), "c": np.ones(2)}, folder / "a.safetensors")
    assert "c is in both a.safetensors and b.safetensors" in refusal("import", "test", "policy", folder)


@pytest.mark.parametrize("file", ["../outside", "{parent}/outside", "..", "", 7])
def test_an_index_names_only_files_in_its_folder(job, folder, file):
    shutil.copy(folder / "a.safetensors", folder.parent / "outside")
    name = file.format(parent=folder.parent) if isinstance(file, str) else file
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    assert "not the name of a file beside it" in refusal("import", "test", "policy", folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.safetensors": None}, "b.safetensors is missing"),
        ({"b.safetensors": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"b.safetensors": ""}, "b.safetensors is too short"),
        ({"config.json": None}, "config.json is missing"),
        ({"config.json": "{\n'a': 1}"}, "config.json is not JSON in UTF-8: line 2"),
        ({"config.json": "[]"}, "config.json is not a JSON object"),
        ({INDEX: '{"weight_map": {"a": "b.safetensors"}}'}, "b.safetensors lacks a"),
        ({INDEX: "{}"}, "no weight_map"),
        ({INDEX: None}, "has neither model.safetensors nor"),
        ({INDEX: None, "pytorch_model.bin": "x"}, "rlshm unpickles nothing"),
        ({INDEX: None, "adapter_config.json": "{}"}, "merge=True"),
        ({INDEX: None, "config.json": None, "blobs": "", "snapshots": ""}, "in its snapshots/"),
    ],
)
def test_a_bad_folder_is_refused_and_changes_nothing(job, folder, files, message):
    job.weights("policy").publish({"a": np.ones(1)})
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    assert message in refusal("import", "test", "policy", folder)
    assert job.weights("policy").version == 1 and list(job.keys()) == []


@pytest.mark.unsanitized
def test_an_import_needs_no_memory_for_the_arrays(job, folder):
    """RLIMIT_DATA counts all private writable memory, but neither the mapped files nor the version."""
    for name in "ab":
        safetensors.numpy.save_file(
            {name: np.full(32 << 20, ord(name), np.uint8)}, folder / f"{name}.safetensors"
        )
    run(
        "import",
        "test",
        "policy",
        folder,
        env=os.environ | {"RLSHM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 20, 4 << 20)),
    )
    assert (job.weights("policy").view()["b"] == ord("b")).all()
