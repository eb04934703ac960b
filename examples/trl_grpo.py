"""TRL's GRPOTrainer teaches SmolLM2 to answer sums briefly and correctly. Another process generates.

Any process may be killed: the run goes on, and each completion is generated once and trained on once.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback, logging
from trl import GRPOConfig, GRPOTrainer

import rlshm
import rlshm.trl

JOB, GROUP_SIZE, BATCH_SIZE, ANSWER_TOKENS, SAVE_EVERY = "grpo", 8, 16, 12, 4


def sums() -> Any:
    def row(a: int, b: int) -> dict[str, Any]:
        system = {"role": "system", "content": "Be brief."}
        return {"prompt": [system, {"role": "user", "content": f"{a} + {b} = ?"}], "answer": str(a + b)}

    return Dataset.from_list([row(a, b) for a in range(1, 6) for b in range(1, 5)])


def reward(completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half is for ending with the right number. Half is for being as short as a digit and an end token."""
    texts = [completion[0]["content"].rstrip(". ") for completion in completions]
    return [
        text.endswith(right) / 2 + min(1, (ANSWER_TOKENS - len(tokens)) / (ANSWER_TOKENS - 2)) / 2
        for text, right, tokens in zip(texts, answer, completion_ids, strict=True)
    ]


class Progress(TrainerCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            note = " (no generation: the completions were stored)" if logs["rlshm/reused"] == 1 else ""
            print(f"step {state.global_step}: reward {logs['reward']:.2f}{note}", flush=True)
            rlshm.attach(JOB).put("log", [each for each in state.log_history if "reward" in each])


def train(options: argparse.Namespace, folder: str) -> None:
    logging.disable_progress_bar()
    config = GRPOConfig(
        folder,
        max_steps=options.steps,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=BATCH_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=ANSWER_TOKENS,
        save_steps=SAVE_EVERY,
        save_total_limit=1,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        disable_tqdm=True,
        report_to="none",
    )
    trainer = GRPOTrainer(
        options.model,
        reward,
        config,
        train_dataset=sums(),
        callbacks=[Progress()],
        rollout_func=rlshm.trl.RolloutFunc(JOB),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=rlshm.trl.last_checkpoint(folder))


def generate() -> None:
    """`python -m rlshm.trl grpo` would do, but this also notes what it generates, for the final count."""
    job = rlshm.attach(JOB)

    def noting(model: Any, request: rlshm.trl.Request) -> dict[str, Any]:
        columns = rlshm.trl.generate(model, request)
        job.put(f"generated/{time.time_ns()}", len(request.prompts))
        return columns

    rlshm.trl.serve(job, generate=noting)


def start(role: Callable[..., None], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "trl.trainer.grpo_trainer"])  # so that a restart is quick
    process = context.Process(target=role, args=arguments, daemon=True)
    process.start()
    return process


def run(options: argparse.Namespace, folder: str, supervisor: rlshm.Supervisor) -> None:
    job = rlshm.attach(JOB)
    job.put("log", [])
    roles: dict[str, tuple[Any, ...]] = {"generator": (generate,), "trainer": (train, options, folder)}
    running = {name: start(*role) for name, role in roles.items()}
    # The trainer dies a step after a checkpoint, so it has finished rollouts that no checkpoint includes.
    victims = [(1, "generator"), (3, "supervisor"), (SAVE_EVERY + 1, "trainer")] if options.chaos else []
    while running["trainer"].exitcode != 0:
        time.sleep(0.05)
        if failed := [name for name, process in running.items() if process.exitcode]:
            raise SystemExit(f"the {failed[0]} failed")
        if victims and len(job.get("log")) >= victims[0][0]:
            victim = victims.pop(0)[1]
            os.kill(running[victim].pid if victim in running else supervisor.pid, signal.SIGKILL)
            print(f"killed the {victim}", flush=True)
            if victim in running:
                running[victim].join()
                running[victim] = start(*roles[victim])
    running["generator"].kill()


def report(job: rlshm.Job) -> None:
    log = job.get("log")
    rewards = [each["reward"] for each in log]
    print(f"the reward went from {statistics.fmean(rewards[:3]):.2f} to {statistics.fmean(rewards[-3:]):.2f}")
    generated = sum(map(job.get, job.keys("generated/")))
    print(f"{generated} completions were generated, and the model was trained on {len(rewards) * BATCH_SIZE}")
    # The first two versions of the weights get new memory, which later versions use again.
    for title, steps in {"the first two steps": log[:2], "later steps": log[2:]}.items():
        if generating := [each for each in steps if not each["rlshm/reused"]]:
            step_s, own_s, publish_s, load_s = (
                statistics.fmean(each[key] for each in generating)
                for key in ("step_time", "rlshm/overhead_s", "rlshm/publish_s", "rlshm/load_s")
            )
            print(
                f"{title}: {own_s / step_s:.2%} in rlshm, or {own_s * 1000:.0f} ms of {step_s:.1f} s "
                f"(publishing {publish_s * 1000:.0f} ms, the generator's loading {load_s * 1000:.0f} ms)"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--chaos", action="store_true", help="kill each process once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, rlshm.serve() as supervisor:
        run(options, folder, supervisor)
        report(rlshm.attach(JOB))
