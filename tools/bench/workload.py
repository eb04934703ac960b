"""The base of all workloads.

A workload's public methods are the sides that rows name. Each sets up only what it needs, and returns a call
to time, a trial or a figure. Large libraries are imported where they are used, so one row starts quickly.
"""

import functools
import logging
import multiprocessing
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

import rlshm

from .measure import Pace, Side

Method = TypeVar("Method", bound=Callable[..., Any])
SPAWN = multiprocessing.get_context("spawn")


def once(method: Method) -> Method:
    """Keeps a method's result for each list of arguments. A process has one workload, so nothing leaks."""
    return cast(Method, functools.cache(method))


class Workload:
    has_state_dir = False

    def __init__(self, directory: Path) -> None:
        self.directory = directory  # on the disk to measure
        self.pace: Pace = "tight"
        self.until_end = ExitStack()
        self.during_race = ExitStack()

    def side(self, name: str) -> Side:
        """Calls the method that `name` begins with. Further words are its arguments."""
        method, *words = name.split()
        return cast(Side, getattr(self, method)(*(int(word) if word.isdigit() else word for word in words)))

    def new_job(self, has_state_dir: bool = False) -> rlshm.Job:
        """Returns a job at a supervisor of its own."""
        supervisor = rlshm.serve(tempfile.mkdtemp(dir=self.directory) if has_state_dir else None)
        self.until_end.enter_context(supervisor)
        self.until_end.callback(_destroy_jobs, supervisor.socket)  # or the stop would checkpoint them
        return rlshm.attach("bench", socket=supervisor.socket)

    @functools.cached_property
    def job(self) -> rlshm.Job:
        return self.new_job(self.has_state_dir)

    def job_for(self, framework: Any) -> rlshm.Job:
        return rlshm.attach("bench", socket=socket_of(self.job), framework=framework)

    def start(self, stack: ExitStack, target: Callable[..., object], *arguments: object) -> Any:
        """Starts a helper process, which is killed when `stack` closes."""
        process = SPAWN.Process(target=target, args=arguments, daemon=True)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        return process


def socket_of(job: rlshm.Job) -> str:
    return job.handle.removeprefix("rlshm:").rpartition("#")[0]


def supervisor_pid(job: rlshm.Job) -> int:
    return int(rlshm.status(socket_of(job))["pid"])


def _destroy_jobs(socket: str) -> None:
    logging.getLogger("rlshm").setLevel(logging.ERROR)  # Each attachment would say that it resumes a job.
    for name in rlshm.jobs(socket):
        rlshm.attach(name, socket=socket).destroy(force=True)
