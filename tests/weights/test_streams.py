"""Versions that are published entry by entry, by one process or by ranks that bring different parts."""

import itertools
import math
import random
import weakref

import numpy as np
import pytest
import torch
from processes import eventually

import rlshm
from rlshm import SchemaError, Shard

SHAPES = {"a": (3, 4), "b": (5,), "c": (), "empty": (0, 2)}


def state(value):
    return {
        key: np.arange(math.prod(shape), dtype="f4").reshape(shape) + value for key, shape in SHAPES.items()
    }


def assert_equal(view, wanted):
    assert list(view) == list(wanted)
    for key, value in wanted.items():
        np.testing.assert_array_equal(view[key], value, strict=True)


def buffers(job):
    return job.status()["things"][0]["buffers"]


@pytest.fixture
def weights(job):
    return job.weights("policy")


@pytest.mark.parametrize(
    "like",
    [
        SHAPES,
        state(0),
        {key: (shape, np.float32) for key, shape in SHAPES.items()},
        {key: torch.empty(shape, device="meta") for key, shape in SHAPES.items()},
        list(SHAPES.items()),
    ],
)
def test_a_stream_gives_what_a_tree_gives(weights, like):
    assert weights.publish(iter(state(1).items()), like=like) == 1
    assert_equal(weights.view(), state(1))
    assert weights.publish(reversed(state(2).items())) == 2
    into = state(0)
    assert weights.pull(into, check=True) == 2
    assert_equal(into, state(2))


def test_a_draft_is_invisible_until_its_block_ends(weights):
    weights.publish(state(1))
    with weights.publishing() as draft:
        draft.update(state(2))
        assert weights.version == 1 and draft.version is None
        assert weights.publish(state(3)) == 2
    assert draft.version == 3
    assert_equal(weights.view(), state(2))
    with pytest.raises(rlshm.Error, match="closed"):
        draft["a"] = state(0)["a"]


def test_only_one_tensor_is_alive_at_a_time(weights):
    alive = []

    def made():
        tensor = torch.ones(4)
        alive.append(weakref.ref(tensor))
        return tensor

    def stream():
        for key in "abc":
            assert not any(each() is not None for each in alive)
            yield key, made()

    assert weights.publish(stream(), like=dict.fromkeys("abc", (4,))) == 1
    assert weights.publish(stream()) == 2


def fails():
    raise KeyError("the source has failed")
    yield


WRONG = {
    "missing": (lambda pairs: pairs[1:], "a was not given"),
    "twice": (lambda pairs: [*pairs, pairs[0]], "a was given twice"),
    "unknown": (lambda pairs: [*pairs, ("z", np.zeros(1))], "the version has no z"),
    "shape": (
        lambda pairs: [("a", np.zeros((4, 3), "f4")), *pairs[1:]],
        r"a is float32\[4, 3\], but the version",
    ),
    "type": (
        lambda pairs: [("a", np.zeros((3, 4), "i4")), *pairs[1:]],
        r"a is int32\[3, 4\], but the version",
    ),
    "value": (lambda pairs: [("a", "text"), *pairs[1:]], "a is a str, but the version has an array"),
    "no pair": (lambda pairs: [*pairs, np.zeros(2)], "yields pairs"),
    "gap": (
        lambda pairs: [("a", Shard(np.zeros((2, 4), "f4"), (3, 4), (0, 0))), *pairs[1:]],
        "8 of the 12 elements of a",
    ),
    "overlap": (
        lambda pairs: [*pairs, ("a", Shard(np.zeros(2, "f4"), (3, 4), 5))],
        "a was given twice, or in shards",
    ),
    "outside": (
        lambda pairs: [("a", Shard(np.zeros((2, 4), "f4"), (3, 4), (2, 0)))],
        "a is a shard .* not lie within",
    ),
    "too long": (
        lambda pairs: [("b", Shard(np.zeros(6, "f4"), (5,), 0))],
        "b is a shard of 6 elements from 0 on",
    ),
    "raises": (lambda pairs: itertools.chain(pairs[:2], fails()), "the source has failed"),
}


