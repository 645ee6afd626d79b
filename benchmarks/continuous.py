"""Continuous control on a small budget: the study behind the defaults of SAC and TD3, and their results."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from learning import cpu, greedy_return
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor

from sb3_axiom import AxiomDDPG, AxiomSAC, AxiomTD3
from sb3_axiom.learner.progress import FallingRate

RESULTS = Path(__file__).with_suffix(".jsonl")
CLASSES = {"sac": AxiomSAC, "td3": AxiomTD3, "ddpg": AxiomDDPG, "sb3_sac": SAC}
N_POINTS, N_EPISODES = 10, 10


def arguments(cls, settings):
    options = {key: value for key, value in settings.items() if key in cls.defaults()}
    network = {key: value for key, value in settings.items() if key not in options}
    if isinstance(options.get("learning_rate"), list):
        options["learning_rate"] = FallingRate(*options["learning_rate"])
    if "weight_decay" in network:
        network |= {
            "optimizer_class": th.optim.AdamW,
            "optimizer_kwargs": {"weight_decay": network.pop("weight_decay")},
        }
    return options | {"policy_kwargs": network}


def run(algo, task, steps, seed, settings):
    env, cls = Monitor(gym.make(task)), CLASSES[algo]
    start = time.process_time()
    model = cls("MlpPolicy", env, seed=seed, device="cpu", **(arguments(cls, settings) if settings else {})).learn(
        steps
    )
    seconds = time.process_time() - start
    returns, tenth = np.array(env.get_episode_rewards()), (np.cumsum(env.get_episode_lengths()) - 1) * N_POINTS // steps
    training = [round(returns[tenth == x].mean()) if x in tenth else None for x in range(N_POINTS)]
    final = greedy_return(model, [gym.make(task) for _ in range(N_EPISODES)])
    row = {"algo": algo, "task": task, "steps": steps, "seed": seed, "settings": settings, "cpu": cpu()}
    return row | {"final": round(final, 1), "seconds": round(seconds, 1), "training": training}
