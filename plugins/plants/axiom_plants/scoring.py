"""Rules and trained policies on the same episodes."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Rule = Callable[[Any], Any]
FIRST_SEED = 1000


def as_rule(policy: Any) -> Rule:
    """A model or an ``OnnxPolicy`` as a rule for one episode, which keeps its state."""
    state = None

    def rule(observation: Any) -> Any:
        nonlocal state
        action, state = policy.predict(observation, state, state is None, deterministic=True)
        return action

    return rule


def play(env: gym.Env, rule: Rule, seed: int) -> dict[str, np.ndarray]:
    """One episode: its ``observations``, ``actions`` and ``rewards``, and each number of ``info``, step by step."""
    (observation, _), steps, done = env.reset(seed=seed), [], False
    while not done:
        action = rule(observation)
        following, reward, terminated, truncated, info = env.step(action)
        steps.append({"observations": observation, "actions": action, "rewards": reward, **info})
        observation, done = following, terminated or truncated
    return {key: _column([step[key] for step in steps]) for key in steps[0]}


def _column(values: list[Any]) -> np.ndarray:
    """Sets of different sizes stay an array each."""
    return np.fromiter(values, object) if len(set(map(np.shape, values))) > 1 else np.array(values)


def returns(env: gym.Env, make_rule: Callable[[], Rule], n_episodes: int = 200, key: str = "rewards") -> np.ndarray:
    """Each episode's return, or its sum of ``info[key]``, over the seeds from 1000. Each has a new rule."""
    return np.array([play(env, make_rule(), FIRST_SEED + n)[key].sum() for n in range(n_episodes)])
