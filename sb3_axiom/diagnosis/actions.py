"""Checks of what the actions do."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_axiom.diagnosis import regression
from sb3_axiom.diagnosis.evidence import Evidence, Finding
from sb3_axiom.diagnosis.observations import is_frozen, listed

#: An effect is looked for over each of these spans of steps after the action.
_SPANS = (0, 1, 2, 3, 5, 8, 12, 17, 25, 37, 53)
#: The parts of a range, about 0 or from the bound nearest to it, beyond which an action may have no further effect.
_PARTS = 0.25 / 2.0 ** np.arange(7)
#: The largest of a few thousand z-scores stays below this by chance.
_CHANCE = 5.5


class _Effects:
    """Tests whether what the policy's own randomness added to an action is correlated with anything that followed."""

    def __init__(self, run: Evidence, rows: np.ndarray) -> None:
        observations, last = run.observations[rows], run.last[run.episode[rows]]
        self.state = regression.expanded(regression.state_features(run, observations))
        columns = np.flatnonzero(run.moves > 0)[:64]
        sums = np.column_stack([run.changes[:, columns], run.rewards, run.terminated]).cumsum(axis=0)
        sums = np.vstack([np.zeros(sums.shape[1]), sums])
        spans = pairwise(np.minimum(rows + lag, last + 1) for lag in _SPANS)
        left = self.surprise(regression.standardized(np.hstack([sums[far] - sums[near] for near, far in spans])))
        # An effect's sign may depend on the state, so the first step's is also weighed by each input.
        seen = regression.standardized(observations[:, np.flatnonzero(np.ptp(observations, axis=0))[:16]])
        self.plain = slice(left.shape[1])
        self.outcomes = np.hstack([left, *(left[:, : sums.shape[1]] * x[:, None] for x in seen.T)], dtype=np.float32)

    def surprise(self, columns: np.ndarray) -> np.ndarray:
        """What the observation does not predict of them."""
        return regression.residuals(self.state, columns)

    def scores(self, surprises: np.ndarray, among: slice = slice(None)) -> np.ndarray:
        """``[columns, outcomes]``: the z-score of each covariance."""
        values, outcomes = surprises.T.astype(np.float32), self.outcomes[:, among]
        return np.abs(values @ outcomes / np.sqrt(values**2 @ outcomes**2 + 1e-9))


def action_effects(run: Evidence) -> Iterator[Finding]:
    """An action has no effect at all, or none beyond a small part of its range, or the agent needs only such a part."""
    rows, codec = regression.sample(np.arange(len(run))), run.action_codec
    if len(rows) < 1500 or is_frozen(run):
        return
    clipped, idle, twins = {}, [], None
    # A few projections cannot vouch for a picture. A parameter of one choice is idle whenever another is chosen.
    is_small = all(x.index is not None for x in run.inputs) and codec.n_actions + 8 * codec.n_parameters <= 256
    if is_small and codec.ownership is None and not codec.by_row:
        effects = _Effects(run, rows)
        chosen = effects.surprise(regression.action_features(run, rows))
        starts = np.append(codec.offsets[:-1], codec.n_actions + np.arange(codec.n_parameters))
        score, variety = (
            np.maximum.reduceat(x, starts) for x in (effects.scores(chosen).max(axis=1), chosen.std(axis=0))
        )
        clipped = {n: _effective_range(run, effects, rows, n) for n in range(codec.n_branches, codec.width)}
        idle = [
            run.outputs[n]
            for n in np.flatnonzero((score < 1.3 * _CHANCE) & (variety > 0.15))
            if not clipped.get(int(n))
        ]
        twins = None if idle else _twins(run, effects, regression.action_features(run, rows), chosen)
    if twins:
        yield Finding(
            "idle_action",
            f"action {twins[0]} and action {twins[1]} had the same effect on the observation and the reward in "
            f"{len(run):,} steps, while other choices differ clearly. Check their branches in step(): one may do nothing.",
        )
    if idle:
        yield Finding(
            "idle_action",
            f"{listed(idle, 'action')} varied freely in {len(run):,} steps, with no effect on the observation or the "
            f"reward in the {_SPANS[-1] - 1} steps that followed. Check that step() uses it, in the units of the action "
            "space.",
        )
    yield from _ranges(run, clipped)


