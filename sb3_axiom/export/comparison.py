"""How two exported policies differ: in their interface, in their actions, and in their returns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from sb3_axiom.data import Transitions, prepare
from sb3_axiom.data.transitions import errors_from
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.runtime.frames import FrameStack
from sb3_axiom.runtime.policy import STATE_KEY, describe_leaf
from sb3_axiom.runtime.state import override
from sb3_axiom.spaces import MASK_KEY, Arrays, ObservationCodec
from sb3_axiom.spaces.description import build, describe, flatten

_ROWS_AT_ONCE = 256


def interface_of(policy: OnnxPolicy) -> dict[str, str]:
    """Everything that a caller of the file depends on, as text."""
    session, frames = policy.session, policy.metadata["frame_stack"]
    found: dict[str, str] = {}
    for side, ports in (("input", session.get_inputs()), ("output", session.get_outputs())):
        found |= {f"{side} {port.name}": f"{port.type} [{', '.join(map(str, port.shape))}]" for port in ports}
    # A Box's bounds bind actions, and not observations.
    found |= {
        f"values of {leaf.name}": describe_leaf(leaf) for leaf in policy.observation_codec.inputs if leaf.kind != "box"
    }
    found |= {
        f"action {leaf.name}" if leaf.path else "action": describe_leaf(leaf) for leaf in policy.action_codec.leaves
    }
    if (codebook := policy.codebook) and codebook.roles:
        leaves = dict.fromkeys(column.leaf for column in codebook.inputs)
        found["columns"] = ", ".join(name for leaf in leaves for name in codebook.names(leaf))
        found["columns"] += "".join(f"; {x.name} less {x.offset!r}" for x in codebook.inputs if x.offset)
        found["decisions"] = ", ".join(f"{x.name} {x.labels}" if x.labels else x.name for x in codebook.actions)
    if budget := policy.budget:
        found["budget's limit"] = repr(budget.terms["limit"])
        found["budget's costs"] = str(budget.terms["costs"])
    if "max_change" in policy.metadata:
        found["max_change"] = str(policy.metadata["max_change"])
    found["frames"] = f"{frames['n']} along {frames['axes']}" if frames else "1"
    found["wrappers"] = ", ".join(policy.metadata["wrappers"]) or "none"
    return found


def interface_changes(old: OnnxPolicy, new: OnnxPolicy) -> list[str]:
    """What would break a caller of ``old``. A further output breaks none."""
    before, after = interface_of(old), interface_of(new)
    if "columns" not in before:  # Nor does it break one that the new file can also name them.
        after = {name: text for name, text in after.items() if name not in ("columns", "decisions")}
    return [
        f"{name}: {before.get(name, 'absent')} -> {after.get(name, 'absent')}"
        for name in before | after
        if before.get(name) != after.get(name) and (name in before or not name.startswith("output"))
    ]


def logged_inputs(policy: OnnxPolicy, source: Any) -> Arrays:
    """A log's observations as the file takes them.

    :param source: An ``.npy`` array of observations, or whatever ``Transitions.load`` takes.
    """
    if isinstance(source, str) and Path(source).suffix.lower() == ".npy":
        with errors_from(source):
            return policy.check(_read_array(source))[0]
    if policy.codebook or not isinstance(source, str):
        source = prepare(source, None, build(policy.action_codec.description), policy.codebook).log
    log = Transitions.load(source)
    try:
        steps = _encoded(log, policy, policy.observation_codec)
    except ValueError:
        if policy.frames is None:
            raise
        steps = _stacked(_encoded(log, policy, policy.frames.codec), policy.frames)
    return steps.observations | {STATE_KEY: _states(policy, steps)} if policy.state_size else steps.observations


def _stacked(steps: Any, frames: FrameStack) -> Any:
    """For a log that has one frame to a row."""
    state, rows = None, []
    for row, is_start in enumerate([True, *steps.ends[:-1]]):
        frame = {key: values[row : row + 1] for key, values in steps.observations.items()}
        stacked, state = frames.push(frame, state, is_start)
        rows.append(stacked)
    return steps._replace(observations={key: np.concatenate([stacked[key] for stacked in rows]) for key in rows[0]})


def _states(policy: OnnxPolicy, steps: Any) -> np.ndarray:
    """The state before each logged step, had the policy followed the log's actions. The episodes are run side by side."""
    states, codec = np.zeros((len(steps.ends), policy.state_size), np.float32), policy.action_codec
    rows = np.flatnonzero(np.append(True, steps.ends[:-1]))
    while len(rows := rows[~steps.ends[rows]]):
        batch = _flat_mask({key: values[rows] for key, values in steps.observations.items()})
        following = policy.run(batch | {STATE_KEY: states[rows]})["next_state"]
        states[rows + 1] = override(following, codec.decode(steps.actions[rows]), True, codec)
        rows = rows + 1
    return states


def _flat_mask(arrays: Arrays) -> Arrays:
    return arrays | {key: x.reshape(len(x), -1) for key, x in arrays.items() if key == MASK_KEY}


def _read_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:  # Not np.load, which would open an archive of that name.
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (EOFError, MemoryError, ValueError) as error:
        raise ValueError("the file is damaged or is not an array of numbers") from error
    if not np.size(array):
        raise ValueError("the array holds no observation")
    return array


def _encoded(log: Transitions, policy: OnnxPolicy, codec: ObservationCodec) -> Any:
    if policy.metadata["masked"] and codec.mask is None:  # MaskablePPO has its mask beside the observation.
        codec = ObservationCodec(describe(flatten(build(codec.description), policy.action_codec.n_actions)))
    return log.encode(codec, policy.action_codec, "observations")


def agreement(old: OnnxPolicy, new: OnnxPolicy, source: Any, tolerance: float) -> dict[str, Any]:
    """How often two policies with one action space do the same, on a log's observations.

    :param tolerance: The share of its range by which a continuous action may differ and still count as the same.
    """
    codec = old.action_codec
    before, after = (_actions(policy, logged_inputs(policy, source)) for policy in (old, new))
    same_choice = (before == after)[:, : codec.n_branches].all(axis=1)
    gaps = np.abs(before - after)[:, codec.n_branches :] / 2  # Encoded actions span 2.
    if codec.ownership is not None:  # The env reads only the chosen action's parameters.
        gaps *= codec.ownership[before[:, 0].astype(np.int64)]
    gaps = gaps.max(axis=1, initial=0)
    same = same_choice & (gaps <= tolerance)
    result = {"observations": len(same), "share": float(same.mean()), "first_rows": np.flatnonzero(~same)[:10].tolist()}
    return result | ({"largest_gap": float(gaps[same_choice].max(initial=0))} if codec.n_parameters else {})


def _actions(policy: OnnxPolicy, arrays: Arrays) -> np.ndarray:
    arrays = _flat_mask(arrays)
    codec, starts = policy.action_codec, range(0, len(next(iter(arrays.values()))), _ROWS_AT_ONCE)
    batches = ({key: values[start : start + _ROWS_AT_ONCE] for key, values in arrays.items()} for start in starts)
    return np.concatenate([codec.encode(codec.split(policy.act(batch))) for batch in batches])


def paired_difference(old: Sequence[float], new: Sequence[float]) -> dict[str, Any]:
    """The mean of ``new - old`` over pairs of episodes, with Student's 95% interval."""
    differences = np.subtract(new, old)
    mean, half = differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    figures = {"old": np.mean(old), "new": np.mean(new), "difference": mean, "low": mean - half, "high": mean + half}
    return {"episodes": len(differences), **{name: float(value) for name, value in figures.items()}}
