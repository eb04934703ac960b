"""The queue for agents: budgets, names, batches, stacks, shares, early finishes, and forwarding."""

import dataclasses
import random
import signal

import numpy as np
import pytest
import torch
from processes import eventually
from rows import blob, is_blob

import rlshm
from rlshm import SchemaError


def taken(queue, *count, **options):
    with queue.take(*count, **{"timeout": 0} | options) as lease:
        return [group.name for group in lease.groups]


def test_at_least_takes_what_is_ready(job):
    queue = job.queue("q")
    assert taken(queue, 8, at_least=0) == []
    queue.put_many(range(5), group=list("abcde"))
    with pytest.raises(rlshm.Timeout):
        queue.take(8, at_least=6, timeout=0)
    assert taken(queue, 2, at_least=1) == ["a", "b"] and taken(queue, 8, at_least=1) == ["c", "d", "e"]
    for options in (
        {"count": 1, "at_least": 2},
        {"count": 0},
        {"names": "ab"},
        {"names": [1, 1]},
        {"split": True},
    ):
        with pytest.raises(SchemaError):
            queue.take(**options, timeout=0)


def test_a_budget_is_filled_in_order_and_an_oversize_group_comes_alone(boot):
    service = boot()
    queue = rlshm.attach("test").queue("q", group_size=2, durable=True)
    for name, costs in zip("abcdef", [(1, 2), (3, 4), (0, 0), (50, 1), (2, 2), (3, 3)], strict=True):
        queue.put_many(list("xy"), group=name, cost=costs)
    service.kill(), boot(), rlshm.attach("test")
    assert taken(queue, max_cost=10) == ["a", "b", "c"] and taken(queue, max_cost=10) == ["d"]
    with pytest.raises(rlshm.Timeout):
        queue.take(max_cost=11, at_least=3, timeout=0)
    with queue.take(1, max_cost=100) as lease:
        assert [group.costs for group in lease.groups] == [[2, 2]]
    queue.put_many([1, 2], group="free", cost=[1, None])
    with pytest.raises(SchemaError, match='group "free" was put without'):
        queue.take(max_cost=100)
    with pytest.raises(SchemaError, match="cost= is at most"):
        queue.put(1, "g", cost=2**32)


def test_named_groups_come_in_the_order_asked_for(job, remote):
    queue = job.queue("q")
    queue.put_many(list("xyz"), group=[1, 2, 3])
    waiter = remote(queue=queue)
    waiter.start("[group.name for group in queue.take(names=[4, 2]).groups]")
    assert waiter.is_busy(0.2) and taken(queue, names=[3, 9], at_least=1) == ["3"]
    queue.put("w", 4)
    assert waiter.result() == ["4", "2"] and taken(queue, names=[]) == []
    with pytest.raises(rlshm.NotFound, match='group "3" was acknowledged'):
        queue.take(names=[1, 3])
    with pytest.raises(rlshm.Timeout, match='waiting for group "9"'):
        queue.take(names=[1, 9], timeout=0)
    queue.close()
    assert taken(queue, names=[9, 1]) == ["1"]


def test_a_finished_group_is_ready_as_it_is_also_after_a_power_cut(boot):
    service = boot()
    queue = rlshm.attach("test").queue("q", group_size=4, durable=True)
    queue.put_many([{"x": 1}, {"x": 3}], group="g", index=[1, 3], version=7)
    queue.finish("g"), queue.finish("g")
    assert not queue.put({"x": 0}, "g", 0)
    with pytest.raises(rlshm.NotFound):
        queue.finish("other")
    service.kill(), boot(), rlshm.attach("test")
    lease = queue.take(timeout=0)
    (group,) = lease.groups
    assert (group.samples, group.indexes, group.versions) == ([{"x": 1}, {"x": 3}], [1, 3], [7, 7])
    lease.forward(following := rlshm.attach("test").queue("next", group_size=4, durable=True))
    with following.take(stack=True, timeout=0) as lease:
        assert lease.batch["x"].tolist() == [[0, 1, 0, 3]] and lease.mask.tolist() == [
            [False, True, False, True]
        ]


def test_an_expired_group_can_be_finished(job):
    queue = job.queue("q", group_size=2, expire=0.01)
    queue.put(1, "g")
    eventually(lambda: queue.aside() == ["g"])
    queue.finish("g")
    assert taken(queue) == ["g"]


