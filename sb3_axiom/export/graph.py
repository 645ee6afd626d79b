"""The module that gets traced: raw observations in, the environment's actions out."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.envs.normalization import reward_unit
from sb3_axiom.export.contract import BY_ACTION, OUTPUTS, Contract
from sb3_axiom.networks.branches import branches_of
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.runtime.policy import STATE_KEY
from sb3_axiom.runtime.spaces.sets import presence_key
from sb3_axiom.spaces import MASK_KEY


def _constant(values: Any, dtype: Any = np.float32) -> th.Tensor:
    return th.from_numpy(np.array(values, dtype))


def _with_spare_row(values: th.Tensor) -> th.Tensor:
    return th.cat([values, values.new_zeros(values.shape[0], 1, *values.shape[2:])], dim=1)


class ActingGraph(nn.Module):
    """:param policy: A copy, from ``frozen_policy``."""

    def __init__(self, policy: Any, contract: Contract) -> None:
        super().__init__()
        self.policy, self.contract, self.actions = policy, contract, contract.actions
        self.branches = branches_of(self.actions)

    def forward(self, *inputs: th.Tensor) -> tuple[th.Tensor, ...]:
        raw = dict(zip(self.contract.input_names, inputs, strict=True))
        # Runtimes disagree on an empty axis, so each set gets one more row of padding. A Box with no mask has none.
        spare = [x for x in self.contract.raw.sets if x.row is not None or self.contract.masked]
        for leaf in spare:
            if leaf.row is None:
                raw[leaf.name] = _with_spare_row(raw[leaf.name])
            else:
                rows, present = (_with_spare_row(raw.pop(x).float()) for x in (leaf.name, presence_key(leaf)))
                raw[leaf.name] = th.cat([rows.flatten(2), present.unsqueeze(2)], dim=2)
        if (is_longer := self.contract.raw.chosen in spare) and self.contract.masked:
            raw[MASK_KEY] = _with_spare_row(raw[MASK_KEY].float()) > 0
        return tuple(x[:, :-1] if is_longer and name in BY_ACTION else x for name, x in self.outputs(raw).items())

    def outputs(self, raw: Tensors) -> Tensors:
        """The file's outputs, in its order."""
        seen, mask, state = self._inputs(raw)
        found = self._decide(seen, mask)
        outputs = {"valid": self._valid(raw)}
        for flags in self.contract.view.is_feasible(self.policy, seen, mask):
            outputs["valid"] = outputs["valid"] & flags
        if "parameters" in found:
            outputs["parameters" if "choices" in found else "action"] = self._in_bounds(found["parameters"], seen, mask)
        if "choices" in found:
            starts = self.actions.starts
            outputs["action"] = found["choices"] + _constant(starts, np.int64) if starts.any() else found["choices"]
        if state is not None:
            rows = th.cat([outputs[name].float() for name in ("action", "parameters") if name in outputs], dim=1)
            # One bad reading must not spoil the rest of the episode.
            following = self.policy.stages.with_action(state, rows)
            outputs["next_state"] = th.where(outputs["valid"].unsqueeze(1), following, raw[STATE_KEY])
        if not self.actions.is_nested:
            (leaf,) = self.actions.leaves
            outputs["action"] = (outputs["action"].long() if leaf.is_whole else outputs["action"]).reshape(
                -1, *leaf.shape
            )
        elif self.actions.n_branches == 1:
            outputs["action"] = outputs["action"].reshape(-1)
        unit = reward_unit(self.contract.statistics)
        outputs |= {key: found[key] * unit if unit != 1 else found[key] for key in BY_ACTION if key in found}
        return {name: outputs[name] for name in OUTPUTS if name in outputs}

    def decide(self, raw: Tensors) -> Tensors:
        """What ``ModelView.outputs`` gives, with the greedy ``choices`` of a policy that has any."""
        return self._decide(*self._inputs(raw)[:2])

    def _decide(self, seen: Tensors, mask: th.Tensor | None) -> Tensors:
        found = self.contract.view.outputs(self.policy, seen, mask)
        if self.actions.n_branches and "choices" not in found:
            found["choices"] = self.branches.greedy(found["q_values" if "q_values" in found else "logits"], mask)
        return found

    def _inputs(self, raw: Tensors) -> tuple[Tensors, th.Tensor | None, th.Tensor | None]:
        """The observation as the policy sees it, the mask if it keeps one, and the next state of its stages."""
        contract = self.contract
        seen = {leaf.name: self._seen(leaf.name, raw[leaf.name]) for leaf in contract.seen.inputs}
        if leaf := contract.seen.mask:  # To a policy that does not mask, this key is an input like any other.
            mask = raw[MASK_KEY].float()
            seen[MASK_KEY] = mask if leaf.by_row else self._seen(MASK_KEY, mask.reshape(-1, *leaf.shape))
        features, state = self.policy.stages(seen, raw[STATE_KEY]) if contract.state_size else ({}, None)
        return seen | features, raw[MASK_KEY] if contract.masked else None, state

    def _seen(self, key: str, values: th.Tensor) -> th.Tensor:
        if key in self.contract.transposed:
            values = values.permute(0, 3, 1, 2)
        if key not in self.contract.moments:
            return values
        # VecNormalize works in float64, which not every runtime has. The mean goes in two parts to keep its digits.
        mean, std = self.contract.moments[key]
        coarse, clip = mean.astype(np.float32), self.contract.clip
        return ((values - _constant(coarse)) * _constant(1 / std) - _constant((mean - coarse) / std)).clamp(-clip, clip)

    def _in_bounds(self, parameters: th.Tensor, seen: Tensors, mask: th.Tensor | None) -> th.Tensor:
        low, high = self.actions.low, self.actions.high
        if self.contract.view.squashes_actions:
            parameters = parameters * _constant(self.actions.half_span) + _constant((high + low) / 2)
        if self.contract.view.constraints(self.policy) or self.actions.is_whole.any():
            observations = self.policy.constraints.masked(seen if mask is None else {**seen, MASK_KEY: mask})
            parameters = self.policy.constraints.in_units(observations, parameters)
        # The bounds of a float64 Box are rounded inwards, so that the space contains every action.
        low32, high32 = low.astype(np.float32), high.astype(np.float32)
        low32, high32 = (
            np.where(low32 < low, np.nextafter(low32, high32), low32),
            np.where(high32 > high, np.nextafter(high32, low32), high32),
        )
        return th.minimum(th.maximum(parameters, _constant(low32)), _constant(high32))

    def _valid(self, raw: Tensors) -> th.Tensor:
        tests = []
        for leaf in self.contract.raw.inputs:
            if not leaf.size:
                continue
            values = raw[leaf.name]
            if len(leaf.shape) != 1:
                values = values.flatten(1) if leaf.has_rows else values.reshape(-1, leaf.size)
            if leaf.kind != "box":
                low, high = (_constant(bound.ravel(), np.int64) for bound in (leaf.low, leaf.high))
                tests.append((values >= low) & (values <= high))
            elif leaf.is_image:  # Any byte is a pixel; this only gives the output its batch axis.
                tests.append(values[:, :1].float() < th.inf)
            else:
                tests.append(values.abs() < th.inf)
        if self.contract.state_size:
            tests.append(raw[STATE_KEY].abs() < th.inf)
        if self.contract.masked and not self.actions.by_row:
            tests.append(self.branches.split(raw[MASK_KEY].float(), 0).amax(dim=2) > 0)
        return (tests[0] if len(tests) == 1 else th.cat(tests, dim=1)).float().amin(dim=1) > 0
