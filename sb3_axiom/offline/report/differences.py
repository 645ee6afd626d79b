"""What a policy does differently from the operator, where, and because of which inputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_axiom.data import Transitions
from sb3_axiom.data.decisions import to_cells
from sb3_axiom.offline.candidates import act
from sb3_axiom.offline.wording import number
from sb3_axiom.runtime.spaces.codebook import InputColumn
from sb3_axiom.spaces import MASK_KEY, ActionCodec, Arrays, Codebook

#: A number counts as changed if it moves by this share of its range.
CHANGE = 0.05
_BANDS, _MOST_GROUPS = 8, 12
#: How many decisions the search for the drivers may ask of the policy.
_QUESTIONS = 30_000


class Part(NamedTuple):
    """One column of the action, on each step. A parameter is NaN where the choice does not have it."""

    name: str
    values: np.ndarray
    #: For a choice: what each value is called.
    labels: dict[float, Any] | None

    def word(self, value: float) -> str:
        return str((self.labels or {}).get(value, f"{value:g}"))


def parts_of(actions: Arrays, codebook: Codebook | None, codec: ActionCodec) -> list[Part]:
    if codebook and codebook.actions:
        pairs = zip(codebook.actions, to_cells(actions, codebook.actions).T, strict=True)
        return [Part(x.name, y, dict(zip(x.codes, x.labels or (), strict=True)) if x.codes else None) for x, y in pairs]
    parts: list[Part] = []
    for leaf in sorted(codec.leaves, key=lambda leaf: leaf.kind == "box"):
        for at, values in enumerate(actions[leaf.name].reshape(len(actions[leaf.name]), leaf.size).T.astype(float)):
            if leaf.kind == "box" and codec.ownership is not None:
                owns = codec.ownership[(parts[0].values - codec.starts[0]).astype(int), len(parts) - 1]
                values = np.where(owns > 0, values, np.nan)
            name = f"action {leaf.name}" if leaf.path else "action"
            parts.append(Part(f"{name}[{at}]" if leaf.size > 1 else name, values, None if leaf.kind == "box" else {}))
    return parts


def typical(parts: list[Part], rows: np.ndarray) -> str:
    """The commonest choice on these rows, with its share and the mean of its parameters."""
    words, choices, chosen = [], [part for part in parts if part.labels is not None], rows
    if choices:
        taken, counts = np.unique(np.column_stack([x.values[rows] for x in choices]), axis=0, return_counts=True)
        usual = taken[counts.argmax()]
        chosen = rows & np.all([x.values == value for x, value in zip(choices, usual, strict=True)], axis=0)
        label = ", ".join(x.word(value) for x, value in zip(choices[:6], usual.tolist(), strict=False))
        words.append(f"{label}{', …' * (len(choices) > 6)} ({counts.max() / counts.sum():.0%})")
    for part in [part for part in parts if part.labels is None][:6]:
        if len(values := part.values[chosen & ~np.isnan(part.values)]):
            words.append(f"{part.name} " * (len(parts) > 1) + number(float(values.mean())))
    return ", ".join(words)


def mix(operator: Part, policy: Part) -> list[tuple[str, float, float]]:
    """Each choice or band of a number, with the shares of the steps on which the operator and the policy take it."""
    both = np.concatenate([operator.values, policy.values])
    if operator.labels is None:
        groups = list(_bands(both, np.linspace(np.nanmin(both), np.nanmax(both), _BANDS + 1)[1:-1]))
    else:
        groups = [(operator.word(value), both == value) for value in _commonest(both)]
    n_rows = len(operator.values)
    return [(name, rows[:n_rows].mean(), rows[n_rows:].mean()) for name, rows in groups]


def _commonest(values: np.ndarray) -> list[float]:
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return sorted(distinct[np.argsort(-counts, kind="stable")[:_MOST_GROUPS]].tolist())


def _bands(values: np.ndarray, edges: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    bands = np.where(np.isnan(values), -1, np.searchsorted(edges, values, "right"))
    for band in np.unique(bands[bands >= 0]):
        rows = bands == band
        low, high = number(values[rows].min()), number(values[rows].max())
        yield low if low == high else f"{low} to {high}", rows


def situations(column: InputColumn, readings: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """The steps, by a column's categories or by bands of its numbers that hold about as many each."""
    known = readings[~np.isnan(readings)]
    if column.categories is not None:
        groups = [(column.categories[int(at)], readings == at) for at in _commonest(readings)]
    else:
        groups = list(_bands(readings, np.quantile(known, np.arange(1, _BANDS) / _BANDS) if len(known) else known))
    return groups + [("(blank)", np.isnan(readings))] * (len(known) < len(readings))


def drivers(model: Any, log: Transitions, readings: np.ndarray) -> list[tuple[int, float]]:
    """Each column's position, with the share of decisions that change when it is taken from another row; the largest first."""
    assert log.codebook is not None
    codebook, rng = log.codebook, np.random.default_rng(0)
    observations, actions, stages = model.policy.shared.env_codec, model.policy.action_codec, model.policy.shared.stages
    n_rows = min(int(np.clip(_QUESTIONS // readings.shape[1], 50, 2000)), len(readings))
    shuffled_rows = rng.permutation(len(readings))[:n_rows]
    sample = readings[:n_rows] if stages else readings[shuffled_rows]
    steps = log[:n_rows].encode(observations, actions)

    def decided(rows: np.ndarray) -> np.ndarray:
        leaves = codebook.expand(rows)
        batch = {x.name: leaves[x.name].reshape(len(rows), *x.shape).astype(x.dtype) for x in observations.leaves}
        if not stages:
            return actions.encode(actions.split(model.predict(observations.from_arrays(batch), deterministic=True)[0]))
        # With memory, an input counts through the earlier rows too.
        following = {key: np.roll(values, -1, axis=0) for key, values in batch.items()}
        return act(model, stages.on_log(steps._replace(observations=batch, next_observations=following)).observations)

    before, shares = decided(sample), []
    counted = np.ones(before.shape, bool)
    if actions.ownership is not None:
        counted[:, 1:] = actions.ownership[before[:, 0].astype(int)] > 0
    for at, column in enumerate(codebook.inputs):
        if column.leaf != MASK_KEY:
            shuffled = sample.copy()
            shuffled[:, at] = readings[np.roll(shuffled_rows, 1), at]
            is_changed = (np.abs(decided(shuffled) - before) > 2 * CHANGE) & counted  # Encoded numbers span 2.
            shares.append((at, float(is_changed.any(axis=1).mean())))
    return sorted(shares, key=lambda share: -share[1])
