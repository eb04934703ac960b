"""Timing work on a GPU, and the words of the table of results."""

import statistics
import time

import torch
from bench.measure import duration

ROUNDS = 9


def seconds_each(contenders, calls=1, before=None, device="cuda"):
    """The median time of a call and the GPU's work for it, over rounds in which the contenders take turns."""
    synchronize, times = torch.get_device_module(device).synchronize, {name: [] for name in contenders}
    for _ in range(ROUNDS + 2):
        for name, action in contenders.items():
            if before:
                before()
            synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                action()
            synchronize()
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def verdict(met):
    return "met" if met else "MISSED"


def beside(ours, other, theirs, result, met):
    return f"{duration(ours)}; {other} {duration(theirs)}: {result}: {verdict(met)}"


def within(ours, floor, theirs, target):
    return beside(ours, floor, theirs, f"{ours / theirs:.2f}x the time; {target}x", ours <= target * theirs)


def faster(ours, peer, theirs, target):
    return beside(ours, peer, theirs, f"{theirs / ours:.1f}x faster; {target}x", theirs >= target * ours)


def share_of_link(ours, theirs):
    return beside(
        ours, "a pinned copy", theirs, f"{theirs / ours:.0%} of its rate; 80%", theirs >= 0.8 * ours
    )
