"""Engines put rollouts under their ids for trainers and an evaluator, as with Mooncake, then resume."""

import multiprocessing
import random
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import rlshm

ROLLOUTS, ENGINES, SAVE_EVERY = 10, 2, 4


def generate(job: rlshm.Job, engine: int) -> None:
    cursor = job.get("cursor") if "cursor" in job else 0
    for rollout in range(cursor + engine, ROLLOUTS, ENGINES):
        rng = random.Random(rollout)
        samples = [
            {
                "index": index,
                "reward": rng.random(),
                "tokens": rng.choices(range(50), k=rng.randrange(9)),
            }
            for index in range(8)
        ]
        job.put(f"rollout/{rollout}", samples)


def train(job: rlshm.Job, rank: int) -> None:
    ranks = job.group("actors", rank, 2)
    cursor, model = (job.get("cursor"), job.get("model")) if "cursor" in job else (0, np.zeros(50))
    for rollout in range(cursor, ROLLOUTS):
        samples, update = job.get(f"rollout/{rollout}", timeout=None), np.zeros(50)
        for index in ranks.shard(len(samples)):
            np.add.at(update, samples[index]["tokens"], samples[index]["reward"])
        model += ranks.all_reduce(update)
        if rank == 0 and (rollout + 1) % SAVE_EVERY == 0:
            job.put("model", model)
            job.put("cursor", rollout + 1)
            job.checkpoint(f"rollout-{rollout + 1}")
    if rank == 0:
        job.put("result", model)


def evaluate(job: rlshm.Job, rollout: int) -> None:
    try:
        rewards = [sample["reward"] for sample in job.get(f"rollout/{rollout}")]
        print(f"rollout {rollout} has a mean reward of {np.mean(rewards):.2f}", flush=True)
    except rlshm.NotFound as error:
        print(error, flush=True)


def run(job: rlshm.Job, *roles: tuple[Callable[[rlshm.Job, int], None], int]) -> None:
    processes = [
        multiprocessing.get_context("spawn").Process(target=role, args=(job, n)) for role, n in roles
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def run_all_roles(job: rlshm.Job) -> Any:
    run(job, *((generate, engine) for engine in range(ENGINES)), (train, 0), (train, 1))
    return job.get("result")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        with rlshm.serve(state):
            job = rlshm.attach("rollout-store")
            first = run_all_roles(job)
            run(job, (evaluate, 3))
            run(job, (evaluate, ROLLOUTS))
        with rlshm.serve(state):
            job = rlshm.attach("rollout-store")
            job.restore("rollout-4")
            cursor = job.get("cursor")
            print(
                f"resumed from rollout {cursor}; the same model: {np.array_equal(run_all_roles(job), first)}"
            )
