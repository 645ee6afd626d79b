"""``wrap_env``: nested observations and action masks, in a form that SB3's VecEnvs can carry."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_axiom.checks import check_integer
from sb3_axiom.envs.values import missing_part, padded_rows, reset_env
from sb3_axiom.runtime.spaces.sets import stacked
from sb3_axiom.spaces import MASK_KEY, ActionCodec, ObservationCodec
from sb3_axiom.spaces.description import describe, flatten, is_flat, row_counts

MASK_METHOD = "action_masks"
Rows = Mapping[str, int]


def has_mask_key(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def wrap_env(env: gym.Env, choose_from: str | None = None, max_rows: int | None = None) -> gym.Env:
    """Flatten a nested observation, pad each Sequence, and put the result of ``env.action_masks()`` into it.

    Nested keys are joined with dots. With a mask, a plain observation becomes ``{"obs": ..., "action_mask": ...}``.
    An environment that needs neither is returned as it is. A model wraps a raw environment itself; call this for one
    that goes into your own VecEnv or ``EvalCallback``: ``make_vec_env(env_id, wrapper_class=wrap_env)``.

    :param choose_from: The model's. With neither this nor ``max_rows``, a Sequence gets a row for each Discrete action.
    :param max_rows: The model's.
    """
    if not isinstance(env, gym.Env):
        raise TypeError(
            f"wrap_env takes a Gymnasium env, not a {type(env).__name__}; for a VecEnv, wrap each env inside it: "
            "make_vec_env(env_id, wrapper_class=wrap_env)"
        )
    return padded_env(env, rows_for(env.observation_space, env.action_space, choose_from, max_rows))


def rows_for(space: spaces.Space, action_space: spaces.Space, choose_from: str | None, max_rows: int | None) -> Rows:
    """``row_counts``, with a row for each Discrete action where neither argument is given."""
    if max_rows is not None:
        check_integer("max_rows", max_rows, 1)
    elif choose_from is None and isinstance(action_space, spaces.Discrete):
        max_rows = int(action_space.n)
    return row_counts(space, action_space, choose_from, max_rows)


def padded_env(env: gym.Env, n_rows: Rows) -> gym.Env:
    """``wrap_env``, with the number of rows for each Sequence by its name."""
    has_method = env.has_wrapper_attr(MASK_METHOD) and callable(env.get_wrapper_attr(MASK_METHOD))
    add_mask = has_method and not has_mask_key(env.observation_space)
    describe(env.observation_space)  # Refuses a part that no model can take.
    return FlatObservation(env, add_mask, n_rows) if add_mask or not is_flat(env.observation_space) else env


class FlatObservation(gym.Wrapper):
    """The wrapper behind ``wrap_env``.

    The mask is read with each observation because a VecEnv resets at once when an episode ends: asked any later,
    ``action_masks()`` would describe the next episode.
    """

    def __init__(self, env: gym.Env, add_mask: bool, n_rows: Rows) -> None:
        super().__init__(env)
        self.n_actions = ActionCodec(describe(env.action_space, "action")).n_actions if add_mask else None
        if self.n_actions == 0:
            raise ValueError(f"the env has {MASK_METHOD}(), but its action space has no discrete choice to mask")
        self.observation_space = flatten(env.observation_space, self.n_actions, n_rows)
        self._codec = codec = ObservationCodec(describe(self.observation_space))
        self._leaves = codec.inputs if add_mask else codec.leaves

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = reset_env(self.env, **kwargs)
        return self._flat(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        flat = self._flat(observation)
        # A VecEnv holds on to the last observation while it resets, which may write into the same arrays.
        return deepcopy(flat) if terminated or truncated else flat, reward, terminated, truncated, info

    def _flat(self, observation: Any) -> Any:
        flat, counts = {}, []
        for leaf in self._leaves:
            try:
                flat[leaf.name] = leaf.pick(observation)
            except LookupError:
                raise missing_part(leaf.name) from None
            if leaf.row is not None:
                counts.append(len(flat[leaf.name]))
                flat[leaf.name] = padded_rows(leaf, flat[leaf.name], self.action_space)
        if self.n_actions is not None:
            mask = self.env.get_wrapper_attr(MASK_METHOD)()
            # One mask for each branch may have rows of different lengths.
            mask = (
                np.concatenate(mask)
                if isinstance(mask, list | tuple) and any(map(np.ndim, mask[:1]))
                else np.ravel(mask)
            )
            if mask.size < self.n_actions and mask.size in counts:  # It has an entry for each row that is there.
                mask = stacked([mask], self.n_actions)[0]
            if mask.size != self.n_actions:
                rows = "".join(f", and a set of {count} rows" for count in counts)
                raise ValueError(f"{MASK_METHOD}() gave {mask.size} entries for {self.n_actions} actions{rows}")
            flat[MASK_KEY] = (mask != 0).astype(np.int8)
        return self._codec.from_arrays(flat)
