"""Attaching to jobs, and opening handles."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, Self, overload

from . import _core
from ._common import (
    Framework,
    Openable,
    as_result,
    check_framework,
    encode,
    encode_optional,
    open_as,
    whole_number,
)
from ._devices import HOST, device_code
from ._errors import Error, SchemaError, Timeout
from ._group import Group, join
from ._jax_table import JaxTable
from ._loading import ModuleLoad, merge_values
from ._models import as_module
from ._options import NOT_GIVEN, EpisodeEnd, FieldName, number
from ._queue import Queue
from ._shared import SharedTree
from ._table import Table, open_table
from ._weights import Weights

_MODES = {None: 0, "new": 1, "open": 2, "replace": 3}
_REPEATS = {None: 0, "raise": 1, "skip": 2, "new": 3}


class PendingCheckpoint:
    """A checkpoint that is being written in the background. `Job.checkpoint(wait=False)` returns one."""

    def __init__(self, job: object, ticket: int) -> None:
        self._job, self._ticket = job, ticket

    def result(self, timeout: float | None = None) -> str:
        """Waits until the checkpoint is durable, and returns its name."""
        return _core.job_checkpoint_result(self._job, self._ticket, timeout)

    def __repr__(self) -> str:
        try:
            state = f"saved as {self.result(0)!r}"
        except Timeout:
            state = "being written"
        except (Error, ValueError) as error:
            state = type(error).__name__
        return f"<rlshm.PendingCheckpoint: {state}>"


class Job(Openable):
    """A process's attachment to a job: a named set of tables, weights, queues and stored values.

    `attach` returns one.
    """

    resumed: bool
    """Whether the job existed before this attachment."""

    _KIND = "job"

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        name, handle, self.resumed = _core.job_describe(capsule)
        super().__init__(capsule, name, handle, framework, read_only)

    @classmethod
    def _from_open_handle(cls, capsule: Any, framework: Framework, read_only: bool) -> Self:
        job = cls(capsule, framework, read_only)
        job.resumed = True  # The library may share the attachment with which this process created the job.
        return job

    def _state(self) -> str:
        names = [resource["name"] for resource in self.status(timeout=0)["things"]]
        return ", ".join([*map(repr, names[:8]), *["..."] * (len(names) > 8)]) or "empty"

    def table(
        self,
        name: str,
        capacity: int | None = None,
        *,
        like: Any = None,
        episode_end: EpisodeEnd | None = None,
        terminated: FieldName | None = NOT_GIVEN,
        truncated: FieldName | None = NOT_GIVEN,
        next_fields: Iterable[FieldName] | None = None,
        alpha: float | None = NOT_GIVEN,
        frame_stack: Mapping[Any, int] | None = None,
        next_of: Mapping[Any, FieldName] | None = None,
        frame_axis: int = 0,
        mutable: Iterable[FieldName] | None = None,
        compress: Iterable[FieldName] | None = None,
        ragged: Iterable[FieldName] | None = None,
        min_size: int | None = NOT_GIVEN,
        samples_per_insert: float | None = NOT_GIVEN,
        tolerance: float | None = NOT_GIVEN,
        memory: int | str | None = None,
        backing: Literal["auto", "hugetlb", "memory", "file"] | None = None,
        numa: int | str | None = None,
        timeout: float | None = None,
    ) -> Table:
        """Creates or opens a table of `capacity` rows. With no capacity, waits for the table to exist.

        The first write fixes the table's fields, unless `like` gives one row. With `memory`, such as "4G",
        the older rows spill to disk. `alpha` makes the table prioritized. `frame_stack` and `next_of` store
        each frame once. `terminated`, `truncated` and `next_fields` name the fields that n-step returns need,
        where their names do not say, also for a table that exists. For the limits, see `Table.set_limits`.

        `mutable`, `compress` and `ragged` each list fields or branches: those that `Table.update` can change,
        those to store compressed, and arrays whose first axis varies in length. Text and bytes need no
        option.

        Options that are given must be those of the table, if it exists. That holds for `alpha=None` and a
        limit of None too.
        """
        table = open_table(
            self,
            name,
            capacity,
            like=like,
            episode_end=episode_end,
            terminated=terminated,
            truncated=truncated,
            next_fields=next_fields,
            alpha=alpha,
            frame_stack=frame_stack,
            next_of=next_of,
            frame_axis=frame_axis,
            mutable=mutable,
            compress=compress,
            ragged=ragged,
            min_size=min_size,
            samples_per_insert=samples_per_insert,
            tolerance=tolerance,
            memory=memory,
            backing=backing,
            numa=numa,
            timeout=timeout,
        )
        return JaxTable(table._capsule, "jax", self.read_only) if self.framework == "jax" else table

    def weights(
        self, name: str, *, device: Any = None, legacy_ipc: bool = False, timeout: float | None = None
    ) -> Weights:
        """Creates or opens versioned weights. `device`, such as "cuda:0", keeps the versions on that GPU.

        Readers on any device leave `device` out. `legacy_ipc` shares the versions by cudaIpcMemHandle_t.
        """
        capsule = _core.weights_open(
            self._capsule,
            encode(name, "the name of weights"),
            HOST if device is None else device_code(device),
            bool(legacy_ipc),
            timeout,
        )
        return Weights(capsule, self.framework, self.read_only)

    def shared(
        self,
        name: str,
        like: Any = None,
        *,
        count: int | None = None,
        backing: Literal["memory", "file"] | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> SharedTree:
        """Creates or opens a tree of arrays that every process writes in place.

        `like` gives a new tree its arrays and their first values. Without `like`, the call waits for the tree
        to exist. `count` stacks that many copies of `like`.
        """
        capsule = _core.shared_open(
            self._capsule,
            encode(name, "a shared tree's name"),
            like,
            0 if count is None else whole_number(count, "count=", 1),
            encode_optional(backing, "backing="),
            HOST if device is None else device_code(device),
            timeout,
        )
        return SharedTree(capsule, self.framework, self.read_only)

    def queue(
        self,
        name: str,
        *,
        group_size: int | None = None,
        max_lag: int | None = NOT_GIVEN,
        weights: Weights | str | None = None,
        durable: bool = False,
        capacity: int | None = NOT_GIVEN,
        max_attempts: int | None = NOT_GIVEN,
        expire: float | None = NOT_GIVEN,
        repeats: Literal["raise", "skip", "new"] | None = None,
        timeout: float | None = None,
    ) -> Queue:
        """Creates or opens a queue of rollout groups, each of `group_size` samples (by default 1).

        A group is dropped once its oldest sample is more than `max_lag` versions behind `weights`. With
        `durable`, every change that has returned survives power loss. A new group waits while `capacity`
        complete groups are unacknowledged. A group is set aside after `max_attempts` failed leases, or if it
        is incomplete after `expire` seconds. `repeats` says what becomes of a new sample whose group and
        index a live writer has used: a SchemaError, nothing, or a new group of that name.

        Options that are given must be those of the queue, if it exists. That holds for a limit of None too.
        """

        def count(value: int | None, what: str, least: int = 1) -> int:
            return 0 if value is None else min(whole_number(value, what, least), 2**62)

        limits = max_lag, capacity, max_attempts, expire  # in the order of rlshm_queue_option
        absent = sum(1 << bit for bit, limit in enumerate(limits) if limit is None)
        max_lag, capacity, max_attempts = (None if each is NOT_GIVEN else each for each in limits[:3])
        expire = None if expire is NOT_GIVEN else expire
        if repeats not in _REPEATS:
            raise SchemaError(f'repeats={repeats!r} is not "raise", "skip" or "new"')
        if max_lag is not None and weights is None:  # C cannot tell max_lag=0 from no limit.
            raise SchemaError("max_lag= needs the weights= to measure it by")
        if isinstance(weights, Weights) and weights.handle != f"{self.handle}/{weights.name}":
            raise SchemaError("weights= must be of the same job")
        if expire is not None and not number(expire, "expire=") > 0:
            raise SchemaError(f"expire= is a number of seconds above 0, not {expire!r}")
        options = (
            count(group_size, "group_size="),
            None if max_lag is None else encode(getattr(weights, "name", weights), "weights="),  # type: ignore[arg-type]
            count(max_lag, "max_lag=", 0),
            bool(durable),
            count(capacity, "capacity="),
            count(max_attempts, "max_attempts="),
            float(expire or 0),
            _REPEATS[repeats],
            absent,
        )
        capsule = _core.queue_open(self._capsule, encode(name, "a queue's name"), options, timeout)
        return Queue(capsule, self.framework, self.read_only)

    def group(
        self,
        name: str,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        timeout: float | None = None,
    ) -> Group:
        """Joins a rank group, without waiting for the other ranks.

        `rank` and `world_size` default to torchrun's environment variables. After PeerDied, every rank calls
        this again.
        """
        return join(self._capsule, name, rank, world_size, self.framework, timeout)

    def put(self, key: str, value: Any, *, replace: bool = True, timeout: float | None = None) -> bool:
        """Stores a copy of any tree under a key, atomically, and returns whether it was stored.

        The value spills to disk when memory is short, and is never evicted. With `replace=False`, a key that
        has a value keeps it, and the result is False.
        """
        return _core.job_put(self._capsule, encode(key, "a key"), value, bool(replace), timeout)

    def get(self, key: str, *, into: Any = None, timeout: float | None = 0) -> Any:
        """Returns a private copy of a key's value.

        If the key has no value, this waits for one for `timeout` seconds. With the default of 0 it raises
        NotFound. `into`, a module or a tree of the same keys and shapes, is filled and returned in place of a
        new copy.
        """
        if into is None:
            return as_result(
                _core.job_get(self._capsule, encode(key, "a key"), None, self._framework_code, timeout),
                self.framework,
            )
        encoded = encode(key, "a key")
        if (module := as_module(into)) is None:
            return merge_values(into, _core.job_get(self._capsule, encoded, into, False, timeout))
        with ModuleLoad(module) as load:
            load.finish(_core.job_get(self._capsule, encoded, load.state, False, timeout))
        return into

    def _try_get(self, key: str, timeout: float | None) -> Any:
        """Returns what `get` would if that is quick and sure not to wait, and otherwise NotImplemented."""
        found = _core.job_try_get(self._capsule, encode(key, "a key"), self._framework_code, timeout)
        return found if found is NotImplemented else as_result(found, self.framework)

    def put_many(self, values: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Stores each value of a mapping under its key: all of them in one step, or none."""
        if not isinstance(values, Mapping):
            raise SchemaError(f"put_many() takes a dict of keys and values, not a {type(values).__name__}")
        _core.job_put_many(
            self._capsule, [encode(key, "a key") for key in values], list(values.values()), timeout
        )

    def get_many(self, keys: Iterable[str], *, timeout: float | None = 0) -> list[Any]:
        """Returns a list with a private copy of each key's value. A missing key is as for `get`."""
        if isinstance(keys, str | bytes):
            raise SchemaError("get_many() takes a list of keys: use get() for one")
        values = _core.job_get_many(
            self._capsule, [encode(key, "a key") for key in keys], self._framework_code, timeout
        )
        return (
            [as_result(each, self.framework) for each in values] if self.framework == "tensordict" else values
        )

    def view(self, key: str, *, timeout: float | None = 0) -> Any:
        """Returns a key's value as `get` does, but read-only and with no copy.

        The view keeps its value when the key is replaced or deleted.
        """
        return as_result(
            _core.job_view(self._capsule, encode(key, "a key"), self._framework_code, timeout), self.framework
        )

    def delete(self, key: str, *, timeout: float | None = None) -> None:
        """Deletes a key and frees its value. Raises NotFound if the key has no value."""
        _core.job_delete(self._capsule, encode(key, "a key"), timeout)

    def keys(self, prefix: str = "", *, timeout: float | None = None) -> list[str]:
        """Returns the stored keys that start with `prefix`, sorted."""
        return _core.job_keys(self._capsule, encode(prefix, "a prefix"), timeout)

    def __contains__(self, key: str) -> bool:
        """Returns whether a key has a value."""
        return _core.job_contains(self._capsule, encode(key, "a key"), None)

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Returns the job's status: `memory_bytes`, `disk_bytes`, `clients` and `things` (resources)."""
        return dict(json.loads(_core.job_status(self._capsule, timeout)))

    @property
    def config(self) -> Any:
        """A copy of the job's config, or None if the job has none."""
        return _core.job_config(self._capsule, self._is_torch, None)

    def set_config(self, config: Any, *, timeout: float | None = None) -> None:
        """Replaces the job's config, against which `attach` compares its `config`."""
        _core.job_set_config(self._capsule, config, timeout)

    def remove(self, name: str, *, force: bool = False, timeout: float | None = None) -> None:
        """Removes one table, set of weights, queue or shared tree from the job, and frees it.

        Without `force`, this raises Denied while another process that can write has the resource open.
        """
        (_core.job_force_remove if force else _core.job_remove)(
            self._capsule, encode(name, "a name"), timeout
        )

    def destroy(self, *, force: bool = False, timeout: float | None = None) -> None:
        """Frees everything in the job, except the checkpoints that were asked for.

        The next attachment finds the job empty. Without `force`, this raises Denied while another process
        that can write is attached.
        """
        _core.job_destroy(self._capsule, bool(force), timeout)

    @overload
    def checkpoint(
        self,
        name: str | None = ...,
        *,
        wait: Literal[True] = ...,
        full: bool = ...,
        timeout: float | None = ...,
    ) -> str: ...
    @overload
    def checkpoint(
        self, name: str | None = ..., *, wait: Literal[False], full: bool = ..., timeout: float | None = ...
    ) -> PendingCheckpoint: ...
    def checkpoint(
        self, name: str | None = None, *, wait: bool = True, full: bool = False, timeout: float | None = None
    ) -> str | PendingCheckpoint:
        """Saves everything in the job as it is at one instant, durably, and returns the checkpoint's name.

        With `wait=False` it returns once that instant has passed. `full=True` also writes what is on disk
        already. An older checkpoint of the same name is replaced.
        """
        encoded = encode_optional(name, "a checkpoint's name")
        answer = _core.job_checkpoint(self._capsule, encoded, bool(full), bool(wait), timeout)
        return str(answer) if wait else PendingCheckpoint(self._capsule, answer)

    def checkpoints(self, *, timeout: float | None = None) -> list[str]:
        """Returns the names of the job's checkpoints, oldest first."""
        return [found["name"] for found in json.loads(_core.job_checkpoints(self._capsule, timeout))]

    def delete_checkpoint(self, name: str, *, timeout: float | None = None) -> None:
        """Deletes one checkpoint. The job's other checkpoints stay complete."""
        _core.job_delete_checkpoint(self._capsule, encode(name, "a checkpoint's name"), timeout)

    def restore(
        self, name: str | None = None, *, salvage: bool = False, timeout: float | None = None
    ) -> list[dict[str, Any]] | None:
        """Replaces the job's contents with those of a checkpoint.

        The default is the checkpoint from which the job would be resumed. A restore is refused while another
        process that can write is attached, and a failed restore leaves the job as it was. With `salvage`,
        damage is no failure: everything intact is loaded, and the result lists what was lost.
        """
        encoded = encode_optional(name, "a checkpoint's name")
        if salvage:
            return list(json.loads(_core.job_salvage(self._capsule, encoded, timeout)))
        _core.job_restore(self._capsule, encoded, timeout)
        return None


