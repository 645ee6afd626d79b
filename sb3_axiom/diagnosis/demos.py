"""Checks that the demonstrations come from the env that the agent plays in."""

import numpy as np

from sb3_axiom.diagnosis import regression
from sb3_axiom.diagnosis.evidence import Evidence, Finding


def demos_in_other_units(run: Evidence) -> Finding | None:
    """Episodes start alike whoever plays, so the first observations must be alike. So must a step's size."""
    demos, odd = run.demos, []
    if demos is None or len(run.first) < 5:
        return None
    for n, entry in enumerate(run.inputs):
        ours, theirs = run.observations[:, n], demos.observations[:, n]
        low, high = ours.min(), ours.max()
        starts, own_starts = theirs[demos.first], ours[run.first]
        is_outside = np.mean((starts < 2 * low - high) | (starts > 2 * high - low)) > 0.5 or (
            np.mean(np.abs(starts - own_starts.mean()) > 3 * np.ptp(own_starts)) > 0.5
            and len(run.first) >= 20
            and np.ptp(own_starts) > 0
        )
        moves = [np.abs(x[x != 0]) for x in (run.changes[:, n], demos.changes[:, n])]
        ratio = np.median(moves[1]) / np.median(moves[0]) if min(map(len, moves)) >= 20 else 1
        if entry.index is not None and low < high and (is_outside or not 1 / 8 < ratio < 8):
            odd.append(
                f"{entry.code('obs')} runs from {theirs.min():.3g} to {theirs.max():.3g} in the demonstrations, and from "
                f"{low:.3g} to {high:.3g} in the env"
            )
    if not odd:
        return None
    advice = "They are in other units, or their columns are in another order. Convert them, or record them again in this env."
    return Finding("demos", f"{'; '.join(odd[:4])}. {advice}")


def demos_with_other_actions(run: Evidence) -> Finding | None:
    """From the agent's own steps we learn to tell an action by its effect, and then read the demonstrations' so."""
    demos, codec = run.demos, run.action_codec
    if demos is None or codec.n_actions > 256 or codec.by_row or demos_in_other_units(run):
        return None
    # A step against a wall says nothing of its action.
    rows, shown = (regression.sample(np.flatnonzero(x.changes[:, ~run.clocks].any(axis=1))) for x in (run, demos))
    if min(len(rows), len(shown)) < 30:
        return None
    # Only changes are used, since the observation itself would tell what the policy likes to do there.
    expand = regression.expansion(run.changes[rows])
    features, taken = expand(run.changes[rows]), regression.action_features(run, rows)
    is_told = regression.unexplained(features, taken) < 0.5
    read, logged = (
        expand(demos.changes[shown]) @ regression.solve(features, taken),
        regression.action_features(demos, shown),
    )
    odd = []
    for n, entry in enumerate(run.outputs):
        name = entry.code("action")
        if n < codec.n_branches:
            span = slice(*codec.offsets[n : n + 2])
            for choice in np.flatnonzero(is_told[span] & (logged[:, span].sum(axis=0) >= 10)):
                votes = read[logged[:, span][:, choice] > 0, span].mean(axis=0)
                if votes.max() > 0.5 and votes[choice] < 0.25:
                    ours, theirs = codec.starts[n] + votes.argmax(), codec.starts[n] + choice
                    odd.append(f"{name} = {theirs} in the demonstrations does what {ours} does in the env")
        elif is_told[column := codec.n_actions + n - codec.n_branches]:
            errors = np.mean((read[:, column] - logged[:, column]) ** 2)
            if errors > 0.5 * (read[:, column].var() + taken[:, column].var()):
                half = codec.half_span[n - codec.n_branches]
                odd.append(
                    f"the demonstrations' {name} is off by {half * errors**0.5:.3g} from what has that effect in the env"
                )
    if not odd:
        return None
    advice = (
        "Their actions are numbered, scaled or timed in another way. Convert them, or record them again in this env."
    )
    return Finding("demos", f"{'; '.join(odd[:4])}. {advice}")
