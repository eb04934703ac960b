"""Weights, batches and rank groups on the fake driver."""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from processes import BUILD, eventually, has_ended, open_files, process_status
from rows import assert_whole, assert_whole_slices, rows, value_of

import rlshm

PLACES = [None, 0, 1]
KINDS = pytest.mark.parametrize("legacy", [False, True], ids=["fd", "legacy"])


def publisher_on_gpu(client, legacy=False, **more):
    return client(options=f"device='cuda:0', legacy_ipc={legacy}", **more)


def described(job):
    return job.status()["things"][0]


def helpers(service):
    parent, found = str(service.pid), []
    for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        with suppress(FileNotFoundError, ProcessLookupError):
            if process_status(pid, "PPid") == parent and not has_ended(pid):
                found.append(pid)
    return sorted(found)


def broadcasts(switches):
    log = switches / "nccl.log"
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.mark.parametrize("kept", ["", "device='cuda:1'", "device='cuda:1', legacy_ipc=True"])
def test_every_pairing_of_places(client, kept):
    publisher, reader = client(options=kept), client("3,1,0")
    values = {
        "m": np.arange(70_000, dtype=np.float32).reshape(350, 200),
        "n": np.arange(5, dtype=np.int8),
        "none": np.ones(0),
    }
    for number, source in enumerate(PLACES):
        state = {key: value + number for key, value in values.items()}
        publisher.run(f"weights.publish(place(state, {source}, transposed={number == 1}))", state=state)
        for target in PLACES:
            blank = {key: np.zeros_like(value) for key, value in state.items()} | {"m": np.zeros((350, 200))}
            reader.run(
                f"into = place(blank, {target}, transposed={number == 2}); weights.pull(into)", blank=blank
            )
            for got in reader.run(
                f"to_host(into), to_host(weights.view(device={'cpu' if target is None else target!r}))"
            ):
                np.testing.assert_equal(got, state)
    assert publisher.run("cuda.fake_context_depth()") == reader.run("cuda.fake_context_depth()") == 0


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2", "float64"])
def test_many_tensors_are_cast_by_each_launch_and_ties_are_kept(job, client, name):
    chance, publisher = np.random.default_rng(1), publisher_on_gpu(client)
    state = {str(size): chance.standard_normal(size, np.float32) for size in [*range(1, 200), 40_001]} | {
        "steps": np.arange(3)
    }
    publisher.run("state = place(state, 0); state['tied'] = state['40001']", state=state)
    assert publisher.run(f"weights.publish(state, dtype='{name}'), cuda.fake_launches()") == (1, 3)
    view = publisher.run("{key: value.copy() for key, value in weights.view().items()}")
    assert view.pop("steps").tolist() == [0, 1, 2] and view.pop("tied").tobytes() == view["40001"].tobytes()
    assert all(
        view[key].tobytes() == state[key].astype(getattr(ml_dtypes, name, name)).tobytes() for key in view
    )
    assert job.status()["gpu_bytes"] == 2 << 20 and job.status()["memory_bytes"] < 40_000


@pytest.mark.parametrize("source", [0, 1])
def test_publishing_comes_after_the_callers_stream(client, source):
    publisher = publisher_on_gpu(client)
    publisher.run(f"use_new_stream({source}); state = place(model(1), {source})")
    publisher.run("[array.write(model(2)['a']) for array in state.values()]; weights.publish(state)")
    assert client().run("value_of(weights.view())") == 2


@KINDS
@pytest.mark.parametrize("ordinal", [0, 2])
def test_a_buffer_is_not_reused_before_the_readers_stream_ends(client, legacy, ordinal):
    publisher, reader = publisher_on_gpu(client, legacy), client()
    publisher.run("weights.publish(model(1))")
    reader.run(
        f"use_new_stream({ordinal}); view = weights.view(device={ordinal}); late = queue_read(view['a'])"
    )
    other = client()
    for value in range(2, 6):
        publisher.run(f"weights.publish(model({value}))")
        assert other.run(f"value_of(to_host(weights.view(device={ordinal})))") == value
    assert reader.run("late.max()") == 0
    reader.run("del view")
    assert reader.run("late.max()") == 0
    reader.run("rlshm.release_gpu_memory()")
    assert reader.run("set(late.tolist())") == {1}


@KINDS
def test_one_broadcast_reaches_every_readers_gpu(job, client, switches, legacy):
    publisher, readers = publisher_on_gpu(client, legacy), [client(visible) for visible in "1233"]
    for value in range(1, 4):
        before = len(broadcasts(switches))
        publisher.run(f"weights.publish(model({value}))")
        for reader in readers:  # none of which sees the publisher's GPU
            assert reader.run("value_of(to_host(weights.view(device='cuda:0')))") == value
            reader.run("rlshm.release_gpu_memory()")
    assert [ranks for _, ranks in broadcasts(switches)[before:]] == [4] and described(job)["replicas"] == 3
    assert described(job)["gpu"] == "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"
    with pytest.raises(rlshm.NotFound, match="is not visible to this process"):
        readers[0].run("weights.view()")


def test_a_layout_holds_its_version_for_partial_pulls_and_makes_no_replica(job, client):
    publisher, reader = publisher_on_gpu(client), client("1")
    publish = "weights.publish({'w': np.full((4, 2), value, np.float32)})"
    publisher.run(publish, value=1)
    reader.run("held = weights._layout(None, None)")
    assert reader.run("held.version, held.arrays") == (1, {"w": ("float32", (4, 2), False)})
    for value in (2, 3, 4):
        publisher.run(publish, value=value)
    reader.run(
        "into = place({'w': np.zeros((4, 2), np.float32)}, 0); weights.pull(into, strict=False, version=1)"
    )
    assert (reader.run("to_host(into)['w']") == 1).all() and described(job)["replicas"] == 0
    reader.run("del held")
    publisher.run(publish, value=5)
    with pytest.raises(rlshm.NotFound):
        reader.run("weights._layout(1, None)")


@pytest.mark.parametrize("trouble", ["nccl-hangs", "nccl-fails", "killed"])
def test_replicas_are_copied_when_nccl_cannot(service, client, switches, trouble):
    publisher, reader = publisher_on_gpu(client), client("2")
    (switches / ("nccl-hangs" if trouble == "killed" else trouble)).touch()
    for value in (1, 2, 3):
        publisher.run(f"weights.publish(model({value}))")
        reader.start("value_of(to_host(weights.view(device=0)))")
        if trouble == "killed" and value == 1:
            os.kill(eventually(lambda: broadcasts(switches))[0][0], signal.SIGKILL)
        assert reader.result() == value
    assert all(has_ended(pid) for pid, _ in broadcasts(switches)) and len(helpers(service)) == 2


def test_a_supervisor_that_dies_with_replicas_filled_leaves_whole_versions(service, client):
    publisher, reader = publisher_on_gpu(client), client("2")
    service.faults.arm("replicas.filled", signal.SIGKILL, 1)
    for value in (1, 2, 3):
        publisher.run(f"weights.publish(model({value}))")
        assert reader.run("value_of(to_host(weights.view(device=0)))") == value
    assert service.faults.fired() and service.status()["restarts"] == 1


@pytest.mark.parametrize("peers", ["peers", "no-peers"])
def test_with_no_room_for_a_replica_a_reader_copies_from_the_source(job, client, switches, peers):
    (switches / peers).touch()
    publisher, reader = publisher_on_gpu(client), client()
    reader.run("job.weights('filler', device='cuda:1').publish({'x': np.zeros(19 << 20, np.uint8)})")
    publisher.run("weights.publish(model(1))")
    assert reader.run("weights.pull(into := place(model(0), 1)), value_of(to_host(into))") == (1, 1)
    assert reader.run("value_of(to_host(weights.view(device=1)))") == 1
    assert described(job)["replicas"] == 0 and broadcasts(switches) == []


@KINDS
def test_nothing_leaks_in_a_thousand_publishes(service, job, client, legacy):
    publisher, reader = publisher_on_gpu(client, legacy), client()
    publisher.run("state = place(model(1), 0)")
    reader.run("into = place(model(0), 1)")

    def footprint_after(count):
        last = publisher.run("weights.version") + count
        reader.start(
            f"for v in range({last - count + 1}, {last + 1}):"
            " weights.wait(v); weights.pull(into) if v % 2 else weights.view(device=0)"
        )
        publisher.run(f"for _ in range({count}): weights.wait_adopted(weights.publish(state))")
        reader.result()
        pids = [service.pid, service.fd_holder.pid, *helpers(service), publisher.pid, reader.pid]
        return [
            job.status()["gpu_bytes"] >> 21,
            *(each.run("cuda.fake_regions()") for each in (publisher, reader)),
            *map(open_files, pids),
        ]

    before = footprint_after(20)
    assert all(now <= then + 2 for now, then in zip(footprint_after(1000), before, strict=True))
    job.destroy(force=True)
    for process in (publisher, reader):
        process.kill()
    eventually(lambda: holds_no_gpu_memory(service))


def holds_no_gpu_memory(service):
    with suppress(FileNotFoundError):  # one was just closed: look again
        return not any(
            "fake-gpu" in os.readlink(fd)
            for pid in (service.pid, service.fd_holder.pid, *helpers(service))
            for fd in Path(f"/proc/{pid}/fd").iterdir()
        )


@KINDS
def test_a_dead_publishers_buffer_is_never_used_again(job, client, legacy):
    publisher = publisher_on_gpu(client, legacy)
    publisher.run("weights.publish(model(1))")
    publisher_on_gpu(client, legacy, faults=True).die_at(
        "weights.filled", "weights.publish(place(model(2), 0))"
    )
    assert described(job)["buffers"] == 1 and publisher.run(
        "value_of(weights.view()), weights.publish(model(3))"
    ) == (1, 2)


def test_readers_publishers_helpers_and_the_supervisor_killed_at_random(service, job, client):
    size, chance = 20_000, random.Random(1)

    def new(role, number):
        process = publisher_on_gpu(client) if role == "publisher" else client(role)
        process.start(
            {
                "publisher": f"states = [place(model(n, {size}), 0) for n in ({number}, -{number})]\n"
                "while True:\n try: [weights.publish(state) for state in states]\n except rlshm.Error: pass",
                "0": "while True: value_of(to_host(weights.view(device=0)))",
                "2,0": f"into = place(model(0, {size}), 0)\n"
                "while True: weights.pull(into), value_of(to_host(into))",
            }[role]
        )
        return role, process

    running, weights = [new(role, 1) for role in ("publisher", "0", "2,0")], job.weights("policy")
    for number in range(2, 22):
        weights.wait(weights.version + 5, timeout=30)
        time.sleep(chance.random() / 100)
        if (victim := number % 5) < 3:
            role, process = running[victim]
            assert process.is_busy(), process.result()
            process.kill()
            running[victim] = new(role, number)
        elif victim == 3:
            [os.kill(pid, signal.SIGKILL) for pid in helpers(service)]
        else:
            orphans = helpers(service)
            service.crash()
            eventually(lambda: all(map(has_ended, orphans)))  # noqa: B023
    weights.wait_adopted(weights.version + 1, readers=2, timeout=30)
    assert all(process.is_busy() for _, process in running)


def test_versions_shared_by_descriptor_outlive_the_supervisor_which_has_no_cuda(service, client):
    publisher_on_gpu(client).run("weights.publish(model(1))")
    assert "libcuda" not in Path(f"/proc/{service.pid}/maps").read_text()
    assert all(process_status(pid, "Name") == "rlshm-gpu" for pid in helpers(service))
    service.crash()
    assert client().run("[value_of(to_host(weights.view(device=n))) for n in (0, 3)]") == [1, 1]