def test_a_batch_is_put_whole_or_not_at_all(job):
    queue = job.queue("q", group_size=2, capacity=1)
    queue.put("a", "g", 0)
    for samples, options, message in [
        (["b", "other"], {"group": "g", "index": [1, 0]}, "has put another sample"),
        (["b", "c", "d"], {"group": "h"}, "index=2 is not in a group of 2"),
        (["b", "c"], {"group": "h", "index": [1, 1]}, "two samples are index 1"),
        (["b", object()], {"group": "h"}, "sample 1: .*of type object"),
        (["b", "c"], {"group": "h", "cost": [1]}, "cost= has 1 values for 2 samples"),
        ({"b": 1}, {}, "takes a list of samples"),
    ]:
        with pytest.raises(SchemaError, match=message):
            queue.put_many(samples, **options)
    assert queue.stats()["puts"] == 1 and queue.put_many([]) == []
    assert queue.put_many(list("abcd"), group=["g", "g", "h", "h"]) == [False, True, True, True]
    with pytest.raises(rlshm.Timeout, match="room"):
        queue.put_many([1, 2], group="i", timeout=0.01)
    assert queue.stats()["puts"] == 4


def test_batches_of_any_sizes_come_back_as_they_were_put(boot):
    boot("--memory", "400M")
    job, rng, known = rlshm.attach("test"), random.Random(1), {}
    for number, most in enumerate([3, 300, 3000, 30_000, 4_000_000] * 2):
        sizes = [rng.randrange(1, most) for _ in range(2000 if most <= 300 else 9)]
        values = {f"key {rng.randrange(3000)}": blob(number, size) for size in sizes}
        job.put_many(values), job.queue("q").put_many(values.values())
        known |= dict.fromkeys(values, number)
        with job.queue("q").take(len(values), timeout=0) as lease:
            assert all(is_blob(group.samples[0], number) for group in lease.groups)
    assert all(map(is_blob, job.get_many(known), known.values())) and job.get_many([]) == []
    with pytest.raises(rlshm.NotFound, match='key "missing"'):
        job.get_many([*known, "missing"])
    with pytest.raises(SchemaError, match='key "b": field x is of type object'):
        job.put_many({"a": 1, "b": {"x": object()}})
    with pytest.raises(rlshm.NoSpace, match="at most 65536"):
        job.put_many(dict.fromkeys(map(str, range(65537))))
    with pytest.raises(rlshm.NoSpace):
        job.put_many(dict.fromkeys("abcde", np.zeros(100 << 20, "u1")))
    assert "a" not in job


@rlshm.register
@dataclasses.dataclass
class Answer:
    text: str
    reward: float | None = None


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_stack_pads_arrays_and_lists_what_is_no_number(service, framework):
    queue = rlshm.attach("test", framework=framework).queue("q")
    queue.put_many(
        {
            "tokens": list(range(n)),
            "pixels": np.full((n + 1, 9000), n, "u1"),
            "pair": (n, np.float32(n)),
            "answer": Answer("x" * n, n / 2),
            "turns": [{"role": "user"}] * n,
        }
        for n in range(3)
    )
    with queue.take(3, stack=True) as lease:
        batch = lease.batch
    assert isinstance(batch["tokens"], torch.Tensor) == (framework == "torch")
    assert batch["tokens"].tolist() == [[0, 0], [0, 0], [0, 1]] and batch.lengths["tokens"].tolist() == [
        0,
        1,
        2,
    ]
    assert batch["pixels"][:, :, -1].tolist() == [[0, 0, 0], [1, 1, 0], [2, 2, 2]]
    assert [each.tolist() for each in batch["pair"]] == [[0, 1, 2]] * 2 and "float32" in str(
        batch["pair"][1].dtype
    )
    assert batch["answer"]["text"] == ["", "x", "xx"] and batch["answer"]["reward"].tolist() == [0, 0.5, 1]
    assert list(map(len, batch["turns"])) == [0, 1, 2]


def test_a_stack_is_a_tensordict_and_samples_that_differ_are_given_back(service):
    queue = rlshm.attach("test", framework="tensordict").queue("q", group_size=2)
    queue.put_many([{"x": torch.ones(3, dtype=torch.bfloat16)}] * 4, group=list("aabb"))
    with queue.take(2, stack=True) as lease:
        assert lease.batch.batch_size == (2, 2) and lease.batch["x"].dtype == torch.bfloat16
    for name, (odd, message) in enumerate(
        [({"y": 1}, "only one has 'x'"), ({"x": "text"}, "x cannot be stacked")]
    ):
        queue.put_many([{"x": np.ones(1)}, odd], group=name)
        with pytest.raises(SchemaError, match=message):
            queue.take(names=[name], stack=True)
    assert queue.stats()["ready"] == 2


