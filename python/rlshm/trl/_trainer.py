"""The `rollout_func` of `rlshm.trl`: all that depends on how `GRPOTrainer` works."""

import collections
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any, Self

import torch
from transformers import TrainerCallback

from .._common import whole_number
from .._errors import Error, SchemaError
from .._job import Job
from .._options import number
from ._batches import Batch, Batches
from ._exchange import Exchange, check_names


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Returns the newest complete checkpoint in a trainer's `output_dir`, or None if there is none.

    Pass the result as `resume_from_checkpoint`. With True, the trainer fails if there is no checkpoint yet,
    and takes a checkpoint that was only half written when the last trainer was killed.
    """
    folders = {
        int(match[1]): folder
        for folder in Path(output_dir).glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", folder.name))
    }
    for step in sorted(folders, reverse=True):
        try:
            json.loads((folders[step] / "trainer_state.json").read_bytes())  # The trainer writes it last.
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
        return str(folders[step])
    return None


def _refuse_unsupported(trainer: Any) -> None:
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    is_used = {
        "use_vllm=True": trainer.args.use_vllm,
        "tools=": trainer.tools,
        "environment_factory=": trainer.environment_factories,
        # These need a tokenizer, which generators do not get.
        "stop_strings": trainer.generation_kwargs.get("stop_strings"),
        "token_healing": trainer.generation_kwargs.get("token_healing"),
        "FSDP": trainer.is_fsdp_enabled,
        "DeepSpeed ZeRO-3": deepspeed is not None and deepspeed.zero_stage == 3,
        "a sharded model": any(hasattr(each, "device_mesh") for each in trainer.model.parameters()),
        "a quantized model": getattr(trainer.model, "hf_quantizer", None) is not None,
    }
    if found := [feature for feature, used in is_used.items() if used]:
        raise SchemaError(f"rlshm.trl does not support {', '.join(found)}")


def _refuse_split_batches(trainer: Any) -> None:
    """A trainer that resumes inside a generation batch shuffles it anew, and so would repeat some of it."""
    args = trainer.args
    if args.save_strategy == "steps":
        option = "save_steps"
    elif args.save_strategy == "best" and args.eval_strategy == "steps":
        option = "eval_steps"
    else:
        return
    micro_steps = args.steps_per_generation * args.num_iterations
    span = micro_steps // math.gcd(micro_steps, args.gradient_accumulation_steps)
    if (interval := getattr(trainer.state, option)) % span:
        raise SchemaError(
            f"{option}={interval} would save while a generation batch is partly trained on: with this "
            f"num_iterations and steps_per_generation, it must be a multiple of {span}"
        )


def _settings(trainer: Any) -> str:
    try:
        return json.dumps(trainer.generation_kwargs, sort_keys=True)
    except TypeError as error:
        raise SchemaError(f"generation_kwargs must be plain values that JSON can hold: {error}") from None


def _rank_and_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class _Run(TrainerCallback):  # type: ignore[misc]
    """What a `RolloutFunc` keeps for one trainer, as a callback of that trainer."""

    def __init__(self, owner: "RolloutFunc") -> None:
        self.owner = owner
        self.on_train_begin()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.batches: Batches | None = None
        self._step = -1
        self._counts: collections.Counter[bool] = collections.Counter()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if _rank_and_size()[0] == 0:
            self.owner._connect().forget_steps_before(state.global_step)

    def next_number(self, step: int, training: bool) -> int:
        """Counts a step's batches. Evaluations are counted apart, as a resumed step may lack its own."""
        if step != self._step:
            self._step = step
            self._counts.clear()
        self._counts[training] += 1
        return self._counts[training] - 1


