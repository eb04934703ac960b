"""Rank groups."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rlshm

STATE = {"w": np.zeros(2)}


def on_ranks(size, call, name="ranks"):
    """Each rank's result or error, with threads for ranks."""
    job = rlshm.attach("test", framework="torch")
    groups = [job.group(name, rank, size) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return [each.exception() or each.result() for each in [pool.submit(call, group) for group in groups]]


@pytest.fixture
def ranks(service, remote):
    def start(size, **options):
        started = [remote(rank=rank, size=size, **options) for rank in range(size)]
        for each in started:
            each.run("job = rlshm.attach('test'); group = job.group('ranks', rank, size)")
        return started

    return start


def terms(rank):
    generator = torch.Generator().manual_seed(rank)
    floats = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
    tree = {str(dtype): (torch.randn(70_001, generator=generator) * 7**rank).to(dtype) for dtype in floats}
    tree |= {
        "few": torch.randn(3, generator=generator),
        "none": torch.zeros(0),
        "int": torch.tensor([127, -rank], dtype=torch.int8),
    }
    return tree | {"strided": torch.randn(300, 400, generator=generator).T[::2], "tied": tree["few"]}


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_sums_are_in_rank_order_bit_for_bit(service, size):
    def call(group):
        return group.all_reduce(terms(group.rank)), group.broadcast(terms(group.rank), root=size - 1)

    each = [terms(rank) for rank in range(size)]
    for summed, sent in on_ranks(size, call):
        for key, value in summed.items():
            assert torch.equal(value, sum((tree[key] for tree in each[1:]), each[0][key])), key
            assert torch.equal(sent[key], each[-1][key])


@pytest.mark.parametrize("size", [2, 3])
def test_reductions_of_any_layout_follow_one_another(service, size):
    def calls(rank):
        shapes, values = np.random.default_rng(0), np.random.default_rng(rank)
        for _ in range(150):
            counts = (2 ** shapes.uniform(0, 17.5, shapes.integers(1, 7))).astype(int)
            op = str(shapes.choice(["sum", "mean", "min", "max"]))
            dtypes = shapes.choice(["f2", "f4", "f8"] + ["i1", "i8"] * (op != "mean"), len(counts))
            yield (
                op,
                [(values.integers(13, size=n) * 3).astype(t) for n, t in zip(counts, dtypes, strict=True)],
            )

    results = on_ranks(size, lambda group: [group.all_reduce(tree, op) for op, tree in calls(group.rank)])
    for number, given in enumerate(zip(*map(calls, range(size)), strict=True)):
        expected = [
            getattr(np, given[0][0])(each, 0) for each in zip(*(tree for _, tree in given), strict=True)
        ]
        for result in results:
            assert all(map(np.array_equal, result[number], expected)), number


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("count", [100, 20_000, 500_000])
def test_views_of_one_tensor_are_summed_once(service, size, count):
    def call(group):
        flat = torch.arange(float(count)) + group.rank
        group.all_reduce([flat[50:], flat[:60].view(6, 10), flat[::2], flat])
        return flat

    for flat in on_ranks(size, call):
        assert torch.equal(flat, torch.arange(float(count)) * size + sum(range(size)))


def test_other_reductions_gathering_and_shards(service):
    def call(group):
        own = [1.0 + group.rank, float("nan") if group.rank == 1 else 0.0]
        reduced = [str(group.all_reduce(np.array(own), op)) for op in ("mean", "min", "max")]
        gathered = group.all_gather({"rank": group.rank, "data": torch.arange(group.rank * 50_000)})
        return reduced, [(each["rank"], int(each["data"].sum())) for each in gathered], group.shard(4)

    sums = [(rank, sum(range(rank * 50_000))) for rank in range(3)]
    assert on_ranks(3, call) == [
        (["[ 2. nan]", "[ 1. nan]", "[ 3. nan]"], sums, own) for own in [(0, 3), (1,), (2,)]
    ]


def test_a_gradient_that_some_ranks_lack_is_zero_and_one_that_all_lack_stays_none(service):
    def call(group):
        parameters = [torch.nn.Parameter(torch.zeros(2)) for _ in range(3)]
        sum((group.rank + 1) * each.sum() for each in parameters[: group.rank + 1]).backward()
        group.sum_gradients(iter(parameters))
        return [None if each.grad is None else each.grad.tolist() for each in parameters]

    assert on_ranks(2, call) == [[[3, 3], [2, 2], None]] * 2


def test_a_stages_error_has_one_text_on_all_ranks(service):
    def call(group):
        assert group.gather_stage(group.rank, stage="rollout") == [0, 1, 2]
        group.gather_stage(
            object() if group.rank else 0, [None, ValueError("bad"), ""][group.rank], "rollout"
        )

    found = {(type(error), str(error)) for error in on_ranks(3, call)}
    assert found == {(rlshm.StageError, "distributed rollout failed: rank 1: ValueError: bad; rank 2: ")}


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda group: group.barrier(), r"all_reduce\(sum\) of float32\[2, 3\], and rank 1 at barrier"),
        (lambda group: group.all_reduce(torch.ones(3, 2)), r"float32\[3, 2\]"),
        (lambda group: group.all_reduce(torch.ones(2, 3).int()), "int32"),
        (lambda group: group.all_reduce(torch.ones(2, 3), "max"), "max"),
        (lambda group: group.all_reduce(torch.ones(2, 3), "product"), "product"),
        (lambda group: group.broadcast(torch.ones(2, 3), root=7), "root"),
        (lambda group: group.all_reduce({"x": 1.0}), "x is a float"),
        (lambda group: group.all_gather({"x": object()}), "x is of type object"),
        (lambda group: group.all_reduce(torch.ones(2, 3).to_sparse()), "dense"),
    ],
)
def test_ranks_that_disagree_all_get_an_error_and_go_on(service, odd, words):
    def call(group):
        own = torch.ones(2, 3)
        with pytest.raises(rlshm.SchemaError, match=words):
            odd(group) if group.rank == 1 else group.all_reduce(own)
        return group.all_reduce(own).sum()

    assert on_ranks(3, call) == [18] * 3


