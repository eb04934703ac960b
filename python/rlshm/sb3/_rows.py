"""The rows that a buffer stores, and writing saved ones to another table."""

import itertools
from typing import Any

import numpy as np

from .._results import map_tree
from .._table import Table
from .._writer import Writer


def ends_episode(batch: Any) -> Any:
    return batch["next"]["terminated"] | batch["next"]["truncated"]


def _write_in_order(writer: Writer, rows: Any, picked: Any, envs: Any) -> None:
    """Writes the picked rows, each to its environment's stream, so that their ids keep their order."""
    steps = np.cumsum(np.diff(envs, prepend=-1) <= 0)
    mask = np.zeros((writer.envs or 1, steps[-1] + 1), bool)
    order = np.zeros(mask.shape, np.int64)
    mask[envs, steps], order[envs, steps] = True, picked
    writer.extend(map_tree(lambda leaf: leaf[order], rows), mask)


def rewrite(table: Table, pieces: list[Any], own_streams: Any, own_writer: Writer) -> None:
    """Moves saved rows into a table, in their order and with their episodes.

    The episodes of `own_streams` stay open in `own_writer`, and all others end.
    """
    streams = np.unique(np.concatenate([own_streams, *(piece["stream"] for piece in pieces)]))
    # One buffer's environments have consecutive numbers, and get one writer.
    firsts = streams[np.diff(streams, prepend=streams[0] - 2) > 1]
    widths = np.diff(np.searchsorted(streams, firsts), append=len(streams))
    owners = [np.searchsorted(firsts, piece["stream"], "right") - 1 for piece in pieces]
    rows_left = np.bincount(np.concatenate(owners))
    writers = {int(np.searchsorted(firsts, own_streams[0])): own_writer}
    for owner_of_row in owners:
        piece = pieces.pop(0)
        cuts = np.flatnonzero(np.diff(owner_of_row, prepend=-1, append=-1))
        for first, end in itertools.pairwise(cuts):
            owner = int(owner_of_row[first])
            if owner not in writers:
                writers[owner] = table.writer(int(widths[owner]))
            envs = piece["stream"][first:end] - firsts[owner]
            _write_in_order(writers[owner], piece, np.arange(first, end), envs)
            rows_left[owner] -= end - first
            if not rows_left[owner] and writers[owner] is not own_writer:
                writers.pop(owner).end_episode()
