"""Runs of the `rlshm` command that must succeed, or must be refused."""

import json

from processes import command


def run(*arguments, **options):
    """What a command that succeeds prints with --json."""
    ended = command(*arguments, "--json", **options)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def refusal(*arguments):
    """The error of a command that fails, which has no escape sequence."""
    ended = command(*arguments)
    assert ended.returncode == 1 and "\x1b" not in ended.stderr, ended.stderr
    return ended.stderr
