"""What an engine is, and what it needs of an algorithm.

Sampling, random draws, schedules and the timing of target updates live outside the engines.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch as th

from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import Arrays


class Loss(NamedTuple):
    """What a family's loss gives the torch engine."""

    total: th.Tensor
    #: Figures to log under ``train/``.
    metrics: dict[str, th.Tensor]
    #: ``[batch]``: the absolute errors that priorities come from.
    td_errors: th.Tensor | None = None


class Settings(NamedTuple):
    """The numbers and switches in an update. The fused engine builds its program again when one changes."""

    max_grad_norm: float | None
    max_grad_value: float | None
    #: "huber", "mse" or "quantile".
    td_loss: str
    double: bool = False
    kappa: float = 1.0
    #: How many quantiles the choice of the next action rests on.
    tail: int = 1
    #: Whether batches hold demonstrations.
    imitates: bool = False
    margin: float = 0.0
    margin_weight: float = 0.0
    #: The factor on a demonstration's summed squared error.
    cloning_weight: float = 0.0
    preactivation_penalty: float = 0.0


class Learner(Protocol):
    """An algorithm, as an engine sees it."""

    engine: str
    mixed_precision: bool
    verbose: int

    @property
    def policy(self) -> AxiomPolicy: ...

    def settings(self) -> Settings: ...

    def compute_target(self, batch: Batch) -> th.Tensor: ...

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss: ...

    def actor_loss(self, batch: Batch) -> Loss: ...


class Engine(Protocol):
    """Runs a policy's networks and changes their weights."""

    name: str

    def act(self, observations: Arrays, noise: Noise) -> np.ndarray:
        """The greedy legal actions, encoded, under the given noise on the weights."""

    def update(self, batch: Batch, noise: Noise, actor: bool = False) -> tuple[np.ndarray, dict[str, float]]:
        """One gradient step for the critic and, if asked, one for the actor.

        :return: The absolute TD errors, which the next call may overwrite, and the figures to log.
        :raises FloatingPointError: If a loss or its gradient is not finite, before it reaches the weights.
        """

    def sync_targets(self, tau: float) -> None:
        """Move each target network a share ``tau`` of the way to its online network."""


def not_finite(role: str, loss: float, norm: float) -> FloatingPointError:
    return FloatingPointError(f"the {role}'s loss is {loss:g} and its gradient's norm {norm:g}")
