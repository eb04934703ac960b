"""vLLM's weight transfer and model loading, through rlshm's weights.

vLLM finds the backend and the load format, both named "rlshm", by itself. This module is the trainer's side:

    engine = WeightTransferTrainerFactory.trainer_init(
        rlshm.vllm.InitInfo(weights, rank=rank), client=client, source=ModuleSource(model)
    )
    engine.send_weights()
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from vllm.distributed.weight_transfer import base, factory

from . import _job
from ._errors import NotFound, PeerDied, SchemaError
from ._group import Group
from ._shards import Shard
from ._weights import Weights

__all__ = ["InitInfo", "TrainerEngine"]


@dataclass
class InitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """Chooses this backend in `WeightTransferTrainerFactory.trainer_init`. Each rank gives its `rank=`."""

    backend: ClassVar[str] = "rlshm"

    weights: Weights
    """The weights that the trainer publishes to, and that vLLM reads."""
    dtype: Any = None
    """What the source's tensors are cast to, as for `Weights.publish`."""
    timeout: float | None = None
    """How long a publish may wait, in seconds."""


def _unwrapped(name: str) -> str:
    """Leaves out what DDP, torch.compile and activation checkpointing add to a parameter's name."""
    return re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)\.", "", name).removeprefix("module.")


def _local_shard(meta: Any, rank: int, local: Any) -> Any:
    """Places what `iter_local` yields on `rank`. Each axis of the mesh splits what the ones before left."""
    if meta.placements is None:
        return local
    spans = [range(extent) for extent in meta.shape]
    coordinate = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
    for placement, count, index in zip(meta.placements, meta.mesh_shape, coordinate, strict=True):
        if isinstance(placement, base.Shard):
            span = spans[placement.dim]
            size = -(-len(span) // count)
            spans[placement.dim] = span[index * size : (index + 1) * size]
    return Shard(local, meta.shape, [span.start for span in spans])


class TrainerEngine(base.TrainerWeightTransferEngine[InitInfo]):  # type: ignore[misc]
    """Publishes a `WeightSource`, and has vLLM load versions. vLLM's factory makes one on each rank."""

    init_info_cls = InitInfo

    def __init__(self, info: InitInfo, *, client: Any, source: Any = None) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info = info
        self._group: Group | None = None

    @classmethod
    def trainer_init(cls, init_info: InitInfo, *, client: Any, source: Any = None) -> Self:
        """Tells vLLM where the weights are. Without a `source`, the caller publishes the versions itself."""
        if not isinstance(init_info.weights, Weights):
            raise SchemaError(f"InitInfo takes what job.weights() returns, not {init_info.weights!r}")
        if init_info.is_sender:
            client.init_weight_transfer_engine({"weights": init_info.weights.handle})
        return cls(init_info, client=client, source=source)

    def publish(self) -> int | None:
        """Publishes the source, one tensor at a time, while vLLM goes on generating.

        Every rank calls this. Each writes its own shards, with no all-gather if the source has `iter_local`.
        Returns the version's number, or None on a rank that has only copies of what rank 0 has.
        """
        if self.source is None:
            raise SchemaError("this engine has no source=: publish with weights.publish()")
        metadata = {meta.name: meta for meta in self.source.metadata}
        writers = sorted({0}.union(*(meta.owners or () for meta in metadata.values())))
        is_local = self.source.implements_iter_local()
        pairs = self.source.iter_local() if is_local else self.source.iter_full()
        if self.rank not in writers:
            for _ in pairs:  # The source may run collectives, which the writers wait for.
                pass
            return None
        like = {
            _unwrapped(name): torch.empty(meta.shape, dtype=meta.dtype, device="meta")
            for name, meta in metadata.items()
        }
        info = self._info
        try:
            with info.weights.publishing(
                like=like, dtype=info.dtype, group=self._group_of(writers), timeout=info.timeout
            ) as draft:
                for name, tensor in pairs:
                    value = tensor.detach()
                    draft[_unwrapped(name)] = (
                        _local_shard(metadata[name], self.rank, value) if is_local else value
                    )
        except (PeerDied, TimeoutError):
            self.shutdown()  # The next publish joins the group again.
            raise
        return draft.version

    def send_weights(self, version: int | str | None = None) -> int | None:
        """Has vLLM load a version, and returns its number on rank 0. Every rank calls this.

        `version` is a number or a kept version's name. By default the source is published first or, if there
        is no source, the newest version is sent. vLLM's `weight_version` becomes the number, as text.
        """
        if version is None and self.source is not None:
            version = self.publish()
        if not self.is_sender:
            return None
        if isinstance(version, int):
            return self._load(version)
        weights = self._info.weights
        if version is None and weights.version == 0:
            raise NotFound(f'weights "{weights.name}" have no version yet: publish one first')
        held = weights._layout(version, self._info.timeout)  # A later publish may not free it.
        return self._load(held.version)

    def shutdown(self) -> None:
        """Leaves the ranks' group. The weights stay in the job."""
        if self._group is not None:
            self._group.close()
            self._group = None

    def _group_of(self, writers: list[int]) -> Group | None:
        if self._group is None and len(writers) > 1:
            weights, timeout = self._info.weights, self._info.timeout
            job = _job.open(weights.handle.rpartition("/")[0], timeout=timeout)
            self._group = job.group(
                f"vllm-{weights.name}", writers.index(self.rank), len(writers), timeout=timeout
            )
        return self._group

    def _load(self, version: int) -> int:
        try:
            self.client.start_weight_update()
        except Exception:
            # A trainer that died has left its update open, and only a finish closes one. Clients report that
            # refusal in different ways, so any failure is tried this way once.
            with suppress(Exception):
                self.client.finish_weight_update()
            self.client.start_weight_update()
        self.client.update_weights({"weights": self._info.weights.handle, "version": version})
        self.client.finish_weight_update(str(version))
        return version


# A trainer that builds no engine of its own never loads vLLM's plug-ins.
with suppress(ValueError):
    factory.WeightTransferTrainerFactory.register_engine("rlshm", TrainerEngine)
