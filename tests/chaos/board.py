"""What rlshm has acknowledged, in memory that the campaign's processes share and that rlshm never sees.

Each entry is one word, stored after the call that it tells of, so a death can only leave it behind the truth.
"""

import mmap

import numpy as np

RING = 4096
KEYS = 24
MOST_WORKERS = 512
MOST_GROUPS = 1 << 22
TAG_BITS = 24
UNKNOWN, ACKNOWLEDGED, REFUSED = 0, 1, 2


def _words(*shape, dtype=np.int64):
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def tagged(number, value):
    return number << TAG_BITS | value % (1 << TAG_BITS)


class Board:
    def __init__(self):
        self.steps = _words(MOST_WORKERS)
        # Each id with its row's first word.
        self.rows = {"replay": _words(RING), "spilled": _words(RING), "dreams": _words(RING)}
        self.taken = _words(RING)  # the same for the rows that a cursor has given
        self.versions = _words(RING)  # each with its value
        self.objects = _words(KEYS)
        self.groups_put = _words(2)  # by each producer
        self.groups_seen = _words(2, MOST_GROUPS, dtype=np.int8)
        self.groups_done = _words(2, MOST_GROUPS, dtype=np.int8)
        self.tries = _words(1)  # of unnamed puts, each with a serial number and a short timeout
        self.outcomes = _words(MOST_GROUPS, dtype=np.int8)  # what the caller of each was told
        self.deliveries = _words(MOST_GROUPS)  # the name under which each was taken, or 0
        self.staged = _words(2)  # groups that each agent has put into the first of two stages
        self.rewards = _words(MOST_GROUPS)  # with which each came out of the second, or 0
        self.scored = _words(MOST_GROUPS, dtype=np.int8)  # whether it was acknowledged there
        self.cancellations = _words(1)
        self.refusals = _words(2)  # of keys, and of unnamed puts
        self.disk_full_until = _words(1, dtype=np.float64)  # on the monotonic clock, with time to recover
        self.saved = _words(4 + KEYS)  # progress() before the last checkpoint that returned

    def newest_version(self):
        return int(self.versions.max()) >> TAG_BITS

    def progress(self):
        newest_ids = [int(words.max()) >> TAG_BITS for words in self.rows.values()]
        return np.array([*newest_ids, self.newest_version(), *self.objects])
