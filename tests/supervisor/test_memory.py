"""Memory is real, and comes back."""

import os
import re
import resource
import time
from pathlib import Path

import pytest
from processes import eventually, open_files, process_status, shared_memory_bytes
from rows import model, row, rows, stored

import rlshm

MIB = 1 << 20
WIDE = row(1, 0, width=1000)  # 8 KB


@pytest.mark.alone
def test_space_is_reserved_when_asked_for_and_freed_on_removal(service, job):
    before = shared_memory_bytes()
    table = job.table("replay", capacity=80_000, like=WIDE, backing="memory")
    assert job.status()["memory_bytes"] > 600 * MIB
    eventually(lambda: shared_memory_bytes() - before > 600 * MIB)
    with pytest.raises(rlshm.NoSpace):
        job.table("second", capacity=80_000, like=WIDE)
    job.remove("replay")
    assert job.status()["memory_bytes"] == 0
    job.table("second", capacity=80_000, like=WIDE)
    job.destroy()
    eventually(lambda: shared_memory_bytes() - before < 50 * MIB)
    assert table.name == "replay"  # it is the memory that went, not the object


def test_a_removed_table_counts_until_its_last_client_has_gone(start_service, remote):
    service, job = start_service("--memory", "1G"), rlshm.attach("test")
    holder = remote(table=job.table("replay", capacity=80_000, like=WIDE))
    holder.stop()
    job.remove("replay", force=True)
    service.crash()
    assert job.status()["memory_bytes"] > 600 * MIB and job.status()["things"] == []
    with pytest.raises(rlshm.NoSpace):
        job.table("second", capacity=80_000, like=WIDE)
    holder.kill()
    assert job.status()["memory_bytes"] == 0
    assert job.table("second", capacity=80_000).append(WIDE) == 0


@pytest.mark.alone
def test_killed_clients_leave_nothing_behind(service, job, remote):
    job.table("replay", capacity=1000, like=WIDE)
    weights = job.weights("policy")
    weights.publish(model(0, MIB))
    weights.publish(model(0, MIB))
    pid = service.pid

    def footprint():
        time.sleep(0.05)
        weights.wait(1)  # any call unmaps the buffers that were retired
        threads = int(process_status(pid, "Threads"))
        return job.status()["memory_bytes"], open_files(pid), open_files(service.fd_holder.pid), threads

    before, shared = footprint(), shared_memory_bytes()
    clients = [remote(job=job) for _ in range(6)]
    for client in clients:
        client.run(f"w = job.weights('policy'); w.publish(model(1, {MIB})); view = w.view()")
        client.run("table = job.table('replay'); table.append(row(1, 0, 1000))")
    assert footprint() > before
    for client in clients:
        client.kill()
    eventually(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))
    eventually(lambda: shared_memory_bytes() - shared < 8 * MIB)


def test_a_creator_killed_while_its_table_is_made_blocks_nobody(job, remote):
    creator = remote(job=job)
    creator.start("job.table('replay', 100_000, like=row(1, 0, 1000))")
    eventually(lambda: job.status()["things"])
    creator.kill()
    job.remove("replay")
    eventually(lambda: rlshm.status()["memory_bytes"] == 0)
    assert job.table("replay", capacity=100_000).append(WIDE) == 0


def test_an_idle_supervisor_never_wakes(service, job, remote):
    remote(table=job.table("removed", capacity=10, like=WIDE))
    job.remove("removed", force=True)
    remote(weights=job.weights("policy")).start("weights.wait(1)")
    pids = service.pid, service.fd_holder.pid

    def activity():
        time.sleep(0.5)
        tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
        return [
            re.findall(r"(?:State|ctxt_switches):\s+(\w+)", (task / "status").read_text()) for task in tasks
        ]

    before = activity()
    assert activity() == before and all(state == "S" for state, *_ in before)