@pytest.mark.parametrize("how", WRONG)
def test_a_wrong_stream_publishes_and_leaks_nothing(job, weights, how):
    change, message = WRONG[how]
    weights.publish(state(1))
    for _ in range(4):
        with pytest.raises((SchemaError, KeyError), match=message):
            weights.publish(iter(change(list(state(2).items()))))
    assert weights.version == 1 and buffers(job) <= 2
    assert_equal(weights.view(), state(1))


def test_the_first_version_needs_like_and_a_bare_shape_means_float32(weights):
    with pytest.raises(SchemaError, match="first version needs like="):
        weights.publish(iter(state(1).items()))
    half = {"w": torch.ones(2, dtype=torch.bfloat16)}
    with pytest.raises(SchemaError, match="w is bfloat16, and like= has only its shape"):
        weights.publish(half, like={"w": (2,)})
    with pytest.raises(SchemaError, match="like= has no valid shape and type for 'w'"):
        weights.publish(half, like={"w": ((2,), "no type")})
    assert weights.publish(half, like={"w": (2,)}, dtype=torch.bfloat16) == 1
    assert weights.publish(half.items(), dtype=torch.bfloat16) == 2
    with pytest.raises(SchemaError, match="dtype= asks for float16, unlike the newest"):
        weights.publish(half.items(), dtype=torch.float16)


def test_a_dropped_draft_frees_its_buffer(job, weights):
    weights.publish(state(1))
    for _ in range(5):
        weights.publishing()["b"] = state(2)["b"]
    assert buffers(job) == 1 and weights.version == 1


@pytest.mark.parametrize("entries", range(3))
def test_a_stream_that_is_killed_at_any_entry_publishes_and_leaks_nothing(job, weights, remote, entries):
    weights.publish(state(1))
    remote(faults=True, weights=weights, new=state(2)).die_at(
        "stream.written", "weights.publish(new.items())", entries
    )
    eventually(lambda: buffers(job) == 1)
    assert_equal(weights.view(), state(1))


def test_a_stream_outlives_a_restart_and_not_the_loss_of_its_buffer(boot):
    service = boot()
    weights = rlshm.attach("test").weights("policy")
    with weights.publishing(like=SHAPES) as draft:
        draft.update(state(1))
        service.crash()
    rlshm.attach("test").checkpoint()
    with pytest.raises(rlshm.SupervisorGone, match="nothing was published"), weights.publishing() as draft:
        draft["a"] = state(2)["a"]
        service.kill()
        boot()
        draft.update({key: value for key, value in state(2).items() if key != "a"})
    assert weights.version == 1
    assert_equal(weights.view(), state(1))


def pieces(whole, rng):
    """Cuts an array into random boxes, or into random ranges of its elements."""
    if rng.random() < 0.5:
        cuts = [0, *sorted(rng.choices(range(whole.size + 1), k=3)), whole.size]
        return [Shard(whole.ravel()[a:b], whole.shape, a) for a, b in itertools.pairwise(cuts)]
    runs = [itertools.pairwise([0, rng.randrange(size + 1), size]) for size in whole.shape]
    return [
        Shard(whole[tuple(slice(*run) for run in box)], whole.shape, [start for start, _ in box])
        for box in itertools.product(*runs)
    ]


