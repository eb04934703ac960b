"""What a disk may do to a file."""

import os


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 0x10]) if byte else b"", offset)


def flip_text(path, text):
    flip(path, path.read_bytes().index(text))


def newest_checkpoint(state):
    return max(state.glob("jobs/*/checkpoint-*"))


def file_with(paths, text):
    (found,) = [path for path in paths if text in path.read_bytes()]
    return found
