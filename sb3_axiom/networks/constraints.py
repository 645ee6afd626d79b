"""What is legal: the protocol of an action constraint, and the chain in which a policy holds them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_axiom import registry
from sb3_axiom.native.arrays import as_tensor
from sb3_axiom.networks.branches import Branches, branches_of
from sb3_axiom.networks.layers import check_initialised, submodule
from sb3_axiom.networks.preprocessing import OWN_MASK_KEY, Tensors
from sb3_axiom.spaces import MASK_KEY, ActionCodec, Arrays, ObservationCodec

#: By how much a parameter that somebody else chose may lie outside what ``project`` allows, on a range of 2.
_TOLERANCE = 1e-5


class ActionConstraint(nn.Module):
    """Says what is legal, in exploration, in targets, in ``predict`` and in the exported file. Override what you need.

    Most need only ``legal``, for discrete choices, or ``project``, for continuous parameters. Methods on tensors are
    recorded and exported, so they are written in torch. ``observations`` is a batch by leaf name, in the env's units; a
    plain observation is ``observations["obs"]``. A mask is ``[batch, actions]`` booleans, with branches end to end.
    """

    #: The leaves of the observation that it reads in the env's units, which ``VecNormalize`` must leave alone; None for all.
    keys: Collection[str] | None = None

    @property
    def purpose(self) -> str:
        """Ends the sentence "... which", about one of those."""
        return f"{type(self).__name__} reads in the env's units"

    def setup(self, policy: Any) -> None:
        """Build tables or networks, and refuse spaces that will not do. Do not keep the policy."""

    def legal(self, observations: Tensors) -> th.Tensor | None:
        """A mask of the discrete actions that may be taken. Only the observation's own mask may be None."""
        return None

    def project(self, observations: Tensors, parameters: th.Tensor) -> th.Tensor:
        """The nearest ``[batch, parameters]`` that may be taken, in the env's units."""
        return parameters

    def narrow(self, observations: Tensors, candidates: th.Tensor | None, values: th.Tensor) -> th.Tensor | None:
        """A mask within which the greedy choice is made. This alone does not bind exploration.

        :param observations: With all that is legal as their ``"action_mask"``.
        :param candidates: What the constraints before this one have left; None for every action.
        :param values: ``[batch, actions]``: what the choice maximises.
        """
        return candidates

    def repair(self, observations: Tensors, choices: th.Tensor, values: th.Tensor, luck: th.Tensor) -> th.Tensor:
        """Explored ``[batch, branches]`` choices, made to keep a limit on several branches together.

        :param luck: ``[batch, 1 + branches]`` uniform draws.
        """
        return choices

    def is_feasible(self, observations: Tensors) -> th.Tensor | None:
        """``[batch]``: whether any action keeps this constraint. It goes into the exported file's ``valid``."""
        return None

    def check(self, observations: Arrays) -> None:
        """Raise a ``ValueError`` for observations on which training and ``predict`` must not act."""

    def check_actions(self, observations: Arrays, actions: np.ndarray, who: str, advice: str) -> None:
        """Raise one for encoded actions that somebody else chose, if they break a limit that only ``repair`` keeps."""

    def phases(self) -> Sequence[Any]:
        """The ``Phase`` objects that train a network of its own. They run after the algorithm's."""
        return ()

    def start(self, is_online: bool, has_demos: bool, is_trained: bool) -> None:
        """Told before each run whether its batches hold the agent's own steps, and demonstrations."""