CALLS = {
    "barrier": ("group.barrier()", 0),
    "broadcast": ("group.broadcast(np.ones(500_000))", 3),
    "all_reduce": ("group.all_reduce(np.ones(500_000))", 4),
    "all_gather": ("group.all_gather(np.ones(500_000))", 2),
    "gather_stage": ("group.gather_stage(1)", 1),
}


@pytest.mark.parametrize(("call", "steps"), CALLS.values(), ids=CALLS)
def test_a_rank_that_is_killed_is_reported_within_a_second_and_the_group_forms_again(
    ranks, remote, call, steps
):
    first, victim, last = ranks(3, faults=True)
    first.start(call)
    last.start(call)
    victim.die_at("group.arriving", call, skip=steps)
    assert not first.is_busy(1) and not last.is_busy(0.2)
    for each in first, last:
        with pytest.raises(rlshm.PeerDied, match=rf"rank 1 .*\(pid {victim.pid}\) has died"):
            each.result()
    again = [first, remote(rank=1, size=3), last]
    for each in again:
        each.start("(group := rlshm.attach('test').group('ranks', rank, size)).all_reduce(np.array(rank))")
    assert [each.result() for each in again] == [3] * 3


def test_a_rank_that_has_arrived_and_dies_fails_those_who_wait_for_another(ranks):
    waiting, victim, late = ranks(3, faults=True)
    waiting.start("group.barrier()")
    victim.die_at("group.arrived", "group.barrier()")
    assert not waiting.is_busy(1)
    for call in waiting.result, lambda: late.run("group.barrier()"):
        with pytest.raises(rlshm.PeerDied):
            call()


def test_a_rank_may_leave_after_its_last_call_and_a_timeout_ends_the_group(ranks, job):
    slow, quick = ranks(2, faults=True)
    slow.stop_at("group.arrived", "group.all_reduce(np.array(2))")
    assert quick.run("group.all_reduce(np.array(3))") == 5
    quick.kill()
    assert not job.status()["things"]
    slow.resume()
    assert slow.result() == 5
    first, second = (job.group("other", rank, 2) for rank in range(2))
    with pytest.raises(rlshm.Timeout, match="rank 1"):
        first.barrier(timeout=0.05)
    with pytest.raises(rlshm.PeerDied, match=r"rank 0 .* given up"):
        second.barrier()


