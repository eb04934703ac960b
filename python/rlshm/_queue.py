"""Rollout queues."""

import contextlib
from dataclasses import dataclass
from typing import Any, Self

from . import _core
from ._common import FRAMEWORK_CODES, Framework, Shared, as_result, encode, whole_number
from ._convert import error_text
from ._errors import Error
from ._group import Group, together


@dataclass(frozen=True, eq=False)
class Rollouts:
    """One whole group: its samples by index, and the version of the weights that made each."""

    name: str
    samples: list[Any]
    versions: list[Any]


class Lease:
    """Groups that no other taker gets meanwhile. See `Queue.take`. It is false if it has none."""

    groups: list[Rollouts]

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
        """Its groups are done with, as on a clean exit from `with`."""
        capsule, self._capsule = self._capsule, None
        _core.lease_finish(capsule, None, timeout)

    def give_back(self, error: object = None, *, timeout: float | None = None) -> None:
        """Its groups are handed out again. Only with an `error` does that count as a failure of theirs."""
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
        with contextlib.suppress(Error):  # its own error says more. Ctrl-C waits for no other rank
            self.give_back(error, timeout=None if isinstance(error, Exception) else 0)

    def __bool__(self) -> bool:
        return bool(self.groups)

    def __repr__(self) -> str:
        return f"<rlshm.Lease of {[group.name for group in self.groups]}>"


def _name(group: Any) -> bytes:
    return encode(
        group if isinstance(group, str) or not hasattr(group, "__index__") else str(int(group)),
        "a group's name",
    )


class Queue(Shared):
    """Samples that are put one by one, and taken in whole groups. See `Job.queue`."""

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
        """Adds any tree as sample `index` of a group. `version` is that of the weights that made it.

        A repeat of a group and an index adds nothing and returns False if it has the same content, or if its
        first writer has gone. Otherwise the queue's `repeats` decides. Groups of one sample need no name.
        """
        number = -1 if version is None else whole_number(version, "version=", 0)
        return _core.queue_put(
            self._capsule, sample, None if group is None else _name(group), index, number, timeout
        )

    def take(self, count: int = 1, *, ranks: Group | None = None, timeout: float | None = None) -> Lease:
        """Waits for that many whole groups, oldest first. From a closed queue there may be fewer, or none.

        Use it in `with`. The groups are acknowledged on a clean exit, and handed out again after an error or
        a death. With `ranks`, each of those calls this and gets the same groups, and all must exit cleanly.
        """
        return Lease(
            together(ranks, "ranks=", timeout, _core.queue_take, self._capsule, count), self.framework
        )

    def mark(self, *, timeout: float | None = None) -> int:
        """A number to save with the optimizer. Groups acknowledged later are kept until its release."""
        return _core.queue_mark(self._capsule, timeout)

    def rewind(self, mark: int, *, timeout: float | None = None) -> None:
        """Hands out again all acknowledged since the mark, however stale, and releases later marks."""
        _core.queue_use_mark(self._capsule, mark, True, timeout)

    def release(self, mark: int, *, timeout: float | None = None) -> None:
        """Frees the groups that only this mark kept."""
        _core.queue_use_mark(self._capsule, mark, False, timeout)

    def aside(self, *, timeout: float | None = None) -> list[str]:
        """The groups that failed too often or expired. Each is kept until `requeue` or `discard`."""
        return _core.queue_aside(self._capsule, timeout)

    def requeue(self, group: str | int, *, timeout: float | None = None) -> None:
        """Puts back a whole group that was set aside."""
        _core.queue_deal_with(self._capsule, _name(group), True, timeout)

    def discard(self, group: str | int, *, timeout: float | None = None) -> None:
        """Frees a group that was set aside."""
        _core.queue_deal_with(self._capsule, _name(group), False, timeout)

    def stats(self, *, timeout: float | None = None) -> dict[str, int]:
        """How many groups are in each state now, and what has become of the others."""
        return _core.queue_stats(self._capsule, timeout)

    def _state(self) -> str:
        return "{ready} groups ready, {leased} leased, {incomplete} incomplete".format(
            **self.stats(timeout=0)
        )

    def close(self, *, timeout: float | None = None) -> None:
        """Says to all its clients that no more samples come, which ends the takers' wait."""
        _core.queue_set_ended(self._capsule, True, timeout)

    def reopen(self, *, timeout: float | None = None) -> None:
        """Undoes `close`."""
        _core.queue_set_ended(self._capsule, False, timeout)

    def __exit__(self, *_: object) -> None:
        """Lets go of it in this process alone."""
        Shared.close(self)