class Constraints(nn.Module):
    """A policy's constraints by name, in the order in which they apply. The first is the observation's own mask."""

    branches: Branches = submodule()
    low: th.Tensor
    half_span: th.Tensor
    is_whole: th.Tensor
    #: How far float32's rounding may have taken a whole number from its value.
    slack: th.Tensor

    def __init__(self, actions: ActionCodec, observations: ObservationCodec) -> None:
        super().__init__()
        self.action_codec, self.chosen = actions, observations.chosen
        #: What each was made from: an object, a name, or a name with its settings.
        self.specs: dict[str, Any] = {}
        self.members: dict[str, ActionConstraint] = {}
        self.branches = branches_of(actions)
        slack = np.minimum(2.0**-19 * np.maximum(np.abs(actions.low), np.abs(actions.high)), 0.25)
        for name, values in (("low", actions.origin), ("half_span", actions.half_span), ("slack", slack)):
            self.register_buffer(name, th.tensor(values, dtype=th.float32), persistent=False)
        self.register_buffer("is_whole", th.tensor(actions.is_whole), persistent=False)
        self.rounds = bool(actions.is_whole.any())
        self._sort()

    def replace(self, specs: Mapping[str, Any], policy: Any) -> None:
        """Hold these from now on. One whose spec is the object that it was stays as it is, with its weights."""
        made = {}
        for name, spec in specs.items():
            if self.specs.get(name) is spec:
                made[name] = self.members[name]
                continue
            made[name] = constraint = registry.action_constraint(spec)
            if not isinstance(constraint, ActionConstraint):
                raise ValueError(
                    f"a constraint must extend sb3_axiom.ActionConstraint, and {constraint!r:.80} does not"
                )
            check_initialised(constraint)
            self._check_fits(constraint)
            constraint.setup(policy)
            constraint.to(policy.device).eval()
        for name in self.members:
            del self._modules[name]
        self._modules.update(made)
        self.members, self.specs = made, dict(specs)
        self._sort()

    def _check_fits(self, constraint: ActionConstraint) -> None:
        codec = self.action_codec
        is_discrete = any(_overrides(constraint, name) for name in ("legal", "narrow", "repair"))
        if not ((is_discrete and codec.n_branches) or (_overrides(constraint, "project") and codec.n_parameters)):
            needed = "legal()" if codec.n_branches else "project()"
            raise ValueError(f"{type(constraint).__name__} would do nothing: for {codec.kind} actions, define {needed}")

    def _sort(self) -> None:
        def defining(method: str, applies: int) -> tuple[ActionConstraint, ...]:
            return tuple(x for x in self.members.values() if applies and _overrides(x, method))

        n_branches = self.action_codec.n_branches
        self.masking, self.narrowing, self.repairing = (defining(x, n_branches) for x in ("legal", "narrow", "repair"))
        self.projecting = defining("project", self.action_codec.n_parameters)
        #: Whether less may be legal than the observation's own mask says.
        self.computes_mask = len(self.masking) > 1 or bool(self.chosen and self.chosen.row)
        #: Whether an action that keeps the observation's own mask may yet be illegal.
        self.binds_exploration = bool(self.computes_mask or self.projecting or self.repairing)

    # On tensors

    def masked(self, observations: Tensors) -> Tensors:
        """The observations, with all that is legal as their mask."""
        mask, chosen = None, self.chosen
        width = self.action_codec.n_actions if chosen is None else observations[chosen.name].shape[1]
        if chosen is not None and chosen.row is not None:
            mask = observations[chosen.name][..., -1] != 0
        elif chosen is not None and MASK_KEY in observations:
            observations = {OWN_MASK_KEY: observations[MASK_KEY], **observations}
        for constraint in self.masking:
            if (own := constraint.legal(observations)) is None and constraint is self.masking[0]:
                continue
            own = _checked(own, constraint, "legal", th.bool, width)
            mask = own if mask is None else mask & own
        return observations if mask is None else {**observations, MASK_KEY: mask}

    def candidates(self, observations: Tensors, values: th.Tensor, binding_only: bool = False) -> th.Tensor | None:
        """The mask within which a greedy choice on these values is made, or None for every action.

        :param binding_only: Leave out the constraints that exploration does not keep, such as ``support``.
        """
        observations = self.masked(observations)
        mask = observations.get(MASK_KEY)
        for constraint in self.narrowing:
            if not binding_only or constraint in self.repairing:
                mask = constraint.narrow(observations, mask, values)
        return mask

    def choose(self, observations: Tensors, values: th.Tensor, binding_only: bool = False) -> th.Tensor:
        """``[batch, branches]``: the best choices by these ``[batch, actions]`` values that the constraints allow."""
        if self.narrowing or self.computes_mask:  # Even a network that has diverged must keep them.
            values = th.where(values.abs() < 1e30, values, 0.0).float()
        return self.branches.greedy(values, self.candidates(observations, values, binding_only))

    def project(self, observations: Tensors, parameters: th.Tensor) -> th.Tensor:
        """The nearest allowed parameters, both in [-1, 1]. A gradient passes as if they had not moved."""
        if not self.projecting:
            return parameters
        values = self.in_units(observations, self.low + (parameters.detach() + 1) * self.half_span)
        moved = ((values - self.low) / self.half_span.clamp(min=1e-30) - 1).clamp(-1, 1)
        return moved + (parameters - parameters.detach()) if parameters.requires_grad else moved

    def overshoot(self, observations: Tensors, parameters: th.Tensor) -> th.Tensor:
        """How far each parameter lies from what is allowed, in [-1, 1]. Rounding to a whole number does not count."""
        gaps = (parameters - self.project(observations, parameters.detach())).abs()
        return (gaps - 0.5 * self.is_whole / self.half_span.clamp(min=1e-30)).relu() if self.rounds else gaps

    def in_units(self, observations: Tensors, values: th.Tensor) -> th.Tensor:
        """As ``project``, in the env's units. It comes last too, since the way back from [-1, 1] rounds."""
        if self.rounds:
            values = th.where(self.is_whole, (values + 0.5).floor(), values)
        for constraint in self.projecting:
            moved = _checked(constraint.project(observations, values), constraint, "project", None, len(self.low))
            if self.rounds:  # Onwards, as the nearest whole number may lie on the side that is not allowed.
                whole = th.where(moved < values, (moved + self.slack).floor(), (moved - self.slack).ceil())
                moved = th.where(self.is_whole, whole, moved)
            values = moved
        return values

    def is_feasible(self, observations: Tensors) -> list[th.Tensor]:
        """``[batch]`` flags that are all set where some action is legal. The observation's own mask is not among them."""
        observations = self.masked(observations)
        flags = [constraint.is_feasible(observations) for constraint in self.members.values()]
        if self.computes_mask and MASK_KEY in observations and self.chosen is None:
            flags.append(self.branches.split(observations[MASK_KEY].float(), 0).amax(dim=2).amin(dim=1) > 0)
        return [flag for flag in flags if flag is not None]

    # On arrays

    def _tensors(self, arrays: Arrays) -> Tensors:
        return {key: as_tensor(values, self.low.device) for key, values in arrays.items()}

    @th.no_grad()
    def with_mask(self, observations: Arrays) -> Arrays:
        """As ``masked``."""
        masked = self.masked(self._tensors(observations)) if self.computes_mask else {}
        n_rows, keys = len(next(iter(observations.values()))), masked.keys() & {MASK_KEY, OWN_MASK_KEY}
        return {**observations, **{key: masked[key].expand(n_rows, -1).cpu().numpy() for key in keys}}

    def decode(self, observations: Arrays, rows: np.ndarray, in_units: Callable[..., np.ndarray] | None = None) -> Any:
        """The env's actions for encoded ones that keep the constraints.

        :param in_units: Takes the place of ours, on arrays.
        """
        codec = self.action_codec
        if not self.projecting:
            return codec.decode(rows)
        values = (in_units or self._in_units)(observations, codec.unscaled(rows[:, codec.n_branches :]))
        return codec.native(rows[:, : codec.n_branches] + codec.starts, values.clip(codec.low, codec.high))

    @th.no_grad()
    def _in_units(self, observations: Arrays, values: np.ndarray) -> np.ndarray:
        return self.in_units(self._tensors(observations), as_tensor(values, self.low.device)).cpu().numpy()

    def check(self, observations: Arrays) -> None:
        """Refuse observations, with all that is legal as their mask, in which no action is left."""
        if self.computes_mask and MASK_KEY in observations:
            try:
                self.action_codec.check_mask(observations[MASK_KEY])
            except ValueError as error:
                names = " and ".join(type(constraint).__name__ for constraint in self.masking[1:])
                raise ValueError(f"under {names}, {error}") from None
        for constraint in self.members.values():
            constraint.check(observations)

    @th.no_grad()
    def check_actions(self, observations: Arrays, actions: np.ndarray, who: str, advice: str) -> None:
        """Refuse encoded actions that somebody else has chosen, if any is not legal."""
        codec, is_illegal = self.action_codec, np.zeros(len(actions), bool)
        if self.computes_mask and (mask := self.with_mask(observations).get(MASK_KEY)) is not None:
            is_illegal |= codec.is_forbidden(mask, actions).any(axis=1)
        if self.projecting:
            parameters = as_tensor(actions[:, codec.n_branches :], self.low.device)
            gaps = (self.project(self._tensors(observations), parameters) - parameters).abs()
            is_illegal |= (gaps > _TOLERANCE).any(dim=1).cpu().numpy()
        if is_illegal.any():
            names = " or ".join(dict.fromkeys(type(x).__name__ for x in (*self.masking[1:], *self.projecting)))
            names = names or "that its row is present"
            raise ValueError(f"{who} breaks the constraint {names}, first in row {is_illegal.argmax()}{advice}")
        for constraint in self.members.values():
            constraint.check_actions(observations, actions, who, advice)


def _checked(result: Any, constraint: nn.Module, method: str, dtype: th.dtype | None, width: int) -> th.Tensor:
    if (
        isinstance(result, th.Tensor)
        and result.dim() == 2
        and result.shape[1] == width
        and dtype in (None, result.dtype)
    ):
        return result
    got = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, th.Tensor) else type(result).__name__
    wanted = f"a tensor of {'booleans' if dtype else 'numbers'} of shape (batch, {width})"
    raise ValueError(f"{type(constraint).__name__}.{method} must return {wanted}, not {got}")


def _overrides(constraint: nn.Module, name: str) -> bool:
    return getattr(type(constraint), name) is not getattr(ActionConstraint, name)
