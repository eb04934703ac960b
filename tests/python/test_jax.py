"""Runs jax_cases.py in a process of its own, since JAX starts threads that other tests would fork."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.unsanitized
def test_jax_as_a_framework():
    cases = Path(__file__).with_name("jax_cases.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", cases], check=True)
