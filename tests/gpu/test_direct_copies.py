"""Weights that move with no detour: through registered host memory, and between GPUs that are peers."""

import numpy as np
import pytest
from rows import model

import rlshm


def registered(job, gpu):
    weights = job.weights("on host")
    values = {"large": np.arange(300_000.0), **{str(size): np.arange(size, dtype="f") for size in range(50)}}
    state, pageable, copies = gpu.place(values, 0), gpu.variable("pageable_bytes"), gpu.variable("copies")
    into = gpu.place({key: np.zeros(value.shape) for key, value in values.items()}, 0)
    before = pageable.value, copies.value
    for _ in range(5):
        weights.publish(state)
        weights.pull(into)
    assert (pageable.value, copies.value) == (
        before[0],
        before[1] + 10,
    ) and gpu.cuda.fake_registrations() == 2
    np.testing.assert_equal(gpu.to_host(into), values)
    np.testing.assert_equal(gpu.to_host(weights.view(device=0)), values)
    weights.pull(into, check=True)
    job.remove("on host")
    assert gpu.cuda.fake_registrations() == 0


def test_each_host_buffer_is_registered_once_and_small_arrays_need_no_copy_of_their_own(inside):
    inside(registered)


def test_a_digest_that_is_made_behind_the_copies_is_that_of_the_arrays(job, client):
    client().run("weights.publish(place(model(3, 5 << 20) | {'c': np.arange(9)}, 0))")
    assert job.weights("policy").pull(model(0, 5 << 20) | {"c": np.arange(9)}, check=True) == 1


def test_weights_move_where_the_driver_registers_nothing(client, switches):
    (switches / "no-registering").touch()
    process = client()
    process.run("weights.publish(place(model(3), 0)); weights.pull(into := place(model(0), 1))")
    assert process.run("value_of(to_host(into))") == 3


@pytest.mark.parametrize(("source", "buffers"), [("None", 2), ("0", 1)], ids=["from the host", "from a GPU"])
def test_a_host_buffer_that_a_dead_publishers_gpu_may_write_is_never_used_again(job, client, source, buffers):
    job.weights("policy").publish(model(1))
    client(faults=True).die_at("weights.filled", f"weights.publish(place(model(2), {source}))")
    assert job.status()["things"][0]["buffers"] == buffers


def test_ranks_write_and_read_slices_over_peer_mappings_without_seeing_the_gpu(job, client):
    client(options="device='cuda:0'")
    ranks = [client(own) for own in "12"]
    for rank, each in enumerate(ranks):
        each.run(f"own = rlshm.Shard(place(np.full((3, 2), {rank}, 'f'), 0), (3, 4), (0, {2 * rank}))")
        each.start(f"weights.publish({{'w': own}}, group=job.group('ranks', {rank}, 2))")
    assert [each.result() for each in ranks] == [1, 1]
    reader = client("3,0")
    reader.run(
        "part = place(np.zeros((1, 4), 'f'), 0); weights.pull({'w': rlshm.Shard(part, (3, 4), (2, 0))})"
    )
    assert (
        reader.run("to_host(part).tolist()") == [[0, 0, 1, 1]] and job.status()["things"][0]["replicas"] == 0
    )
    assert [each.run("variable('contexts').value") for each in (*ranks, reader)] == [2, 4, 8]


def test_without_peer_access_slices_come_from_a_replica_and_a_publisher_must_see_the_gpu(
    job, client, switches
):
    (switches / "no-peers").touch()
    client(options="device='cuda:0'")
    client("1,0").run("weights.publish({'w': place(np.arange(4.0), 0)})")
    reader = client("2")
    reader.run("part = place(np.zeros(2), 0); weights.pull({'w': rlshm.Shard(part, (4,), (2,))})")
    assert reader.run("to_host(part).tolist()") == [2, 3] and job.status()["things"][0]["replicas"] == 1
    with pytest.raises(rlshm.NotFound, match="is not visible to this process"):
        reader.run("weights.publish({'w': place(np.arange(4.0), 0)})")


def test_a_gpu_in_exclusive_mode_is_named_as_the_cause(job, client, switches):
    client(options="device='cuda:0'").run("weights.publish(model(1))")
    (switches / "exclusive").touch()
    for call in (job.checkpoint, lambda: client().run("weights.view()")):
        with pytest.raises(rlshm.Error, match="exclusive-process mode"):
            call()


def test_a_supervisor_on_another_mig_instance_says_so(switches, boot, remote, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    boot()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2")
    with pytest.raises(rlshm.NotFound, match=r"the supervisor cannot see GPU-a2.*under MIG"):
        remote().run("rlshm.attach('test').weights('policy', device=0).publish(model(1))")
