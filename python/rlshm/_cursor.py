"""Cursors, which hand out a table's new rows once each."""

from typing import Any

from . import _core
from ._batches import first_rows
from ._common import encode, whole_number
from ._devices import HOST, device_code
from ._errors import NotFound
from ._options import sample_options
from ._selection import Fields, extended


class Cursor:
    """A named place in a table, up to which its rows have been taken. `Table.cursor` returns one.

    The table keeps the place, and checkpoints save it. All objects of one name share it, in any process.
    """

    table: Any
    """The table that this cursor moves through."""
    name: str
    """The cursor's name in its table."""
    slice_len: int
    """The number of rows in each slice."""

    def __init__(self, table: Any, name: str, slice_len: int | None, timeout: float | None = None) -> None:
        self.table, self.name, self._name = table, name, encode(name, "a cursor's name")
        wanted = 0 if slice_len is None else min(whole_number(slice_len, "slice_len=", 1), 2**62)
        # A table with no fields has no rows either, so the first take is soon enough to make the cursor.
        is_early = wanted and not _core.table_defined(table._capsule, timeout)
        self.slice_len = (
            wanted if is_early else _core.cursor_open(table._capsule, self._name, wanted, timeout)[0]
        )

    @property
    def missed(self) -> int:
        """The number of rows that left the table before this cursor had taken them."""
        if not _core.table_defined(self.table._capsule, None):
            return 0
        try:
            return _core.cursor_open(self.table._capsule, self._name, 0, None)[1]
        except NotFound:  # A take would make the cursor at id 0.
            oldest = _core.table_end_ids(self.table._capsule, False, 1, None)
            return int(oldest[0] if len(oldest) else self.table.rows_written)

    def take(
        self,
        count: int,
        *,
        at_least: int | None = None,
        fields: Fields | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Returns the oldest `count` slices that nobody has taken, as `Table.sample_slices` returns them.

        Each stream is cut into slices that do not overlap, and that go on over its resets. With `at_least`,
        the call waits only for that many, and returns those that are ready, up to `count`.
        """
        count = whole_number(count, "count=", 0)
        least = count if at_least is None else min(whole_number(at_least, "at_least=", 0), 2**62)
        table = self.table
        code = HOST if device is None or table.framework == "jax" else device_code(device)
        options = extended(sample_options(None, None, None, None), table._select(fields, None, timeout))

        def take(count: int, least: int) -> Any:
            batch, taken = _core.cursor_take(
                table._capsule,
                count,
                self.slice_len,
                None,
                options,
                table._is_torch,
                code,
                self._name,
                least,
                timeout,
            )
            return table._converted(batch if taken == count else first_rows(batch, taken), device)

        if table._may_refuse_batches:
            take(0, 0)
        return take(count, least)

    def remove(self, *, timeout: float | None = None) -> None:
        """Forgets the place. The next take of this name starts again from the oldest row."""
        _core.cursor_remove(self.table._capsule, self._name, timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.table, self.name, self.slice_len)

    def __repr__(self) -> str:
        return f"<rlshm.Cursor {self.name!r} of {self.table.handle!r}: slices of {self.slice_len}>"
