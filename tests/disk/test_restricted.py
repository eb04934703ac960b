"""The disk tests again, without what root on a bare machine has."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

DISK_TESTS = [
    "supervisor/test_checkpoints.py",
    "supervisor/test_checkpoint_faults.py",
    "disk/test_damage.py",
    "replay/test_spill.py",
    "disk/test_power_cut.py",
]


@pytest.mark.unsanitized
@pytest.mark.timeout(600)
@pytest.mark.parametrize("how", ["ordinary-user", "no-io_uring"])
def test_the_disk_tests_pass(how):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o777)
        options = ["-q", "-p", "no:cacheprovider", f"--restricted={how}", f"--basetemp={scratch}/tests"]
        result = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *DISK_TESTS],
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr
