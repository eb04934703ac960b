"""Publishing, pulling and binding weights in one process, through each interface."""

import asyncio
import itertools
import resource
from typing import Any

import numpy as np
import torch

import rlshm

from .. import model
from ..data import finished, in_framework
from ..measure import Call, Side, Trial, seconds, threads, with_best_threads
from ..native import CCall
from ..workload import Workload, once, socket_of


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Weights(Workload):
    """A side names a function of `bench.model`, and an interface: "module", "c" or a framework."""

    @once
    def _module(self, name: str, role: str) -> Any:
        return getattr(model, name)()

    def _tree(self, name: str, interface: str, role: str) -> Any:
        module = self._module(name, role)
        if interface == "module":
            return module
        arrays = {key: tensor.numpy() for key, tensor in module.state_dict().items()}
        return arrays if interface == "c" else in_framework(interface, arrays)

    def _weights(self, name: str, interface: str, role: str) -> rlshm.Weights:
        """Returns weights that have a version, and are removed after the race."""
        job = self.job_for({"module": "torch", "c": "numpy"}.get(interface, interface))
        weights = job.weights(f"{role}-{interface}")
        self.during_race.callback(job.remove, f"{role}-{interface}")
        weights.publish(self._tree(name, interface, "source"))
        return weights

    def publish(self, name: str, interface: str) -> Side:
        weights, source = self._weights(name, interface, "published"), self._tree(name, interface, "source")
        if interface == "c":
            return CCall("publish", source, "weights", "published-c")
        return lambda: weights.publish(source)

    def pull(self, name: str, interface: str) -> Side:
        weights, target = self._weights(name, interface, "pulled"), self._tree(name, interface, "target")
        if interface == "c":
            return CCall("pull", target, "weights", "pulled-c")
        if interface == "jax":  # JAX's arrays cannot be written in place.
            return finished(interface, lambda: weights.get(like=target))
        return lambda: weights.pull(target)

    def bind(self, name: str) -> Side:
        """Each bind finds a new version."""
        weights, target = self._weights(name, "module", "bound"), self._module(name, "bound")
        publisher, source = self.job_for("torch").weights("bound-module"), self._module(name, "source")
        return Call(lambda: weights.bind(target), lambda _: publisher.publish(source), most_calls=1)

    def _parameters(self, name: str) -> list[list[Any]]:
        return [
            [each.detach() for each in self._module(name, role).parameters()] for role in ("target", "source")
        ]

    def copy(self, name: str) -> Side:
        pairs = list(zip(*self._parameters(name), strict=True))
        return with_best_threads(lambda: [target.copy_(source) for target, source in pairs])

    def foreach_copy(self, name: str) -> Side:
        targets, sources = self._parameters(name)
        return with_best_threads(lambda: torch._foreach_copy_(targets, sources))

    def torchstore(self, name: str, call: str) -> Side:
        import rlshm.torchstore as ts

        run = self._torchstore_loop()
        source, target = (self._module(name, role).state_dict() for role in ("source", "target"))
        run(ts.put_state_dict(source, name))
        if call == "publish":
            return lambda: run(ts.put_state_dict(source, name))
        return lambda: run(ts.get_state_dict(name, user_state_dict=target))

    @once
    def _torchstore_loop(self) -> Any:
        import rlshm.torchstore as ts

        run = asyncio.new_event_loop().run_until_complete
        self.job.status()  # The adapter finds this workload's supervisor.
        run(ts.initialize())
        self.until_end.callback(lambda: run(ts.shutdown()))
        return run

    def first_publishes(self) -> Side:
        """The slower of the first two publishes of 256 MiB, in a new job."""
        state, numbers = {"weight": torch.ones(64 << 20)}, itertools.count()

        def slower() -> float:
            weights = rlshm.attach(f"first-{next(numbers)}", socket=socket_of(self.job)).weights("policy")
            return max(seconds(lambda: weights.publish(state)) for _ in range(2))

        return Trial(slower)

    def fresh_memory(self) -> Side:
        """A copy of those bytes into huge pages that nothing has touched. Like a version, each is kept."""
        source, kept = torch.ones(64 << 20), []

        def copy() -> None:
            kept.append(torch.from_numpy(np.empty(len(source), np.float32)).copy_(source))

        torch.set_num_threads(threads())
        return Trial(lambda: max(seconds(copy) for _ in range(2)))

    def later_publish(self) -> Side:
        state, weights = {"weight": torch.ones(64 << 20)}, self.job.weights("later")
        for _ in range(3):
            weights.publish(state)
        return lambda: weights.publish(state)


class Streams(Workload):
    SHAPE = 4096, 4096

    @once
    def _state(self, name: str) -> dict[str, Any]:
        if name == "gpt2":
            return dict(model.gpt2().state_dict())
        return {f"experts.{number}": torch.ones(128, 512) for number in range(2048)}

    def whole(self, name: str) -> Side:
        weights, state = self.job.weights(name), self._state(name)
        return lambda: weights.publish(state)

    def stream(self, name: str) -> Side:
        weights, state = self.job.weights(name), self._state(name)
        weights.publish(state)
        return lambda: weights.publish(iter(state.items()))

    def one_tensor(self) -> Side:
        return 4 * self.SHAPE[0] * self.SHAPE[1]

    def extra_memory(self) -> Side:
        """Streams tensors that are made one at a time, into buffers that the process has touched already.

        The figure is the growth of the process's peak, so this side comes first in its workload.
        """
        weights, like = self.job.weights("memory"), {str(number): self.SHAPE for number in range(8)}
        self.during_race.callback(self.job.remove, "memory")
        for _ in range(3):
            weights.publish(dict.fromkeys(like, torch.ones(()).expand(self.SHAPE)), like=like)
        before = peak_bytes()
        weights.publish((name, torch.ones(self.SHAPE)) for name in like)
        return peak_bytes() - before
