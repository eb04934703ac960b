"""The benchmarks of replay on a GPU. A missed target shows in the table, and fails no test."""

import importlib.util
import itertools

import pytest
import torch
from bench.measure import duration
from timing import faster, seconds_each, share_of_link, verdict, within

pytestmark = pytest.mark.usefixtures("hardware")

ENVS, CALLS, GAMMA = 4096, 20, 0.99
# A row's observation, and the steps of each environment that the table holds.
SHAPES = {
    "2 KB": ((244,), torch.float32, ENVS, 256),
    "2 KB, odd": ((243,), torch.float32, ENVS, 256),
    "pixel": ((4, 84, 84), torch.uint8, 256, 128),
}


def random_steps(shape, dtype, envs, steps):
    def observations():
        return torch.randint(255, (steps, envs, *shape), dtype=torch.uint8, device="cuda").to(dtype)

    return {
        "obs": observations(),
        "action": torch.rand(steps, envs, 19, device="cuda"),
        "reward": torch.rand(steps, envs, device="cuda"),
        "terminated": torch.rand(steps, envs, device="cuda") < 0.01,
        "truncated": torch.rand(steps, envs, device="cuda") < 0.01,
        "next_obs": observations(),
    }


def filled_table(job, data):
    steps, envs = data["reward"].shape
    table = job.table("replay", steps * envs)
    writer = table.writer(envs)
    for step in range(steps):
        writer.append({key: column[step] for key, column in data.items()})
    return table, writer


def row_bytes(data):
    return sum(column[0, 0].nbytes for column in data.values())


class TorchBuffer:
    """A dict of CUDA tensors, as fast learners keep replay."""

    def __init__(self, data):
        self.steps, self.envs = data["reward"].shape
        self.rows = {key: column.flatten(0, 1) for key, column in data.items()}
        self.ends = self.rows["terminated"] | self.rows["truncated"]
        self.offsets = self.envs * torch.arange(3, device="cuda")
        self.powers = GAMMA ** torch.arange(3, device="cuda")

    def sample(self, count):
        ids = torch.randint(self.steps * self.envs, (count,), device="cuda")
        return {key: column[ids] for key, column in self.rows.items()}

    def sample_three_steps(self, count):
        ids = torch.randint((self.steps - 2) * self.envs, (count,), device="cuda")
        chains = ids[:, None] + self.offsets
        ends = self.ends[chains]
        counts = ends.cumsum(1) == ends
        steps = counts.sum(1)
        last = ids + (steps - 1) * self.envs
        batch = {key: self.rows[key][ids] for key in ("obs", "action")}
        batch |= {key: self.rows[key][last] for key in ("next_obs", "terminated", "truncated")}
        batch["reward"] = (self.rows["reward"][chains] * self.powers * counts).sum(1)
        return batch | {"discounts": GAMMA**steps * ~batch["terminated"]}


def torchrl_buffer(rows):
    if not importlib.util.find_spec("torchrl"):
        return None
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    buffer = ReplayBuffer(storage=LazyTensorStorage(len(rows["reward"]), device="cuda"))
    buffer.extend(TensorDict(rows, [len(rows["reward"])]))
    return buffer


def flat_copy(source, size):
    """Each copy reads other memory, as a sample does, and not the cache."""
    source = source.reshape(-1).view(torch.uint8)
    target = source.new_empty(size)
    parts = itertools.cycle([part[:size] for part in source.split(size + -size % 512)[:-1]])
    return lambda: target.copy_(next(parts))


def in_graphs(contenders):
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, action in contenders.items():
        with torch.cuda.graph(graphs[name]):
            for _ in range(CALLS):
                action()
    times = seconds_each({name: graph.replay for name, graph in graphs.items()}, 3)
    return {name: seconds / CALLS for name, seconds in times.items()}


def beside_peers(times):
    ours, flat = times["rlshm"], times["a flat copy"]
    peers = {name: seconds for name, seconds in times.items() if name not in ("rlshm", "a flat copy")}
    others = "".join(
        f"{name} {duration(seconds)}: {seconds / ours:.1f}x faster; " for name, seconds in peers.items()
    )
    met = min(peers.values()) >= 2 * ours or ours <= 1.25 * flat
    return (
        f"{duration(ours)}; {others}a flat copy {duration(flat)}: {ours / flat:.2f}x the time; "
        f"2x, or 1.25x the copy: {verdict(met)}"
    )


