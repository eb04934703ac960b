"""The benchmarks of weights on a GPU. A missed target shows in the table, and fails no test."""

import statistics
import time

import engines
import pytest
import torch
from bench.measure import duration
from bench.model import gpt2
from timing import faster, seconds_each, share_of_link, verdict, within


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def flat_copy(size, source_device, target_device, parts=1):
    def memory(device):
        pins = device == "cpu" and source_device != target_device
        return torch.ones(size // parts, dtype=torch.uint8, device=device, pin_memory=pins)

    source, target = memory(source_device), memory(target_device)
    return lambda: [target.copy_(source, non_blocking=True) for _ in range(parts)]


def need_memory(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"it needs {gigabytes} GB of free GPU memory")


def compare_with_a_copy(job, found, name, model, device, floor, copy):
    weights = job.weights(name, device=device)
    calls = {"publish": lambda: weights.publish(model), "pull": lambda: weights.pull(model)}
    times = seconds_each(calls | {"copy": copy}, device=device)
    for call in calls:
        found(f"{call} {name}", within(times[call], floor, times["copy"], 1.2))
    assert torch.equal(next(model.parameters()), next(iter(weights.view().values())))


def test_a_small_model_beside_a_copy(fleeting_job, gpus, found):
    model = gpt2().to(gpus[0])
    pairs = [(torch.empty_like(each), each.detach()) for each in model.parameters()]

    def copy():
        return [target.copy_(source) for target, source in pairs]

    compare_with_a_copy(fleeting_job, found, "GPT-2", model, gpus[0], "`copy_` of each tensor", copy)


def test_a_large_model_beside_a_copy(hardware, fleeting_job, found):
    need_memory(64)
    model = engines.dense_model()
    copy = flat_copy(size_of(model), "cuda", "cuda", 2)  # in halves, or the GPU would have no room
    compare_with_a_copy(fleeting_job, found, "15 GB in 339 tensors", model, "cuda:0", "a flat copy", copy)


def test_host_weights_beside_a_pinned_copy(hardware, fleeting_job, found):
    model, weights = gpt2().cuda(), fleeting_job.weights("policy")
    times = seconds_each(
        {
            "publish": lambda: weights.publish(model),
            "publish(digest=False)": lambda: weights.publish(model, digest=False),
            "pull": lambda: weights.pull(model),
            "down": flat_copy(size_of(model), "cuda", "cpu"),
            "up": flat_copy(size_of(model), "cpu", "cuda"),
        }
    )
    for call, floor in {"publish": "down", "publish(digest=False)": "down", "pull": "up"}.items():
        found(f"host weights and GPT-2 on a GPU: `{call}`", share_of_link(times[call], times[floor]))
    assert torch.equal(next(model.parameters()).cpu(), next(iter(weights.view().values())))


def median_seconds(action, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        pause = action()
        times.append((time.perf_counter() - began, pause))
    return [statistics.median(each) for each in zip(*times[2 if rounds > 3 else 1 :], strict=True)]


@pytest.mark.parametrize(
    ("build", "name", "gigabytes", "target"),
    [("dense_model", "15 GB", 64, 2), ("expert_model", "18,432 tensors", 12, 10)],
)
def test_trainer_to_generator_beside_ipc_handles(
    hardware, fleeting_job, process, found, build, name, gigabytes, target
):
    need_memory(gigabytes)
    weights = fleeting_job.weights("policy", device="cuda:0")
    generator = process("from engines import timed")
    generator.start(
        f"import engines; model = engines.{build}(); parameters = dict(model.named_parameters())",
        weights=weights,
    )
    model = getattr(engines, build)()
    generator.result()

    def by_handles():
        return generator.run(
            "timed(engines.load_handles, parameters, handles)", handles=engines.handles_of(model)
        )

    def by(call):
        return lambda: weights.publish(model) and generator.run(f"timed(weights.{call}, model)")

    theirs, _ = median_seconds(by_handles, 3)
    for call in ("pull", "bind"):
        ours, pause = median_seconds(by(call), 7)
        found(f"trainer to generator by `{call}`, {name}", faster(ours, "IPC handles", theirs, target))
        limit = f"; 50 ms: {verdict(pause <= 0.05)}" if build == "dense_model" else ""
        found(f"the generator's pause in that `{call}`", duration(pause) + limit)
    last = list(model.parameters())[-1]
    assert generator.run("list(model.parameters())[-1][-1].tolist()") == last[-1].tolist()
