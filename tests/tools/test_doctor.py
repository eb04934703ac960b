"""`rlshm doctor`, on machines with something wrong."""

import json
import os
import resource

import pytest
from processes import BUILD, ROOT, command
from restricted import refuse_io_uring


def findings(*arguments, **options):
    result = command("doctor", "--json", *arguments, **options)
    found = json.loads(result.stdout)
    assert result.returncode == any(each["verdict"] == "problem" for each in found)
    assert all((each["verdict"] == "ok") == (each["fix"] is None) for each in found)
    return {each["check"]: f"{each['verdict']}: {each['found']}; {each['fix']}" for each in found}


def test_it_checks_each_subject_and_leaves_nothing_behind(boot, state):
    boot()
    before, found = sorted(state.rglob("*")), findings()
    assert {"supervisor", "kernel", "huge pages", "limits", "io_uring", "state disk", "GPUs", "NUMA"} <= set(
        found
    )
    assert found["supervisor"].startswith("ok") and str(state) in found["state disk"]
    assert sorted(state.rglob("*")) == before and "state disk" in command("doctor").stdout


def limit(which, value):
    return lambda: resource.setrlimit(which, (value, value))


@pytest.mark.parametrize(
    ("arguments", "prepare", "check", "verdict", "fix"),
    [
        ([], None, "supervisor", "problem: no supervisor", "rlshm serve"),
        ([], None, "state disk", "advice: not checked", "--state-dir"),
        (["--state-dir", "/dev/shm"], None, "state disk", "problem", "is in memory"),
        (
            ["--state-dir", "/it's absent"],
            None,
            "state disk",
            "problem: cannot write",
            r"-- '/it'\''s absent'",
        ),
        ([], refuse_io_uring, "io_uring", "advice: refused", "io_uring_"),
        ([], limit(resource.RLIMIT_NOFILE, 256), "limits", "advice", "nofile 65536"),
        ([], limit(resource.RLIMIT_FSIZE, 1 << 20), "limits", "problem", "ulimit -f"),
    ],
)
def test_each_finding_has_its_fix(start_service, arguments, prepare, check, verdict, fix):
    found = findings(*arguments, preexec_fn=prepare)[check]
    assert found.startswith(verdict) and fix in found


def test_it_counts_numa_nodes(start_service):
    assert (
        "2 nodes" in findings(env=os.environ | {"HWLOC_XMLFILE": ROOT / "tests/shm/two_sockets.xml"})["NUMA"]
    )


@pytest.mark.skipif(not (BUILD / "doubles").exists(), reason="built without the CUDA toolkit and NCCL")
def test_gpus_and_their_driver(start_service, directory):
    double = os.environ | {"LD_LIBRARY_PATH": f"{BUILD / 'doubles'}:{BUILD / 'lib'}", "FAKE_GPU": directory}
    assert findings(env=double)["GPUs"].startswith("ok: 4, with NCCL")
    assert "unset CUDA_VISIBLE_DEVICES" in findings(env=double | {"CUDA_VISIBLE_DEVICES": ""})["driver"]
    (directory / "old-driver").touch()
    assert "too old" in (found := findings(env=double)["driver"]) and "apt install" in found
