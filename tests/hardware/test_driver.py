"""What NVIDIA does not promise. What rlshm relies on is asserted, and the rest goes into the table."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("hardware")
START = "from driver import *; make_context()"


def descriptor_from(creator, path):
    """Of memory that has the mark. This process only holds it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as here:
        here.bind(str(path))
        creator.run(
            "import socket; fd = export(); upload(map_fd(fd, READ_WRITE))\n"
            "there = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); there.connect(path)\n"
            "socket.send_fds(there, [b'.'], [fd])",
            path=str(path),
        )
        return socket.recv_fds(here, 1, 1)[1][0]


def in_new_process(code, fds=(), prefix=(), before="pass"):
    script = f"import os, driver; {before}; {START}; print(outcome(lambda: {code}))"
    ended = subprocess.run(
        [*prefix, sys.executable, "-c", script], pass_fds=fds, capture_output=True, text=True, timeout=60
    )
    return (ended.stdout or ended.stderr).strip().splitlines()[-1]


def test_a_descriptor_alone_keeps_the_memory(process, found, tmp_path):
    """It comes first, so that no other process of this run has the GPU open."""
    creator = process(START)
    fd = descriptor_from(creator, tmp_path / "s")
    creator.kill()
    result = in_new_process(f"check_mark(map_fd({fd}, READ))", [fd])
    os.close(fd)
    found("importing a descriptor after its creator is killed", result)
    if shutil.which("nvidia-smi"):
        query = "nvidia-smi --query-gpu=name,driver_version,persistence_mode --format=csv,noheader"
        found("GPU, driver and persistence mode", subprocess.getoutput(query).splitlines()[0])
    assert result == "works"


def test_exporting_needs_no_context_and_a_read_only_mapping_refuses_writes(process, found):
    creator = process("from driver import *; call('cuInit', 0); began = time.perf_counter(); fd = export()")
    seconds, unit = creator.run("time.perf_counter() - began, granularity()")
    found(
        "creating and exporting 64 MiB with no context",
        f"{seconds * 1e3:.1f} ms, in units of {unit >> 10} KiB",
    )
    creator.run("make_context(); pointer = map_fd(fd, READ)")
    write, later = creator.run("outcome(upload, pointer), outcome(allocate)")
    found("a write to a read-only mapping; the next call", f"{write}; {later}")
    assert write != "works"


def test_legacy_handles_and_other_namespaces(process, found, tmp_path):
    exporter = process(START)
    fd, handle = descriptor_from(exporter, tmp_path / "s"), exporter.run("export_legacy(upload(allocate()))")
    ways = {
        "a descriptor": f"check_mark(map_fd({fd}, READ))",
        "a legacy handle": f"check_mark(open_legacy({handle}))",
    }
    for name, code in ways.items():
        assert in_new_process(code, [fd]) == "works"
        found(
            f"{name} in another PID namespace",
            in_new_process(code, [fd], ["unshare", "-Urpf", "--mount-proc"]),
        )
        if os.geteuid() == 0:
            found(f"{name} as another user", in_new_process(code, [fd], before="os.setuid(65534)"))
    reader = process(f"{START}; pointer = open_legacy(handle)", handle=handle)
    exporter.kill()
    os.close(fd)
    found("an open legacy handle after its exporter is killed", reader.run("outcome(check_mark, pointer)"))
    found("opening one then", in_new_process(ways["a legacy handle"]))


def test_registering_shared_memory(process, found):
    user = process(f"{START}; import mmap; target, kept = allocate(), []")
    user.run(
        "def mapped(flags=0, access=mmap.ACCESS_WRITE):\n"
        " fd = os.memfd_create('check', flags); os.ftruncate(fd, SIZE)\n"
        " kept.append(np.frombuffer(mmap.mmap(fd, SIZE, access=access), np.uint8))\n"
        " return kept[-1].ctypes.data"
    )
    user.run(
        "whole, halves = mapped(), mapped()\n"
        "register(halves, SIZE // 2); register(halves + SIZE // 2, SIZE // 2)"
    )
    assert user.run("outcome(register, whole, SIZE)") == "works"
    for name, code in {
        "registering hugetlb": "register(mapped(os.MFD_HUGETLB), SIZE)",
        "registering a read-only mapping": "register(mapped(0, mmap.ACCESS_READ), SIZE, True)",
        "a copy across two registrations": "upload(target, c.c_void_p(halves), SIZE)",
    }.items():
        found(name, user.run(f"outcome(lambda: {code})"))
    user.run(
        "order = np.random.permutation(1024).tolist(); began = time.perf_counter()\n"
        "for i in order:\n"
        " call('cuMemcpyHtoDAsync_v2', u64(target + (i << 16)), u64(whole + (i << 16)), u64(56448), None)\n"
        "call('cuStreamSynchronize', None); rate = 1024 * 56448 / (time.perf_counter() - began)"
    )
    found("gathering 56 KB rows from a registered memfd, a copy each", f"{user.run('rate') / 1e9:.1f} GB/s")


def test_torch_takes_a_mapped_descriptor_through_dlpack(job, process, found):
    process(
        "import torch; job.weights('w', device='cuda:0').publish({'x': torch.arange(5.0).cuda()})", job=job
    )
    reader = process("x = job.weights('w').view()['x']", job=job)
    assert reader.run("x.is_cuda, (x * 2).tolist()") == (True, [0, 2, 4, 6, 8])
    found("a tensor on a mapped descriptor", "works")


def test_two_nccl_ranks_on_one_gpu(process, found, tmp_path):
    ranks = [process("import torch, torch.distributed as dist", rank=rank) for rank in range(2)]
    for rank in ranks:
        rank.start(
            "os.environ.update(NCCL_HOSTID=f'host{rank}', NCCL_SOCKET_IFNAME='lo')\n"
            "os.environ.update(NCCL_IB_DISABLE='1', NCCL_RAS_ENABLE='0')\n"
            f"dist.init_process_group('nccl', 'file://{tmp_path}/store', rank=rank, world_size=2)\n"
            "x = torch.full((1000,), rank + 1.0).cuda(); dist.broadcast(x, 0); x = x.cpu()"
        )
    try:
        [rank.result() for rank in ranks]
    except Exception as error:
        found("two NCCL ranks on one GPU", str(error).splitlines()[0][:60])
        pytest.skip("NCCL refuses two ranks on one GPU, which rlshm never asks of it")
    assert ranks[1].run("x.unique().tolist()") == [1]
    ranks[1].kill()
    ranks[0].start("dist.all_reduce(x.cuda(), async_op=True); dist.distributed_c10d._abort_process_group()")
    found(
        "two NCCL ranks on one GPU; aborting after one is killed",
        f"works; {'hangs' if ranks[0].is_busy(20) else 'returns'}",
    )