def test_a_file_backs_a_table_larger_than_the_budget(start_service, tmp_path):
    service = start_service("--memory", "1M", "--state-dir", tmp_path / "new" / "state")
    job = rlshm.attach("test")
    job.table("replay", capacity=2000, backing="file").extend(rows(1, 0, 3000, width=1000))
    service.crash()
    assert len(stored(job.table("replay")).ids) == 2000
    assert job.status()["memory_bytes"] == 0 and job.status()["disk_bytes"] > 16e6
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]
    with pytest.raises(rlshm.NoSpace, match="is free in"):
        job.table("vast", capacity=4 * 10**9, like=row(1, 0, 100_000), backing="file")


@pytest.mark.parametrize("numa", [0, "interleave"])
def test_numa_options(job, numa):
    assert job.table("replay", capacity=1000, numa=numa).append(WIDE) == 0
    assert job.status()["things"][0]["numa"] == str(numa)
    with pytest.raises(rlshm.SchemaError, match='numa="999" is not a node'):
        job.table("far", capacity=10, numa=999)


@pytest.fixture
def pool():
    """Sixteen more huge pages, for the length of one test."""
    setting = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")
    if not os.access(setting, os.W_OK) or (before := int(setting.read_text())) > 0:
        pytest.skip("needs a hugetlb pool that is empty and can be changed")
    try:
        setting.write_text("16")
        if int(setting.read_text()) < 16:
            pytest.skip("the kernel has no free huge pages")
        yield setting.with_name("free_hugepages")
    finally:
        setting.write_text(str(before))


@pytest.mark.root("to fill the hugetlb pool")
@pytest.mark.alone
def test_hugetlb_is_used_while_the_pool_has_room(start_service, pool):
    service, job = start_service(), rlshm.attach("test")
    job.table("first", capacity=2500).extend(rows(1, 0, 3000, width=1000))
    job.table("second", capacity=2500, like=WIDE)
    with pytest.raises(rlshm.NoSpace, match=r"vm\.nr_hugepages"):
        job.table("third", capacity=2500, like=WIDE, backing="hugetlb")
    service.crash()
    assert [each["backing"] for each in job.status()["things"]] == ["hugetlb", "memory"]
    assert len(stored(rlshm.attach("test", read_only=True).table("first")).ids) == 2500
    job.remove("first")
    eventually(lambda: int(pool.read_text()) == 16)


@pytest.fixture
def cgroup():
    """A cgroup of 300 MiB below this process's own."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    group, limit = (
        (Path(f"/sys/fs/cgroup/memory{own['memory']}"), "memory.limit_in_bytes")
        if "memory" in own
        else (Path(f"/sys/fs/cgroup{own['']}"), "memory.max")
    )
    group /= f"rlshm-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / limit).write_text(str(300 * MIB))
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    else:
        yield group
    finally:
        if group.exists():
            group.rmdir()


@pytest.mark.root("to make a cgroup")
@pytest.mark.unsanitized
def test_a_cgroup_limit_gives_an_error_and_not_the_oom_killer(cgroup, start_service):
    service = start_service("--memory", "8G", preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"))
    job = rlshm.attach("test")
    job.table("fits", capacity=20_000, like=WIDE, backing="memory")
    with pytest.raises(rlshm.NoSpace, match="cgroup"):
        job.table("too much", capacity=20_000, like=WIDE, backing="memory")
    assert service.status()["restarts"] == 0 and len(job.status()["things"]) == 1


def test_work_that_could_not_be_kept_across_a_restart_is_refused(start_service):
    service = start_service(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    job, made = rlshm.attach("test"), 0
    with pytest.raises(rlshm.NoSpace, match="across a restart"):
        for made in range(100):
            job.table(str(made), capacity=5).append(row(1, made))
    rlshm.attach("test").remove("0")
    service.crash()
    assert made > 20 and [len(job.table(str(n))) for n in range(1, made)] == [1] * (made - 1)


@pytest.mark.unsanitized
def test_drawing_slices_does_not_look_at_the_whole_table(job, remote):
    table = job.table("replay", 1_000_000, backing="file")
    table.extend(rows(1, 0, 1_000_000, 32))
    sampler = remote(table=table)
    before = int(process_status(sampler.pid, "RssFile"))
    sampler.run("table.sample_slices(4, 5).ids")
    assert int(process_status(sampler.pid, "RssFile")) - before < 100_000  # of 300,000 KiB
