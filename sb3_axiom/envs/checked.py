"""Stepping a VecEnv for training: what comes back is checked, and can be had as it was before ``VecNormalize``."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_axiom.envs.normalization import observation_moments
from sb3_axiom.envs.vec import leaf_value
from sb3_axiom.jit import kernel
from sb3_axiom.spaces import MASK_KEY, Arrays, Leaf, ObservationCodec

_LARGEST = float(np.finfo(np.float32).max)


class CheckedEnv:
    def __init__(self, env: VecEnv, codec: ObservationCodec) -> None:
        self.env, self.codec = env, codec
        self.vec_normalize = unwrap_vec_normalize(env)
        if self.vec_normalize is not None and MASK_KEY in observation_moments(self.vec_normalize):
            keys = [leaf.name for leaf in codec.inputs if leaf.kind == "box"]
            raise ValueError(f"VecNormalize would normalise {MASK_KEY!r}; give it norm_obs_keys={keys}")
        #: The VecNormalize whose work is redone when sampling. Under a wrapper that changes the observation, such as
        #: VecFrameStack, that cannot be done, and steps are stored as the model sees them.
        self.normalizer = self.vec_normalize
        if self.normalizer is not None and self.normalizer.observation_space != env.observation_space:
            self.normalizer = None
        self._limits = [(leaf, (env.num_envs, *leaf.shape), _limits(leaf)) for leaf in codec.leaves]
        self._reward_limits = (np.array([-_LARGEST]), np.array([_LARGEST]))

    def reset(self, step: int) -> Any:
        """:param step: Which step an error should name."""
        before = self._moments()
        observation = self.env.reset()
        self._check(before, step, observation if self.normalizer is None else self.normalizer.old_obs)
        return observation

    def step(self, actions: Any, step: int) -> VecEnvStepReturn:
        before = self._moments()
        result = observation, rewards, dones, infos = self.env.step(actions)
        if self.normalizer is not None:
            observation = self.normalizer.old_obs
        if self.vec_normalize is not None:
            rewards = self.vec_normalize.old_reward
        self._check(before, step, observation, rewards)
        if any(dones.tolist()):
            self._check(before, step, self.next_observations(observation, dones, infos))
        return result

    def next_observations(self, observation: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """Where each env's step really led: a VecEnv has already reset those that are done.

        :param observation: The step's observation, from before ``normalizer``.
        """
        if not any(dones.tolist()):
            return observation
        arrays = {key: values.copy() for key, values in self.codec.to_arrays(observation).items()}
        for index in np.flatnonzero(dones):
            if (last := infos[index].get("terminal_observation")) is None:
                continue
            last = self.codec.to_arrays(last if self.normalizer is None else self.normalizer.unnormalize_obs(last))
            for leaf in self.codec.leaves:
                value = leaf_value(last, leaf.name, leaf.shape)
                is_rounded = value.dtype.kind == "f" != arrays[leaf.name].dtype.kind
                arrays[leaf.name][index] = np.round(value) if is_rounded else value
        return self.codec.from_arrays(arrays)

    def _moments(self) -> list[tuple[Any, dict[str, Any]]]:
        """VecNormalize's statistics now. An update binds new arrays, so these stay as they are."""
        if self.vec_normalize is None:
            return []
        return [
            (x, vars(x).copy()) for x in (*observation_moments(self.vec_normalize).values(), self.vec_normalize.ret_rms)
        ]

    def _check(
        self, before: list[tuple[Any, dict[str, Any]]], step: int, observation: Any, rewards: Any = None
    ) -> None:
        fault = self._observation_fault(self.codec.to_arrays(observation))
        if fault is None and rewards is not None and not _within(rewards[:, None], *self._reward_limits):
            index = np.flatnonzero(~(np.abs(rewards) <= _LARGEST))[0]
            fault = f"reward of env {index} is {rewards[index]}, not a finite number"
        if fault is not None:
            for moments, state in before:  # They have already taken in the bad value.
                vars(moments).update(state)
            raise ValueError(f"at step {step}, the {fault}")

    def _observation_fault(self, arrays: Arrays) -> str | None:
        for leaf, shape, limits in self._limits:
            values = arrays[leaf.name]
            if values.shape != shape:
                return (
                    f"env's observation {leaf.name!r} has shape {values.shape[1:]}, but its space declares {leaf.shape}"
                )
            if limits is None or (values.dtype != np.float16 and _within(values.reshape(shape[0], -1), *limits)):
                continue
            if fault := leaf.first_fault(values):
                return f"observation {leaf.name!r} of env {fault[0]}: {fault[1]}"
        return None


def _limits(leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """The values that each entry may take; None where its dtype holds no others."""
    if leaf.kind != "box":
        return leaf.low.astype(np.float64).ravel(), leaf.high.astype(np.float64).ravel()
    return (np.full(leaf.size, -_LARGEST), np.full(leaf.size, _LARGEST)) if leaf.dtype.kind == "f" else None


@kernel
def _within(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    within = True
    for i in range(len(values)):
        for j in range(len(low)):
            within &= (low[j] <= values[i, j]) & (values[i, j] <= high[j])
    return within
