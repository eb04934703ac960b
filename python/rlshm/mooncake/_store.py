"""Mooncake's store client, and the calls of it that are refused."""

import re
from typing import NoReturn

from .._errors import SchemaError
from ._bytes import ByteCalls
from ._tensors import TensorCalls

# The names of Mooncake's other calls, by what to do instead.
_REFUSED = {
    r"with_parallelism": "weights.publish() and pull() take shards of any layout",
    r"tensor.*_(from|into)": "job.view() and job.get(into=) avoid the copy of a tensor",
    r"multi_buffer|_ranges|_session_|with_metadata": "put_parts() and get_into() move whole values",
    r"safetensor": "save the result of get_tensor() with the safetensors package",
    r"segment|replica|_task|offload|mem_pool|init_all": "one machine has no segments or replicas to manage",
}


class _Refused(SchemaError, AttributeError):
    """As an AttributeError, this lets hasattr() tell which calls there are."""


class MooncakeDistributedStore(ByteCalls, TensorCalls):
    """A replacement for Mooncake's store client, which keeps its values in a job.

    `job` is a Job or a job's name. As in Mooncake, a call that fails returns a negative code, and logs the
    reason. A call of Mooncake's that this class lacks raises a SchemaError that says what to use.
    """

    def __getattr__(self, name: str) -> NoReturn:
        for pattern, way_out in _REFUSED.items():
            if re.search(pattern, name) and not name.startswith("_"):
                raise _Refused(f"{name}() is refused: {way_out}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