def compare_samples(found, what, mirror, peer, torchrl, count, size):
    plain = {
        "rlshm": lambda: mirror.sample(count),
        "torch": lambda: peer.sample(count),
        "a flat copy": flat_copy(peer.rows["obs"], size),
    }
    with_torchrl = plain | ({"TorchRL": lambda: torchrl.sample(count)} if torchrl else {})
    found(f"mirror: {what}", beside_peers(seconds_each(with_torchrl, CALLS)))
    found(f"mirror: {what}, in a graph", beside_peers(in_graphs(plain)))
    returns = {
        "rlshm": lambda: mirror.sample(count, n_step=3, gamma=GAMMA),
        "torch": lambda: peer.sample_three_steps(count),
    }
    for where, times in {"": seconds_each(returns, CALLS), ", in a graph": in_graphs(returns)}.items():
        found(f"mirror: {what}, `n_step=3`{where}", faster(times["rlshm"], "torch", times["torch"], 3))


@pytest.mark.parametrize(
    ("name", "counts"), [("2 KB", [256, 32768]), ("2 KB, odd", [32768]), ("pixel", [256])]
)
def test_a_mirror_beside_replay_in_torch(fleeting_job, found, name, counts):
    data = random_steps(*SHAPES[name])
    table, _ = filled_table(fleeting_job, data)
    mirror, peer = table.mirror("cuda:0"), TorchBuffer(data)
    torchrl = torchrl_buffer(peer.rows)
    for count in counts:
        compare_samples(
            found, f"{count:,} rows ({name})", mirror, peer, torchrl, count, count * row_bytes(data)
        )
    batch = mirror.sample(256)
    assert all(torch.equal(batch[key], column[batch.ids]) for key, column in peer.rows.items())
    mirror.close()


def pinned_copy(size, to_gpu=True):
    pair = (
        torch.empty(size, dtype=torch.uint8, device="cuda"),
        torch.ones(size, dtype=torch.uint8).pin_memory(),
    )
    target, source = pair if to_gpu else reversed(pair)
    return lambda: target.copy_(source, non_blocking=True)


def test_appends_and_refreshes_beside_a_pinned_copy(fleeting_job, found):
    data = random_steps(*SHAPES["2 KB"][:3], 64)
    table, writer = filled_table(fleeting_job, data)
    step, size = {key: column[0] for key, column in data.items()}, ENVS * row_bytes(data)
    on_host, down = {key: column.cpu().pin_memory() for key, column in step.items()}, pinned_copy(size, False)
    times = seconds_each(
        {
            "rlshm": lambda: writer.append(step),
            "floor": lambda: (down(), torch.cuda.synchronize(), writer.append(on_host)),
        },
        CALLS,
    )
    found(
        "append 4,096 CUDA rows", within(times["rlshm"], "a pinned copy and an append", times["floor"], 1.2)
    )

    mirror = table.mirror("cuda:0")
    for steps in (1, 16):
        times = seconds_each(
            {"rlshm": mirror.refresh, "copy": pinned_copy(steps * size)},
            before=lambda: (mirror.refresh(), [writer.append(on_host) for _ in range(steps)]),  # noqa: B023
        )
        found(f"mirror: refresh of {steps * ENVS:,} rows", share_of_link(times["rlshm"], times["copy"]))
    out, tiny = mirror.sample(1), torch.zeros(1, device="cuda")
    times = seconds_each({"rlshm": lambda: mirror.sample(1, out=out), "torch": lambda: tiny.add_(1)}, 200)
    found("mirror: the host's cost of `sample(out=)`", within(times["rlshm"], "`add_`", times["torch"], 3))
    assert torch.equal(out["obs"].cpu(), table.read(out.ids)["obs"])


def test_pixel_batches_beside_a_pinned_copy(fleeting_job, found):
    data = random_steps(*SHAPES["pixel"])
    table, _ = filled_table(fleeting_job, data)
    batches = table.batches(256, device="cuda:0")
    times = seconds_each(
        {
            "sample": lambda: table.sample(256, device="cuda:0"),
            "batches": lambda: next(batches),
            "copy": pinned_copy(256 * row_bytes(data)),
        },
        5 * CALLS,
    )
    for name in ("sample", "batches"):
        found(f"256 pixel rows by `{name}(device=)`", share_of_link(times[name], times["copy"]))
    batch = next(batches)
    assert torch.equal(batch["obs"], data["obs"].flatten(0, 1)[batch.ids])
