"""Seeded random calls on torchstore or Mooncake Store, and on their adapters.

The real libraries need an environment of their own, so store_calls.json has their answers. To record them
again, run there: tools/loopback-only python tests/python/store_calls.py torchstore|mooncake
"""

import asyncio
import inspect
import json
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch

RECORD = Path(__file__).with_suffix(".json")
CALLS = 400


def described(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.tolist()}"
    if isinstance(value, dict):
        return repr({key: described(each) for key, each in sorted(value.items())})
    if isinstance(value, list | tuple):
        return repr([described(each) for each in value])
    return repr(bytes(value) if type(value).__name__ == "BufferHandle" else value)


def digest(call, result):
    """A short form of a result, which keeps the record small."""
    text = described(result)
    return f"{call} {text if len(text) <= 12 else format(zlib.crc32(text.encode()), '08x')}"


def public_names(owner):
    return sorted(name for name in getattr(owner, "__all__", dir(owner)) if not name.startswith("_"))


async def drive_torchstore(ts):
    chance, answers = random.Random(1), []
    plain = ["v1", "v1.w", "v10.w", "v1.w.b", "a/b"]
    entries = ["net/w", "net/sub.b", "net/list.0", "run/net/w"]

    def tensor():
        return torch.full((2,), chance.randrange(99) / 4)

    def state():
        return {"w": tensor(), "sub": {"b": tensor(), "step": 3}, "list": [tensor(), torch.arange(2)]}

    def key():
        return chance.choice(plain + entries)

    def name():
        return chance.choice(["net", "run/net"])

    async def keys():
        return sorted(await ts.keys(chance.choice([None, "v1", "v1.w", "v", "net/sub", "net"])))

    async def get_into():
        into = torch.zeros(2)
        return await ts.get(chance.choice(plain), into) is into, into

    calls = {
        "put": lambda: ts.put(key(), tensor()),
        "put_batch": lambda: ts.put_batch({key(): tensor() for _ in range(2)}),
        "get": lambda: ts.get(chance.choice([key(), key(), "net/MAPPING", "net/sub.step"])),
        "get_into": get_into,
        "get_batch": lambda: ts.get_batch(chance.sample(plain + entries, 2)),
        "delete": lambda: ts.delete(key()),
        "delete_batch": lambda: ts.delete_batch([key(), key()]),
        "exists": lambda: ts.exists(chance.choice([key(), "net/MAPPING"])),
        "keys": keys,
        "put_state_dict": lambda: ts.put_state_dict(state(), name()),
        # Each key keeps one type, since torchstore converts a new value to the type of the one it replaces.
        "put_halves": lambda: ts.put_state_dict(state(), "half", transfer_dtype=torch.float16),
        "get_state_dict": lambda: ts.get_state_dict(chance.choice([name(), "half"])),
        "get_some": lambda: ts.get_state_dict(name(), {"other": tensor()}, strict=False),
    }
    await ts.initialize()
    for call in chance.choices(list(calls), k=CALLS):
        try:
            answers.append(digest(call, await calls[call]()))
        except Exception:  # The real library wraps some of its errors in those of its actors.
            answers.append(f"{call} raises")
    await ts.shutdown()
    return answers


def torchstore_keywords(ts):
    calls = {name: getattr(ts, name) for name in public_names(ts)}
    return {
        name: [*inspect.signature(call).parameters]
        for name, call in calls.items()
        if inspect.isfunction(call)
    }


