"""The package's modules import each other in one direction only."""

import ast
import graphlib
import re

import pytest
from processes import ROOT

PYTHON = ROOT / "python"


def module_name(path):
    return ".".join(path.relative_to(PYTHON).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path for path in (PYTHON / "rlshm").rglob("*.py")}
MODULES = {*SOURCES, "rlshm._core"}


def imports_in(source, package):
    """The modules of rlshm that `source` imports at any depth. Relative names start from `package`."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else None
            parent = ".".join(filter(None, [start, node.module]))
            # `from a import b` needs the module a.b if there is one, and otherwise a name that a defines.
            children = {f"{parent}.{alias.name}" for alias in node.names}
            found |= {child if child in MODULES else parent for child in children}
    return found & MODULES


def import_graph():
    graph = {
        name: imports_in(path.read_text(), module_name(path.with_name("__init__.py")))
        for name, path in SOURCES.items()
    }
    extension = "".join(path.read_text() for path in (PYTHON / "binding").glob("*.c"))
    return graph | {"rlshm._core": set(re.findall(r'PyImport_ImportModule\("(rlshm[\w.]*)"\)', extension))}


def test_there_is_no_import_cycle():
    graph = import_graph()
    assert "rlshm._convert" in graph["rlshm._core"] and "rlshm._core" in graph["rlshm._table"]
    graphlib.TopologicalSorter(graph).prepare()  # A CycleError names the cycle.


@pytest.mark.parametrize(
    ("source", "package", "imported"),
    [
        ("class A:\n def f(self):\n  from ._job import open", "rlshm", {"rlshm._job"}),
        ("if TYPE_CHECKING:\n import numpy, rlshm._table", "rlshm", {"rlshm._table"}),
        ("from . import _core, Table", "rlshm", {"rlshm._core", "rlshm"}),
        ("from .. import _job", "rlshm.torchrl", {"rlshm._job"}),
        ("from ._sampler import TableSampler", "rlshm.torchrl", {"rlshm.torchrl._sampler"}),
        ("from rlshm._errors import Error", "rlshm.torchrl", {"rlshm._errors"}),
    ],
)
def test_every_form_of_import_is_seen(source, package, imported):
    assert imports_in(source, package) == imported


def test_no_import_is_hidden_from_the_graph():
    hidden = re.compile(r"""importlib|__import__|sys\.modules(\[|\.get\()(?!["'](?!rlshm))""")
    assert [name for name, path in SOURCES.items() if hidden.search(path.read_text())] == []
