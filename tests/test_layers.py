"""Includes and calls point down the list of layers in docs/architecture.md."""

import json
import re
import subprocess
from pathlib import Path

from processes import BUILD, ROOT

# From the bottom up. Folders in one group do not know each other.
LAYERS = "base tensor shm disk,gpu ipc supervisor config collective weights store replay library python tools"
HEIGHT = {folder: height for height, group in enumerate(LAYERS.split()) for folder in group.split(",")}
# Parts of store/, likewise.
STORE_HEIGHT = {"heap": 0, "keyed": 1, "queue": 1}
PUBLIC_HEADER = Path("include/rlshm.h")


def is_server(path):
    return path.parts[0] == "supervisor" or "server" in path.parts


def may_use(user, used):
    """Whether the source file `user` may include the file `used`, or call a function of it."""
    top, other = user.parts[0], used.parts[0]
    if top == other == "store" and user.parts[1] != used.parts[1]:
        is_below = STORE_HEIGHT[used.parts[1]] < STORE_HEIGHT[user.parts[1]]
    else:
        is_below = top == other or HEIGHT[other] < HEIGHT[top]
    return is_below and (not is_server(used) or is_server(user) or user.parts[:2] == ("tools", "cli"))


def sources_in(*folders):
    found = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    return [path.relative_to(ROOT) for path in found if path.suffix in (".c", ".h", ".cu")]


def includes_of(source):
    names = re.findall(r'^#\s*include "(.*)"', (ROOT / source).read_text(), re.MULTILINE)
    return {Path(name) for name in names if name != PUBLIC_HEADER.name}


def symbols_by_source():
    """For each compiled source of a layer, the global symbols that it defines and those that it needs."""
    found = {}
    for unit in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(unit["file"]).relative_to(ROOT)
        if source.parts[0] in HEIGHT:
            compiled = BUILD / re.search(r" -o (\S+)", unit["command"])[1]
            listing = subprocess.check_output(["nm", "--extern-only", "--portability", compiled], text=True)
            symbols = [line.split()[:2] for line in listing.splitlines()]
            needed = {name for name, kind in symbols if kind in "Uw"}
            found[source] = {name for name, _ in symbols} - needed, needed
    return found


def test_includes_point_down():
    pairs = [(source, header) for source in sources_in(*HEIGHT) for header in includes_of(source)]
    assert len(pairs) > 300
    assert [(str(user), str(used)) for user, used in pairs if not may_use(user, used)] == []


def test_calls_point_down():
    symbols = symbols_by_source()
    # The benchmark compiles its C itself.
    built = {path for path in sources_in(*HEIGHT) if not {"cuda", "bench"} & set(path.parts)}
    assert {path for path in built if path.suffix == ".c"} <= set(symbols)
    home = {name: source for source, (defined, _) in symbols.items() for name in defined}
    calls = [(source, name) for source, (_, needed) in symbols.items() for name in needed if name in home]
    assert len(calls) > 1000
    assert [(str(user), name, str(home[name])) for user, name in calls if not may_use(user, home[name])] == []


def test_what_is_above_the_library_uses_its_public_header():
    """The command also starts the supervisor."""
    for source in sources_in("python", "tools", "examples"):
        others = {header.parts[0] for header in includes_of(source)} - {source.parts[0]}
        assert others <= ({"supervisor"} if source.parts[:2] == ("tools", "cli") else set()), source


def test_the_supervisor_names_no_kind():
    text = "".join((ROOT / path).read_text() for path in sources_in(*HEIGHT))
    numbered = set(re.findall(r"^#define (KIND_[A-Z]+) \d", text, re.MULTILINE))
    assert len(numbered) >= 8
    # "store" and "table" are plain words too, as in "fd store" and "hazard table".
    words = r"(?<!hazard[ _])tables?|weights|frames|queues?|shared[ _]trees?|groups?|configs?|keyed|rollouts?"
    named = re.compile(rf"(?<![A-Za-z])({'|'.join(numbered)}|{words})(?![A-Za-z])", re.IGNORECASE)
    for path in sources_in("supervisor"):
        assert named.findall((ROOT / path).read_text()) == [], path
