"""Reading from disk must not interrupt the program's later system calls, as closing an io_uring would."""

import ctypes
import select

import pytest
from rows import blob, is_blob, rows


def sleeps_undisturbed():
    """Python's own epoll would hide an EINTR."""
    with select.epoll() as idle:
        return ctypes.CDLL(None).epoll_wait(idle.fileno(), ctypes.create_string_buffer(64), 1, 300) == 0


@pytest.fixture
def service(boot):
    return boot("--memory", "32M")


def test_after_a_get_of_a_spilled_object(job, state):
    for number in range(64):
        job.put(str(number), blob(number, 125_000))
    assert any(state.glob("spill/**/*.chunk"))
    for number in (0, 10, 20):
        assert is_blob(job.get(str(number)), number) and sleeps_undisturbed()


def test_after_a_spilled_table_is_restored_or_closed(job):
    table = job.table("replay", capacity=3000, memory="144K")
    table.extend(rows(1, 0, 7000))
    table.sample(100)
    job.restore(job.checkpoint())
    table.sample(100)
    assert sleeps_undisturbed()
    job.close()
    del table
    assert sleeps_undisturbed()
