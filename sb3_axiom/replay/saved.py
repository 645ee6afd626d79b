"""A buffer's saved state: its versions, its checksums, the soundness of its indexes, and a change of its size.

The kernels follow indexes without checking them, so nothing that was read from a file reaches one before ``check``.
"""

import json
import pickle
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sb3_axiom.files import check_format_version
from sb3_axiom.replay.pools import FramePool
from sb3_axiom.replay.set_pool import SetPool
from sb3_axiom.replay.storage import (
    CLOSED,
    ENDED,
    FOLLOWING,
    INTERRUPTED,
    MAX_CAPACITY,
    NEXT_ROW,
    PREVIOUS,
    ROW,
    TERMINATED,
    TRAP,
    make_pool,
)
from sb3_axiom.replay.terms import RewardTerm
from sb3_axiom.runtime.spaces.leaves import leaves_of
from sb3_axiom.spaces import ActionCodec, Leaf

State = dict[str, Any]

#: The name of the reward term that ``traps`` and ``trap_penalty`` make.
TRAP_TERM = "trap_penalty"
SAMPLERS = ("experience", "demos")


def with_checksums(state: State) -> State:
    """For a pickle. The zip file of a checkpoint has checksums of its own."""
    return state | {"checksums": {name: _checksum([name, part]) for name, part in state.items()}}


def verify_checksums(state: State, newest: int) -> None:
    """Versions before 3 have none, and those after ``newest`` are left for ``upgraded`` to refuse."""
    if (version := state.get("format_version", 3)) > newest:
        return
    if version >= 3 and "checksums" not in state:
        raise pickle.UnpicklingError("the replay buffer has lost its checksums")
    for name, checksum in state.get("checksums", {}).items():
        if _checksum([name, state.get(name)]) != checksum:
            raise pickle.UnpicklingError(f"the replay buffer's entry {name!r} does not match its checksum")


def _checksum(part: Any) -> int:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.dtype.name, value.shape, zlib.crc32(np.ascontiguousarray(value).ravel().view(np.uint8).data)
        return value.item() if isinstance(value, np.generic) else None

    return zlib.crc32(json.dumps(part, default=plain, skipkeys=True).encode())


def upgraded(state: State, newest: int) -> State:
    """In today's form. Before version 3 the trap penalty was the only reward term, and its amounts were the marks."""
    check_format_version("the replay buffer", "replay buffer", state["format_version"], newest)
    if state["format_version"] >= 3:
        return state
    trap_term = {"price": state.get("settings", {}).get("trap_penalty", 0.0), "marks_traps": True, "state": {}}
    terms = {TRAP_TERM: trap_term} if state["has_trap_rule"] else {}
    state = {"has_raw_rewards": False, **state, "reward_terms": terms}
    for name in (name for name in SAMPLERS if state[name] is not None):
        storage = state[name]["storage"]
        amounts = {"term_names": [TRAP_TERM], "amounts": storage["links"][..., TRAP:].astype(np.float32)}
        state[name] = state[name] | {"storage": storage | amounts}
    return state


def warn_of_gaps(state: State, info_keys: Sequence[str], terms: Mapping[str, RewardTerm]) -> None:
    """Of what a buffer keeps with each step, and the saved one did not."""
    storage, gaps = state["experience"]["storage"], []
    if has_steps := storage["counts"].any():
        gaps += [
            f"lacks the info field {key!r}, which reads as 0 in its steps"
            for key in info_keys
            if key not in storage["info_keys"]
        ]
    for name, term in terms.items():
        is_missing = name not in (*state["reward_terms"], TRAP_TERM)  # The buffer finds the traps anew.
        if is_missing and (has_steps or (state["demos"] and term.applies_to_demos)):
            gaps.append(f"lacks the reward term {name}, which reads as 0 in its steps")
    for gap in gaps:
        warnings.warn(f"the saved buffer {gap}", stacklevel=4)


def check(state: State, leaves: Sequence[Leaf], actions: ActionCodec) -> None:
    """Refuse a state from which a kernel could leave an array, walk for ever, or write one observation over another."""
    if {x.path for x in leaves if x.by_row} != {x.path for x in leaves_of(state["observation_space"], "") if x.by_row}:
        raise ValueError(
            "the saved buffer is of a model with another choose_from; give its to_transitions() to add_transitions()"
        )
    for name in (name for name in SAMPLERS if state[name] is not None):
        storage, priorities = state[name]["storage"], state[name]["priorities"]
        _check_arrays(storage, leaves, actions)
        _check_links(storage)
        size, choices = len(storage["links"]), storage["actions"][:, : actions.n_branches]
        _require(size or name != "demos", "its demonstrations are empty")
        _require((choices >= -actions.by_row) & (choices < actions.branches), "an action is outside the action space")
        if priorities is not None:
            _require_array("priorities", priorities, (size,), np.float64)
            _require(np.isfinite(priorities.sum()), "a priority is not finite")


def _require(holds: Any, otherwise: str) -> None:
    if not np.all(holds):
        raise ValueError(f"the saved replay buffer is damaged: {otherwise}")


def _require_array(name: str, array: Any, shape: tuple[int, ...], dtype: Any) -> None:
    fits = isinstance(array, np.ndarray) and (array.shape, array.dtype) == (shape, dtype)
    _require(fits, f"{name!r} should be an array of {np.dtype(dtype)} with the shape {shape}")


