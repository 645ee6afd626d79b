"""What the operator does in each logged state, and so how much of a policy the log covers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_axiom.networks.branches import Branches
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ensemble import BATCH_SIZE, Ensemble, Trainer, halves, in_chunks
from sb3_axiom.offline.estimates import MIN_COVERAGE
from sb3_axiom.spaces import MASK_KEY

#: The logged range of a parameter is cut into so many bins. Two values are alike in the same bin or in adjacent ones.
N_BINS = 20
#: An action is covered where the operator takes one like it with this chance, and so many times in as many such states
#: as the log has rows. Where the choice is wide, this share of the commonest action's chance is enough.
LEAST_CHANCE, LEAST_COUNT, LEAST_SHARE = 0.015, 30, 0.5
MAX_UPDATES, MAX_EPOCHS = 3000, 25
#: How much of a network's departure from the overall shares may be kept. On a short log it is too sure.
TRUST = (1, 0.85, 0.7, 0.5, 0.33, 0.2, 0.1, 0)


class Overlap(NamedTuple):
    """How a policy's actions lie among the operator's, row by row."""

    is_covered: np.ndarray
    departs: np.ndarray
    #: The importance ratio, with those of several branches added and not multiplied (Tang et al. 2022).
    ratios: np.ndarray
    #: The share of the rows that are covered.
    coverage: float


class BehaviourPolicy:
    """A classifier over each branch's choices and each parameter's bins. No row is judged by a network that saw it."""

    def __init__(self, logged: Dataset, rng: np.random.Generator) -> None:
        self.logged, codec, actions = logged, logged.action_codec, logged.steps.actions
        self.n_choices, self.sizes = codec.n_branches, np.array([*codec.branches, *[N_BINS] * codec.n_parameters])
        self.branches = Branches(self.sizes)
        parameters = np.ma.array(actions[:, codec.n_branches :], mask=~logged.in_use(actions))
        self.low = parameters.min(axis=0).filled(0) if codec.n_parameters else 0
        self.width = np.maximum(parameters.max(axis=0).filled(0) - self.low, 1e-3) / N_BINS if codec.n_parameters else 1
        self.taken, self.is_used = self._classes(actions), self._is_used(actions)
        legal = np.ones((len(logged), self.branches.n_actions), bool)
        if (mask := logged.steps.observations.get(MASK_KEY)) is not None:
            legal[:, : codec.n_actions] = mask.reshape(len(logged), -1)
        self._features, self._legal = logged.features, th.from_numpy(legal)
        self._taken, self._counts = th.from_numpy(self.taken), th.from_numpy(self.is_used).float()

        self.network, is_own = (
            Ensemble(2, logged.features.shape[1], self.branches.n_actions),
            halves(logged.blocks, 2, rng),
        )
        self.network.reset(rng)
        n_updates = min(MAX_EPOCHS * len(logged) // (2 * BATCH_SIZE) + 200, MAX_UPDATES)
        Trainer(self.network, self._loss).train([np.flatnonzero(own) for own in is_own], n_updates, rng)
        both = in_chunks(self._log_chances, np.arange(len(logged)), 2)
        held_out = np.where(is_own[0, :, None, None], both[1], both[0])
        #: ``[rows, branches, classes]``: the chance of an action like each.
        self.chances = self._tempered(th.from_numpy(held_out)).exp().numpy()
        self._habit = habit = self.chances.argmax(axis=2)
        bins = self.chances[:, self.n_choices :, :N_BINS]
        if bins.size:
            padded = np.pad(bins, ((0, 0), (0, 0), (1, 1)))
            bins += padded[..., :-2] + padded[..., 2:]
        #: The share of the steps on which the operator did something unlike what is usual there.
        self.variation = float((self.is_used & ~self._are_alike(habit)).any(axis=1).mean())

    def _log_chances(self, rows: th.Tensor) -> th.Tensor:
        """``[members, batch, branches, classes]``."""
        logits = self.network(self._features[rows]).flatten(0, 1)
        legal = self.branches.legal(logits, self._legal[rows].flatten(0, 1))
        return legal.log_softmax(dim=2).unflatten(0, rows.shape)

    def _tempered(self, log_chances: th.Tensor) -> th.Tensor:
        """Drawn towards the overall shares, as far as fits these unseen rows best (after Guo et al. 2017)."""
        counts = th.zeros(log_chances.shape[1:]).scatter_add_(1, self._taken.T, self._counts.T)
        usual = th.where(log_chances > -1e4, (counts + 0.01).log(), -1e5)

        def mixed(trust: float) -> th.Tensor:
            return usual.lerp(log_chances.clamp_min(-1e5), trust).log_softmax(dim=2)

        return mixed(
            max(TRUST, key=lambda x: float(mixed(x).gather(2, self._taken[..., None])[..., 0][self._counts > 0].sum()))
        )

    def _loss(self, rows: th.Tensor) -> th.Tensor:
        return -(self._log_chances(rows).gather(3, self._taken[rows][..., None])[..., 0] * self._counts[rows]).mean()

    def _classes(self, actions: np.ndarray) -> np.ndarray:
        """A parameter up to half a bin outside the logged range is in the outer bin. One beyond that is in none."""
        places = (actions[:, self.n_choices :] - self.low) / self.width
        places = np.where(np.abs(places - N_BINS / 2) < (N_BINS + 1) / 2, places.clip(0, N_BINS - 1), -2)
        return np.concatenate([actions[:, : self.n_choices], places * self.logged.in_use(actions)], axis=1).astype(
            np.int64
        )

    def _is_used(self, actions: np.ndarray) -> np.ndarray:
        return np.pad(self.logged.in_use(actions), ((0, 0), (self.n_choices, 0)), constant_values=True)

    def _are_alike(self, classes: np.ndarray) -> np.ndarray:
        return np.abs(classes - self.taken) <= (np.arange(len(self.sizes)) >= self.n_choices)

    def levels(self, parameter: int) -> np.ndarray:
        """The middle of each of a parameter's bins."""
        return np.ravel(self.low)[parameter] + np.ravel(self.width)[parameter] * (np.arange(N_BINS) + 0.5)

    def habit(self) -> np.ndarray:
        """The operator's likeliest action in each row, encoded."""
        parameters = self.low + self.width * (self._habit[:, self.n_choices :] + 0.5)
        return np.hstack([self._habit[:, : self.n_choices], parameters]).astype(np.float32)

    @cached_property
    def _least(self) -> np.ndarray:
        """``[rows, branches]``: the chance from which an action is covered."""
        return np.minimum(max(LEAST_CHANCE, LEAST_COUNT / len(self.logged)), LEAST_SHARE * self.chances.max(axis=2))

    def covered_classes(self) -> np.ndarray:
        """``[rows, branches, classes]``. Logged probabilities vouch for an action that had a chance wherever it was legal."""
        is_covered, is_legal = self.chances >= self._least[..., None], self.chances > 0
        if self.logged.probabilities.all() and len(self.sizes) == 1:
            sums = np.bincount(self.taken[:, 0], 1 / self.logged.probabilities, self.chances.shape[2])
            is_covered |= is_legal & (sums > 0.7 * is_legal.sum(axis=0))
        return is_covered

    def overlap(self, actions: np.ndarray) -> Overlap:
        """:param actions: A policy's, encoded but not clipped to the space."""
        logged, classes, is_used = self.logged, self._classes(actions), self._is_used(actions)
        is_known, is_alike = (classes >= 0) & (classes < self.sizes), self._are_alike(classes)
        chances = np.take_along_axis(self.chances, (classes * is_known)[..., None], axis=2)[..., 0] * is_known
        excess = np.where(is_used, is_alike / np.maximum(chances, self._least) - 1, 0)
        ratios = np.prod([1 + part.sum(axis=1) for part in np.split(excess, [self.n_choices], axis=1)], axis=0)
        is_covered = (~is_used | (chances >= self._least)).all(axis=1) & logged.is_familiar
        departs, coverage = (is_used & ~is_alike).any(axis=1), float(is_covered.mean())
        ratios = np.divide(~departs, logged.probabilities, out=ratios.astype(float), where=logged.probabilities > 0)
        if logged.probabilities.all():
            # The mean of true ratios is the share of the rows in which the policy's action had any chance.
            known = ratios * logged.is_familiar
            coverage = min(
                float(known.mean() + 2.5 * known.std() / len(known) ** 0.5), float(logged.is_familiar.mean())
            )
            is_covered |= logged.is_familiar & (coverage >= MIN_COVERAGE)
        return Overlap(is_covered, departs, ratios, coverage)
