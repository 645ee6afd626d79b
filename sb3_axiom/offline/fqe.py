"""Fitted Q evaluation (Le et al. 2019), by several networks at once."""

import copy
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ensemble import Ensemble, Trainer, halves, in_chunks

N_MEMBERS, TAU = 6, 0.1
MIN_UPDATES, MAX_UPDATES = 1000, 3000


class Values(NamedTuple):
    """``[members, rows]`` each, in reward units. In a log that never terminates, each member's are off by a constant."""

    #: ``Q(s, a)``, for the logged action.
    taken: np.ndarray
    #: ``Q(s, π(s))``.
    own: np.ndarray
    #: ``Q(s', π(s'))``, and 0 after a terminal step.
    following: np.ndarray


class FittedQEvaluation:
    """Regresses ``Q(s, a)`` on ``r + γ·Q_target(s', π(s'))``. It is recorded once, for any number of policies."""

    def __init__(self, logged: Dataset) -> None:
        self.logged, steps, codec = logged, logged.steps, logged.action_codec
        rewards = logged.rewards
        # The networks give (Q − level) / scale. With no end, only differences between values matter.
        centred = rewards if logged.terminates else rewards - rewards.mean()
        returns = logged.returns(centred, logged.gamma)
        self.level = returns.mean() if logged.terminates else 0.0
        self.scale = max(rewards.std(), returns.std() / 2)
        discounts = logged.gamma * ~steps.terminated
        self.rewards = th.from_numpy((centred - (1 - discounts) * self.level) / self.scale).float()
        self.discounts, self.is_endless = th.from_numpy(discounts).float(), not logged.terminates
        self.features, self.next_features = logged.features, logged.next_features
        width = codec.n_actions + codec.n_parameters
        self.codes, self.next_codes = th.zeros(len(logged), width), th.zeros(len(logged), width)
        self.network = Ensemble(N_MEMBERS, logged.features.shape[1] + width, 1 + width)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.drift = th.zeros(N_MEMBERS, 1)
        self.trainer = Trainer(self.network, self._loss)

    @staticmethod
    def _q(network: Ensemble, features: th.Tensor, codes: th.Tensor) -> th.Tensor:
        """The action is an input, and also picks its own outputs, which lets rare ones be told apart sooner."""
        outputs = network(th.cat([features, codes], dim=2))
        return outputs[..., 0] + (outputs[..., 1:] * codes).sum(dim=2)

    def _loss(self, rows: th.Tensor) -> th.Tensor:
        with th.no_grad():
            for target, online in zip(self.target.parameters(), self.network.parameters(), strict=True):
                target.lerp_(online, TAU)
            following = self._q(self.target, self.next_features[rows], self.next_codes[rows])
            returns = self.rewards[rows] + self.discounts[rows] * (following - self.drift)
            if self.is_endless:  # Relative value iteration: the level would take thousands of rounds to settle.
                self.drift.lerp_(following.mean(dim=1, keepdim=True), 0.3)
        return (self._q(self.network, self.features[rows], self.codes[rows]) - returns).square().mean()

    def deal(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """``[members, len(rows)]``: which of these rows each member learns from."""
        return halves(self.logged.blocks[rows], N_MEMBERS, rng)

    def evaluate(
        self, actions: tuple[np.ndarray, np.ndarray] | None, rows: np.ndarray, is_own: np.ndarray, seed: int
    ) -> Values:
        """Learn from ``rows``, and give the values on the whole log.

        :param actions: A policy's, in each observation and in the next. None for the operator's ``V(s)``.
        """
        logged, rng = self.logged, np.random.default_rng(seed)
        own = self.codes if actions is None else logged.code(actions[0])
        self.codes[:] = 0 if actions is None else logged.code(logged.steps.actions)
        self.next_codes[:] = 0 if actions is None else logged.code(actions[1])
        self.network.reset(rng)
        self.target.load_state_dict(self.network.state_dict())
        self.drift.zero_()
        n_updates = int(np.clip(len(rows) // 3, MIN_UPDATES, MAX_UPDATES))
        self.trainer.train([rows[each] for each in is_own], n_updates, rng)

        def values(features: th.Tensor, codes: th.Tensor, where: np.ndarray) -> np.ndarray:
            outputs = in_chunks(lambda at: self._q(self.network, features[at], codes[at]), where, N_MEMBERS)
            return self.level + self.scale * outputs.astype(float)

        everywhere, cuts = np.arange(len(logged)), np.flatnonzero(logged.is_cut)
        here = values(self.features, own, everywhere)
        following = np.roll(here, -1, axis=1) * ~logged.steps.ends
        if len(cuts):
            following[:, cuts] = values(self.next_features, self.next_codes, cuts)
        return Values(here if actions is None else values(self.features, self.codes, everywhere), here, following)
