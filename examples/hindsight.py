"""Hindsight replay on bit flipping, where a random policy almost never sees a reward.

The agent flips one of 14 bits at each step, and is rewarded only if all of them equal the goal. `future=`
gives each sampled step a state that its episode reached later, and the trainer pretends that this was the
goal. Run it with --plain to see the same DQN fail without that.
"""

import copy
import sys

import torch
from torch import Tensor, nn

import rlshm

BITS, ENVS, BATCH, GAMMA = 14, 32, 256, 0.9


def values(network: nn.Module, bits: Tensor, goal: Tensor) -> Tensor:
    result: Tensor = network(torch.cat([bits, goal], -1) * 2.0 - 1)
    return result


def play(network: nn.Module, writer: rlshm.Writer, exploration: float) -> float:
    """Stores one episode of each environment, and returns the share that reached their goals."""
    bits, goal = torch.rand(2, ENVS, BITS) < 0.5
    running, solved = torch.ones(ENVS, dtype=torch.bool), torch.zeros(ENVS, dtype=torch.bool)
    for step in range(BITS):
        greedy = values(network, bits, goal).argmax(-1)
        action = torch.where(torch.rand(ENVS) < exploration, torch.randint(BITS, (ENVS,)), greedy)
        after = bits ^ nn.functional.one_hot(action, BITS).bool()
        solved |= (after == goal).all(-1)
        outcome = {"bits": after, "done": solved | (step == BITS - 1)}
        writer.append({"bits": bits, "goal": goal, "action": action, "next": outcome}, mask=running)
        bits, running = after, ~solved
    return float(solved.float().mean())


def loss_of(network: nn.Module, target: nn.Module, batch: rlshm.Batch, hindsight: float) -> Tensor:
    goal = torch.where(torch.rand(BATCH, 1) < hindsight, batch["reached"], batch["goal"])
    after = batch["next"]["bits"]
    with torch.no_grad():
        later = values(target, after, goal).amax(-1).clamp(0, 1)
        wanted = torch.where((after == goal).all(-1), 1.0, GAMMA * later)
    chosen = values(network, batch["bits"], goal).gather(1, batch["action"][:, None])
    return nn.functional.mse_loss(chosen[:, 0], wanted)


def main() -> None:
    hindsight = 0.0 if "--plain" in sys.argv else 0.8
    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    with rlshm.serve():
        table = rlshm.attach("bit-flipping", framework="torch").table("replay", 50_000)
        table.seed(0)
        writer = table.writer(ENVS)
        for _ in range(100):
            play(network, writer, exploration=0.2)
            target = copy.deepcopy(network)
            for _ in range(20):
                batch = table.sample(BATCH, future={"reached": "next.bits"})
                optimizer.zero_grad()
                loss_of(network, target, batch, hindsight).backward()
                optimizer.step()
        solved = sum(play(network, writer, exploration=0) for _ in range(10)) / 10
    print(f"reached {solved:.0%} of the goals")


if __name__ == "__main__":
    main()
