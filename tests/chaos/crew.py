"""The campaign's clients as processes. They are forked, so that a new one costs a few milliseconds."""

import ctypes
import os
import signal
import time
import traceback

import numpy as np
import roles
from processes import Faults

import rlshm

HANG_S = 60
PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, role, place, number, crew):
        self.role, self.place, self.number, self.crew = role, place, number, crew
        self.name = f"{role.__name__} {place}"
        self.faults = Faults(crew.directory / f"faults-{number}")
        self.start()

    def start(self):
        seed = self.crew.chance.getrandbits(64)
        self.is_stopped, self.pid = False, os.fork()
        if self.pid == 0:
            try:
                self._work(np.random.default_rng(seed))
            except BaseException:
                if self.role is not roles.scribbler:
                    traceback.print_exc()
            os._exit(1)

    def _work(self, chance):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.environ["RLSHM_FAULTS"] = str(self.faults.directory)
        os.nice(5)  # the supervisor and the campaign come first
        job, board = rlshm.attach(roles.JOB), self.crew.board
        while True:
            began = time.monotonic()
            try:
                for _ in self.role(job, board, self.place, chance):
                    board.steps[self.number] += 1
                    time.sleep(self.crew.rest_s)
                    began = time.monotonic()
                return
            except rlshm.NoSpace:
                if began > board.disk_full_until[0]:
                    raise
                time.sleep(0.02)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        assert status == -signal.SIGKILL or self.role is roles.scribbler, f"{self.name} ended with {status}"

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)
        self.is_stopped = False

    def has_ended(self):
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


class Crew:
    def __init__(self, cast, board, directory, chance, rest_s):
        self.board, self.directory, self.chance, self.rest_s = board, directory, chance, rest_s
        parts = [(role, place) for role, count in cast.items() for place in range(count)]
        self.workers = [Worker(role, place, number, self) for number, (role, place) in enumerate(parts)]

    def playing(self, *parts):
        return [worker for worker in self.workers if worker.role in parts]

    def expected_to_move(self):
        """Only ranks have asked to wait for one another."""
        has_all_ranks = not any(worker.is_stopped for worker in self.playing(roles.rank))
        return [
            worker
            for worker in self.workers
            if worker.role is not roles.scribbler and (has_all_ranks or worker.role is not roles.rank)
        ]

    def await_steps(self, workers):
        """Each of them that is not stopped finishes a step."""
        before, deadline = self.board.steps.copy(), time.monotonic() + HANG_S
        while workers := [
            each
            for each in workers
            if not each.is_stopped and self.board.steps[each.number] == before[each.number]
        ]:
            for worker in self.workers:
                assert worker.role is roles.scribbler or not worker.has_ended(), f"{worker.name} has failed"
            assert time.monotonic() < deadline, f"these hang: {[each.name for each in workers]}"
            time.sleep(0.002)

    def freeze(self):
        for worker in self.workers:
            os.kill(worker.pid, signal.SIGSTOP)

    def dismiss(self):
        self.freeze()  # so that none sees the others go
        for worker in self.workers:
            worker.kill()
