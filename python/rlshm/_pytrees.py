"""JAX's values on their way in: arrays, random keys, and the classes that are registered as pytree nodes.

Nothing here imports JAX, since a value can be JAX's only if the program has. The text of a SchemaError is the
end of a sentence, as in `_convert`.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._errors import SchemaError

# The attribute that has the name, in each of JAX's kinds of key.
_KEY_ATTRIBUTES = ("key", "name", "idx")


def is_jax_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_random_key(array: Any) -> bool:
    """Returns whether a JAX array, or a description of one, is what `jax.random.key` makes."""
    jax = sys.modules["jax"]
    return not isinstance(array.dtype, np.dtype) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def readable(array: Any) -> Any:
    """Returns a JAX array as one that DLPack can export, or else as a NumPy array."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise SchemaError("is being traced, and has no value yet: call rlshm outside of jit, grad and vmap")
    if array.is_deleted():
        raise SchemaError("has been deleted, or donated to a computation")
    array = jax.random.key_data(array) if is_random_key(array) else array
    if not array.is_fully_addressable and not array.is_fully_replicated:
        raise SchemaError("has shards in other processes: gather it first")
    devices = array.sharding.device_set
    return (
        array if len(devices) == 1 and next(iter(devices)).platform in ("cpu", "gpu") else np.asarray(array)
    )


def node_entries(node: Any) -> dict[Any, Any] | None:
    """Returns the children of a pytree node by their names, and None for anything else."""
    jax = sys.modules.get("jax")
    if jax is None or node is None or not jax.tree_util.is_tree_node(type(node)):
        return None
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    entries = {
        next((getattr(key, name) for name in _KEY_ATTRIBUTES if hasattr(key, name)), key): child
        for (key,), child in children
    }
    if len(entries) < len(children):
        raise SchemaError(f"is a {type(node).__name__} in which two children have one name")
    return entries


def node_like(node: Any, children: Iterable[Any]) -> Any:
    """Returns a node with the class and the static data of `node`, and other children."""
    structure = sys.modules["jax"].tree.structure(node, is_leaf=lambda each: each is not node)
    return structure.unflatten(children)
