"""The entry point by which vLLM finds `rlshm.vllm`.

vLLM calls `register` in each of its processes, whether or not it uses rlshm. This module therefore lies
outside the rlshm package, and registers only names: rlshm is imported when one of them is chosen.
"""

from contextlib import suppress
from typing import Any


def register() -> None:
    """Registers the weight-transfer engines and the model loader. A second call changes nothing."""
    try:
        from vllm.distributed.weight_transfer import factory
        from vllm.model_executor import model_loader

        workers, trainers = factory.WeightTransferEngineFactory, factory.WeightTransferTrainerFactory
    except (ImportError, AttributeError):
        return  # An exception here would keep an older vLLM from starting at all.

    class LazyLoader(model_loader.BaseModelLoader):  # type: ignore[misc]
        """Stands in for the loader, since vLLM registers loaders only as classes."""

        def __new__(cls, load_config: Any) -> Any:
            from rlshm._vllm_loader import ModelLoader

            return ModelLoader(load_config)

    with suppress(ValueError):  # Importing rlshm.vllm registers this one too.
        trainers.register_engine("rlshm", "rlshm.vllm", "TrainerEngine")
    with suppress(ValueError):
        workers.register_engine("rlshm", "rlshm._vllm_worker", "WorkerEngine")
        model_loader.register_model_loader("rlshm")(LazyLoader)
