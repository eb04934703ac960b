"""Reading a version in a vLLM worker: choosing it with the other workers, holding it, and copying from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from . import _job
from ._errors import Error, SchemaError
from ._hf_layout import Block
from ._weights import Weights

Result = TypeVar("Result")

# How long a worker waits for the supervisor, unless it is told otherwise.
TIMEOUT_S = 60.0
# Tensors that must be copied whole are fetched about this much at a time.
_BATCH_BYTES = 256 << 20


def open_weights(location: Any, timeout: float | None) -> Weights:
    """Opens weights for reading, by their handle or as "JOB/NAME" on the default supervisor."""
    if not isinstance(location, str) or "/" not in location:
        raise SchemaError(f'"weights" is a handle or "JOB/NAME", not {location!r}')
    if not location.startswith("rlshm:"):
        job_name, _, name = location.partition("/")
        job = _job.attach(job_name, framework="torch", read_only=True, timeout=timeout)
        return job.weights(name, timeout=timeout)
    opened = _job.open(location, framework="torch", read_only=True, timeout=timeout)
    if not isinstance(opened, Weights):
        raise SchemaError(f"{location} is the handle of a {type(opened).__name__}, not of weights")
    return opened


def _gather(groups: Sequence[Any], result: Any, cause: str | None) -> list[tuple[Any, str | None]]:
    outcomes = [(result, cause)]
    for group in groups:
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, outcomes, group=group.cpu_group)
            outcomes = [outcome for part in gathered for outcome in part]
    return outcomes


def on_every_worker(groups: Sequence[Any], step: Callable[[], Result]) -> list[Result]:
    """Runs a step, and returns every worker's result. If the step fails on any worker, it fails on all.

    `groups` are vLLM's process groups, one for each axis of the grid of workers.
    """
    try:
        own = step()
    except Exception as error:
        _gather(groups, None, f"{type(error).__name__}: {error}")
        raise
    outcomes = _gather(groups, own, None)
    if causes := [cause for _, cause in outcomes if cause]:
        raise Error(f"another worker failed: {causes[0]}")
    return [result for result, _ in outcomes]


@dataclass(frozen=True)
class Part:
    """A tensor to fill with the part of `block` that starts at `offset`."""

    block: Block
    offset: Sequence[int]
    tensor: Any


class HeldVersion:
    """One version, which stays readable until `release`, whatever is published meanwhile."""

    def __init__(
        self, weights: Weights, version: int | str | None, device: Any, timeout: float | None
    ) -> None:
        self._weights, self._device, self._timeout = weights, device, timeout
        # A view would make a context on the GPU that has the version, or a whole replica on this worker's.
        self.number, arrays, self._holder = weights._layout(version, timeout)
        if not arrays:
            self.release()
            raise SchemaError(f"{self} is not a flat dict of tensors: publish a model or its state dict")
        self.shapes = {key: shape for key, (_, shape, _) in arrays.items()}
        self.dtypes = {key: getattr(torch, dtype) for key, (dtype, _, _) in arrays.items()}
        self._is_on_host = all(is_on_host for _, _, is_on_host in arrays.values())

    def __str__(self) -> str:
        return f'version {self.number} of weights "{self._weights.name}"'

    def release(self) -> None:
        self._holder = None

    def fill(self, parts: Iterable[Part]) -> None:
        """Copies just these parts. A pull takes one shard of each array, so there may be several pulls."""
        pulls: list[dict[str, Any]] = []
        taken: dict[str, int] = {}
        for part in parts:
            turn = taken[part.block.key] = taken.get(part.block.key, -1) + 1
            if turn == len(pulls):
                pulls.append({})
            pulls[turn][part.block.key] = part.block.to_whole(part.tensor, part.offset)
        for shards in pulls:
            self._weights.pull(shards, strict=False, version=self.number, timeout=self._timeout)

    def tensors(self, layout: Mapping[str, Block]) -> Iterator[tuple[str, Any]]:
        """Yields whole tensors for a model's `load_weights`, which cuts its slices out of them.

        In host memory they are views, so only those slices are read. A view of a GPU's memory would fault in
        a loader that works in place, so from a GPU they are copies.
        """
        if not self._is_on_host:
            yield from self.copies(layout)
            return
        view = self._weights.view(version=self.number, device="cpu", timeout=self._timeout)
        for name, block in layout.items():
            shard = block.from_whole(view[block.key])
            assert shard is not None
            yield name, shard.local.contiguous()

    def copies(self, layout: Mapping[str, Block]) -> Iterator[tuple[str, Any]]:
        """Yields a copy of each tensor on this worker's device, and fetches a batch at a time."""
        batch: dict[str, Part] = {}
        batch_bytes = 0
        for count, (name, block) in enumerate(layout.items(), 1):
            tensor = torch.empty(block.shape, dtype=self.dtypes[block.key], device=self._device)
            batch[name] = Part(block, [0] * len(block.shape), tensor)
            batch_bytes += tensor.nbytes
            if batch_bytes >= _BATCH_BYTES or count == len(layout):
                self.fill(batch.values())
                yield from ((name, part.tensor) for name, part in batch.items())
                batch, batch_bytes = {}, 0


def hold_together(
    groups: Sequence[Any], hold: Callable[[int | str | None], HeldVersion], version: int | str | None
) -> HeldVersion:
    """Holds the same version on every worker, even if one is published while they choose.

    The workers move to the highest number that any has seen, which that worker holds meanwhile.
    """
    held: list[HeldVersion] = []

    def choose(wanted: int | str | None) -> int:
        if not held or held[-1].number != wanted:
            held.append(hold(wanted))
        return held[-1].number

    try:
        numbers = on_every_worker(groups, lambda: choose(version))
        if len(set(numbers)) > 1:
            on_every_worker(groups, lambda: choose(max(numbers)))
        return held.pop()
    finally:
        for other in held:
            other.release()
