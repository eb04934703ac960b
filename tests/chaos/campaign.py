"""Tables, weights, objects, a durable queue, ranks and checkpoints, while processes and the disk fail.

The seed fixes the faults, but not the instants at which they land. Half come at a named point in rlshm's
code.
"""

import argparse
import collections
import contextlib
import logging
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import audit
import dreaming
import roles
from board import Board
from crew import Crew
from harm import flip
from processes import ROOT, Faults, Service, command, eventually, has_ended, process_status
from rows import contents, model, rows

import rlshm

MOST_STOPPED = 4
POINT_PATIENCE_S = 0.15
# Longer than the time that any call gives a supervisor to answer.
LONG_STOP_S = 0.65
# A spill that has failed is tried again after a second.
RECOVERY_S = 3

SOURCES = "".join(
    path.read_text()
    for folder in ("collective", "disk", "ipc", "replay", "store", "supervisor", "weights")
    for path in (ROOT / folder).rglob("*.c")
)
POINTS = sorted(set(re.findall(r'fault_point\("(.*?)"\)', SOURCES)))
WRITING = r"table\.(reserved|recorded|claimed|fill|committed)"
POINTS_OF = {
    roles.writer: rf"{WRITING}|priorities\.summed",
    roles.spill_writer: WRITING,
    roles.sampler: r"table\.(checked|copying)|priorities",
    roles.spill_sampler: r"table\.copying|spill\.reading",
    dreaming.dream_writer: rf"{WRITING}|frames\.written",
    roles.dreamer: r"cell|request",
    dreaming.resizer: r"request",
    roles.publisher: r"weights\.(granted|filled|committed)|object\.writing|stream|request",
    roles.reader: r"weights\.(chosen|pinned|read)",
    roles.putter: r"slab\.(chosen|pinned)|object|request",
    roles.getter: r"slab\.(chosen|pinned)|request",
    roles.producer: r"object|queue|request",
    roles.taker: r"lease|request",
    roles.agent: r"object|queue|request",
    roles.scorer: r"lease|object|queue|request",
    roles.scored_taker: r"lease|request",
    roles.rank: r"group\.arriv",
    roles.checkpointer: r"request",
    roles.claimer: r"request|object",
    roles.hasty_producer: r"queue|request",
    None: r"supervisor\.(claimed|served|granted|committed|closed)|checkpoint|disk_task|journal|index"
    r"|move|cursor"
    r"|spill\.(wr|ind|drop)|slab\.(beg|vac|spi)",
}


