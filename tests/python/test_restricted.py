"""The disk tests again, without what root on a bare machine has."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

DISK_TESTS = [
    "test_checkpoints.py",
    "test_checkpoint_faults.py",
    "test_damage.py",
    "test_spill.py",
    "test_power_cut.py",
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
            cwd=Path(__file__).parent,
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr
