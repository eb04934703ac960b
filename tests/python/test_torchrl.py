"""rlshm.torchrl, and the tables' distributions, against TorchRL itself."""

import multiprocessing
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from model_table import assert_follows
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import data as trl
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv, ObservationNorm, SerialEnv
from torchrl.objectives.value import TD0Estimator

import rlshm
from rlshm.torchrl import ReplayBuffer, WeightSyncScheme

LENGTHS = [2, 9, 4, 20, 5]


def episodes(with_done=True):
    ids = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    done = (ids.diff(append=ids[:1]) != 0)[:, None] & with_done
    outcome = {"done": done, "terminated": done.clone(), "reward": torch.ones(len(ids), 1)}
    fields = {"x": torch.arange(len(ids)), "is_init": done.roll(1, 0), "next": outcome}
    return TensorDict(fields | ({} if with_done else {"collector": {"traj_ids": ids}}), [len(ids)])


def both(job, make_sampler, data, capacity=100, **options):
    sampler = make_sampler()
    ours = ReplayBuffer(
        job.table("replay", capacity, alpha=getattr(sampler, "alpha", None)), sampler=sampler, **options
    )
    theirs = trl.TensorDictReplayBuffer(
        storage=trl.LazyTensorStorage(capacity), sampler=make_sampler(), **options
    )
    for buffer in (ours, theirs):
        for part in data.split(7):
            buffer.extend(part.clone())
    return ours, theirs


def assert_alike(ours, theirs):
    """Theirs is drawn ten times as often, so it stands for the distribution."""
    assert_follows(ours, Counter(theirs.tolist()))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.mark.parametrize("capacity", [100, 30], ids=["filling", "wrapped"])
def test_prioritized_rows_and_weights(job, capacity):
    # No priority is so small that the first sample could miss its row in only one of the buffers.
    data = episodes().set("td_error", torch.rand(40, 1) * 5 + 1)
    ours, theirs = both(job, lambda: trl.PrioritizedSampler(capacity, 0.7, 0.5), data, capacity)
    for buffer in (ours, theirs):
        batch = buffer.sample(2000)
        buffer.update_tensordict_priority(
            batch[batch["x"] % 2 == 0].set("td_error", batch["x"][batch["x"] % 2 == 0] / 9 + 0.1)
        )
        buffer.sampler.beta = 0.9
    got, wanted = ours.sample(10_000), theirs.sample(200_000)
    assert_alike(got["x"], wanted["x"])
    weights = torch.zeros(40).index_put((wanted["x"],), wanted["priority_weight"])
    torch.testing.assert_close(got["priority_weight"], weights[got["x"]])


@pytest.mark.parametrize("with_done", [True, False], ids=["done", "traj_ids"])
@pytest.mark.parametrize(
    "options", [{"slice_len": 4}, {"slice_len": 5, "strict_length": False}], ids=["strict", "short too"]
)
def test_slices(job, with_done, options):
    ours, theirs = both(job, lambda: trl.SliceSampler(**options), episodes(with_done))
    got, wanted = ours.sample(20_000), theirs.sample(400_000)
    assert_alike(got["x"][got["is_init"][:, 0]], wanted["x"][wanted["is_init"][:, 0]])
    assert set(got.keys(True, True)) == set(wanted.keys(True, True))

    def kinds(batch):
        flags = [
            batch[key][:, 0]
            for key in ("is_init", *(("next", name) for name in ("done", "truncated", "terminated")))
        ]
        return torch.stack([batch["x"], *flags], 1).unique(dim=0).tolist()

    assert kinds(got) == kinds(wanted)


def test_prioritized_slices(job):
    data = episodes().set("td_error", torch.rand(40) + 0.1)
    ours, theirs = both(job, lambda: trl.PrioritizedSliceSampler(100, 0.7, 0.5, slice_len=4), data)
    got, wanted = ours.sample(20_000), theirs.sample(400_000)
    assert_alike(got["x"][::4], wanted["x"][::4])
    assert (got["x"].view(-1, 4).diff() == 1).all() and (got["priority_weight"].view(-1, 4).diff() == 0).all()


