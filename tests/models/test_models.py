"""The Spin models hold, and each fails without any one of its safeguards."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parent

pytestmark = pytest.mark.timeout(600)


def search(model, where, *definitions):
    shutil.copytree(MODELS, where, dirs_exist_ok=True)
    for step in (
        ["spin", *definitions, "-a", f"{model}.pml"],
        ["cc", "-O1", "-w", "-DSAFETY", "pan.c", "-o", "pan"],
    ):
        subprocess.run(step, cwd=where, check=True)
    return subprocess.run(["./pan", "-w22"], cwd=where, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("model", ["table", "cut", "pin", "cells", "lookup"])
def test_the_protocol_holds_in_every_interleaving(tmp_path, model):
    found = search(model, tmp_path)
    assert "errors: 0" in found and "not completed" not in found and "too small" not in found, found
    assert int(re.search(r"(\d+) states, stored", found)[1]) > 10_000


@pytest.mark.parametrize(
    ("model", "safeguard"),
    [
        *[("table", each) for each in ("RECHECK", "HAZARD", "HELD_CHECK")],
        *[("cut", each) for each in ("HOLD_CHECK", "CLOSED_CHECK", "REVOCATION")],
        *[("pin", each) for each in ("RECHECK", "HAZARD_TABLES", "RECOVERY")],
        *[("cells", each) for each in ("RECHECK", "COUNT", "HELP")],
        *[("lookup", each) for each in ("GENERATION", "HEAD", "PIN", "RECHECK")],
    ],
)
def test_it_fails_without_a_safeguard(tmp_path, model, safeguard):
    assert "assertion violated" in search(model, tmp_path, f"-DWITHOUT_{safeguard}")
