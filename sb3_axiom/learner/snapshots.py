"""Copies of a learner's tensors. They go in and out of its own, so one policy and one recorded update serve them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch as th

from sb3_axiom.learner.phases import Phase
from sb3_axiom.policies import AxiomPolicy

Result = TypeVar("Result")


@dataclass(eq=False)
class Snapshot:
    tensors: list[th.Tensor]
    #: The factor on rewards that its values were learned under, or 0 if no reward had been seen.
    factor: float

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": [x.cpu().numpy() for x in self.tensors], "factor": self.factor}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: th.device) -> "Snapshot":
        return cls([th.tensor(x, device=device) for x in state["tensors"]], state["factor"])


class Weights:
    """The tensors that learning changes: the networks, their targets and the optimisers' state.

    :param learner: Gives the policy and the phases, as they are now.
    :param with_statistics: Those of ``normalize_obs`` too. Learners that go on side by side share them.
    """

    def __init__(self, learner: Callable[[], tuple[AxiomPolicy, Sequence[Phase]]], with_statistics: bool) -> None:
        self._learner, self._with_statistics, self._own = learner, with_statistics, Snapshot([], 0)
        self.find()

    def find(self) -> None:
        """Look for them again, since a layer or an optimiser may have been replaced."""
        policy, phases = self._learner()
        self.policy = policy
        networks = [x for phase in phases for x in (phase.network, phase.target) if x is not None]
        trained = [(x.optimizer, y) for x in phases for group in x.optimizer.param_groups for y in group["params"]]
        moments = [x for optimizer, y in trained for x in optimizer.state.get(y, {}).values() if th.is_tensor(x)]
        shared = set() if self._with_statistics else set(policy.preprocessor.buffers())
        rest = [*_tensors([policy, *networks]), *(x for _, x in trained)]
        acting = [x for x in dict.fromkeys(_tensors(policy.online_modules())) if x not in shared]
        self.tensors = [x.detach() for x in dict.fromkeys(acting + rest) if x not in shared]
        self._n_blended = len(self.tensors)
        self.tensors += [x.detach() for x in dict.fromkeys(moments)]
        #: Acting reads only these, which come first.
        self._acting = self.tensors[: len(acting)]
        if not self.fits(self._own):
            self._own = self.take()

    def fits(self, snapshot: Snapshot) -> bool:
        return [(x.shape, x.dtype) for x in self.tensors] == [(x.shape, x.dtype) for x in snapshot.tensors]

    def take(self) -> Snapshot:
        return Snapshot([x.clone() for x in self.tensors], self._factor())

    def _factor(self) -> float:
        scale = self.policy.reward_scale
        return scale.factor * scale.is_measured

    def put(self, snapshot: Snapshot) -> None:
        """With its values in the units that training has by now."""
        _copy(snapshot.tensors, self.tensors)
        if snapshot.factor not in (0, factor := self.policy.reward_scale.factor):
            self.policy.rescale_values(factor / snapshot.factor)

    def blend(self, snapshots: Sequence[Snapshot], shares: Sequence[float]) -> None:
        """Make the networks the first snapshot's, plus these shares of the way from it to each of the others."""
        with self.policy.shared.lock:
            for own, first, *others in zip(
                self.tensors[: self._n_blended], *(x.tensors for x in snapshots), strict=False
            ):
                own.copy_(first)
                for other, share in zip(others, shares, strict=True) if own.is_floating_point() else ():
                    own.add_((other - first).nan_to_num_(), alpha=share)  # A bound may be infinite in both.

    @contextmanager
    def learning_as(self, snapshot: Snapshot) -> Iterator[None]:
        """What the block learns goes into the snapshot, and the learner is then as it was."""
        with self.policy.shared.lock:
            _copy(self.tensors, self._own.tensors)
            try:
                self.put(snapshot)
                yield
                _copy(self.tensors, snapshot.tensors)
                snapshot.factor = self._factor()
            finally:
                _copy(self._own.tensors, self.tensors)

    def acting_as(self, snapshot: Snapshot, act: Callable[[], Result]) -> Result:
        """What ``act()`` gives with the snapshot's networks. No choice depends on the units of its values."""
        own = self._own.tensors[: len(self._acting)]
        with self.policy.shared.lock:
            _copy(self._acting, own)
            try:
                _copy(snapshot.tensors[: len(own)], self._acting)
                return act()
            finally:
                _copy(own, self._acting)


def _tensors(modules: Sequence[th.nn.Module]) -> list[th.Tensor]:
    """Buffers that are not saved are constants, or settings such as a budget, which hold for every copy."""
    found: list[th.Tensor] = []
    for module in th.nn.ModuleList(modules).modules():
        kept = [x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set]
        found += [x for x in (*module._parameters.values(), *kept) if x is not None]
    return found


def _copy(source: list[th.Tensor], target: list[th.Tensor]) -> None:
    th._foreach_copy_(target, source)
