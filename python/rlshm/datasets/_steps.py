"""Files with one long array for each field, and the fields that D4RL leaves its readers to work out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._errors import SchemaError
from .._results import map_tree
from ._outline import without_names
from ._source import Column, Run, Source, common_rows, leaves, selected
from ._variable import VariableColumn


@dataclass
class Steps:
    """The arrays of such a file, not yet checked. The members are as in `Run` and `Source`."""

    columns: Any
    ends: Column | None = None
    priorities: Column | None = None
    options: dict[str, Any] = field(default_factory=dict)


class _Following:
    """A column's rows, each replaced by the row after it, except where `stays` is true."""

    def __init__(self, column: Column, stays: Any) -> None:
        self.shape, self.dtype = column.shape, column.dtype
        self._column, self._stays = column, stays

    def __getitem__(self, rows: slice) -> Any:
        first, stop = rows.start, rows.stop
        # The row before the range is kept from the last slice, so that the column is read straight through.
        before = self._last if first else self._column.read(0, 1)
        read = np.concatenate([before, self._column.read(first + 1, min(stop + 1, self.shape[0]))])
        self._last: Any = read[-1:].copy()
        return read[np.arange(stop - first) + ~self._stays[rows]]


def _named(steps: Steps, name: str, option: str) -> Any:
    if not isinstance(steps.columns, dict) or name not in steps.columns:
        raise SchemaError(f"{option} needs an array named {name}, as D4RL has")
    return steps.columns[name]


def _flags(steps: Steps, name: str, option: str) -> Any:
    column = _named(steps, name, option)
    if not isinstance(column, Column) or column.row_bytes != column.dtype.itemsize:
        raise SchemaError(f"{option} needs one flag for each row in array {name}")
    return column.read(0, common_rows([column])).reshape(-1) != 0


def _add_timeouts(steps: Steps, limit: int) -> None:
    terminals = _flags(steps, "terminals", "max_episode_steps=")
    if "timeouts" in steps.columns:
        raise SchemaError("max_episode_steps= is for a file with no timeouts, and this one has them")
    timeouts, first = np.zeros_like(terminals), 0
    for last in [*np.flatnonzero(terminals), len(terminals)]:
        timeouts[first + limit - 1 : last : limit] = True
        first = last + 1
    steps.columns["timeouts"] = Column("timeouts", timeouts)


def _add_next_observations(steps: Steps) -> Any:
    """Returns which rows to keep. A row that is cut off by a time limit has no next observation."""
    option = "add_next=True"
    observations, terminals = _named(steps, "observations", option), _flags(steps, "terminals", option)
    if any(isinstance(column, VariableColumn) for column in leaves(observations)):
        raise SchemaError(f"{option} needs observations of one shape")
    if "timeouts" not in steps.columns:
        raise SchemaError(f"{option} needs to know the time limits: give max_episode_steps=")
    common_rows([steps.columns["terminals"], *leaves([steps.columns["timeouts"], observations])])
    timeouts = _flags(steps, "timeouts", option)
    ends = terminals | timeouts
    if steps.ends:
        ends |= steps.ends.read(0, common_rows([steps.columns["terminals"], steps.ends])).reshape(-1) != 0
    ends[-1:] = True
    kept = terminals | ~ends
    timeouts[:-1] |= ~kept[1:] & ~ends[:-1]
    steps.columns["timeouts"] = Column("timeouts", timeouts)
    steps.columns["next_observations"] = map_tree(
        lambda column: Column(column.name, _Following(column, ends)), observations
    )
    return kept


def source_of(
    steps: Steps, fields: list[str] | None, max_episode_steps: int | None, add_next: bool
) -> Source:
    if max_episode_steps is not None:
        _add_timeouts(steps, max_episode_steps)
    kept = None
    if add_next and "next_observations" not in steps.columns:
        kept = _add_next_observations(steps)
    columns = selected(steps.columns, fields)
    extras = [steps.ends, steps.priorities, None if kept is None else Column("terminals", kept)]
    rows = common_rows([*leaves(columns), *filter(None, extras)])
    run = Run(columns, rows, *extras)
    options = steps.options if fields is None else without_names(steps.options)
    return Source(rows if kept is None else int(kept.sum()), columns, [run], options)
