"""Weights that several ranks publish and pull, digests, and the relay between machines."""

import contextlib
import mmap
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from processes import LOOPBACK_ONLY, ROOT, eventually
from rows import model, value_of

import rlshm

SHARDS = """
def shards(value, axis, rank, size):
    whole = np.arange(35.0).reshape(7, 5) + value
    parts = np.array_split(whole, size, axis)
    offset = [0, 0]
    offset[axis] = sum(part.shape[axis] for part in parts[:rank])
    shard = rlshm.Shard(parts[rank].copy(), whole.shape, offset)
    return {"w": shard, "tied": shard, "same": np.full(3, rank + value), "step": rank}
job = rlshm.attach('test'); weights, group = job.weights('policy'), job.group('ranks', rank, size)
"""


@pytest.fixture
def ranks(service, remote):
    started = [remote(faults=True, rank=rank, size=3) for rank in range(3)]
    for each in started:
        each.run(SHARDS)
    return started


def on_all(ranks, code):
    for each in ranks:
        each.start(code)
    return [each.result() for each in ranks]


def assert_version(weights, version, value):
    state = {"w": np.zeros((7, 5)), "tied": np.zeros((7, 5)), "same": np.zeros(3, int), "step": None}
    assert weights.pull(state, check=True) == version and state["step"] == 0 and state["same"][0] == value
    assert np.array_equal(state["w"].ravel(), np.arange(35) + value) and np.array_equal(
        state["w"], state["tied"]
    )


def test_shards_are_published_in_one_layout_and_pulled_in_another(job, ranks):
    assert on_all(ranks, "weights.publish(shards(5, 0, rank, size), group=group)") == [1] * 3
    assert_version(job.weights("policy"), 1, 5)
    assert np.shares_memory(*map(job.weights("policy").view().get, ("w", "tied")))
    pull = "weights.pull(own := shards(0, 1, rank, size), group=group, newer_than=rank // 2), own['w'].local"
    for rank, (version, local) in enumerate(on_all(ranks, pull)):
        assert version == 1 and np.array_equal(
            local, np.array_split(np.arange(35.0).reshape(7, 5) + 5, 3, 1)[rank]
        )


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("shards(1, 0, rank, 4)", "30 of the 35 elements of w"),
        ("shards(1, rank % 2, rank, size)", "overlap"),
        (
            "shards(1, 0, rank, size) | ({'more': 1} if rank == 2 else {})",
            "disagree.*no field more, but rank 2",
        ),
        (
            "shards(1, 0, rank, size) | {'same': np.ones(3, 'f' if rank else 'i')}",
            r"same is int32\[3\], but rank 1",
        ),
        ("dict(sorted(shards(1, 0, rank, size).items(), reverse=rank == 1))", "w comes earlier on rank 1"),
        ("shards(1, 0, rank, size) | {'step': object() if rank == 1 else 0}", "step is of type object"),
        ("{'w': rlshm.Shard(np.ones(3), [8], [3 * rank])}", "does not lie within"),
    ],
)
def test_shards_that_do_not_make_a_whole_are_refused_on_every_rank(job, ranks, state, words):
    for each in ranks:
        each.start(f"weights.publish({state}, group=group)")
    for each in ranks:
        with pytest.raises(rlshm.SchemaError, match=words):
            each.result()
    with pytest.raises(rlshm.SchemaError, match="group= must name the ranks"):
        ranks[0].run("weights.publish(shards(1, 0, 0, 3))")
    assert on_all(ranks, "weights.publish(shards(5, 0, rank, size), group=group)") == [1] * 3


@pytest.mark.parametrize(
    ("victim", "point"),
    [(0, "weights.granted"), (0, "object.writing"), (0, "weights.filled"), (2, "object.writing")],
)
def test_a_rank_killed_mid_publish_leaves_the_version_before(job, ranks, victim, point):
    on_all(ranks, "weights.publish(shards(1, 0, rank, size), group=group)")
    others, publish = (
        ranks[:victim] + ranks[victim + 1 :],
        "weights.publish(shards(2, 0, rank, size), group=group)",
    )
    for each in others:
        each.start(publish)
    ranks[victim].die_at(point, publish)
    for each in others:
        with pytest.raises(rlshm.PeerDied):
            each.result()
    assert_version(job.weights("policy"), 1, 1)


def test_an_abandoned_buffer_is_not_used_again_while_a_stopped_rank_may_write_it(job, ranks):
    publish, weights = "weights.publish(shards(2, 0, rank, size), group=group)", job.weights("policy")
    ranks[0].start(publish)
    ranks[1].start(publish)
    ranks[2].stop_at("object.writing", publish)
    ranks[0].kill()
    ranks[1].kill()
    eventually(lambda: len(job.status()["clients"]) == 2)
    weights.publish(model(7, 300))
    ranks[2].resume()
    with pytest.raises(rlshm.PeerDied):
        ranks[2].result()
    assert weights.pull(state := model(0, 300), check=True) == 1 and value_of(state) == 7