def attach(
    name: str,
    *,
    socket: str | os.PathLike[str] | None = None,
    framework: Framework = "numpy",
    mode: Literal["new", "open", "replace"] | None = None,
    config: Any = None,
    force: bool = False,
    read_only: bool = False,
    defer_load: bool = False,
    timeout: float | None = None,
) -> Job:
    """Opens or creates a job, and returns this process's attachment to it.

    The supervisor is the one at `socket`, else at $RLSHM_SOCKET, else this user's. `framework` is the library
    whose arrays come back as results. `mode` insists on a new job or on an existing one, or with "replace"
    first destroys any that exists, as `Job.destroy` does with `force`. `config`, any tree, is stored with a
    job that has none; if the job has another, a SchemaError names what differs.

    A job that is only on disk is loaded from its newest checkpoint. `defer_load` puts that off until the
    job's contents are used, so that another checkpoint can be restored in place of a damaged one.
    """
    check_framework(framework)
    if mode not in _MODES:
        raise SchemaError(f'mode={mode!r} is not "new", "open", "replace" or None')
    capsule = _core.attach(
        encode(name, "a job's name"),
        encode_optional(socket, "socket="),
        _MODES[mode],
        bool(read_only),
        bool(defer_load),
        bool(force),
        config,
        timeout,
    )
    return Job(capsule, framework, bool(read_only))


def open(
    handle: str, *, framework: Framework = "numpy", read_only: bool = False, timeout: float | None = None
) -> Any:
    """Opens the Job, Table, Weights, SharedTree or Queue that a handle names. Creates nothing."""
    table = JaxTable if framework == "jax" else Table
    return open_as([Job, table, Weights, SharedTree, Queue], handle, framework, bool(read_only), timeout)


class _Reference(Protocol):
    handle: str
    read_only: bool


def reopen(opened: _Reference, framework: Framework = "numpy") -> Any:
    """Opens an object anew for a framework. What was read-only stays so."""
    return open(opened.handle, framework=framework, read_only=opened.read_only)
