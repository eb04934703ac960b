"""The campaign's clients and many visitors, with no faults. Memory, descriptors and disk must stay flat."""

import argparse
import collections
import contextlib
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import audit
import roles
from board import Board
from crew import Crew
from processes import Service, open_files, process_status

import rlshm

MIB = 1 << 20
SAMPLES = 60
REMEMBERED_GROUPS = 65_536
SLACK = {"MiB": 4, "files": 6, "threads": 4}  # what is in use comes and goes
SETTLED_S = 300  # in a shorter run, heaps and tables are still filling
# A journal is written anew at 32 MiB more than twice its contents, and the old one lasts until then.
# The fullest queue here has 20 MiB.
MAX_JOURNAL_MIB = 96


def private_mib(pid):
    return int(process_status(pid, "RssAnon")) / 1024


def disk_mib(state):
    """Of the largest journal with its successor, and of all else. Checkpoints share files by hard links."""
    journal, others = collections.Counter(), {}
    for folder, _, names in os.walk(state):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(os.path.join(folder, name))
                if name.startswith("journal-"):
                    journal[name.partition(".")[0]] += found.st_blocks * 512
                else:
                    others[found.st_ino] = found.st_blocks * 512
    return max(journal.values(), default=0) / MIB, sum(others.values()) / MIB


def count_files(state):
    """Leaves out a checkpoint that is being written or deleted, since only some samples have one."""
    counts = {Path(folder): len(names) for folder, _, names in os.walk(state) if names}
    passing = max((count for path, count in counts.items() if path.name.startswith("partial-")), default=0)
    return sum(counts.values()) - passing


def measure(service, crew, state):
    journal, disk = disk_mib(state)
    assert journal < MAX_JOURNAL_MIB, f"a journal has grown to {journal:.0f} MiB"
    found, pid = audit.footprint(service), service.pid
    busy = [worker.pid for worker in crew.workers if worker.role is not roles.visitor]
    visitors = [worker.pid for worker in crew.playing(roles.visitor)]
    return {
        ("shared memory", "MiB"): found["memory"] / MIB,
        ("supervisor", "MiB"): private_mib(pid),
        ("supervisor", "files"): found["files"],
        ("supervisor", "threads"): found["threads"],
        ("fd holder", "MiB"): private_mib(service.fd_holder.pid),
        ("fd holder", "files"): found["kept files"],
        ("busy clients together", "MiB"): sum(map(private_mib, busy)),
        ("busy clients together", "files"): sum(map(open_files, busy)),
        ("largest visitor", "MiB"): max(map(private_mib, visitors)),
        ("largest visitor", "files"): max(map(open_files, visitors)),
        ("disk without the journal", "MiB"): disk,
        ("state directory", "files"): count_files(state),
    }


def age():
    """Fills the queues' memories of finished groups, which would otherwise grow for much of the run."""

    def finish(first):
        job = rlshm.attach(roles.JOB)
        rollouts, raw, scored = map(job.queue, ("rollouts", "raw", "scored"))
        for number in range(first, REMEMBERED_GROUPS, 32):
            rollouts.put_many([0] * roles.GROUP_SIZE, f"- {number}")
            rollouts.take().acknowledge()
            raw.put_many([0, 0], f"-{number}")
            raw.take().forward(scored)
            scored.take().acknowledge()

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(finish, range(32)))


def soak(service, directory, clients, seconds):
    empty, board, samples = audit.footprint(service), Board(), []
    roles.create(rlshm.attach(roles.JOB))
    if seconds >= SETTLED_S:
        age()
    cast = roles.CAST | {roles.visitor: clients - sum(roles.CAST.values())}
    crew = Crew(cast, board, directory, random.Random(1), 0.02)
    try:
        crew.await_steps(crew.workers)
        for _ in range(SAMPLES):
            time.sleep(seconds / SAMPLES)
            samples.append(measure(service, crew, directory / "state"))
        crew.await_steps(crew.workers)
    finally:
        crew.dismiss()
    audit.check_acknowledged(rlshm.attach(roles.JOB), board)
    status = service.status()
    assert status["restarts"] == 0
    audit.check_all_comes_back(service, directory / "state", empty)
    print(f"{clients} clients, {status['clients_reaped']} attachments, {board.steps.sum()} steps")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=1800)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rlshm-soak.", dir="/var/tmp") as name:
        directory = Path(name)
        os.environ["RLSHM_SOCKET"] = str(directory / "socket")
        service = Service(
            directory / "socket",
            (
                "--state-dir",
                directory / "state",
                "--memory",
                "1G",
                "--checkpoint-every",
                f"{given.seconds / 20}s",
            ),
        )
        try:
            samples = soak(service, directory, given.clients, given.seconds)
        finally:
            service.stop()
    grown = []
    print(f"{'median of the':40}{'second quarter':>16}{'last quarter':>16}")
    for what, unit in samples[0]:
        values = [sample[what, unit] for sample in samples]
        early, late = (
            statistics.median(values[at : at + SAMPLES // 4]) for at in (SAMPLES // 4, SAMPLES * 3 // 4)
        )
        print(f"{what + ', ' + unit:40}{early:16.1f}{late:16.1f}")
        slack = SLACK[unit] if given.seconds >= SETTLED_S else early * 0.05 + 12
        grown += [what] * (late > early + slack)
    assert not grown, f"these have grown: {grown}"


if __name__ == "__main__":
    main()