def test_forward_adds_fields_and_keeps_names_versions_and_costs(job):
    raw, scored = job.queue("raw", group_size=2), job.queue("scored", group_size=2)
    raw.put_many([{"n": 0, "big": np.arange(9000)}, Answer("a")], group="g", version=3, cost=[5, 6])
    with raw.take() as lease:
        for queue, add, message in [
            (job.queue("single"), None, "its group_size is 1"),
            (rlshm.attach("other").queue("q", group_size=2), None, "its own job"),
            (scored, [{}], "each of the lease's 2 samples"),
            (scored, [{}, {"typo": 1}], "Answer has no such field"),
        ]:
            with pytest.raises(SchemaError, match=message):
                lease.forward(queue, add=add)
        lease.forward(scored, add=[[{"n": 1, "reward": 0.5}, {"reward": 2.0}]])
    assert raw.stats()["acknowledged"] == 1
    with scored.take(names=["g"], timeout=0) as lease:
        (group,) = lease.groups
        assert (group.name, group.versions, group.costs, group.samples[1]) == (
            "g",
            [3, 3],
            [5, 6],
            Answer("a", 2.0),
        )
        assert group.samples[0].pop("big").tolist() == list(range(9000))
        assert group.samples[0] == {"n": 1, "reward": 0.5}


def test_a_group_can_go_round_and_be_set_aside_under_its_name(job):
    first, second = job.queue("first", capacity=1, max_attempts=1), job.queue("second")
    first.put({"turn": 0}, "g")
    for turn, (source, target) in enumerate([(first, second), (second, first), (first, first)] * 2):
        with source.take(timeout=0) as lease:
            assert lease.groups[0].samples == [{"turn": turn}]
            lease.forward(target, add=[{"turn": turn + 1}], timeout=1)
    first.take().give_back("an error")
    assert first.aside() == ["g"]
    first.requeue("g")
    assert taken(first) == ["g"]


def stages(durable):
    job = rlshm.attach("test")
    return job.queue("raw", group_size=2, durable=durable), job.queue("scored", group_size=2, durable=durable)


FORWARD = "raw.take(2).forward(scored, add=[{'reward': 1}] * 4)"


def fill(raw, serial):
    raw.put_many([{"n": n} for n in range(4)], group=[f"{serial}{name}" for name in "aabb"])


def assert_forwarded_once(raw, scored):
    eventually(lambda: raw.stats()["leased"] == 0)
    assert (raw.stats()["ready"], scored.stats()["ready"], scored.stats()["incomplete"]) == (0, 2, 0)
    with scored.take(2, stack=True) as lease:
        assert lease.batch["n"].tolist() == [[0, 1], [2, 3]] and lease.batch["reward"].all()


@pytest.mark.parametrize("durable", [False, True])
def test_a_killed_stage_has_forwarded_all_or_nothing(boot, remote, durable):
    boot()
    raw, scored = stages(durable)
    for point in ["object.written", "lease.forwarded", *["queue.changed"] * durable]:
        fill(raw, point)
        remote(faults=True, raw=raw, scored=scored).die_at(point, FORWARD)
        if point == "object.written":
            assert scored.stats()["puts"] == 0
            exec(FORWARD)
        assert_forwarded_once(raw, scored)


@pytest.mark.parametrize("durable", [False, True])
def test_a_supervisor_that_is_killed_anywhere_in_a_batch_or_a_forward_finishes_it(boot, durable):
    service = boot(faults=True)
    raw, scored = stages(durable)
    for point, skip in [("index.added", skip) for skip in range(0, 14, 2)] + [
        ("index.changed", skip) for skip in range(0, 40, 4)
    ]:
        service.faults.arm(point, signal.SIGKILL, skip)
        fill(raw, f"{point}{skip}")
        exec(FORWARD)
        assert service.faults.fired()
        assert_forwarded_once(raw, scored)
    assert raw.stats()["duplicates"] == scored.stats()["duplicates"] == 0


def test_a_power_cut_inside_a_forward_repeats_nothing(boot, remote):
    service = boot()
    raw, scored = stages(True)
    fill(raw, 0)
    stage = remote(faults=True, raw=raw, scored=scored)
    stage.stop_at("lease.forwarded", FORWARD)
    service.kill(), stage.kill(), boot(), rlshm.attach("test")
    raw.take(2, timeout=0).forward(scored, add=[{"reward": 0}] * 4)
    assert_forwarded_once(raw, scored)


SHARE = """
job = rlshm.attach('test'); group = job.group('ranks', rank, 3)
with job.queue('raw').take(count, at_least=1, ranks=group, split=True) as lease:
    lease.forward(job.queue('scored'), add=[{'rank': rank} for _ in lease.groups])
"""


