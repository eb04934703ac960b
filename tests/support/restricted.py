"""What an ordinary user or a container has: 8 MiB of locked memory, no privilege, and perhaps no io_uring."""

import ctypes
import errno
import os
import resource
import struct

NOBODY = 65534
IO_URING_SETUP = 425  # on every architecture

libc = ctypes.CDLL(None, use_errno=True)


def prctl(*arguments):
    assert libc.prctl(*(ctypes.c_ulong(value) for value in (*arguments, 0, 0, 0, 0)[:5])) == 0, (
        ctypes.get_errno()
    )


LOAD, SKIP_UNLESS, GIVE = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x50000, 0x7FFF0000


def refuse_io_uring():
    """As Docker does."""
    install_filter(
        [(LOAD, 0, 0, 0), (SKIP_UNLESS, 0, 1, IO_URING_SETUP), (GIVE, 0, 0, FAIL_WITH | errno.EPERM)]
    )
    assert libc.syscall(IO_URING_SETUP, 1, 0) == -1 and ctypes.get_errno() == errno.EPERM


def refuse_populate():
    """As gVisor does with MADV_POPULATE_WRITE."""
    madvise, third_argument, populate_write = {"x86_64": 28, "aarch64": 233}[os.uname().machine], 32, 23
    steps = [(LOAD, 0, 0, 0), (SKIP_UNLESS, 0, 3, madvise), (LOAD, 0, 0, third_argument)]
    install_filter([*steps, (SKIP_UNLESS, 0, 1, populate_write), (GIVE, 0, 0, FAIL_WITH | errno.EINVAL)])
    assert libc.madvise(0, 0, populate_write) == -1


def install_filter(refusals):
    """A seccomp filter, which children inherit."""
    steps = [*refusals, (GIVE, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    prctl(22, 2, ctypes.addressof(program))  # PR_SET_SECCOMP, a filter


def become_nobody():
    """It keeps the right to read files, and no other, since Python and the build may be in root's home."""
    read_files = 2  # CAP_DAC_READ_SEARCH
    prctl(8, 1)  # PR_SET_KEEPCAPS
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    assert (
        libc.capset(struct.pack("Ii", 0x20080522, 0), struct.pack("6I", *[1 << read_files] * 3, 0, 0, 0)) == 0
    )
    prctl(47, 2, read_files)  # PR_CAP_AMBIENT_RAISE, so that children have it too
    prctl(4, 1)  # PR_SET_DUMPABLE


def enter(how):
    if how == "no-io_uring":
        refuse_io_uring()
        return
    limit = min(8 << 20, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] % 2**63)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if os.geteuid() == 0:
        become_nobody()
