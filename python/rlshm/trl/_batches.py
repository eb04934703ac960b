"""Getting a batch of completions for the trainer: from the store if they exist, and else from generators."""

import hashlib
import json
import logging
import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._errors import Error, Timeout
from ._exchange import MAX_ATTEMPTS, Exchange, unpack
from ._transformers import describe_model

_SAMPLED_PER_PARAMETER = 16
_CHECK_EVERY_S = 1.0
_WARN_AFTER_S = 30.0

_log = logging.getLogger("rlshm")


@dataclass(frozen=True)
class Batch:
    """The prompts of one call of the `rollout_func`, from all the trainer's processes."""

    step: int
    training: bool
    number: int  # among the step's batches for training, or among those for evaluation
    prompts: list[Any]
    prompt_ids: list[list[int]]
    settings: str  # as JSON
    seed: int
    request_size: int

    @property
    def place(self) -> str:
        return f"{'train' if self.training else 'eval'}-{self.number}"

    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.prompt_ids, self.settings, self.seed]).encode()).hexdigest()

    def seed_from(self, first: int) -> int:
        text = f"{self.seed}/{self.step}/{self.place}/{first}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4]) >> 1


def _fingerprint(model: Any) -> Any:
    """Returns a few values from each parameter. Unlike a hash, they show how far apart two policies are."""
    pieces = []
    for parameter in model.parameters():
        flat = parameter.detach().reshape(-1)
        # An odd stride does not stay in one column of a matrix of even width.
        pieces.append(flat[:: len(flat) // _SAMPLED_PER_PARAMETER | 1].to(model.device, torch.float32))
    return torch.cat(pieces).cpu()


def _distance(one: Any, other: Any) -> float:
    return float((one.double() - other.double()).norm()) if one.shape == other.shape else math.inf


class Batches:
    """The trainer's side of an `Exchange`, for one run of training."""

    def __init__(self, exchange: Exchange, dtype: Any, timeout: float | None) -> None:
        self._exchange, self._dtype, self._timeout = exchange, dtype, timeout
        self._step, self._fingerprint = -1, torch.empty(0)
        self._largest_update = 0.0
        self._version: int | None = None  # of the present policy, once it is published
        self._description: dict[str, Any] | None = None

    def complete(self, batch: Batch, model: Any) -> tuple[dict[str, Any], dict[str, float]]:
        """Returns the batch's columns, and figures for the log."""
        self._observe(model, batch.step)
        record = self._stored_record(batch)
        is_new = record is None
        if record is None:
            record = {
                "id": secrets.token_hex(8),
                "digest": batch.digest(),
                "fingerprint": self._fingerprint,
                "request_size": batch.request_size,
                "version": None,
            }
        keys = {
            first: self._exchange.completions_key(batch.step, record["id"], first)
            for first in range(0, len(batch.prompts), record["request_size"])
        }
        answers: dict[int, Any] = {
            first: None if is_new else self._exchange.find(key) for first, key in keys.items()
        }
        missing = {first: key for first, key in keys.items() if answers[first] is None}
        reused = sum(len(answer["columns"]["completion_ids"]) for answer in answers.values() if answer)
        figures = {"reused": reused / len(batch.prompts), "publish_s": 0.0, "load_s": 0.0, "wait_s": 0.0}
        if missing:
            figures["publish_s"] = self._ask(batch, record, missing, model)
            asked = time.monotonic()
            for first, key in missing.items():
                answers[first] = self._await(key, record["version"], asked)
            # The monotonic clock is the same in every process of a machine.
            figures["wait_s"] = max(0.0, *(answers[first]["finished_s"] - asked for first in missing))
            figures["load_s"] = sum(answers[first]["load_s"] for first in missing)
        return unpack([answer["columns"] for answer in answers.values()], batch.prompt_ids), figures

    def _observe(self, model: Any, step: int) -> None:
        """Notes whether the policy has changed. Loading the best model changes it within a step."""
        fingerprint = _fingerprint(model)
        moved = _distance(fingerprint, self._fingerprint)
        if step != self._step or moved != 0:
            self._version = None
        if step > self._step and math.isfinite(moved):
            self._largest_update = max(self._largest_update, moved)
        self._step, self._fingerprint = step, fingerprint

    def _stored_record(self, batch: Batch) -> dict[str, Any] | None:
        """Returns the record that an earlier trainer left for this batch, if its completions are on-policy.

        Steps that are done again on a GPU round differently, so the policies need only be nearer to each
        other than half an update.
        """
        record: dict[str, Any] | None = self._exchange.find(
            self._exchange.record_key(batch.step, batch.place)
        )
        if record is None:
            return None
        if record["digest"] != batch.digest():
            reason = "for other prompts, sampling settings or seed"
        elif not _distance(record["fingerprint"], self._fingerprint) <= self._largest_update / 2:
            reason = "from other weights"
        else:
            return record
        _log.warning("the completions stored for step %d are %s, so new ones are made", batch.step, reason)
        return None

    def _ask(self, batch: Batch, record: dict[str, Any], missing: dict[int, str], model: Any) -> float:
        """Queues a request for each missing slice, and returns the seconds spent on publishing.

        If the newest version is still that of an earlier trainer's requests, they keep their names. The queue
        then ignores those that it has, so a generator that is at work on one is not joined by a second.
        """
        exchange, publish_s = self._exchange, 0.0
        if record["version"] != exchange.weights.version:
            started = time.monotonic()
            record["version"] = self._publish(model)
            publish_s = time.monotonic() - started
            exchange.job.put(exchange.record_key(batch.step, batch.place), record)
        if self._description is None:
            base = model.get_base_model() if is_peft(model) else model
            self._description = describe_model(base, self._dtype or base.dtype)
            exchange.requests.reopen()
        for first, key in missing.items():
            rows = slice(first, first + record["request_size"])
            message = {
                "key": key,
                "version": record["version"],
                "model": self._description,
                "prompts": batch.prompts[rows],
                "prompt_ids": [np.array(ids, np.int64) for ids in batch.prompt_ids[rows]],
                "settings": batch.settings,
                "seed": batch.seed_from(first),
                "step": batch.step,
                "training": batch.training,
                "asked_s": time.monotonic(),
            }
            exchange.requests.put(message, group=_request_name(key, record["version"]))
        return publish_s

    def _publish(self, model: Any) -> int:
        weights = self._exchange.weights
        if self._version is None or self._version != weights.version:
            options: dict[str, Any] = {"merge": True} if is_peft(model) else {}
            self._version = weights.publish(model, dtype=self._dtype, digest=False, **options)
        return self._version

    def _await(self, key: str, version: int, asked: float) -> Any:
        """Waits for a request's answer, and raises if none can come."""
        exchange, has_warned, shown = self._exchange, False, None
        deadline = math.inf if self._timeout is None else asked + self._timeout
        while True:
            try:
                left = deadline - time.monotonic()
                return exchange.job.get(key, timeout=min(max(left, 0.01), _CHECK_EVERY_S))
            except Timeout:
                failure = exchange.failure_in_batch(key)
            if time.monotonic() >= deadline:
                raise Timeout(f"no completions came in {self._timeout:g} s: {self._advice(failure)}")
            if exchange.weights.version != version:
                raise Error(
                    f"another trainer has published to {exchange.weights.name!r}: "
                    "give each trainer a job or a name= of its own"
                )
            if (name := _request_name(key, version)) in exchange.requests.aside():
                exchange.requests.requeue(name)  # for the next trainer
                failure = failure or "none; the generators were killed"
                raise Error(f"{MAX_ATTEMPTS} generators failed on one request. The last exception: {failure}")
            is_late = not has_warned and time.monotonic() - asked > _WARN_AFTER_S
            if failure != shown or (is_late and not exchange.requests.stats()["leased"]):
                _log.warning("the trainer is waiting for a generator: %s", self._advice(failure))
                has_warned, shown = True, failure

    def _advice(self, failure: str | None) -> str:
        cause = f"a generator has raised {failure}; " if failure else ""
        name = "" if self._exchange.name == "trl" else f" --name {self._exchange.name}"
        return (
            f"{cause}if no generator is running, start `python -m rlshm.trl {self._exchange.job.name}{name}`"
        )


def _request_name(key: str, version: int) -> str:
    return "-".join([*key.split("/")[2:], str(version)])


def is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")
