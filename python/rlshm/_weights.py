"""Versioned weights."""

from typing import Any

from . import _core
from ._common import Framework, Openable, to_tensordict, whole_number
from ._convert import dtype_name
from ._devices import HOST, WHERE_KEPT, device_code
from ._errors import SchemaError
from ._group import Group, call_with_group
from ._loading import ModuleLoad, merge_values
from ._meshes import MeshGroups, is_one_of_several_ranks
from ._models import as_module, state_to_publish
from ._results import View, labelled

_DIGESTS = {None: 0, True: 1, False: 2}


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
        dtype: Any = None,
        group: Group | None = None,
        version: int | None = None,
        digest: bool | None = None,
        timeout: float | None = None,
    ) -> int:
        """Stores a module or a state dict as the next version, or as `version`, and returns its number.

        `dtype` is what a module's parameters, or a tree's floating-point arrays, are cast to. 8-bit floats
        and the parameters that a module keeps in float32 stay as they are. Tied parameters are stored once.
        With shards, every rank of `group`, or else of the DTensors' mesh, calls this. A `digest` for
        `pull(check=True)` is made by default unless the weights are kept on a GPU. If readers hold the memory
        that the new version needs, the call waits for them only if it has a `timeout`.
        """

        def store(state: tuple[Any, int, bytes | None] | None, ranks: Any, timeout: float | None) -> int:
            code = 0 if dtype is None else _core.DTYPES.get(dtype_name(dtype))
            if code is None:
                raise SchemaError(f"dtype={dtype!r} is not a floating-point type that rlshm stores")
            wanted = 0 if version is None else whole_number(version, "version=", 1)
            digest_code = _DIGESTS[None if digest is None else bool(digest)]
            tree, hidden, cast = state or state_to_publish(model, dtype is not None)
            merges = ranks is None and is_one_of_several_ranks()
            return _core.weights_publish(
                self._capsule, tree, hidden, code, cast, ranks, wanted, digest_code, merges, timeout
            )

        if group is not None or self.read_only:
            return call_with_group(group, "group=", timeout, store, None)
        state = state_to_publish(model, dtype is not None)
        with self._meshes.of(state[0], timeout) as ranks:
            return call_with_group(ranks, "group=", timeout, store, state)

    def pull(
        self,
        model: Any,
        *,
        newer_than: int | None = None,
        group: Group | None = None,
        check: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Copies the newest version into a module or a state dict, and returns its number.

        Waits for a first version. With `newer_than`, copies nothing unless the newest is above it. Shards get
        their parts. With `group`, each of its ranks calls this and all get one version. `check` first
        verifies the version's digest.
        """
        if newer_than is not None and group is None:
            if newest := _core.weights_up_to_date(self._capsule, newer_than, None, timeout):
                return newest
        elif newer_than is not None and (
            newest := call_with_group(
                group, "group=", timeout, _core.weights_up_to_date, self._capsule, newer_than
            )
        ):
            return newest
        return call_with_group(group, "group=", timeout, self._pull, model, check)

    def _pull(self, model: Any, check: bool, ranks: Any, timeout: float | None) -> int:
        if (module := as_module(model)) is None:
            version, values = _core.weights_pull(self._capsule, model, ranks, bool(check), timeout)
            if values is not None:
                merge_values(model, values)
            return version
        with ModuleLoad(module) as load:
            version, values = _core.weights_pull(self._capsule, load.state, ranks, bool(check), timeout)
            load.finish(values)
        return version

    def bind(self, model: Any, *, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Points a module's parameters at the newest version, with no copy, and returns its number.

        The parameters keep that version until the next bind. Binding is for inference: a write to a parameter
        stays in this process or, on a GPU, is a CUDA error. Buffers are copied, and so are parameters of
        another type than the stored one. On a GPU, the parameters keep the addresses of the first bind, so
        CUDA graphs follow each later one, which waits for the GPU. `newer_than` is as for `pull`.
        """
        if newer_than is not None and (
            newest := _core.weights_up_to_date(self._capsule, newer_than, None, timeout)
        ):
            return newest
        module = as_module(model)
        if module is None:
            raise SchemaError(
                f"bind() takes a torch module, not a {type(model).__name__}: use view() or pull()"
            )
        _core.import_torch()
        with ModuleLoad(module, binds=True) as load:
            version, stored = _core.weights_bind(self._capsule, load.state, load.copied_entries(), timeout)
            load.finish(stored)
        _core.weights_adopt(self._capsule, version)
        return version

    def view(self, *, device: Any = None, timeout: float | None = None) -> Any:
        """Returns the newest version as a read-only tree, with its number in `.version`.

        The version is kept as long as any of the tree's arrays. By default, tensors are on the device where
        the weights are kept, and NumPy arrays on the host.
        """
        default = WHERE_KEPT if self._is_torch else HOST
        where = default if device is None else device_code(device)
        version, tree = _core.weights_view(self._capsule, self._framework_code, where, timeout)
        if self.framework == "tensordict":
            view = to_tensordict(tree, ()) if isinstance(tree, dict | list | tuple) else tree
        else:
            view = View(tree) if isinstance(tree, dict) else labelled(tree)
        view.version = version
        return view

    def wait(self, version: int, *, timeout: float | None = None) -> int:
        """Waits until `version` or a later one exists, and returns the number of the newest."""
        return _core.weights_wait(self._capsule, version, timeout)

    def wait_adopted(self, version: int, readers: int = 1, *, timeout: float | None = None) -> None:
        """Waits until `readers` live attachments have pulled, bound or viewed `version` or a later one.

        A view through this attachment does not count, nor does a publisher's view of its own version.
        """
        _core.weights_wait_adopted(self._capsule, version, readers, timeout)
