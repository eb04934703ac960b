"""Rollout queues."""

from collections.abc import Callable, Iterable
from typing import Any

from . import _core
from ._common import Framework, Openable, encode, whole_number
from ._errors import SchemaError
from ._group import Group, call_with_group
from ._lease import Lease

_EVEN_NONE = -1
_MOST = 2**62


def _group_name(group: Any) -> bytes:
    return encode(
        group if isinstance(group, str) or not hasattr(group, "__index__") else str(int(group)),
        "a group's name",
    )


def _optional(value: Any, what: str) -> int:
    return -1 if value is None else whole_number(value, what, 0)


def _is_one_value(value: Any) -> bool:
    if value is None or isinstance(value, str | int):
        return True
    return not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0


def _for_each(value: Any, count: int, what: str, convert: Callable[[Any], Any]) -> list[Any]:
    """Converts one value for all samples, or a sequence with a value for each."""
    if _is_one_value(value):
        return [convert(value)] * count
    if len(values := list(map(convert, value))) != count:
        raise SchemaError(f"{what} has {len(values)} values for {count} samples")
    return values


class Queue(Openable):
    """A queue of rollouts, in which samples are put one by one and taken in complete groups.

    `Job.queue` returns one.
    """

    _KIND = "queue"
    _group_size = 0  # as it was last seen

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        super().__init__(capsule, *_core.queue_describe(capsule), framework, read_only)

    def put(
        self,
        sample: Any,
        group: str | int | None = None,
        index: int = 0,
        version: int | None = None,
        *,
        cost: int | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Adds any tree as sample `index` of a rollout group, and returns whether it was added.

        `version` is that of the weights that made the sample. `cost`, such as its number of tokens, counts
        towards a taker's `max_cost`. A repeat of a group and an index adds nothing and returns False if it
        has the same content, or if its first writer has gone. Otherwise the queue's `repeats` decides. Groups
        of one sample need no name.
        """
        name = None if group is None else _group_name(group)
        return _core.queue_put(
            self._capsule,
            sample,
            name,
            index,
            _optional(version, "version="),
            _optional(cost, "cost="),
            timeout,
        )

    def put_many(
        self,
        samples: Iterable[Any],
        group: str | int | Iterable[str | int] | None = None,
        index: int | Iterable[int] | None = None,
        version: int | Iterable[int] | None = None,
        *,
        cost: int | Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> list[bool]:
        """Adds several samples, all in one step or none, and returns for each whether it was added.

        Each option is one value for all samples, or has one for each. Unless `index` has one for each, the
        samples of each group are numbered in order, from `index`. Only whole groups need no `index`.
        """
        if isinstance(samples, str | bytes) or hasattr(samples, "keys") or not isinstance(samples, Iterable):
            raise SchemaError(f"put_many() takes a list of samples, not a {type(samples).__name__}")
        count = len(samples := list(samples))
        groups = _for_each(group, count, "group=", lambda each: None if each is None else _group_name(each))
        indexes = _for_each(0 if index is None else index, count, "index=", lambda each: each)
        if group is not None and _is_one_value(index):
            before: dict[bytes, int] = {}
            for position, name in enumerate(groups):
                if name is not None:
                    number = before.get(name, 0)
                    indexes[position] = whole_number(indexes[position], "index=", 0) + number
                    before[name] = number + 1
            if index is None:
                self._require_whole_groups(before, timeout)
        versions = _for_each(version, count, "version=", lambda each: _optional(each, "version="))
        costs = _for_each(cost, count, "cost=", lambda each: _optional(each, "cost="))
        return _core.queue_put_many(self._capsule, samples, groups, indexes, versions, costs, timeout)

    def _require_whole_groups(self, counts: dict[bytes, int], timeout: float | None) -> None:
        """The rest of a group would be numbered from 0 again, and could be taken for a repeat."""
        if any(count != self._group_size for count in counts.values()):
            self._group_size = self.stats(timeout=timeout)["group_size"]
        for name, count in counts.items():
            if count < self._group_size:
                raise SchemaError(
                    f'group "{name.decode(errors="replace")}" gets {count} of its {self._group_size} '
                    "samples: give the index= of the first"
                )

    def finish(self, group: str | int, *, timeout: float | None = None) -> None:
        """Makes an incomplete group ready with the samples that it has. Later puts to it add nothing."""
        _core.queue_finish(self._capsule, _group_name(group), timeout)

    def take(
        self,
        count: int | None = None,
        *,
        at_least: int | None = None,
        max_cost: int | None = None,
        names: Iterable[str | int] | None = None,
        stack: bool = False,
        ranks: Group | None = None,
        split: bool = False,
        timeout: float | None = None,
    ) -> Lease:
        """Waits for `count` complete rollout groups, by default one, and returns a lease on the oldest.

        With `at_least`, it waits only for so many, and takes what is ready up to `count`. With `max_cost`, it
        takes `at_least` groups whatever they cost, and then as many as fit; by default that is one group, or
        with `split` one for each rank. `names` takes only those groups, in that order. `stack` gives the
        samples as one tree, in `Lease.batch`. A closed queue may give fewer groups, or none.

        Use the lease in `with`: the groups are acknowledged on a clean exit, and handed out again after an
        error or the taker's death. With `ranks`, every rank of that rank group calls this and gets the same
        rollout groups or, with `split`, only its share of them, and all must exit cleanly.
        """

        def lease(group: object, timeout: float | None) -> object:
            if isinstance(names, str | bytes):
                raise SchemaError("names= is a list of names")
            return _core.queue_take(
                self._capsule,
                0 if count is None else min(whole_number(count, "a lease's count", 1), _MOST),
                0 if at_least is None else whole_number(at_least, "at_least=", 0) or _EVEN_NONE,
                0 if max_cost is None else min(whole_number(max_cost, "max_cost=", 1), _MOST),
                None if names is None else list(map(_group_name, names)),
                bool(split),
                group,
                timeout,
            )

        return Lease(
            call_with_group(ranks, "ranks=", timeout, lease), self.framework, bool(stack), ranks is not None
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
