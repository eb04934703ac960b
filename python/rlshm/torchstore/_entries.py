"""The keys of a state dict's entries.

torchstore stores each entry of the state dict `name` under "name/entry", and their paths under
"name/MAPPING". Here the state dict is one value under `name`, so that no reader gets a mix of two, and
"name/MAPPING" holds a mark. The entries' keys are answered from that value, until one entry is changed alone.
The state dict is then stored as torchstore stores it.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import NotFound, SchemaError
from ._stores import Store

_MAPPING = "MAPPING"
_MARK = {"rlshm.torchstore.state_dict": None}
Owners = dict[str, dict[str, Any]]  # the entries of state dicts, by each one's name


def is_mark(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == _MARK.keys()


def _entries_of(store: Store, name: str) -> dict[str, Any]:
    """Returns views by key of the entries of the state dict that is stored whole under `name`, if any."""
    with contextlib.suppress(NotFound):
        if is_mark(store.job.view(f"{name}/{_MAPPING}")) and isinstance(whole := store.view(name), Mapping):
            from torch.distributed.checkpoint._nested_dict import flatten_state_dict

            flat, paths = flatten_state_dict(whole)
            return {f"{name}/{entry}": value for entry, value in (flat | {_MAPPING: paths}).items()}
    return {}


def _possible_owners(key: str) -> list[str]:
    return [key[:at] for at in range(1, len(key)) if key[at] == "/"] if "/" in key else []


def view(store: Store, key: str) -> Any:
    """Returns a view of a key's value, or of an entry. Raises NotFound."""
    with contextlib.suppress(NotFound):
        if not is_mark(value := store.view(key)):
            return value
    for name in _possible_owners(key):
        if key in (entries := _entries_of(store, name)):
            return entries[key]
    if is_mark(value := store.view(key)):  # The entry may just have got a key of its own.
        raise NotFound(f'there is no key "{key}"')
    return value


def view_state_dict(store: Store, name: str) -> Any:
    with contextlib.suppress(NotFound):
        return store.view(name)
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    paths = view(store, f"{name}/{_MAPPING}")
    return unflatten_state_dict({entry: store.view(f"{name}/{entry}") for entry in paths}, paths)


def mark_state_dict(store: Store, name: str) -> None:
    """Gives the entries of the state dict under `name` their keys, in place of any separate values."""
    try:
        if is_mark(store.job.view(f"{name}/{_MAPPING}")):
            return
    except NotFound:
        pass
    store.job.put(f"{name}/{_MAPPING}", _MARK)
    if separate := set(store.job.keys(f"{name}/")) - {f"{name}/{_MAPPING}"}:
        for key in separate & _entries_of(store, name).keys():
            with contextlib.suppress(NotFound):
                store.delete(key)


def unmark(store: Store, name: str) -> None:
    key = f"{name}/{_MAPPING}"
    try:
        if key in store.job and is_mark(store.job.view(key)):
            store.job.delete(key)
    except (NotFound, SchemaError):  # A name can be too long to have a mark.
        pass


def owners_of(store: Store, keys: Iterable[str]) -> Owners:
    """Returns the state dicts that are stored whole and have an entry among `keys`."""
    wanted = set(keys)
    names = {name for key in wanted for name in _possible_owners(key)}
    return {name: entries for name in names if wanted & (entries := _entries_of(store, name)).keys()}


def release(store: Store, keys: Iterable[str], owners: Owners | None = None) -> set[str]:
    """Removes the entries among `keys` from their state dicts, whose other entries get keys of their own.

    Returns the keys that were entries. `owners` is what `owners_of` gave before those keys were written.
    """
    wanted, removed = set(keys), set[str]()
    for name, entries in (owners or owners_of(store, wanted)).items():
        for key, value in entries.items():
            if key not in wanted:
                store.put_whole(key, value)
        unmark(store, name)
        with contextlib.suppress(NotFound):
            store.delete(name)
        removed |= wanted & entries.keys()
    return removed


def all_keys(store: Store) -> set[str]:
    keys = set(store.job.keys())
    for name in [key.removesuffix(f"/{_MAPPING}") for key in keys if key.endswith(f"/{_MAPPING}")]:
        if entries := _entries_of(store, name):
            keys = keys - {name} | entries.keys()
    return keys
