"""Targets, and losses with their gradients. A one-element array is a metric, which the kernel adds to."""

import numpy as np

from sb3_axiom.jit import vector_kernel

Array = np.ndarray
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


@vector_kernel
def bootstrap(rewards: Array, discounts: Array, terminated: Array, next_values: Array, target: Array) -> None:
    for i in range(len(target)):
        reward, discount = rewards[i], (ONE - terminated[i]) * discounts[i]
        for j in range(target.shape[1]):
            target[i, j] = reward + discount * next_values[i, j]


@vector_kernel
def smooth(parameters: Array, noise: Array, out: Array) -> None:
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = min(max(parameters[i, j] + noise[i, j], -ONE), ONE)


@vector_kernel
def td_loss(q: Array, target: Array, weights: Array, huber: bool, loss: Array, errors: Array, dq: Array) -> None:
    """``errors`` keeps the larger of what it holds and this critic's."""
    for i in range(len(q)):
        delta, weight = q[i, 0] - target[i, 0], weights[i] / len(q)
        slope = min(max(delta, -ONE), ONE) if huber else 2 * delta
        loss[0] += weight * (slope * (delta - slope / 2) if huber else delta * delta)
        errors[i], dq[i, 0] = max(errors[i], abs(delta)), weight * slope


@vector_kernel
def quantile_loss(
    theta: Array, target: Array, weights: Array, kappa: float, loss: Array, errors: Array, dtheta: Array
) -> None:
    batch, n = theta.shape
    taus = np.empty(n, np.float32)
    for i in range(n):
        taus[i] = (i + 0.5) / n
    for row in range(batch):
        factor = weights[row] / (batch * n * kappa)
        total = distance = ZERO
        for i in range(n):
            tau, x, slope = taus[i], theta[row, i], ZERO
            for j in range(n):
                u = target[row, j] - x
                clipped = u if u < kappa else kappa
                clipped = clipped if clipped > -kappa else -kappa
                pull = clipped * (ONE - tau if u < ZERO else tau)
                slope += pull
                total += pull * (u - HALF * clipped)
                distance += abs(u)
            dtheta[row, i] = -factor * slope
        loss[0] += factor * total
        errors[row] = distance / (n * n)


@vector_kernel
def margin_loss(
    scores: Array, legal: Array, choices: Array, offsets: Array, is_demo: Array, margin: float, weight: float,
    loss: Array, margin_metric: Array, dscores: Array,
) -> None:  # fmt: skip
    dscores[:] = 0
    share = 1 / (max(int(is_demo.sum()), 1) * choices.shape[1])
    for i in range(len(scores)):
        for k in range(choices.shape[1] if is_demo[i] else 0):
            expert = best = offsets[k] + choices[i, k]
            best_score = scores[i, expert]
            for a in range(offsets[k], offsets[k + 1]):
                if legal[i, a] and a != expert and scores[i, a] + margin > best_score:
                    best, best_score = a, scores[i, a] + margin
            margin_metric[0] += share * (best_score - scores[i, expert])
            dscores[i, best] += weight * share
            dscores[i, expert] -= weight * share
    loss[0] += weight * margin_metric[0]


@vector_kernel
def q_term(q: Array, legal: Array, normalized: bool, loss: Array, dq: Array) -> None:
    """Minus the mean of the rows' summed legal values; if ``normalized``, over their mean size."""
    total = magnitude = 0.0
    for i in range(len(q)):
        summed = 0.0
        for a in range(q.shape[1]):
            summed += q[i, a] * legal[i, a]
        total += summed
        magnitude += abs(summed)
    factor = -1 / (magnitude / len(q) + 1e-6 if normalized else 1.0) / len(q)
    loss[0] += factor * total
    for i in range(len(q)):
        for a in range(q.shape[1]):
            dq[i, a] = factor * legal[i, a]


@vector_kernel
def cloning_loss(
    x: Array, expert: Array, ownership: Array, owners: Array, is_demo: Array, weight: float,
    loss: Array, cloning_metric: Array, dx: Array,
) -> None:  # fmt: skip
    factor = weight / max(int(is_demo.sum()), 1)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            delta = (x[i, j] - expert[i, j]) * ownership[owners[i, 0], j] * is_demo[i]
            cloning_metric[0] += factor * delta * delta
            dx[i, j] = 2 * factor * delta
    loss[0] += cloning_metric[0]


@vector_kernel
def square_penalty(x: Array, weight: float, loss: Array, dx: Array) -> None:
    for i in range(len(x)):
        for j in range(x.shape[1]):
            loss[0] += weight / x.size * x[i, j] * x[i, j]
            dx[i, j] = 2 * weight / x.size * x[i, j]


@vector_kernel
def replace_own(proposed: Array, taken: Array, ownership: Array, owners: Array, out: Array) -> None:
    """The parameters that were taken for the choice that was, and the proposed ones for the others."""
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = taken[i, j] if ownership[owners[i, 0], j] else proposed[i, j]


@vector_kernel
def add_mean(values: Array, metric: Array) -> None:
    total = ZERO
    for i in range(len(values)):
        total += values[i]
    metric[0] += total / len(values)
