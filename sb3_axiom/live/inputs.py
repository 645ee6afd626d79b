"""Checking what the user gives to ``act`` and ``observe``, before anything is stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_axiom.envs.values import NUMBERS
from sb3_axiom.live.record import Outcome
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.spaces import MASK_KEY, Arrays, Codebook

_LARGEST = float(np.finfo(np.float32).max)


class Inputs:
    """:param codebook: That of a model which was made from a log."""

    def __init__(self, policy: AxiomPolicy, codebook: Codebook | None) -> None:
        self.codec, self.action_codec, self.codebook = policy.shared.env_codec, policy.action_codec, codebook

    def observation(self, name: str, value: Any, action_masks: Any, is_terminal: bool = False) -> Arrays:
        """A batch of one by leaf name, as a VecEnv would give it. It lacks the mask if none was given."""
        codec = self.codec
        try:
            value = self._from_log(self.codebook, value) if self.codebook else value
            arrays, is_batch = codec.batch(value, action_masks, self.action_codec.n_actions or None)
            if MASK_KEY in arrays and not is_terminal:
                self.action_codec.check_mask(arrays[MASK_KEY])
            if codec.chosen and codec.mask and MASK_KEY not in arrays:  # With no mask, every row counts.
                arrays = codec.for_training(arrays | {MASK_KEY: np.ones(arrays[codec.chosen.name].shape[:2], bool)})
                del arrays[MASK_KEY]
            elif codec.sets:
                arrays = codec.for_training(arrays)
        except ValueError as error:
            raise ValueError(f"{name}: {str(error).partition(' or (batch')[0]}") from None
        if is_batch:
            leaf = codec.inputs[0]
            raise ValueError(
                f"{name}: observation {leaf.name!r} has shape {arrays[leaf.name].shape}; expected {leaf.shape}. Give one "
                "observation at a time, and each machine a stream of its own"
            )
        if MASK_KEY in arrays and codec.mask is None:
            raise ValueError(
                f"{name} comes with an action mask, which this model's replay buffer has no place for; build it on the "
                f'observation space Dict({{"obs": ..., "{MASK_KEY}": MultiBinary({self.action_codec.n_actions})}})'
            )
        return {x.name: arrays[x.name].astype(x.dtype).reshape(1, *x.shape) for x in codec.leaves if x.name in arrays}

    def _from_log(self, codebook: Codebook, value: Any) -> Any:
        if not (
            hasattr(value, "items") and all(x.name in value and not np.ndim(value[x.name]) for x in codebook.inputs)
        ):
            return codebook.centred(value)
        leaves = codebook.expand(codebook.read(value)[None])
        return {x.name: leaves[x.name].reshape(x.shape) for x in self.codec.leaves if x.name in leaves}

    def outcome(
        self, reward: Any, next_obs: Any, terminated: Any, truncated: Any, info: Any, demo: Any, action_masks: Any,
        action: np.ndarray,
    ) -> Outcome:  # fmt: skip
        for name, flag in (("terminated", terminated), ("truncated", truncated), ("demo", demo)):
            if not (isinstance(flag, NUMBERS) or np.size(flag) == 1) or flag not in (True, False):
                raise ValueError(f"{name} must be True or False, not {flag!r:.80}")
        if not isinstance(info, Mapping | None):
            raise ValueError(f"info must be a dict or None, not {info!r:.80}")
        info, following = dict(info or {}), None
        if next_obs is not None:
            if action_masks is None and self.codec.mask is not None:
                action_masks = info.get(MASK_KEY)
            following = self.observation("next_obs", next_obs, action_masks, bool(terminated))
        elif action_masks is not None:
            raise ValueError("action_masks belongs to next_obs; give both, or leave both to the stream's next act()")
        elif truncated and not terminated:
            raise ValueError(
                "a truncated step needs next_obs, whose value stands for the rest of the episode; if nothing comes after "
                "this step, give terminated=True"
            )
        return Outcome(action, _reward(reward), following, bool(terminated), bool(truncated), info, bool(demo))

    def applied(self, value: Any, observation: Arrays) -> np.ndarray:
        """An action of the user's, encoded."""
        codec, parts = self.action_codec, {}
        for leaf in codec.leaves:
            try:
                parts[leaf.name] = np.array(leaf.pick(value), np.float64).reshape(1, *leaf.shape)
            except (LookupError, TypeError, ValueError):
                raise ValueError(
                    f"applied must have the form of what act() returns, with {leaf.name!r} of shape {leaf.shape}, not "
                    f"{value!r:.80}"
                ) from None
            if fault := leaf.first_fault(parts[leaf.name], bounded=True):
                raise ValueError(f"applied is not in the action space: {fault[1]}")
        rows = codec.encode(parts)
        mask = observation[MASK_KEY].reshape(1, -1) != 0 if MASK_KEY in observation else None
        if chosen := self.codec.chosen:
            mask = self.codec.present(chosen, observation) & (True if mask is None else mask)
        if mask is not None and codec.is_forbidden(mask, rows).any():
            raise ValueError(f"applied is {value!r:.80}, which was not among the legal actions of its act()")
        return rows


def _reward(value: Any) -> float:
    is_number = isinstance(value, NUMBERS) or (np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf")
    if not (is_number and abs(number := float(np.asarray(value).item())) <= _LARGEST):
        raise ValueError(f"reward must be one finite number, not {value!r:.80}")
    return number
