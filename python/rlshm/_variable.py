"""Fields of variable length: text, bytes and ragged arrays. The extension calls these functions."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import SchemaError
from ._named import is_named_tuple, sequence_like
from ._results import Texts, as_batch, labels_of, map_tree, with_labels

_MAX_DEPTH = 32  # RLSHM_MAX_DEPTH


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _as_array(value: Any) -> Any:
    try:
        array = np.asarray(value.detach().cpu() if _is_tensor(value) else value)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"is ragged, and this value is no array: {error}") from None
    if array.dtype.kind in "OUS":
        raise SchemaError(f"is ragged, and this {type(value).__name__} is no array of numbers")
    return array


def conform(value: Any, dtype: str, rest: list[int]) -> Any:
    """Returns one value of a ragged field as a dense array on the host, of the field's type."""
    if _is_tensor(value) and str(value.dtype) == f"torch.{dtype}":
        given = converted = value.detach().cpu().contiguous()
    else:
        given = _as_array(value)
        given = given.reshape(0, *rest) if given.shape == (0,) else given
        # As for any field, an integer must fit, and nothing turns a real number into one.
        with np.errstate(invalid="ignore", over="ignore"):
            converted = given.astype(dtype, order="C")
        is_integer = converted.dtype.kind in "biu"
        if (
            is_integer
            and given.size
            and (given.dtype.kind not in "biu" or not np.array_equal(converted, given))
        ):
            raise SchemaError(f"is {dtype}, and a value given as {given.dtype} does not fit it")
    if given.ndim == 0 or list(given.shape[1:]) != rest:
        wanted = ", ".join(["any", *map(str, rest)])
        raise SchemaError(f"is {dtype}[{wanted}], but this row has the shape {list(given.shape)}")
    return converted


def _values(leaf: Any, lead_ndim: int) -> tuple[list[int], list[Any]]:
    """Returns the leading axes of nested lists or an array, and the values under them."""
    shape, values = list[int](), [leaf]
    while len(shape) < lead_ndim and values and all(map(_has_entries, values)):
        shape.append(len(values[0]))
        values = [each for row in values for each in row]
    return shape, values


def _has_entries(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _ragged_example(path: str, leaf: Any, lead_ndim: int) -> Any:
    shape, values = _values(leaf, lead_ndim)
    # An empty list has no type.
    value = next((each for each in values if not isinstance(each, list | tuple) or each), None)
    if value is None or len(shape) < lead_ndim:
        raise SchemaError(f"field {path} is ragged, and these rows do not show its type: give like=")
    try:
        array: Any = value if _is_tensor(value) else _as_array(value)
    except SchemaError as error:
        raise SchemaError(f"field {path} {error}") from None
    if array.ndim == 0:
        raise SchemaError(f"field {path} is in ragged=, so it needs an axis")
    empty = (*shape, 0, *array.shape[1:])
    return array.new_empty(empty) if _is_tensor(array) else np.empty(empty, array.dtype)


def _text_example(leaf: Any, lead_ndim: int) -> str | bytes | None:
    is_array_of_texts = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUST"
    if not (isinstance(leaf, str | bytes | list) or is_array_of_texts):
        return None
    shape, values = _values(leaf, lead_ndim)
    first = values[0] if values and len(shape) == lead_ndim else None
    return "" if isinstance(first, str) else b"" if isinstance(first, bytes) else None


def with_examples(
    rows: Any, lead_ndim: int, ragged: list[str] | None, path: str = "", above: tuple[int, ...] = ()
) -> Any:
    """Returns a table's first rows, with an empty value in place of each variable field."""
    if id(rows) in above or len(above) > _MAX_DEPTH:  # The extension refuses such a tree.
        return rows
    is_mapping = isinstance(rows, Mapping) or (hasattr(rows, "items") and hasattr(rows, "batch_size"))
    is_ragged = any(f"{path}.".startswith(f"{branch}.") for branch in ragged or ())
    if is_ragged and not is_mapping and not is_named_tuple(rows):
        return _ragged_example(path, rows, lead_ndim)
    if path and (text := _text_example(rows, lead_ndim)) is not None:
        return text
    if is_mapping:
        keys = list(rows.keys())
        entries = [rows[key] for key in keys]
    elif isinstance(rows, tuple) or (isinstance(rows, list) and lead_ndim == 0):
        keys, entries = list(getattr(rows, "_fields", range(len(rows)))), list(rows)
    else:
        return rows
    prefix = f"{path}." if path else ""
    made = [
        with_examples(each, lead_ndim, ragged, f"{prefix}{key}", (*above, id(rows)))
        for key, each in zip(keys, entries, strict=True)
    ]
    if all(new is old for new, old in zip(made, entries, strict=True)):
        return rows
    return dict(zip(keys, made, strict=True)) if is_mapping else sequence_like(rows, made)


def with_values(batch: Any, found: dict[int, tuple[str, Any]], device: int) -> Any:
    """Puts variable fields into a batch. `found` has, by number, the path and texts or (array, lengths)."""
    numbers, lead, lengths = itertools.count(), tuple(batch.ids.shape), {}

    def replace(leaf: Any) -> Any:
        path, made = found.get(next(numbers), ("", None))
        if isinstance(made, tuple):
            array, lengths[path] = made if not device else (each.to(f"cuda:{device - 1}") for each in made)
            return array
        if made is None or not lead:
            return made[0] if made else leaf
        return Texts(
            made if len(lead) == 1 else (made[at : at + lead[1]] for at in range(0, len(made), lead[1] or 1))
        )

    return with_labels(as_batch(map_tree(replace, batch)), labels_of(batch) | {"lengths": lengths})
