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


def within(ours, floor, theirs, target):
    ratio = ours / theirs
    return f"{duration(ours)}; {floor} {duration(theirs)}: {ratio:.2f}x the time; {target}x: {verdict(ratio <= target)}"


def faster(ours, peer, theirs, target):
    ratio = theirs / ours
    return f"{duration(ours)}; {peer} {duration(theirs)}: {ratio:.1f}x faster; {target}x: {verdict(ratio >= target)}"


def share_of_link(ours, theirs):
    share = theirs / ours
    return f"{duration(ours)}; a pinned copy {duration(theirs)}: {share:.0%} of its rate; 80%: {verdict(share >= 0.8)}"