class RolloutFunc:
    """A `rollout_func` for TRL's `GRPOTrainer`, which gets its completions from processes that run `serve`.

    It publishes the trainer's model, with any LoRA merged, and waits for completions from that version. They
    are kept until the trainer saves a checkpoint that includes them, and a trainer that resumes from an
    earlier step gets them again with no generation.

    A generator gets `request_size` prompts at a time; by default, those of one trainer process. `dtype` casts
    the published weights, and `device` keeps them on that GPU. A batch that takes longer than `timeout`
    seconds raises Timeout. Trainers that share a job each need a `name`.
    """

    def __init__(
        self,
        job: Job | str,
        *,
        request_size: int | None = None,
        dtype: Any = None,
        device: Any = None,
        timeout: float | None = None,
        name: str = "trl",
    ) -> None:
        check_names(job, name)
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise SchemaError(f"dtype= is a floating-point type of torch with 16 bits or more, not {dtype!r}")
        if timeout is not None and not number(timeout, "timeout=") > 0:
            raise SchemaError(f"timeout= is a number of seconds above 0, not {timeout!r}")
        self._request_size = None if request_size is None else whole_number(request_size, "request_size=", 1)
        self._job, self._name, self._dtype, self._device, self._timeout = job, name, dtype, device, timeout
        self._exchange: Exchange | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Returns one completion for each prompt. Every process of the trainer calls this."""
        started = time.monotonic()
        _refuse_unsupported(trainer)
        training, settings = trainer.model.training, _settings(trainer)
        if training:
            _refuse_split_batches(trainer)
        prompt_ids, images = trainer._tokenize_prompts(prompts)
        rank, size = _rank_and_size()
        shares: list[Any] = [(prompts, prompt_ids, images is not None)] * size
        if size > 1:
            torch.distributed.all_gather_object(shares, shares[rank])
        if any(has_images for _, _, has_images in shares):
            raise SchemaError("rlshm.trl does not support prompts with images")
        run = self._run_of(trainer)
        batch = Batch(
            step=trainer.state.global_step,
            training=training,
            number=run.next_number(trainer.state.global_step, training),
            prompts=[prompt for share in shares for prompt in share[0]],
            prompt_ids=[ids for share in shares for ids in share[1]],
            settings=settings,
            seed=trainer.args.seed,
            request_size=self._request_size or len(prompts),
        )
        columns, figures = self._complete_on_first_rank(run, batch, trainer.model)
        figures["overhead_s"] = time.monotonic() - started - figures.pop("wait_s") + figures["load_s"]
        for figure, value in figures.items():
            trainer._metrics["train" if training else "eval"][f"rlshm/{figure}"].append(value)
        first = sum(len(share[0]) for share in shares[:rank])
        return {name: rows and rows[first : first + len(prompts)] for name, rows in columns.items()}

    def _run_of(self, trainer: Any) -> _Run:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, _Run) and callback.owner is self:
                return callback
        trainer.add_callback(run := _Run(self))
        return run

    def _connect(self) -> Exchange:
        """Only the first rank attaches, so the trainer's other processes may be on other machines."""
        if self._exchange is None:
            self._exchange = Exchange(self._job, self._name, self._device)
        return self._exchange

    def _complete_on_first_rank(
        self, run: _Run, batch: Batch, model: Any
    ) -> tuple[dict[str, Any], dict[str, float]]:
        rank, size = _rank_and_size()
        outcome: list[Any] = [None]
        if rank == 0:
            try:
                run.batches = run.batches or Batches(self._connect(), self._dtype, self._timeout)
                outcome[0] = run.batches.complete(batch, model)
            except Exception as error:
                if size > 1:
                    torch.distributed.broadcast_object_list([f"{type(error).__name__}: {error}"], src=0)
                raise
        if size > 1:
            torch.distributed.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], str):
            raise Error(f"the trainer's first process got no completions: {outcome[0]}")
        columns, figures = outcome[0]
        return columns, figures

    def close(self) -> None:
        """Makes `serve` return in the generators. A clean exit from `with` does this too."""
        if _rank_and_size()[0] == 0:
            self._connect().requests.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:  # Otherwise the generators stay, for the trainer that resumes.
            self.close()
