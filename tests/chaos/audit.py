"""The checks that need a job at rest."""

import contextlib
import time
from pathlib import Path

import dreaming
import numpy as np
import roles
from board import ACKNOWLEDGED, KEYS, REFUSED, TAG_BITS
from processes import eventually, open_files
from rows import stored

import rlshm


def check_acknowledged(job, board):
    for name, acknowledged in board.rows.items():
        stored(job.table(name))
        roles.check_rows(job.table(name), acknowledged)
    dreaming.assert_own(job.table(dreaming.NAME)[:])
    if least := board.newest_version():
        view = job.weights("policy").view(timeout=10)
        roles.check_version(board, least, view.version, view)
    for key in range(KEYS):
        roles.check_object(job, board, key, rlshm.Job.get)
    check_queue(job.queue("rollouts"), board)
    check_unnamed(job.queue("unnamed"), board)
    check_stages(job.queue("raw"), job.queue("scored"), board)


def check_stages(raw, scored, board):
    eventually(lambda: raw.stats()["leased"] == scored.stats()["leased"] == 0)
    while raw.stats()["ready"] or scored.stats()["ready"]:
        if scored.stats()["ready"]:
            roles.take_scored(scored, board)
        else:
            raw.take().forward(scored, add=[{"reward": 1}] * 2)
    for place, count in enumerate(board.staged):
        assert board.rewards[place : 2 * count : 2].all(), "a group is lost between the stages"


def check_unnamed(queue, board):
    eventually(lambda: queue.stats()["leased"] == 0)
    while queue.stats()["ready"]:
        roles.take_unnamed(queue, board, None)
    outcomes, deliveries = board.outcomes[: board.tries[0]], board.deliveries[: board.tries[0]]
    assert deliveries[outcomes == ACKNOWLEDGED].all(), "an unnamed put is lost"
    assert not deliveries[outcomes == REFUSED].any(), "a put that failed has taken effect"


def check_queue(queue, board):
    eventually(lambda: queue.stats()["leased"] == 0)
    with contextlib.suppress(rlshm.Timeout):
        while True:
            roles.take_one(queue, board, timeout=0)
    for seen, count in zip(board.groups_seen, board.groups_put, strict=True):
        assert seen[:count].all(), "a group that was put is lost"
    assert queue.stats()["ready"] == 0


def forget_since_checkpoint(job, board):
    """After the end of every process: the job is no older than the last checkpoint that returned."""
    heads = [job.table(name).rows_written for name in board.rows]
    version = job.weights("policy").version
    objects = [job.get(str(key))["number"] if str(key) in job else 0 for key in range(KEYS)]
    assert ([*heads, version, *objects] >= board.saved).all(), "a finished checkpoint is lost"
    for words, end in [*zip(board.rows.values(), heads, strict=True), (board.versions, version + 1)]:
        words[words >> TAG_BITS >= end] = 0
    board.objects[:] = objects
    board.taken[:] = 0  # the cursor has gone back with its table


def check_salvaged(job, board, losses, fresh):
    """All that was acknowledged is there, but for what the salvage lists. `fresh` was put last of all."""
    lost = {loss["name"]: loss for loss in losses}
    if "rollouts" not in lost:
        with job.queue("rollouts").take(1, timeout=10) as lease:
            assert lease.groups[0].samples == fresh
    if any(loss["kind"] == "checkpoint" for loss in losses):  # the rest is as in an earlier one
        return
    for name, acknowledged in board.rows.items():
        table = job.table(name)
        if name == dreaming.NAME and name in lost:  # the loss is counted in blocks, which rows may share
            dreaming.assert_own(table[:])
            continue
        ids = acknowledged >> TAG_BITS
        wanted = (acknowledged != 0) & (ids >= table.rows_written - roles.least_capacity(table))
        missing = wanted & ~np.isin(ids, stored(table).ids)
        assert missing.sum() <= (lost.get(name, {}).get("count") or 0), "a row is lost, and not listed"
        roles.check_rows(table, acknowledged[~missing])
    if "policy" not in lost:
        view = job.weights("policy").view(timeout=10)
        roles.check_version(board, board.newest_version(), view.version, view)
    objects = lost.get("objects", {"count": 0, "keys": []})
    for key in range(KEYS):
        if str(key) in job or not (objects["count"] != len(objects["keys"]) or str(key) in objects["keys"]):
            roles.check_object(job, board, key, rlshm.Job.get)


def thread_names(pid):
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield (task / "comm").read_text().strip()


def footprint(service):
    status = service.status()
    time.sleep(0.05)  # until that attachment is gone
    return {
        "memory": status["memory_bytes"],
        "files": open_files(status["pid"]),
        "kept files": open_files(service.fd_holder.pid),
        "threads": sum(name != "rlshm-copy" for name in thread_names(status["pid"])),  # that pool is bounded
    }


def check_all_comes_back(service, state, empty):
    """`empty` is the footprint before the campaign's jobs."""
    for name in (roles.JOB, "scribbled"):
        with rlshm.attach(name) as job:
            for checkpoint in job.checkpoints():
                if checkpoint.startswith("auto-"):  # which the timer may prune at any time
                    continue
                try:
                    job.delete_checkpoint(checkpoint)
                except rlshm.NotFound:  # an automatic one that is damaged has its directory's name
                    assert checkpoint.startswith("checkpoint-")
            job.destroy()
    left, deadline = footprint(service), time.monotonic() + 10
    while any(left[key] > empty[key] for key in left):
        assert time.monotonic() < deadline, f"a leak: {left} after {empty}"
        left = footprint(service)
    assert not list((state / "spill").iterdir()) and not list(state.rglob("journal-*")), "files are left"
