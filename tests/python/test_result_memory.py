"""Results use the memory of earlier results again, and never share it with one that is still held."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import process_status

MIB = 1 << 20


@pytest.fixture
def service(boot):
    return boot()


def numbered(number, size):
    return {"value": (np.arange(size) + number).astype(np.uint8)}


@pytest.mark.unsanitized
@pytest.mark.parametrize(("count", "size"), [(2000, 20_000), (200, 300_000), (40, 1_500_000)])
def test_a_lease_of_many_samples_of_varied_sizes_takes_few_new_pages(job, count, size):
    queue, random = job.queue("q"), np.random.default_rng(0)
    for _ in range(4):
        put = [numbered(n, each) for n, each in enumerate(random.integers(size, size * 1.2, count))]
        queue.put_many(put)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        with queue.take(count) as lease:
            taken = [group.samples[0] for group in lease.groups]
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        assert all(np.array_equal(a["value"], b["value"]) for a, b in zip(put, taken, strict=True))
        del taken, lease
    assert faults < count * size / 4096 / 3


def test_threads_never_get_the_same_memory(job):
    def hold_and_check(number):
        sizes = [20_000, 21_000, 300_000]
        job.put_many({f"{number}/{size}": numbered(number, size) for size in sizes})
        for _ in range(100):
            held = [job.get(f"{number}/{size}")["value"] for size in sizes * 3]
            assert all(value[0] == number for value in held)
            assert len({value.ctypes.data for value in held}) == len(held)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold_and_check, range(4)))


@pytest.mark.unsanitized
def test_no_more_than_512_mib_is_kept(job):
    job.put("k", np.ones(8 * MIB - 4096, np.uint8))
    before = int(process_status(os.getpid(), "RssAnon"))
    held = [job.get("k") for _ in range(100)]
    del held
    assert (int(process_status(os.getpid(), "RssAnon")) - before) * 1024 < 530 * MIB