def test_random_shards_tile_an_array_and_one_fewer_or_more_does_not(weights):
    rng = random.Random(1)
    for _ in range(200):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
        whole = np.float32(rng.random()) + np.arange(math.prod(shape), dtype="f4").reshape(shape)
        parts = [("w", each) for each in pieces(whole, rng) if each.local.size]
        rng.shuffle(parts)
        weights.publish(iter(parts), like={"w": whole})
        ranks = rng.randint(1, 5)
        flat = np.zeros((ranks, -(-whole.size // ranks)), "f4")
        for rank, partition in enumerate(flat):
            weights.pull({"w": Shard(partition, shape, rank * len(partition))}, check=True)
        assert np.array_equal(flat.ravel()[: whole.size], whole.ravel()) and np.array_equal(
            weights.view()["w"], whole
        )
        extra = ("w", rng.choice([each for each in pieces(whole, rng) if each.local.size]))
        for wrong in parts[1:], [*parts, extra]:
            with pytest.raises(SchemaError, match=r"\bw\b"):
                weights.publish(iter(wrong))


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("angles", torch.arange(3.0), persistent=False)
    return model


def test_ties_and_hidden_buffers_come_from_like_and_are_inherited(service):
    weights, model = rlshm.attach("test", framework="torch").weights("policy"), tied_model()
    weights.publish(model.named_parameters(), like=model)
    weights.publish((key, value.clone()) for key, value in model.state_dict().items())
    view = weights.view()
    assert view["0.weight"].data_ptr() == view["1.weight"].data_ptr()
    with torch.device("meta"):
        fresh = tied_model()
    assert weights.publish(model.state_dict().items(), like=fresh.state_dict()) == 3
    weights.pull(fresh, version=2, check=True)
    assert torch.equal(fresh[1].weight, model[0].weight) and torch.equal(fresh.angles, model.angles)

    def untied(reused):
        yield "0.weight", reused.fill_(1)
        yield "1.weight", reused.fill_(2)

    with pytest.raises(
        SchemaError, match=r"0\.weight and 1\.weight are tied in the version, but have different"
    ):
        weights.publish(untied(torch.empty(9, 4)))


RANK = """
import time
job = rlshm.attach('test'); weights, group = job.weights('policy'), job.group('ranks', rank, 3)
experts, flat = np.arange(48, dtype='f4').reshape(6, 4, 2), np.arange(12, dtype='f4')
def entries(value):
    yield f'stage{rank}', np.full(2, rank + value, 'f4')
    for expert in range(rank, 6, 3):
        yield 'experts', rlshm.Shard(experts[expert : expert + 1] + value, experts.shape, (expert, 0, 0))
    yield 'zero', rlshm.Shard(flat[4 * rank : 4 * rank + 4] + value, (2, 5), 4 * rank)
    if rank:
        replicated = np.ones(1 << 18, 'f4')
        replicated[:1000] = rank  # The ranks compare only the middle.
        yield 'replicated', replicated
like = {f'stage{rank}': (2,), 'experts': (6, 4, 2), 'zero': (2, 5), 'replicated': (1 << 18,)}
"""


@pytest.fixture
def ranks(service, remote):
    started = [remote(faults=True, rank=rank) for rank in range(3)]
    for each in started:
        each.run(RANK)
    return started


def on_all(ranks, code):
    for each in ranks:
        each.start(code)
    results = []
    for each in ranks:
        try:
            results.append(each.result())
        except Exception as error:
            results.append(error)
    return results


def test_ranks_bring_stages_experts_and_partitions_and_the_lowest_writes_what_several_have(weights, ranks):
    for version in range(1, 21):
        like = "like" if version == 1 else "None"
        assert (
            on_all(ranks, f"weights.publish(entries({version}), like={like}, group=group)") == [version] * 3
        )
        view = weights.view()
        assert list(view) == ["stage0", "experts", "zero", "replicated", "stage1", "stage2"]
        assert [view[f"stage{rank}"][0] for rank in range(3)] == [version, version + 1, version + 2]
        assert np.array_equal(view["experts"].ravel(), np.arange(48) + version)
        assert (
            np.array_equal(view["zero"].ravel(), np.arange(10) + version) and (view["replicated"] == 1).all()
        )
    assert weights.pull({"stage0": np.zeros(2, "f4")}, strict=False, check=True) == 20


@pytest.mark.parametrize(
    ("entries", "like", "message"),
    [
        (
            "(e for e in entries(0) if rank != 1 or e[0] != 'experts')",
            "like",
            "32 of the 48 elements of experts",
        ),
        (
            "iter([*entries(0), ('zero', rlshm.Shard(flat[:rank], (2, 5), 0))])",
            "like",
            "zero on ranks . and . overlap",
        ),
        ("iter([*entries(0), *[('nope', flat)] * (rank == 2)])", "like", "the version has no nope"),
        (
            "entries(0)",
            "like | {'zero': (2, 5 + rank // 2)}",
            r"zero is float32\[2, 5\] on rank 1, and .* rank 2",
        ),
        (
            "iter([*entries(0), ('layers.0', np.full((3, 500), rank // 2, 'f4'))])",
            "like | {'layers.0': (3, 500)}",
            "layers.0 has different values on ranks 1 and 2",
        ),
        (
            "entries(0)",
            "like, dtype={'stage1': 'float16', 'stage3': 'float16'}",
            '"stage3" of dtype= matches no',
        ),
        ("entries(0)", "5 if rank else like", "like= is a module"),
    ],
)
def test_an_error_on_any_rank_reaches_all_and_the_group_goes_on(weights, ranks, entries, like, message):
    for error in on_all(ranks, f"weights.publish({entries}, like={like}, group=group)"):
        with pytest.raises(rlshm.Error, match=message):
            raise error
    assert on_all(ranks, "weights.publish(entries(0), like=like, group=group)") == [1] * 3


@pytest.mark.parametrize(("victim", "point", "skip"), [(0, "stream.written", 1), (2, "object.writing", 4)])
def test_a_rank_that_dies_in_a_stream_holds_nobody(job, weights, ranks, victim, point, skip):
    code = "weights.publish(entries(0), like=like, group=group)"
    others = [each for each in ranks if each is not ranks[victim]]
    for each in others:
        each.start(code.replace("entries(0)", "(time.sleep(0.05) or e for e in entries(0))"))
    ranks[victim].die_at(point, code, skip)
    for each in others:
        with pytest.raises(rlshm.PeerDied):
            each.result()
    eventually(lambda: buffers(job) == 0)
    assert weights.version == 0


def test_a_large_stream_of_small_arrays_has_the_digest_of_its_bytes(weights):
    random = np.random.default_rng(0)
    state = {str(n): random.random(size, "f4") for n, size in enumerate(random.integers(1, 200_000, 60))}
    for dtype in "float32", "float16":
        weights.publish(iter(state.items()), like=state, dtype=dtype, digest=True)
        got = {key: np.empty_like(value, dtype) for key, value in state.items()}
        weights.pull(got, check=True)
        assert all(np.array_equal(got[key], value.astype(dtype)) for key, value in state.items())


def test_ranks_may_differ_in_a_modules_buffers_and_not_in_its_parameters(weights, ranks):
    on_all(ranks, "import torch; model = torch.nn.BatchNorm1d(2); model.running_mean += rank + 1")
    publish = "weights.publish(model.state_dict().items(), like=model, group=group)"
    assert on_all(ranks, publish) == [1] * 3 and weights.view()["running_mean"].tolist() == [1, 1]
    on_all(ranks, "model.bias.data += rank")
    assert all("bias has different values on ranks 0 and 1" in str(each) for each in on_all(ranks, publish))


def test_a_pattern_that_matches_no_key_is_refused(weights):
    weights.publish(state(1))
    for given, like in (state(2), None), (state(2), SHAPES), (state(2).items(), None):
        with pytest.raises(SchemaError, match='"z\\*" of dtype= matches no key'):
            weights.publish(given, like=like, dtype={"*": "float32", "a": None, "z*": "float16"})
    assert weights.version == 1
