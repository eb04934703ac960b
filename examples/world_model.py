"""A world model's replay loop, as in Dreamer: slices over resets, new steps first, and latents written back.

Each episode shows a cue in its first step and rewards it in the last. Episodes are longer than a slice, so
the recurrent model can learn the reward only from the state that an earlier slice has written back.

    python examples/world_model.py [--no-write-back]
"""

import argparse

import numpy as np
import torch

import rlshm

ENVS, EPISODE, SLICES, SLICE_LEN, STATE = 16, 8, 128, 5, 16


def play(writer: rlshm.Writer, rng: np.random.Generator) -> None:
    """Stores one episode of every environment."""
    cue, step = rng.choice([-1, 1], (ENVS, 1)), np.tile(np.arange(EPISODE), (ENVS, 1))
    first, last = step == 0, step == EPISODE - 1
    writer.extend(
        {
            "obs": np.stack([cue * first, last], -1).astype(np.float32),
            "reward": (cue * last).astype(np.float32),
            "is_first": first,
            "is_last": last,
            "state": np.zeros((ENVS, EPISODE, STATE), np.float32),  # the model's state after this step
        }
    )


class WorldModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.reward = torch.nn.GRUCell(2, STATE), torch.nn.Linear(STATE, 1)

    def forward(self, batch: rlshm.Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The first row of each slice gives only the state to start from."""
        state, states = batch["state"][:, 0], []
        for step in range(1, SLICE_LEN):
            state = self.cell(batch["obs"][:, step], state * ~batch["is_first"][:, step, None])
            states.append(state)
        stacked = torch.stack(states, 1)
        return stacked, self.reward(stacked)[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--no-write-back", action="store_true", help="to see that it is needed")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with rlshm.serve():
        job = rlshm.attach("world-model", framework="torch")
        table = job.table("replay", 1000, mutable=["state"])
        table.seed(0)
        writer, cursor = table.writer(ENVS), table.cursor("learner", slice_len=SLICE_LEN)
        model = WorldModel()
        optimizer, errors = torch.optim.Adam(model.parameters(), 5e-3), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
        for step in range(options.steps):
            if step % 50 == 0:
                play(writer, rng)
            batch = table.sample_slices(SLICES, SLICE_LEN, fresh=cursor)
            states, rewards = model(batch)
            error = (rewards - batch["reward"][:, 1:]) ** 2
            optimizer.zero_grad()
            error.mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            if not options.no_write_back:
                table.update(batch.ids[:, 1:], {"state": states.detach()})
            errors.append(error.detach()[batch["is_last"][:, 1:]])
            if step % 200 == 199:
                print(
                    f"step {step + 1}: squared error of the last reward {torch.cat(errors[-40:]).mean():.3f}"
                )


if __name__ == "__main__":
    main()
