"""A policy's gain where each row is a decision by itself: the doubly robust estimator (Dudík et al. 2011)."""

import math

import numpy as np

from sb3_axiom.offline.assumptions.residuals import REWARD, Residuals
from sb3_axiom.offline.behaviour import Overlap
from sb3_axiom.offline.sequential import Z_90, Gain

#: Where the propensities are estimated, this share of the gain is allowed for the bias that both models leave.
MODEL_ERROR = 0.04


class OneStepGain:
    """The reward's model is the ridge regression, with its refinement."""

    seen = 1.0

    def __init__(self, residuals: Residuals) -> None:
        self.logged, self.model = logged, model = residuals.logged, residuals.model
        self.operator, self.rows = float(logged.steps.rewards.mean(dtype=float)), np.arange(len(logged))
        refinement = residuals.refined(REWARD)
        self.errors = refinement.errors.double().numpy()
        simple = model.given_state.design[:, : model.n_varying] @ residuals.effect_weights.mean(dim=0)
        #: ``[rows, terms]`` effects of the action by each model: for a row that it did not see, and having seen all.
        self.simple = residuals.effects, simple
        self.flexible = residuals.effects + refinement.unseen, simple + refinement.pooled

    def learn_from(self, rows: np.ndarray) -> None:
        """Let these rows alone judge, from now on."""
        self.rows = rows

    def advantages(self, actions: np.ndarray) -> np.ndarray:
        """By the model: what each of these actions earns more than the logged one."""
        return self.model.advantages(self.flexible[0], actions)

    def scores(self, actions: np.ndarray, overlap: Overlap) -> np.ndarray:
        """For each row, an unbiased guess of the gain there."""
        errors = self.errors - self.errors[self.rows].mean()
        return self.advantages(actions) + (overlap.ratios / max(overlap.ratios[self.rows].mean(), 0.5) - 1) * errors

    def __call__(self, actions: np.ndarray, _: np.ndarray, overlap: Overlap) -> Gain:
        rows, advantages = self.rows, self.advantages(actions)[self.rows]
        scores = self.scores(actions, overlap)[rows]
        gain = float(scores.mean())
        errors = [
            math.sqrt(np.square(np.bincount(self.logged.blocks[rows], scores - gain)).sum()) / len(rows),
            np.abs(advantages[~overlap.is_covered[rows]]).sum() / len(rows),
            MODEL_ERROR * gain * (not self.logged.probabilities.all()),
        ]
        return Gain(gain, gain, Z_90 * math.hypot(*errors), scores if len(rows) == len(self.logged) else None)
