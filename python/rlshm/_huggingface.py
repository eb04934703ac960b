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


def _model_config(module: Any, dtype: Any) -> dict[str, Any]:
    """Returns the config with what `save_pretrained` adds to it."""
    config: dict[str, Any] = json.loads(module.config.to_json_string())
    config["architectures"] = [type(module).__name__.removeprefix("FSDP")]
    if dtype := dtype or getattr(module, "dtype", None):
        config["dtype"] = dtype_name(dtype)
    if getattr(module.config, "tie_word_embeddings", False) and _is_untied(module):
        config["tie_word_embeddings"] = False
    return config


def config_files(module: Any, dtype: Any) -> dict[str, Any]:
    """Returns a model's config files as arrays of bytes, and nothing for another module.

    `dtype` is the type that most parameters are cast to, or None.
    """
    own = vars(module)
    if not hasattr(own.get("config"), "to_json_string"):
        return {}
    configs = {name: own[name] for name in _CONFIGS if hasattr(own.get(name), "to_json_string")}
    # The values are compared by identity first, so this costs microseconds where the text costs milliseconds.
    source = [dtype, *(dict(vars(each)) for each in configs.values())]
    if module not in _made or _made[module][0] != source:
        texts = {name: each.to_json_string() for name, each in configs.items() if name != "config"}
        texts["config"] = json.dumps(_model_config(module, dtype), indent=2, sort_keys=True) + "\n"
        files = {
            f"huggingface/{name}.json": np.frombuffer(texts[name].encode(), np.uint8) for name in configs
        }
        _made[module] = source, files
    return _made[module][1]
