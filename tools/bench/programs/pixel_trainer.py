"""Two collectors write pixel rows, while a trainer samples them and broadcasts its weights.

The peer is TorchRL's buffer behind torch RPC, with gloo for the weights. The buffer has a process of its own
("rpc"), or lives in the trainer's, so that only the collectors' writes cross ("rpc-local").

The learner is light, as it is for the host when a GPU does the arithmetic. The model has the 6.7 MB of an
Atari DQN, of which the CPU trains a small head. The collectors keep an emulator's pace on every side.
"""

import logging
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import rpc

import rlshm

from ..data import as_tensordict, as_tensors, pixel_rows
from .compare import at_best_threads, compare

COLLECTORS, CAPACITY, BATCH = 2, 10_000, 256
CHUNK, FRAMES_A_SECOND = 64, 1000  # of each collector
BROADCAST_EVERY = 10


class Policy(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Parameter(torch.zeros(1_650_000), requires_grad=False)
        self.head = nn.Sequential(nn.Linear(4 * 11 * 11, 64), nn.ReLU(), nn.Linear(64, 6))

    def forward(self, frames: Any) -> Any:
        return self.head(frames[:, :, ::8, ::8].flatten(1) / 255)


def collect(model: Policy, refresh: Callable[[], object], write: Callable[[Any], object], rows: Any) -> None:
    """Acts on a chunk of frames with the newest weights, and writes the chunk."""
    torch.set_num_threads(1)
    due = time.monotonic()
    while True:
        refresh()
        with torch.no_grad():
            rows["action"] = model(rows["obs"]).argmax(1)
        write(rows)
        due = max(due + CHUNK / FRAMES_A_SECOND, time.monotonic())
        time.sleep(max(0, due - time.monotonic()))


def train(model: Policy, sample: Callable[[], Any], broadcast: Callable[[], object], seconds: float) -> float:
    """Returns the steps a second, after a warm-up."""
    optimizer = torch.optim.SGD(model.head.parameters(), 1e-4)

    def steps_in(seconds: float) -> float:
        steps, began = 0, time.monotonic()
        while time.monotonic() - began < seconds:
            for _ in range(BROADCAST_EVERY):
                batch = sample()
                with torch.no_grad():
                    wanted = batch["reward"] + 0.99 * model(batch["next"]["obs"]).amax(1) * ~batch["done"]
                found = model(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
                optimizer.zero_grad()
                nn.functional.smooth_l1_loss(found, wanted).backward()
                optimizer.step()
            broadcast()
            steps += BROADCAST_EVERY
        return steps / (time.monotonic() - began)

    return at_best_threads(steps_in, seconds)


@contextmanager
def running(roles: list[tuple[Any, ...]]) -> Iterator[None]:
    """Runs each function with its arguments in a new process, which must last as long as the block."""
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=role, args=arguments, daemon=True) for role, *arguments in roles]
    for process in processes:
        process.start()
    try:
        yield
        assert all(process.is_alive() for process in processes), "a process failed"
    finally:
        for process in processes:
            process.kill()


def rlshm_collector(table: rlshm.Table, weights: rlshm.Weights) -> None:
    model, version = Policy(), 0

    def refresh() -> None:
        nonlocal version
        version = weights.bind(model, newer_than=version)

    collect(model, refresh, table.extend, as_tensors(pixel_rows(CHUNK)))


def with_rlshm(seconds: float) -> float:
    with rlshm.serve():
        job, model, rows = rlshm.attach("pixels", framework="torch"), Policy(), pixel_rows(1000)
        table, weights = job.table("replay", CAPACITY), job.weights("policy")
        for _ in range(CAPACITY // 1000):
            table.extend(rows)
        with running([(rlshm_collector, table, weights)] * COLLECTORS):
            weights.wait_adopted(weights.publish(model), readers=COLLECTORS)
            return train(model, lambda: table.sample(BATCH), lambda: weights.publish(model), seconds)


_buffers: list[Any] = []  # TorchRL's buffer, in the process that holds it


def make_buffer() -> None:
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    _buffers.append(ReplayBuffer(storage=LazyTensorStorage(CAPACITY)))
    rows = as_tensordict(pixel_rows(1000))
    for _ in range(CAPACITY // 1000):
        _buffers[0].extend(rows)


def buffer_extend(rows: Any) -> None:
    _buffers[0].extend(rows)


def buffer_sample() -> Any:
    return _buffers[0].sample(BATCH)


def join(rank: int, holder: int, directory: str) -> None:
    """Rank 0 is the trainer, and the collectors come next. `holder` is the rank that has the buffer."""
    torch.set_num_threads(1)  # Four processes share the cores. The trainer chooses its own number later.
    if rank == holder:
        make_buffer()
    if rank <= COLLECTORS:
        dist.init_process_group(
            "gloo", init_method=f"file://{directory}/gloo", rank=rank, world_size=COLLECTORS + 1
        )
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{directory}/rpc", num_worker_threads=4)
    rpc.init_rpc(str(rank), rank=rank, world_size=max(COLLECTORS, holder) + 1, rpc_backend_options=options)


def rpc_holder(rank: int, directory: str) -> None:
    join(rank, rank, directory)
    threading.Event().wait()


def rpc_collector(rank: int, holder: int, directory: str) -> None:
    """A thread receives each broadcast, so the trainer never waits for a collector's chunk to end."""
    model, rows = Policy(), as_tensordict(pixel_rows(CHUNK))
    newest = [nn.utils.parameters_to_vector(model.parameters()).detach()]
    join(rank, holder, directory)

    def receive() -> None:
        spare = newest[0].clone()
        while True:
            dist.broadcast(spare, src=0)
            newest[0], spare = spare, newest[0]

    threading.Thread(target=receive, daemon=True).start()
    collect(
        model,
        lambda: nn.utils.vector_to_parameters(newest[0], model.parameters()),  # with no copy
        lambda rows: rpc.rpc_sync(str(holder), buffer_extend, (rows,)),
        rows,
    )


def with_rpc(seconds: float, holder: int) -> float:
    """The trainer asks for each batch a step ahead, and broadcasts one flat tensor without waiting."""
    model = Policy()
    asked: list[Any] = []
    sending: list[Any] = []

    def sample_remotely() -> Any:
        while len(asked) < 2:
            asked.append(rpc.rpc_async(str(holder), buffer_sample))
        return asked.pop(0).wait()

    def broadcast() -> None:
        if sending:
            sending.pop().wait()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        sending.append(dist.broadcast(flat, src=0, async_op=True))

    with tempfile.TemporaryDirectory() as directory:
        roles: list[tuple[Any, ...]] = [
            (rpc_collector, rank, holder, directory) for rank in range(1, COLLECTORS + 1)
        ]
        with running([*roles, (rpc_holder, holder, directory)] if holder else roles):
            join(0, holder, directory)
            rate = train(model, sample_remotely if holder else buffer_sample, broadcast, seconds)
            for pending in *asked, *sending:
                pending.wait()
        rpc.shutdown(graceful=False)
        dist.destroy_process_group()
    return rate


if __name__ == "__main__":
    sides: dict[str, Callable[[float], float]] = {
        "rlshm": with_rlshm,
        "rpc": lambda seconds: with_rpc(seconds, holder=COLLECTORS + 1),
        "rpc-local": lambda seconds: with_rpc(seconds, holder=0),
    }
    compare("bench.programs.pixel_trainer", __doc__, sides, "steps a second")
