"""rlshm for asyncio: the same objects, whose calls are coroutines.

    job = await rlshm.aio.attach("run-7")
    async with await (await job.queue("q")).take(4) as lease: ...

Each method that takes a `timeout` is awaited, and has the arguments of the method that it wraps. A waiting
call holds no thread, except for the calls that cannot be made twice: see `Wrapper`. A cancelled take gives
its lease back, and a cancelled put is whole or absent.
"""

import asyncio
import contextlib
import functools
import inspect
import time
import weakref
from collections.abc import AsyncIterable, Callable, Iterator
from typing import Any, ClassVar, Self

from . import _cursor, _draft, _group, _jax_table, _job, _lease, _queue, _table, _weights, _writer
from ._loop import Undo, run, run_blocking, run_to_the_end

__all__ = [
    "Cursor",
    "Draft",
    "Group",
    "Job",
    "Lease",
    "Queue",
    "Table",
    "Weights",
    "Wrapper",
    "Writer",
    "attach",
    "open",
    "wrap",
]


@functools.cache
def _timeout_of(function: Callable[..., Any]) -> inspect.Parameter | None:
    return inspect.signature(function).parameters.get("timeout")


def _unwrapped(value: Any) -> Any:
    return value.sync if isinstance(value, Wrapper) else value


class Wrapper:
    """An rlshm object for asyncio. Its attributes, and its methods without a `timeout`, are the object's own.

    Collective calls, checkpoints, restores, streams, iterators and writes of several rows keep one of 32
    threads while they wait. Any other call waits with no thread.
    """

    _REPEATABLE: ClassVar[frozenset[str]] = frozenset()
    """The methods that change nothing when they time out."""

    sync: Any
    """The object that this one wraps."""

    def __init__(self, sync: Any) -> None:
        self.sync = sync

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "sync":
            raise AttributeError(name)
        found = getattr(self.sync, name)
        if not inspect.ismethod(found):
            return found
        if _timeout_of(found.__func__) is None:
            return functools.wraps(found)(lambda *arguments, **options: wrap(found(*arguments, **options)))

        @functools.wraps(found)
        async def method(*arguments: Any, **options: Any) -> Any:
            return await self._call(name, arguments, options)

        return method

    def _is_repeatable(self, name: str) -> bool:
        return name in self._REPEATABLE

    async def _call(
        self,
        name: str,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        undo: Undo | None = None,
        since: float | None = None,
    ) -> Any:
        method = getattr(self.sync, name)
        arguments, options = (
            tuple(map(_unwrapped, arguments)),
            {key: _unwrapped(each) for key, each in options.items()},
        )
        given = (*arguments, *options.values())
        is_collective = any(isinstance(each, _group.Group) for each in given)
        if (
            not self._is_repeatable(name)
            or is_collective
            or any(isinstance(each, Iterator) for each in given)
        ):
            return wrap(await run_blocking(lambda: method(*arguments, **options), undo))
        timeout = options.pop("timeout", getattr(_timeout_of(method.__func__), "default", None))
        return wrap(await run(lambda left: method(*arguments, **options, timeout=left), timeout, undo, since))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *ending: Any) -> None:
        """Ends the block as `with` would. That is done even if the task is cancelled meanwhile."""
        await run_to_the_end(lambda: self.sync.__exit__(*ending), is_quick=self._ends_quickly())

    def _ends_quickly(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self.sync,)

    def __repr__(self) -> str:
        return repr(self.sync).replace("<rlshm.", "<rlshm.aio.", 1)


class Job(Wrapper):
    """A `rlshm.Job` for asyncio."""

    _REPEATABLE = frozenset(
        {
            "delete",
            "get",
            "get_many",
            "keys",
            "put",
            "put_many",
            "queue",
            "shared",
            "status",
            "table",
            "view",
            "weights",
        }
    )

    async def get(self, key: str, *, into: Any = None, timeout: float | None = 0) -> Any:
        """Returns a key's value, as `rlshm.Job.get` does."""
        if into is None:
            await asyncio.sleep(0)  # A task that gets in a loop must let the others run.
            if (value := self.sync._try_get(key, timeout)) is not NotImplemented:
                return value
        return await self._call("get", (key,), {"into": into, "timeout": timeout})

    async def contains(self, key: str) -> bool:
        """Returns whether a key has a value."""
        return bool(await run(lambda _: key in self.sync, None))


class Lease(Wrapper):
    """A `rlshm.Lease` for asyncio. If its block is cancelled, the groups go back with no failure counted."""

    def _is_repeatable(self, name: str) -> bool:
        return name == "forward" and self._ends_quickly()

    def _ends_quickly(self) -> bool:
        return not self.sync._has_ranks

    def __bool__(self) -> bool:
        return bool(self.sync)


