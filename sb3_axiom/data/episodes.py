"""Where a log's episodes end, and each step's next observation in a log that does not give it."""

from typing import Any

import numpy as np

from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import Field, Origin, as_flags, check_lengths, named, take

LAST_OBSERVATIONS = "to keep them, log each episode's last observation"


def breaks(observations: Field, next_observations: Field) -> np.ndarray:
    """Whether the row after each step starts somewhere else than the step led."""
    before, after = named("", observations), named("", next_observations)
    differs = np.zeros(len(next(iter(after.values()))), bool)
    for key, values in before.items():
        if key in after and after[key].size == values.size:
            starts, led = values.reshape(len(differs), -1)[1:], after[key].reshape(len(differs), -1)[:-1]
            differs[:-1] |= (starts != led).any(axis=1)
    return differs


def count_ends(fields: dict[str, Any], **cuts: np.ndarray) -> dict[str, int]:
    """How many episodes end for each cause: a flag, one of ``cuts``, a break, or the end. The first of these counts."""
    causes = {"terminated": fields["terminations"], "truncated": fields["truncations"], **cuts}
    if "next_observations" in fields:
        causes["break"] = breaks(fields["observations"], fields["next_observations"])
    goes_on, counts = np.ones(len(fields["rewards"]), bool), {}
    for cause, ends in causes.items():
        counts[cause] = int((ends & goes_on).sum())
        goes_on &= ~ends
    return {cause: count for cause, count in {**counts, "last_row": int(goes_on[-1])}.items() if count}


def with_successors(
    fields: dict[str, Any], origin: Origin, account: Account, advice: str | None = LAST_OBSERVATIONS
) -> dict[str, Any]:
    """The arguments of ``Transitions``, from fields that lack the next observations. ``advice`` is for ``only``."""
    ends = fields["terminations"] | fields["truncations"]
    ends[-1] = True
    observations = fields["observations"]
    steps, before, after = successors(observations, fields["terminations"], ends)
    kept = only(steps, {name: x for name, x in fields.items() if name != "observations"}, origin, account, advice)
    return {**kept, "observations": take(observations, before), "next_observations": take(observations, after)}


def only(
    steps: np.ndarray, fields: dict[str, Any], origin: Origin, account: Account, advice: str | None
) -> dict[str, Any]:
    """``fields`` and ``origin`` without the last steps that have no next observation.

    :param advice: For the warning, if rewards are lost with them.
    """
    n_rows = len(fields["rewards"])
    dropped = np.delete(np.arange(n_rows), steps)
    rewards = np.nan_to_num(fields["rewards"][dropped].astype(float))
    what = "dropped the last row of an episode that does not terminate, as nothing says where it led"
    if rewards.any():
        what += f", and with it rewards of {rewards.sum():g} in all"
    account.note("dropped", what, origin.take(dropped), advice if rewards.any() else None)
    account.rows = n_rows

    return without(np.isin(np.arange(n_rows), dropped), {**fields, "origin": origin})


def without(lost: np.ndarray, fields: dict[str, Any]) -> dict[str, Any]:
    """``fields``, with their ``origin``, less some steps. The step before each is then the last of its episode."""
    steps = np.flatnonzero(~lost)
    kept: dict[str, Any] = {name: take(values, steps) for name, values in fields.items() if name != "origin"}
    kept["truncations"] |= (np.diff(steps, append=len(lost)) > 1) & ~kept["terminations"]
    return {**kept, "origin": fields["origin"].take(steps)}


def successors(observations: Field, terminated: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
    """The steps that can be used, and for each the rows of ``observations`` before and after it.

    An episode of T steps may have T + 1 observations. Where it has T, its last step is kept only if it terminated:
    nothing is bootstrapped from there, so its own observation can stand in for the next.

    :param ends: Whether each step is the last of its episode.
    """
    steps = np.arange(len(ends))
    n_observations, n_episodes = check_lengths({"observations": observations}), int(ends.sum())
    if n_observations == len(steps) + n_episodes:
        before = steps + np.cumsum(ends) - ends
        return steps, before, before + 1
    if n_observations != len(steps):
        raise ValueError(
            f"observations has {n_observations} rows for {len(steps)} steps in {n_episodes} episode(s); expected "
            f"{len(steps)}, or {len(steps) + n_episodes} with each episode's last observation"
        )
    steps = steps[terminated | ~ends]
    if not len(steps):
        raise ValueError(
            "no step has a next observation: every episode is one row long and does not terminate; "
            "log next_observations, or check what marks the episodes"
        )
    return steps, steps, steps + ~ends[steps]


def split_dones(fields: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Replace ``dones`` with ``terminations`` and ``truncations``: a done step terminated unless the log says not."""
    if "dones" not in fields:
        return fields
    names = [name for name in ("dones", "terminations", "truncations") if name in fields]
    flags: dict[str, np.ndarray] = {name: as_flags(name, fields[name], origin) for name in names}
    check_lengths(flags)
    dones = flags["dones"]
    truncations = flags.get("truncations", np.zeros_like(dones))
    terminations = flags.get("terminations", dones & ~truncations)
    others = {name: values for name, values in fields.items() if name != "dones"}
    return {**others, "terminations": terminations, "truncations": truncations | (dones & ~terminations)}
