"""Versioned weights."""

import contextlib
import itertools
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._common import FRAMEWORK_CODES, Framework, Openable, as_result, encode, to_tensordict, whole_number
from ._convert import dtype_name
from ._copies import NewTree
from ._devices import HOST, WHERE_KEPT, device_code
from ._draft import Draft
from ._errors import SchemaError
from ._group import Group, call_with_group
from ._hf_layout import checkpoint_targets, takes_checkpoints
from ._layouts import Layout
from ._loading import ModuleLoad, Rename, merge_values, renamed_keys
from ._lora import Merge
from ._meshes import MeshGroups, is_one_of_several_ranks
from ._models import State, as_module, state_to_publish
from ._optimizers import is_optimizer, state_like
from ._plans import known_state
from ._results import View, labelled

_DIGESTS = {None: 0, True: 1, False: 2}
_Choice = tuple[int, bytes | None, bool]
_NEWEST: _Choice = 0, None, False


def _dtype_code(dtype: Any) -> int:
    code = 0 if dtype is None else _core.DTYPES.get(dtype_name(dtype))
    if code is None:
        raise SchemaError(f"dtype={dtype!r} is not a floating-point type that rlshm stores")
    return code


def _publish_options(dtype: Any, version: int | None, digest: bool | None, ranks: object) -> Any:
    patterns = dtype.items() if isinstance(dtype, Mapping) else ()
    return (
        0 if isinstance(dtype, Mapping) else _dtype_code(dtype),
        tuple((encode(pattern, "a pattern of dtype="), _dtype_code(each)) for pattern, each in patterns),
        0 if version is None else whole_number(version, "version=", 1),
        _DIGESTS[None if digest is None else bool(digest)],
        ranks is None and is_one_of_several_ranks(),
    )


def _choice(version: int | str | None, strict: bool = True) -> _Choice:
    if isinstance(version, str):
        return 0, encode(version, "a kept version's name"), not strict
    return 0 if version is None else whole_number(version, "version=", 1), None, not strict


class StoredLayout(NamedTuple):
    """What a version has. Reading this touches no GPU, and the version is held as long as `holder` lives."""

    version: int
    arrays: dict[str, tuple[str, tuple[int, ...], bool]]
    """Each array's type, its shape, and whether it is on the host. Empty unless all are in one dict."""
    holder: object


