"""The Pythons and the libraries that the package declares."""

import subprocess
import tomllib

from processes import ROOT


def test_the_oldest_releases_that_are_tested_are_those_that_are_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        each
        for name, listed in project["optional-dependencies"].items()
        if name not in ("jax", "torchrl", "trl", "vllm")
        for each in listed
    ]
    declared = {f"{each.replace('>=', '==')}.0" for each in project["dependencies"] + extras}
    assert declared <= set((ROOT / "tools/requirements-minimum.txt").read_text().splitlines())


def test_a_free_threaded_python_is_told_why_it_cannot_build(tmp_path):
    python = tmp_path / "python3.13t"  # It answers the one question that the build asks first.
    python.write_text('#!/bin/sh\ncase "$2" in *Py_GIL_DISABLED*) echo 1;; *) exit 1;; esac\n')
    python.chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.25)\nproject(user NONE)\nadd_subdirectory({ROOT}/python python)"
    )
    configure = [
        "cmake",
        "-G",
        "Ninja",
        "-S",
        tmp_path,
        "-B",
        tmp_path / "build",
        f"-DPython_EXECUTABLE={python}",
    ]
    result = subprocess.run(configure, capture_output=True, text=True)
    assert result.returncode != 0 and "is a free-threaded Python" in " ".join(result.stderr.split())
