"""Real processes for the tests to drive, stop and kill. Run as a script, this is such a process."""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import rlshm

BUILD = Path(rlshm.__file__).parents[2]
ROOT = Path(__file__).parents[2]
COMMAND = BUILD / "bin" / "rlshm"
# Runs the rest of a command line as the same user, in a network of its own.
LOOPBACK_ONLY = [ROOT / "tools" / "loopback-only"]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


def process_status(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{key}:")).split()[1]


def is_stopped(pid):
    return process_status(pid, "State") == "T"


def has_ended(pid):
    try:
        return process_status(pid, "State") == "Z" and process_status(pid, "Threads") == "1"
    except (FileNotFoundError, ProcessLookupError):
        return True


def open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def shared_memory_bytes():
    """Of the whole machine."""
    Path("/proc/sys/vm/stat_refresh").read_text() if os.geteuid() == 0 else time.sleep(0.2)
    line = next(line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("Shmem:"))
    return int(line.split()[1]) * 1024


def command(*arguments, **options):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=100, **options)


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


class Faults:
    """The named points of one process that was built with them."""

    def __init__(self, directory):
        directory.mkdir(exist_ok=True)
        self.directory = directory
        libraries = filter(None, [str(BUILD / "faults" / "lib"), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = {"RLSHM_FAULTS": str(directory), "LD_LIBRARY_PATH": ":".join(libraries)}

    def arm(self, point, signal_number, skip=0):
        (self.directory / "order").write_text(f"{int(signal_number)} {skip}")
        (self.directory / "order").rename(self.directory / point)

    def fired(self):
        return not any(self.directory.iterdir())

    @contextmanager
    def holding(self, point, skip=0):
        """Holds the thread that reaches a point. The block gets a function that waits for that."""
        held = self.directory / "held"
        self.arm(point, signal.SIGCONT, skip)
        try:
            yield lambda: eventually(held.exists)
        finally:
            try:
                (self.directory / point).unlink()
            except FileNotFoundError:  # it has fired
                eventually(held.exists)
                held.unlink()


class Remote:
    """A Python process that evaluates what it is sent. It has rlshm, and all of rows.py."""

    patience_s = 60

    def __init__(self, faults):
        self.faults = faults
        environment = os.environ | (faults.environment if faults else {})
        self.process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        self.pid = self.process.pid

    def start(self, code, **values):
        pickle.dump((code, values), self.process.stdin)
        self.process.stdin.flush()

    def is_busy(self, seconds=0.0):
        return not select.select([self.process.stdout], [], [], seconds)[0]

    def result(self):
        assert not self.is_busy(self.patience_s), "the process hangs"
        raised, value = pickle.load(self.process.stdout)
        if raised:
            raise value
        return value

    def run(self, code, **values):
        self.start(code, **values)
        return self.result()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        self.await_stop()

    def await_stop(self):
        eventually(lambda: is_stopped(self.pid))

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def stop_at(self, point, code, skip=0, **values):
        self.faults.arm(point, signal.SIGSTOP, skip)
        self.start(code, **values)
        self.await_stop()

    def die_at(self, point, code, skip=0, **values):
        self.faults.arm(point, signal.SIGKILL, skip)
        self.start(code, **values)
        assert self.process.wait(30) == -signal.SIGKILL

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Successor:
    """A supervisor that has become the fd holder, with as much of Popen as a Service uses."""

    def __init__(self, pid):
        self.pid = pid

    def poll(self):
        return 0 if has_ended(self.pid) else None

    def send_signal(self, number):
        if not has_ended(self.pid):
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=30):
        """It is no child of ours, so its exit status is not known."""
        eventually(lambda: has_ended(self.pid), timeout)


class Service:
    """`rlshm serve`, as a user starts it."""

    def __init__(self, socket, arguments=(), faults=None, **options):
        self.socket, self.faults = str(socket), faults
        program = BUILD / "faults" / "bin" / "rlshm" if faults else COMMAND
        environment = {"RLSHM_STATE_DIR": "none"} | os.environ | (faults.environment if faults else {})
        self.fd_holder = subprocess.Popen(
            [program, "serve", "--socket", socket, *arguments], env=environment, **options
        )
        eventually(self._answers)

    def _answers(self):
        assert self.fd_holder.poll() is None
        try:
            return self.status()
        except rlshm.SupervisorGone:
            return None

    def status(self):
        return rlshm.status(self.socket, timeout=10)

    @property
    def pid(self):
        return self.status()["pid"]

    def crash(self, pid=None):
        pid = pid or self.pid
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: has_ended(pid))

    def go_down(self):
        """Kills the supervisor, and keeps its parent from starting another until come_back()."""
        pid = self.pid
        self.fd_holder.send_signal(signal.SIGSTOP)
        eventually(lambda: is_stopped(self.fd_holder.pid))
        self.crash(pid)

    def kill_fd_holder(self):
        pid = self.pid
        self.fd_holder.kill()
        self.fd_holder.wait()
        self.fd_holder = Successor(pid)
        eventually(lambda: self.status()["keeper_pid"] == pid)

    def come_back(self):
        self.fd_holder.send_signal(signal.SIGCONT)

    def kill(self):
        """As a power cut does, to all but the page cache."""
        self.go_down()
        self.fd_holder.kill()
        self.fd_holder.wait()

    def stop(self):
        self.come_back()
        self.fd_holder.terminate()
        return self.fd_holder.wait(30)


def _evaluate_forever():
    scope = {}
    exec("import os, time, numpy as np, rlshm; from rows import *", scope)
    while sys.stdin.buffer.peek():
        try:
            code, values = pickle.load(sys.stdin.buffer)
            scope.update(values)
            try:
                compiled = compile(code, "<remote>", "eval")
            except SyntaxError:
                compiled = compile(code, "<remote>", "exec")
            outcome = False, eval(compiled, scope)
        except BaseException as error:
            outcome = True, error
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _evaluate_forever()
