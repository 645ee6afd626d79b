"""Seconds until DQN with HerReplayBuffer solves bit flipping: SB3's class, and the same script with our import.

Solved is 90% of the last 100 training episodes. The clock is the process's CPU time on one thread, from the constructor on.
"""

import statistics
import time

import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_axiom import compat

N_BITS, BUDGET, SEEDS = 12, 15_000, range(3)


def solve(cls, seed):
    """The seconds and the steps."""
    start = time.process_time()
    model = cls(
        "MultiInputPolicy", BitFlippingEnv(N_BITS), replay_buffer_class=HerReplayBuffer, learning_rate=1e-3, train_freq=1,
        target_update_interval=500, exploration_final_eps=0.02, buffer_size=100_000, seed=seed, device="cpu",
    )  # fmt: skip

    def is_unsolved(*_):
        return model.num_timesteps % 100 or len(model.ep_success_buffer) < 100 or np.mean(model.ep_success_buffer) < 0.9

    model.learn(BUDGET, lambda *_: bool(is_unsolved()))
    return time.process_time() - start if not is_unsolved() else np.inf, model.num_timesteps


if __name__ == "__main__":
    th.set_num_threads(1)
    medians = []
    for library in (stable_baselines3, compat):
        runs = [solve(library.DQN, seed) for seed in SEEDS]
        medians.append(statistics.median(seconds for seconds, _ in runs))
        print(f"{library.__name__}: " + ", ".join(f"{seconds:.1f} s ({steps:,} steps)" for seconds, steps in runs))
    print(f"{medians[0] / medians[1]:.1f}× sooner, by the median")