@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs_and_emptying(job, drop_last):
    for buffer in both(job, lambda: trl.SamplerWithoutReplacement(drop_last), episodes(), batch_size=16):
        for _ in range(2):
            drawn = torch.cat([batch["x"] for batch in buffer])
            assert len(drawn) == len(drawn.unique()) == (32 if drop_last else 40)
        buffer.empty()
        assert (len(buffer), buffer.write_count) == (0, 0)


def test_the_rest_of_a_buffer(job):
    def doubled(batch):
        return batch.set("twice", 2 * batch["x"])

    buffer = ReplayBuffer(
        job.table("replay", 30), batch_size=8, transform=doubled, prefetch=2, n_step=2, gamma=0.5
    )
    assert not buffer.can_sample() and not buffer.wait_until_sampleable(timeout=0.01)
    assert [buffer.add(step) for step in episodes()] == list(range(40))
    assert (len(buffer), buffer.write_count, buffer[0]["x"], buffer[-2:]["twice"].tolist()) == (
        30,
        40,
        30,
        [56, 58],
    )
    batch = buffer.sample(wait=True)
    assert (batch["twice"] == 2 * batch["index"]).all() and set(batch["gamma"][:, 0].tolist()) <= {0, 0.25}
    assert "TableStorage" in repr(buffer) and buffer.stats()["utilization"] == 1
    with pytest.raises(rlshm.SchemaError, match="no field twice"):
        buffer[0] = batch[0]
    buffer.shutdown()


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (trl.PrioritizedSampler(5, 0.5, 0.5), "alpha=0.5"),
        (trl.ConsumingSampler(), "ConsumingSampler"),
        ("random", "not a str"),
    ],
)
def test_a_sampler_that_cannot_be_followed_is_refused(job, sampler, words):
    with pytest.raises(rlshm.SchemaError, match=words):
        ReplayBuffer(job.table("replay", 5), sampler=sampler)


def write_for_ever(buffer):
    torch.set_num_threads(1)  # its threads hang after a fork
    while True:
        buffer.extend(episodes())


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_killed_writer_holds_no_lock_and_slices_mix_no_writers(job, start):
    buffer = ReplayBuffer(job.table("replay", 1000), sampler=trl.SliceSampler(slice_len=4)).share()
    writers = [
        multiprocessing.get_context(start).Process(target=write_for_ever, args=(buffer,), daemon=True)
        for _ in range(2)
    ]
    [writer.start() for writer in writers]
    for writer in writers:
        try:
            for _ in range(50):
                assert (buffer.sample(400, timeout=60)["x"].view(-1, 4).diff() == 1).all()
        finally:
            writer.kill()
    assert len(pickle.loads(pickle.dumps(buffer)).sample(8)) == 8


def cartpole():
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


@pytest.mark.parametrize("flatten", [False, True])
def test_slices_of_a_collectors_batches_follow_one_environment(job, flatten):
    buffer = ReplayBuffer(job.table("replay", 1000), sampler=trl.SliceSampler(slice_len=5))
    for batch in Collector(SerialEnv(3, cartpole), frames_per_batch=21, total_frames=210):
        buffer.extend(batch.reshape(-1) if flatten else batch)
    slices = buffer.sample(5000).view(-1, 5)
    assert len(buffer) == 210 and torch.equal(
        slices["observation"][:, 1:], slices["next", "observation"][:, :-1]
    )


class Marker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mark = torch.nn.Parameter(torch.zeros(1))

    def forward(self, observation):
        return torch.tensor(0), self.mark.detach().clone()


@pytest.mark.unsanitized
def test_each_batch_of_a_multi_process_collector_has_the_latest_weights(job):
    policy, weights = TensorDictModule(Marker(), ["observation"], ["action", "mark"]), job.weights("policy")
    weights.publish({"of an earlier run": np.ones(1)})
    schemes = {"policy": WeightSyncScheme(weights)}
    collector = MultiSyncCollector(
        [cartpole] * 2, policy, frames_per_batch=10, total_frames=40, weight_sync_schemes=schemes
    )
    try:
        for number, batch in enumerate(collector):
            assert batch["mark"].unique().tolist() == [number]
            policy.module.mark.data += 1
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
    assert weights.version == 6


