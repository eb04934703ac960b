"""Rank groups."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn, Self, TypeVar

import numpy as np

from . import _core
from ._common import FRAMEWORK_CODES, Framework, as_result, encode, whole_number
from ._convert import error_text
from ._errors import SchemaError

Tree = TypeVar("Tree")
Result = TypeVar("Result")
_REDUCTIONS = {"sum": 0, "mean": 1, "min": 2, "max": 3}


class Group:
    """This process's membership, as one rank, in a group of processes that make collective calls.

    `Job.group` returns one. Every rank makes the same calls in the same order. If the ranks disagree on a
    call, a type or a shape, all get a SchemaError and the group stays usable. Once a rank has died, left or
    timed out, all get PeerDied.
    """

    name: str
    """The name under which the ranks joined the group."""
    rank: int
    """This process's rank, from 0 to `world_size - 1`."""
    world_size: int
    """The number of ranks in the group."""
    framework: Framework
    """The library whose arrays `all_gather` and `gather_stage` return."""

    def __init__(self, name: str, capsule: Any, rank: int, world_size: int, framework: Framework) -> None:
        self.name, self._capsule, self.rank, self.world_size = name, capsule, rank, world_size
        self.framework = framework

    def barrier(self, *, timeout: float | None = None) -> None:
        """Waits until every rank has called `barrier`."""
        self._collective(timeout, _core.group_barrier, self._capsule)

    def broadcast(self, tree: Tree, root: int = 0, *, timeout: float | None = None) -> Tree:
        """Overwrites an array, or each array of a tree, with that of rank `root`, and returns `tree`."""
        self._collective(timeout, _core.group_broadcast, self._capsule, tree, root)
        return tree

    def all_reduce(
        self, tree: Tree, op: Literal["sum", "mean", "min", "max"] = "sum", *, timeout: float | None = None
    ) -> Tree:
        """Reduces an array, or each array of a tree, in place over all ranks, and returns `tree`.

        On the host, terms are taken in rank order, so every rank gets the same bits on every run.
        """
        self._collective(timeout, self._reduce, tree, op)
        return tree

    def _reduce(self, tree: Tree, op: str, timeout: float | None) -> Tree:
        if type(op) is not str or op not in _REDUCTIONS:
            raise SchemaError(f'op={op!r} is not "sum", "mean", "min" or "max"')
        return _core.group_all_reduce(self._capsule, tree, _REDUCTIONS[op], timeout)

    def all_gather(self, tree: Any, *, timeout: float | None = None) -> list[Any]:
        """Returns a list with a copy of each rank's tree, on the host. The trees may differ in any way."""
        return self._collective(timeout, self._gather, tree, None, None)

    def gather_stage(
        self,
        value: Any,
        error: str | BaseException | None = None,
        stage: str = "stage",
        *,
        timeout: float | None = None,
    ) -> list[Any]:
        """Returns a list of each rank's `value`, unless some rank reports an `error`.

        In that case all ranks raise the same StageError, which names the `stage`.
        """
        return self._collective(timeout, self._gather, value if error is None else None, str(stage), error)

    def shard(self, count: int) -> tuple[int, ...]:
        """Returns this rank's share of `range(count)`, dealt round-robin."""
        return tuple(range(self.rank, whole_number(count, "count", 0), self.world_size))

    def sum_gradients(self, parameters: Iterable[Any], *, timeout: float | None = None) -> None:
        """Sums each parameter's `.grad` in place over all ranks.

        A gradient that some ranks lack counts as zero there. If all ranks lack it, it stays None.
        """
        summed = self._collective(timeout, self._find_gradients, parameters)
        self._collective(timeout, self._sum_gradients, summed)

    def _find_gradients(self, parameters: Iterable[Any], timeout: float | None) -> list[Any]:
        try:
            listed = list(parameters)
            present = np.array([each.grad is not None for each in listed], bool)
        except (TypeError, AttributeError):
            raise SchemaError("sum_gradients() takes tensors, as from model.parameters()") from None
        self._reduce({"has a gradient": present}, "max", timeout)
        return list(itertools.compress(listed, present))

    def _sum_gradients(self, summed: list[Any], timeout: float | None) -> None:
        for each in summed:
            if each.grad is None:
                each.grad = each.new_zeros(each.shape)
        self._reduce([each.grad for each in summed], "sum", timeout)

    def _gather(self, tree: Any, stage: str | None, error: object, timeout: float | None) -> list[Any]:
        label, cause = (None if text is None else error_text(text) for text in (stage, error))
        trees = _core.group_gather(
            self._capsule, tree, label, cause, FRAMEWORK_CODES[self.framework], timeout
        )
        return [as_result(each, self.framework) for each in trees]

    def _collective(self, timeout: float | None, call: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `call(*arguments, timeout)`, a collective call.

        If the call fails before the other ranks learn of it, their call is made to fail too. Otherwise theirs
        would pair with this rank's next call.
        """
        steps = _core.group_steps(self._capsule)
        try:
            return call(*arguments, timeout)
        except Exception as error:
            if self._capsule is not None and _core.group_steps(self._capsule) == steps:
                is_usable = isinstance(timeout, int | float) and timeout >= 0
                _core.group_abstain(self._capsule, error_text(error), timeout if is_usable else None)
            raise

    def close(self) -> None:
        """Leaves the group, as dropping the last reference does.

        Ranks that wait for this one get PeerDied.
        """
        self._capsule = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise SchemaError("a group is one process's own rank: call job.group() in the other process")

    def __repr__(self) -> str:
        return f"<rlshm.Group {self.name!r}, rank {self.rank} of {self.world_size}>"


def join(
    job_capsule: object,
    name: str,
    rank: int | None,
    world_size: int | None,
    framework: Framework,
    timeout: float | None,
) -> Group:
    joined = _core.group_join(
        job_capsule,
        encode(name, "a group's name"),
        -1 if rank is None else whole_number(rank, "rank=", 0),
        -1 if world_size is None else whole_number(world_size, "world_size=", 1),
        timeout,
    )
    return Group(name, *joined, framework)


def call_with_group(
    group: Group | None, argument: str, timeout: float | None, call: Callable[..., Result], *arguments: Any
) -> Result:
    """Returns `call(*arguments, the group's capsule or None, timeout)`, a call that may have a rank group.

    `argument` names the caller's parameter in an error.
    """
    if group is None:
        return call(*arguments, None, timeout)
    if not isinstance(group, Group) or group._capsule is None:
        raise SchemaError(f"{argument} must be a group from job.group() that is still open, not {group!r}")
    return group._collective(timeout, call, *arguments, group._capsule)
