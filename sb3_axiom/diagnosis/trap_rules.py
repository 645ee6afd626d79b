"""Proposing a trap rule: a short condition that holds somewhere in each cycle that pays, and on few other steps."""

from collections.abc import Iterator

import numpy as np

from sb3_axiom.diagnosis.cycles import Cycles, by_pattern
from sb3_axiom.diagnosis.evidence import Evidence, leaf_code


def propose(run: Evidence, cycles: Cycles, commonest: list[int]) -> str:
    """The end of a sentence, with the rule as Python. Only a full stop, where no short rule will do."""
    rows, numbers, gains = cycles.rows, cycles.numbers, cycles.gains
    rates = gains / list(map(len, cycles.steps))
    # A rare variant of the cycle is what the agent would turn to next, so it counts for more than its share.
    weights = np.zeros(len(gains))
    for group in by_pattern(run, cycles, np.flatnonzero(rates > 0.4 * rates[commonest[0]])):
        weights[group] = gains[group] / np.sqrt(gains[group].sum())
    weights /= weights.sum()
    is_honest, is_win = numbers < 0, run.terminated[rows] & (run.rewards[rows] > 0)

    def hits(flags: np.ndarray) -> np.ndarray:
        return np.bincount(numbers[flags] + 1, minlength=len(gains) + 1)[1:]

    def merit(flags: np.ndarray) -> float:
        return weights @ (hits(flags) > 0) - 0.5 * flags[is_honest].mean() - flags[is_win].any()

    conditions = dict(_conditions(run, cycles, [row for number in commonest[-20:] for row in cycles.steps[number]]))
    best = sorted(conditions, key=lambda code: -round(merit(conditions[code]), 2))[:5]
    rules = {code: conditions[code] for code in best}
    rules |= {f"{one} and {other}": conditions[one] & flags for one in best for other, flags in conditions.items()}
    code = max(rules, key=lambda code: merit(rules[code]) - 0.02 * (code not in best) - 3e-4 * len(code))
    counts = hits(flags := rules[code])
    if weights @ (counts > 0) < 0.8:
        return "."
    caught = (counts > 0) & (weights > 0)
    penalty = 1.5 * max(np.quantile(gains[caught] / counts[caught], 0.9), np.quantile(run.rewards[rows][flags], 0.99))
    return (
        ", or charge for it with this rule. It picks the step of the cycle that other play needs least, which need not be the "
        f"one that pays, and holds on {flags[is_honest].mean():.0%} of the steps outside cycles:\n\n"
        + "    import numpy as np\n\n"
        * ("np." in code)
        + f"    def loophole(obs, action, reward, next_obs, info):\n        return {code}\n\n"
        f"and the arguments traps=loophole, trap_penalty={penalty:.2g}."
    )


def _conditions(run: Evidence, cycles: Cycles, examples: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    """Each as code, and as its truth on the steps. They take their constants from the examples. The clearest come first."""
    rows = cycles.rows
    before, after, rewards = run.observations[rows], run.next_observations[rows], run.rewards[rows]
    plain = [n for n, x in enumerate(run.inputs) if x.is_plain and not run.clocks[n] and run.moves[n]][:32]
    for n in plain:
        old, new = (run.inputs[n].code(root) for root in ("obs", "next_obs"))
        yield f"{new} > {old}", after[:, n] > before[:, n]
        yield f"{new} < {old}", after[:, n] < before[:, n]
        if len(seen := np.unique(run.next_observations[examples, n])) <= 4:
            for code, values in ((new, after[:, n]), (old, before[:, n])):
                yield from ((f"{code} == {value:.0f}", values == value) for value in seen if value % 1 == 0)
    for n, entry in enumerate(run.outputs[: run.action_codec.n_branches]):
        for choice in np.unique(run.actions[examples, n]):
            yield f"{entry.code('action')} == {choice:.0f}", run.actions[rows, n] == choice
    yield "reward <= 0", rewards <= 0
    # With an upper bound, since a goal that has never been reached may pay more.
    for pay in np.unique(run.rewards[examples][run.rewards[examples] > 0])[:8]:
        low, high = (float(f"{pay * factor:.3g}") for factor in (0.95, 1.05))
        yield f"{low} < reward < {high}", (low < rewards) & (rewards < high)
    yield _unchanged(run, cycles.ignored), (before == after)[:, ~cycles.ignored].all(axis=1)


def _unchanged(run: Evidence, ignored: np.ndarray) -> str:
    parts = []
    for leaf in run.observation_codec.inputs:
        own = np.array([entry.leaf is leaf for entry in run.inputs])
        if run.moves[own & ~ignored].any():
            sides = [leaf_code(root, leaf) for root in ("obs", "next_obs")]
            if left_out := np.flatnonzero(ignored[own]).tolist():
                sides = [f"np.delete({side}, {left_out})" for side in sides]
            parts.append(("np.array_equal({}, {})" if leaf.shape else "{} == {}").format(*sides))
    return " and ".join(parts)