def _twins(run: Evidence, effects: _Effects, taken: np.ndarray, surprises: np.ndarray) -> tuple[int, int] | None:
    """Two choices that nothing tells apart, for an observation that is too noisy for ``dead_choices``."""
    codec = run.action_codec
    is_noisy = ((run.moves > 0.5) & ~run.clocks & [x.leaf.kind == "box" for x in run.inputs]).any()
    if codec.width != 1 or not 3 <= codec.n_actions <= 8 or not is_noisy or dead_choices(run):
        return None
    chances, (one, other) = (taken - surprises).clip(0, 1), np.triu_indices(codec.n_actions, 1)
    # Each is 0 on average in any state, and its covariance with an outcome is the two choices' difference in that.
    contrasts = taken[:, one] * chances[:, other] - taken[:, other] * chances[:, one]
    scores, weights = effects.scores(contrasts), (chances[:, one] * chances[:, other]).sum(axis=0) + 1e-9
    outcome = effects.outcomes[:, scores.max(axis=0).argmax()]
    differences, errors = np.abs(outcome @ contrasts) / weights, np.sqrt(outcome**2 @ contrasts**2) / weights
    # Had the choices been evenly spaced in their effect, these two would have been told apart.
    is_sharp = 2 * _CHANCE * errors < differences.max() / (codec.n_actions - 1)
    found = np.flatnonzero(is_sharp & (scores.max(axis=1) < 1.3 * _CHANCE) & (weights > 30))
    return (codec.starts[0] + one[found[0]], codec.starts[0] + other[found[0]]) if len(found) else None


def _effective_range(run: Evidence, effects: _Effects, rows: np.ndarray, column: int) -> tuple[float, float] | None:
    """The smallest of ``_PARTS`` within which a continuous action has an effect, and beyond which it adds none."""
    codec, values = run.action_codec, run.actions[rows, column]
    low, high = codec.low[column - codec.n_branches], codec.high[column - codec.n_branches]
    centre = np.clip(0, low, high)
    bounds = centre + np.outer([low - centre, high - centre], _PARTS)
    inside = values[:, None].clip(*bounds)
    beyond = values[:, None] - inside
    inner, outer = np.split(effects.surprise(regression.standardized(np.hstack([inside, beyond]))), 2, axis=1)
    outer -= inner * (inner * outer).sum(axis=0) / ((inner**2).sum(axis=0) + 1e-9)
    within, further = effects.scores(inner, effects.plain), effects.scores(outer, effects.plain)
    clearest = within.max(axis=0).argmax()
    # A few actions in a part that is hardly used may meet some outcome by chance, while the rest clearly moves another.
    fits = (within[:, clearest] > further.max(axis=1).clip(_CHANCE)) & (further[:, clearest] < _CHANCE)
    fits &= (beyond != 0).mean(axis=0) > 0.2
    if not fits.any():
        return None
    # The part that explains most, and for safety the next wider one if that fits too.
    best = np.where(
        fits, np.abs(effects.outcomes[:, clearest] @ inner) / (np.linalg.norm(inner, axis=0) + 1e-9), 0
    ).argmax()
    return tuple(bounds[:, best - bool(best and fits[best - 1])])


def _ranges(run: Evidence, clipped: dict[int, Any]) -> Iterator[Finding]:
    codec, parts = run.action_codec, []
    low, high = codec.low.copy(), codec.high.copy()
    for n, entry in enumerate(run.outputs[codec.n_branches :]):
        name, span = f"{entry.code('action')} may be {low[n]:g} to {high[n]:g}", high[n] - low[n]
        least, most = np.quantile(run.actions[run.recent, codec.n_branches + n], [0.01, 0.99])
        if found := clipped.get(codec.n_branches + n):
            parts.append(f"{name}, but beyond {found[0]:.3g} to {found[1]:.3g} it has no further effect")
            low[n], high[n] = found
        elif most - least + codec.is_whole[n] < 0.05 * span:
            parts.append(f"{name}, but 98% of the recent ones lie from {least:.3g} to {most:.3g}")
            low[n], high[n] = max(low[n], least - (most - least) / 2), min(high[n], most + (most - least) / 2)
    if parts:
        shown = [", ".join(f"{float(f'{x:.3g}'):g}" for x in bound) for bound in (low, high)]
        yield Finding(
            "action_range",
            f"{'; '.join(parts[:4])}. Exploration and the network's precision are spread over the whole range. Give the "
            f"action space the bounds that matter, such as low=[{shown[0]}], high=[{shown[1]}]; or, for an action that only "
            "presses against a bound, check that the task can be done within it.",
        )


def dead_choices(run: Evidence) -> Finding | None:
    """A choice that never changes the observation. One such may mean "wait", and tends to be at an end of the list."""
    if run.action_codec.width != 1 or not run.action_codec.n_branches or run.action_codec.by_row or is_frozen(run):
        return None
    if not run.moves[steady := ~(run.clocks | run.noise)].any():
        return None
    has_effect = run.changes[:, steady].any(axis=1) | run.terminated | (run.rewards > np.median(run.rewards))
    choices, groups, counts = np.unique(run.actions[:, 0], return_inverse=True, return_counts=True)
    dead = (np.bincount(groups, has_effect) == 0) & (counts >= 100)
    fails = run.success_rate is not None and run.success_rate < 0.5
    is_odd = len(choices) > 3 and dead[1:-1].any()
    if dead.sum() < 2 - (fails or is_odd) or run.lengths.mean() <= 2:
        return None
    return Finding(
        "idle_action",
        f"action {' and '.join(f'{x:g}' for x in choices[dead])} never changed the observation or earned anything, in "
        f"{counts[dead].sum():,} tries. Unless that is meant to wait, or works only where the agent has not been, check its "
        "branch in step().",
    )
