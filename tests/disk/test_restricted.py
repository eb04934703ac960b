"""The disk tests again, without what root on a bare machine has."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

USUAL_TESTS = ["supervisor/test_checkpoints.py", "replay/test_spill.py"]
FAULT_TESTS = ["supervisor/test_checkpoint_faults.py", "disk/test_damage.py", "disk/test_power_cut.py"]


@pytest.mark.unsanitized
@pytest.mark.timeout(600)
@pytest.mark.parametrize("how", ["ordinary-user", "no-io_uring"])
@pytest.mark.parametrize(
    "files", [USUAL_TESTS, pytest.param(FAULT_TESTS, marks=pytest.mark.long)], ids=["usual", "faults"]
)
def test_the_disk_tests_pass(how, files):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o777)
        options = ["-q", "-p", "no:cacheprovider", f"--restricted={how}", f"--basetemp={scratch}/tests"]
        result = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *files],
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr
