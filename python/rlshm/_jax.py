"""Results as JAX arrays.

Every result is first a NumPy array, which JAX copies or keeps a reference to. rlshm uses an array's memory
again only once nothing refers to it, so no JAX array ever changes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ._errors import Error, SchemaError
from ._results import HOST_LABELS, Batch, LabelledList, LabelledTuple, View, labels_of, with_labels

# From this size on, it is cheaper to let the CPU backend adopt an array's memory than to have it copied.
_ADOPTED_BYTES = 512 << 10


def _labels_in_tree(result: Any) -> dict[str, Any]:
    """Ids and sources are no part of a pytree: they have 64 bits, which `jit` would silently cut to 32."""
    return {name: label for name, label in labels_of(result).items() if name not in HOST_LABELS}


def _register(jax: Any, cls: Any) -> None:
    is_dict, keys = issubclass(cls, dict), jax.tree_util

    def flatten(result: Any) -> tuple[list[Any], tuple[Any, ...]]:
        labels = _labels_in_tree(result)
        entries = result.values() if is_dict else result
        return [*entries, *labels.values()], (tuple(result) if is_dict else len(result), tuple(labels))

    def flatten_with_keys(result: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, (entries, labels) = flatten(result)
        own = map(keys.DictKey, entries) if is_dict else map(keys.SequenceKey, range(entries))
        return list(zip([*own, *map(keys.GetAttrKey, labels)], children, strict=True)), (entries, labels)

    def unflatten(static: tuple[Any, ...], children: Any) -> Any:
        entries, labels = static
        count = len(children) - len(labels)
        result = cls(zip(entries, children, strict=False) if is_dict else children[:count])
        return with_labels(result, dict(zip(labels, children[count:], strict=True)))

    keys.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


@functools.cache
def import_jax() -> Any:
    """Imports JAX, and makes the containers of results pytree nodes."""
    try:
        import jax
    except ImportError:
        raise Error('framework="jax" needs JAX: pip install "rlshm[jax]"') from None
    for cls in (Batch, View, LabelledList, LabelledTuple):
        _register(jax, cls)
    return jax


@functools.cache
def _copier() -> Callable[..., Any]:
    """A compiled identity takes many small arrays in one dispatch, at a quarter of `device_put`'s cost."""
    copier: Callable[..., Any] = sys.modules["jax"].jit(lambda *arrays: arrays)
    return copier


def narrowing(dtype: Any) -> str | None:
    """Returns the end of an error's sentence if JAX would cut this type to 32 bits."""
    if dtype.itemsize < 8 or sys.modules["jax"].config.jax_enable_x64:
        return None
    return (
        f"is {dtype}, which JAX would cut to 32 bits: store it as {dtype.name.replace('64', '32')} "
        "(a Python number has 64 bits), or turn on jax_enable_x64"
    )


def jax_array(array: Any) -> Any:
    """Converts one NumPy array. The text of a SchemaError is the end of a sentence."""
    if problem := narrowing(array.dtype):
        raise SchemaError(problem)
    return sys.modules["jax"].device_put(array)


def jax_numbers(array: Any) -> Any:
    """Converts an array of Python numbers, which have no type of their own, to JAX's default types."""
    jax = sys.modules["jax"]
    default = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    return jax_array(default if array.dtype.kind == "f" or np.array_equal(default, array) else array)


def jax_arrays(arrays: list[Any], has_steady_shapes: bool) -> list[Any]:
    """Converts NumPy arrays whose types JAX has. The fast way is compiled anew for each list of shapes."""
    small = [array for array in arrays if array.nbytes < _ADOPTED_BYTES] if has_steady_shapes else []
    if len(small) == len(arrays):
        return list(_copier()(*small))
    device_put = sys.modules["jax"].device_put
    if not small:
        return list(device_put(arrays))
    copied = iter(_copier()(*small))
    adopted = iter(device_put([array for array in arrays if array.nbytes >= _ADOPTED_BYTES]))
    return [next(copied if array.nbytes < _ADOPTED_BYTES else adopted) for array in arrays]


def jax_device(device: Any) -> Any:
    """Returns JAX's device for "cpu", "cuda:1" or an ordinal. A device or a sharding is returned as it is."""
    jax = sys.modules["jax"]
    if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    backend, _, ordinal = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    try:
        return jax.local_devices(backend=backend)[int(ordinal or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise SchemaError(f"device={device!r} is not one of JAX's devices") from None
