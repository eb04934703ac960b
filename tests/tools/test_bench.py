"""The benchmark's harness lists, selects, judges, sorts and publishes. Nothing here depends on a timing."""

import importlib
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tools"))

from bench import publish, runner  # noqa: E402
from bench.row import Goal, Result, Row, median_run, select, worst_first  # noqa: E402
from bench.table import ROWS  # noqa: E402


def row(name, goal=None, unit="s", ours="ours", other="peer"):
    return Row(name, "stub.Stub", "Stubs", name, ours, "a peer", other, goal or Goal("faster"), unit=unit)


def names(patterns):
    return [each.name for each in select(ROWS, patterns)]


def test_listing_shows_each_row_once_and_imports_no_workload():
    code = "import sys, bench.__main__ as m; m.main(); assert not {'torch', 'rlshm'} & set(sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tools")}
    listed = subprocess.check_output([sys.executable, "-c", code, "--list"], env=environment, text=True)
    assert [line.split()[0] for line in listed.splitlines()] == list(dict.fromkeys(names([])))


def test_every_side_is_a_method_that_takes_its_arguments():
    for each in ROWS:
        module, title = each.workload.split(".")
        workload = getattr(importlib.import_module(f"bench.workloads.{module}"), title)
        for method, *arguments in map(str.split, each.sides):
            inspect.signature(getattr(workload, method)).bind(None, *arguments)


def test_rows_are_selected_by_name_by_first_parts_and_by_pattern():
    assert names(["small.sample.numpy"]) == ["small.sample.numpy"]
    assert "small.sample.numpy.paced" in names(["small.sample"])
    assert "small.sample-32.tensordict" not in names(["small.sample"])
    assert names(["*.barrier", "ranks"]) == [name for name in names([]) if name.startswith("ranks.")]
    with pytest.raises(LookupError, match="smal"):
        names(["small", "smal"])


def test_results_are_sorted_by_their_distance_from_the_target():
    expected = [
        (Result(row("broken"), "failed: an error", 1.0), False),
        (Result(row("slow", Goal("faster", 10)), 1.0, 2.0), False),
        (Result(row("no target", Goal("within")), 4.0, 1.0), None),
        (Result(row("rate", Goal("share", 0.75), "B/s"), 1.0, 4.0), False),
        (Result(row("large", Goal("at_most", 1), "B"), 2.0), False),
        (Result(row("close", Goal("within", 1.5)), 1.5, 1.0), True),
        (Result(row("stall", Goal("beyond", 1)), 1.5, 1.0), True),
        (Result(row("kept", Goal("at_least", 0.5), "share"), 1.0), True),
        (Result(row("peer hung", Goal("faster", 2)), 1.0, "hung"), None),
    ]
    found = worst_first([result for result, _ in reversed(expected)])
    assert [(result, result.met) for result in found] == expected


def test_the_median_run_keeps_its_two_figures_together():
    figures = [(1.0, 9.0), (3.0, 15.0), (2.0, 4.0)]
    assert median_run([Result(row("a"), *each) for each in figures]).ours == 3
    assert median_run([Result(row("a", Goal("faster", 4, True)), *each) for each in figures]).ours == 2
    assert median_run([Result(row("a"), *each) for each in [*figures, ("failed", 1.0)]]).failed


STUB_WORKER = """
import sys, time
from bench import worker, workload

class Stub(workload.Workload):
    def ours(self): return 1.0
    def peer(self): return 2.0
    def hangs(self): time.sleep(600)
    def raises(self): raise ValueError("no")

worker.workload_class = lambda name: Stub
worker.main(*sys.argv[1:])
"""


@pytest.mark.unsanitized
def test_a_peer_that_hangs_or_fails_has_no_ratio_and_the_other_rows_go_on(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(runner, "WORKER", [sys.executable, "-c", STUB_WORKER])
    rows = [row(f"stub.{other}", other=other) for other in ("hangs", "raises", "peer")]
    hung, failed, fine = runner.run(rows, str(tmp_path), deadline_s=5)
    assert (hung.ours, hung.other, hung.cost) == (1, "hung: ended after 5 s", None)
    assert (failed.ours, failed.other, failed.met) == (1, "failed: ValueError('no')", None)
    assert fine.cost == 0.5


def test_publishing_leads_with_the_whole_programs_and_keeps_the_rest_of_the_page(monkeypatch, tmp_path):
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    page = Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path))
    before = page.read_text()
    slowed = "small.append.numpy.paced"
    results = [
        Result(each, 9.0 if each.name == slowed else 1.0, 2.0 if each.other else None) for each in ROWS
    ]
    publish.publish("a machine", 3, results)
    after = page.read_text()
    publish.publish("a machine", 3, results)
    assert page.read_text() == after

    head, _, rest = after.partition("## Results\n")
    tables, _, tail = rest.partition("\n## ")
    assert before.startswith(head) and before.endswith(tail)
    assert tables.split("### ")[1].startswith("Whole programs")
    (paced,) = tables.split("### ")[-1].strip().splitlines()[4:]
    assert paced.startswith("| small: append 1 | NumPy |")
    assert (tmp_path / "speed.svg").read_text().count("<rect x=") == len(publish.BARS)
    assert publish.BARS[0][0].startswith("program.")
