"""Mooncake's calls on values that are tensors. Those without tensor parallelism take any tree."""

from collections.abc import Sequence
from typing import Any

from .. import _core
from .._common import encode
from .._errors import SchemaError
from ._client import Client, code, for_each, or_code


def _shard_key(key: str, rank: int, size: int) -> str:
    return key if size <= 1 else f"{key}_tp_{rank}"


class TensorCalls(Client):
    """The calls that store and fetch tensors."""

    def put_tensor(self, key: str, tensor: Any, config: Any = None) -> int:
        """Stores a tensor, or any tree, under a key, unless the key has a value. Returns 0 or a code."""
        return code(lambda: self._store(key, tensor, config, False))

    def upsert_tensor(self, key: str, tensor: Any, config: Any = None) -> int:
        """Stores a tensor, or any tree, in place of any value that the key has. Returns 0 or a code."""
        return code(lambda: self._store(key, tensor, config, True))

    pub_tensor, upsert_pub_tensor = put_tensor, upsert_tensor

    def batch_put_tensor(
        self, keys: Sequence[str], tensors_list: Sequence[Any], config: Any = None
    ) -> list[int]:
        """Calls `put_tensor` for each key, and returns the results."""
        return for_each(self.put_tensor, keys, tensors_list, config=config)

    def batch_upsert_tensor(
        self, keys: Sequence[str], tensors_list: Sequence[Any], config: Any = None
    ) -> list[int]:
        """Calls `upsert_tensor` for each key, and returns the results."""
        return for_each(self.upsert_tensor, keys, tensors_list, config=config)

    batch_pub_tensor, batch_upsert_pub_tensor = batch_put_tensor, batch_upsert_tensor

    def get_tensor(self, key: str) -> Any:
        """Returns a copy of a key's tensor or tree, or None if the key is missing or after an error."""
        _core.import_torch()
        found = or_code(lambda: [_core.job_get(self.job._capsule, encode(key, "a key"), None, True, 0)])
        return found[0] if isinstance(found, list) else None

    def batch_get_tensor(self, keys: Sequence[str]) -> list[Any]:
        """Returns the result of `get_tensor` for each key."""
        return [self.get_tensor(key) for key in keys]

    def pub_tensor_with_tp(
        self,
        key: str,
        tensor: Any,
        config: Any = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> int:
        """Cuts a whole tensor into `tp_size` equal shards, and stores them all, whichever rank calls."""

        def store() -> None:
            if tp_size > 1 and (
                not 0 <= split_dim < getattr(tensor, "ndim", 0) or tensor.shape[split_dim] % tp_size
            ):
                raise SchemaError(
                    f'the tensor for key "{key}" has no axis {split_dim} that divides by {tp_size}'
                )
            for rank, shard in enumerate(tensor.chunk(tp_size, split_dim) if tp_size > 1 else [tensor]):
                self._store(_shard_key(key, rank, tp_size), shard, config, False)

        return code(store)

    def put_tensor_with_tp(
        self, key: str, tensor: Any, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> int:
        """Does what `pub_tensor_with_tp` does."""
        return self.pub_tensor_with_tp(key, tensor, None, tp_rank, tp_size, split_dim)

    def batch_pub_tensor_with_tp(
        self,
        base_keys: Sequence[str],
        tensors_list: Sequence[Any],
        config: Any = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        """Calls `pub_tensor_with_tp` for each key, and returns the results."""
        return for_each(
            self.pub_tensor_with_tp,
            base_keys,
            tensors_list,
            config=config,
            tp_size=tp_size,
            split_dim=split_dim,
        )

    def batch_put_tensor_with_tp(
        self,
        base_keys: Sequence[str],
        tensors_list: Sequence[Any],
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        """Calls `put_tensor_with_tp` for each key, and returns the results."""
        return self.batch_pub_tensor_with_tp(base_keys, tensors_list, None, tp_rank, tp_size, split_dim)

    def get_tensor_with_tp(self, key: str, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0) -> Any:
        """Returns one rank's shard, as it was cut when it was stored, or None."""
        return self.get_tensor(_shard_key(key, tp_rank, tp_size))

    def batch_get_tensor_with_tp(
        self, base_keys: Sequence[str], tp_rank: int = 0, tp_size: int = 1
    ) -> list[Any]:
        """Returns the result of `get_tensor_with_tp` for each key."""
        return [self.get_tensor_with_tp(key, tp_rank, tp_size) for key in base_keys]
