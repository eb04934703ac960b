"""Objects of 1 KB and 100 MB through each interface, and batches of small ones."""

import asyncio
import json
import os
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..data import finished, in_framework
from ..measure import PACE_S, Call, Side, seconds
from ..native import CCall, memcpy
from ..processes import TOOLS, NoFigure, output_of
from ..workload import Workload, once, socket_of, supervisor_pid

BATCH = 64
PEER_DEADLINE_S = 120
SMALL_SAMPLE = {"tokens": np.arange(100), "reward": 1.0}


def value_for(interface: str, size: int) -> Any:
    """A bare array, but for a TensorDict, which needs a key."""
    tree = in_framework(interface, {"value": np.ones(size, np.uint8)})
    return tree if interface == "tensordict" else tree["value"]


class Store(Workload):
    has_state_dir = True

    def call(self, name: str, interface: str, size: int) -> Side:
        """`name` is "put", "get" or "exists"."""
        if interface in ("mooncake", "torchstore", "aio"):
            side: Side = getattr(self, f"_{interface}")(size)[name]
            return side
        if interface == "c":
            tree = {"value": np.ones(size, np.uint8)}
            self.job.put("key", tree)
            return CCall(name, tree, "job")
        job, value, key = self.job_for(interface), value_for(interface, size), f"{interface}-{size}"
        job.put(key, value)
        if name == "get":
            return finished(interface, lambda: job.get(key))
        return (lambda: job.put(key, value)) if name == "put" else (lambda: key in job)

    def _mooncake(self, size: int) -> dict[str, Side]:
        from rlshm.mooncake import MooncakeDistributedStore

        store, value, key = MooncakeDistributedStore(self.job), bytes([1]) * size, f"mooncake-{size}"
        assert store.setup() == 0 and store.upsert(key, value) == 0
        return {"put": lambda: store.upsert(key, value), "get": lambda: store.get_buffer(key)}

    @once
    def _run(self) -> Any:
        return self.until_end.enter_context(asyncio.Runner()).get_loop().run_until_complete

    @once
    def _torchstore_module(self) -> Any:
        import rlshm.torchstore as ts

        self.job.status()  # The adapter finds this workload's supervisor.
        self._run()(ts.initialize())
        self.until_end.callback(lambda: self._run()(ts.shutdown()))
        return ts

    def _awaited(self, client: Any, value: Any, key: str) -> dict[str, Side]:
        run = self._run()
        run(client.put(key, value))
        return {"put": lambda: run(client.put(key, value)), "get": lambda: run(client.get(key))}

    def _torchstore(self, size: int) -> dict[str, Side]:
        return self._awaited(self._torchstore_module(), value_for("torch", size), f"torchstore-{size}")

    def _aio(self, size: int) -> dict[str, Side]:
        import rlshm.aio

        job = self._run()(rlshm.aio.attach("bench", socket=socket_of(self.job)))
        return self._awaited(job, value_for("numpy", size), f"aio-{size}")

    def memcpy(self, size: int) -> Side:
        return memcpy(size)

    def table_read(self) -> Side:
        table = self.job.table("one-row", 16)
        ids = table.extend({"value": np.ones((1, 1000), np.uint8)})
        return lambda: table.read(ids)

    def get_while_stopped(self) -> Side:
        """The longest of 100 gets, while the supervisor is stopped for up to a second."""
        job, pid = self.job, supervisor_pid(self.job)
        job.put("stopped", value_for("numpy", 1000))
        job.get("stopped")
        resume = threading.Timer(1, os.kill, (pid, signal.SIGCONT))
        os.kill(pid, signal.SIGSTOP)
        resume.start()
        try:
            times = []
            for _ in range(100):
                time.sleep(PACE_S)
                times.append(seconds(lambda: job.get("stopped")))
            return max(times)
        finally:
            resume.cancel()
            os.kill(pid, signal.SIGCONT)

    def batch(self, name: str) -> Side:
        job, values = self.job, {str(number): SMALL_SAMPLE for number in range(BATCH)}
        job.put_many(values)
        return (lambda: job.put_many(values)) if name == "put" else (lambda: job.get_many(values))

    def singles(self, name: str) -> Side:
        job = self.job
        job.put("0", SMALL_SAMPLE)
        return Call(
            (lambda: job.put("0", SMALL_SAMPLE)) if name == "put" else (lambda: job.get("0")), weight=BATCH
        )

    @once
    def _peer_times(self, peer: str) -> dict[str, float]:
        if not (python := os.environ.get("PEERS_PYTHON")):
            raise NoFigure("did not run: $PEERS_PYTHON is not set")
        command: list[str | Path] = [TOOLS / "loopback-only", python, "-m", "bench.store_peers", peer]
        with tempfile.TemporaryDirectory() as stubs:
            if not Path(
                "/proc/driver/nvidia"
            ).exists():  # torchstore links the driver, and makes do with a stub
                Path(stubs, "libcuda.so.1").symlink_to("/usr/local/cuda/lib64/stubs/libcuda.so")
            output = output_of(command, PEER_DEADLINE_S, {"PYTHONPATH": str(TOOLS), "LD_LIBRARY_PATH": stubs})
        return dict(json.loads([line for line in output.splitlines() if line.startswith("{")][-1]))

    def peer(self, name: str, peer: str, size: int) -> Side:
        return self._peer_times(peer)[f"{name} {size} {self.pace}"]
