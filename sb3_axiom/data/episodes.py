"""Where a log's episodes end, and each step's next observation in a log that does not give it."""

from typing import Any

import numpy as np

from sb3_axiom.data.fields import Field, Origin, as_flags, check_lengths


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
