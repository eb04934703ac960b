"""Full tables of small rows and of pixel rows, through each interface, beside other replay buffers."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rlshm

from ..data import (
    EPISODE,
    Rows,
    as_tensordict,
    finished,
    first_row,
    flattened,
    in_framework,
    pixel_rows,
    row_bytes,
    small_rows,
)
from ..measure import Side, with_best_threads
from ..native import CCall, memcpy
from ..peers import NumpyBuffer, cpprb_buffer, torchrl_buffer
from ..workload import Workload, once

ERRORS = np.random.default_rng(0).random(256, np.float32)


def tuned(peer: str, action: Callable[[], object]) -> Side:
    return with_best_threads(action) if peer == "torchrl" else action


class Tables(Workload):
    capacity: int
    filling: int  # The table is filled with this many different rows, again and again.
    make_rows: Callable[[int], Rows]

    @once
    def _rows(self) -> Rows:
        return self.make_rows(self.filling)

    @once
    def _filled(self, name: str, times: int = 1, alpha: float | None = None) -> rlshm.Table:
        table = self.job.table(name, times * self.capacity, alpha=alpha)
        while table.rows_written < table.capacity:
            table.extend(self._rows())
        return table

    def _table(self, framework: Any) -> Any:
        return rlshm.open(self._filled("replay").handle, framework=framework)

    @once
    def _peer(self, name: str) -> Any:
        makers: dict[str, Any] = {"numpy": NumpyBuffer, "cpprb": cpprb_buffer, "torchrl": torchrl_buffer}
        return makers[name](self._rows(), self.capacity)

    def _in_c(self, call: str, rows: Rows) -> Side:
        self._filled("replay")
        return CCall(call, flattened(rows), "table", "replay")

    def sample(self, interface: str, count: int = 256) -> Side:
        if interface == "c":
            return self._in_c("sample", self.make_rows(count))
        table = self._table(interface)
        return finished(interface, lambda: table.sample(count))

    def sample_into(self) -> Side:
        table = self._table("numpy")
        out = table.sample(256)
        return lambda: table.sample(256, out=out)

    def extend(self, interface: str) -> Side:
        if interface == "c":
            return self._in_c("extend", self.make_rows(EPISODE))
        table, rows = self._table(interface), in_framework(interface, self.make_rows(EPISODE))
        return lambda: table.extend(rows)

    def append(self, interface: str) -> Side:
        rows = self.make_rows(1)
        if interface == "c":
            return self._in_c("append", first_row(rows))
        table, converted = self._table(interface), in_framework(interface, rows)
        row = converted[0] if interface == "tensordict" else first_row(converted)
        return lambda: table.append(row)

    def peer_sample(self, name: str) -> Side:
        buffer = self._peer(name)
        return tuned(name, lambda: buffer.sample(256))

    def peer_extend(self, name: str) -> Side:
        buffer, rows = self._peer(name), self.make_rows(EPISODE)
        flat = flattened(rows)
        if name == "numpy":
            return lambda: buffer.extend(flat, EPISODE)
        if name == "cpprb":
            return lambda: buffer.add(**flat)
        batch = as_tensordict(rows)
        return tuned(name, lambda: buffer.extend(batch))

    def peer_append(self, name: str) -> Side:
        buffer, rows = self._peer(name), self.make_rows(1)
        flat = flattened(first_row(rows))
        if name == "numpy":
            return lambda: buffer.append(flat)
        if name == "cpprb":
            return lambda: buffer.add(**flat)
        row = as_tensordict(rows)[0]
        return lambda: buffer.add(row)

    def memcpy(self, count: int) -> Side:
        return memcpy(count * row_bytes(self.make_rows(1)))


class Pixel(Tables):
    capacity, filling, make_rows = 50_000, 1000, staticmethod(pixel_rows)


class Small(Tables):
    capacity, filling, make_rows = 1_000_000, 1_000_000, staticmethod(small_rows)

    @once
    def _peer(self, name: str) -> Any:
        if name == "torchrl-slices":
            return torchrl_buffer(self._rows(), self.capacity, slices=4)
        if name.startswith("rpc"):
            return self._remote_buffers()[name == "rpc-slices"]
        return super()._peer(name)

    @once
    def _remote_buffers(self) -> Any:
        from ..remote import remote_buffers

        return self.until_end.enter_context(remote_buffers(self.capacity))

    def slices(self, times: int) -> Side:
        table, episode = self._filled(f"slices-{times}", times), small_rows(EPISODE)
        return lambda: (table.extend(episode), table.sample_slices(4, 8))

    def peer_slices(self, name: str) -> Side:
        buffer, episode = self._peer(f"{name}-slices"), as_tensordict(small_rows(EPISODE))
        return tuned(name, lambda: (buffer.extend(episode), buffer.sample(32)))

    def prioritized(self, framework: Any, n_step: int = 1) -> Side:
        table: Any = rlshm.open(self._filled("prioritized", 1, 0.6).handle, framework=framework)
        errors = in_framework(framework, {"errors": ERRORS})["errors"]
        if n_step > 1:
            return lambda: table.update_priorities(table.sample(256, beta=0.4, n_step=n_step).ids, errors)
        return lambda: table.update_priorities(table.sample(256, beta=0.4).ids, errors)

    @once
    def cpprb_prioritized(self) -> Side:
        buffer = cpprb_buffer(self._rows(), self.capacity, prioritized=True)
        return lambda: buffer.update_priorities(buffer.sample(256, beta=0.4)["indexes"], ERRORS)

    @once
    def torchrl_prioritized(self) -> Side:
        buffer = torchrl_buffer(self._rows(), self.capacity, prioritized=True)
        errors = in_framework("torch", {"errors": ERRORS})["errors"]
        return with_best_threads(
            lambda: buffer.update_priority(buffer.sample(256, return_info=True)[1]["index"], errors)
        )
