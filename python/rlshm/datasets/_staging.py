"""Keeps a table that is being loaded from being taken for a whole one, even if the loader is killed.

A loader holds the only rank of a rank group, which is a lock that ends with its process. Before it fills a
new or empty table, it stores a marker with the number of rows to come, and that number is the table's
`min_size` until the last row is in. So no sample is drawn from a part of the file. A table whose `min_size`
is still what its marker says is unfinished, and whoever has the lock next undoes the load.
"""

import contextlib
import hashlib
import math
import time
from collections.abc import Iterator
from typing import Any

from .._common import encode
from .._errors import Denied, SchemaError, Timeout
from .._job import Job
from .._table import Table

_RETRY_S = 0.1


def _own_name(name: str) -> str:
    """Returns the name of the lock and of the marker. The table's name may be too long to be a part of it."""
    return f"rlshm-load-{hashlib.sha256(encode(name, 'name')).hexdigest()[:16]}"


@contextlib.contextmanager
def sole_loader(job: Job, name: str, timeout: float | None) -> Iterator[Table | None]:
    """Waits for other loaders of that name, and gives the table if a whole one exists."""
    own_name, deadline = _own_name(name), time.monotonic() + (math.inf if timeout is None else timeout)
    if job.read_only:
        raise Denied(f'job "{job.name}" is attached read-only')
    while True:
        try:
            lock = job.group(own_name, 0, 1, timeout=0)
            break
        except (SchemaError, Timeout):  # The rank is taken.
            if time.monotonic() >= deadline:
                raise Timeout(f'table "{name}" is still being loaded by another caller') from None
            time.sleep(_RETRY_S)
    with lock:
        try:
            _undo_unfinished(job, name)
            yield _existing(job, name)
        finally:
            job.remove(own_name, force=True)


def _existing(job: Job, name: str) -> Table | None:
    exists = any(each["name"] == name and each["kind"] == "table" for each in job.status()["things"])
    return job.table(name) if exists else None


def _undo_unfinished(job: Job, name: str) -> None:
    if (key := _own_name(name)) not in job:
        return
    marker, table = job.get(key), _existing(job, name)
    if table and (table.limits()["min_size"] or 0) == marker["rows"]:
        if marker["is_new"]:
            job.remove(name, force=True)
        else:
            table.clear()
            table.set_limits(min_size=marker["min_size"])
    job.delete(key)


@contextlib.contextmanager
def staged(job: Job, name: str, rows: int, empty: Table | None, options: dict[str, Any]) -> Iterator[Table]:
    """Gives the `empty` table or else a new one with `options`. It has no samples until the block ends."""
    min_size = (empty.limits() if empty else options).get("min_size")
    job.put(_own_name(name), {"rows": rows, "is_new": empty is None, "min_size": min_size})
    try:
        options = options | {"min_size": rows}
        table = empty or job.table(name, **options)
        table.set_limits(min_size=rows)
        yield table
        table.set_limits(min_size=min_size)
    except BaseException:
        _undo_unfinished(job, name)
        raise
    job.delete(_own_name(name))
