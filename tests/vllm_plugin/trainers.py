"""Trainers, as they are written against vLLM's factory."""

import functools
import os
import signal
from multiprocessing.connection import Client

import torch
from engines import new_model
from vllm.distributed.weight_transfer.base import ModuleSource, ParamMeta, WeightSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import rlshm
import rlshm.vllm


def connect(weights, client, source=None, rank=0, **options):
    info = rlshm.vllm.InitInfo(weights, rank=rank, **options)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DyingSource(ModuleSource):
    def iter_local(self):
        for count, pair in enumerate(super().iter_local()):
            if count == 5:
                die()
            yield pair


class DyingClient:
    """Sends each call to the test's socket, and dies when it is about to make the call `fatal`."""

    def __init__(self, socket, fatal):
        self.connection, self.fatal = Client(socket), fatal

    def __getattr__(self, method):
        def call(*arguments):
            if method == self.fatal:
                die()
            self.connection.send((method, arguments))
            self.connection.recv()

        return call


def send_and_die(handle, socket, kind, seed, fatal):
    source = (DyingSource if fatal == "publish" else ModuleSource)(new_model(kind, seed))
    connect(rlshm.open(handle, framework="torch"), DyingClient(socket, fatal), source).send_weights()


class Stages(WeightSource):
    """Two pipeline stages, each with whole tensors of its own."""

    def __init__(self, model, rank):
        self.state, self.rank = dict(model.named_parameters()), rank

    @functools.cached_property
    def metadata(self):
        return [
            ParamMeta(name, value.dtype, value.shape, owners=(int("layers.1." in name),))
            for name, value in self.state.items()
        ]

    def iter_full(self):
        return ((name, self.state[name]) for name in self.owned_names(self.rank))


def publish_on_ranks(handle, rendezvous, rank, kind, seed, how):
    """Publishes from one of two ranks, twice, and returns the versions."""
    from torch.distributed.fsdp import fully_shard
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    destroy_model_parallel()
    destroy_distributed_environment()
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    model = new_model(kind, seed)
    if how == "fsdp":
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    elif how == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    source = Stages(model, rank) if how == "stages" else ModuleSource(model)
    info = rlshm.vllm.InitInfo(rlshm.open(handle, framework="torch"), rank=rank, timeout=60)
    engine = rlshm.vllm.TrainerEngine(info, client=None, source=source)
    try:
        return [engine.publish(), engine.publish()]
    finally:
        engine.shutdown()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
