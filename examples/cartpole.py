"""DQN on CartPole: two generators and a trainer that share nothing but an rlshm job.

With --chaos, a generator, then the trainer, then the supervisor is killed, and learning carries on.
"""

import argparse
import copy
import multiprocessing
import os
import signal
import sys
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import rlshm

JOB = "cartpole"
GOAL, EPISODES = 400, 50  # the mean return to reach, over this many of the latest episodes
ENVS = 8
STEPS_PER_VERSION, UPDATES_PER_VERSION = 16, 32
BATCH, GAMMA = 128, 0.99
DEVICE = "cuda:0" if torch.cuda.is_available() and rlshm.gpu_count() else "cpu"
# The range of each component of an observation.
SCALE = torch.tensor([2.4, 2.0, 0.21, 2.0], device=DEVICE)


def q_network() -> Any:
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    return nn.Sequential(*layers).to(DEVICE)


def generate() -> None:
    """Plays with the newest policy, and writes its steps and the returns of its episodes."""
    torch.set_num_threads(1)
    job = rlshm.attach(JOB)
    replay, returns, policy = (
        job.table("replay").writer(envs=ENVS),
        job.table("returns"),
        job.weights("policy"),
    )
    envs, network, random = gymnasium.make_vec("CartPole-v1", ENVS), q_network(), np.random.default_rng()
    observation, _ = envs.reset()
    resetting, totals = np.zeros(ENVS, bool), np.zeros(ENVS)
    while True:
        version = policy.bind(network)
        epsilon = max(0.01, 1 - version / 100)
        for _ in range(STEPS_PER_VERSION):
            with torch.no_grad():
                greedy = network(torch.from_numpy(observation).to(DEVICE) / SCALE).argmax(1).cpu().numpy()
            action = np.where(random.random(ENVS) < epsilon, random.integers(2, size=ENVS), greedy)
            after, reward, terminated, truncated, _ = envs.step(action)
            outcome = {
                "observation": after,
                "reward": reward,
                "terminated": terminated,
                "truncated": truncated,
            }
            replay.append({"observation": observation, "action": action, "next": outcome}, mask=~resetting)
            observation, resetting, totals = after, terminated | truncated, totals + reward
            returns.extend({"total": totals[resetting]})
            totals[resetting] = 0
        policy.wait(version + 1)  # Waiting leaves the trainer its share of the cores.


def double_dqn_loss(online: Any, target: Any, batch: Any) -> Any:
    outcome = batch["next"]
    with torch.no_grad():
        after = outcome["observation"] / SCALE
        future = target(after).gather(1, online(after).argmax(1, keepdim=True))[:, 0]
        wanted = (1 - GAMMA) * outcome["reward"].float() + GAMMA * future * ~outcome["terminated"]
    return nn.functional.mse_loss(
        online(batch["observation"] / SCALE).gather(1, batch["action"][:, None])[:, 0], wanted
    )


def train() -> None:
    """Learns from the table. The trainer's state is in the job too, so a new trainer resumes from it."""
    torch.set_num_threads(1)
    job = rlshm.attach(JOB, framework="torch")
    replay, policy, saved = job.table("replay"), job.weights("policy"), job.weights("trainer")
    online, target = q_network(), q_network()
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3, fused=True)
    if saved.version:
        state = copy.deepcopy(dict(saved.view()))
        online.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
    while True:
        saved.publish({"network": online.state_dict(), "optimizer": optimizer.state_dict()})
        policy.publish(online)
        policy.pull(target)
        for _ in range(UPDATES_PER_VERSION):
            optimizer.zero_grad()
            double_dqn_loss(online, target, replay.sample(BATCH, device=DEVICE)).backward()
            optimizer.step()


def start(role: Any) -> Any:
    process = multiprocessing.get_context("spawn").Process(target=work, args=(role,), daemon=True)
    process.start()
    return process


def work(role: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    role()


def run(supervisor: rlshm.Supervisor, workers: dict[str, Any], chaos: bool, limit_s: float) -> bool:
    job = rlshm.attach(JOB)
    replay, returns = job.table("replay", capacity=200_000), job.table("returns", capacity=10_000)
    policy = job.weights("policy", device=DEVICE)
    print(f"learning on {DEVICE}")
    roles = {"generator 1": generate, "generator 2": generate, "trainer": train}
    workers.update({name: start(role) for name, role in roles.items()})
    # Each victim is killed 40 policy versions after the one before.
    victims, next_death = ["generator 1", "trainer", "supervisor"] if chaos else [], 40
    began = reported = time.monotonic()
    while time.monotonic() - began < limit_s:
        time.sleep(0.1)
        if failed := [name for name, process in workers.items() if not process.is_alive()]:
            sys.exit(f"{failed[0]} failed")
        if victims and policy.version >= next_death:
            victim, next_death = victims.pop(0), policy.version + 40
            os.kill(workers[victim].pid if victim in workers else supervisor.pid, signal.SIGKILL)
            print(
                f"killed {victim}; {len(replay):,} rows and policy version {policy.version} remain",
                flush=True,
            )
            if victim in workers:
                workers[victim].join()
                workers[victim] = start(roles[victim])
        latest = returns.ids()[-EPISODES:]
        mean = returns.read(latest)["total"].mean() if len(latest) else 0.0
        solved = mean >= GOAL and len(latest) == EPISODES and not victims and policy.version >= next_death
        if solved or time.monotonic() - reported >= 2:
            reported = time.monotonic()
            print(
                f"{reported - began:4.0f} s  {len(replay):7,} rows  policy version {policy.version:4}  "
                f"mean return {mean:5.1f}  {'#' * int(mean / 20)}",
                flush=True,
            )
        if solved:
            print(f"solved: mean return {mean:.1f} over the last {EPISODES} episodes")
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chaos", action="store_true", help="kill processes along the way")
    parser.add_argument("--limit", type=float, default=600, metavar="SECONDS", help="give up after this long")
    options = parser.parse_args()
    workers: dict[str, Any] = {}
    with rlshm.serve(memory="1G") as supervisor:
        try:
            if not run(supervisor, workers, options.chaos, options.limit):
                sys.exit(f"no mean return of {GOAL} within {options.limit:g} s")
        except KeyboardInterrupt:
            sys.exit("interrupted")
        finally:
            for process in workers.values():
                process.kill()


if __name__ == "__main__":
    main()
