"""Times torchstore or Mooncake Store, and prints JSON. It runs in their environment, with only loopback."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .measure import PACES, race

SIZES = 1000, 100_000_000
Calls = Iterator[dict[str, Callable[[], object]]]


def torchstore() -> Calls:
    import torchstore as ts

    run = asyncio.new_event_loop().run_until_complete

    def calls(value: Any) -> dict[str, Callable[[], object]]:
        run(ts.put("key", value))
        assert torch.equal(run(ts.get("key")), value)
        return {"put": lambda: run(ts.put("key", value)), "get": lambda: run(ts.get("key"))}

    run(ts.initialize())
    for size in SIZES:
        yield calls(torch.ones(size, dtype=torch.uint8))
        run(ts.delete("key"))
    run(ts.shutdown())


def mooncake() -> Calls:
    import mooncake as package
    from mooncake.store import MooncakeDistributedStore

    def calls(key: str, value: bytes) -> dict[str, Callable[[], object]]:
        def put() -> None:
            assert store.upsert(key, value) == 0

        put()
        assert store.get(key) == value
        return {"put": put, "get": lambda: store.get_buffer(key)}

    program = Path(package.__path__[0], "mooncake_master")
    master = subprocess.Popen([program, "--rpc_address=127.0.0.1"], stderr=subprocess.DEVNULL)
    try:
        time.sleep(2)
        store = MooncakeDistributedStore()
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", 2 << 30, 1 << 30, "tcp", "", "127.0.0.1:50051") == 0
        yield from (calls(f"key-{size}", bytes(size)) for size in SIZES)
        store.close()
    finally:
        master.kill()


if __name__ == "__main__":
    peer = {"torchstore": torchstore, "Mooncake": mooncake}[sys.argv[1]]
    times = {
        f"{call} {size} {pace}": seconds
        for calls, size in zip(peer(), SIZES, strict=True)
        for pace in (PACES if size == SIZES[0] else PACES[:1])
        for call, seconds in race(calls, pace).items()
    }
    print(json.dumps(times))
