"""The campaign's clients. Each is a generator that checks what it gets, and yields after each step."""

import asyncio
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import dreaming
import numpy as np
from board import ACKNOWLEDGED, KEYS, REFUSED, RING, TAG_BITS, tagged
from rows import assert_future, assert_whole, assert_whole_slices, blob, is_blob, model, row, rows, value_of
from scribble import open_everything, scribble

import rlshm
import rlshm.aio

JOB = "chaos"
WIDTH = 32
GROUP_SIZE = 3
RANKS = 3
VERSION_WORDS = 20_000


def create(job):
    job.table("replay", 500, alpha=0.6, like=row(1, 0, WIDTH))
    job.table("spilled", 20_000, memory="1M", like=row(1, 0, WIDTH))
    dreaming.create(job)
    job.weights("policy")
    job.queue("rollouts", group_size=GROUP_SIZE, capacity=8, durable=True)
    job.queue("unnamed", capacity=8, durable=True)
    for stage in "raw", "scored":
        job.queue(stage, group_size=2, capacity=8, durable=True)


def _write(name, job, board, chance):
    table, writer, serial = job.table(name), int(chance.integers(1, 2**31)), 0
    while True:
        written = rows(writer, serial, int(chance.integers(1, 100)), WIDTH)
        ids = table.extend(written)
        board.rows[name][ids % RING] = tagged(ids, written["payload"][:, 0])
        serial += len(ids)
        yield


def writer(job, board, _, chance):
    return _write("replay", job, board, chance)


def spill_writer(job, board, _, chance):
    return _write("spilled", job, board, chance)


def least_capacity(table):
    return min(dreaming.CAPACITIES) if table.name == dreaming.NAME else table.capacity


def check_rows(table, acknowledged):
    """Each of them that is among the table's newest is there, as it was written."""
    ids = acknowledged >> TAG_BITS
    while True:
        oldest = table.rows_written - least_capacity(table)
        wanted = (acknowledged != 0) & (ids >= oldest)
        try:
            batch = table.read(ids[wanted])
        except rlshm.NotFound:
            assert table.rows_written - least_capacity(table) > oldest, "an acknowledged row is lost"
        else:
            assert_whole(batch)
            assert (tagged(ids[wanted], batch["payload"][:, 0]) == acknowledged[wanted]).all()
            return


def _sample(name, job, board, chance):
    table = job.table(name)
    while True:
        batch = table.sample(32)
        assert_whole(batch)
        if table.alpha is not None:
            table.update_priorities(batch.ids, chance.random(32))
        assert_whole_slices(table.sample_slices(2, 3))
        assert_future(table.sample(8, future={"later": "payload"}))
        crossing = table.sample_slices(2, 10, cross_episodes=True, fields=["writer", "next.serial"])
        assert (np.diff(crossing["next"]["serial"]) == 1).all() and not np.diff(crossing["writer"]).any()
        assert_whole(table[-3:])
        check_rows(table, chance.choice(board.rows[name], 64))
        yield


def sampler(job, board, _, chance):
    return _sample("replay", job, board, chance)


def spill_sampler(job, board, _, chance):
    return _sample("spilled", job, board, chance)


def dreamer(job, board, place, chance):
    return dreaming.dreamer(job, board, place, chance, check_rows)


def publisher(job, board, _, chance):
    weights = job.weights("policy")
    while True:
        value, before = int(chance.integers(2**20)), board.newest_version()
        state = model(value, VERSION_WORDS)
        if value % 4 == 0:
            weights.publishing(like=state).update(dict(itertools.islice(model(-1, VERSION_WORDS).items(), 1)))
        version = weights.publish(state, like=state if value % 2 else None)
        assert version > before, "a version's number came twice"
        board.versions[version % RING] = tagged(version, value)
        if value % 16 == 0:
            weights.keep("reference", replace=True)
        yield


def check_version(board, least, version, state):
    known = board.versions[version % RING]
    assert version >= least, "an acknowledged version is lost"
    assert tagged(version, value_of(state)) == known or known >> TAG_BITS != version, (
        "a version has another's values"
    )


