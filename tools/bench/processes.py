"""Running a program under a deadline, and ending everything that it started."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).parents[1]

# Peers listen on loopback only, and no library reports to its makers or fetches anything.
LOCAL_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class NoFigure(Exception):
    """A side has no figure. The text says why, and is shown in the figure's place."""


@contextlib.contextmanager
def process_group(
    command: Sequence[str | Path], environment: Mapping[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a command in a process group of its own, and ends that group by its id afterwards."""
    variables = {**os.environ, **LOCAL_ONLY, **(environment or {})}
    process = subprocess.Popen(
        command, env=variables, start_new_session=True, stdin=subprocess.DEVNULL, **options
    )
    try:
        yield process
    finally:
        process.terminate()  # The leader gets a moment to end groups of its own.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def output_of(
    command: Sequence[str | Path], deadline_s: float, environment: Mapping[str, str] | None = None
) -> str:
    """Returns what a command prints. Raises NoFigure if the command fails or passes its deadline."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as errors:
        with process_group(command, environment, stdout=output, stderr=errors) as process:
            try:
                status = process.wait(deadline_s)
            except subprocess.TimeoutExpired:
                raise NoFigure(f"hung: ended after {deadline_s:g} s") from None
        output.seek(0)
        errors.seek(0)
        if status:
            last_lines = errors.read().strip().splitlines() or [f"status {status}"]
            raise NoFigure(f"failed: {last_lines[-1][:160]}")
        return output.read()


def status_number(pid: int | str, key: str) -> int:
    """Returns a number from a process's status file. Sizes there are in KiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(f"{key}:")).split()[1])
