"""Includes point one way, as docs/architecture.md says."""

import re

import pytest
from processes import ROOT

BELOW = {"shm": set(), "disk": {"shm"}, "gpu": {"shm"}, "ipc": {"shm", "disk", "gpu"}}
BELOW |= {"replay": set(BELOW), "store": set(BELOW)}
BELOW |= {"supervisor": set(BELOW), "tools": set(), "python": set(), "examples": set(), "include": set()}
EXCEPTIONS = {
    ("tools/serve.c", "supervisor/serve.h"),
}


def includes_in(folder):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".h", ".cu")]
    assert sources
    for path in sources:
        for header in re.findall(r'^#\s*include "(.*)"', path.read_text(), re.MULTILINE):
            yield str(path.relative_to(ROOT)), header


@pytest.mark.parametrize("folder", BELOW)
def test_a_layer_includes_only_those_below_it(folder):
    allowed = BELOW[folder] | {folder, "rlshm.h"}
    assert {each for each in includes_in(folder) if each[1].split("/")[0] not in allowed} <= EXCEPTIONS


def test_the_supervisor_knows_no_kinds_insides():
    reached = {header for _, header in includes_in("supervisor") if header.startswith(("replay/", "store/"))}
    assert reached == {"replay/owner.h", "store/owner.h"}
