"""What `save` records beside the arrays of an .npz, so that `load` gives the same rows back.

An outline is the row's tree as JSON, with an array's name for each leaf. It is kept in the archive's comment,
which NumPy ignores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from .._named import is_named_tuple, named_tuple
from ._source import Column
from ._variable import VariableColumn

COMMENT_PREFIX = b"rlshm 1 "
ENDS, PRIORITIES = "rlshm-episode-ends", "rlshm-priorities"
# The options of `Job.table` that say what the rows mean. The loader chooses the others.
SAVED_OPTIONS = ("alpha", "episode_end", "terminated", "truncated", "next_fields")


@dataclass
class Variable:
    """A text, bytes or ragged field, as a leaf of the tree to outline. It has two arrays."""

    kind: str
    path: str
    dtype: str


def without_names(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved options that hold for any choice of fields. The others name fields."""
    return {name: value for name, value in options.items() if name == "alpha"}


def _escaped(key: Any) -> str:
    """Returns a key as one part of a member's name, which no program that unpacks it takes for a path."""
    text = quote(str(key), safe="", errors="surrogatepass")
    return text if text.strip(".") else text.replace(".", "%2E") or "%"


def outline_of(tree: Any, names: list[str], path: str = "") -> dict[str, Any]:
    """Returns a tree's outline, and appends the name of each array to `names`."""

    def below(key: Any, child: Any) -> dict[str, Any]:
        return outline_of(child, names, f"{path}/{_escaped(key)}")

    if isinstance(tree, dict):
        return {"dict": [[key, below(key, child)] for key, child in tree.items()]}
    if is_named_tuple(tree):
        return {"named": [[key, below(key, child)] for key, child in zip(tree._fields, tree, strict=True)]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [below(*each) for each in enumerate(tree)]}
    if isinstance(tree, Variable):
        names += [f"{path[1:]}/values", f"{path[1:]}/lengths"]
        return {"variable": [tree.kind, tree.path, tree.dtype, *names[-2:]]}
    names.append(path[1:] or "arr_0")
    return {"array": [names[-1], tree.dtype.name]}


def tree_of(outline: dict[str, Any], make_leaf: Callable[[str, str], Column]) -> Any:
    """Builds an outline's tree. `make_leaf` gets the name of each array and of its type."""
    ((kind, content),) = outline.items()
    if kind == "array":
        return make_leaf(*content)
    if kind == "variable":
        form, path, dtype, values, lengths = content
        return VariableColumn(form, path, make_leaf(values, dtype), make_leaf(lengths, "int64"))
    if kind in ("dict", "named"):
        entries = {key: tree_of(child, make_leaf) for key, child in content}
        return entries if kind == "dict" else named_tuple(tuple(entries), entries.values())
    return {"list": list, "tuple": tuple}[kind](tree_of(child, make_leaf) for child in content)
