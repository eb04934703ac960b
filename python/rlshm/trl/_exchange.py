"""What a GRPO trainer and its generators share through a job.

For each batch of prompts the trainer stores a record, and queues a request for each slice of the batch. A
generator stores a request's completions, and only then acknowledges the request. Records and completions
stay until a checkpoint of the trainer includes their step.

    weights  NAME.policy
    queue    NAME.requests
    key      NAME/batches/STEP/PLACE           the record: an id, and which prompts and policy the batch had
    key      NAME/completions/STEP/ID/FIRST    the answer to the request that starts at prompt FIRST
    key      NAME/failure                      the last exception of a generator, and its completions' key
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import _job
from .._errors import NotFound, SchemaError

# A request that has ended this many generators is set aside, and the trainer raises an error.
MAX_ATTEMPTS = 3

# These columns have a number for each token. They are stored as arrays, which is much faster than as lists.
_TOKEN_COLUMNS = {
    "prompt_ids": torch.int64,
    "completion_ids": torch.int64,
    "logprobs": torch.float32,
    "env_mask": torch.int64,
}


@dataclass(frozen=True)
class Request:
    """Prompts that each need one completion. A prompt is repeated for each member of its rollout group."""

    prompts: list[Any]
    """The prompts as the data set has them: texts, or lists of messages."""
    prompt_ids: list[list[int]]
    """The prompts' tokens, with the trainer's chat template applied."""
    settings: dict[str, Any]
    """The trainer's sampling settings, as keywords of transformers' `generate`."""
    seed: int
    """A seed for sampling, which depends only on the trainer's seed and the request's place in the run."""
    step: int
    """How many optimizer steps the policy has had."""
    training: bool
    """False if the completions are for an evaluation."""


def check_names(job: object, name: object) -> None:
    if not isinstance(job, _job.Job | str):
        raise SchemaError(f"job is an rlshm.Job or a job's name, not a {type(job).__name__}")
    if not isinstance(name, str) or not name or "/" in name:
        raise SchemaError(f'name= is a text that is not empty and has no "/", not {name!r}')


class Exchange:
    """The weights, the queue and the keys that go by one name in a job."""

    def __init__(self, job: _job.Job | str, name: str, device: Any = None) -> None:
        self.job: _job.Job = (
            _job.attach(job, framework="torch") if isinstance(job, str) else _job.reopen(job, "torch")
        )
        self.name = name
        self.weights = self.job.weights(f"{name}.policy", device=device)
        self.requests = self.job.queue(f"{name}.requests", max_attempts=MAX_ATTEMPTS, repeats="skip")
        self._failure_key = f"{name}/failure"

    def record_key(self, step: int, place: str) -> str:
        return f"{self.name}/batches/{step}/{place}"

    def completions_key(self, step: int, batch_id: str, first: int) -> str:
        return f"{self.name}/completions/{step}/{batch_id}/{first}"

    def find(self, key: str) -> Any:
        """Returns a key's value, or None."""
        try:
            return self.job.get(key)
        except NotFound:
            return None

    def report_failure(self, completions_key: str, error: Exception) -> None:
        self.job.put(self._failure_key, (completions_key, f"{type(error).__name__}: {error}"))

    def failure_in_batch(self, completions_key: str) -> str | None:
        """Returns the last exception of a generator, if it was raised for the batch that has this key."""
        failed_key, text = self.find(self._failure_key) or ("", None)
        return text if failed_key.rpartition("/")[0] == completions_key.rpartition("/")[0] else None

    def forget_steps_before(self, step: int) -> None:
        """Deletes the records first, since a record with no completions counts as still being generated."""
        for prefix in (f"{self.name}/batches/", f"{self.name}/completions/"):
            for key in self.job.keys(prefix):
                if int(key.removeprefix(prefix).partition("/")[0]) < step:
                    with contextlib.suppress(NotFound):
                        self.job.delete(key)


def _token_array(row: Any, column: str, index: int) -> Any:
    wanted = _TOKEN_COLUMNS[column]
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        array = torch.as_tensor(row)
        if array.ndim == 1 and len(array) and (wanted.is_floating_point or not array.is_floating_point()):
            return array.detach().to("cpu", wanted)
    kind = "numbers" if wanted.is_floating_point else "integers"
    raise SchemaError(f"{column}[{index}] must be a list of one or more {kind}, not {row!r:.60}")


def pack(columns: Any, count: int, vocabulary: int) -> dict[str, list[Any]]:
    """Checks what a generate function returned for `count` prompts, and makes it ready to store.

    Stored completions are used again after a restart, so a bad one would stop every later trainer too.
    """
    if not isinstance(columns, Mapping) or columns.get("completion_ids") is None:
        raise SchemaError(f'generate must return a dict with "completion_ids", not {columns!r:.60}')
    packed = {}
    for column, rows in columns.items():
        if rows is None:
            continue
        if isinstance(rows, str | bytes | Mapping) or not hasattr(rows, "__len__") or len(rows) != count:
            raise SchemaError(f"{column!r} must be a list with an entry for each of the {count} prompts")
        is_tokens = column in _TOKEN_COLUMNS
        packed[column] = [_token_array(row, column, at) if is_tokens else row for at, row in enumerate(rows)]
    for column in {"prompt_ids", "completion_ids"} & packed.keys():
        for index, row in enumerate(packed[column]):
            if row.min() < 0 or row.max() >= vocabulary:
                raise SchemaError(f"{column}[{index}] has a token outside the vocabulary of {vocabulary}")
    for column in {"logprobs", "env_mask"} & packed.keys():
        for index, (row, tokens) in enumerate(zip(packed[column], packed["completion_ids"], strict=True)):
            if len(row) != len(tokens):
                raise SchemaError(f"{column}[{index}] has {len(row)} entries for {len(tokens)} tokens")
    return packed


def unpack(parts: list[dict[str, list[Any]]], prompt_ids: list[list[int]]) -> dict[str, Any]:
    """Joins the results of `pack` for one batch into what a `rollout_func` returns.

    The parts may come from different generate functions, so a column may be missing from some.
    """
    names = dict.fromkeys(["prompt_ids", "logprobs", *(name for part in parts for name in part)])
    columns: dict[str, Any] = {name: [] for name in names}
    for part in parts:
        for name in names:
            if name not in part:
                columns[name] += [None] * len(part["completion_ids"])
            else:
                columns[name] += [row.tolist() if name in _TOKEN_COLUMNS else row for row in part[name]]
    for index, tokens in enumerate(columns["completion_ids"]):
        columns["prompt_ids"][index] = columns["prompt_ids"][index] or prompt_ids[index]
        if "env_mask" in columns:
            columns["env_mask"][index] = columns["env_mask"][index] or [1] * len(tokens)
    if None in columns["logprobs"]:
        columns["logprobs"] = None
    return columns
