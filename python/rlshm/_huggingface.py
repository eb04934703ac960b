"""The files that a transformers model brings into a version, so that an export can be a model folder."""

import json
import weakref
from typing import Any

import numpy as np

from ._convert import dtype_name

_CONFIGS = ("config", "generation_config")
# By module: what the files were made from, and the files.
_made: weakref.WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()


def _is_untied(module: Any) -> bool:
    try:
        output, embedding = module.get_output_embeddings(), module.get_input_embeddings()
        return output is not None and output.weight is not embedding.weight
    except (NotImplementedError, AttributeError):
        return False


def _overrides(module: Any, dtype: Any) -> dict[str, Any]:
    """Returns what `save_pretrained` adds to the model's config."""
    added: dict[str, Any] = {"architectures": [type(module).__name__.removeprefix("FSDP")]}
    if dtype := dtype or getattr(module, "dtype", None):
        added["dtype"] = dtype_name(dtype)
    if getattr(module.config, "tie_word_embeddings", False) and _is_untied(module):
        added["tie_word_embeddings"] = False
    return added


def _snapshot(value: Any) -> Any:
    """Copies a config's values, down through its containers and the configs within it."""
    if isinstance(value, list | tuple):
        return [_snapshot(each) for each in value]
    if isinstance(value, dict):
        return {key: _snapshot(each) for key, each in value.items()}
    return _snapshot(vars(value)) if hasattr(value, "to_json_string") else value


def config_files(module: Any, dtype: Any) -> dict[str, Any]:
    """Returns a model's config files as arrays of bytes, and nothing for another module.

    `dtype` is the type that most parameters are cast to, or None.
    """
    own = vars(module)
    if not hasattr(own.get("config"), "to_json_string"):
        return {}
    configs = {name: own[name] for name in _CONFIGS if hasattr(own.get(name), "to_json_string")}
    added = _overrides(module, dtype)
    source = added, _snapshot(configs)  # This costs microseconds where the text costs milliseconds.
    if module not in _made or _made[module][0] != source:
        texts = {name: each.to_json_string() for name, each in configs.items()}
        texts["config"] = json.dumps(json.loads(texts["config"]) | added, indent=2, sort_keys=True) + "\n"
        files = {
            f"huggingface/{name}.json": np.frombuffer(texts[name].encode(), np.uint8) for name in configs
        }
        _made[module] = source, files
    return _made[module][1]
