"""The smallest whole program: a generator and a trainer, with NumPy alone.

The generator acts by the newest weights. The trainer learns which of two actions pays for each observation.
The program uses the supervisor at $RLSHM_SOCKET, or else a private one.
"""

import contextlib
import multiprocessing
import os
import time

import numpy as np

import rlshm


def generate(replay: rlshm.Table, weights: rlshm.Weights) -> None:
    random, policy, version = np.random.default_rng(), {"w": np.zeros((2, 4))}, 0
    while True:
        version = weights.pull(policy, newer_than=version)
        obs = random.normal(size=4)
        action = int(random.integers(2) if random.random() < 0.1 else np.argmax(policy["w"] @ obs))
        replay.append({"obs": obs, "action": action, "reward": 1.0 if action == (obs[0] > 0) else -1.0})


def train(replay: rlshm.Table, weights: rlshm.Weights) -> float:
    w = np.zeros((2, 4))
    for _ in range(100):
        weights.wait_adopted(weights.publish({"w": w}))
        batch = replay.sample(256)
        errors = batch["reward"] - (w[batch["action"]] * batch["obs"]).sum(1)
        np.add.at(w, batch["action"], 0.001 * errors[:, None] * batch["obs"])
        time.sleep(0.005)
    return float(replay.read(replay.ids()[-500:])["reward"].mean())


if __name__ == "__main__":
    with contextlib.nullcontext() if "RLSHM_SOCKET" in os.environ else rlshm.serve():
        job = rlshm.attach("linear")
        resources = job.table("replay", capacity=100_000), job.weights("policy")
        multiprocessing.get_context("spawn").Process(target=generate, args=resources, daemon=True).start()
        print(f"the generator's mean reward is {train(*resources):.2f}, of at most 0.90 on average")