@pytest.mark.parametrize("count", [2, 5])
def test_ranks_take_and_forward_their_shares(job, remote, count):
    job.queue("raw").put_many({"n": n} for n in range(count))
    ranks = [remote(rank=rank, count=count) for rank in range(3)]
    for each in ranks:
        each.start(SHARE)
    found = "bool(lease), [each.samples[0]['n'] for each in lease.groups]"
    shares = [each.result() or each.run(found) for each in ranks]
    assert shares == [(True, list(range(rank, count, 3))) for rank in range(3)]
    with job.queue("scored").take(count, stack=True, timeout=0) as lease:
        assert lease.batch["n"].tolist() == list(range(count))
        assert lease.batch["rank"].tolist() == [n % 3 for n in range(count)]


def test_ranks_get_shares_of_equal_cost_and_by_default_none_is_empty(job, remote):
    job.queue("q").put_many(range(8), cost=[100, 1, 100, 1, 500, 500, 1, 1])
    ranks = [remote(rank=rank) for rank in range(2)]
    for each in ranks:
        each.run("job = rlshm.attach('test'); queue, group = job.queue('q'), job.group('ranks', rank, 2)")
    for wanted in [[0, 1], [2, 3]], [[4], [5]]:
        for each in ranks:
            each.start("with queue.take(max_cost=202, ranks=group, split=True) as lease: pass")
        found = "[each.samples[0] for each in lease.groups]"
        assert [each.result() or each.run(found) for each in ranks] == wanted
    for each in ranks:
        each.start("queue.take(1, ranks=group, split=True)")
    for each in ranks:
        with pytest.raises(SchemaError, match="some of the 2 ranks with no group"):
            each.result()


def test_at_least_counts_before_the_budget(job):
    queue = job.queue("q")
    queue.put_many(range(3), group=list("abc"), cost=4)
    assert taken(queue, max_cost=5, at_least=2) == ["a", "b"]
    with pytest.raises(rlshm.Timeout):
        queue.take(max_cost=3, at_least=2, timeout=0)


def test_a_part_of_a_group_needs_its_index(job):
    queue = job.queue("q", group_size=4)
    with pytest.raises(SchemaError, match='group "g" gets 2 of its 4 samples: give the index='):
        queue.put_many(["yes", "no"], group="g")
    assert [queue.put_many(["yes", "no"], group="g", index=first) for first in (0, 2)] == [[True, True]] * 2
    assert taken(queue) == ["g"]


@pytest.mark.parametrize("pair", [(2**63 + 1, 7), (2**63 + 1, -7), (2**53 + 1, 0.5), (2**70, 1), (1e300, 1)])
def test_a_stack_rounds_no_integer(job, pair):
    job.queue("q").put_many({"one": each, "list": [each]} for each in pair)
    batch = job.queue("q").take(2, stack=True).batch
    one, listed = (each if isinstance(each, list) else each.tolist() for each in batch.values())
    assert one == list(pair) and listed == [[each] for each in pair]


def test_a_stack_has_each_samples_shape_and_its_errors_name_the_groups(job):
    queue = job.queue("q", group_size=2)
    queue.put_many([{"x": np.ones((1, n))} for n in (2, 5)], group="a")
    queue.put_many([{"x": np.ones((1, 1))}, {"x": "text"}], group="b")
    with pytest.raises(SchemaError, match=r'index 0 of group "a" has float64.*index 1 of group "b" str'):
        queue.take(2, stack=True)
    assert queue.take(stack=True).shapes["x"].tolist() == [[[1, 2], [1, 5]]]


def test_a_rewound_group_is_forwarded_again(job):
    raw, scored = job.queue("raw"), job.queue("scored")
    mark = raw.mark()
    raw.put({}, "g")
    for reward in range(3):
        raw.take(timeout=0).forward(scored, add=[{"reward": reward}])
        raw.rewind(mark)
    assert scored.take(3, stack=True, timeout=0).batch["reward"].tolist() == [0, 1, 2]


def test_a_power_cut_inside_the_forward_of_a_rewound_group_repeats_nothing(boot, remote):
    service = boot()
    raw, scored = stages(True)
    mark = raw.mark()
    fill(raw, 0)
    exec(FORWARD)
    assert_forwarded_once(raw, scored)
    raw.rewind(mark)
    stage = remote(faults=True, raw=raw, scored=scored)
    stage.stop_at("lease.forwarded", FORWARD)
    service.kill(), stage.kill(), boot(), rlshm.attach("test")
    raw.take(2, timeout=0).forward(scored, add=[{"reward": 0}] * 4)
    assert_forwarded_once(raw, scored)


def test_a_durable_queue_forwards_only_to_a_durable_one(boot):
    boot()
    raw, scored = stages(True)
    fill(raw, 0)
    with raw.take(2) as lease:
        with pytest.raises(SchemaError, match="make it with durable=True"):
            lease.forward(rlshm.attach("test").queue("plain", group_size=2))
        lease.forward(scored, add=[{"reward": 1}] * 4)
    assert_forwarded_once(raw, scored)
