"""Every row of the benchmark, with its target. Nothing here imports a workload, so listing is quick.

A name is suite.call.variant. Rows that share a suite and a call are measured together. A small call has two
more rows, which end in ".paced" and ".busy".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .measure import PACES, Pace
from .row import Goal, Row, Unit

ROWS: list[Row] = []

PEER, FLOOR = Goal("faster"), Goal("within")  # with no target
INTERFACES = {"torch": "torch", "tensordict": "TensorDict", "jax": "JAX", "c": "C"}
THROUGH_NUMPY = "rlshm through NumPy"
SCALE_MARGIN = 1.5


def faster(times: float | None) -> Goal:
    return Goal("faster", times)


def within(times: float | None) -> Goal:
    return Goal("within", times)


def at_most(bound: float | None) -> Goal:
    return Goal("at_most", bound)


@dataclass
class Suite:
    name: str
    workload: str
    section: str

    def add(
        self,
        name: str,
        operation: str,
        ours: str,
        label: str = "",
        other: str | None = None,
        goal: Goal = PEER,
        paces: Sequence[Pace] = PACES[:1],
        unit: Unit = "s",
        target_pace: Pace = "tight",
    ) -> None:
        """Adds a row for each pace. The target holds at `target_pace`."""
        for pace in paces:
            full_name = f"{self.name}.{name}" + ("" if pace == "tight" else f".{pace}")
            judged = goal if pace == target_pace else replace(goal, bound=None)
            ROWS.append(
                Row(full_name, self.workload, self.section, operation, ours, label, other, judged, pace, unit)
            )


def whole_programs() -> None:
    add = Suite("program", "programs.Programs", "Whole programs").add
    what, side = (
        "two pixel collectors and a light trainer that broadcasts its weights: the trainer's steps",
        "rate pixel_trainer",
    )
    add(
        "trainer.rpc",
        what,
        f"{side} rlshm",
        "TorchRL's RPC buffer and gloo",
        f"{side} rpc",
        faster(5),
        unit="/s",
    )
    add(
        "trainer.rpc-local",
        what,
        f"{side} rlshm",
        "the same, with the buffer in the trainer",
        f"{side} rpc-local",
        unit="/s",
    )
    what, side = "TorchRL's multi-process collector, pixel rows: frames", "rate torchrl_collector"
    add(
        "collector.shared",
        what,
        f"{side} rlshm",
        "TorchRL's `shared=True`",
        f"{side} shared",
        faster(2),
        unit="/s",
    )
    what = "TRL's GRPO with a generator process: the share of time in rlshm"
    add("grpo.later", what, "grpo later", "a whole step", goal=at_most(0.01), unit="share")
    add("grpo.first", f"{what}, first two steps", "grpo first", "a whole step", unit="share")


def small_rows() -> None:
    add = Suite("small", "tables.Small", "Replay").add
    peers = {"numpy": "NumPy", "cpprb": "cpprb", "torchrl": "TorchRL", "rpc": "TorchRL over RPC"}
    calls: list[tuple[str, str, dict[str, float | None]]] = [
        ("sample", "sample 256", {"numpy": 10, "cpprb": None, "torchrl": None, "rpc": 150}),
        ("extend", "extend 128", {"numpy": 1, "cpprb": None, "torchrl": None, "rpc": 200}),
        ("append", "append 1", {"numpy": 1, "cpprb": None, "torchrl": None}),
    ]
    for call, words, targets in calls:
        what, ours = f"small: {words}", f"{call} numpy"
        for peer, times in targets.items():
            paces = PACES if peer in ("numpy", "torchrl") else PACES[:1]
            add(f"{call}.{peer}", what, ours, peers[peer], f"peer_{call} {peer}", faster(times), paces)
        for interface, title in INTERFACES.items():
            peer = "numpy" if interface in ("jax", "c") else "torchrl"
            add(
                f"{call}.via-{interface}",
                f"{what}, through {title}",
                f"{call} {interface}",
                peers[peer],
                f"peer_{call} {peer}",
            )
    add("sample.out", "small: sample 256 with `out=`", "sample_into", "NumPy", "peer_sample numpy")
    add(
        "sample-32.tensordict",
        "small: sample 32 as a TensorDict",
        "sample tensordict 32",
        "plain tensors",
        "sample torch 32",
        within(2),
        PACES,
    )

    what = "small: extend 128, then 4 slices of 8"
    add("slices.torchrl", what, "slices 1", "TorchRL", "peer_slices torchrl", faster(100))
    add("slices.rpc", what, "slices 1", peers["rpc"], "peer_slices rpc")
    add("slices.10m", f"{what}, in 10M rows", "slices 10", "1M rows", "slices 1", within(SCALE_MARGIN))

    what, cpprb = "small: prioritized 256 and update", "cpprb_prioritized"
    add("prioritized.cpprb", what, "prioritized numpy", "cpprb", cpprb, faster(20), PACES)
    add("prioritized.torchrl", what, "prioritized numpy", "TorchRL", "torchrl_prioritized", faster(10))
    add(
        "prioritized.n-step",
        f"{what}, with `n_step=3`",
        "prioritized numpy 3",
        "cpprb without",
        cpprb,
        faster(10),
        PACES,
    )
    for interface in "torch", "tensordict", "jax":
        add(
            f"prioritized.via-{interface}",
            f"{what}, through {INTERFACES[interface]}",
            f"prioritized {interface}",
            "cpprb",
            cpprb,
        )


def pixel_rows() -> None:
    add = Suite("pixel", "tables.Pixel", "Replay").add
    what = "pixel: sample 256"
    for peer, title in ("numpy", "NumPy"), ("cpprb", "cpprb"), ("torchrl", "TorchRL"):
        add(f"sample.{peer}", what, "sample numpy", title, f"peer_sample {peer}", faster(1))
    for call, count, times in ("sample", 256, 1.2), ("extend", 128, None):
        what, floor = f"pixel: {call} {count}", ("`memcpy` of one buffer", f"memcpy {count}")
        add(f"{call}.memcpy", what, f"{call} numpy", *floor, within(times))
        for interface, title in INTERFACES.items():
            add(f"{call}.via-{interface}", f"{what}, through {title}", f"{call} {interface}", *floor, FLOOR)


def replay_features() -> None:
    add = Suite("hindsight", "hindsight.Hindsight", "Replay").add
    peer = "Stable-Baselines3's `HerReplayBuffer`", "sb3"
    for state, words in ("resting", ""), ("written", ", beside a writer"):
        what = f"hindsight: sample 256{words}"
        add(f"{state}.sample", what, f"sample {state}", *peer, faster(10))
        add(f"{state}.relabel", f"{what}, with new rewards", f"relabel {state}", *peer, faster(10))

    add = Suite("frames", "atari.SharedFrames", "Replay").add
    add(
        "size",
        "1M steps of Pong, with priorities",
        "size",
        "stored whole, 56 GB",
        goal=at_most(7.6e9),
        unit="B",
    )
    add(
        "sample",
        "Pong: prioritized 256, frames shared",
        "sample",
        "rlshm, stored whole",
        "sample_whole",
        FLOOR,
    )

    add = Suite("compressed", "atari.Compressed", "Replay").add
    games = "Pong Asterix BeamRider Breakout Enduro MsPacman Qbert Riverraid Seaquest SpaceInvaders"
    for game in games.split():
        name, most = game.lower(), at_most(0.5e9 if game == "Pong" else 1e9)
        add(
            f"{name}.size",
            f"1M steps of {game}, compressed",
            f"size {game}",
            "its frames, 7.06 GB",
            goal=most,
            unit="B",
        )
        if game in ("Pong", "Enduro"):
            what, ours = f"{game}: sample 256, compressed", f"sample {game}"
            add(
                f"{name}.torchrl",
                what,
                ours,
                "TorchRL's CompressedListStorage",
                f"torchrl {game}",
                faster(10),
            )
            add(f"{name}.plain", what, ours, "rlshm, not compressed", f"sample_plain {game}", within(3))

    add = Suite("write-back", "write_back.WriteBack", "Replay").add
    what = "sample 16x64 images, write back 10 KB a row"
    add("step.torchrl", what, "step", "TorchRL", "torchrl", faster(4))
    add("step.copy", what, "step", "a flat copy", "flat_copy", within(1.25))


def adapters() -> None:
    def both(
        suite: Suite, call: str, words: str, times: float | None, label: str, inputs: Sequence[str]
    ) -> None:
        for rows in inputs:
            what = f"`rlshm.{suite.name}`, {rows}: {words}"
            name, goal, paces = (
                (call, faster(times), PACES) if rows == "small" else (f"{call}-{rows}", PEER, PACES[:1])
            )
            suite.add(name, what, f"{call} rlshm {rows}", label, f"{call} original {rows}", goal, paces)

    suite, label = Suite("torchrl", "torchrl_adapter.TorchRL", "Adapters"), "TorchRL's buffer"
    both(suite, "sample", "sample 256", 12, label, ["small", "pixel"])
    both(suite, "extend", "extend 128", 8, label, ["small", "pixel"])
    both(suite, "last", "`rb[-1]`", 1, label, ["small", "pixel"])
    both(suite, "prioritized", "prioritized 256 and update", None, label, ["small"])
    both(suite, "slices", "extend 128, then 4 slices of 8", None, label, ["small"])
    suite, label = Suite("sb3", "sb3_adapter.Sb3", "Adapters"), "Stable-Baselines3's buffer"
    both(suite, "add", "`add`", 1, label, ["small", "pixel"])
    both(suite, "sample", "sample 256", None, label, ["small", "pixel"])


def weights() -> None:
    add = Suite("weights", "weights.Weights", "Weights").add
    foreach = "`torch._foreach_copy_`"
    for model, title in ("policy", "6-tensor policy"), ("linear", "Linear"):
        floor = (foreach, "foreach_copy policy") if model == "policy" else ("`copy_`", "copy linear")
        targets = {"publish": None, "pull": 1.5} if model == "policy" else {"publish": 1.15, "pull": 1.15}
        for call, times in targets.items():
            name, what = f"{model}-{call}", f"{title}: {call}"
            add(
                f"{name}.module",
                what,
                f"{call} {model} module",
                *floor,
                within(times),
                PACES if model == "policy" else PACES[:1],
            )
            for interface, through in ({"numpy": "NumPy"} | INTERFACES).items():
                add(
                    f"{name}.via-{interface}",
                    f"{what} a tree, through {through}",
                    f"{call} {model} {interface}",
                    *floor,
                    FLOOR,
                )
            add(
                f"{name}.via-torchstore",
                f"{what} through `rlshm.torchstore`",
                f"torchstore {model} {call}",
                *floor,
                FLOOR,
            )
    add(
        "wide-policy-pull.module",
        "6-tensor policy, 256 wide: pull",
        "pull wide_policy module",
        foreach,
        "foreach_copy wide_policy",
        within(1.5),
    )
    for call in "publish", "pull":
        add(f"gpt2.{call}", f"GPT-2: {call}", f"{call} gpt2 module", "`copy_`", "copy gpt2", within(1.15))

    # The two targets are a tenth of what these calls take in release 0.1.
    what, floor = "18,432 tensors", (foreach, "foreach_copy experts")
    add("experts.pull", f"{what}: pull into a module", "pull experts module", *floor, at_most(0.020))
    add("experts.bind", f"{what}: bind a module", "bind experts", *floor, at_most(0.038))
    add("experts.pull-dict", f"{what}: pull into a dict", "pull experts torch", *floor, FLOOR)
    add("experts.publish", f"{what}: publish a module", "publish experts module", *floor, FLOOR)
    first = "256 MiB: the slower of the first two publishes", "first_publishes"
    add("first-publishes.later", *first, "a later one", "later_publish", within(3))
    add("first-publishes.floor", *first, "a copy into new memory", "fresh_memory", FLOOR)

    add = Suite("stream", "weights.Streams", "Weights").add
    add(
        "memory",
        "stream of 8 tensors: extra memory",
        "extra_memory",
        "one tensor",
        "one_tensor",
        within(1.05),
        unit="B",
    )
    for name, title in ("gpt2", "GPT-2"), ("experts", "2,048 tensors of 256 KB"):
        add(
            name,
            f"{title}: publish as a stream",
            f"stream {name}",
            "the whole tree",
            f"whole {name}",
            within(1.15),
        )

    add = Suite("readers", "readers.Readers", "Weights").add
    add("memory", "Linear: memory with 3 readers", "memory 3", "1 reader", "memory 1", within(1), unit="B")
    add("broadcast.gloo", "Linear: to 3 readers, with `bind`", "broadcast", "gloo", "gloo", faster(10))


def store() -> None:
    add = Suite("store", "store.Store", "Objects, queues and ranks").add
    interfaces = INTERFACES | {name: f"`rlshm.{name}`" for name in ("aio", "torchstore", "mooncake")}
    for size, title in (1000, "1 KB"), (100_000_000, "100 MB"):
        for call in "put", "get":
            name, what = f"{call}-{title.replace(' ', '').lower()}", f"store: {call} {title}"
            ours, is_small = f"call {call} numpy {size}", size == 1000
            floor = (THROUGH_NUMPY, ours) if is_small else ("`memcpy`", f"memcpy {size}")
            if not is_small:
                add(f"{name}.memcpy", what, ours, *floor, within(1.2))
            for peer in "torchstore", "Mooncake":
                goal, paces = (faster(10), PACES) if is_small else (PEER, PACES[:1])
                add(f"{name}.{peer.lower()}", what, ours, peer, f"peer {call} {peer} {size}", goal, paces)
            for interface, through in interfaces.items():
                add(
                    f"{name}.via-{interface}",
                    f"{what}, through {through}",
                    f"call {call} {interface} {size}",
                    *floor,
                    FLOOR,
                )
    read = "a table's `read`", "table_read"
    add(
        "get-1kb.read", "store: get 1 KB", "call get numpy 1000", *read, within(2), PACES, target_pace="paced"
    )
    add("put-1kb.read", "store: put 1 KB", "call put numpy 1000", *read, FLOOR, PACES)
    add("exists.read", "store: `key in job`", "call exists numpy 1000", *read, FLOOR, PACES)
    add(
        "stopped",
        "store: the longest get while the supervisor is stopped",
        "get_while_stopped",
        goal=at_most(0.1),
    )
    for call, times in ("put", 10), ("get", None):
        what = f"store: {call} 64 of 1 KB in a batch"
        add(
            f"{call}-batch",
            what,
            f"batch {call}",
            "single calls",
            f"singles {call}",
            faster(times),
            PACES,
            target_pace="paced",
        )


def queues() -> None:
    add = Suite("queue", "queues.Queues", "Objects, queues and ranks").add
    add("put", "queue: put 1 KB", "put", "the store's `put`", "store_call put", FLOOR, PACES)
    add("take", "queue: take 1 KB, acknowledge", "take", "the store's `get`", "store_call get", FLOOR, PACES)
    add(
        "put-batch",
        "queue: put 64 of 1 KB in a batch",
        "put_batch",
        "single calls",
        "put 64",
        faster(10),
        PACES,
        target_pace="paced",
    )
    add("group", "queue: put 8 samples of 8 KB, take, acknowledge", "group plain")
    add("durable-group", "durable queue: put 8 samples of 8 KB, take, acknowledge", "group durable")
    large = 2_260_000
    add(
        "large",
        "queue: put and take 32 samples of 2.26 MB",
        f"passing numpy {large} 32",
        "two copies",
        f"two_copies {32 * large}",
        within(1.3),
    )
    for name, size, title in ("one-small", 1000, "1 KB"), ("one-large", large, "2.26 MB"):
        for interface, through in INTERFACES.items():
            what = f"queue: put and take {title}, through {through}"
            add(
                f"{name}.via-{interface}",
                what,
                f"passing {interface} {size}",
                THROUGH_NUMPY,
                f"passing numpy {size}",
                FLOOR,
            )
    what = "durable queue with a 1 GB backlog: the longest call"
    add("backlog", what, "backlog_stall", "the disk's longest sync", "longest_sync", Goal("beyond", 0.1))


def processes() -> None:
    add = Suite("shared", "shared.SharedTree", "Objects, queues and ranks").add
    what, handle = "271 MB tree, seen from another process", ("a memmap handle over RPC", "over_rpc mapped")
    add("open.rpc-handle", what, "open", *handle, faster(10))
    add("open.handle", what, "open", "a memmap handle that is at hand", "handle_at_hand")
    add("open.rpc-copy", what, "open", "a copy over RPC", "over_rpc plain")
    add("open.again", f"{what}, once it is open", "opened", *handle)

    add = Suite("ranks", "ranks.Ranks", "Objects, queues and ranks").add
    for name, words, goal in (
        ("barrier", "barrier", faster(30)),
        ("sum-4b", "sum of 4 B", faster(30)),
        ("sum-100mb", "sum of 100 MB", Goal("faster", 4, in_every_run=True)),
    ):
        add(f"{name}.gloo", f"2 ranks: {words}", f"call rlshm {name}", "gloo", f"call gloo {name}", goal)


def memory_and_disk() -> None:
    add = Suite("memory", "memory.Memory", "Memory and disk").add
    add("idle", "idle supervisor and fd holder, resident", "idle", goal=at_most(20e6), unit="B")
    add("row", "small row, beyond its 66 bytes", "row_overhead", goal=at_most(40), unit="B")
    add("attach", "private memory to attach to that table", "attachment", goal=at_most(1e6), unit="B")

    add = Suite("disk", "disk.Disk", "Memory and disk").add
    what, most, read = "first checkpoint, 2.8 GB", Goal("share", 0.7), "fio read 1m 64"
    add("checkpoint.fio", what, "checkpoint", "fio", "fio write 1m 64", most, unit="B/s")
    add(
        "checkpoint.torchrl",
        what,
        "checkpoint",
        "TorchRL `dumps` and sync",
        "torchrl_dumps",
        Goal("share"),
        unit="B/s",
    )
    add("restore.beside", "restore beside the live table", "restore kept", "fio", read, most, unit="B/s")
    add("restore.alone", "restore, 2.8 GB", "restore removed", "fio", read, most, unit="B/s")
    what = "next checkpoint, 1% new rows"
    add(
        "next.bytes",
        f"{what}: bytes",
        "next_bytes",
        "all, as TorchRL writes",
        goal=at_most(0.03),
        unit="share",
    )
    add(
        "next.rate",
        f"{what}: a writer's rate",
        "writer next rate",
        "its rate alone",
        goal=Goal("at_least", 0.5),
        unit="share",
    )
    add("next.stall", f"{what}: a writer's longest stall", "writer next stall", goal=at_most(0.05))
    add(
        "first.rate", "first checkpoint: a writer's rate", "writer first rate", "its rate alone", unit="share"
    )
    add("first.stall", "first checkpoint: a writer's longest stall", "writer first stall", goal=at_most(0.1))
    add(
        "spill",
        "sample 256 spilled pixel rows",
        "spill",
        "fio at 56 KB",
        "fio randread 56k 256",
        most,
        unit="B/s",
    )

    add = Suite("command", "command.Command", "Memory and disk").add
    add("status", "`rlshm status`", "status", "`rlshm --version`", "start_only", FLOOR)
    for arrays, files in (300, 4), (16_000, 16), (16_000, 1):
        what = f"`rlshm import`, {arrays:,} arrays in {files} {'files' if files > 1 else 'file'}: memory"
        add(f"model-{arrays}-{files}", what, f"import_memory {arrays} {files}", "their data, 1 GB", unit="B")
    for rows, size in ("small", "660 KB"), ("pixel", "282 MB"):
        for call in "checkpoint", "export":
            add(
                f"{call}-{rows}",
                f"`rlshm {call}`, {size}",
                f"{call} {rows}",
                "writing a file, with sync",
                f"write_file {rows}",
                FLOOR,
            )
        add(
            f"import-{rows}",
            f"`rlshm import`, {size}",
            f"import_ {rows}",
            "reading a cached file",
            f"read_file {rows}",
            FLOOR,
        )


def scale() -> None:
    def tenfold(workload: str, name: str, what: str, side: str, usual: int, unit: Unit = "s") -> None:
        """`what` has a place for the count."""
        add, operation = (
            Suite("scale", f"scale.{workload}", "Ten times the size").add,
            what.format(f"{10 * usual:,}"),
        )
        add(
            name,
            operation,
            f"{side} {10 * usual}",
            f"{usual:,}",
            f"{side} {usual}",
            within(SCALE_MARGIN),
            unit=unit,
        )

    million = 1_000_000
    for workload, item, usual, calls in (
        ("PlainRows", "row", million, ["write", "list", "checkpoint"]),
        ("Keys", "key", million, ["fill", "put", "get", "list"]),
    ):
        for call in calls:
            tenfold(workload, f"{item}s-{call}", f"{call}, for each {item} of {{}}", call, usual)
        tenfold(workload, f"{item}s-memory", f"memory, for each {item} of {{}}", "memory", usual, "B")
    tenfold("Keys", "keys-restart", "restart, for each key of {}", "restart", million)

    tenfold("Tensors", "tensors-memory", "memory, for each tensor of {}", "memory", 149, "B")
    for call in "publish", "pull", "view", "stream":
        tenfold("Tensors", f"tensors-{call}", f"{call}, for each tensor of {{}}", f"call {call}", 149)
    for call in "publish", "pull":
        tenfold("Tensors", f"kept-{call}", f"{call}, with {{}} kept versions", f"with_kept {call}", 3)

    for feature, usual in ("compressed", million // 10), ("text", million // 10), ("mutable", million):
        tenfold(
            "Features",
            f"{feature}-write",
            f"{feature} field: write a row, among {{}}",
            f"write {feature}",
            usual,
        )
        tenfold(
            "Features",
            f"{feature}-sample",
            f"{feature} field: sample 256 of {{}}",
            f"sample {feature}",
            usual,
        )
    tenfold("Features", "mutable-update", "mutable field: sample and update 256 of {}", "update", million)
    tenfold("Features", "hindsight", "hindsight: sample 256 of {}", "hindsight", million)
    tenfold("Features", "cursor", "cursor: extend 128 and take them, among {}", "cursor", million)

    for call in "put", "get":
        tenfold("Batches", f"batch-{call}", f"`{call}_many`, for each object of {{}}", f"store {call}", 64)
    tenfold("Batches", "batch-queue", "queue: `put_many` and take, for each sample of {}", "queue", 64)
    tenfold("Batches", "forward", "take and `forward`, for each group of {}", "forward", 64)
    tenfold("Batches", "groups", "queue: put and take, with {} groups waiting", "among_groups", 10_000)
    tenfold("Batches", "leases", "queue: put and take, with {} open leases", "among_leases", 300)
    for call in "append", "sample", "put", "get", "queue", "publish", "pull", "attach":
        words = "queue: put and take" if call == "queue" else call
        tenfold("Clients", f"clients-{call}", f"{words}, with {{}} idle clients", f"call {call}", 10)


for section in (
    whole_programs,
    small_rows,
    pixel_rows,
    replay_features,
    adapters,
    weights,
    store,
    queues,
    processes,
    memory_and_disk,
    scale,
):
    section()