class Campaign:
    def __init__(self, directory, seed):
        self.directory, self.state, self.chance = directory, directory / "state", random.Random(seed)
        self.counts = collections.Counter()
        self.log = (directory / "log").open("w")
        os.environ["RLSHM_SOCKET"] = str(directory / "socket")
        os.environ["RLSHM_DISK_FULL"] = str(directory / "disk-is-full")
        self.boot()
        with rlshm.attach("bystander") as job:
            job.table("replay", 100).extend(rows(1, 0, 100))
            job.weights("policy").publish(model(1))
            job.checkpoint()
            self.bystander = contents(job)

    def boot(self):
        arguments = "--state-dir", self.state, "--memory", "64M", "--checkpoint-every", "2s"
        faults = Faults(self.directory / "supervisor-faults")
        self.service = Service(self.directory / "socket", arguments, faults, stderr=self.log)
        self.restarts = 0

    def strike(self, pid, faults, role, number):
        """At a point, if it gets to one soon."""
        if role in POINTS_OF and self.chance.random() < 0.5:
            point = self.chance.choice([each for each in POINTS if re.match(POINTS_OF[role], each)])
            faults.arm(point, number, self.chance.choice([0, 0, 1, 5]))
            deadline = time.monotonic() + POINT_PATIENCE_S
            while not faults.fired() and time.monotonic() < deadline:
                time.sleep(0.001)
            try:
                (faults.directory / point).unlink()
            except FileNotFoundError:
                self.counts["of which at a named point"] += 1
                return
        os.kill(pid, number)

    def kill_client(self, crew):
        worker = self.chance.choice(crew.workers)
        if not worker.is_stopped:
            self.strike(worker.pid, worker.faults, worker.role, signal.SIGKILL)
        worker.kill()
        worker.start()

    def stop_client(self, crew):
        """Never both of a pair, or the other side of a queue would wait by its own choice."""
        stopped = [each for each in crew.workers if each.is_stopped]
        if len(stopped) == MOST_STOPPED:
            stopped.pop(self.chance.randrange(MOST_STOPPED)).resume()
        spared = {each.role for each in stopped} | {roles.scribbler}
        worker = self.chance.choice([each for each in crew.workers if each.role not in spared])
        self.strike(worker.pid, worker.faults, worker.role, signal.SIGSTOP)
        eventually(lambda: process_status(worker.pid, "State") in "TZ")
        worker.is_stopped = True

    def serving_pid(self):
        status = self.service.status()
        assert status["restarts"] == self.restarts, "the supervisor has crashed by itself"
        assert status["memory_bytes"] <= status["budget_bytes"]
        return status["pid"]

    def kill_supervisor(self, _):
        pid = self.serving_pid()
        self.strike(pid, self.service.faults, None, signal.SIGKILL)
        eventually(lambda: has_ended(pid))
        self.restarts += 1

    def keep_supervisor_down(self, crew):
        crew.await_steps(crew.expected_to_move())
        self.serving_pid()
        self.service.go_down()
        crew.await_steps(crew.playing(roles.writer, roles.sampler))
        self.service.come_back()
        self.restarts += 1

    def stop_supervisor(self, crew):
        crew.await_steps(crew.expected_to_move())
        os.kill(pid := self.serving_pid(), signal.SIGSTOP)
        crew.await_steps(crew.playing(roles.sampler))
        os.kill(pid, signal.SIGCONT)

    def outlast_timeouts(self, crew):
        pid = self.serving_pid()
        self.strike(pid, self.service.faults, None, signal.SIGSTOP)
        time.sleep(LONG_STOP_S)
        if self.chance.random() < 0.5:
            os.kill(pid, signal.SIGCONT)
        else:
            self.service.crash(pid)
            self.restarts += 1

    def kill_fd_holder(self, _):
        self.serving_pid()
        self.service.kill_fd_holder()
        self.restarts += 1

    def stop_fd_holder(self, crew):
        self.serving_pid()
        self.service.fd_holder.send_signal(signal.SIGSTOP)
        for _ in range(3):
            self.kill_client(crew)
        crew.await_steps(crew.expected_to_move())
        if self.chance.random() < 0.5:  # with all that it has stored meanwhile still unread
            self.service.crash(self.serving_pid())
            self.restarts += 1
        self.service.come_back()

    def fill_disk(self, crew):
        crew.board.disk_full_until[0] = float("inf")
        (flag := Path(os.environ["RLSHM_DISK_FULL"])).touch()
        if self.chance.random() < 0.5:  # so that each journal needs a new file
            self.service.crash(self.serving_pid())
            self.restarts += 1
        time.sleep(self.chance.uniform(0.05, 0.4))
        flag.unlink()
        crew.board.disk_full_until[0] = time.monotonic() + RECOVERY_S

    def saved_files(self):
        """The journals of the campaign's job, and the files of its newest checkpoint."""
        for folder in self.state.glob("jobs/*"):
            if (folder / "name").exists() and (folder / "name").read_text() == roles.JOB:
                newest = max(folder.glob("checkpoint-*"), default=folder)
                journals = [each for each in folder.glob("journal-*") if not each.suffix]
                return sorted([*journals, *newest.glob("*.chunk"), *newest.glob("manifest")])
        return []

    def harm(self, path):
        offset, how = int(self.chance.random() * path.stat().st_size), self.chance.randrange(3)
        [lambda: flip(path, offset), lambda: os.truncate(path, offset), path.unlink][how]()
        self.counts["of which " + ("flipped bytes", "files cut short", "files deleted")[how]] += 1

    def damage_file(self, _):
        """One whose contents the supervisor has in memory too."""
        with contextlib.suppress(FileNotFoundError, IndexError):  # it has just gone, or there is none yet
            files = self.saved_files()
            spilled = {each.name for each in self.state.glob("spill/*/*")}
            self.harm(self.chance.choice([each for each in files if each.name not in spilled]))

    def check_salvage(self, board):
        """verify names damage to any file of a stopped supervisor, which costs only what a salvage lists."""
        fresh = list(range(roles.GROUP_SIZE))
        with rlshm.attach(roles.JOB) as job:
            for index in fresh:
                job.queue("rollouts").put(index, "fresh", index)
        assert not self.service.stop()
        self.harm(harmed := self.chance.choice(self.saved_files()))
        verified = command("verify", harmed.parent).stdout
        assert re.search(rf"DAMAGED.*{harmed.name}", verified), verified
        self.boot()
        try:  # a durable queue is both in its journal and in the checkpoint
            rlshm.attach(roles.JOB)
            losses = []
        except rlshm.Corrupt as error:
            assert harmed.name in str(error) and not harmed.name.startswith("journal"), error
            losses = rlshm.attach(roles.JOB, defer_load=True).restore(salvage=True)
        audit.check_salvaged(rlshm.attach(roles.JOB), board, losses, fresh)
        self.counts["jobs loaded after damage"] += 1

    def make_trouble(self, board, count, ends_all=False):
        kinds = {
            self.kill_client: 45,
            self.stop_client: 31,
            self.kill_supervisor: 11,
            self.keep_supervisor_down: 2,
            self.stop_supervisor: 2,
            self.outlast_timeouts: 1,
            self.kill_fd_holder: 2,
            self.stop_fd_holder: 2,
            self.fill_disk: 1,
            self.damage_file: 0 if ends_all else 8,
        }
        crew = Crew(roles.CAST | {roles.scribbler: 1}, board, self.directory, self.chance, 0.004)
        try:
            crew.await_steps(crew.expected_to_move())
            for number, kind in enumerate(self.chance.choices(list(kinds), list(kinds.values()), k=count)):
                kind(crew)
                self.counts[kind.__name__.replace("_", " ")] += 1
                if number % 8 == 7:
                    crew.await_steps(crew.expected_to_move())
            for worker in crew.workers:
                worker.resume()
            crew.await_steps(crew.expected_to_move())
            self.serving_pid()
            if ends_all:  # with calls under way, and nobody left to repair them
                crew.freeze()
                self.service.kill()
        except BaseException:
            with contextlib.suppress(rlshm.Error, subprocess.TimeoutExpired):
                print(command("status").stdout, file=sys.stderr)
            raise
        finally:
            crew.dismiss()

    def check_bystander(self):
        assert contents(rlshm.attach("bystander", read_only=True)) == self.bystander, "another job was harmed"

    def run_round(self, count):
        """Faults, the end of every process, more faults, a clean stop, a salvage, and the job's removal."""
        self.check_bystander()
        empty, board = audit.footprint(self.service), Board()
        roles.create(rlshm.attach(roles.JOB))
        self.make_trouble(board, count // 2, ends_all=True)
        verified = command("verify", self.state)
        assert verified.returncode == 0, verified.stdout + verified.stderr
        self.boot()
        with rlshm.attach(roles.JOB) as job:
            audit.forget_since_checkpoint(job, board)
            audit.check_acknowledged(job, board)
        self.make_trouble(board, count - count // 2)
        audit.check_acknowledged(rlshm.attach(roles.JOB), board)
        assert not self.service.stop()
        self.boot()
        audit.check_acknowledged(rlshm.attach(roles.JOB), board)
        self.check_salvage(board)
        self.check_bystander()
        audit.check_all_comes_back(self.service, self.state, empty)
        self.counts["calls that gave up"] += int(board.refusals.sum())
        self.counts["asyncio calls cancelled"] += int(board.cancellations[0])
        self.counts["groups forwarded"] += int(board.staged.sum())
        self.counts["steps checked"] += int(board.steps.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--round", type=int, default=500, help="faults between two checks for leaks")
    logging.getLogger("rlshm").setLevel(logging.ERROR)
    given, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="rlshm-chaos.", dir="/var/tmp") as directory:
        campaign = Campaign(Path(directory), given.seed)
        try:
            for done in range(0, given.faults, given.round):
                campaign.run_round(min(given.round, given.faults - done))
                print(
                    f"{min(done + given.round, given.faults)} faults in {time.monotonic() - began:.0f} s",
                    flush=True,
                )
        except BaseException:
            print(*Path(campaign.log.name).read_text().splitlines()[-20:], sep="\n", file=sys.stderr)
            raise
        finally:
            campaign.service.stop()
    print("passed:", ", ".join(f"{name} {count}" for name, count in sorted(campaign.counts.items())))


if __name__ == "__main__":
    main()