def test_a_group_works_while_the_supervisor_is_down_and_is_in_no_checkpoint(boot, remote):
    service, job, other = boot(), rlshm.attach("test"), remote()
    group = job.group("ranks", 0, 2)
    other.run("group = rlshm.attach('test').group('ranks', 1, 2)")
    job.checkpoint()
    service.go_down()
    other.start("time.sleep(0.1) or group.all_gather('b')")
    assert group.all_gather("a") == other.result() == ["a", "b"]
    other.kill()
    service.come_back()
    began = time.monotonic()
    with pytest.raises(rlshm.PeerDied):
        group.barrier()
    assert time.monotonic() - began < 5


def test_joining(job, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(rlshm.SchemaError, match="pass rank="):
        job.group("ranks")
    for key, value in {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(key, str(value))
    group = job.group("ranks")
    assert (group.rank, group.world_size, group.shard(8)) == (1, 4, (1, 5))
    for arguments, words in (
        ((1, 4), "rank 1 is taken by pid"),
        ((0, 2), "world_size of 4"),
        ((4, 4), "below"),
    ):
        with pytest.raises(rlshm.SchemaError, match=words):
            job.group("ranks", *arguments, timeout=0.05)
    with pytest.raises(rlshm.SchemaError, match="own rank"):
        pickle.dumps(group)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (lambda g, w, q: w.publish(STATE, group=g, dtype="bf16"), lambda g, w, q: w.publish(STATE, group=g)),
        (lambda g, w, q: w.publish(STATE, group=g, version=0), lambda g, w, q: w.publish(STATE, group=g)),
        (
            lambda g, w, q: w.pull(STATE, group=g, newer_than="1"),
            lambda g, w, q: w.pull(STATE, group=g, newer_than=1),
        ),
        (lambda g, w, q: g.sum_gradients(torch.nn.Linear(1, 1)), lambda g, w, q: g.sum_gradients([])),
        (lambda g, w, q: g.all_reduce(np.zeros(0, bool), "max"), lambda g, w, q: g.sum_gradients([])),
        (lambda g, w, q: q.take("one", ranks=g), lambda g, w, q: q.take(ranks=g)),
        (lambda g, w, q: g.barrier(timeout="long"), lambda g, w, q: g.barrier()),
        (lambda g, w, q: g.broadcast(STATE, root=None), lambda g, w, q: g.broadcast(STATE)),
    ],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_no_bad_argument_puts_the_ranks_out_of_step(job, wrong, right, culprit):
    weights, queue = job.weights("policy"), job.queue("rollouts")
    weights.publish(STATE)

    def call(group):
        with pytest.raises((TypeError, rlshm.SchemaError) if group.rank == culprit else rlshm.SchemaError):
            (wrong if group.rank == culprit else right)(group, weights, queue)
        return group.all_gather(group.rank, timeout=10)

    assert on_ranks(2, call) == [[0, 1]] * 2 and weights.version == 1


def test_a_rank_that_fails_in_a_lease_reaches_the_others_in_any_call(job):
    queue = job.queue("rollouts")
    queue.put(1, group=np.int64(3))

    def call(group):
        with queue.take(ranks=group):
            group.all_reduce(np.array(1 / group.rank))

    first, second = on_ranks(2, call)
    assert isinstance(first, ZeroDivisionError) and isinstance(second, rlshm.StageError)
    assert "division by zero" in str(second) and queue.take().groups[0].name == "3"


def test_only_the_root_of_a_broadcast_may_have_an_expanded_tensor(service):
    def call(group):
        return group.broadcast(torch.zeros(3) if group.rank else torch.ones(1).expand(3)).tolist()

    assert on_ranks(2, call) == [[1, 1, 1]] * 2
    (error,) = on_ranks(1, lambda group: group.all_reduce(torch.ones(1).expand(3)), "alone")
    assert "is expanded" in str(error)


@pytest.mark.parametrize("count", [100, 20_000, 90_000])
def test_calls_on_a_broken_group_change_nothing_for_a_rank_that_was_stopped(ranks, count):
    slow, quick = ranks(2, faults=True)
    quick.start("group.all_reduce(np.full(count, 3))", count=count)
    rounds = -(-count * 8 // (256 << 10))
    slow.stop_at("group.arrived", "group.all_reduce(np.full(count, 2))", skip=rounds - 1, count=count)
    assert (quick.result() == 5).all()
    for error in rlshm.Timeout, rlshm.PeerDied, rlshm.PeerDied:
        with pytest.raises(error):
            quick.run("group.all_reduce(np.full(count, 100), timeout=0.05)")
    slow.resume()
    assert (slow.result() == 5).all()