@pytest.mark.parametrize("victim", ["supervisor", "helper"])
def test_legacy_versions_are_lost_with_their_exporter_and_readers_are_told(service, client, switches, victim):
    (switches / "no-fd").touch()
    publisher, reader = publisher_on_gpu(client), client(faults=True)
    publisher.run("weights.publish(model(1))")
    reader.run("kept = weights.view(device=0)")
    reader.stop_at("weights.read", "weights.pull(model(0))")
    (exporter,) = helpers(service)
    service.crash() if victim == "supervisor" else os.kill(exporter, signal.SIGKILL)
    eventually(lambda: has_ended(exporter))
    reader.resume()
    with pytest.raises(rlshm.SupervisorGone, match="version 1 was shared by legacy CUDA IPC, and was lost"):
        reader.result()
    assert publisher.run("weights.publish(model(2))") == 2
    assert reader.run("value_of(weights.view()), value_of(to_host(kept))") == (2, 1)


@KINDS
def test_versions_on_a_gpu_are_in_checkpoints(job, client, legacy):
    publisher = publisher_on_gpu(client, legacy)
    publisher.run(
        "weights.publish(place(model(7, 500_000), 0)); job.checkpoint('first'); weights.publish(model(8))"
    )
    publisher.kill()
    job.restore("first")
    assert value_of(job.weights("policy").view()) == 7  # in a process with no driver
    publisher = publisher_on_gpu(client, legacy)
    assert publisher.run("value_of(to_host(weights.view(device=0))), weights.publish(model(9))") == (7, 2)
    assert job.status()["gpu_bytes"] > 0


def test_the_budget_and_a_full_gpu_are_errors(job, client, switches):
    publisher, large = publisher_on_gpu(client), "weights.publish({'x': np.zeros(7 << 20, np.uint8)})"
    publisher.run(f"{large}; first = weights.view(device=0); {large}")
    with pytest.raises(
        rlshm.NoSpace, match=f"needs 8.0 MiB on GPU-a0.*pid {publisher.pid} holds version 1.*--gpu-memory"
    ):
        publisher.run(large)
    (switches / "full").touch()
    with pytest.raises(rlshm.NoSpace, match="no memory left on the GPU"):
        publisher.run("weights.publish(model(1))")
    assert publisher.run("job.weights('on host').publish(model(1)), weights.version") == (1, 2)


def test_the_device_is_chosen_once(client):
    reader, publisher = client(), publisher_on_gpu(client)
    publisher.run("weights.publish(model(1)); job.weights('on host').publish(model(1))")
    for call, words in [
        ("'policy', device='cuda:1'", "on another GPU"),
        ("'on host', device=0", "in host memory"),
        ("'new', device='cuda:7'", "no cuda:7"),
        ("'new', device='gpu'", "such as"),
    ]:
        with pytest.raises(rlshm.SchemaError, match=words):
            reader.run(f"job.weights({call})")


@pytest.mark.parametrize(
    ("trouble", "words"),
    [("none", "no NVIDIA driver"), ("old", "driver is too old"), ("hidden", "no GPU is visible")],
)
def test_without_a_usable_gpu_the_error_says_why_and_the_host_works(
    job, remote, switches, monkeypatch, trouble, words
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if trouble == "none":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "lib"))
        if Path("/proc/driver/nvidia").exists():
            pytest.skip("this machine has a driver")
    if trouble == "old":
        (switches / "old-driver").touch()
    process = remote(job=job)
    process.run("job.weights('policy').publish(model(1)); job.table('replay', 5).append(row(1, 0))")
    assert not any(
        name in process.run("open('/proc/self/maps').read()") for name in ("libcuda", "nccl", "rlshm_cuda")
    )
    for call in (
        "job.weights('new', device='cuda')",
        "job.weights('policy').view(device=0)",
        "job.table('new', 5, numa='cuda:0')",
    ):
        with pytest.raises(rlshm.Error, match=words):
            process.run(call)
    assert process.run("rlshm.gpu_count(), value_of(job.weights('policy').view())") == (0, 1)