def test_an_estimator_bootstraps_from_the_last_of_n_steps(job):
    buffer = ReplayBuffer(job.table("replay", 100), n_step=3, gamma=0.5)
    data = episodes().set(("next", "x"), torch.zeros(40))
    data["next", "terminated"][:] = False
    buffer.extend(data)
    batch, value = (
        buffer.sample(500),
        TensorDictModule(lambda x: x[:, None] * 0 + 10.0, ["x"], ["state_value"]),
    )
    targets = TD0Estimator(gamma=0.5, value_network=value).value_estimate(batch)
    assert targets.unique().tolist() == [1.75 + 1.25, 1.5 + 2.5, 1 + 5]


def test_an_epoch_follows_the_batch_size_and_serves_no_overwritten_row(job):
    buffer = ReplayBuffer(
        job.table("replay", 100), sampler=trl.SamplerWithoutReplacement(), batch_size=32, prefetch=2
    )
    for round in range(4):
        buffer.extend(TensorDict({"round": torch.full((100,), round)}, [100]))
        assert [buffer.sample()["round"].unique().tolist() for _ in range(3)] == [[round]] * 3
    assert [len(batch) for batch in buffer] == [32, 32, 32, 4]


def test_ids_and_places_index_a_wrapped_ring_and_nested_batch_sizes_stay(job, tmp_path):
    data = episodes().set("agents", TensorDict({"seen": torch.randn(40, 3, 2)}, [40, 3]))
    ours, theirs = both(job, trl.RandomSampler, data, 30)
    batch = pickle.loads(pickle.dumps(ours)).sample(8)
    assert batch["agents"].shape == (8, 3) and set(batch["agents"].keys()) == {"seen"}
    assert torch.equal(ours[batch["index"]]["x"], batch["x"])
    for index in 3, slice(None), torch.arange(30):
        assert torch.equal(ours[index]["x"], theirs[index]["x"])
    ours.dumps(tmp_path / "dump")
    theirs = trl.TensorDictReplayBuffer(storage=trl.LazyTensorStorage(30))
    theirs.loads(tmp_path / "dump")
    assert theirs[:]["x"].tolist() == list(range(10, 40))


def test_writing_goes_on_after_torchrls_dump_and_a_transform_is_saved(job, tmp_path):
    def normalising(loc):
        return ObservationNorm(loc, 1.0, in_keys=[("next", "reward")])

    data = episodes().set("td_error", torch.ones(40))
    theirs = trl.TensorDictPrioritizedReplayBuffer(
        alpha=0.5, beta=1, storage=trl.LazyTensorStorage(200), transform=normalising(5.0)
    )
    theirs.extend(data.clone())
    theirs.dumps(tmp_path / "theirs")
    for source, target in ("theirs", "ours"), ("ours", "again"):
        ours = ReplayBuffer(job.table(target, 200, alpha=0.5), transform=normalising(0.0))
        ours.loads(tmp_path / source)
        ours.extend(data.clone())
        ours.extend(episodes())
        assert ours.sample(9)["next", "reward"].unique().tolist() == [6]
        ours.dumps(tmp_path / target)
    assert len(ours) == 200


def test_a_single_process_collector_takes_the_weights_too(job):
    def policy():
        return TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])

    schemes = {"policy": WeightSyncScheme(job.weights("policy"))}
    collector = Collector(
        GymEnv("Pendulum-v1"), policy_factory=policy, frames_per_batch=4, weight_sync_schemes=schemes
    )
    collector.update_policy_weights_(TensorDict.from_module(policy()).data.zero_())
    assert not next(iter(collector))["action"].any()
    collector.shutdown()


def test_threads_that_take_turns_are_one_stream_as_in_torchrl(job):
    step = torch.arange(12)
    data = TensorDict({"step": step, ("next", "done"): (step == 11)[:, None]}, [12])
    buffer = ReplayBuffer(job.table("replay", 100), sampler=trl.SliceSampler(slice_len=12), batch_size=12)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for thread, part in zip([one, other] * 3, data.split(2), strict=True):
            thread.submit(buffer.extend, part.clone()).result()
    assert buffer.sample()["step"].tolist() == step.tolist()


