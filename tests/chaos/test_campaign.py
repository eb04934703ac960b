"""Short runs of `make chaos` and `make soak`."""

import os
import subprocess
import sys

import pytest
from processes import BUILD, ROOT

pytestmark = [pytest.mark.unsanitized, pytest.mark.timeout(400)]


def run(program, *arguments, **variables):
    environment = os.environ | variables | {"PYTHONPATH": f"{BUILD / 'python'}:{ROOT / 'tests/support'}"}
    return subprocess.check_output(
        [sys.executable, ROOT / "tests/chaos" / program, *arguments], env=environment, text=True
    )


def test_the_fault_campaign():
    text = run("campaign.py", "--faults=400", LD_LIBRARY_PATH=str(BUILD / "faults/lib"))
    assert text.startswith("400 faults") and "at a named point" in text


def test_256_clients_leave_nothing_behind():
    assert run("soak.py", "--seconds=12").startswith("256 clients")
