"""A learner hands its weights to a generator, as with torchstore, and then two ranks publish shards."""

import asyncio
import multiprocessing
from typing import Any

import torch

import rlshm
import rlshm.torchstore as ts

STEPS = 3


def new_model() -> Any:
    return torch.nn.Sequential(torch.nn.Linear(64, 101), torch.nn.ReLU(), torch.nn.Linear(101, 8))


async def learn(ranks: rlshm.Group) -> None:
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(16, 64)).square().mean().backward()
        optimizer.step()
        await ts.put_state_dict(model.state_dict(), "policy")
        ranks.barrier()
        ours, theirs = ranks.all_gather(model.state_dict())
        assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    print(f"the generator had the learner's weights after each of {STEPS} steps", flush=True)


async def generate(ranks: rlshm.Group) -> None:
    model = new_model().to("cuda" if torch.cuda.is_available() else "cpu")
    for _ in range(STEPS):
        ranks.barrier()
        await ts.get_state_dict("policy", user_state_dict=model.state_dict())
        ranks.all_gather(model.state_dict())


def reshard(job: rlshm.Job, ranks: rlshm.Group) -> None:
    """Each rank publishes some rows and pulls some columns. A DTensor would need no Shard."""
    weights, whole = job.weights("sharded"), torch.arange(35.0).view(7, 5)
    row, column = 4 * ranks.rank, 3 * ranks.rank
    weights.publish({"w": rlshm.Shard(whole[row : row + 4], whole.shape, (row, 0))}, group=ranks)
    wanted = whole[:, column : column + 3]
    columns = torch.zeros(wanted.shape)
    weights.pull({"w": rlshm.Shard(columns, whole.shape, (0, column))}, group=ranks)
    if all(ranks.all_gather(torch.equal(columns, wanted))) and ranks.rank == 0:
        print("rows from two ranks came back as columns", flush=True)


def run(rank: int) -> None:
    job = rlshm.attach("weight-sync", framework="torch")
    ranks = job.group("ranks", rank, 2)
    asyncio.run(generate(ranks) if rank else learn(ranks))
    reshard(job, ranks)


if __name__ == "__main__":
    with rlshm.serve():
        generator = multiprocessing.get_context("spawn").Process(target=run, args=(1,), daemon=True)
        generator.start()
        run(0)
        generator.join()
