"""Small models, and an engine of CPU workers that serves vLLM's client protocol."""

import functools
import itertools

import torch
import transformers

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32},
    "mixtral": {"num_local_experts": 4},
}


def new_model(kind, seed, dtype=torch.bfloat16, **changes):
    """Every parameter is random, so that no misplaced bias or norm goes unseen."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 10)
    return model


class Engine:
    """Passes each call to all its workers, as vLLM's executor does."""

    _starts = itertools.count()

    def __init__(self, pool, directory, kind, **parallelism):
        count = parallelism.get("tensor_parallel_size", 1) * parallelism.get("pipeline_parallel_size", 1)
        self.workers, self.directory, self.kind = pool[:count], directory, kind
        self.parallelism, self.weight_version = parallelism, None

    def each(self, code, **values):
        for rank, worker in enumerate(self.workers):
            worker.start(code, rank=rank, **values)
        results, errors = [], []
        for worker in self.workers:
            try:
                results.append(worker.result())
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    def folder(self, seed, dtype=torch.bfloat16):
        path = self.directory / f"{self.kind}-{seed}-{dtype}"
        if not path.exists():
            new_model(self.kind, seed, dtype).save_pretrained(path)
        return path

    def start(self, folder, reload_mode="direct", **arguments):
        self.each(
            "worker.start(rank, rendezvous, reload_mode, **arguments)",
            rendezvous=self.directory / f"rendezvous-{next(self._starts)}",
            reload_mode=reload_mode,
            arguments={"model": str(folder), "dtype": "bfloat16"} | self.parallelism | arguments,
        )

    def start_from_memory(self, **options):
        """The folder has a config and no weights."""
        new_model(self.kind, 0).save_pretrained(path := self.directory / "config-only")
        (path / "model.safetensors").unlink()
        self.start(path, load_format="rlshm", model_loader_extra_config=options)

    def parameters(self):
        return self.each("worker.parameters()")

    def as_vllm_loads(self, seed, dtype=torch.bfloat16):
        """Restarts with vLLM's own loader, and returns the parameters."""
        self.start(self.folder(seed, dtype))
        return self.parameters()

    def _call(self, method, *arguments):
        self.each("worker.call(method, *arguments)", method=method, arguments=arguments)

    init_weight_transfer_engine = functools.partialmethod(_call, "init_weight_transfer_engine")
    start_weight_update = functools.partialmethod(_call, "start_weight_update")
    update_weights = functools.partialmethod(_call, "update_weights")

    def finish_weight_update(self, weight_version=None):
        self._call("finish_weight_update")
        self.weight_version = weight_version or self.weight_version
