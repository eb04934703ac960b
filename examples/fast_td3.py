"""TD3 in the shape of FastTD3: many environments in torch, replay in GPU memory, and a captured update.

The rows are kept on the host too, so they outlive this process. Without a GPU, it samples the table itself.
"""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import rlshm

EPISODE_STEPS, N_STEP, GAMMA = 50, 3, 0.95
WARM_UP_STEPS = 5


class PointMasses:
    """Each environment pushes a mass in the plane, and is rewarded for being near the origin."""

    def __init__(self, count: int, device: str) -> None:
        self.count, self.device = count, device
        self.obs = self._fresh()
        self.age = torch.randint(EPISODE_STEPS, (count,), device=device)

    def _fresh(self) -> Any:
        position = 2 * torch.rand(self.count, 2, device=self.device) - 1
        return torch.cat([position, torch.zeros_like(position)], 1)

    def step(self, action: Any) -> dict[str, Any]:
        velocity = 0.8 * self.obs[:, 2:] + 0.2 * action
        position = self.obs[:, :2] + 0.2 * velocity
        distance, after = position.norm(dim=1), torch.cat([position, velocity], 1)
        terminated, truncated = distance > 3, self.age + 1 >= EPISODE_STEPS
        outcome = {"obs": after, "reward": 1 - distance, "terminated": terminated, "truncated": truncated}
        step = {"obs": self.obs, "action": action, "next": outcome}
        self.obs = torch.where((terminated | truncated)[:, None], self._fresh(), after)
        self.age = torch.where(terminated | truncated, 0, self.age + 1)
        return step


def network(inputs: int, outputs: int) -> Any:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def values(critics: Any, obs: Any, action: Any) -> Any:
    return torch.cat([critic(torch.cat([obs, action], 1)) for critic in critics], 1)


class Learner:
    def __init__(self, device: str) -> None:
        self.actor = nn.Sequential(network(4, 2), nn.Tanh()).to(device)
        self.critics = nn.ModuleList([network(6, 1), network(6, 1)]).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.optimizers = [
            torch.optim.Adam(part.parameters(), 2e-3, capturable=device != "cpu")
            for part in (self.critics, self.actor)
        ]

    def update(self, batch: Any) -> None:
        obs, after = batch["obs"], batch["next"]["obs"]
        with torch.no_grad():
            action = (self.actor(after) + 0.1 * torch.randn_like(batch["action"])).clamp(-1, 1)
            target = batch["next"]["reward"] + batch.discounts * values(self.targets, after, action).amin(1)
        self._descend(0, (values(self.critics, obs, batch["action"]) - target[:, None]).square().mean())
        self._descend(1, -values(self.critics, obs, self.actor(obs)).mean())
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.05)

    def _descend(self, which: int, loss: Any) -> None:
        self.optimizers[which].zero_grad()
        loss.backward()
        self.optimizers[which].step()


def plain_update(learner: Learner, table: rlshm.Table, batch_size: int) -> Callable[[], None]:
    return lambda: learner.update(table.sample(batch_size, n_step=N_STEP, gamma=GAMMA))


def captured_update(learner: Learner, table: rlshm.Table, batch_size: int) -> Callable[[], None]:
    mirror = table.mirror("cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # PyTorch needs a few steps before it can capture one.
        for _ in range(3):
            learner.update(mirror.sample(batch_size, n_step=N_STEP, gamma=GAMMA))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        learner.update(mirror.sample(batch_size, n_step=N_STEP, gamma=GAMMA))

    def update() -> None:
        mirror.refresh()
        graph.replay()

    return update


def train(job: rlshm.Job, device: str, steps: int) -> None:
    count, batch_size = (64, 256) if device == "cpu" else (4096, 8192)
    envs, learner = PointMasses(count, device), Learner(device)
    table = job.table("replay", 256 * count)
    rewards = []
    make_update = plain_update if device == "cpu" else captured_update
    began = time.perf_counter()
    with table.writer(count) as writer:
        for number in range(steps):
            with torch.no_grad():
                noise = 0.2 * torch.randn(count, 2, device=device)
                step = envs.step((learner.actor(envs.obs) + noise).clamp(-1, 1))
            writer.append(step, wait=False)
            rewards.append(step["next"]["reward"].mean())
            if number == WARM_UP_STEPS:
                update = make_update(learner, table, batch_size)
            if number >= WARM_UP_STEPS:
                update()
    first, last = (float(torch.stack(part).mean()) for part in (rewards[:20], rewards[-EPISODE_STEPS:]))
    rate = table.rows_written / (time.perf_counter() - began)
    print(f"on {device}, the mean reward went from {first:.2f} to {last:.2f}, at {rate:,.0f} steps a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with rlshm.serve():
        train(rlshm.attach("fast-td3", framework="torch"), arguments.device, arguments.steps)


if __name__ == "__main__":
    main()