def test_a_reduction_of_different_trees_names_the_key_and_the_group_goes_on(ranks):
    for each in ranks:
        each.start("group.all_reduce({'a': np.ones(2), 'b': {'c': np.ones(3 + rank // 2)}})")
    for each in ranks:
        with pytest.raises(
            rlshm.SchemaError, match=r"field b.c is float64\[3\], but rank 2 has float64\[4\]"
        ):
            each.result()
    ranks[0].start("group.barrier()")
    for each in ranks[1:]:
        each.start("group.all_reduce(np.ones(2))")
    for each in ranks:
        with pytest.raises(rlshm.SchemaError, match="rank 0 is at barrier"):
            each.result()
    assert on_all(ranks, "int(group.all_reduce(np.array(rank)))") == [3] * 3


def test_a_rank_that_views_what_it_helped_to_publish_is_no_reader(job, ranks):
    on_all(ranks, "weights.publish(shards(1, 0, rank, size), group=group), weights.view().version")
    with pytest.raises(rlshm.Timeout, match="0 have"):
        job.weights("policy").wait_adopted(1, timeout=0)


def test_ranks_that_pull_together_get_one_version(job, ranks, remote):
    remote().start("w = rlshm.attach('test').weights('policy')\nwhile True: w.publish(model(w.version + 1))")
    pulls = "[(weights.pull(state := model(0), group=group), value_of(state)) for _ in range(50)]"
    first, *others = on_all(ranks, pulls)
    assert (
        others == [first] * 2 and all(version == value for version, value in first) and first[0] != first[-1]
    )


def write_behind(view, offset, supervisor):
    """Changes a byte of the very buffer that a view pins, through the supervisor's descriptor of it."""
    address = view.ctypes.data + offset
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, file_offset, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            break
    for descriptor in Path(f"/proc/{supervisor}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The supervisor may be closing other descriptors.
            if descriptor.stat().st_ino == int(inode) and "memfd:" in str(descriptor.readlink()):
                with descriptor.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                    memory[int(file_offset, 16) + address - start] ^= 1
                return


def test_a_digest_finds_a_stray_write_and_is_in_checkpoints(boot):
    service, job = boot(), rlshm.attach("test")
    weights, state = job.weights("policy"), {"w": np.zeros((1000, 300), "f")}
    weights.publish({"w": np.full((300, 1000), 1234.5).T}, dtype=np.float32)
    job.restore(job.checkpoint())
    assert weights.pull(state, check=True) == 1
    view = weights.view()["w"]
    write_behind(view, 1_000_000, service.pid)
    assert np.count_nonzero(view != 1234.5) == 1
    state["w"][:] = 0
    with pytest.raises(rlshm.Corrupt, match="version 1 has changed"):
        weights.pull(state, check=True)
    assert not state["w"].any() and weights.publish(state, digest=False, version=5) == 5
    with pytest.raises(rlshm.SchemaError, match="no digest"):
        weights.pull(state, check=True)
    with pytest.raises(rlshm.SchemaError, match="above the newest"):
        weights.publish(state, version=5)


def torchrun(count, *arguments):
    """Its store would listen on every address, so it gets a network of only loopback."""
    program = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={count}",
    ]
    subprocess.run(
        [*LOOPBACK_ONLY, *program, ROOT / "tests/support/on_ranks.py", *arguments], check=True, timeout=200
    )


@pytest.mark.unsanitized
@pytest.mark.timeout(300)
@pytest.mark.parametrize("count", [2, 3])
def test_gpt_2_from_fsdp_ranks_is_bit_identical_whole_and_in_other_layouts(start_service, count):
    start_service("--memory", "2G")
    files = huggingface_hub.snapshot_download(
        "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    torchrun(count, "gpt_2", files)


@pytest.mark.unsanitized
def test_two_dimensional_meshes_and_torchstore(service):
    torchrun(4, "meshes")


@pytest.mark.unsanitized
def test_the_relay_carries_versions_between_two_supervisors(service):
    with rlshm.serve() as other:
        torchrun(3, "relay", service.socket, other.socket)
        assert rlshm.attach("test").weights("policy").version == 3


@pytest.mark.unsanitized
def test_the_relay_tells_apart_two_supervisors_at_the_same_path(directory):
    torchrun(2, "same_path", directory)


@pytest.mark.unsanitized
def test_ranks_with_whole_tensors_meta_models_and_their_own_caches(service):
    torchrun(2, "whole_tensors")


@pytest.mark.unsanitized
@pytest.mark.timeout(300)
def test_an_fsdp_optimizer_resumes_at_another_world_size_and_its_lora_is_merged(service):
    torchrun(2, "optimizer_state")
    torchrun(3, "optimizer_state")
