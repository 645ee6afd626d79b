"""The collector: it steps a VecEnv, and puts what came of it into a replay buffer."""

from contextlib import nullcontext
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.envs.checked import CheckedEnv
from sb3_axiom.envs.gym_vector import RESET_STEP
from sb3_axiom.envs.normalization import frozen
from sb3_axiom.learner.streams import Streams
from sb3_axiom.spaces import Arrays


class Collector:
    """Observations and rewards are stored as they were before ``VecNormalize``, whose work is redone when sampling.

    :param replay: Our replay buffer, or what stands for one of SB3's.
    :param streams: For a policy with observation stages, whose features are stored with the observation.
    """

    def __init__(self, env: VecEnv, replay: Any, streams: Streams | None = None) -> None:
        self.codec = replay.observation_codec if streams is None else streams.stages.env_codec
        self.env, self.replay, self.streams = CheckedEnv(env, self.codec), replay, streams
        #: ``step(actions, number)`` is the VecEnv's, checked. An error names the step by that number.
        self.step = self.env.step

    @property
    def normalizer(self) -> Any:
        """The ``VecNormalize`` whose work on the stored steps is redone, or the part of it that is."""
        env = self.env
        return env.raw_stack.reward_normalizer() if env.raw_stack and self.replay.has_raw_rewards else env.normalizer

    def reset(self, number: int = 0, counts_in_statistics: bool = True) -> tuple[Any, Any]:
        """Reset the env, so that no n-step window joins the episodes under way to the next ones.

        :return: The observation as the policy sees it, and as it will be stored.
        """
        env = self.env
        if env.has_reset_steps:
            self.replay.own("a vector env that resets in a step of its own")
        self.replay.cut()
        with frozen(env.vec_normalize) if env.vec_normalize and not counts_in_statistics else nullcontext():
            observation = env.reset(number)
        if env.raw_stack is not None:
            env.raw_stack.reset()
        if self.streams is not None:
            self.streams.restart()
        return observation, observation if env.normalizer is None else env.normalizer.old_obs

    def seen(self, observation: Any) -> Arrays:
        """The VecEnv's current observation by leaf name, as the policy takes it."""
        arrays = self.codec.to_arrays(observation)
        return arrays if self.streams is None else self.streams.seen(arrays)

    def store(
        self,
        last: Any,
        actions: np.ndarray,
        new_obs: Any,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Any,
        into: Any = None,
    ) -> Any:
        """Store the step that was just taken, and give the observation from which the next one will be stored.

        :param last: What ``reset`` or the last ``store`` gave.
        :param actions: Encoded.
        :param into: Another buffer to take it.
        """
        env, replay = self.env, self.replay
        if env.normalizer is not None:
            new_obs, rewards = env.normalizer.old_obs, env.normalizer.old_reward
        options: dict[str, Any] = {}
        if env.raw_stack is not None:
            rewards = env.raw_stack.normalizer.old_reward if replay.has_raw_rewards else rewards
            options |= {"as_given": env.raw_stack.push(dones, infos)} if replay.reward_terms else {}
        if env.has_reset_steps:
            options["envs"] = np.flatnonzero([RESET_STEP not in info for info in infos])
        next_obs = env.next_observations(new_obs, dones, infos)
        if self.streams is not None:
            ends = dones | [RESET_STEP in info for info in infos] if env.has_reset_steps else dones
            last, next_obs = self.streams.advance(
                self.codec.to_arrays(last), actions, self.codec.to_arrays(next_obs), ends
            )
        (replay if into is None else into).add(last, next_obs, actions, rewards, dones, infos, **options)
        return new_obs
