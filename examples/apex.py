"""Ape-X on an Atari game: vector environments, prioritized n-step replay, and each frame stored once.

Learning a game takes millions of steps, and so a GPU and many cores.
"""

import argparse
import multiprocessing
import sys
import time
from typing import Any

import ale_py
import gymnasium
import numpy as np
import torch
from torch import nn

import rlshm

JOB = "apex"
GAMMA, N_STEP, TARGET_EVERY, PUBLISH_EVERY = 0.99, 3, 2500, 20
DEVICE = "cuda:0" if torch.cuda.is_available() and rlshm.gpu_count() else "cpu"


def make_env(game: str) -> Any:
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def q_network(actions: int) -> Any:
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)
    return nn.Sequential(
        *convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)
    )


@torch.no_grad()  # type: ignore[untyped-decorator]
def values_of(network: Any, obs: Any) -> Any:
    return network(torch.from_numpy(obs) / 255).numpy()


def act(options: argparse.Namespace, number: int) -> None:
    """Runs one actor, whose environments each explore at a rate of their own.

    A step's first priority is the actor's own TD error.
    """
    torch.set_num_threads(1)
    job, count = rlshm.attach(JOB), options.envs
    replay, returns, policy = job.table("replay").writer(count), job.table("returns"), job.weights("policy")
    envs = gymnasium.vector.SyncVectorEnv([lambda: make_env(options.game)] * count)
    network, random, each = q_network(envs.single_action_space.n), np.random.default_rng(), np.arange(count)
    epsilon = 0.4 ** (1 + 7 * (number * count + each) / max(options.actors * count - 1, 1))
    version, (obs, _) = policy.pull(network), envs.reset()
    values, resetting, totals = values_of(network, obs), np.zeros(count, bool), np.zeros(count)
    while True:
        version = policy.pull(network, newer_than=version)
        action = np.where(random.random(count) < epsilon, envs.action_space.sample(), values.argmax(1))
        after, reward, terminated, truncated, _ = envs.step(action)
        chosen, values, clipped = (
            values[each, action],
            values_of(network, after),
            np.sign(reward, dtype=np.float32),
        )
        outcome = {"obs": after, "reward": clipped, "terminated": terminated, "truncated": truncated}
        error = clipped + GAMMA * values.max(1) * ~terminated - chosen
        replay.append({"obs": obs, "action": action, "next": outcome}, mask=~resetting, priority=abs(error))
        obs, resetting, totals = after, terminated | truncated, totals + reward
        returns.extend({"total": totals[resetting]})
        totals[resetting] = 0


def td_errors(online: Any, target: Any, batch: Any) -> Any:
    with torch.no_grad():
        after = batch["next"]["obs"] / 255
        future = target(after).gather(1, online(after).argmax(1, keepdim=True))[:, 0]
    chosen = online(batch["obs"] / 255).gather(1, batch["action"][:, None])[:, 0]
    return batch["next"]["reward"] + batch.discounts * future - chosen


def learn(options: argparse.Namespace, actors: list[Any]) -> None:
    job = rlshm.attach(JOB, framework="torch")
    replay = job.table(
        "replay",
        options.capacity,
        alpha=0.6,
        frame_stack={"obs": 4},
        next_of={"obs": ("next", "obs")},
        min_size=options.capacity // 20,
        samples_per_insert=8,
    )
    returns, policy = job.table("returns", 100, like={"total": 0.0}), job.weights("policy")
    online, target = (q_network(make_env(options.game).action_space.n).to(DEVICE) for _ in range(2))
    optimizer = torch.optim.Adam(online.parameters(), 1e-4, eps=1.5e-4)
    policy.publish(online)
    for actor in actors:
        actor.start()
    update, reported = 0, time.monotonic()
    while update < options.updates:
        if not any(actor.is_alive() for actor in actors):
            sys.exit("the actors have failed")
        try:
            batch = replay.sample(
                options.batch, beta=0.4, n_step=N_STEP, gamma=GAMMA, device=DEVICE, timeout=1
            )
        except rlshm.Timeout:
            continue
        if update % TARGET_EVERY == 0:
            target.load_state_dict(online.state_dict())
        errors = td_errors(online, target, batch)
        optimizer.zero_grad()
        (
            batch.weights * nn.functional.huber_loss(errors, 0 * errors.detach(), reduction="none")
        ).mean().backward()
        optimizer.step()
        replay.update_priorities(batch.ids, errors.abs())
        if (update := update + 1) % PUBLISH_EVERY == 0:
            policy.publish(online)
        if update == options.updates or time.monotonic() - reported > 10:
            reported, held = time.monotonic(), job.status()["things"][0]["bytes"]
            mean = f"{returns.sample(1000)['total'].mean():.1f}" if len(returns) else "unknown"
            table = f"{replay.rows_written} steps, table of {held / 1e6:.0f} MB"
            print(f"{update} updates, {table}, mean return {mean}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong")
    for name, default in {
        "actors": 2,
        "envs": 4,
        "capacity": 100_000,
        "batch": 64,
        "updates": 1_000_000,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    actors = [
        spawn.Process(target=act, args=(options, number), daemon=True) for number in range(options.actors)
    ]
    with rlshm.serve():
        try:
            learn(options, actors)
        finally:
            for actor in actors:
                if actor.is_alive():
                    actor.kill()


if __name__ == "__main__":
    main()
