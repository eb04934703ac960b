"""Short ways through `sample` and `extend`, for a buffer that does nothing to its rows.

Copying a small batch takes a few microseconds, and the general ways take several times that to find that
no option applies. Each shortcut returns None, having changed nothing, unless it gives the same result.
"""

from typing import Any

from ._saving import SavedBuffer


def unchanged(data: Any) -> Any:
    """The `collate_fn` of a buffer that was given none."""
    return data


class ShortcutBuffer(SavedBuffer):
    """The part of a buffer that writes and draws plain rows."""

    _sample_call_count_value: int
    _sampled_item_count_value: int

    def _extend_plainly(self, data: Any) -> Any:
        """Does what `extend` would, and returns the index, or returns None."""
        if not self._initialized or self._dim_extend or len(self._transform):
            return None
        if (ids := self._writer.write_plainly(data)) is None:
            return None
        index = self._storage.index_of(ids)
        if not data.is_locked:
            data._set_str("index", index, inplace=False, validated=data.device is None)
        return index

    def _sample_plainly(self, size: int | None, timeout: float | None, waits: bool) -> Any:
        """Does what `sample` would, and returns the batch and its info, or returns None."""
        if size is None:
            size = self._batch_size
        elif self._batch_size is not None and size != self._batch_size:
            return None  # TorchRL warns of this.
        if (
            type(size) is not int
            or not self._initialized
            or self._service_shutdown
            or self._prefetch
            or self._pin_memory
            or self._sample_dependency is not None
            or self._sample_unit is not None
            or self._collate_fn is not unchanged
            or len(self._transform)
            or self._writer.tracks_generations
            or type(self._sample_call_count_value) is not int
        ):
            return None
        if (drawn := self._sampler.draw_plainly(size, timeout, waits)) is not None:
            # No thread can come between the read and the write of either count, since neither makes a call.
            self._sample_call_count_value += 1
            self._sampled_item_count_value += size
        return drawn
