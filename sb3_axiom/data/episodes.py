"""Where a log's episodes end, and each step's next observation in a log that does not give it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import (
    END_MARKS,
    Field,
    Lost,
    Origin,
    as_column,
    as_field,
    as_flags,
    as_infos,
    check_lengths,
    named,
    take,
)


def breaks(observations: Field, next_observations: Field) -> np.ndarray:
    """Whether the row after each step starts somewhere else than the step led."""
    before, after = named("", observations), named("", next_observations)
    differs = np.zeros(len(next(iter(after.values()))), bool)
    for key, values in before.items():
        if key in after and after[key].size == values.size:
            starts, led = values.reshape(len(differs), -1)[1:], after[key].reshape(len(differs), -1)[:-1]
            is_other = starts != led
            if starts.dtype.kind == "f":  # A reading that is blank on both sides is the same reading.
                is_other &= ~(np.isnan(starts) & np.isnan(led))
            differs[:-1] |= is_other.any(axis=1)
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


def as_steps(given: dict[str, Any], origin: Origin, account: Account, episodes: Sequence[Any] = ()) -> dict[str, Any]:
    """The arguments of ``Transitions``, from fields in any form.

    :param episodes: Arrays that name each row's episode.
    """
    fields = {name: values for name, values in given.items() if values is not None}
    fields |= {name: as_field(name, given[name]) for name in ("observations", "actions")}
    fields |= {"rewards": as_column("rewards", given["rewards"]), "infos": as_infos(given.get("infos"))}
    fields = with_flags(fields, origin)
    last = boundaries(fields)
    for names in (names for names in episodes if len(names) == len(last)):
        last[:-1] |= names[1:] != names[:-1]
    if "next_observations" not in fields:
        check_lengths({name: values for name, values in fields.items() if name != "observations"})
        account.ends = count_ends(fields, episode=last)
    fields["truncations"] |= last & ~fields["terminations"]
    return with_successors(fields, origin, account, "to keep them, log each episode's last observation")


def with_successors(
    fields: dict[str, Any], origin: Origin, account: Account, advice: str | None, keeps_last: bool = False
) -> dict[str, Any]:
    """The arguments of ``Transitions``, with next observations taken from the following rows if ``fields`` has none.

    :param advice: For the warning, if rewards are lost with the last rows that have no next observation.
    :param keeps_last: Keep those rows, with their own observation as the next.
    """
    is_last = fields.get("is_last", np.zeros_like(fields["terminations"]))
    fields = {name: values for name, values in fields.items() if name not in ("episode_starts", "is_last")}
    if "next_observations" in fields:
        return {**fields, "origin": origin}
    observations, terminated = fields.pop("observations"), fields["terminations"]
    ends = terminated | fields["truncations"]
    ends[-1] = True
    n_observations, rows = check_lengths({"observations": observations}), np.arange(len(ends))
    if n_observations not in (len(rows), len(rows) + ends.sum()):
        raise ValueError(
            f"observations has {n_observations} rows for {len(rows)} steps in {ends.sum()} episode(s); expected "
            f"{len(rows)}, or {len(rows) + ends.sum()} with each episode's last observation"
        )
    if n_observations > len(rows):
        before = rows + np.cumsum(ends) - ends
        return {**fields, **_sides(observations, before, before + 1), "origin": origin}
    # In RLDS an episode's last row has no reward, and only holds the observation that the step before led to.
    is_final = is_last & ~np.roll(ends, 1) & (not np.nan_to_num(fields["rewards"][is_last]).any())
    fields["terminations"] = terminated | np.roll(terminated & is_final, -1)
    # Nothing is bootstrapped from a terminal step, so its own observation can stand in for the next.
    if (lost := (ends & ~terminated) | is_final).all():
        raise ValueError(
            "no step has a next observation: every episode is one row long and does not terminate; log next_observations, "
            "check what marks the episodes, or pass one_step=True if each row is a decision by itself"
        )
    if keeps_last:
        account.note(
            "ends", "kept the last row of an episode that does not terminate", origin.take(rows[lost & ~is_final])
        )
        lost = is_final
    rewards = np.nan_to_num(fields["rewards"][lost].astype(float))
    what = "dropped the last row of an episode that does not terminate, as nothing says where it led"
    what += f", and with it rewards of {rewards.sum():g} in all" if rewards.any() else ""
    account.note("dropped", what, origin.take(rows[lost]), advice if rewards.any() else None)
    account.rows = len(rows)
    return without(lost, {**fields, "origin": origin}, is_final) | _sides(
        observations, rows[~lost], (rows + ~ends)[~lost]
    )


def _sides(observations: Field, before: np.ndarray, after: np.ndarray) -> dict[str, Field]:
    return {"observations": take(observations, before), "next_observations": take(observations, after)}


def without(lost: np.ndarray, fields: dict[str, Any], is_no_step: Any = np.False_) -> dict[str, Any]:
    """``fields``, with their ``origin``, less some steps. The step before each is then the last of its episode.

    :param is_no_step: The rows that only hold an observation.
    """
    kept, rewards = only(np.flatnonzero(~lost), fields), fields["rewards"][lost & ~is_no_step].astype(float)
    return kept | {"origin": kept["origin"].losing(Lost(int(np.isfinite(rewards).sum()), float(np.nansum(rewards))))}


def only(steps: np.ndarray, fields: dict[str, Any]) -> dict[str, Any]:
    """These steps of ``fields``, in this order. An episode is cut wherever a step's successor does not follow it."""
    kept: dict[str, Any] = {name: take(values, steps) for name, values in fields.items() if name != "origin"}
    kept["truncations"] |= (np.diff(steps, append=len(fields["rewards"])) != 1) & ~kept["terminations"]
    return {**kept, "origin": fields["origin"].take(steps)}


def with_flags(fields: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """``fields`` with ``terminations`` and ``truncations`` as booleans. A done step terminated, unless the log says not."""
    marks = {name: as_flags(name, fields[name], origin) for name in END_MARKS if fields.get(name) is not None}
    never = np.zeros(check_lengths({**marks, "rewards": fields["rewards"]}), bool)
    dones, truncations = marks.pop("dones", never), marks.get("truncations", never)
    terminations = ~marks.pop("not_dones") if "not_dones" in marks else dones & ~truncations
    terminations = marks.get("terminations", terminations)
    others = {name: values for name, values in fields.items() if name not in END_MARKS}
    return {**others, **marks, "terminations": terminations, "truncations": truncations | (dones & ~terminations)}


def note_unclear_flags(account: Account) -> None:
    if (account.columns.get("dones"), account.columns.get("terminations")) == (["done"], ["terminal"]):
        what = "read 'terminal' as a terminal state, although beside 'done' SCOPE-RL means the time limit by it"
        account.note("ends", what, advice="to say which, rename it 'terminated' or 'truncated'")


def boundaries(fields: dict[str, Any]) -> np.ndarray:
    """The rows that are marked as an episode's last, or that stand before one's first."""
    never = np.zeros_like(fields["terminations"])
    return fields.get("is_last", never) | np.append(fields.get("episode_starts", never)[1:], False)
