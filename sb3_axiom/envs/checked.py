"""Stepping a VecEnv for training: what comes back is checked, and can be had as it was before ``VecNormalize``."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_axiom.envs.gym_vector import GymVectorEnv
from sb3_axiom.envs.lean import LeanVecEnv, last_before
from sb3_axiom.envs.normalization import observation_moments
from sb3_axiom.envs.probes import layers
from sb3_axiom.envs.raw_stack import RawStack
from sb3_axiom.envs.values import BadValue, fitted, one_each, part, warn_of_lost_ends
from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.spaces import Arrays, Leaf, ObservationCodec

_LARGEST = float(np.finfo(np.float32).max)
#: After so many time limits whose last observation looks lost, and none whose does not, the user is told.
_SUSPECT_ENDS = 3

_Moments = Sequence[tuple[Any, dict[str, Any]]]


class CheckedEnv:
    """Whatever the VecEnv, its observations come in new arrays of their space's shape and type."""

    def __init__(self, env: VecEnv, codec: ObservationCodec) -> None:
        self.env, self.codec = env, codec
        self.vec_normalize = unwrap_vec_normalize(env)
        normalized = () if self.vec_normalize is None else observation_moments(self.vec_normalize)
        for leaf in (x for x in codec.leaves if x.name in normalized and (x is codec.mask or x.has_rows)):
            keys = [x.name for x in codec.inputs if x.kind == "box" and not x.has_rows]
            what = (
                repr(leaf.name) if leaf is codec.mask else f"each row of {leaf.name!r} differently, and its padding too"
            )
            fix = f"norm_obs_keys={keys}" if keys else "norm_obs=False"
            raise ValueError(f"VecNormalize would normalise {what}; give it {fix}")
        #: The VecNormalize whose work is redone when sampling. Under a wrapper that changes the observation, such as
        #: VecFrameStack, that cannot be done, and observations are stored as the model sees them.
        self.normalizer = self.vec_normalize
        self.raw_stack: RawStack | None = None
        if self.normalizer is not None and self.normalizer.observation_space != env.observation_space:
            self.raw_stack = RawStack.of(env, self.normalizer)
            self.normalizer = None
        base = layers(env)[-1]
        self.has_reset_steps = isinstance(base, GymVectorEnv) and base.has_reset_steps
        self._n_envs, self.is_lean = env.num_envs, type(env) is LeanVecEnv
        self._limits = [(leaf, limits) for leaf in codec.leaves if (limits := _limits(leaf)) is not None]
        self._ends_to_watch = 0 if isinstance(base, LeanVecEnv) else _SUSPECT_ENDS
        self._previous: Any = None

    def reset(self, step: int) -> Any:
        """:param step: Which step an error should name."""
        before = self._moments()
        try:
            observation, self._previous = self._owned(self.env.reset())
            _check_observation(self._limits, self.codec.to_arrays(self._previous))
        except BadValue as fault:
            refuse(fault, step, before)
        return observation

    def step(self, actions: Any, step: int) -> VecEnvStepReturn:
        """:param actions: None for a ``LeanVecEnv`` that has already advanced."""
        before = self._moments()
        try:
            observation, rewards, dones, infos = self.env.outcome() if actions is None else self.env.step(actions)  # type: ignore[attr-defined]
            raw = observation
            if not self.is_lean:
                observation, raw = self._owned(observation)
                rewards = one_each("reward", rewards, self._n_envs).astype(np.float32, copy=False)
                dones = one_each("done", dones, self._n_envs).astype(np.bool_, copy=False)
            _check_observation(self._limits, self.codec.to_arrays(raw))
            _check_rewards(rewards if self.vec_normalize is None else np.ravel(self.vec_normalize.old_reward))
            if True in dones.tolist():
                last = self.next_observations(raw, dones, infos)
                _check_observation(self._limits, self.codec.to_arrays(last))
                if self._ends_to_watch:
                    self._watch_ends(last, raw, dones, infos)
        except BadValue as fault:
            refuse(fault, step, before)
        self._previous = raw
        return observation, rewards, dones, infos

    def checking(self) -> list[Step]:
        """The steps that check what a bare ``LeanVecEnv`` has in its buffers, and raise ``BadValue``."""
        env: Any = self.env
        arrays = self.codec.to_arrays(env.buf_obs.get(None, env.buf_obs))
        limited = [
            (arrays[x.name], limits, partial(_check_observation, self._limits, arrays)) for x, limits in self._limits
        ]
        limited.append((env.buf_rews, np.array([[-_LARGEST], [_LARGEST]]), partial(_check_rewards, env.buf_rews)))
        return [Call(_is_outside, x.reshape(-1), limits, on_failure=explain) for x, limits, explain in limited]

    def next_observations(self, observation: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """Where each env's step really led: a VecEnv has already reset those that are done.

        :param observation: The step's observation, from before ``normalizer``.
        """
        if True not in dones.tolist():
            return observation
        arrays = {key: values.copy() for key, values in self.codec.to_arrays(observation).items()}
        for index in dones.nonzero()[0].tolist():
            if (last := infos[index].get("terminal_observation")) is None:
                continue
            last = self.codec.to_arrays(last if self.normalizer is None else last_before(self.normalizer, index, last))
            for leaf in self.codec.leaves:
                value = part(last, leaf.name)
                if self.normalizer is not None and leaf.dtype.kind != "f":
                    value = np.round(np.asarray(value, np.float64))
                arrays[leaf.name][index] = fitted(leaf.name, value, leaf.shape, leaf.dtype)
        return self.codec.from_arrays(arrays)

    def _owned(self, observation: Any) -> tuple[Any, Any]:
        """The observation as the model sees it, and as it was before ``normalizer``."""
        if self.normalizer is None:
            observation = self._fitted(observation)
            return observation, observation
        raw = self.normalizer.old_obs = self._fitted(self.normalizer.old_obs)
        # Without norm_obs, VecNormalize passes on a copy in whatever form it got.
        return observation if self.normalizer.norm_obs else self._fitted(observation), raw

    def _fitted(self, observation: Any) -> Any:
        given = self.codec.to_arrays(observation)
        return self.codec.from_arrays(
            {x.name: fitted(x.name, part(given, x.name), x.shape, x.dtype, self._n_envs) for x in self.codec.leaves}
        )

    def _watch_ends(self, last: Any, first: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """A VecEnv that we cannot reach into may reset an env whose last observation it has not copied."""

        def equals_last(observation: Any, index: int) -> bool:
            arrays, lasts = self.codec.to_arrays(observation), self.codec.to_arrays(last)
            return all(np.allclose(arrays[key][index], lasts[key][index], atol=1e-6) for key in lasts)

        for index in np.flatnonzero(dones).tolist():
            if not (self._ends_to_watch and infos[index].get("TimeLimit.truncated")):
                continue
            if not equals_last(first, index):
                self._ends_to_watch = 0
            elif self._previous is not None and not equals_last(self._previous, index):
                self._ends_to_watch -= 1
                if not self._ends_to_watch:
                    warn_of_lost_ends()

    def _moments(self) -> _Moments:
        """VecNormalize's statistics now. An update binds new arrays, so these stay as they are."""
        if self.vec_normalize is None:
            return []
        return [
            (x, vars(x).copy()) for x in (*observation_moments(self.vec_normalize).values(), self.vec_normalize.ret_rms)
        ]


def _check_observation(limited: list[tuple[Leaf, np.ndarray]], arrays: Arrays) -> None:
    for leaf, limits in limited:
        values = arrays[leaf.name]
        if values.dtype.char != "e" and not _is_outside(values.ravel(), limits):  # numba has no float16.
            continue
        if fault := leaf.first_fault(values):
            raise BadValue(f"the observation {leaf.name!r} of env {fault[0]}: {fault[1]}")


def _check_rewards(rewards: np.ndarray) -> None:
    for index, reward in enumerate(rewards.tolist()):
        if not -_LARGEST <= reward <= _LARGEST:
            raise BadValue(f"the reward of env {index} is {reward}, not a finite number")


def refuse(fault: BadValue, step: int, before: _Moments = ()) -> NoReturn:
    for moments, state in before:  # They may have taken in the bad value.
        moments.__dict__.update(state)
    raise ValueError(f"at step {step}, {fault}") from fault.__cause__


def _limits(leaf: Leaf) -> np.ndarray | None:
    """The least and the most that each entry may be; None where its dtype holds no others."""
    if leaf.kind != "box":
        return np.array([leaf.low.ravel(), leaf.high.ravel()], np.float64)
    return np.repeat([[-_LARGEST], [_LARGEST]], leaf.size, axis=1) if leaf.dtype.kind == "f" else None


@kernel
def _is_outside(values: np.ndarray, limits: np.ndarray) -> bool:
    within, size = True, limits.shape[1]
    for start in range(0, len(values), max(size, 1)):
        for j in range(size):
            within &= (limits[0, j] <= values[start + j]) & (values[start + j] <= limits[1, j])
    return not within