def _within(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    return (values >= start) & (values < stop)


def _check_arrays(storage: State, leaves: Sequence[Leaf], actions: ActionCodec) -> None:
    _require_array("counts", storage["counts"], (3,), np.int64)
    capacity, (n_added, n_used, n_free) = storage["capacity"], storage["counts"].tolist()
    is_possible = 0 < capacity <= MAX_CAPACITY and 0 <= n_added < 2**62 and 0 <= n_free <= n_used
    _require(is_possible, "its sizes are impossible")
    size = min(n_added, capacity)
    for name, shape, dtype in [
        ("links", (size, 7), np.int32),
        ("actions", (size, actions.width), np.float32),
        ("rewards", (size,), np.float32),
        ("infos", (size, len(storage["info_keys"])), np.float64),
        ("amounts", (size, len(storage["term_names"])), np.float32),
        ("free", (max(n_used, len(storage["free"])),), np.int32),
        ("lanes", (len(storage["lanes"]), 2), np.int64),
    ]:
        _require_array(name, storage[name], shape, dtype)
    for leaf in leaves:
        column, pool = storage["columns"][leaf.name], make_pool(leaf, 0)
        if isinstance(pool, FramePool):
            _require_array("frames", column["frames"], (len(column["frames"]), *pool.frame_shape), np.uint8)
            _require_array("index", column["index"], (n_used, pool.values.shape[1]), np.int64)
            _require(_within(column["index"], 0, len(column["frames"])), "an image names a frame that is not there")
        elif isinstance(pool, SetPool):
            _check_runs(column, pool, n_used)
        else:
            _require_array(leaf.name, column["values"], (n_used, *leaf.shape), leaf.dtype)


def _check_runs(column: State, pool: SetPool, n_used: int) -> None:
    count, repeats = len(column["runs"]), column["repeats"]
    _require_array("runs", column["runs"], (count, pool.runs.shape[1]), pool.runs.dtype)
    _require_array("repeats", repeats, (count,), np.int32)
    _require_array("index", column["index"], (n_used, 2), np.int64)
    starts, lengths = column["index"].T
    is_there = (
        _within(column["index"], 0, count + 1).all() and (starts + lengths <= count).all() and (repeats > 0).all()
    )
    _require(is_there, "a set names a row that is not there")
    ends = np.append(0, repeats.cumsum(dtype=np.int64))
    _require(
        (ends[starts + lengths] - ends[starts] == pool.shape[0]) | (lengths == 0), "a set has too many rows or too few"
    )


def _check_links(storage: State) -> None:
    links, (n_added, n_used, n_free) = storage["links"], storage["counts"].tolist()
    size, following = len(links), links[:, FOLLOWING]
    _require(_within(links[:, [FOLLOWING, PREVIOUS]], -1, size), "a step is linked to one that is not there")
    flags = _within(links[:, [TERMINATED, TRAP]], 0, 2).all() and _within(links[:, ENDED], 0, INTERRUPTED + 1).all()
    _require(flags, "a step's flags are impossible")

    (slots,) = (following >= 0).nonzero()
    ours, theirs = links[slots], links[following[slots]]
    ages = (np.arange(size) - n_added) % max(size, 1)
    _require(ages[following[slots]] > ages[slots], "an episode runs backwards, or in a circle")
    is_joined = (theirs[:, PREVIOUS] == slots) & (theirs[:, ROW] == ours[:, NEXT_ROW]) & (ours[:, ENDED] == 0)
    _require(is_joined, "a step does not go on from the one before it")

    rows, numbers = storage["lanes"][storage["lanes"][:, 0] != CLOSED].T
    is_held = numbers >= n_added - size
    _require(_within(numbers, 0, n_added), "an episode under way has no last step")
    last = links[numbers[is_held] % storage["capacity"]]
    is_open = (last[:, NEXT_ROW] == rows[is_held]) & (last[:, FOLLOWING] < 0) & (last[:, ENDED] == 0)
    _require(is_open.all() and len(set(rows)) == len(rows), "an episode under way does not go on from its last step")

    owned = np.concatenate([links[:, ROW], links[following < 0, NEXT_ROW], rows[~is_held], storage["free"][:n_free]])
    _require(_within(owned, 0, n_used), "a step names an observation that is not there")
    _require(np.bincount(owned) <= 1, "an observation's place is used twice")


def resized(sampler: State, capacity: int) -> State:
    """The state of a sampler of another capacity, which holds as many of the newest transitions as fit."""
    storage = sampler["storage"]
    if storage["capacity"] == capacity:
        return sampler
    n_added = storage["counts"].item(0)
    first = n_added - min(len(storage["links"]), capacity)
    kept = np.arange(first, n_added) % storage["capacity"]
    arrays = {name: storage[name][kept] for name in ("links", "actions", "rewards", "infos", "amounts")}
    links, lanes = arrays["links"], storage["lanes"].copy()

    slots = np.full(len(storage["links"]) + 1, -1)  # The last entry keeps -1 as it is.
    slots[kept] = np.arange(len(kept))
    links[:, [FOLLOWING, PREVIOUS]] = slots[links[:, [FOLLOWING, PREVIOUS]]]
    rows = np.unique(links[:, [ROW, NEXT_ROW]])
    links[:, [ROW, NEXT_ROW]] = rows.searchsorted(links[:, [ROW, NEXT_ROW]])
    is_open = (lanes[:, 0] != CLOSED) & (lanes[:, 1] >= first)
    lanes = np.where(is_open[:, None], np.stack([rows.searchsorted(lanes[:, 0]), lanes[:, 1] - first], 1), CLOSED)
    columns = {
        key: {name: array[rows] if name in ("values", "index") else array for name, array in column.items()}
        for key, column in storage["columns"].items()
    }
    arrays |= {"lanes": lanes, "counts": np.array([len(kept), len(rows), 0]), "free": np.zeros(len(rows), np.int32)}
    return {
        "storage": storage | arrays | {"capacity": capacity, "columns": columns},
        "priorities": None if sampler["priorities"] is None else sampler["priorities"][kept],
        "n_measured": max(sampler["n_measured"] - first, 0),
    }
