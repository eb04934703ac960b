"""Priorities, n-step returns and the TorchRL adapter, on small rows in full tables of a million."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchrl.data import LazyTensorStorage, PrioritizedSampler, SliceSampler, TensorDictReplayBuffer

import rlshm
import rlshm.torchrl

from .measure import Line, against_all, faster, race
from .peers import cpprb_buffer, torchrl_buffer
from .rows import EPISODE, as_tensordict, small_rows

CAPACITY, BATCH = 1_000_000, 256
ERRORS = np.random.default_rng(0).random(BATCH, np.float32)


def prioritized(job: rlshm.Job) -> Iterator[Line]:
    rows, errors = small_rows(CAPACITY), torch.from_numpy(ERRORS)
    table = job.table("prioritized", CAPACITY, alpha=0.6)
    table.extend(rows)
    cpprb, torchrl = (
        cpprb_buffer(rows, CAPACITY, prioritized=True),
        torchrl_buffer(rows, CAPACITY, prioritized=True),
    )
    times = race(
        {
            "rlshm": lambda: table.update_priorities(table.sample(BATCH, beta=0.4).ids, ERRORS),
            "rlshm n-step": lambda: table.update_priorities(
                table.sample(BATCH, beta=0.4, n_step=3).ids, ERRORS
            ),
            "cpprb": lambda: cpprb.update_priorities(cpprb.sample(BATCH, beta=0.4)["indexes"], ERRORS),
            "TorchRL": lambda: torchrl.update_priority(
                torchrl.sample(BATCH, return_info=True)[1]["index"], errors
            ),
        }
    )
    fastest = min(("cpprb", "TorchRL"), key=times.__getitem__)
    yield from against_all("small: prioritized 256 and update", times, {fastest: 10})
    yield faster("the same with `n_step=3`", times["rlshm n-step"], f"{fastest} without", times[fastest])


def adapter(job: rlshm.Job, operation: str, make_sampler: Any, use: Any) -> Line:
    rows = as_tensordict(small_rows(CAPACITY))
    table = job.table(operation, CAPACITY, alpha=getattr(make_sampler(), "alpha", None))
    ours = rlshm.torchrl.ReplayBuffer(table, sampler=make_sampler())
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(CAPACITY), sampler=make_sampler())
    for buffer in (ours, theirs):
        buffer.extend(rows.copy())
    times = race({"ours": lambda: use(ours), "theirs": lambda: use(theirs)})
    return faster(f"`rlshm.torchrl`: {operation}", times["ours"], "TorchRL's buffer", times["theirs"])


def run() -> Iterator[Line]:
    job, episode, errors = (
        rlshm.attach("replay"),
        as_tensordict(small_rows(EPISODE)),
        torch.from_numpy(ERRORS),
    )
    yield from prioritized(job)
    yield adapter(job, "sample 256", lambda: None, lambda buffer: buffer.sample(BATCH))
    yield adapter(job, "extend 128", lambda: None, lambda buffer: buffer.extend(episode))
    yield adapter(
        job,
        "prioritized 256 and update",
        lambda: PrioritizedSampler(CAPACITY, 0.6, 0.4),
        lambda buffer: buffer.update_tensordict_priority(buffer.sample(BATCH).set("td_error", errors)),
    )
    yield adapter(
        job,
        "extend 128, then 4 slices of 8",
        lambda: SliceSampler(num_slices=4, end_key=("next", "done")),
        lambda buffer: (buffer.extend(episode), buffer.sample(32)),
    )
