"""The generator's loop of `rlshm.trl`."""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import Error, SchemaError, Timeout
from .._job import Job
from .._lease import Lease
from .._weights import Weights
from . import _transformers
from ._exchange import Exchange, Request, check_names, pack


class _Policy:
    """The generator's model, and the version of the weights that it has."""

    def __init__(self, model: Any, load: Callable[[Any, Any], object] | None, device: Any) -> None:
        self.model, self._load, self._device = model, load, device
        self._builds_model = model is None and load is None
        self._description: dict[str, Any] | None = None
        self._version = 0

    def reach(self, weights: Weights, version: int, description: dict[str, Any]) -> bool:
        """Gives the model that version, and returns True, unless the trainer has published a later one."""
        if weights.version != version:
            return False
        if self._builds_model and description != self._description:
            self.model = _transformers.build_model(description)
            self._description, self._version = description, 0
        if self._version == version:
            return True
        if self._load is None:
            with torch.device(self._device):
                self._version = weights.bind(self.model)
        else:
            view = weights.view()
            self._load(self.model, view)
            self._version = view.version
        return self._version == version


def _check_arguments(model: Any, generate: Any, load: Any) -> None:
    for what, function in {"generate=": generate, "load=": load}.items():
        if function is not None and not callable(function):
            raise SchemaError(f"{what} is a function, not a {type(function).__name__}")
    if load is None and model is not None and not isinstance(model, torch.nn.Module):
        raise SchemaError(
            f"model is a {type(model).__name__}: pass a torch module, or leave it out to get the trainer's "
            "model, or pass a load= that gives it the weights"
        )
    if generate is None and (model is not None or load is not None) and not hasattr(model, "generate"):
        raise SchemaError("model has no generate method, so serve() needs a generate= function")


def _device_of(device: Any) -> Any:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise SchemaError(f"device={device!r} cannot be used: {error}") from None


class _Generator:
    """Answers requests, one at a time."""

    def __init__(self, exchange: Exchange, policy: _Policy, generate: Callable[[Any, Request], Any]) -> None:
        self._exchange, self._policy, self._generate = exchange, policy, generate
        self._free_since = time.monotonic()

    def run(self) -> int:
        exchange, served = self._exchange, 0
        exchange.requests.reopen()  # An earlier run may have closed the queue.
        while lease := self._take():
            with lease:
                message = lease.groups[0].samples[0]
                try:
                    served += self._answer(message)
                except Exception as error:
                    with contextlib.suppress(Error):
                        exchange.report_failure(message["key"], error)
                    raise
        return served

    def _take(self) -> Lease:
        """A take with no timeout logs that it is still waiting, as a generator does during every step."""
        while True:
            with contextlib.suppress(Timeout):
                return self._exchange.requests.take(timeout=5)

    def _answer(self, message: dict[str, Any]) -> bool:
        """Stores the completions for one request, and returns whether it needed any."""
        job = self._exchange.job
        if message["key"] in job:  # A generator died after it stored them.
            return False
        if not self._policy.reach(self._exchange.weights, message["version"], message["model"]):
            return False  # The trainer has restarted, and asks again for what it still needs.
        request = Request(
            prompts=message["prompts"],
            prompt_ids=[ids.tolist() for ids in message["prompt_ids"]],
            settings=json.loads(message["settings"]),
            seed=message["seed"],
            step=message["step"],
            training=message["training"],
        )
        load_s = max(0.0, time.monotonic() - max(message["asked_s"], self._free_since))
        columns = self._generate(self._policy.model, request)
        self._free_since = time.monotonic()
        packed = pack(columns, len(message["prompts"]), message["model"]["vocabulary"])
        answer = {"columns": packed, "load_s": load_s, "finished_s": self._free_since}
        job.put(message["key"], answer, replace=False)
        return True


def serve(
    job: Job | str,
    model: Any = None,
    *,
    generate: Callable[[Any, Request], Mapping[str, Any]] | None = None,
    load: Callable[[Any, Any], object] | None = None,
    device: Any = None,
    name: str = "trl",
) -> int:
    """Generates for a trainer's `RolloutFunc` until that is closed, and returns how many requests it served.

    Any number of processes may call this, before or after the trainer starts. With no `model`, one like the
    trainer's is built on `device`, which by default is a GPU if there is one. The model is bound to each
    version of the weights. For an engine that cannot be bound, `load(model, state)` is called instead, with
    each version as a read-only state dict.

    `generate(model, request)` returns a dict of lists that have an entry for each prompt: `completion_ids`,
    and optionally `logprobs`, `prompt_ids`, `env_mask` and any columns for the reward functions. If it
    raises, so does this call, and the request goes to another generator.
    """
    check_names(job, name)
    _check_arguments(model, generate, load)
    policy = _Policy(model, load, _device_of(device))
    return _Generator(Exchange(job, name), policy, generate or _transformers.generate).run()
