"""What rows, an idle supervisor and an attachment cost in memory."""

from collections.abc import Iterator
from pathlib import Path

import rlshm

from .measure import Line
from .rows import first_row, flattened, small_rows

CAPACITY = 1_000_000


def process_status(pid: int | str, key: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(f"{key}:")).split()[1])


def run() -> Iterator[Line]:
    supervisor = rlshm.status()["pid"]
    idle = 1024 * sum(
        process_status(pid, "VmRSS") for pid in (supervisor, process_status(supervisor, "PPid"))
    )
    yield Line(
        "idle supervisor and fd holder, resident", f"{idle / 1e6:.1f} MB", target="20 MB", met=idle <= 20e6
    )

    rows, job = small_rows(CAPACITY), rlshm.attach("memory")
    job.table("replay", CAPACITY).extend(rows)
    data = sum(value.nbytes for value in flattened(first_row(rows)).values())
    extra = job.status()["memory_bytes"] / CAPACITY - data
    yield Line(
        f"small row, beyond its {data} bytes", f"{extra:.1f} bytes", target="40 bytes", met=extra <= 40
    )

    before = process_status("self", "RssAnon")
    table = rlshm.attach("memory").table("replay")
    table.sample(256)
    grown = 1024 * (process_status("self", "RssAnon") - before)
    yield Line(
        "private memory to attach to that table", f"{grown / 1e3:.0f} KB", target="no copy", met=grown < 1e6
    )
