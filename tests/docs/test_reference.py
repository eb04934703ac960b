"""The generated references have every public name."""

import importlib
import pkgutil
import re

import pytest
from processes import ROOT, output

import rlshm

pytestmark = pytest.mark.unsanitized

HEADER = ROOT / "include" / "rlshm.h"


@pytest.fixture
def hooks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "docs")
    return importlib.import_module("hooks")


def site_page(hooks, name):
    return hooks.complete_page((ROOT / "docs" / name).read_text(), name)


def test_the_c_reference_has_every_function_type_and_macro(hooks, tmp_path):
    # The compiler lists the functions, so that this test does not share the parser's mistakes.
    output("gcc", "-fsyntax-only", "-aux-info", tmp_path / "declared", "-x", "c", HEADER)
    functions = set(re.findall(r"\b(rlshm_\w+) \(", (tmp_path / "declared").read_text()))
    code = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    types = set(re.findall(r"\brlshm_\w+", code)) - functions
    assert len(functions) > 100 and len(types) > 30

    page = site_page(hooks, "c-reference.md")
    assert set(re.findall(r"^### `(rlshm_\w+)`", page, re.MULTILINE)) == functions | types
    macro = re.compile(r"^#define (\w+)", re.MULTILINE)
    assert set(macro.findall(page)) == set(macro.findall(code)) - {"RLSHM_H"}


def test_each_c_declaration_has_a_comment_of_its_own(hooks):
    entries = hooks.c_reference.entries(HEADER.read_text())
    assert [entry.names for entry in entries if not entry.comment] == []


def test_the_python_reference_has_every_public_name(hooks):
    modules = [each.name for each in pkgutil.iter_modules(rlshm.__path__) if not each.name.startswith("_")]
    assert {"distributed", "mooncake", "sb3", "torchrl", "torchstore"} <= set(modules)
    public = set()
    for module in ["rlshm", *(f"rlshm.{name}" for name in modules)]:
        if module == "rlshm.vllm":  # It imports vLLM, which has an environment of its own.
            names = hooks.exported_names(ROOT / "python" / "rlshm" / "vllm.py")
        else:
            names = importlib.import_module(module).__all__
        public |= {module, *(f"{module}.{name}" for name in names)}
    assert set(re.findall(r"^::: (\S+)", site_page(hooks, "python-reference.md"), re.MULTILINE)) == public
