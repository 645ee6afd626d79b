"""How well some columns of the stored steps predict others: ridge regression on random features."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_axiom.diagnosis.evidence import Evidence

_N_FEATURES = 384
_N_UPDATES = 1500
_MOST_CATEGORIES = 512


def sample(rows: np.ndarray, most: int = 20_000) -> np.ndarray:
    """At most as many as a regression needs, in their order."""
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def standardized(values: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    """With outliers clipped. A constant column becomes 0.

    :param like: Gives the mean and the spread.
    """
    like = values if like is None else like
    spread = np.where(np.ptp(like, axis=0) > 0, like.std(axis=0, dtype=float), np.inf)
    return ((values - like.mean(axis=0, dtype=float)) / spread).clip(-6, 6)


def state_features(evidence: Evidence, observations: np.ndarray) -> np.ndarray:
    """Rows of observations, with a column for each category of a discrete input."""
    parts = [observations]
    for column, entry in enumerate(evidence.inputs):
        leaf, index = entry.leaf, entry.index
        if (
            leaf.kind == "discrete"
            and index is not None
            and sum(x.shape[1] for x in parts[1:]) + leaf.counts.max() <= _MOST_CATEGORIES
        ):
            parts.append(observations[:, [column]] == np.arange(leaf.low[index], leaf.high[index] + 1))
    return np.hstack(parts)


def action_features(evidence: Evidence, rows: np.ndarray) -> np.ndarray:
    """A column for each choice of each branch, and then the parameters in [-1, 1]."""
    actions, codec = evidence.steps.actions[rows], evidence.action_codec
    choices = [actions[:, [branch]] == np.arange(count) for branch, count in enumerate(codec.branches)]
    return np.hstack([*choices, actions[:, codec.n_branches :]])


def expansion(like: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Gives rows like these their features: themselves, and random functions of two or three of their columns."""
    varies, rng = np.ptp(like, axis=0) > 0, np.random.default_rng(0)
    like = like[:, varies]
    width = like.shape[1]
    weights = rng.normal(size=(width, _N_FEATURES)) * (rng.random((width, _N_FEATURES)) < max(3 / max(width, 1), 0.1))
    weights /= np.maximum(np.linalg.norm(weights, axis=0), 1e-9)
    shifts = rng.normal(size=_N_FEATURES)

    def expand(rows: np.ndarray) -> np.ndarray:
        values = standardized(rows[:, varies], like)
        return np.hstack([np.ones((len(rows), 1)), values, np.maximum(values @ weights + shifts, 0)])

    return expand


def expanded(rows: np.ndarray) -> np.ndarray:
    return expansion(rows)(rows)


def solve(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.linalg.solve(features.T @ features + 3 * np.eye(features.shape[1]), features.T @ targets)


def residuals(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """What is left of each row's targets by a fit on the other half of the rows. The halves alternate in 40 blocks."""
    half, left = np.arange(len(targets)) * 40 // len(targets) % 2 == 0, targets.astype(float)
    for rows in (half, ~half):
        left[rows] -= features[rows] @ solve(features[~rows], targets[~rows])
    return left


def unexplained(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each column of the targets: the share of its variance that the features leave. 0 for a constant one."""
    scaled = standardized(targets)
    return (residuals(features, scaled) ** 2).mean(axis=0) / np.maximum(scaled.var(axis=0), 1e-9)


def unexplained_by_network(inputs: np.ndarray, target: np.ndarray) -> float:
    """As ``unexplained`` for one target, by a small neural network. It is slower, and follows contacts and switches "
    "better."""
    x, y = (th.from_numpy(standardized(values)).float() for values in (inputs, target[:, None]))
    is_held_out, generator = th.arange(len(y)) * 40 // len(y) % 4 == 0, th.Generator().manual_seed(0)
    shapes = [(x.shape[1], 64), (64, 64), (64, 1)]
    weights = [(th.randn(shape, generator=generator) / shape[0] ** 0.5).requires_grad_() for shape in shapes]
    biases = [th.zeros(shape[1], requires_grad=True) for shape in shapes]

    def error(rows: th.Tensor) -> th.Tensor:
        hidden = x[rows]
        for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            hidden = th.addmm(bias, hidden.relu() if layer else hidden, weight)
        return (hidden - y[rows]).square().mean()

    optimizer, rows = th.optim.Adam([*weights, *biases], fused=True), (~is_held_out).nonzero()[:, 0]
    with th.enable_grad():
        for step in range(_N_UPDATES):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / _N_UPDATES)
            optimizer.zero_grad()
            error(rows[th.randint(len(rows), (256,), generator=generator)]).backward()
            optimizer.step()
    return error(is_held_out).item() / y[is_held_out].var().item()
