"""What a version has, as read without its data. That touches no GPU."""

from typing import Any, NamedTuple


def describes_array(value: Any) -> bool:
    """Whether a node of an outline is (an array's type, its shape, whether it is on the host)."""
    return type(value) is tuple and tuple(map(type, value)) == (str, tuple, bool)


class StoredLayout(NamedTuple):
    """A version that is one dict of arrays. The version is held as long as `holder` lives."""

    version: int
    arrays: dict[str, tuple[str, tuple[int, ...], bool]]
    """Each array's description. Empty for any other version."""
    holder: object


class Outline(NamedTuple):
    """Any version. The version is held as long as `holder` lives."""

    version: int
    tree: Any
    """The version's tree, with a description in place of each array."""
    holder: object

    @property
    def entries(self) -> dict[Any, Any]:
        return self.tree if isinstance(self.tree, dict) else {}

    def layout(self) -> StoredLayout:
        is_flat = all(isinstance(key, str) and describes_array(each) for key, each in self.entries.items())
        return StoredLayout(self.version, self.entries if is_flat else {}, self.holder)
