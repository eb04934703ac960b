"""Leases on a queue's rollout groups."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from . import _core
from ._common import FRAMEWORK_CODES, Framework, Openable, as_result
from ._convert import error_text
from ._errors import Error, SchemaError
from ._stacking import Stack


@dataclass(frozen=True, eq=False)
class Rollouts:
    """One complete rollout group, as a `Lease` holds it."""

    name: str
    """The name of the rollout group."""
    samples: list[Any]
    """The group's samples, in the order of their indexes. The list is empty if they were stacked."""
    versions: list[Any]
    """For each sample, the version of the weights that made it, or None if it was put with no version."""
    costs: list[Any]
    """For each sample, the cost that it was put with, or None."""
    indexes: list[int]
    """Each sample's index. Some are missing from a group that was finished early."""


_STACKED_FROM: dict[Framework, Framework] = {"tensordict": "torch", "jax": "numpy"}


class Lease:
    """Rollout groups that one taker holds, and that no other taker gets meanwhile.

    `Queue.take` returns one. A lease is false if no rank has a group, so all ranks leave a loop together.
    """

    groups: list[Rollouts]
    """The leased rollout groups, oldest first."""

    batch: Any
    """With `stack`, all the samples as one tree. Its arrays are [groups, ...] or, if the queue's groups have
    several samples, [groups, samples, ...]. Arrays and lists of numbers are padded with zeros to the longest,
    and other values come as lists."""
    lengths: dict[str, Any]
    """With `stack`, each sample's own length along the first axis, by the path of the array."""
    shapes: dict[str, Any]
    """With `stack`, each sample's own shape, by the path of the array."""
    mask: Any
    """With `stack`, a flag for each sample, which is false where a group that was finished early has none."""

    def __init__(self, capsule: Any, framework: Framework, stacks: bool, has_ranks: bool) -> None:
        self._capsule, self._has_ranks = capsule, has_ranks
        try:
            reads_as: Framework = _STACKED_FROM.get(framework, framework) if stacks else framework
            groups, self._total, size = _core.lease_read(capsule, FRAMEWORK_CODES[reads_as], stacks, None)
            self.groups = [Rollouts(*group) for group in groups]
            if stacks:
                stack = Stack(self.groups, size, framework)
                self.batch, self.mask = stack.batch, stack.mask
                self.lengths, self.shapes = stack.lengths, stack.shapes
            for each in self.groups if stacks or framework == "tensordict" else ():
                each.samples[:] = [] if stacks else [as_result(sample, framework) for sample in each.samples]
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def forward(self, queue: Any, *, add: Iterable[Any] | None = None, timeout: float | None = None) -> None:
        """Puts the leased groups into another queue of the job and acknowledges them here, in one step.

        The samples go as they were put, with their names, versions and costs. `add` has a dict for each
        sample, or a list of such dicts for each group, whose entries are added to the sample's or replace
        them; a nested dict is replaced whole. A durable queue forwards only to a durable one. With ranks,
        every rank calls this. After an error the lease is still open.
        """
        if not isinstance(queue, Openable) or queue._KIND != "queue":
            raise SchemaError(f"forward() takes a queue, not {queue!r}")
        _core.lease_forward(
            self._capsule, queue._capsule, None if add is None else self._for_samples(add), timeout
        )
        self._capsule = None

    def _for_samples(self, add: Iterable[Any]) -> list[Any]:
        added, sizes = (
            [] if isinstance(add, Mapping) else list(add),
            [len(each.indexes) for each in self.groups],
        )
        if [len(each) if isinstance(each, list | tuple) else None for each in added] == sizes:
            added = [each for group in added for each in group]
        if len(added) != sum(sizes) or not all(isinstance(each, Mapping) for each in added):
            raise SchemaError(f"add= needs a dict for each of the lease's {sum(sizes)} samples")
        return added

    def acknowledge(self, *, timeout: float | None = None) -> None:
        """Tells the queue that the leased groups are finished, as a clean exit from `with` does."""
        capsule, self._capsule = self._capsule, None
        _core.lease_finish(capsule, None, timeout)

    def give_back(self, error: object = None, *, timeout: float | None = None) -> None:
        """Returns the leased groups to the queue, which hands them out again.

        The lease counts as a failed attempt only if there is an `error`.
        """
        capsule, self._capsule = self._capsule, None
        if error is None:
            _core.lease_give_back(capsule, timeout)
        else:
            _core.lease_finish(capsule, error_text(error), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._capsule is None:
            return
        if error is None:
            self.acknowledge()
            return
        # The block's own error says more than one from here. After Ctrl-C, no other rank is waited for.
        # A cancelled task is no fault of the groups.
        is_cancelled = isinstance(error, getattr(sys.modules.get("asyncio"), "CancelledError", ()))
        with contextlib.suppress(Error):
            if is_cancelled and not self._has_ranks:
                self.give_back()
                return
            self.give_back(error, timeout=None if isinstance(error, Exception) else 0)

    def __bool__(self) -> bool:
        return self._total > 0

    def __repr__(self) -> str:
        return f"<rlshm.Lease of {[group.name for group in self.groups]}>"