def test_a_forked_child_is_told_to_use_spawn(client):
    parent = publisher_on_gpu(client)
    parent.run("weights.publish(model(1)); view = weights.view(device=0)")
    parent.run(
        "if not os.fork():\n try: del view; weights.view()\n"
        " except rlshm.Error as e: os._exit('spawn' in str(e))"
    )
    assert parent.run("os.waitstatus_to_exitcode(os.wait()[1]), value_of(to_host(view))") == (1, 1)


@pytest.mark.parametrize("memory", [None, "144K"], ids=["in memory", "spilling"])
def test_rows_come_from_a_gpu_and_batches_go_to_one(client, memory):
    process = client(memory=memory)
    process.run("table = job.table('replay', 3000, memory=memory, like=row(1, 0)); use_new_stream(1)")
    process.run(
        "table.extend(place(rows(1, 0, 2999), 1, transposed=True)); table.append(place(row(1, 2999), 0))"
    )
    assert process.run("stored(table)['next']['serial'].tolist()") == list(range(3000))
    # None of these copies has run when the next sample begins.
    process.run("outs = [rlshm.Batch(place(rows(0, 0, 64), 1)) for _ in range(5)]")
    process.run("for out in outs: out.ids = np.zeros(64, np.int64); table.sample(64, out=out)")
    for batch, ids in process.run("[(to_host(out), out.ids) for out in outs]"):
        assert_whole(batch)
        assert (batch["next"]["serial"] == ids).all()
    assert_whole_slices(
        process.run("to_host(table.sample_slices(8, 4, out=place(dict(table.sample_slices(8, 4)), 1)))")
    )


def test_a_table_is_placed_near_a_gpu_by_its_address(job, client):
    client("3,0").run("job.table('replay', 5, numa='cuda:0')")
    assert job.status()["things"][1]["numa"] == "0000:D8:00.0"


def test_casts_between_places_share_a_kernel_and_need_no_room_on_the_way_to_the_host(client, switches):
    process, state = client(), {str(size): np.arange(size, dtype=np.float32) for size in range(1, 100)}
    process.run("state = place(state, 0); other = job.weights('other', device=1)", state=state)
    assert process.run("other.publish(state, dtype='float16'), cuda.fake_launches()") == (1, 2)
    (switches / "full").touch()
    process.run("weights.publish(state, dtype='float16')")
    for name in ("weights", "other"):
        np.testing.assert_equal(process.run(f"to_host({name}.view())"), state)


@pytest.mark.parametrize("legacy", [False, True], ids=["unreadable", "lost"])
def test_weights_that_cannot_be_saved_cost_no_rows(service, boot, job, client, switches, legacy):
    publisher = publisher_on_gpu(client, legacy)
    publisher.run("weights.publish(model(1)); job.checkpoint(); weights.publish(model(2))")
    job.table("replay", 10).extend(rows(1, 0, 7))
    (switches / "old-driver").touch()
    service.crash()
    with pytest.raises(rlshm.Error, match=r'weights "policy": .*(too old|was lost)'):
        job.checkpoint()
    assert service.stop() == 1
    boot()
    after = rlshm.attach("test")
    assert (len(after.table("replay")), value_of(after.weights("policy").view())) == (7, 1)


