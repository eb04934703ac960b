"""In steady state, the hot path does not enter the kernel."""

import subprocess
import sys

import pytest
from processes import ROOT

LOOP = """
import os, rlshm
from rows import model, row, rows

job = rlshm.attach("test", framework="{framework}")
table, weights = job.table("replay", capacity=100_000), job.weights("policy")
one, many, state = row(1, 0), rows(1, 0, 128), model(1)
wide = rows(1, 0, 128) | {{"writer": many["writer"].astype("int64")}}
envs = table.writer(envs=128)
table.extend(rows(1, 0, 100_000))
weights.publish(state)
out = table.sample(256)
tuned = job.table("tuned", 5000, alpha=0.6, frame_stack={{"payload": 2}}, min_size=10)
job.put_many({{"small": one, "large": rows(1, 0, 1000)}})
target = job.get("large")

def steps(count):
    for _ in range(count):
        table.append(one), table.extend(many), table.extend(wide), envs.append(many)
        batch = table.sample(256)
        table.sample(256, out=out), table.sample_slices(4, 4), len(table)
        tuned.extend(many), tuned.update_priorities(tuned.sample(256).ids, 2.0)
        weights.version, weights.pull(state, newer_than=1)
        job.get("small"), job.get("large", into=target), job.get_many(["small"] * 3)
        "small" in job, "no" in job, table.read(batch.ids[:4])

steps(1000)
os.access("BEGIN", 0)
steps(5000)
os.access("END", 0)
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_strace_sees_no_system_call(service, tmp_path, framework):
    trace = tmp_path / "trace"
    script = LOOP.format(framework=framework)
    subprocess.run(
        ["strace", "-f", "-o", trace, sys.executable, "-c", script], cwd=ROOT / "tests/support", check=True
    )
    lines = trace.read_text().splitlines()
    begin, end = (next(i for i, line in enumerate(lines) if f'"{mark}"' in line) for mark in ("BEGIN", "END"))
    assert lines[begin + 1 : end] == []
