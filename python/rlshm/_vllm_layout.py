"""Presenting a version to vLLM as a checkpoint, and refusing one that is not of vLLM's model.

vLLM overwrites a model in place and cannot undo that. So a version is compared with the transformers class of
the same architecture before any parameter changes.
"""

from collections.abc import Mapping
from typing import Any

import transformers
from vllm.logger import init_logger

from ._errors import SchemaError
from ._hf_layout import Block, absent_names, checkpoint_blocks, meta_model, stored_name

logger = init_logger("vllm.rlshm")

Shapes = Mapping[str, tuple[int, ...]]


def _twin_of(config: Any) -> Any:
    """Returns the transformers model for a config on the meta device, or None if there is none."""
    try:
        model_class = getattr(transformers, config.architectures[0])
        if not isinstance(config, model_class.config_class):  # vLLM has config classes of its own.
            config = model_class.config_class.from_dict(config.to_dict())
        return meta_model(model_class, config)
    except Exception as error:  # vLLM serves many models that transformers cannot build.
        logger.info("rlshm passes the version's names to vLLM unchecked: %r", error)
        return None


def _check_shapes(twin: Any, expected: Mapping[str, Block | None], shapes: Shapes) -> None:
    for name, block in expected.items():
        source = stored_name(twin, name, shapes)
        if source and block and shapes[source] != block.shape:
            raise SchemaError(
                f"{source} has the shape {list(shapes[source])}, and vLLM's model needs {list(block.shape)}"
            )


def _check_names(model: Any, twin: Any, expected: Mapping[str, Block | None], shapes: Shapes) -> None:
    known = {stored_name(twin, name, shapes) for name in expected} - {None}
    if not known:
        raise SchemaError(
            f"no name, such as {next(iter(shapes))}, is one of {type(twin).__name__}'s: publish the model "
            "that vLLM serves, and a PEFT model with merge=True"
        )
    if len(known) < len(shapes):  # Names that only vLLM understands may stand for the absent ones.
        return
    # Of transformers' buffers, vLLM needs those that it keeps as parameters, such as a router's bias.
    needed = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    for name in absent_names(twin, twin.state_dict(keep_vars=True), expected, shapes):
        if name.rpartition(".")[2] in needed:
            raise SchemaError(f"there is no {name}, which vLLM's model needs: publish the whole model")


def _has_module_names(shapes: Shapes, module_shapes: Shapes, expected: Mapping[str, Block | None]) -> bool:
    """Whether some arrays are as only the module has them, and none is named as only a checkpoint's are."""
    if any(key in expected and key not in module_shapes for key in shapes):
        return False
    in_checkpoint = {name: block.shape for name, block in expected.items() if block}
    return any(key in module_shapes and in_checkpoint.get(key) != shape for key, shape in shapes.items())


def _converted(twin: Any, shapes: Shapes) -> dict[str, Block]:
    layout = {}
    for name, block in checkpoint_blocks(twin, shapes).items():
        if block is None:
            raise SchemaError(
                f"transformers computes {name} when it saves this model: publish the result of "
                "transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())"
            )
        layout[name] = block
    return layout


def checkpoint_layout(model: Any, model_config: Any, shapes: Shapes) -> dict[str, Block]:
    """Maps each name that vLLM's `model` is to load to its place in a version, whose arrays have `shapes`."""
    layout = {key: Block.all_of(key, shape) for key, shape in shapes.items()}
    # A quantized checkpoint has names and shapes that the class does not show.
    is_quantized = getattr(model_config.hf_config, "quantization_config", None) is not None
    if is_quantized or (twin := _twin_of(model_config.hf_config)) is None:
        return layout
    module_shapes = {key: tuple(value.shape) for key, value in twin.state_dict().items()}
    expected = checkpoint_blocks(twin, module_shapes)
    if _has_module_names(shapes, module_shapes, expected):
        own = {key: shape for key, shape in shapes.items() if key in module_shapes}
        _check_shapes(twin, {key: Block.all_of(key, module_shapes[key]) for key in own}, own)
        layout = {key: block for key, block in layout.items() if key not in own} | _converted(twin, own)
    offered = {name: block.shape for name, block in layout.items()}
    _check_shapes(twin, expected, offered)
    # vLLM may serve only a part of a multimodal model, and keeps the parameters that sleep preserves.
    if not model_config.is_multimodal_model and not model_config.sleep_preserve_parameter_names:
        _check_names(model, twin, expected, offered)
    return layout
