"""The checks that need a job at rest."""

import contextlib
import time

import roles
from board import KEYS, TAG_BITS
from processes import eventually, open_files, process_status
from rows import stored

import rlshm


def check_acknowledged(job, board):
    for name, acknowledged in board.rows.items():
        stored(job.table(name))
        roles.check_rows(job.table(name), acknowledged)
    if least := board.newest_version():
        view = job.weights("policy").view(timeout=10)
        roles.check_version(board, least, view.version, view)
    for key in range(KEYS):
        roles.check_object(job, board, key, rlshm.Job.get)
    check_queue(job.queue("rollouts"), board)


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


def footprint(service):
    status = service.status()
    time.sleep(0.05)  # until that attachment is gone
    return {
        "memory": status["memory_bytes"],
        "files": open_files(status["pid"]),
        "kept files": open_files(service.keeper.pid),
        "threads": int(process_status(status["pid"], "Threads")),
    }


def check_all_comes_back(service, state, empty):
    """`empty` is the footprint before the campaign's jobs."""
    for name in (roles.JOB, "scribbled"):
        with rlshm.attach(name) as job:
            for checkpoint in job.checkpoints():
                job.delete_checkpoint(checkpoint)
            job.destroy()
    left, deadline = footprint(service), time.monotonic() + 10
    while any(left[key] > empty[key] for key in left):
        assert time.monotonic() < deadline, f"a leak: {left} after {empty}"
        left = footprint(service)
    assert not list((state / "spill").iterdir()) and not list(state.rglob("journal-*")), "files are left"