def reader(job, board, _, chance):
    weights, own = job.weights("policy"), model(0, VERSION_WORDS)
    while True:
        least = board.newest_version()
        check_version(board, least, weights.pull(own, check=bool(chance.integers(2))), own)
        view = weights.view()
        value = value_of(view)
        yield
        assert value_of(view) == value, "a pinned version has changed"
        check_version(board, least, view.version, view)
        if "reference" in weights.kept:
            check_version(board, 0, weights.pull(own, version="reference", check=True), own)


def putter(job, board, _, chance):
    while True:
        key = int(chance.integers(KEYS))
        number = int(board.objects[key]) + 1
        value = blob(number, int(chance.choice([10, 1000, 30_000, 200_000])))
        if number % 2:
            job.put(str(key), value)
        else:
            job.put_many({str(key): value, "beside": number})
        board.objects[key] = number
        yield


def check_object(job, board, key, read):
    if least := int(board.objects[key]):
        found = read(job, str(key))
        assert found["number"] >= least, "an acknowledged object is lost"
        assert is_blob(found, found["number"])


def get_if_there(job, key):
    assert key in job, "an acknowledged object is missing"
    return job.get_many([key, key])[1]


def getter(job, board, _, chance):
    reads = [rlshm.Job.get, rlshm.Job.view, get_if_there]
    while True:
        check_object(job, board, int(chance.integers(KEYS)), chance.choice(reads))
        yield


def producer(job, board, place, _):
    queue = job.queue("rollouts")
    while True:
        number = int(board.groups_put[place])
        for index in range(GROUP_SIZE):
            queue.put(blob(number + index, 10 + 3000 * (index == 1)), f"{place} {number}", index, number)
        board.groups_put[place] = number + 1
        yield


def take_one(queue, board, timeout=None):
    with queue.take(1, timeout=timeout) as lease:
        (group,) = lease.groups
        place, number = map(int, group.name.split())
        assert not board.groups_done[place, number], "an acknowledged group came again"
        assert group.versions == [number] * GROUP_SIZE
        assert all(is_blob(sample, number + index) for index, sample in enumerate(group.samples))
        board.groups_seen[place, number] = True
    board.groups_done[place, number] = True


def taker(job, board, *_):
    queue = job.queue("rollouts")
    while True:
        take_one(queue, board)
        yield


GAVE_UP = rlshm.Timeout, rlshm.SupervisorGone, rlshm.NoSpace


def claim(job, board, key, size):
    """Each call has the outcome that it reports, though another thread uses the attachment too."""
    try:
        assert job.put(key, blob(size, size), replace=False, timeout=0), "a new key was said to be taken"
    except GAVE_UP:
        board.refusals[0] += 1
        assert key not in job, "a put that failed has taken effect"
        return
    assert not job.put(key, 0, replace=False) and is_blob(job.get(key), size)
    try:
        job.delete(key, timeout=0)
    except GAVE_UP:
        board.refusals[0] += 1
        job.delete(key)  # which is NotFound if the first has taken effect
    assert key not in job


def claimer(job, board, _, chance):
    with ThreadPoolExecutor(3) as threads:
        while True:
            keys = [f"claim {number}" for number in chance.integers(2**62, size=3)]
            for each in [
                threads.submit(claim, job, board, *pair) for pair in zip(keys, (3, 50, 5000), strict=True)
            ]:
                each.result()
            yield


def hasty_producer(job, board, *_):
    queue = job.queue("unnamed")
    while True:
        serial = int(board.tries[0])
        board.tries[0] = serial + 1
        try:
            assert queue.put(serial, timeout=0.01), "an unnamed put was said to be a repeat"
            board.outcomes[serial] = ACKNOWLEDGED
        except GAVE_UP:
            board.outcomes[serial] = REFUSED
            board.refusals[1] += 1
        yield


def take_unnamed(queue, board, timeout):
    with queue.take(1, timeout=timeout) as lease:
        (serial,), name = lease.groups[0].samples, int(lease.groups[0].name[:15], 16) + 1
        assert board.deliveries[serial] in (0, name), "one put has added two samples"
        board.deliveries[serial] = name


