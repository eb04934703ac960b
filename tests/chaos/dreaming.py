"""The campaign's clients of a table with packed and mutable fields, a cursor and resizes."""

import time

import numpy as np
from board import RING, tagged
from rows import assert_whole, rows

NAME = "dreams"
CAPACITIES = 600, 900
SLICE_LEN = 4
LATENT_WORDS = 300
SERIALS = 1 << 20


def dreams(writer, first, count):
    made = rows(writer, first, count, width=200)
    serials = made["next"]["serial"]
    return made | {"text": [f"{writer} {n} " * (n % 90) for n in serials], "latent": latents(serials, 0)}


def latents(serials, number):
    """Every word of a latent tells its row, and which update wrote it."""
    return np.repeat((serials % SERIALS + number * SERIALS)[..., None], LATENT_WORDS, -1)


def create(job):
    job.table(NAME, CAPACITIES[0], mutable="latent", compress="payload", alpha=0.5).extend(dreams(1, 0, 9))


def assert_own(batch):
    assert_whole(batch)
    serials, latent = batch["next"]["serial"], batch["latent"]
    assert (latent == latent[..., :1]).all(), "a latent is torn"
    assert (latent[..., 0] % SERIALS == serials % SERIALS).all(), "a row has another's latent"
    texts = np.array(batch["text"], object).ravel()
    for text, writer, n in zip(texts, batch["writer"].ravel(), serials.ravel(), strict=True):
        assert text == f"{writer} {n} " * (n % 90), "a row has another's text"


def dream_writer(job, board, _, chance):
    table, writer, serial = job.table(NAME), int(chance.integers(1, 2**31)), 0
    while True:
        written = dreams(writer, serial, int(chance.integers(1, 60)))
        ids = table.extend(written)
        board.rows[NAME][ids % RING] = tagged(ids, written["payload"][:, 0])
        serial += len(ids)
        yield


def dreamer(job, board, _, chance, check_rows):
    table = job.table(NAME)
    cursor = table.cursor("dreamer", slice_len=SLICE_LEN)
    while True:
        taken = cursor.take(8, at_least=0)
        assert_own(taken)
        assert (np.diff(taken["next"]["serial"]) == 1).all(), "a slice has a hole"
        marks = tagged(taken.ids, taken["payload"][..., 0])
        assert not (board.taken[taken.ids % RING] == marks).any(), "a cursor has given a row twice"
        board.taken[taken.ids % RING] = marks
        assert_own(batch := table.sample_slices(4, SLICE_LEN, cross_episodes=True))
        table.update(batch.ids, {"latent": latents(batch["next"]["serial"], int(chance.integers(SERIALS)))})
        check_rows(table, chance.choice(board.rows[NAME], 32))
        yield


def resizer(job, _, __, chance):
    while True:
        job.table(NAME).resize(int(chance.choice(CAPACITIES)))
        yield
        time.sleep(0.05)