def drive_mooncake(store, config):
    chance, memory = random.Random(1), np.zeros(64, np.uint8)
    address, unplaced = memory.ctypes.data, config()
    unplaced.replica_num = 0
    assert store.register_buffer(address, memory.size) == 0

    def key(kind="bytes"):
        return f"{kind}-{chance.randrange(4)}"

    def keys(kind="bytes"):
        return [f"{kind}-{number}" for number in chance.sample(range(4), 2)]

    def value():
        return chance.randbytes(chance.randint(1, 9))

    def tensor():
        return torch.arange(12.0).view(4, 3) + chance.randrange(99)

    def put_from(call):
        memory[:8] = list(chance.randbytes(8))
        return call(key(), address, 8)

    def get_into():
        memory[:] = 0
        return store.get_into(key(), address, chance.choice([4, 64])), memory.tobytes()

    calls = {
        "put": lambda: store.put(key(), chance.choice([value(), value(), b""])),
        "put_nowhere": lambda: store.put("unused", value(), unplaced),
        "upsert": lambda: store.upsert(key(), value()),
        "put_parts": lambda: store.put_parts(key(), value(), value()),
        "upsert_parts": lambda: store.upsert_parts(key(), value(), value()),
        "put_batch": lambda: store.put_batch(keys(), [value()] * chance.choice([1, 2, 2])),
        "upsert_batch": lambda: store.upsert_batch(keys(), [value(), value()]),
        "put_from": lambda: put_from(store.put_from),
        "upsert_from": lambda: put_from(store.upsert_from),
        "get": lambda: store.get(key()),
        "get_into": get_into,
        "get_batch": lambda: store.get_batch(keys()),
        "get_size": lambda: store.get_size(key()),
        "get_buffer": lambda: store.get_buffer(key()),
        "batch_get_buffer": lambda: store.batch_get_buffer(keys()),
        "put_tensor": lambda: store.put_tensor(key("tensor"), tensor()),
        "pub_tensor": lambda: store.pub_tensor(key("tensor"), tensor(), config()),
        "upsert_pub_tensor": lambda: store.upsert_pub_tensor(key("tensor"), tensor()),
        "batch_put_tensor": lambda: store.batch_put_tensor(keys("tensor"), [tensor(), tensor()]),
        "batch_upsert_tensor": lambda: store.batch_upsert_tensor(keys("tensor"), [tensor(), tensor()]),
        "get_tensor": lambda: store.get_tensor(key("tensor")),
        "batch_get_tensor": lambda: store.batch_get_tensor(keys("tensor")),
        "put_tensor_with_tp": lambda: store.put_tensor_with_tp(
            key("cut"), tensor(), 0, 2, chance.randrange(2)
        ),
        "get_tensor_with_tp": lambda: store.get_tensor_with_tp(key("cut"), chance.randrange(2), 2),
        "batch_is_exist": lambda: store.batch_is_exist([key(), key("tensor"), key("cut") + "_tp_1", ""]),
        "remove": lambda: store.remove(key(), True),
        "batch_remove": lambda: store.batch_remove(keys("tensor"), True),
        "remove_by_regex": lambda: store.remove_by_regex(chance.choice(["^bytes-[01]", "t-2", "("]), True),
        "health_check": store.health_check,
    }
    answers = [digest(call, calls[call]()) for call in chance.choices(list(calls), k=CALLS)]
    return [*answers, digest("end", [store.remove_all(True), store.close(), store.health_check()])]


def record_torchstore():
    import torchstore as ts

    answers = asyncio.run(drive_torchstore(ts))
    return {"names": public_names(ts), "keywords": torchstore_keywords(ts), "answers": answers}


def record_mooncake():
    import mooncake.store

    program = Path(mooncake.__path__[0], "mooncake_master")
    with subprocess.Popen([program, "--rpc_address=127.0.0.1"], stderr=subprocess.DEVNULL) as master:
        try:
            time.sleep(2)
            store = mooncake.store.MooncakeDistributedStore()
            assert (
                store.setup("127.0.0.1", "P2PHANDSHAKE", 1 << 27, 1 << 26, "tcp", "", "127.0.0.1:50051") == 0
            )
            return {
                "names": public_names(store),
                "answers": drive_mooncake(store, mooncake.store.ReplicateConfig),
            }
        finally:
            master.kill()


if __name__ == "__main__":
    found = {sys.argv[1]: {"torchstore": record_torchstore, "mooncake": record_mooncake}[sys.argv[1]]()}
    known = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    RECORD.write_text(json.dumps(known | found, indent=0, sort_keys=True) + "\n")
