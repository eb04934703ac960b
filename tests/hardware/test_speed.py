"""The GPU benchmarks. A missed target shows in the table, and fails no test."""

import numpy as np
import torch
from bench.measure import duration, race
from bench.model import gpt2, linear


def finished(device, action):
    return lambda: (action(), torch.get_device_module(device).synchronize(device))


def verdict(met):
    return "met" if met else "MISSED"


def test_weights_beside_a_copy(job, gpus, found):
    device = gpus[0]
    for name, build in {"Linear": linear, "GPT-2": gpt2}.items() if device != "cpu" else [("Linear", linear)]:
        source, target, weights = build().to(device), build().to(device), job.weights(name, device=device)
        pairs = [
            (to.detach(), of.detach())
            for to, of in zip(target.parameters(), source.parameters(), strict=True)
        ]
        times = race(
            {
                "publish": lambda: weights.publish(source),  # noqa: B023
                "pull": lambda: weights.pull(target),  # noqa: B023
                "copy": finished(device, lambda: [to.copy_(of) for to, of in pairs]),  # noqa: B023
            }
        )
        for operation in ("publish", "pull"):
            ratio = times[operation] / times["copy"]
            found(
                f"{operation} {name}",
                f"{duration(times[operation])}, {ratio:.2f}x `copy_`; within 1.2x: {verdict(ratio <= 1.2)}",
            )
        assert torch.equal(pairs[0][1], next(iter(weights.view().values())))


def test_pixel_batches_beside_a_pinned_copy(job, gpus, found):
    device, table = gpus[0], job.table("pixels", 50_000 if gpus != ["cpu"] else 1000)
    stack = np.full((1000, 4, 84, 84), 7, np.uint8)
    for _ in range(table.capacity // 1000):
        table.extend(
            {
                "obs": stack,
                "action": np.zeros(1000, int),
                "reward": np.zeros(1000, np.float32),
                "next": {"obs": stack},
            }
        )
    pinned = torch.ones(2 * stack[:256].size, dtype=torch.uint8, pin_memory=device != "cpu")
    target, batches = pinned.to(device, copy=True), table.batches(256, device=device)
    times = race(
        {
            "`sample`": finished(device, lambda: [table.sample(256, device=device).ids for _ in range(20)]),
            "`batches`": finished(device, lambda: [next(batches).ids for _ in range(20)]),
            "copy": finished(device, lambda: [target.copy_(pinned, non_blocking=True) for _ in range(20)]),
        }
    )
    for name in ("`sample`", "`batches`"):
        share = times["copy"] / times[name]
        found(
            f"256 pixel rows by {name}",
            f"{duration(times[name] / 20)}, {share:.0%} of a pinned copy; 80%: {verdict(share >= 0.8)}",
        )
    assert (next(batches)["obs"] == 7).all()
