"""The worker's side of the weight-transfer engine.

A trainer makes three calls, and may die after any of them, so only the last changes the model:

- start_weight_update does nothing.
- update_weights has all workers hold one version and check it. It fails on all of them or on none.
- finish_weight_update copies that version, from vLLM's start_reload to its finish_reload.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm import distributed
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from ._errors import SchemaError
from ._hf_layout import Block
from ._vllm_layout import checkpoint_layout
from ._vllm_reading import TIMEOUT_S, HeldVersion, Part, hold_together, on_every_worker, open_weights
from ._weights import Weights

# A pull casts between these types as PyTorch does.
_CAST_BY_PULL = {torch.float16, torch.bfloat16, torch.float32}


@dataclass
class WorkerInitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    weights: str


@dataclass
class WorkerUpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    version: int | str | None = None
    weights: str | None = None  # With this, an engine that has restarted needs no new init.


class _Loading:
    """How versions with one set of names, shapes and types go into a model."""

    def __init__(self, model: Any, model_config: Any, held: HeldVersion) -> None:
        self._model, self._shapes, self._dtypes = model, held.shapes, held.dtypes
        self._layout = checkpoint_layout(model, model_config, held.shapes)
        self._plan: Any = None
        try:
            reload.check_plannable(model)
            self._can_plan = True
        except RuntimeError:
            self._can_plan = False

    def suits(self, model: Any, held: HeldVersion) -> bool:
        return model is self._model and held.shapes == self._shapes and held.dtypes == self._dtypes

    def load(self, held: HeldVersion) -> None:
        """Writes this worker's parameters. Call it between start_reload and finish_reload."""
        if not self._can_plan:
            self._model.load_weights(held.tensors(self._layout))
            return
        if self._plan is None:
            metadata = [
                base.ParamMeta(name, self._dtypes[block.key], block.shape)
                for name, block in self._layout.items()
            ]
            self._plan = reload.plan_loads(self._model, metadata)
        parts: list[Part] = []
        unplanned: dict[str, Block] = {}
        for name, block in self._layout.items():
            if (own := self._parts_of(name, block)) is None:
                unplanned[name] = block
            else:
                parts += own
                for write in self._plan.entries[name].writes:
                    mark_loaded(self._model, f"{write.module}.{write.tensor}".removeprefix("."))
        held.fill(parts)
        if unplanned:
            self._model.load_weights(held.tensors(unplanned))

    def _parts_of(self, name: str, block: Block) -> list[Part] | None:
        """Returns the parameters' slices that a tensor goes to, or None if a pull cannot put it there."""
        if (destinations := self._plan.get_dest(name)) is None:
            return None
        parts = []
        for box, tensor in destinations:
            types = {tensor.dtype, self._dtypes[block.key]}
            if len(types) > 1 and not types <= _CAST_BY_PULL:
                return None
            try:
                shaped = tensor.view([end - start for start, end in box])
            except RuntimeError:  # The loader scatters one axis over several.
                return None
            parts.append(Part(block, [start for start, _ in box], shaped))
        return parts


class WorkerEngine(base.WeightTransferEngine[WorkerInitInfo, WorkerUpdateInfo]):  # type: ignore[misc]
    """Loads the version that a trainer names."""

    init_info_cls = WorkerInitInfo
    update_info_cls = WorkerUpdateInfo
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self._location: str | None = None
        if vllm_config.load_config.load_format == "rlshm":
            self._location = vllm_config.load_config.model_loader_extra_config["weights"]
        self._loading: _Loading | None = None
        self._weights: Weights | None = None
        self._held: HeldVersion | None = None

    def init_transfer_engine(self, init_info: WorkerInitInfo) -> None:
        self._weights = open_weights(init_info.weights, TIMEOUT_S)
        self._location = init_info.weights

    def start_weight_update(self) -> None:
        self._release()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Leaves out the base class's wait for an accelerator, since nothing is copied yet."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: WorkerUpdateInfo) -> None:
        if not isinstance(update_info.version, int) and self.parallel_config.data_parallel_size > 1:
            raise SchemaError(
                'data-parallel replicas could choose different versions: give "version" a number'
            )
        groups = [distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group()]
        self._release()
        held = self._held = hold_together(
            groups, lambda version: self._hold(update_info.weights, version), update_info.version
        )
        try:
            on_every_worker(groups, lambda: self._prepare(held))
        except BaseException:
            self._release()
            raise

    def finish_weight_update(self) -> None:
        if self._held is None or self._loading is None:
            return
        try:
            reload.start_reload(self.model)
            with torch.no_grad():
                self._loading.load(self._held)
            reload.finish_reload(self.model, self.model_config, self.device)
        finally:
            self._release()

    def shutdown(self) -> None:
        self._release()
        self._weights = None

    def _hold(self, location: str | None, version: int | str | None) -> HeldVersion:
        if location is None and self._location is None:
            raise SchemaError('no weights are chosen: give "weights" in init_info or in update_info')
        if self._weights is None or location not in (None, self._location):
            self.init_transfer_engine(WorkerInitInfo(location or self._location or ""))
        assert self._weights is not None
        return HeldVersion(self._weights, version, self.device, TIMEOUT_S)

    def _prepare(self, held: HeldVersion) -> None:
        if self._loading is None or not self._loading.suits(self.model, held):
            try:
                self._loading = _Loading(self.model, self.model_config, held)
            except SchemaError as error:
                raise SchemaError(f"{held}: {error}") from None

    def _release(self) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None
