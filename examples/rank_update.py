"""Ranks split a rollout group's members and sum their gradients, as they would with gloo.

The update is bit for bit the one that a single process makes.
"""

import multiprocessing
from typing import Any

import torch

import rlshm


def new_model() -> Any:
    torch.manual_seed(0)
    return torch.nn.ModuleDict({name: torch.nn.Linear(5, 3) for name in ("always", "first_member", "never")})


def accumulate(model: Any, members: Any) -> None:
    for member in members:
        inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(member))
        outputs = model["always"](inputs) + (model["first_member"](inputs) if member == 0 else 0)
        outputs.square().sum().backward()


def step(model: Any) -> Any:
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def alone(members: int, ranks: int) -> Any:
    """Makes the update in one process, adding the same terms in the same grouping and order."""
    model, *others = (new_model() for _ in range(ranks))
    for rank, each in enumerate([model, *others]):
        accumulate(each, range(rank, members, ranks))
    for other in others:
        for total, part in zip(model.parameters(), other.parameters(), strict=True):
            if part.grad is not None:
                total.grad += part.grad
    return step(model)


def run(job: rlshm.Job, rank: int) -> None:
    for members, size in (8, 4), (4, 3):
        if rank >= size:
            return
        group, model = job.group(f"{size} trainers", rank, size), new_model()
        accumulate(model, group.shard(members))
        group.sum_gradients(model.parameters())
        assert model["never"].weight.grad is None
        agreed = group.all_gather(torch.equal(step(model), alone(members, size)))
        if rank == 0:
            print(f"{members} members over {size} ranks: {sum(agreed)} have one process's update", flush=True)
    try:
        group.gather_stage(rank, error=ValueError("no reward") if rank == 1 else None, stage="rollout")
    except rlshm.StageError as error:
        texts = group.all_gather(str(error))
        if rank == 0:
            print(f"{texts.count(str(error))} ranks: {error}", flush=True)


if __name__ == "__main__":
    with rlshm.serve():
        job, spawn = rlshm.attach("rank-update", framework="torch"), multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=run, args=(job, rank)) for rank in range(4)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
