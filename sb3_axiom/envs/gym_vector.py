"""A Gymnasium ``VectorEnv`` as one of SB3's VecEnvs."""

import time
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_axiom.envs.values import fitted, missing_part, one_each, padded_rows
from sb3_axiom.envs.wrapper import rows_for
from sb3_axiom.spaces import Arrays, ObservationCodec
from sb3_axiom.spaces.description import describe, flatten

#: In the ``info`` of a step that only reset its env. It is no transition, and must not be stored.
RESET_STEP = "is_reset_step"


class GymVectorEnv(VecEnv):
    """Flattens nested observations, and reports episodes as ``Monitor`` does.

    A VecEnv starts the next episode within the step that ends one. Gymnasium's default is to spend the next step on
    that. Where single envs can be reset, they are. Otherwise the ended env repeats its observation, and its next step is
    marked ``RESET_STEP``.
    """

    def __init__(self, env: VectorEnv, choose_from: str | None = None, max_rows: int | None = None) -> None:
        self.vector_env = env
        # SuperSuit's have the spaces of one env, a list of infos and SB3's way of resetting.
        is_supersuit = not hasattr(env, "single_observation_space")
        prefix = "" if is_supersuit else "single_"
        space, action_space = (getattr(env, f"{prefix}{role}_space") for role in ("observation", "action"))
        n_rows = rows_for(space, action_space, choose_from, max_rows)
        super().__init__(env.num_envs, flatten(space, n_rows=n_rows), action_space)
        self._codec = ObservationCodec(describe(self.observation_space))
        self._is_flat = self.observation_space is space
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        mode = "SameStep" if is_supersuit else getattr(mode, "value", mode)
        # A vector wrapper may refuse to reset some envs only, and a worker without shared memory would reset twice.
        can_reset_some = type(env) in (SyncVectorEnv, AsyncVectorEnv) and hasattr(env, "autoreset_mode")
        can_reset_some &= getattr(env, "shared_memory", True)
        self._resets_ended = mode == "Disabled" or (mode == "NextStep" and can_reset_some)
        self.has_reset_steps = mode == "NextStep" and not can_reset_some
        self._started = time.time()

    def vector_wrappers(self) -> Iterator[str]:
        """Their names, outermost first."""
        env = self.vector_env
        while isinstance(env, VectorWrapper):
            yield type(env).__name__
            env = env.env

    def reset(self) -> Any:
        observation, info = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos, self._last = self._split(info), self._arrays(observation, self.num_envs)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._is_resetting = np.zeros(self.num_envs, np.bool_)
        return self._codec.from_arrays(self._last)

    def step_async(self, actions: Any) -> None:
        if isinstance(self.action_space, gym.spaces.Tuple | gym.spaces.Dict):
            empty: Any = create_empty_array(self.action_space, self.num_envs)
            actions = concatenate(self.action_space, actions, empty)
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, terminated, truncated, info = self.vector_env.step(self._actions)
        arrays, infos = self._arrays(observation, self.num_envs), self._split(info)
        rewards = one_each("reward", rewards, self.num_envs).astype(np.float32)
        terminated, dones = np.asarray(terminated, np.bool_), np.logical_or(terminated, truncated)
        self._returns += rewards
        self._lengths += ~self._is_resetting
        for index in np.flatnonzero(self._is_resetting).tolist():
            infos[index][RESET_STEP] = True
        for index in np.flatnonzero(dones).tolist():
            self._end_episode(index, arrays, infos[index], bool(terminated[index]))
        if dones.any() and (self._resets_ended or self.has_reset_steps):
            first = self._last
            if self._resets_ended:
                first = self._arrays(_reset_some(self.vector_env, dones), self.num_envs)
            for key, values in arrays.items():
                values[dones] = first[key][dones]
        self._last, self._is_resetting = arrays, dones & self.has_reset_steps
        return self._codec.from_arrays(arrays), rewards, dones, infos

    def _end_episode(self, index: int, arrays: Arrays, info: dict[str, Any], terminated: bool) -> None:
        given = info.pop("final_obs", info.get("terminal_observation"))
        last = {key: values[index].copy() for key, values in arrays.items()} if given is None else self._arrays(given)
        info.update(info.pop("final_info", None) or {})
        info.update({"terminal_observation": self._codec.from_arrays(last), "TimeLimit.truncated": not terminated})
        episode = {"r": self._returns.item(index), "l": self._lengths.item(index), "t": time.time() - self._started}
        info.setdefault("episode", episode)
        self._returns[index] = self._lengths[index] = 0

    def _arrays(self, observation: Any, n_envs: int | None = None) -> Arrays:
        arrays = {}
        for leaf in self._codec.leaves:
            try:
                value = self._codec.to_arrays(observation)[leaf.name] if self._is_flat else leaf.pick(observation)
            except LookupError:
                raise missing_part(leaf.name) from None
            if leaf.row is not None:
                pad = partial(padded_rows, leaf, action_space=self.action_space)
                value = pad(value) if n_envs is None else list(map(pad, value))
            arrays[leaf.name] = fitted(leaf.name, value, leaf.shape, leaf.dtype, n_envs)
        return arrays

    def _split(self, info: Any) -> list[dict[str, Any]]:
        return [_own_info(info, i) if isinstance(info, dict) else dict(info[i]) for i in range(self.num_envs)]

    def close(self) -> None:
        self.vector_env.close()

    def has_attr(self, attr_name: str) -> bool:
        base = self.vector_env.unwrapped
        # Asking a worker for what it lacks would end it.
        return all(base.call("has_wrapper_attr", attr_name)) if hasattr(base, "call") else hasattr(base, attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name != "render_mode" and hasattr(self.vector_env.unwrapped, "call"):
            return self.env_method("get_wrapper_attr", attr_name, indices=indices)
        return [getattr(self.vector_env.unwrapped, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if indices is not None:
            raise NotImplementedError("a Gymnasium vector env sets an attribute on all its envs; leave indices out")
        base: Any = self.vector_env.unwrapped
        base.set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Gymnasium calls it on every env; ``indices`` picks among the results."""
        base: Any = self.vector_env.unwrapped
        results = base.call(method_name, *args, **kwargs)
        return [results[index] for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


class _ResetMask(dict[str, np.ndarray]):
    """Options that say which envs to reset.

    Gymnasium pops the mask, so that a wrapper such as ``RecordEpisodeStatistics`` would take all envs for reset. And it
    hands what is left, ``{}``, to the envs, whose other resets get None. So the mask stays, and a worker receives None.
    """

    def pop(self, key: str, default: Any = None) -> Any:
        return self.get(key, default)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_ResetMask":
        return self


def _reset_some(env: VectorEnv, mask: np.ndarray) -> Any:
    """Reset these envs with no options, as Gymnasium's autoreset does, and return the observations of all."""
    base, options = env.unwrapped, _ResetMask(reset_mask=mask.copy())
    if not isinstance(base, SyncVectorEnv):
        return env.reset(options=options)[0]
    envs: Any = base.envs
    base.envs = [SimpleNamespace(reset=lambda each=each, **_: each.reset()) for each in envs]  # type: ignore[misc]
    try:
        return env.reset(options=options)[0]
    finally:
        base.envs = envs


def _own_info(info: dict[Any, Any], index: int) -> dict[str, Any]:
    """One env's part of Gymnasium's batched ``info``, in which ``_key`` says which envs have ``key``."""
    own = {}
    for key, values in info.items():
        is_presence = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_presence and (f"_{key}" not in info or info[f"_{key}"][index]):
            if isinstance(values, dict):
                own[key] = _own_info(values, index)
            else:
                own[key] = values[index] if isinstance(values, list) or np.ndim(values) else values
    return own