class Weights(Openable):
    """A model's state in numbered versions, which trainers publish and readers pull or bind.

    `Job.weights` returns one.
    """

    _KIND = "weights"

    def __init__(self, capsule: Any, framework: Framework, read_only: bool) -> None:
        super().__init__(capsule, *_core.weights_describe(capsule), framework, read_only)
        self._meshes = MeshGroups(self.handle.removesuffix(f"/{self.name}"), self.name)

    @property
    def version(self) -> int:
        """The number of the newest version, or 0 before the first is published."""
        return _core.weights_wait(self._capsule, 0, None)

    def _state(self) -> str:
        return f"version {_core.weights_wait(self._capsule, 0, 0)}"

    def publish(
        self,
        model: Any,
        *,
        like: Any = None,
        dtype: Any = None,
        merge: bool = False,
        group: Group | None = None,
        version: int | None = None,
        digest: bool | None = None,
        timeout: float | None = None,
    ) -> int:
        """Stores a module, an optimizer or a tree as the next version, or `version`, and returns that.

        An iterator of (name, tensor), or a dict with `like`, is stored as a stream: see `publishing`. `merge`
        stores a PEFT model as `merge_and_unload` would leave it, and does not change the model.

        `dtype` is what a module's parameters, or a tree's floating-point arrays, are cast to. It may be a
        dict from patterns such as "*.gate.*" to types, of which the first that matches a key counts. 8-bit
        floats, packed tensors and the parameters that a module keeps in float32 stay as they are. Tied
        parameters are stored once. With shards, every rank of `group`, or else of the DTensors' mesh, calls
        this. A `digest` for `pull(check=True)` is made by default unless the weights are kept on a GPU. If
        readers hold the memory that the new version needs, the call waits for them only if it has a
        `timeout`.
        """
        if merge or like is not None or isinstance(model, Iterator | ItemsView):
            return self._publish_stream(model, like, dtype, merge, group, version, digest, timeout)

        def store(state: State | None, ranks: Any, timeout: float | None) -> int:
            options = _publish_options(dtype, version, digest, ranks)
            state = state or state_to_publish(model, dtype)
            return _core.weights_publish(self._capsule, state, options, ranks, timeout)

        if group is not None or self.read_only:
            return call_with_group(group, "group=", timeout, store, None)
        state = state_to_publish(model, dtype)
        with self._meshes.of(state.tree, timeout) as ranks:
            return call_with_group(ranks, "group=", timeout, store, state)

    def _publish_stream(
        self,
        model: Any,
        like: Any,
        dtype: Any,
        merge: bool,
        group: Group | None,
        version: int | None,
        digest: bool | None,
        timeout: float | None,
    ) -> int:
        module = as_module(model)
        if (module is not None) != bool(merge) or (merge and like is not None):
            raise SchemaError("merge= is for a module, and like= for an iterator of pairs or a dict")
        if merge:
            merged = Merge(module)
            like, model = merged.base, merged.entries()
        elif not isinstance(model, Iterator | ItemsView | Mapping):
            raise SchemaError(f"like= is for an iterator of pairs or a dict, not a {type(model).__name__}")
        entries = iter(model.items() if isinstance(model, Mapping) else model)
        # With no like=, only the first entry can tell whether the ranks of a mesh take part.
        first = list(itertools.islice(entries, 1)) if like is None and group is None else []
        with self._begin(like, first, dtype, group, version, digest, timeout) as draft:
            draft.update(first)
            first.clear()
            draft.update(entries)
        return int(draft.version or 0)

    def publishing(
        self,
        *,
        like: Any = None,
        dtype: Any = None,
        group: Group | None = None,
        version: int | None = None,
        digest: bool | None = None,
        timeout: float | None = None,
    ) -> Draft:
        """Begins a version that is written entry by entry, in a `with` block, as `draft[name] = tensor`.

        `like` has the version's keys, shapes and types. It is a module, which may be on the meta device, or a
        dict of tensors or of (shape, dtype). Without it, the version is laid out as the newest is. Every rank
        of `group` calls this, and may bring its own keys and `Shard`s. A gap or an overlap is a SchemaError
        that names the key. `timeout` is for each step. The other options are as for `publish`.
        """
        return self._begin(like, [], dtype, group, version, digest, timeout)

    def _begin(
        self,
        like: Any,
        first_entries: list[Any],
        dtype: Any,
        group: Group | None,
        version: int | None,
        digest: bool | None,
        timeout: float | None,
    ) -> Draft:
        def begin(layout: Layout | None, ranks: Any, timeout: float | None) -> tuple[object, set[Any]]:
            layout = layout or (None if like is None else Layout(like, dtype))
            options = _publish_options(dtype, version, digest, ranks)
            capsule = _core.weights_begin(
                self._capsule, layout.state if layout else None, options, ranks, timeout
            )
            return capsule, layout.untyped if layout and dtype is None else set()

        with contextlib.ExitStack() as cleanup:
            layout = None
            if group is None and not self.read_only:
                layout = None if like is None else Layout(like, dtype)
                group = cleanup.enter_context(
                    self._meshes.of(layout.original if layout else first_entries, timeout)
                )
            capsule, untyped = call_with_group(group, "group=", timeout, begin, layout)
            return Draft(capsule, untyped, cleanup.pop_all(), timeout)

    def keep(
        self, name: str, *, version: int | None = None, replace: bool = False, timeout: float | None = None
    ) -> int:
        """Keeps the newest version, or `version`, under a name until `release`, and returns its number.

        A kept version stays in memory and is in checkpoints. A name that has another version is a
        SchemaError, so that a restarted trainer cannot lose its reference policy, unless `replace` is true.
        """
        encoded = encode(name, "a kept version's name")
        number = 0 if version is None else whole_number(version, "version=", 1)
        return _core.weights_keep(self._capsule, encoded, number, bool(replace), timeout)

    def release(self, name: str, *, timeout: float | None = None) -> None:
        """Stops keeping a version under this name. Its memory is freed once nothing else holds it."""
        _core.weights_release(self._capsule, encode(name, "a kept version's name"), timeout)

    @property
    def kept(self) -> dict[str, int]:
        """The number of the version that is kept under each name."""
        return _core.weights_kept(self._capsule, None)

    def rollback(self, version: int | str, *, timeout: float | None = None) -> int:
        """Publishes a kept version again, as the next version, and returns the new number."""
        return _core.weights_rollback(self._capsule, _choice(version), timeout)

    def pull(
        self,
        model: Any,
        *,
        version: int | str | None = None,
        newer_than: int | None = None,
        strict: bool = True,
        rename: Rename | None = None,
        group: Group | None = None,
        check: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Copies the newest version into a module, an optimizer or a state dict, and returns its number.

        Waits for a first version. `version` is the name of a kept version, or the number of one that is yet
        to come, is the newest, is kept or is held by a reader. With `newer_than`, copies nothing unless the
        newest is above it. `rename`, a function or a dict, gives the version's key for each of the model's,
        or None to leave that out. With `strict=False`, only the keys that both have are copied.

        Shards get their parts. With `group`, each of its ranks calls this and all get one version. `check`
        first verifies the version's digest. A transformers model also takes a version that has the names of
        its checkpoints, in which experts may lie apart.
        """
        if (rename is not None or not strict) and is_optimizer(model):
            raise SchemaError("an optimizer is pulled whole, so it takes neither rename= nor strict=False")
        if newer_than is not None and (newest := self._up_to_date(newer_than, version, group, timeout)):
            return newest
        if group is None and rename is None and strict and (state := known_state(model)):
            try:
                choice = _NEWEST if version is None else _choice(version)
                return _core.weights_pull(self._capsule, state, choice, bool(check), None, timeout)[0]
            except SchemaError:
                pass  # The general way takes meta tensors and a checkpoint's names, or fails again.
        if is_optimizer(model):
            return self._pull_optimizer(model, version, group, check, timeout)
        return call_with_group(group, "group=", timeout, self._pull, model, version, strict, rename, check)

    def get(
        self,
        like: Any = None,
        *,
        version: int | str | None = None,
        newer_than: int | None = None,
        group: Group | None = None,
        check: bool = False,
        timeout: float | None = None,
    ) -> tuple[Any, int]:
        """Returns a copy of the newest version as a new tree, and the version's number.

        The tree has the classes, types and devices of `like`, which is not changed. `like` may be any pytree,
        with arrays or `jax.ShapeDtypeStruct`s. Without it, the tree is as `view` gives it. If the newest
        version is not above `newer_than`, the tree is `like` itself. The other options are as for `pull`.
        """
        if newer_than is not None and (newest := self._up_to_date(newer_than, version, group, timeout)):
            return like, newest
        if like is None:
            number, like = _core.weights_view(
                self._capsule, self._framework_code, self._default_device, _choice(version), timeout
            )
            version = number if group is None else version  # Ranks choose one version together.
        try:
            return call_with_group(group, "group=", timeout, self._get, like, None, version, check)
        except SchemaError:
            if group is not None or self.framework != "jax" or not self.version:
                raise
        # jit turns a number, such as a train state's step, into an array. The second try allows for that.
        number, stored = _core.weights_view(
            self._capsule, FRAMEWORK_CODES["numpy"], HOST, _choice(version), timeout
        )
        return self._get(like, stored, number, check, None, timeout)

    def _get(
        self,
        like: Any,
        stored: Any,
        version: int | str | None,
        check: bool,
        ranks: Any,
        timeout: float | None,
    ) -> tuple[Any, int]:
        tree = NewTree(like, stored)
        number, values, _ = _core.weights_pull(
            self._capsule, tree.blank(), _choice(version), bool(check), ranks, timeout
        )
        return as_result(tree.finish(values), self.framework), number

    @property
    def _default_device(self) -> int:
        return WHERE_KEPT if self._is_torch else HOST

    def _up_to_date(self, had: int, version: object, group: Group | None, timeout: float | None) -> int:
        """Returns the newest version's number if the caller has it, and otherwise 0."""
        if version is not None:
            raise SchemaError("give version= or newer_than=, not both")
        if group is None:
            return _core.weights_up_to_date(self._capsule, had, None, timeout)
        return call_with_group(group, "group=", timeout, _core.weights_up_to_date, self._capsule, had)

    def _pull(
        self,
        model: Any,
        version: int | str | None,
        strict: bool,
        rename: Rename | None,
        check: bool,
        ranks: Any,
        timeout: float | None,
    ) -> int:
        how = _choice(version, strict), bool(check), ranks, timeout
        if (module := as_module(model)) is not None:
            with ModuleLoad(module, rename=rename) as load:
                try:
                    number, values, loaded = _core.weights_pull(self._capsule, load.state, *how)
                except SchemaError:
                    if not strict or rename is not None or not takes_checkpoints(module, load.state):
                        raise
                    number = self._pull_checkpoint(module, load.state, version, check, ranks, timeout)
                    values = loaded = None
                load.finish(values, loaded)
            return number
        own_keys = None if rename is None else renamed_keys(model, rename)
        tree = model if own_keys is None else {new: model[key] for new, key in own_keys.items()}
        number, values, _ = _core.weights_pull(self._capsule, tree, *how)
        if values is not None:
            merge_values(
                model, values if own_keys is None else {own_keys[new]: each for new, each in values.items()}
            )
        return number

    def _pull_checkpoint(
        self,
        module: Any,
        state: dict[str, Any],
        version: int | str | None,
        check: bool,
        ranks: Any,
        timeout: float | None,
    ) -> int:
        """Fills a transformers model from a version with a checkpoint's names, such as an imported one."""
        stored = self._layout(version, timeout)
        targets = checkpoint_targets(module, state, stored.arrays)
        # Ranks may have seen different versions, so they choose one together.
        choice = _choice(stored.version if ranks is None else version, strict=False)
        return _core.weights_pull(self._capsule, targets, choice, bool(check), ranks, timeout)[0]

    def _pull_optimizer(
        self,
        optimizer: Any,
        version: int | str | None,
        group: Group | None,
        check: bool,
        timeout: float | None,
    ) -> int:
        def view(choice: _Choice) -> tuple[int, Any]:
            return _core.weights_view(self._capsule, FRAMEWORK_CODES["torch"], WHERE_KEPT, choice, timeout)

        _core.import_torch()
        number, stored = view(_choice(version))
        if group is not None:  # Rank 0's view holds its version while the others take theirs.
            number = int(group.broadcast(np.array(number), timeout=timeout))
            _, stored = view(_choice(number))
        state = state_like(optimizer, stored)
        self.pull(state, version=number, group=group, check=check, timeout=timeout)
        optimizer.load_state_dict(state)
        return number

    def bind(
        self,
        model: Any,
        *,
        version: int | str | None = None,
        newer_than: int | None = None,
        strict: bool = True,
        rename: Rename | None = None,
        timeout: float | None = None,
    ) -> int:
        """Points a module's parameters at the newest version, with no copy, and returns its number.

        The parameters keep that version until the next bind. Binding is for inference: a write to a parameter
        stays in this process or, on a GPU, is a CUDA error. Buffers and packed tensors are copied, and so are
        parameters of another type than the stored one. On a GPU, the parameters keep the addresses of the
        first bind, so CUDA graphs follow each later one, which waits for the GPU. The options are as for
        `pull`.
        """
        if newer_than is not None and (newest := self._up_to_date(newer_than, version, None, timeout)):
            return newest
        module = as_module(model)
        if module is None:
            raise SchemaError(
                f"bind() takes a torch module, not a {type(model).__name__}: use view() or pull()"
            )
        _core.import_torch()
        with ModuleLoad(module, binds=True, rename=rename) as load:
            (number, stored), loaded = _core.weights_bind(
                self._capsule, load.state, load.copied_entries(), _choice(version, strict), timeout
            )
            load.finish(stored, loaded)
        _core.weights_adopt(self._capsule, number)
        return number

    def view(
        self, *, version: int | str | None = None, device: Any = None, timeout: float | None = None
    ) -> Any:
        """Returns the newest version, or `version`, as a read-only tree, with its number in `.version`.

        The version is kept as long as any of the tree's arrays. By default, tensors are on the device where
        the weights are kept, and NumPy arrays on the host.
        """
        where = self._default_device if device is None else device_code(device)
        number, tree = _core.weights_view(
            self._capsule, self._framework_code, where, _choice(version), timeout
        )
        if self.framework == "tensordict" and isinstance(tree, dict | list | tuple):
            view = to_tensordict(tree, ())
        elif isinstance(tree, dict | list | tuple):
            view = View(tree) if isinstance(tree, dict) else labelled(tree)
        else:
            view = tree  # a TensorDict, or a value of a registered type
        with contextlib.suppress(AttributeError):
            view.version = number
        return view

    def _layout(self, version: int | str | None, timeout: float | None) -> StoredLayout:
        return StoredLayout(*_core.weights_layout(self._capsule, _choice(version), timeout))

    def wait(self, version: int, *, timeout: float | None = None) -> int:
        """Waits until `version` or a later one exists, and returns the number of the newest."""
        return _core.weights_wait(self._capsule, version, timeout)

    def wait_adopted(self, version: int, readers: int = 1, *, timeout: float | None = None) -> None:
        """Waits until `readers` live attachments have pulled, bound or viewed `version` or a later one.

        A view through this attachment does not count, nor does a publisher's view of its own version.
        """
        _core.weights_wait_adopted(self._capsule, version, readers, timeout)