class Queue(Wrapper):
    """A `rlshm.Queue` for asyncio."""

    _REPEATABLE = frozenset({"aside", "discard", "finish", "put", "put_many", "requeue", "stats", "take"})

    def __init__(self, sync: Any) -> None:
        super().__init__(sync)
        self._lines: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    async def take(self, count: int | None = None, **options: Any) -> Lease:
        """Takes as `rlshm.Queue.take` does. Takers that want the same are served in the order they came."""
        since, timeout = time.monotonic(), options.get("timeout")
        if isinstance(options.get("names"), Iterator):
            options["names"] = list(options["names"])
        wanted = count, *map(options.get, ("at_least", "max_cost", "names", "ranks"))
        line = self._lines.setdefault((asyncio.get_running_loop(), repr(wanted)), asyncio.Lock())
        async with contextlib.AsyncExitStack() as turn:
            # Only the first in the line is woken for a group. Another makes its call when its time is up.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout if isinstance(timeout, int | float) else None):
                    await turn.enter_async_context(line)
            lease: Lease = await self._call("take", (count,), options, _give_back, since)
        return lease


def _give_back(lease: Any) -> None:
    lease.__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)


class Weights(Wrapper):
    """`rlshm.Weights` for asyncio. `publish` takes an asynchronous iterator of pairs too."""

    _REPEATABLE = frozenset({"bind", "get", "keep", "pull", "release", "view", "wait", "wait_adopted"})

    async def publish(self, model: Any, **options: Any) -> int:
        """Publishes as `rlshm.Weights.publish` does."""
        if not isinstance(model, AsyncIterable):
            return int(await self._call("publish", (model,), options))
        async with await self.publishing(**options) as draft:
            async for name, tensor in model:
                await draft.write(name, tensor)
                del tensor
        return int(draft.version)


class Draft(Wrapper):
    """A `rlshm.Draft` for asyncio."""

    async def write(self, name: str, value: Any) -> None:
        """Does `draft[name] = value`."""
        await self._call("__setitem__", (name, value), {})

    async def update(self, entries: Any) -> None:
        """Writes each entry of a mapping, or each pair."""
        await self._call("update", (entries,), {})


class Writer(Wrapper):
    """A `rlshm.Writer` for asyncio. Its writes are made in the order in which they were awaited."""

    def __init__(self, sync: Any) -> None:
        super().__init__(sync)
        self._turn = asyncio.Lock()

    async def _call(self, *given: Any, **named: Any) -> Any:
        async with self._turn:
            return await super()._call(*given, **named)


class Table(Wrapper):
    """A `rlshm.Table` for asyncio. Its rows are one stream of episodes, whichever task writes them."""

    _REPEATABLE = frozenset({"ids", "priorities", "read", "sample", "sample_slices", "update_priorities"})

    @functools.cached_property
    def _stream(self) -> Writer:
        return Writer(self.sync.writer())

    async def _call(self, name: str, *given: Any, **named: Any) -> Any:
        is_write = name in ("append", "extend", "end_episode")
        return await (self._stream._call if is_write else super()._call)(name, *given, **named)

    def __len__(self) -> int:
        return len(self.sync)

    def __bool__(self) -> bool:
        return True


class Cursor(Wrapper):
    """A `rlshm.Cursor` for asyncio. A take that is cancelled just as it ends has taken its slices."""

    _REPEATABLE = frozenset({"take"})


class Group(Wrapper):
    """A `rlshm.Group` for asyncio. Cancelling a collective call breaks the group."""


class _Iterator(Wrapper):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (item := await run_blocking(lambda: next(self.sync, self))) is self:
            raise StopAsyncIteration
        return item


_WRAPPERS: dict[type, type[Wrapper]] = {
    _job.Job: Job,
    _job.PendingCheckpoint: Wrapper,
    _lease.Lease: Lease,
    _queue.Queue: Queue,
    _weights.Weights: Weights,
    _draft.Draft: Draft,
    _writer.Writer: Writer,
    _table.Table: Table,
    _jax_table.JaxTable: Table,
    _cursor.Cursor: Cursor,
    _group.Group: Group,
}


def wrap(value: Any) -> Any:
    """Returns the asyncio form of an rlshm object, and any other value as it is."""
    wrapper = _Iterator if isinstance(value, Iterator) else _WRAPPERS.get(type(value))
    return wrapper(value) if wrapper else value


async def attach(name: str, **options: Any) -> Job:
    """Opens or creates a job, as `rlshm.attach` does."""
    return Job(await run_blocking(lambda: _job.attach(name, **options)))


async def open(handle: str, **options: Any) -> Any:
    """Opens what a handle names, as `rlshm.open` does."""
    return wrap(await run_blocking(lambda: _job.open(handle, **options)))
