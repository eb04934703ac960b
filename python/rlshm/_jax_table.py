"""Tables whose batches are pytrees of JAX arrays."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._errors import SchemaError
from ._jax import jax_arrays, jax_device, jax_numbers, narrowing
from ._prefetch import Batches
from ._results import HOST_LABELS, labels_of, with_labels
from ._table import Table


def _refuse_narrowing(batch: Any) -> None:
    jax = sys.modules["jax"]
    for path, leaf in jax.tree.leaves_with_path(batch):
        if type(leaf) is np.ndarray and (problem := narrowing(leaf.dtype)):
            raise SchemaError(f"field {jax.tree_util.keystr(path, simple=True, separator='.')} {problem}")


def batch_as_jax(batch: Any, device: Any = None, *, has_steady_size: bool = True) -> Any:
    """Converts a new batch of NumPy arrays. Its ids and sources stay as they are, and so does text."""
    jax = sys.modules["jax"]
    on_host = {name: getattr(batch, name) for name in HOST_LABELS if hasattr(batch, name)}
    if lengths := getattr(batch, "lengths", None):
        batch.lengths = {path: jax_numbers(each) for path, each in lengths.items()}
    # JAX knows a namedtuple by itself, and so does not see its labels.
    labels = labels_of(batch) if hasattr(batch, "_fields") else {}
    for name in on_host:
        labels.pop(name, None)
    leaves, structure = jax.tree_util.tree_flatten((batch, labels) if labels else batch)
    arrays = [leaf for leaf in leaves if type(leaf) is np.ndarray]
    if 8 in [array.itemsize for array in arrays]:
        _refuse_narrowing(batch)
    if device is None:
        converted = iter(jax_arrays(arrays, has_steady_size and not lengths))
    else:
        converted = iter(jax.device_put(arrays, device))
    made = structure.unflatten([next(converted) if type(leaf) is np.ndarray else leaf for leaf in leaves])
    made = with_labels(*made) if labels else made
    return with_labels(made, on_host)


class JaxTable(Table):
    """A `Table` with `framework="jax"`. It draws NumPy arrays, and then hands those to JAX."""

    _device: Any = None
    """Where batches go by default, or None for JAX's own default."""

    def _place(self, device: Any) -> Any:
        return self._device if device is None else jax_device(device)

    def _converted(self, batch: Any, device: Any) -> Any:
        return batch_as_jax(batch, self._place(device), has_steady_size=False)

    def sample(self, *given: Any, out: Any = None, device: Any = None, **options: Any) -> Any:
        place = self._place(device)
        batch = super().sample(*given, out=out, **options)
        return batch_as_jax(batch, place) if out is None else batch

    def sample_slices(self, *given: Any, out: Any = None, device: Any = None, **options: Any) -> Any:
        place = self._place(device)
        batch = super().sample_slices(*given, out=out, **options)
        return batch_as_jax(batch, place) if out is None else batch

    def batches(self, *given: Any, device: Any = None, **options: Any) -> Batches:
        placed = JaxTable(self._capsule, self.framework, self.read_only)
        placed._device = self._place(device)
        return Table.batches(placed, *given, **options)

    def epoch(self, *given: Any, device: Any = None, **options: Any) -> Iterator[Any]:
        place = self._place(device)
        return (batch_as_jax(batch, place) for batch in super().epoch(*given, **options))

    def read(self, *given: Any, **options: Any) -> Any:
        return batch_as_jax(super().read(*given, **options), has_steady_size=False)

    def __getitem__(self, position: int | slice) -> Any:
        return batch_as_jax(super().__getitem__(position), has_steady_size=False)


# `help` shows a method's own signature, and rlshm.aio looks there for a timeout.
for _name in ("sample", "sample_slices", "batches", "epoch", "read"):
    getattr(JaxTable, _name).__wrapped__ = getattr(Table, _name)
