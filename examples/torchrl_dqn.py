"""TorchRL's multi-process collector and DQN loss on CartPole. The buffer and weight sync are rlshm's."""

from typing import Any

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import MultiSyncCollector
from torchrl.data import PrioritizedSampler
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import rlshm.torchrl

CAPACITY, FRAMES, GOAL = 100_000, 60_000, 150


def make_env() -> Any:
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


def learn(job: rlshm.Job) -> float:
    env = make_env()
    actor = QValueActor(MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), spec=env.action_spec)
    explorer = EGreedyModule(env.action_spec, annealing_num_steps=4000, eps_end=0.05)
    loss = DQNLoss(actor, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=0.98)
    optimizer, updater = torch.optim.Adam(loss.parameters(), 2e-3), SoftUpdate(loss, tau=0.05)

    # In place of TensorDictReplayBuffer(storage=LazyTensorStorage(CAPACITY), sampler=..., batch_size=256).
    buffer = rlshm.torchrl.ReplayBuffer(
        job.table("replay", CAPACITY, alpha=0.6),
        sampler=PrioritizedSampler(CAPACITY, 0.6, 0.4),
        batch_size=256,
    )
    collector = MultiSyncCollector(
        [make_env] * 2,
        TensorDictSequential(actor, explorer),
        frames_per_batch=200,
        total_frames=FRAMES,
        replay_buffer=buffer,
        weight_sync_schemes={"policy": rlshm.torchrl.WeightSyncScheme(job.weights("policy"))},
    )
    mean = 0.0
    try:
        for iteration, _ in enumerate(collector, 1):
            for _ in range(40):
                batch = buffer.sample()
                optimizer.zero_grad()
                loss(batch)["loss"].backward()
                optimizer.step()
                updater.step()
                buffer.update_tensordict_priority(batch)
            explorer.step(200)
            collector.update_policy_weights_()
            mean = 2000 / max(1, int(buffer[-2000:]["next", "done"].sum())) if len(buffer) >= 2000 else 0
            if iteration % 10 == 0:
                print(f"{buffer.write_count:6} frames, mean return {mean:.0f}", flush=True)
            if mean >= GOAL:
                break
    finally:
        collector.shutdown()
    return mean


if __name__ == "__main__":
    torch.set_num_threads(1)
    with rlshm.serve():
        print(
            f"the workers' mean return is {learn(rlshm.attach('cartpole')):.0f}, and a random policy gets 22"
        )
