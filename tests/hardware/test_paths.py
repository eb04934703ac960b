"""Weights and batches through PyTorch's own tensors, streams and allocator."""

import itertools
import os
import re
import signal
import time

import pytest
import torch
from processes import ROOT, eventually
from rows import assert_whole, assert_whole_slices, model, rows, tree_map, value_of

KINDS = pytest.mark.parametrize("legacy", [False, True], ids=["fd", "legacy"])


def on(device, tree):
    return tree_map(lambda leaf: torch.as_tensor(leaf).to(device), dict(tree))


def as_numpy(tree):
    return tree_map(lambda leaf: leaf.cpu().numpy(), dict(tree))


def network(device):
    layers = torch.nn.Sequential(
        torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)
    )
    layers[2].weight = layers[0].weight
    return layers.to(device).eval()


def kept_on(job, device, legacy=False):
    return job.weights("policy", device=device, legacy_ipc=legacy and device != "cpu")


def keep_busy(device):
    if device != "cpu":
        torch.cuda._sleep(200_000_000)


@KINDS
def test_every_pairing_of_places(job, gpus, legacy):
    weights, places = kept_on(job, gpus[0], legacy), ["cpu", *gpus]
    for source in places:
        published = network(source)
        weights.publish(published)
        for target in places:
            pulled, bound = network(target), network(target)
            weights.pull(pulled)
            weights.bind(bound)
            for state in (pulled.state_dict(), bound.state_dict(), weights.view(device=target)):
                assert {str(value.device) for value in state.values()} == {target}
                torch.testing.assert_close(
                    on("cpu", state), on("cpu", published.state_dict()), rtol=0, atol=0
                )
            assert bound[2].weight is bound[0].weight
            inputs = torch.ones(2, 300, device=target)
            torch.testing.assert_close(bound(inputs), pulled(inputs))
    assert gpus == ["cpu"] or torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64])
def test_the_kernel_casts_as_torch_does(job, gpus, dtype):
    state = {str(size): torch.randn(size, 3, device=gpus[-1]).t() for size in range(1, 200)}
    state["large"] = torch.randn(1_000_003, device=gpus[-1])
    weights = kept_on(job, gpus[-1])
    weights.publish(state, dtype=dtype)
    view = weights.view()
    assert all(torch.equal(view[key].double(), value.to(dtype).double()) for key, value in state.items())


def test_streams_are_respected(job, gpus):
    device = gpus[-1]
    weights, state = kept_on(job, device), on(device, model(0))
    module = torch.get_device_module(device)
    with module.stream(module.Stream() if device == "cpu" else module.Stream(device)):
        keep_busy(device)
        [value.fill_(1) for value in state.values()]
        weights.publish(state)
        view = weights.view()
        keep_busy(device)
        late = {key: value.clone() for key, value in view.items()}
        del view
    for value in range(2, 6):
        weights.publish(model(value))
    module.synchronize(device)
    assert value_of(late) == 1


def test_readers_on_every_gpu_outlive_a_publisher_and_the_supervisor(supervisor, job, gpus, process):
    weights = kept_on(job, gpus[0])
    readers = [process("weights = job.weights('policy')", job=job, device=device) for device in gpus]
    for value in range(1, 5):
        publisher = process("import torch; weights = job.weights('policy')", job=job)
        publisher.run(
            f"weights.publish(tree_map(lambda a: torch.tensor(a).to('{gpus[0]}'), model({value}, 1 << 20)))"
        )
        publisher.kill()
        if value == 3:
            os.kill(supervisor.pid, signal.SIGKILL)
        [reader.start("value_of(weights.view(device=device))") for reader in readers]
        assert [reader.result() for reader in readers] == [value] * len(gpus)
    assert job.status()["things"][0].get("replicas", 0) >= len(gpus) - 1
    job.checkpoint("saved")
    weights.publish(model(9))
    [reader.kill() for reader in readers]
    eventually(lambda: len(job.status()["clients"]) == 1)
    job.restore("saved")
    assert value_of(weights.view()) == 4


@KINDS
def test_a_thousand_publishes_take_no_more_memory(job, gpus, legacy):
    weights, state = kept_on(job, gpus[0], legacy), on(gpus[0], model(1, 1 << 18))

    def used_after(count):
        for _ in range(count):
            weights.publish(state)
            weights.pull(state)
        return job.status()["memory_bytes"] if gpus == ["cpu"] else -torch.cuda.mem_get_info(0)[0]

    before = used_after(10)
    assert used_after(1000) - before < 32 << 20


def test_rows_from_and_batches_to_every_gpu(job, gpus):
    for device in gpus:
        table = job.table(device, 5000, numa=None if device == "cpu" else device)
        table.extend(on(device, rows(1, 0, 5000, 512)))
        keep_busy(device)
        batches = [table.sample(256, device=device) for _ in range(5)]
        batches += [batch for _, batch in zip(range(20), table.batches(256, device=device), strict=False)]
        for batch in batches:
            assert str(batch["payload"].device) == device and torch.equal(
                batch["next"]["serial"].cpu(), batch.ids
            )
            assert_whole(as_numpy(batch))
        assert_whole_slices(as_numpy(table.sample_slices(8, 4, device=device)))


def test_nccl_fills_the_replicas(capfd, job, gpus, found):
    if len(gpus) < 2:
        pytest.skip("a broadcast needs two GPUs")
    weights = kept_on(job, gpus[0])
    for value in (1, 2, 3):
        weights.publish(model(value, 1 << 24))
        began = time.perf_counter()
        assert [value_of(weights.view(device=device)) for device in gpus[1:]] == [value] * (len(gpus) - 1)
    assert "NCCL failed" not in capfd.readouterr().err
    found(
        f"268 MB by NCCL to {len(gpus) - 1} GPUs, and checked there",
        f"{(time.perf_counter() - began) * 1e3:.1f} ms",
    )


def test_priorities_returns_and_masks_on_the_gpu(job, gpus):
    device, table = gpus[0], job.table("replay", 100, alpha=1.0, next_of={"obs": "next_obs"})
    obs = torch.arange(11.0, device=device)[None, :, None]
    steps = {
        "obs": obs[:, :-1],
        "next_obs": obs[:, 1:],
        "reward": torch.ones_like(obs[:, 1:, 0]),
        "terminated": obs[:, 1:, 0] == 10,
    }
    ids = table.writer(1).extend(steps, mask=steps["reward"] > 0, priority=steps["reward"])
    table.update_priorities(ids.to(device), obs[:, 1:, 0])
    batch = next(table.batches(64, slice_len=12, pad=True, n_step=2, gamma=0.5, beta=1.0, device=device))
    assert {str(label.device) for label in (batch.weights, batch.discounts, batch.mask)} == {device}
    assert batch.discounts[0].tolist() == [0.25] * 8 + [0] * 4 and batch.mask.sum() == 640
    assert sum(len(part["obs"]) for part in table.epoch(4, device=device)) == 10


def test_the_documented_samples_run(hardware, job):
    trained = []
    model = torch.nn.Linear(3, 3).to("cuda:0", torch.bfloat16)
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/gpu.md").read_text(), re.DOTALL))
    exec(code, {"job": job, "torch": torch, "itertools": itertools, "model": model, "train": trained.append})
    assert [len(batch["obs"]) for batch in trained] == [32768] * 2 + [256] * 10
    assert trained[0]["reward"].unique().tolist() == [pytest.approx(2.9701)] and trained[-1]["obs"].is_cuda
