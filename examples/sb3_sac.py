"""Stable-Baselines3's SAC on Pendulum. Only the two lines about the replay buffer are rlshm's."""

from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy

import rlshm.sb3


def main() -> None:
    with rlshm.serve():  # or run `rlshm serve`, and the rows outlive this program
        model = SAC(
            "MlpPolicy",
            "Pendulum-v1",
            replay_buffer_class=rlshm.sb3.ReplayBuffer,
            replay_buffer_kwargs={"job": "pendulum", "n_steps": 3, "gamma": 0.98},
            gamma=0.98,
            learning_rate=3e-3,
            policy_kwargs={"net_arch": [64, 64]},
            seed=1,
        )
        model.learn(4000)
        mean, _ = evaluate_policy(model, model.get_env(), 10)
        print(f"mean return {mean:.0f}, where a random policy gets about -1200")


if __name__ == "__main__":
    main()
