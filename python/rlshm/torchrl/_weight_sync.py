"""Sending a collector's weights to its workers through rlshm."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl import weight_update
from torchrl.collectors import Collector

from .. import _job
from .._errors import SchemaError
from .._weights import Weights


class _Transport:
    """One process's access to the weights. A version never changes, so no worker gets a mix of two."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.version = 0

    def send_weights(self, weights: Any) -> None:
        nested = weights if isinstance(weights, TensorDictBase) else TensorDict(weights).unflatten_keys(".")
        self.weights.publish(nested.data)

    def receive_weights(self, timeout: float | None = None, *, model: Any, strategy: Any, **_: Any) -> Any:
        """Applies the newest version to the model and returns it, or returns None if the model has it."""
        if self.weights.version == self.version:
            return None
        view = self.weights.view(timeout=timeout)
        weights = TensorDict(dict(view))
        is_on_meta = any(parameter.is_meta for parameter in model.parameters())
        strategy.apply_weights(model, weights.clone() if is_on_meta else weights, inplace=not is_on_meta)
        self.version = view.version
        return weights


class WeightSyncScheme(weight_update.WeightSyncScheme):  # type: ignore[misc]
    """A TorchRL weight sync scheme that sends a collector's weights to its workers through `Weights`.

    Give the collector `weight_sync_schemes={"policy": WeightSyncScheme(job.weights("policy"))}`.
    `update_policy_weights_()` then publishes a version and does not wait. Each worker takes the newest
    version before its model's next call, whoever published it, so a dead or stopped worker delays nobody.
    """

    handle: str
    """The handle of the weights, by which each worker opens them."""
    read_only: bool
    """Whether the weights were opened read-only, so that a send is Denied."""

    def __init__(self, weights: Weights) -> None:
        super().__init__("tensordict")
        if not isinstance(weights, Weights):
            raise SchemaError(f"the argument is from job.weights(), not a {type(weights).__name__}")
        self.handle, self.read_only = weights.handle, weights.read_only
        self._hook: Any = None

    def create_transport(self, **_: Any) -> _Transport:
        """Opens the weights in this process, and returns the transport that TorchRL sends and receives by."""
        return _Transport(_job.reopen(self, "torch"))

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__()) | {"_shared_transport": None, "_hook": None}

    def _init_on_sender_impl(
        self, *, model_id: str | None = None, context: Any = None, model: Any = None, **_: Any
    ) -> None:
        """Publishes a first version before any worker starts, so that none takes one from an earlier run."""
        self.model_id, self.context, self.shared_transport = model_id, context, self.create_transport()
        if (
            first := self.prepare_weights(model, model_id, self.strategy, context)
        ) is not None and not first.is_empty():
            self.shared_transport.send_weights(first)

    def _setup_connection_and_weights_on_sender_impl(self, *, weights: Any = None, **_: Any) -> None:
        if weights is not None:
            self.send(weights)

    def send(self, weights: Any = None, worker_ids: Any = None) -> None:
        """Publishes `weights`, by default those of the collector's model, as a version for all workers."""
        if worker_ids is not None:
            raise SchemaError("a version is for all workers, so worker_ids= must be None")
        prepared = self.prepare_weights(weights, self.model_id, self.strategy, self.context)
        if prepared is None:
            raise SchemaError("the collector has no model of its own: pass the weights to send")
        self.shared_transport.send_weights(prepared)
        if isinstance(self.context, Collector):  # A single-process collector is its own worker.
            self.receive()

    def _init_on_receiver_impl(
        self, *, model_id: str, context: Any = None, model: Any = None, **options: Any
    ) -> None:
        self.model_id, self.context, self.shared_transport = model_id, context, self.create_transport()
        self.worker_idx = options.get("worker_idx")
        self._model_ref = None
        if model is not None:
            self.model = model

    def _setup_connection_and_weights_on_receiver_impl(self, **_: Any) -> None:
        self.model = self.model  # The setter installs the hook.
        self.receive()

    @property
    def model(self) -> Any:
        """The model that receives the weights.

        In a worker, it gets a hook that updates it before each call.
        """
        return super().model

    @model.setter
    def model(self, model: Any) -> None:
        weight_update.WeightSyncScheme.model.fset(self, model)
        if self.initialized_on_receiver and model is not None:
            self.shutdown()
            self.shared_transport.version = 0
            self._hook = model.register_forward_pre_hook(lambda *_: self._take_newest())

    def _take_newest(self) -> None:
        self.receive()

    def receive(self, timeout: float | None = None) -> Any:
        """Applies the newest version to the model and returns it, or returns None if the model has it."""
        return self.shared_transport.receive_weights(timeout, model=self.model, strategy=self.strategy)

    def shutdown(self) -> None:
        """Removes the hook that updates the model."""
        if self._hook is not None:
            self._hook.remove()
