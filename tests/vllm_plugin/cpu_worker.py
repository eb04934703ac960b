"""One vLLM worker on the CPU, in a process that a test drives.

The configuration, the factories, the process groups, the model and the Worker's handling of an update are
vLLM's own. Its wheel has no kernels for the CPU, so no model runs, and what needs a kernel is replaced here.
"""

import hashlib
import os
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment

import rlshm

CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
CpuPlatform.get_device_communicator_cls = classmethod(
    lambda cls: "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
)
Worker._validate_triton = lambda self: None
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
# Some GPU kernels shuffle the experts here. With a shuffle, weights that are processed twice or never differ.
unquantized_fused_moe_method.convert_to_unquantized_kernel_format = lambda _, w13_weight, w2_weight, **rest: (
    w13_weight.roll(1, -1),
    w2_weight.roll(1, -1),
)

worker = None
pulled_bytes = 0
_pull = rlshm.Weights.pull


def _counted_pull(self, shards, **options):
    global pulled_bytes
    pulled_bytes += sum(shard.local.nbytes for shard in shards.values())
    return _pull(self, shards, **options)


rlshm.Weights.pull = _counted_pull


def start(rank, rendezvous, reload_mode, **arguments):
    """Starts anew, as `vllm serve` does with these arguments."""
    global worker, pulled_bytes
    worker, pulled_bytes = None, 0
    destroy_model_parallel()
    destroy_distributed_environment()
    os.environ["VLLM_RELOAD_MODE"] = reload_mode
    config = EngineArgs(
        skip_tokenizer_init=True,
        enforce_eager=True,
        distributed_executor_backend="mp",
        weight_transfer_config={"backend": "rlshm"},
        **arguments,
    ).create_engine_config()
    with set_current_vllm_config(config):
        init_worker_distributed_environment(config, rank, f"file://{rendezvous}", rank, "gloo")
        model = get_model(vllm_config=config)
        worker = Worker(config, rank, rank, "")
        worker.model_runner = SimpleNamespace(
            get_model=lambda: model, on_target_weights_replaced=lambda: None
        )
        worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), model
        )


def call(method, *arguments):
    return getattr(worker, method)(*arguments)


def reload():
    with set_current_vllm_config(worker.vllm_config):
        reload_weights(worker.vllm_config, worker.get_model(), None, None, True)


def parameters():
    """Each parameter's type, shape and a hash of its bits."""
    return {
        name: (
            str(value.dtype),
            value.shape,
            hashlib.sha256(value.detach().flatten().view(torch.uint8).numpy()).digest(),
        )
        for name, value in worker.get_model().named_parameters()
    }


def parameter_bytes():
    return sum(value.nbytes for value in worker.get_model().parameters())


def addresses():
    return [value.data_ptr() for value in worker.get_model().parameters()]
