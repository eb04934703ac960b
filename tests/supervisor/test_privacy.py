"""One user, no port, and nothing that a client writes harms the supervisor or another job."""

import contextlib
import os
import random
import socket
import stat
from pathlib import Path

import numpy as np
import pytest
from processes import eventually, open_files
from rows import model, rows, stored, value_of
from scribble import shared_words

import rlshm

NOBODY = 65534
MARK = 0x1234_5678_9ABC_0000


@pytest.mark.root("to become another user")
@pytest.mark.parametrize("socket_mode", [0o600, 0o666], ids=["by the socket's mode", "by its credentials"])
def test_another_user_is_turned_away(service, directory, remote, socket_mode):
    assert stat.S_IMODE(os.stat(service.socket).st_mode) == 0o600
    directory.chmod(0o755)
    os.chmod(service.socket, socket_mode)
    stranger = remote()
    stranger.run(f"os.setuid({NOBODY})")
    for call in ("rlshm.attach('theirs')", "rlshm.jobs()"):
        with pytest.raises(rlshm.Denied, match="start yours"):
            stranger.run(call)
    assert rlshm.jobs() == []


def test_the_supervisor_has_only_unix_sockets(service, job):
    def has_only_unix_sockets(pid):  # one that it is closing can be missed in either list
        links = [os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if int(fd.name) > 2]
        inodes = {link.rpartition("[")[2][:-1] for link in links if "socket:[" in link}
        return inodes and inodes <= set(Path("/proc/net/unix").read_text().split())

    pids = service.pid, service.fd_holder.pid
    assert eventually(lambda: all(map(has_only_unix_sockets, pids)))


def test_a_stray_write_over_a_row_does_not_stop_checkpoints(boot):
    boot()
    job = rlshm.attach("test")
    table = job.table("replay", capacity=100)
    table.extend({"mark": np.arange(100, dtype=np.uint64) + MARK})
    marks = [words for words in shared_words() if MARK + 7 in words]
    (at,) = np.flatnonzero(marks[0] == MARK + 7)
    (before,) = np.flatnonzero(marks[0] == MARK + 6)
    marks[0][before + 1 : at] = 1 << 50  # the row's header
    job.restore(job.checkpoint("after"))
    assert sorted(table.read(table.ids())["mark"] - MARK) == [each for each in range(100) if each != 7]


@pytest.mark.parametrize("share", [0.001, 0.05, 1.0])
def test_scribbling_over_shared_memory_stays_within_the_job(boot, remote, share):
    service, job = boot(), rlshm.attach("test")
    job.table("replay", capacity=500).extend(rows(1, 0, 500))
    job.weights("policy").publish(model(1))
    for seed in range(4):
        client = remote(seed=seed, share=share)
        client.run("from scribble import *; chance = np.random.default_rng(seed)")
        client.run("calls = open_everything(rlshm.attach('scribbled'), seed % 2)")
        assert client.run("scribble(chance, share)") >= 8
        for _ in range(3):
            service.status()
            client.run("carry_on(calls); scribble(chance, share)")
        client.kill()
        with rlshm.attach("scribbled") as scribbled:
            with contextlib.suppress(rlshm.Error):  # one that hung would hold up the next call
                scribbled.checkpoint(timeout=30)
            scribbled.destroy(timeout=30)
    assert len(stored(job.table("replay")).ids) == 500 and value_of(job.weights("policy").view()) == 1
    eventually(lambda: service.status()["memory_bytes"] == job.status()["memory_bytes"])
    assert service.status()["restarts"] == 0


def test_junk_and_silence_on_the_socket_cost_nothing(service, job):
    chance, pid = random.Random(1), service.pid
    files, lines = open_files(pid), []
    for number in range(300):
        lines.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        lines[-1].connect(service.socket)
        if number % 2:
            junk = chance.randbytes(chance.choice([1, 63, 64, 72, 5000, 100_000]))
            socket.send_fds(lines[-1], [junk], [0] * chance.randrange(1, 20))
    assert rlshm.attach("newcomer").status()["name"] == "newcomer"
    for line in lines:
        line.close()
    eventually(lambda: open_files(pid) <= files)
