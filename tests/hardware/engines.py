"""Large models, and how inference engines take their weights: by a CUDA IPC handle for each tensor."""

import pickle
import time

import torch
from torch import nn
from torch.multiprocessing.reductions import reduce_tensor


def linear(inputs, outputs, bias=False):
    return nn.Linear(inputs, outputs, bias, device="cuda", dtype=torch.bfloat16)


def dense_model():
    """The 339 tensors and 15 GB of Qwen2.5-7B."""
    width, inner, keys, words = 3584, 18944, 512, 152064

    def norm():
        return nn.RMSNorm(width, device="cuda", dtype=torch.bfloat16)

    def block():
        attention = [linear(width, width, True), linear(width, keys, True), linear(width, keys, True)]
        rest = [linear(width, width), linear(width, inner), linear(width, inner), linear(inner, width)]
        return nn.ModuleList([*attention, *rest, norm(), norm()])

    return nn.ModuleList([linear(width, words), *(block() for _ in range(28)), norm(), linear(width, words)])


def expert_model():
    """18,432 tensors of 128 KiB, in 48 layers of 128 experts."""
    return nn.ModuleList(
        nn.ModuleList(nn.ModuleList(linear(256, 256) for _ in range(3)) for _ in range(128))
        for _ in range(48)
    )


def handles_of(model):
    return pickle.dumps([(name, reduce_tensor(tensor.detach())) for name, tensor in model.named_parameters()])


def load_handles(parameters, handles):
    with torch.no_grad():
        for name, (rebuild, arguments) in pickle.loads(handles):
            parameters[name].copy_(rebuild(*arguments))
    torch.cuda.synchronize()


def timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began
