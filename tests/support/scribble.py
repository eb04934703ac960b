"""A client that writes noise over all the memory that it shares."""

import ctypes

import numpy as np
from rows import blob, model, rows

import rlshm


def open_everything(job, is_tuned):
    """One of each kind of resource, mapped. Returns calls that use them."""
    options = {"alpha": 0.5, "frame_stack": {"payload": 2}, "min_size": 5} if is_tuned else {"memory": "144K"}
    table, weights = job.table("replay", 1500, **options), job.weights("policy")
    queue, group = job.queue("rollouts", durable=True), job.group("ranks", rank=0, world_size=1)
    tree = job.shared("tree", like=model(1))
    calls = [
        lambda timeout: table.extend(rows(1, 0, 1600), timeout=timeout),
        lambda timeout: table.sample_slices(3, 3, timeout=timeout),
        lambda timeout: table.sample(9, timeout=timeout),
        lambda timeout: table.ids(timeout=timeout),
        lambda timeout: weights.publish(model(2), timeout=timeout),
        lambda timeout: weights.pull(model(0), timeout=timeout),
        lambda timeout: job.put("large", blob(1, 5000), timeout=timeout),
        lambda timeout: job.get("large", timeout=timeout),
        lambda timeout: [queue.put(blob(1, 5000), timeout=timeout) for _ in range(2)],
        lambda timeout: queue.take(1, timeout=timeout).acknowledge(timeout=timeout),
        lambda timeout: group.all_gather(tree.arrays(), timeout=timeout),
        lambda timeout: job.checkpoint(timeout=timeout),
        lambda timeout: job.status(timeout=timeout),
    ]
    for call in calls[:-2]:
        call(None)
    return calls


def shared_words():
    """Each mapping that this process shares and can write, as an array."""
    with open("/proc/self/maps") as maps:
        lines = [line for line in maps if "memfd:rlshm" in line and " rw-s " in line]
    spans = [[int(address, 16) for address in line.split()[0].split("-")] for line in lines]
    return [
        np.ctypeslib.as_array((ctypes.c_uint64 * ((end - first) // 8)).from_address(first))
        for first, end in spans
    ]


def scribble(chance, share):
    mappings = shared_words()
    for words in mappings:
        noise, shift = (chance.integers(end, size=len(words), dtype=np.uint64) for end in (2**64, 64))
        np.copyto(words, noise >> shift, where=chance.random(len(words)) < share)
    return len(mappings)


def carry_on(calls):
    """Any call may fail now, but none may crash."""
    for call in calls:
        try:
            call(0)
        except rlshm.Error:
            continue
