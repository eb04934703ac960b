"""Three collectors fill a buffer, while a trainer samples slices and broadcasts a large model to them."""

import multiprocessing
from typing import Any

import torch

import rlshm

COLLECTORS, EPISODE, WIDTH = 3, 128, 7000


def episode(collector: int, version: int) -> dict[str, Any]:
    """A stand-in for an environment: each observation is the collector, its model's version and the step."""
    step = torch.arange(EPISODE)
    observation = torch.stack(
        [torch.full_like(step, collector), torch.full_like(step, version), step, step], 1
    )
    last, never = (step == EPISODE - 1)[:, None], torch.zeros(EPISODE, dtype=torch.bool)
    return {
        "action": torch.randint(2, (EPISODE, 1)),
        "observation": observation.float(),
        "step_count": step,
        "done": never,
        "terminated": never,
        "truncated": never,
        "next": {
            "observation": observation.float() + torch.tensor([0, 0, 1, 1]),
            "reward": torch.ones(EPISODE, 1),
            "step_count": step + 1,
            "done": last,
            "terminated": last,
            "truncated": never[:, None],
        },
    }


def collect(job: rlshm.Job, collector: int) -> None:
    torch.set_num_threads(1)
    table, weights, stop = job.table("replay"), job.weights("model"), job.weights("stop")
    model = torch.nn.Linear(WIDTH, WIDTH)
    version = 0
    while not stop.version:
        version = weights.bind(model, newer_than=version)
        assert model.bias[0] == model.weight[-1, -1] == version
        table.extend(episode(collector, version))


def train(job: rlshm.Job) -> None:
    table, weights = job.table("replay", capacity=10_000), job.weights("model")
    model = torch.nn.Linear(WIDTH, WIDTH)
    collectors: list[Any] = []

    def add_collector() -> None:
        process = multiprocessing.get_context("spawn").Process(
            target=collect, args=(job, len(collectors)), daemon=True
        )
        process.start()
        collectors.append(process)

    def broadcast() -> None:
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, weights.version + 1)
        weights.wait_adopted(weights.publish(model), readers=len(collectors))

    for _ in range(COLLECTORS - 1):
        add_collector()
    broadcast()
    for step in range(1, 101):
        batch = table.sample_slices(num_slices=4, slice_len=4)  # waits for data
        assert (batch["observation"][:, 1:] == batch["next"]["observation"][:, :-1]).all()
        if step == 30:
            add_collector()  # the last collector joins late
        if step % 10 == 0:
            broadcast()

    job.weights("stop").publish({})
    for process in collectors:
        process.join()
    finished = sum(process.exitcode == 0 for process in collectors)
    print(f"{finished} collectors took version {weights.version}; the buffer has {len(table)} rows")


if __name__ == "__main__":
    with rlshm.serve(memory="2G"):
        train(rlshm.attach("collectors", framework="torch"))
