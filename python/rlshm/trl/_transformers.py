"""The default generator of `rlshm.trl`: a transformers model and its own `generate`."""

import json
from typing import Any

import torch
import transformers

from .._errors import SchemaError
from ._exchange import Request


def describe_model(model: Any, dtype: Any) -> dict[str, Any]:
    """Returns what `build_model` needs to make a model like this one, with parameters of type `dtype`."""
    return {
        "class": type(model).__name__,
        "config": model.config.to_json_string(),
        "dtype": str(dtype).removeprefix("torch."),
        "vocabulary": model.get_input_embeddings().weight.shape[0],
    }


def build_model(description: dict[str, Any]) -> Any:
    """Makes a model on the meta device. It reads no file, and uses only transformers' own classes."""

    cls: Any = getattr(transformers, description["class"], None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise SchemaError(
            f"the trainer's model is a {description['class']}, which is not part of transformers: "
            "make such a model in the generator, and pass it to rlshm.trl.serve()"
        )
    model_class: Any = cls
    config = model_class.config_class.from_dict(json.loads(description["config"]))
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=getattr(torch, description["dtype"]))
    return model.eval().requires_grad_(False)


class _LogProbs:
    """A logits processor that notes each sampled token's log-probability, and keeps one step's logits."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._distribution: Any = None
        self._chosen: list[Any] = []

    def __call__(self, tokens: Any, logits: Any) -> Any:
        if self._distribution is not None:
            self._chosen.append(self._distribution.gather(1, tokens[:, -1:]))
        self._distribution = (logits.float() / self._temperature).log_softmax(-1)
        return logits

    def finish(self, tokens: Any) -> Any:
        return torch.cat([*self._chosen, self._distribution.gather(1, tokens[:, -1:])], 1)


def generate(model: Any, request: Request) -> dict[str, Any]:
    """Samples a completion for each prompt with `model.generate`, in one batch.

    Returns `completion_ids`, each up to and including its first end token, and their `logprobs` at the
    request's temperature, before top-k and top-p. This is what `serve` uses by default.
    """
    settings, device = {"use_cache": True, "disable_compile": True} | request.settings, model.device
    if (settings.get("num_beams") or 1) > 1 or (settings.get("num_return_sequences") or 1) > 1:
        raise SchemaError("rlshm.trl.generate does not support num_beams or num_return_sequences above 1")
    width = max(map(len, request.prompt_ids))
    tokens = [[settings["pad_token_id"]] * (width - len(ids)) + ids for ids in request.prompt_ids]
    mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in request.prompt_ids]
    recorder = _LogProbs(settings.get("temperature") or 1.0)
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(request.seed)
        sampled = model.generate(
            input_ids=torch.tensor(tokens, device=device),
            attention_mask=torch.tensor(mask, device=device),
            logits_processor=[recorder],
            **settings,
        )[:, width:]
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    columns: dict[str, Any] = {"completion_ids": [], "logprobs": []}
    for ids, logprobs in zip(sampled.tolist(), recorder.finish(sampled).tolist(), strict=True):
        length = next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids))
        columns["completion_ids"].append(ids[:length])
        columns["logprobs"].append(logprobs[:length])
    return columns
