"""How the tensors of a Hugging Face checkpoint lie in the state of a transformers module.

The two can differ: a Mixtral checkpoint has three tensors for each expert, and the module has two for all the
experts of a layer, under other names. transformers knows each model's conversions. Running them on the meta
device shows which block of which tensor each of the checkpoint's is, so neither direction needs a copy.
"""

import copy
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ._errors import SchemaError
from ._shards import Shard, shard_of
from ._types import is_packed

# Old checkpoints have these buffers, which modules now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.(masked_)?bias$")


@dataclass(frozen=True)
class Block:
    """The place of a checkpoint's tensor in a whole tensor."""

    key: str  # the whole tensor's name
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]  # on each of the whole tensor's axes
    shape: tuple[int, ...]
    axes: tuple[int | None, ...]  # which of the whole's axes each own axis is; None only for an extent of 1

    @classmethod
    def all_of(cls, key: str, shape: Sequence[int]) -> Self:
        return cls(key, tuple(shape), (0,) * len(shape), tuple(shape), tuple(range(len(shape))))

    @classmethod
    def of_view(cls, key: str, whole: Any, view: Any) -> Self | None:
        """Returns the place of a view in a dense tensor, or None if the view is not one block of it."""
        if view.shape == whole.shape and view.stride() == whole.stride():
            return cls.all_of(key, whole.shape)
        steps = list(zip(whole.shape, whole.stride(), strict=True))
        offset = tuple(view.storage_offset() // stride % extent for extent, stride in steps)
        axis_by_stride = {stride: axis for axis, (extent, stride) in enumerate(steps) if extent > 1}
        axes = []
        for extent, stride in zip(view.shape, view.stride(), strict=True):
            axis = axis_by_stride.pop(stride, None) if extent > 1 else None
            if extent > 1 and (axis is None or offset[axis] + extent > whole.shape[axis]):
                return None
            axes.append(axis)
        return cls(key, tuple(whole.shape), offset, tuple(view.shape), tuple(axes))

    def to_whole(self, local: Any, offset: Sequence[int]) -> Shard:
        """Takes the part of this block that starts at `offset`, and returns it as a shard of the whole."""
        start, extents, strides = list(self.offset), [1] * len(self.offset), [1] * len(self.offset)
        for own, axis in enumerate(self.axes):
            if axis is not None:
                start[axis] += offset[own]
                extents[axis], strides[axis] = local.shape[own], local.stride(own)
        return Shard(local.as_strided(extents, strides), self.whole_shape, start)

    def from_whole(self, whole: Any) -> Shard | None:
        """Takes the whole tensor or a shard of it, and returns what it has of this block, if anything."""
        shard = shard_of(whole) or Shard(whole.detach(), self.whole_shape, [0] * len(self.offset))
        assert not isinstance(shard.offset, int)  # A module has no flat shards.
        local, skipped = shard.local, []
        for axis, (start, shard_start) in enumerate(zip(self.offset, shard.offset, strict=True)):
            extent = self.shape[self.axes.index(axis)] if axis in self.axes else 1
            first, end = max(start, shard_start), min(start + extent, shard_start + local.shape[axis])
            if first >= end and extent > 0:
                return None
            local = local.narrow(axis, first - shard_start, end - first)
            skipped.append(first - start)
        extents = [1 if axis is None else local.shape[axis] for axis in self.axes]
        strides = [1 if axis is None else local.stride(axis) for axis in self.axes]
        offset = [0 if axis is None else skipped[axis] for axis in self.axes]
        return Shard(local.as_strided(extents, strides), self.shape, offset)


def takes_checkpoints(module: Any, state: Mapping[str, Any]) -> bool:
    """Whether this is a transformers model whose state is all plain tensors or DTensors."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return False
    tensor = sys.modules["torch"].Tensor
    return all(isinstance(value, tensor) and not is_packed(value) for value in state.values())


def meta_model(model_class: Any, config: Any) -> Any:
    """Builds a transformers model that has shapes and no memory."""
    with sys.modules["torch"].device("meta"):
        return model_class(copy.deepcopy(config))


def checkpoint_blocks(model: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, Block | None]:
    """Maps each name in a checkpoint of `model` to its place among the module's tensors, which have `shapes`.

    The place is None for a tensor that transformers computes, such as one that it joins from several.
    """
    import torch

    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Before transformers 5, a checkpoint is the state dict.
        return {key: Block.all_of(key, shape) for key, shape in shapes.items()}

    class KeepViews(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.Tensor.contiguous, torch.Tensor.clone):
                return args[0]
            return function(*args, **kwargs or {})

    state = {key: torch.empty(tuple(shape), device="meta") for key, shape in shapes.items()}
    key_by_storage = {tensor.untyped_storage(): key for key, tensor in state.items()}
    with KeepViews():
        converted = revert_weight_conversion(model, dict(state))
    blocks: dict[str, Block | None] = {}
    for name, view in converted.items():
        key = key_by_storage.get(view.untyped_storage())
        blocks[name] = None if key is None else Block.of_view(key, state[key], view)
    return blocks


def stored_name(model: Any, name: str, stored: Collection[str]) -> str | None:
    """Finds a name among `stored`, which may be of the base model or of a model with a head."""
    prefix = f"{model.base_model_prefix}."
    return next((each for each in (name, name.removeprefix(prefix), prefix + name) if each in stored), None)


def absent_names(
    model: Any, state: Mapping[str, Any], blocks: Mapping[str, Block | None], stored: Collection[str]
) -> list[str]:
    """Lists the names in `blocks` that `stored` lacks. Of several tied parameters, one is enough."""
    found = {name for name in blocks if stored_name(model, name, stored)}
    loaded = {(id(state[block.key]), block.offset) for name in found if (block := blocks[name])}
    return [
        name
        for name, block in blocks.items()
        if name not in found and (block is None or (id(state[block.key]), block.offset) not in loaded)
    ]


def _best_blocks(model: Any, state: Mapping[str, Any], stored: Collection[str]) -> dict[str, Block | None]:
    """Returns the layout that lacks the fewest names.

    A model remembers only the conversions that its own checkpoint needed, so a new twin is asked as well.
    """
    shapes = {key: value.shape for key, value in state.items()}
    model_class = next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
    layouts: list[dict[str, Block | None]] = [
        {key: Block.all_of(key, shape) for key, shape in shapes.items()}
    ]
    layouts.append(checkpoint_blocks(model, shapes))
    if absent_names(model, state, layouts[-1], stored):
        layouts.append(checkpoint_blocks(meta_model(model_class, model.config), shapes))
    return min(reversed(layouts), key=lambda blocks: len(absent_names(model, state, blocks, stored)))


def checkpoint_targets(model: Any, state: Mapping[str, Any], stored: Collection[str]) -> dict[str, Shard]:
    """Returns what to pull into, so that a module's `state` is filled from a checkpoint with names `stored`.

    The shards are views of the module's tensors. A SchemaError says why the checkpoint does not fit.
    """
    blocks = _best_blocks(model, state, stored)
    if absent := absent_names(model, state, blocks, stored):
        raise SchemaError(f"there is no field {absent[0]}, but this model has one")
    targets, used = {}, set()
    for name, block in blocks.items():
        if (source := stored_name(model, name, stored)) is None:
            continue
        if block is None:
            raise SchemaError(
                f"transformers computes this model's tensors from {source}, which a pull cannot do: load the "
                "folder with from_pretrained(), and publish that model"
            )
        used.add(source)
        if shard := block.from_whole(state[block.key]):
            targets[source] = shard
    is_ignored = re.compile("|".join([*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())])).search
    if unused := [name for name in stored if name not in used and not is_ignored(name)]:
        raise SchemaError(f"field {unused[0]} is missing from this model")
    return targets
