"""Asynchronous GRPO: a generator and two trainer ranks teach a language model to repeat a word.

A durable queue carries the rollouts. Any process may be killed: the run goes on, and each group is applied
once.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import rlshm

WORDS = ["cat", "dog", "red", "blue", "sun", "moon", "tree", "fish"]
GROUP_SIZE, GROUPS_PER_STEP, ANSWER_TOKENS, SAVE_EVERY, RANKS, CLIP = 8, 2, 3, 4, 2, 0.2


def load(job: rlshm.Job, name: str) -> tuple[Any, rlshm.Weights, rlshm.Queue]:
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    model.register_buffer("version", torch.tensor(0))  # to show which weights made a sample
    weights = job.weights("policy")
    queue = job.queue(
        "rollouts", group_size=GROUP_SIZE, max_lag=12, weights=weights, durable=True, capacity=4
    )
    return model, weights, queue


def log_probs(model: Any, tokens: Any) -> Any:
    logits = model(tokens[:, :-1], logits_to_keep=ANSWER_TOKENS).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, -ANSWER_TOKENS:, None])[..., 0]


def generate(job: rlshm.Job, name: str, groups: int) -> None:
    model, weights, queue = load(job, name)
    model.requires_grad_(False)
    tokenizer, version = AutoTokenizer.from_pretrained(name), 0
    for number in range(job.get("cursor") if "cursor" in job else 0, groups):
        version = weights.bind(model, newer_than=version)
        word = WORDS[number % len(WORDS)]
        tokens = fresh = torch.tensor([tokenizer.encode(f"Say {word}: {word} {word}")] * GROUP_SIZE)
        cache, step_log_probs = None, []
        for _ in range(ANSWER_TOKENS):
            output = model(fresh, cache=cache, logits_to_keep=1)
            choice = torch.distributions.Categorical(logits=output.logits[:, -1])
            fresh, cache = choice.sample()[:, None], output.past_key_values
            step_log_probs.append(choice.log_prob(fresh[:, 0]))
            tokens = torch.cat([tokens, fresh], 1)
        for index, answer in enumerate(tokens[:, -ANSWER_TOKENS:]):
            sample = {
                "tokens": tokens[index],
                "log_probs": torch.stack(step_log_probs, 1)[index],
                "reward": statistics.fmean(tokenizer.decode(token) == f" {word}" for token in answer),
                "made_by": int(model.version),
            }
            queue.put(sample, group=f"prompt-{number}", index=index, version=version)
        job.put("cursor", number + 1)  # If a group is made again, the queue adds only what it lacked.
    queue.close()


def backward(model: Any, group: rlshm.Rollouts) -> None:
    assert group.versions == [sample["made_by"] for sample in group.samples]
    tokens, before = (
        torch.stack([sample[key] for sample in group.samples]) for key in ("tokens", "log_probs")
    )
    rewards = torch.tensor([sample["reward"] for sample in group.samples])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    ratios = (log_probs(model, tokens) - before).exp()
    (-torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()).backward()


class Trainer:
    """One rank of the trainer. It trains only the model's last block, so that two cores suffice."""

    def __init__(self, job: rlshm.Job, name: str, rank: int) -> None:
        self.job, self.rank = job, rank
        self.model, self.weights, self.queue = load(job, name)
        blocks = next(each for each in self.model.modules() if isinstance(each, torch.nn.ModuleList))
        self.model.requires_grad_(False)
        self.block = blocks[-1].requires_grad_()
        self.optimizer = torch.optim.Adam(self.block.parameters(), lr=1e-4, fused=True)
        self.applied: list[tuple[str, float]] = []

    def save(self) -> None:
        """Saves the trainer's state with a queue mark, in one put, so that the two always match."""
        before = self.job.view("trainer")["mark"] if "trainer" in self.job else 0
        state = {"block": self.block.state_dict(), "optimizer": self.optimizer.state_dict()}
        self.job.put(
            "trainer", state | {"applied": self.applied, "mark": self.queue.mark(), "mark_before": before}
        )
        self.queue.release(before)

    def resume(self, ranks: rlshm.Group) -> None:
        """Goes back to the saved state, and has the queue hand out again the groups applied since then."""
        ranks.barrier()
        if self.rank == 0 and "trainer" not in self.job:
            self.save()
        ranks.barrier()
        saved = self.job.get("trainer")
        self.block.load_state_dict(saved["block"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.applied = saved["applied"]
        if self.rank == 0:
            self.queue.release(saved["mark_before"])  # in case save() was killed before it released this mark
            self.queue.rewind(saved["mark"])
            self.publish()

    def publish(self) -> None:
        self.model.version.fill_(self.weights.version + 1)
        self.weights.publish(self.model)

    def step(self, ranks: rlshm.Group) -> bool:
        with self.queue.take(GROUPS_PER_STEP, ranks=ranks) as lease:
            self.optimizer.zero_grad()
            for index in ranks.shard(len(lease.groups)):
                backward(self.model, lease.groups[index])
            ranks.sum_gradients(self.block.parameters())
            self.optimizer.step()
        self.applied += [
            (each.name, statistics.fmean(s["reward"] for s in each.samples)) for each in lease.groups
        ]
        if self.rank == 0 and lease:
            self.publish()
            print(
                f"{len(self.applied)} groups: reward {mean_reward(self.applied[-GROUPS_PER_STEP:]):.2f}",
                flush=True,
            )
        if self.rank == 0 and (not lease or len(self.applied) % (SAVE_EVERY * GROUPS_PER_STEP) == 0):
            self.save()
        return bool(lease)


def train(job: rlshm.Job, name: str, rank: int) -> None:
    trainer = Trainer(job, name, rank)
    while True:
        with contextlib.suppress(rlshm.PeerDied), job.group("trainers", rank, RANKS) as ranks:
            trainer.resume(ranks)
            while trainer.step(ranks):
                pass
            return


def mean_reward(applied: list[tuple[str, float]]) -> float:
    return statistics.fmean(reward for _, reward in applied)


def main(name: str, groups: int, chaos: bool) -> None:
    job, context = rlshm.attach("grpo", framework="torch"), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.gpt2.modeling_gpt2"])  # so that a restart is quick
    roles = {"the generator": (generate, groups)} | {f"rank {rank}": (train, rank) for rank in range(RANKS)}
    victims = (
        {groups // 4: "rank 1", groups // 2: "the generator", 3 * groups // 4: "rank 0"} if chaos else {}
    )
    running: dict[str, Any] = dict.fromkeys(roles)
    while any(process is None or process.exitcode != 0 for process in running.values()):
        for role, process in running.items():
            if process is not None and (process.exitcode or 0) > 0:
                raise SystemExit(f"{role} failed")
            if process is None or process.exitcode:
                running[role] = context.Process(
                    target=roles[role][0], args=(job, name, roles[role][1]), daemon=True
                )
                running[role].start()
        if victims and "cursor" in job and job.get("cursor") >= min(victims):
            running[victim := victims.pop(min(victims))].kill()
            print(f"killed {victim}", flush=True)
        time.sleep(0.1)
    applied, stats = job.view("trainer")["applied"], job.queue("rollouts").stats()
    first, last = mean_reward(applied[: groups // 5]), mean_reward(applied[-(groups // 5) :])
    print(f"the reward went from {first:.2f} to {last:.2f}")
    print(f"of {groups} groups, {len(dict(applied))} were applied, in {len(applied)} uses;", end=" ")
    print(
        f"{stats['stale']} were stale, and {stats['replayed'] + stats['redelivered']} were handed out again"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--groups", type=int, default=60)
    parser.add_argument("--chaos", action="store_true", help="kill each process once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state, rlshm.serve(state):
        main(options.model, options.groups, options.chaos)
