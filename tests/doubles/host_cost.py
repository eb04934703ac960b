"""`make bench-mirror`: the host's time in one `mirror.sample`, on a driver that does nothing."""

import timeit

import fake_gpu
import numpy as np
import torch

import rlshm

ROW = {
    "obs": np.zeros(244, "f"),
    "action": np.zeros(19, "f"),
    "reward": np.float32(0),
    "terminated": False,
    "truncated": False,
    "next_obs": np.zeros(244, "f"),
}


def microseconds(action):
    return min(timeit.repeat(action, number=10_000, repeat=7)) * 100


with rlshm.serve():
    table = rlshm.attach("cost").table("replay", 1000)
    for _ in range(10):
        table.append(ROW)
    mirror, arrays = table.mirror(0), fake_gpu.batch_like(ROW, 256, discounts="f")
    # The extension reads a capsule with no Python code, as it does a tensor.
    out = rlshm.Batch({key: array.__dlpack__() for key, array in arrays.items()})
    out.ids, out.discounts = arrays.ids.__dlpack__(), arrays.discounts.__dlpack__()
    mirror.sample(256, out=out)
    fake_gpu.variable("idle").value = True
    small = torch.zeros(8)
    print(f"mirror.sample(256, out=): {microseconds(lambda: mirror.sample(256, out=out)):.2f} µs")
    print(f"with n_step=3: {microseconds(lambda: mirror.sample(256, n_step=3, out=out)):.2f} µs")
    print(
        f"three small torch calls: {microseconds(lambda: (small + small, small.abs(), small.neg())):.2f} µs"
    )
