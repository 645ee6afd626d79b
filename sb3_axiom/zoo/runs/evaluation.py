"""Playing whole episodes with a model or an ONNX file."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.checks import suggestion
from sb3_axiom.envs.values import check_finite

#: A greedy policy may never end an episode of an env that has no time limit, so one is cut after this many steps.
MAX_STEPS = 100_000
_CUT = "an episode was cut after {:,} steps; give the env a time limit, as in --env-kwargs max_episode_steps:1000"


@dataclass(frozen=True)
class Episode:
    """One episode. ``totals`` has the sum of each ``info`` key that was asked for."""

    env_index: int
    reward: float
    length: int
    success: bool | None
    totals: dict[str, float]


class Totals:
    """Adds up some ``info`` keys over the episode under way in each env."""

    def __init__(self, keys: Sequence[str], n_envs: int) -> None:
        self.keys, self.sums = keys, [dict[str, float]() for _ in range(n_envs)]

    def add(self, index: int, info: dict[str, Any]) -> None:
        sums = self.sums[index]
        for key in self.keys:
            if key in info:
                sums[key] = sums.get(key, 0.0) + check_finite(f"info[{key!r}]", info[key])

    def end(self, index: int, info: dict[str, Any], reward: float, length: int) -> Episode:
        """The episode whose last step had this ``info``."""
        sums, self.sums[index], success = self.sums[index], {}, info.get("is_success")
        totals = {key: sums[key] for key in self.keys if key in sums}
        return Episode(
            index, check_finite("reward", reward), int(length), None if success is None else bool(success), totals
        )


def play(
    policy: Any,
    env: VecEnv,
    deterministic: bool = True,
    info_keys: Sequence[str] = (),
    masks: bool = False,
    before_step: Callable[[], object] | None = None,
    seed: int | None = None,
) -> Iterator[Episode]:
    """Yield episodes as they end, for ever.

    :param policy: Anything with SB3's ``predict``.
    :param env: Environments that each hold a ``Monitor``, which tells where an episode really ends.
    :param info_keys: Numbers in ``info`` to add up over each episode.
    :param masks: Pass each env's ``action_masks()`` to ``predict``.
    :param seed: The episodes get the seeds from this one on, so that two policies meet the same ones.
    """
    if seed is not None:
        env.seed(seed)
        for index in range(env.num_envs):
            env.env_method("seed_episodes", seed + index, env.num_envs, indices=[index])
    observation, state = env.reset(), None
    starts, totals = np.ones(env.num_envs, dtype=bool), Totals(info_keys, env.num_envs)
    returns, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
    while True:
        if before_step:
            before_step()
        extra = {"action_masks": np.stack(env.env_method("action_masks"))} if masks else {}
        action, state = policy.predict(observation, state, starts, deterministic, **extra)
        observation, rewards, starts, infos = env.step(action)
        returns, lengths = returns + rewards, lengths + 1
        for index, info in enumerate(infos):
            check_finite("reward", returns[index])
            totals.add(index, info)
            if "episode" in info or lengths[index] >= MAX_STEPS:
                summary = info.get("episode", {"r": returns[index], "l": MAX_STEPS})
                episode = totals.end(index, info, summary["r"], summary["l"])
                if missing := [key for key in info_keys if key not in episode.totals]:
                    raise missing_key(missing[0], info)
                if "episode" in info:
                    returns[index] = lengths[index] = 0
                else:
                    warnings.warn(_CUT.format(MAX_STEPS), stacklevel=2)
                yield episode
        if lengths.max() >= MAX_STEPS:
            observation, state, totals = env.reset(), None, Totals(info_keys, env.num_envs)
            starts, returns[:], lengths[:] = np.ones(env.num_envs, dtype=bool), 0, 0


def missing_key(key: str, info: dict[str, Any]) -> ValueError:
    return ValueError(f"no step of an episode had {key!r} in its info; {suggestion(key, info)}")


def evaluate(policy: Any, env: VecEnv, n_episodes: int, **options: Any) -> list[Episode]:
    """Play ``n_episodes``, with ``play``'s options. Each env has a fixed share, so short ones are not favoured."""
    left = [len(range(index, n_episodes, env.num_envs)) for index in range(env.num_envs)]
    episodes = []
    for episode in play(policy, env, **options):
        if left[episode.env_index]:
            left[episode.env_index] -= 1
            episodes.append(episode)
        if not any(left):
            break
    return episodes
