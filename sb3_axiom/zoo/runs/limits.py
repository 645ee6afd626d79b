"""Whether a policy keeps its ``limits`` on some episodes, by the rule of the trial that ends ``learn``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_axiom.builtin.limits import Limit
from sb3_axiom.learner.bounds import bounds, per_step, tolerated
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.zoo.runs.evaluation import Episode

#: Fewer may have equal costs by chance, and so show no spread.
FEWEST_EPISODES = 5


def limits_of(policy: Any) -> dict[str, Any]:
    """The argument that a model, or the model behind an ONNX file, was trained with."""
    settings = policy.metadata["hyperparameters"] if isinstance(policy, OnnxPolicy) else vars(policy)
    return settings.get("limits") or {}


def strictest(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The limits of both. Where one is for a step and the other for an episode, the new one holds."""
    limits = {**old, **new}
    for key in old.keys() & new.keys():
        before, after = Limit(key, old[key]), Limit(key, new[key])
        if before.per_step == after.per_step and before.limit < after.limit:
            limits[key] = old[key]
    return limits


def judge(episodes: Sequence[Episode], limits: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each cost: its limit, its mean with an interval, and the verdict: "kept", "broken" or "unclear"."""
    lengths, found = np.array([each.length for each in episodes]), {}
    for term in (Limit(*item) for item in limits.items()):
        sums = np.array([[each.totals[term.name]] for each in episodes])
        costs = per_step(sums, lengths) if term.per_step else sums
        low, high, most = (x.item() for x in bounds(costs, np.ones(len(costs)), np.array([costs.min(), costs.max()])))
        is_kept = most <= tolerated(term.limit) and len(costs) >= FEWEST_EPISODES
        found[term.name] = _verdict(term, is_kept, {"mean": float(costs.mean()), "low": low, "high": high})
    return found


def by_trial(policy: OnnxPolicy, limits: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """As ``judge``, by the trial that the file tells of. That says nothing of a limit other than its own."""
    trial, own, found = policy.metadata.get("trial"), limits_of(policy), {}
    for key, limit in limits.items():
        figures = {}
        if trial and own.get(key) == limit:
            figures = dict(zip(("mean", "low", "high"), (trial["costs"][key], *trial["intervals"][key]), strict=True))
        found[key] = _verdict(Limit(key, limit), bool(trial and figures and key not in trial["unkept"]), figures)
    return found


def _verdict(term: Limit, is_kept: bool, figures: dict[str, float]) -> dict[str, Any]:
    verdict = "kept" if is_kept else "broken" if figures and figures["mean"] > tolerated(term.limit) else "unclear"
    return {"limit": term.limit, "per_step": term.per_step, "verdict": verdict, **figures}


def describe(key: str, found: Mapping[str, Any]) -> str:
    figures = "{mean:.3g} (95% interval {low:.3g} to {high:.3g})".format(**found) if "mean" in found else "not measured"
    unit = "a step" if found["per_step"] else "an episode"
    return f"{key} {figures}, for a limit of {found['limit']:g} {unit}: {found['verdict']}"
