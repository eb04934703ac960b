"""What rows, an idle supervisor and an attachment cost in memory."""

import rlshm

from ..data import row_bytes, small_rows
from ..measure import Side
from ..processes import status_number
from ..workload import Workload, once, supervisor_pid

CAPACITY = 1_000_000


class Memory(Workload):
    @once
    def _table(self) -> rlshm.Table:
        table = self.job.table("replay", CAPACITY)
        table.extend(small_rows(CAPACITY))
        return table

    def idle(self) -> Side:
        supervisor = supervisor_pid(self.job)
        return 1024 * sum(
            status_number(pid, "VmRSS") for pid in (supervisor, status_number(supervisor, "PPid"))
        )

    def row_overhead(self) -> Side:
        self._table()
        return float(self.job.status()["memory_bytes"] / CAPACITY - row_bytes(small_rows(1)))

    def attachment(self) -> Side:
        self._table()
        before = status_number("self", "RssAnon")
        table = self.job_for("numpy").table("replay")
        table.sample(256)
        return 1024 * (status_number("self", "RssAnon") - before)
