"""Workers change their tensors in place, and the main process sees them stacked, with no transfer."""

import argparse
import multiprocessing

import torch

import rlshm

WORKERS, SHAPE = 2, (32, 50, 3, 84, 84)


def work(own: rlshm.SharedTree, rounds: int) -> None:
    for _ in range(rounds):
        own["a"] += 1
    own["b"] = 0
    if own["a"].is_cuda:
        torch.cuda.synchronize()


def main(location: str) -> None:
    job = rlshm.attach("shared-tensors", framework="torch")
    like = {"a": torch.zeros(()).expand(SHAPE), "b": torch.ones(()).expand(SHAPE)}
    stack = job.shared(
        "workers",
        like,
        count=WORKERS,
        backing="file" if location == "file" else "memory",
        device="cuda" if location == "cuda" else None,
    )
    a, b = stack["a"], stack["b"]
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=(stack[index], index + 1)) for index in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    ranges = [[int(end) for end in each.aminmax()] for each in a]
    print(f"a is {list(a.shape)}, and ranges over {ranges}; b has {int(b.count_nonzero())} nonzero values")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("location", nargs="?", default="memory", choices=["memory", "file", "cuda"])
    location = parser.parse_args().location
    with rlshm.serve():
        main(location)
