"""Copying weights between machines over `torch.distributed`. Each machine has a supervisor of its own."""

import json
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from . import _core, _job
from ._convert import numpy_dtype
from ._errors import Error, SchemaError, StageError
from ._named import is_named_tuple, named_tuple
from ._results import BatchedDict
from ._supervisor import status
from ._types import Stored
from ._weights import Weights

__all__ = ["relay"]


def _describe(node: Any, tensors: list[Any], indexes: dict[Any, int]) -> Any:
    """Describes a tree as JSON. Each tensor is added to `tensors`, tied ones once, and named by its index."""
    if isinstance(node, torch.Tensor):
        index = indexes.setdefault((node.data_ptr(), node.dtype, node.shape), len(tensors))
        tensors[index : index + 1] = [node]
        return {"tensor": index}
    if isinstance(node, BatchedDict):
        return {"batch": [_describe(node.data, tensors, indexes), node.batch_size]}
    if isinstance(node, Stored):
        return {"typed": [node.name, _describe(node.tree, tensors, indexes), node.is_packed]}
    if is_named_tuple(node):
        return {"named": [node._fields, _describe(list(node), tensors, indexes)]}
    if isinstance(node, dict):
        return {"dict": [[key, _describe(child, tensors, indexes)] for key, child in node.items()]}
    if isinstance(node, list | tuple):
        kind = "list" if isinstance(node, list) else "tuple"
        return {kind: [_describe(child, tensors, indexes) for child in node]}
    if isinstance(node, np.generic):
        return {"scalar": [node.dtype.name, node.tobytes().hex()]}
    if type(node) is int:
        return {"integer": hex(node)}
    return {"bytes": node.hex()} if isinstance(node, bytes) else {"plain": node}


def _build(described: dict[str, Any], tensors: list[Any]) -> Any:
    """Builds the tree that `_describe` described."""
    ((kind, content),) = described.items()
    match kind:
        case "tensor":
            return tensors[content]
        case "batch":
            return BatchedDict(_build(content[0], tensors), content[1])
        case "typed":
            return Stored(content[0], _build(content[1], tensors), content[2])
        case "named":
            return named_tuple(tuple(content[0]), _build(content[1], tensors))
        case "dict":
            return {key: _build(child, tensors) for key, child in content}
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(_build(child, tensors) for child in content)
        case "scalar":
            name, data = content
            return np.frombuffer(bytes.fromhex(data), name if name in np.sctypeDict else numpy_dtype(name))[0]
        case "integer":
            return int(content, 16)
        case "bytes":
            return bytes.fromhex(content)
    return content


def _identity_of(weights: Weights) -> str:
    """Returns a text that two ranks have in common only if they share these weights.

    The handle will not do, since a socket's path repeats across machines and containers.
    """
    socket, _, name = weights.handle.removeprefix("rlshm:").rpartition("#")
    return f"{status(socket)['id']}#{name}"


class _Channel:
    """Sends JSON and tensors over a process group. torch's own calls for objects would unpickle."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        # The configuration is like "cpu:gloo,cuda:nccl", also for a group that was made with no backend.
        has_cpu = "cpu:" in dist.get_backend_config(group)
        self.device = torch.device("cpu") if has_cpu else torch.device("cuda", torch.cuda.current_device())

    def broadcast(self, tensor: Any, src: int) -> Any:
        sent = tensor.to(self.device)
        if sent.numel():
            dist.broadcast(sent.view(-1).view(torch.uint8), dist.get_global_rank(self.group, src), self.group)
        return sent

    def gather(self, value: Any) -> list[Any]:
        text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        size = torch.tensor([len(text)], device=self.device)
        dist.all_reduce(size, dist.ReduceOp.MAX, self.group)
        texts = [
            torch.full((int(size),), ord(" "), dtype=torch.uint8, device=self.device)
            for _ in range(self.size + 1)
        ]
        texts[-1][: len(text)] = text
        dist.all_gather(texts[:-1], texts[-1], self.group)
        return [json.loads(each.cpu().numpy().tobytes()) for each in texts[:-1]]

    def agree(self, value: Any, error: Exception | None = None) -> list[Any]:
        """Returns each rank's value or, if any rank has an error, raises the same StageError on all."""
        gathered = self.gather([value, error and f"{type(error).__name__}: {error}"])
        if failures := [f"rank {rank}: {text}" for rank, (_, text) in enumerate(gathered) if text]:
            raise StageError(f"distributed relay failed: {'; '.join(failures)}") from error
        return [each for each, _ in gathered]


def relay(weights: Weights, process_group: Any = None, *, src: int = 0, timeout: float | None = None) -> int:
    """Publishes the newest version of rank `src`'s weights at every other supervisor, and returns its number.

    Every rank of the process group calls this. The version keeps its number, and a supervisor that has that
    version or a later one is left as it is. Ranks may share a supervisor. `timeout` limits the wait for the
    source's first version.
    """
    channel = _Channel(dist.group.WORLD if process_group is None else process_group)
    if not 0 <= src < channel.size:
        raise SchemaError(f"src={src} is not one of the group's {channel.size} ranks")
    tensors: list[Any] = []
    own: dict[str, Any] = {}
    try:
        own |= {"identity": _identity_of(weights), "version": weights.version}
        if channel.rank == src:
            reader = _job.reopen(weights, "torch")
            version, tree, hidden = _core.weights_view_whole(reader._capsule, timeout)
            own |= {"version": version, "tree": _describe(tree, tensors, {}), "hidden": hidden}
            own["tensors"] = [[str(each.dtype).removeprefix("torch."), each.shape] for each in tensors]
    except Error as failure:
        channel.agree(None, failure)
    ranks = channel.agree(own)
    source, identities = ranks[src], [each["identity"] for each in ranks]
    is_behind = [
        each["version"] < source["version"] and each["identity"] != source["identity"] for each in ranks
    ]
    if not any(is_behind):
        return int(source["version"])

    publishes, received = is_behind[channel.rank] and identities.index(own["identity"]) == channel.rank, []
    for index, (dtype, shape) in enumerate(source["tensors"]):
        tensor = (
            tensors[index]
            if channel.rank == src
            else torch.empty(shape, dtype=getattr(torch, dtype), device=channel.device)
        )
        tensor = channel.broadcast(tensor, src)
        received += [tensor] if publishes else []
    try:
        if publishes:
            tree, hidden, version = _build(source["tree"], received), source["hidden"], source["version"]
            _core.weights_publish(
                weights._capsule, (tree, hidden, None), (0, (), version, 0, False), None, None
            )
    except Error as failure:
        channel.agree(None, failure)
    channel.agree(None)
    return int(source["version"])
