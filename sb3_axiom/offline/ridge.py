"""Cross-fitted ridge regression, in closed form: a quick and steady model of what follows from a state and an action."""

import copy
import math

import numpy as np
import torch as th

from sb3_axiom.offline.dataset import Dataset

N_FOLDS = 5
#: The most columns of a design, and the most numbers in it.
MOST_COLUMNS, MOST_CELLS = 640, 60_000_000
#: The groups of columns. Each has a penalty of its own.
CONSTANT, LINEAR, CURVED, ACTION, ACTION_LINEAR, ACTION_CURVED = range(6)


class Ridge:
    """No row is predicted by weights that saw it. Each group's penalty maximises the evidence (MacKay 1992).

    :param design: ``[rows, columns]``.
    """

    def __init__(self, design: th.Tensor, groups: th.Tensor, folds: np.ndarray) -> None:
        self.design, self.groups = design, groups
        self.folds = [th.from_numpy(np.flatnonzero(folds == fold)) for fold in range(N_FOLDS)]
        self.grams = th.stack([(part := design[rows]).T.mm(part).double() for rows in self.folds])

    def first(self, n_columns: int) -> "Ridge":
        """The same on fewer columns."""
        other = copy.copy(self)
        other.design, other.groups = self.design[:, :n_columns], self.groups[:n_columns]
        other.grams = self.grams[:, :n_columns, :n_columns]
        return other

    def weights(self, targets: th.Tensor) -> th.Tensor:
        """``[folds, columns, targets]``. The targets share their penalties."""
        mean, spread = targets.mean(dim=0), targets.std(dim=0).clamp_min(1e-30)
        scaled = ((targets - mean) / spread).float()
        moments = th.stack([self.design[rows].T.mm(scaled[rows]).double() for rows in self.folds])
        gram, moment = self.grams.sum(dim=0), moments.sum(dim=0)
        penalties = self._penalties(gram, moment, float(scaled.square().sum()))
        weights = th.linalg.solve(gram - self.grams + penalties.diag(), moment - moments) * spread
        weights[:, 0] += mean
        return weights.float()

    def _penalties(self, gram: th.Tensor, moment: th.Tensor, squares: float) -> th.Tensor:
        n_rows, n_groups = len(self.design), ACTION_CURVED + 1
        least = 1e-5 * n_rows  # The Gram matrix is summed in float32.
        penalties = th.tensor([0, 10, 300, 1, 100, 1000], dtype=th.float64).clamp_min(least)
        for _ in range(5):
            each = penalties[self.groups]
            inverse = th.cholesky_inverse(th.linalg.cholesky(gram + each.diag()))
            weights, used = inverse @ moment, 1 - each * inverse.diagonal()
            sizes = weights.square().sum(dim=1)
            unexplained = max(squares - float((weights * moment).sum() + each @ sizes), 1e-6 * squares)
            noise = unexplained / max(n_rows - float(used.sum()), 1)
            best = noise * self.groups.bincount(used, n_groups) / self.groups.bincount(sizes, n_groups).clamp_min(1e-30)
            penalties = best.clamp(least, 1e4 * n_rows)
            penalties[CONSTANT], penalties[ACTION] = least, min(float(penalties[ACTION]), n_rows / 100)
        return penalties[self.groups]

    def held_out(self, weights: th.Tensor) -> th.Tensor:
        """``[rows, targets]``, from weights on the first columns."""
        predictions = th.zeros(len(self.design), weights.shape[2])
        for rows, own in zip(self.folds, weights, strict=True):
            predictions[rows] = self.design[rows, : len(own)] @ own
        return predictions

    def residuals(self, targets: th.Tensor) -> th.Tensor:
        return (targets - self.held_out(self.weights(targets))).float()


