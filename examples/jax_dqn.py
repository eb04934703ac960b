"""DQN in JAX on CartPole. A generator process acts by the newest weights, and a jitted trainer learns.

Batches arrive as pytrees of JAX arrays, and each version of the weights as a new tree. The program uses the
supervisor at $RLSHM_SOCKET, or else a private one.
"""

import contextlib
import itertools
import multiprocessing
import os
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import rlshm

BATCH, GOOD_RETURN, MOST_UPDATES = 128, 150, 30_000
Params = list[dict[str, Any]]


def new_params() -> Params:
    sizes, keys = itertools.pairwise([4, 64, 64, 2]), jax.random.split(jax.random.key(0), 3)
    return [
        {"w": jax.random.normal(key, size) / size[0] ** 0.5, "b": jnp.zeros(size[1])}
        for key, size in zip(keys, sizes, strict=True)
    ]


def values(params: Params, obs: Any) -> Any:
    for layer in params[:-1]:
        obs = jax.nn.relu(obs @ layer["w"] + layer["b"])
    return obs @ params[-1]["w"] + params[-1]["b"]


def generate(replay: rlshm.Table, weights: rlshm.Weights, job: rlshm.Job) -> None:
    env, random, act = gymnasium.make("CartPole-v1"), np.random.default_rng(), jax.jit(values)
    params, version, returns = jax.eval_shape(new_params), 0, []
    while True:
        params, version = weights.get(like=params, newer_than=version)
        (obs, _), steps, ended = env.reset(), 0, False
        while not ended:
            explores = random.random() < max(0.05, 1 - version / 20)
            action = int(random.integers(2) if explores else np.argmax(np.asarray(act(params, obs))))
            after, reward, terminated, truncated, _ = env.step(action)
            outcome = {"obs": after, "reward": reward, "terminated": terminated, "truncated": truncated}
            replay.append({"obs": obs, "action": action, "next": outcome})
            obs, steps, ended = after, steps + 1, terminated or truncated
        returns.append(steps)
        job.put("return", float(np.mean(returns[-10:])))


def update(state: dict[str, Params], batch: Any) -> dict[str, Params]:
    def loss(params: Params) -> Any:
        chosen = values(params, batch["obs"])[jnp.arange(BATCH), batch["action"]]
        later = values(state["target"], batch["next"]["obs"]).max(1)
        return jnp.mean((batch["next"]["reward"] + batch.discounts * later - chosen) ** 2)

    grads = jax.grad(loss)(state["params"])
    squares = jax.tree.map(lambda old, grad: 0.99 * old + 0.01 * grad**2, state["squares"], grads)
    params = jax.tree.map(lambda p, g, s: p - 1e-3 * g / (s**0.5 + 1e-6), state["params"], grads, squares)
    target = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, state["target"], params)
    return {"params": params, "target": target, "squares": squares}


def train(replay: rlshm.Table, weights: rlshm.Weights, job: rlshm.Job) -> str:
    params, step = new_params(), jax.jit(update)
    state = {"params": params, "target": params, "squares": jax.tree.map(jnp.ones_like, params)}
    for updates in range(MOST_UPDATES):
        if updates % 50 == 0:
            weights.publish(state["params"])
            if (mean_return := job.get("return", timeout=None)) >= GOOD_RETURN:
                break
        state = step(state, replay.sample(BATCH, n_step=5, gamma=0.99))
    return f"after {updates} updates, the generator's mean return is {mean_return:.0f}"


if __name__ == "__main__":
    with contextlib.nullcontext() if "RLSHM_SOCKET" in os.environ else rlshm.serve():
        job = rlshm.attach("jax-dqn", framework="jax", mode="replace")
        # Python's numbers would make fields of 64 bits, which JAX does not have by default.
        obs = np.zeros(4, np.float32)
        outcome = {"obs": obs, "reward": np.float32(0), "terminated": False, "truncated": False}
        row = {"obs": obs, "action": np.int32(0), "next": outcome}
        replay = job.table("replay", 50_000, like=row, min_size=500, samples_per_insert=32)
        resources = replay, job.weights("policy"), job
        generator = multiprocessing.get_context("spawn").Process(target=generate, args=resources, daemon=True)
        generator.start()
        print(train(*resources))
        generator.kill()
