"""Rows with text, bytes and ragged arrays, which their number decides."""

import numpy as np


def chat(number):
    rng = np.random.default_rng(number)
    length = int(rng.choice([0, 1, 7, 300, 9000]))
    return {
        "n": number,
        "prompt": "né\0😀"[number % 4] * length,
        "blob": rng.bytes(length % 500),
        "seq": {"tokens": rng.integers(0, 50000, length, "i4"), "boxes": rng.random((length % 9, 4), "f4")},
        "done": number % 5 == 4,
    }


def as_columns(rows):
    first = rows[0]
    if isinstance(first, dict):
        return {key: as_columns([row[key] for row in rows]) for key in first}
    return np.array(rows) if isinstance(first, int | bool) else rows


def assert_chats(batch):
    numbers = np.asarray(batch["n"])
    for at in np.ndindex(numbers.shape):
        wanted, prompt, blob = chat(int(numbers[at])), batch["prompt"], batch["blob"]
        for index in at:
            prompt, blob = prompt[index], blob[index]
        assert (prompt, blob) == (wanted["prompt"], wanted["blob"])
        for key, value in wanted["seq"].items():
            padded, lengths = np.asarray(batch["seq"][key]), batch.lengths[f"seq.{key}"]
            assert lengths[at] == len(value) and padded.shape[numbers.ndim] == lengths.max()
            assert np.array_equal(padded[at][: len(value)], value) and not padded[at][len(value) :].any()