class Basis:
    """Functions of the features: 1, each feature, hinges in each, and random hinges in several."""

    def __init__(self, features: th.Tensor, n_columns: int, rng: np.random.Generator) -> None:
        sample = features[th.from_numpy(rng.permutation(len(features))[:5000])]
        self.mean, self.scale = features.mean(dim=0), 1 / features.std(dim=0).clamp_min(0.05)
        n_inputs, self.n_linear = features.shape[1], min(features.shape[1], n_columns - 1)
        self.projection = None
        if self.n_linear < n_inputs:
            self.projection = _normal(rng, n_inputs, self.n_linear) / math.sqrt(n_inputs)
        inputs, room = self._linear(sample), n_columns - 1 - self.n_linear
        numbers = [at for at, values in enumerate(inputs.T) if len(values.unique()) > 2]
        n_knots = min(7, room // 2 // max(len(numbers), 1))
        n_random = min(room - n_knots * len(numbers), 16 * (self.n_linear - 1), 128)
        # Each random hinge reads about three features.
        mixed = _normal(rng, self.n_linear, n_random) * th.from_numpy(
            rng.random((self.n_linear, n_random)) * self.n_linear < 3
        )
        self.directions = th.cat([th.eye(self.n_linear)[:, numbers].repeat(1, n_knots), mixed], dim=1)
        shares = [(x + 1) / 8 for x in (3, 1, 5, 0, 6, 2, 4)[:n_knots] for _ in numbers] + [
            *rng.uniform(0.1, 0.9, n_random)
        ]
        places = (th.tensor(shares) * len(sample)).long()[None]
        self.knots = (inputs @ self.directions).sort(dim=0).values.gather(0, places)
        hinges = (inputs @ self.directions - self.knots).relu()
        self.hinge_mean, self.hinge_scale = hinges.mean(dim=0), 1 / hinges.std(dim=0).clamp_min(0.2)
        self.groups = th.tensor([CONSTANT] + [LINEAR] * self.n_linear + [CURVED] * len(shares))

    def _linear(self, features: th.Tensor) -> th.Tensor:
        inputs = (features - self.mean) * self.scale
        return inputs if self.projection is None else inputs @ self.projection

    def __call__(self, features: th.Tensor) -> th.Tensor:
        inputs = self._linear(features)
        hinges = (inputs @ self.directions).sub_(self.knots).relu_().sub_(self.hinge_mean).mul_(self.hinge_scale)
        return th.cat([th.ones(len(inputs), 1), inputs, hinges], dim=1)


def _normal(rng: np.random.Generator, *shape: int) -> th.Tensor:
    return th.from_numpy(rng.normal(size=shape)).float()


class OutcomeModel:
    """``level(s) + effects(s) · terms(a)``, where both functions of the state are linear in one basis."""

    def __init__(self, logged: Dataset, rng: np.random.Generator) -> None:
        self.logged, self.folds = logged, logged.deal(N_FOLDS, rng)
        self.n_bumps = 5 if logged.action_codec.n_parameters <= 3 else 2
        self.taken = self.terms(logged.steps.actions)
        n_rows, n_terms = self.taken.shape
        n_columns = min(MOST_COLUMNS, MOST_CELLS // n_rows)
        self.basis = Basis(
            logged.features,
            max(n_columns // min(n_terms + 1, 3), min(logged.features.shape[1] + 1, n_columns // 2)),
            rng,
        )
        n_level = len(self.basis.groups)
        #: How many of the basis's columns an action's effect depends on.
        self.n_varying = int(np.clip((n_columns - n_level) // n_terms, 1, n_level))
        self._usual_terms = self.taken.mean(dim=0)
        groups = th.cat([self.basis.groups, (self.basis.groups[: self.n_varying] + ACTION).repeat_interleave(n_terms)])
        #: Regressions on the state and the action, and on the state alone.
        self.given_action = Ridge(self.design(logged.features, self.taken), groups, self.folds)
        self.given_state = self.given_action.first(n_level)

    def design(self, features: th.Tensor, terms: th.Tensor) -> th.Tensor:
        n_level, n_terms = len(self.basis.groups), terms.shape[1]
        design, centred = th.empty(len(terms), n_level + self.n_varying * n_terms), terms - self._usual_terms
        design[:, :n_level] = self.basis(features)
        for at in range(self.n_varying):
            design[:, n_level + at * n_terms :][:, :n_terms] = design[:, at, None] * centred
        return design

    def bumps(self, parameters: th.Tensor) -> th.Tensor:
        """``[..., n_bumps]``: the curves of which a parameter's effect is made."""
        x = parameters.clamp(-1, 1)[..., None]
        return th.cat([x, x * x, (1 - 2 * (x - th.tensor([-0.5, 0, 0.5])).abs()).relu() / 4], dim=-1)[
            ..., : self.n_bumps
        ]

    def terms(self, actions: np.ndarray) -> th.Tensor:
        """``[rows, terms]``: each choice one-hot, and then each parameter's bumps."""
        code, n_actions = self.logged.code(actions), self.logged.action_codec.n_actions
        bumps = self.bumps(code[:, n_actions:]) * th.from_numpy(self.logged.in_use(actions))[..., None]
        return th.cat([code[:, :n_actions], bumps.flatten(1)], dim=1)

    def advantages(self, effects: th.Tensor, actions: np.ndarray) -> np.ndarray:
        """By ``[rows, terms]`` effects: what each of these actions earns more than the logged one."""
        return (effects * (self.terms(actions) - self.taken)).sum(dim=1).double().numpy()

    def fit(self, outcomes: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Each row's residual, and the ``[folds, n_varying, terms]`` weights of the effects."""
        weights = self.given_action.weights(outcomes[:, None])
        residuals = (outcomes - self.given_action.held_out(weights)[:, 0]).float()
        return residuals, weights[:, len(self.basis.groups) :, 0].unflatten(1, (self.n_varying, -1))

    def effects(self, weights: th.Tensor) -> th.Tensor:
        """``[rows, terms]``, each row's by the weights that did not see it."""
        return self.given_state.held_out(weights)


def least_squares_td(here: th.Tensor, there: th.Tensor, rows: np.ndarray, logged: Dataset, gamma: float) -> th.Tensor:
    """The weights of a value that is linear in a design (Bradtke and Barto 1996). With no end, it is off by a constant.

    :param here: The design of these rows.
    :param there: That of what follows them. It is changed in place, to what is added to their rewards.
    """
    there.mul_(th.from_numpy(gamma * ~logged.steps.terminated[rows]).float()[:, None])
    rewards = th.from_numpy(logged.rewards[rows]).float()
    if not logged.terminates:
        there -= there.mean(dim=0)
    matrix = (here.T @ here - here.T @ there).double() + th.eye(here.shape[1]) * (30 + len(here) / 1000)
    return th.linalg.solve(matrix, (here.T @ (rewards - rewards.mean() * (not logged.terminates))).double()).float()