def test_priorities_come_from_a_gpu_and_weights_go_to_one(client):
    process = client()
    process.run(
        "table = job.table('replay', 10, alpha=1.0); use_new_stream(1)\n"
        "ids = table.extend(rows(1, 0, 3), priority=OnGpu(np.ones(3), 1))\n"
        "table.update_priorities(OnGpu(ids, 0), OnGpu(np.float32([1, 2, 4]), 1))\n"
        "out = rlshm.Batch(place(rows(0, 0, 64), 1))\n"
        "out.ids, out.weights = np.zeros(64, int), OnGpu(np.zeros(64, 'f'), 1)"
    )
    ids, weights = process.run("table.sample(64, beta=1.0, out=out).ids, to_host(out.weights)")
    np.testing.assert_allclose(weights, 0.5**ids)


def gpu_ranks(client, *visible):
    ranks = [client(own, faults=True) for own in visible]
    for rank, each in enumerate(ranks):
        each.run(f"rank = {rank}; group = job.group('ranks', rank, {len(ranks)})")
        each.run("own = place({'x': np.full(9, rank + 1, 'f')}, 0)")
    return ranks


@pytest.mark.parametrize(
    ("visible", "version", "by_nccl"),
    [(("0", "1,0", "2"), "2.27", True), (("0", "1", "0,1"), "2.27", False), (("0", "1", "2"), "2.26", False)],
    ids=["apart", "together", "2.26"],
)
def test_ranks_use_nccl_only_if_each_has_its_own_gpu_and_it_does_not_hang(
    client, switches, visible, version, by_nccl
):
    (switches / f"nccl-{version}").touch()
    ranks = gpu_ranks(client, *visible)
    for code, expected in ("group.broadcast(own, root=1)", 2), ("group.all_reduce(own)", 6):
        for each in ranks:
            each.start(f"to_host({code})['x'].tolist()")
        assert [each.result() for each in ranks] == [[expected] * 9] * 3
    assert any(switches.glob("terms-*")) == by_nccl


@pytest.mark.parametrize("fault", ["death", "hang"])
def test_nccl_is_aborted_when_a_rank_dies_or_the_time_is_up(client, switches, fault):
    survivor, other = gpu_ranks(client, "0", "1")
    if fault == "hang":
        (switches / "nccl-hangs").touch()
    survivor.start(
        "group.all_reduce(own, timeout=1) and None" if fault == "hang" else "group.all_reduce(own) and None"
    )
    other.start("group.all_reduce(own)") if fault == "hang" else other.die_at(
        "group.nccl", "group.all_reduce(own)"
    )
    with pytest.raises(rlshm.Timeout if fault == "hang" else rlshm.PeerDied):
        survivor.result()
    assert any(switches.glob("aborted-*-0"))


def test_ranks_on_other_gpus_write_their_shards_into_one_version(client, job):
    publisher_on_gpu(client)
    ranks = gpu_ranks(client, "0,1", "1,0")
    for each in ranks:
        each.run("own = rlshm.Shard(place(np.full((3, 2), rank, 'f'), 0), (3, 4), (0, 2 * rank))")
        each.start("weights.publish({'w': own}, group=group, digest=True)")
    assert [each.result() for each in ranks] == [1, 1]
    ranks[1].run("part = place(np.zeros((1, 4), 'f'), 0)")
    ranks[1].run("weights.pull({'w': rlshm.Shard(part, (3, 4), (2, 0))}, check=True)")
    assert ranks[1].run("to_host(part).tolist()") == [[0, 0, 1, 1]]


def test_a_shared_tree_on_a_gpu_is_written_in_place_and_goes_back_there_after_a_restore(client, job):
    first, second = client(), client("1,0")
    first.run("tree = job.shared('tree', {'x': np.ones(4, 'f')}, count=2, device='cuda:0')")
    second.run("job.put('values', np.full((2, 4), 5, 'f')); job.get('values', into=job.shared('tree')['x'])")
    assert first.run("to_host(tree['x']).min()") == 5
    first.kill()
    second.kill()
    job.restore(job.checkpoint())
    assert client().run("to_host((x := job.shared('tree')['x'])).min(), x.__dlpack_device__()") == (5, (2, 0))
