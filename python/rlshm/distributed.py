"""Weights between machines, over `torch.distributed`. Each machine has a supervisor of its own."""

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
from ._weights import Weights

__all__ = ["relay"]


def _describe(node: Any, tensors: list[Any], places: dict[Any, int]) -> Any:
    """As JSON, with each tensor's number in `tensors`. Tied ones have the same."""
    if isinstance(node, torch.Tensor):
        place = places.setdefault((node.data_ptr(), node.dtype, node.shape), len(tensors))
        tensors[place : place + 1] = [node]
        return {"tensor": place}
    if isinstance(node, BatchedDict):
        return {"batch": [_describe(node.data, tensors, places), node.batch_size]}
    if is_named_tuple(node):
        return {"named": [node._fields, _describe(list(node), tensors, places)]}
    if isinstance(node, dict):
        return {"dict": [[key, _describe(child, tensors, places)] for key, child in node.items()]}
    if isinstance(node, list | tuple):
        kind = "list" if isinstance(node, list) else "tuple"
        return {kind: [_describe(child, tensors, places) for child in node]}
    if isinstance(node, np.generic):
        return {"scalar": [node.dtype.name, node.tobytes().hex()]}
    if type(node) is int:
        return {"integer": hex(node)}
    return {"bytes": node.hex()} if isinstance(node, bytes) else {"plain": node}


def _build(described: dict[str, Any], tensors: list[Any]) -> Any:
    ((kind, content),) = described.items()
    match kind:
        case "tensor":
            return tensors[content]
        case "batch":
            return BatchedDict(_build(content[0], tensors), content[1])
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


def _home_of(weights: Weights) -> str:
    """The same for two ranks only if they share these weights. A socket's path repeats across containers."""
    socket, _, name = weights.handle.removeprefix("rlshm:").rpartition("#")
    return f"{status(socket)['id']}#{name}"


class _Line:
    """JSON and tensors, since torch's calls for objects unpickle."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        # The configuration reads as "cpu:gloo,cuda:nccl", also for a group that was made with no backend.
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

    def agree(self, value: Any, error: Exception | None) -> list[Any]:
        gathered = self.gather([value, error and f"{type(error).__name__}: {error}"])
        if failures := [f"rank {rank}: {text}" for rank, (_, text) in enumerate(gathered) if text]:
            raise StageError(f"distributed relay failed: {'; '.join(failures)}") from error
        return [each for each, _ in gathered]


def relay(weights: Weights, process_group: Any = None, *, src: int = 0, timeout: float | None = None) -> int:
    """Publishes the newest version of rank `src`'s weights at every other supervisor, and returns its number.

    Every rank of the group calls this. The version keeps its number, and a supervisor that has that one or a
    later is left as it is. Ranks may share a supervisor. `timeout` is for the source's first version.
    """
    line = _Line(dist.group.WORLD if process_group is None else process_group)
    if not 0 <= src < line.size:
        raise SchemaError(f"src={src} is not one of the group's {line.size} ranks")
    tensors: list[Any] = []
    own: dict[str, Any] = {}
    error = None
    try:
        own |= {"home": _home_of(weights), "version": weights.version}
        if line.rank == src:
            reader = _job.open(weights.handle, framework="torch")
            version, tree, hidden = _core.weights_view_whole(reader._capsule, timeout)
            own |= {"version": version, "tree": _describe(tree, tensors, {}), "hidden": hidden}
            own["tensors"] = [[str(each.dtype).removeprefix("torch."), each.shape] for each in tensors]
    except Error as failure:
        error = failure
    ranks = line.agree(own, error)
    source, homes = ranks[src], [each["home"] for each in ranks]
    is_behind = [each["version"] < source["version"] and each["home"] != source["home"] for each in ranks]
    if not any(is_behind):
        return int(source["version"])

    publishes, received = is_behind[line.rank] and homes.index(own["home"]) == line.rank, []
    for place, (dtype, shape) in enumerate(source["tensors"]):
        tensor = (
            tensors[place]
            if line.rank == src
            else torch.empty(shape, dtype=getattr(torch, dtype), device=line.device)
        )
        tensor = line.broadcast(tensor, src)
        received += [tensor] if publishes else []
    try:
        if publishes:
            tree, hidden, version = _build(source["tree"], received), source["hidden"], source["version"]
            _core.weights_publish(weights._capsule, tree, hidden, 0, None, None, version, 0, False, None)
    except Error as failure:
        error = failure
    line.agree(None, error)
    return int(source["version"])
