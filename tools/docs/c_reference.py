"""Turns include/rlshm.h into Markdown.

The parser knows the header's habits, and is no C parser. A comment at the left margin describes the
declaration on the next line, and `/* ---- Title ---- */` starts a section.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# One optional comment, and then a run of macros or one declaration.
BLOCK = re.compile(
    r"""^(?:/\*(?P<comment>(?:(?!\*/).)*)\*/\n)?
        (?P<code>
            (?:\#define\ RLSHM_(?!H\n)(?:\\\n|[^\n])*\n)+
          | typedef\ \w+\ \{\n.*?^\}\ \w+;\n
          | (?!extern)[a-z][^;]*;\n
        )?""",
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)
SECTION = re.compile(r"---- (.*) ----")


@dataclass
class Entry:
    """A declaration with its comment, or a comment that stands alone and has no names."""

    names: list[str]
    comment: str
    code: str


def _declared_names(code: str) -> list[str]:
    if code.startswith("#define"):
        return re.findall(r"^#define (\w+)", code, re.MULTILINE)
    return re.findall(r"(\w+);\n\Z" if code.startswith("typedef") else r"(\w+)\(", code)[:1]


def entries(header: str) -> Iterator[Entry]:
    for block in BLOCK.finditer(header):
        comment = re.sub(r"^ \* ?", "", block["comment"] or "", flags=re.MULTILINE).strip()
        code = block["code"] or ""
        if comment or code:
            yield Entry(_declared_names(code), comment, code)


def _prose(comment: str, documented: set[str]) -> str:
    """Sets C names as code, and links the names that have an entry. Existing code stays as it is."""

    def mark(found: re.Match[str]) -> str:
        name = found["name"]
        if not name:
            return found[0]
        return f"[`{found[0]}`](#{name})" if name in documented else f"`{found[0]}`"

    pattern = r"^    .*|`[^`]*`|(?P<name>\$?\b(?:rlshm|RLSHM)_\w+)(?:\(\w*\))?"
    return re.sub(pattern, mark, comment, flags=re.MULTILINE)


def render(header: str) -> str:
    found = list(entries(header))
    documented = {entry.names[0] for entry in found if entry.names}
    parts = []
    for entry in found:
        prose = _prose(entry.comment, documented)
        if entry.names:
            name = entry.names[0]
            title = f"`{name}`" + (" and others" if len(entry.names) > 1 else "")
            parts += [f"### {title} {{#{name}}}", f"```c\n{entry.code}```", prose]
        else:
            parts.append(SECTION.sub(r"## \1", prose))
    return "\n\n".join(parts) + "\n"