def hasty_taker(job, board, *_):
    queue = job.queue("unnamed")
    while True:
        with contextlib.suppress(rlshm.Timeout, rlshm.SupervisorGone):
            take_unnamed(queue, board, 0.01)
        yield


async def or_cancelled(call, board, chance):
    """Cancels half of all calls, at a random moment. Returns whether this one has run to its end."""
    task = asyncio.ensure_future(call)
    await asyncio.wait([task], timeout=chance.choice([None, chance.exponential(0.001)]))
    task.cancel()
    await asyncio.wait([task])
    board.cancellations[0] += task.cancelled()
    return not task.cancelled() and task.result() is not False


def _in_loop(step):
    with asyncio.Runner() as runner:
        while True:
            runner.run(step())
            yield


def agent(job, board, place, chance):
    raw = rlshm.aio.wrap(job.queue("raw"))

    async def put():
        number = 2 * int(board.staged[place]) + place
        samples = [blob(number, 10), blob(number + 1, 3000)]
        assert len(set(await raw.put_many(samples, group=number))) == 1, "a batch was put in part"
        board.staged[place] += 1

    return _in_loop(lambda: or_cancelled(put(), board, chance))


def scorer(job, board, _, chance):
    raw, scored = (rlshm.aio.wrap(job.queue(name)) for name in ("raw", "scored"))

    async def forward():
        async with await raw.take(2, at_least=1) as lease:
            reward = int(chance.integers(1, 2**62))
            await lease.forward(scored, add=[{"reward": reward}] * 2 * len(lease.groups))

    return _in_loop(lambda: or_cancelled(forward(), board, chance))


def take_scored(queue, board, timeout=None):
    with queue.take(timeout=timeout) as lease:
        (group,) = lease.groups
        number, reward = int(group.name), group.samples[0].pop("reward")
        assert not board.scored[number] and board.rewards[number] in (0, reward), (
            "a group was forwarded twice"
        )
        assert group.samples[1].pop("reward") == reward
        assert all(is_blob(sample, number + index) for index, sample in enumerate(group.samples))
        board.rewards[number] = reward
    board.scored[number] = True


def scored_taker(job, board, *_):
    queue = job.queue("scored")
    while True:
        take_scored(queue, board)
        yield


def rank(job, _, place, chance):
    while True:
        with contextlib.suppress(rlshm.PeerDied), job.group("ranks", rank=place, world_size=RANKS) as group:
            while True:
                values = group.all_gather(int(chance.integers(1000)))
                terms = np.full(100_000 if values[0] % 4 == 0 else 3, values[place])
                assert (group.all_reduce(terms) == sum(values)).all(), "a sum is wrong"
                yield


def checkpointer(job, board, *_):
    for number in itertools.count():
        progress = board.progress()
        job.checkpoint(f"kept {number % 2}")
        board.saved[:] = progress
        yield
        time.sleep(0.03)


def scribbler(_, __, ___, chance):
    """In a job of its own, where anything may happen to it."""
    rlshm.attach("scribbled").destroy(force=True)
    kept = open_everything(rlshm.attach("scribbled"), int(chance.integers(2)))
    scribble(chance, float(chance.choice([0.001, 0.05, 1])))
    yield kept
    time.sleep(1000)


def visitor(_, board, place, chance):
    """Mostly idle, and attaches afresh for each visit."""
    while True:
        with rlshm.attach(JOB) as job:
            visits = [each(job, board, place, chance) for each in (writer, sampler, reader, getter)]
            for _ in range(3):
                for visit in visits:
                    next(visit)
                visits[2] = reader(job, board, place, chance)  # so that it pins nothing while it sleeps
                yield
                time.sleep(chance.uniform(2, 6))


CAST = {
    writer: 2,
    spill_writer: 2,
    sampler: 2,
    spill_sampler: 1,
    dreaming.dream_writer: 2,
    dreamer: 2,
    dreaming.resizer: 1,
    publisher: 2,
    reader: 2,
    putter: 1,
    getter: 1,
    producer: 2,
    taker: 2,
    claimer: 1,
    hasty_producer: 1,
    hasty_taker: 1,
    agent: 2,
    scorer: 2,
    scored_taker: 2,
    rank: RANKS,
    checkpointer: 1,
}