@pytest.mark.parametrize(
    "make_sampler", [trl.SamplerWithoutReplacement, lambda: trl.PrioritizedSampler(2000, 0.5, 0.5, eps=0.1)]
)
def test_torchrls_own_samplers_and_dumps_work_beside_a_writer_that_laps(job, tmp_path, make_sampler):
    sampler, stops = make_sampler(), threading.Event()
    buffer = ReplayBuffer(
        job.table("replay", 2000, alpha=getattr(sampler, "alpha", None)), sampler=sampler, ndim=1
    )

    def write():
        table = job.table("replay")
        while not stops.wait(0.001) and table.rows_written < 7000:  # so that the dump keeps some rows
            table.extend({"id": table.rows_written + np.arange(50)})

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            while buffer.write_count < 6000 and not writing.done():
                batch = buffer.sample(64, timeout=30)
                assert torch.equal(batch["id"], batch["index"])
            buffer.dumps(tmp_path)
        finally:
            stops.set()
        writing.result()
    theirs = trl.TensorDictReplayBuffer(storage=trl.LazyTensorStorage(2000))
    theirs.loads(tmp_path)
    assert len(theirs) and (theirs["id"].roll(-theirs.writer._cursor).diff() > 0).all()


def test_a_dump_whose_rows_were_all_overwritten_is_refused(job, tmp_path, monkeypatch):
    buffer = ReplayBuffer(table := job.table("replay", 10), ndim=1)
    table.extend(values := {"id": np.arange(10)})
    read_stored = rlshm.torchrl._dumps.read_stored
    monkeypatch.setattr(
        rlshm.torchrl._dumps, "read_stored", lambda *given: (table.extend(values), read_stored(*given))[1]
    )
    with pytest.raises(rlshm.Error, match="replaced every row"):
        buffer.dumps(tmp_path)


def test_a_table_without_a_field_for_priorities_takes_rows_that_have_one(job):
    job.table("replay", 9, alpha=1.0).append({"x": 0})
    buffer = ReplayBuffer(job.table("replay"))
    buffer.add(TensorDict({"x": 1, "td_error": 5.0}))
    assert buffer.table.priorities([0, 1]).round().tolist() == [1, 5] and "td_error" not in buffer[1]


def test_a_cursor_keeps_the_slices_that_no_tensordict_can_hold(job):
    job.table("t", 10, episode_end=()).extend({"n": torch.arange(4), "pair": (torch.ones(4), torch.ones(4))})
    table = rlshm.open(job.table("t").handle, framework="tensordict")
    cursor = table.cursor("c", slice_len=2)
    for call in lambda: cursor.take(1), lambda: table.sample_slices(1, 2, fresh=cursor):
        with pytest.raises(rlshm.SchemaError, match="TensorDict"):
            call()
    assert cursor.take(1, fields=["n"])["n"].tolist() == [[0, 1]]
    assert table.sample_slices(1, 2, fields=["n"], fresh=cursor)["n"].tolist() == [[2, 3]]


@pytest.mark.parametrize("framework", ["torch", "tensordict"])
def test_get_gives_a_tensordict_like_the_given_one(job, framework):
    weights = rlshm.open(job.weights("w").handle, framework=framework)
    like = TensorDict({"inner": TensorDict({"a": torch.ones(3, 2)}, [3, 2]), "note": "text"}, [3])
    weights.publish(like)
    for got, _ in [weights.get(like)] + [weights.get()] * (framework == "tensordict"):
        assert type(got) is TensorDict and (got.shape, got["inner"].shape) == ((3,), (3, 2))
        assert got["inner", "a"].eq(1).all() and got["note"] == like["note"]


def test_a_bare_tuple_that_may_be_a_nested_key_is_refused(job):
    table = job.table("t", 10, episode_end=("next", "done"))
    table.append({"obs": 1, "action": 2, "next": {"obs": 3, "done": False}})
    assert list(table.sample(1, fields=("obs", "action"))) == ["obs", "action"]
    assert list(table.sample(1, fields=[("next", "obs")])) == ["next"]
    for call in (
        lambda: table.sample(1, fields=("next", "obs")),
        lambda: job.table("u", 9, mutable=("next", "obs")),
    ):
        with pytest.raises(rlshm.SchemaError, match="one path or several"):
            call()


def test_a_scheme_keeps_its_weights_read_only(job):
    scheme = WeightSyncScheme(rlshm.open(job.weights("w").handle, read_only=True))
    assert scheme.create_transport().weights.read_only
