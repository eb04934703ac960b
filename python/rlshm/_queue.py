"""Rollout queues."""

import contextlib
from dataclasses import dataclass
from typing import Any, Self

from . import _core
from ._common import FRAMEWORK_CODES, Framework, Openable, as_result, encode, whole_number
from ._convert import error_text
from ._errors import Error
from ._group import Group, call_with_group


@dataclass(frozen=True, eq=False)
class Rollouts:
    """One complete rollout group, as a `Lease` holds it."""

    name: str
    """The name of the rollout group."""
    samples: list[Any]
    """The group's samples, in the order of their indexes."""
    versions: list[Any]
    """For each sample, the version of the weights that made it, or None if it was put with no version."""


class Lease:
    """Rollout groups that one taker holds, and that no other taker gets meanwhile.

    `Queue.take` returns one. A lease with no groups is false.
    """

    groups: list[Rollouts]
    """The leased rollout groups, oldest first."""

    def __init__(self, capsule: Any, framework: Framework) -> None:
        self._capsule = capsule
        try:
            self.groups = [
                Rollouts(name, [as_result(sample, framework) for sample in samples], versions)
                for name, samples, versions in _core.lease_read(capsule, FRAMEWORK_CODES[framework], None)
            ]
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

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
        with contextlib.suppress(Error):
            self.give_back(error, timeout=None if isinstance(error, Exception) else 0)

    def __bool__(self) -> bool:
        return bool(self.groups)

    def __repr__(self) -> str:
        return f"<rlshm.Lease of {[group.name for group in self.groups]}>"


def _group_name(group: Any) -> bytes:
    return encode(
        group if isinstance(group, str) or not hasattr(group, "__index__") else str(int(group)),
        "a group's name",
    )


class Queue(Openable):
    """A queue of rollouts, in which samples are put one by one and taken in complete groups.

    `Job.queue` returns one.
    """

    _KIND = "queue"

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        super().__init__(capsule, *_core.queue_describe(capsule), framework, read_only)

    def put(
        self,
        sample: Any,
        group: str | int | None = None,
        index: int = 0,
        version: int | None = None,
        *,
        timeout: float | None = None,
    ) -> bool:
        """Adds any tree as sample `index` of a rollout group, and returns whether it was added.

        `version` is that of the weights that made the sample. A repeat of a group and an index adds nothing
        and returns False if it has the same content, or if its first writer has gone. Otherwise the queue's
        `repeats` decides. Groups of one sample need no name.
        """
        number = -1 if version is None else whole_number(version, "version=", 0)
        return _core.queue_put(
            self._capsule, sample, None if group is None else _group_name(group), index, number, timeout
        )

    def take(self, count: int = 1, *, ranks: Group | None = None, timeout: float | None = None) -> Lease:
        """Waits for `count` complete rollout groups, oldest first, and returns a lease on them.

        A closed queue may give fewer groups, or none. Use the lease in `with`: the groups are acknowledged on
        a clean exit, and handed out again after an error or the taker's death. With `ranks`, every rank of
        that rank group calls this and gets the same rollout groups, and all must exit cleanly.
        """
        return Lease(
            call_with_group(ranks, "ranks=", timeout, _core.queue_take, self._capsule, count), self.framework
        )

    def mark(self, *, timeout: float | None = None) -> int:
        """Marks the queue's present position for `rewind`, and returns the mark's number.

        Save the number with the optimizer. Groups that are acknowledged later are kept until the mark is
        released.
        """
        return _core.queue_mark(self._capsule, timeout)

    def rewind(self, mark: int, *, timeout: float | None = None) -> None:
        """Hands out again every group acknowledged since `mark`, however stale, and releases later marks."""
        _core.queue_rewind_or_release(self._capsule, mark, True, timeout)

    def release(self, mark: int, *, timeout: float | None = None) -> None:
        """Releases a mark, and frees the groups that only this mark kept."""
        _core.queue_rewind_or_release(self._capsule, mark, False, timeout)

    def aside(self, *, timeout: float | None = None) -> list[str]:
        """Returns the names of the groups that were set aside because they failed too often or expired.

        Each is kept until `requeue` or `discard`.
        """
        return _core.queue_aside(self._capsule, timeout)

    def requeue(self, group: str | int, *, timeout: float | None = None) -> None:
        """Puts a complete group that was set aside back into the queue."""
        _core.queue_requeue_or_discard(self._capsule, _group_name(group), True, timeout)

    def discard(self, group: str | int, *, timeout: float | None = None) -> None:
        """Frees a group that was set aside."""
        _core.queue_requeue_or_discard(self._capsule, _group_name(group), False, timeout)

    def stats(self, *, timeout: float | None = None) -> dict[str, int]:
        """Returns the queue's counters: how many groups are in each state, and what became of the others."""
        return _core.queue_stats(self._capsule, timeout)

    def _state(self) -> str:
        return "{ready} groups ready, {leased} leased, {incomplete} incomplete".format(
            **self.stats(timeout=0)
        )

    def close(self, *, timeout: float | None = None) -> None:
        """Tells all the queue's clients that no more samples will come, which ends the takers' waits."""
        _core.queue_set_ended(self._capsule, True, timeout)

    def reopen(self, *, timeout: float | None = None) -> None:
        """Lets a closed queue take samples again, which undoes `close`."""
        _core.queue_set_ended(self._capsule, False, timeout)

    def __exit__(self, *_: object) -> None:
        """Closes this object in this process alone. Unlike `close`, this leaves the queue open for others."""
        Openable.close(self)
