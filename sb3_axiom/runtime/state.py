"""The state that a caller of ``predict`` passes back, for a policy with observation stages."""

import warnings
from typing import Any

import numpy as np

from .spaces.actions import ActionCodec

State = tuple[np.ndarray, ...]

#: A state has 1 once its episode has begun, 1 if it holds a last action, and then that action in the env's units: the
#: choices first, and then the parameters. Zeros start an episode.
ACTION_OFFSET = 2
#: After so many calls in a row that begin an episode unasked, the caller has probably dropped ``state``.
_STATELESS_CALLS = 5


class StateWatch:
    """Tells a caller who never passes the state back.

    :param needs_only_action: Whether the last action is all that the state holds, so that ``applied`` will do.
    """

    def __init__(self, reason: str, needs_only_action: bool = False) -> None:
        self.reason, self.needs_only_action, self.n_stateless = reason, needs_only_action, 0

    def note(self, state: State | None, episode_start: Any, applied: Any = None) -> None:
        is_told = state is not None or (episode_start is not None and np.all(episode_start))
        is_told = is_told or (self.needs_only_action and applied is not None)
        self.n_stateless = 0 if is_told else self.n_stateless + 1
        if self.n_stateless == _STATELESS_CALLS:
            warnings.warn(
                f"this policy {self.reason}, and without state it takes each observation for an episode's first; call "
                "action, state = policy.predict(obs, state), and give episode_start=True where an episode does begin",
                stacklevel=4,
            )


def episode_starts(episode_start: Any, n_rows: int) -> np.ndarray:
    starts = np.ravel(episode_start if np.ndim(episode_start) else [bool(episode_start)] * n_rows).astype(bool)
    if len(starts) != n_rows:
        raise ValueError(f"episode_start has {len(starts)} entries for {n_rows} observation(s)")
    return starts


def checked_state(state: State | None, episode_start: Any, shape: tuple[int, int]) -> np.ndarray:
    """``[rows, size]``, with zeros where an episode starts."""
    if state is not None and [np.shape(part) for part in state] != [shape]:
        raise ValueError(f"state must be None or what the last predict returned, with one array of the shape {shape}")
    values = np.zeros(shape, np.float32) if state is None else np.array(state[0], np.float32)
    values[episode_starts(episode_start, shape[0])] = 0
    if not np.isfinite(values).all():
        raise ValueError("state holds NaN or an infinity; give what the last predict returned, or None to start afresh")
    return values


def override(state: np.ndarray, applied: Any, is_batch: bool, codec: ActionCodec) -> np.ndarray:
    """Put what was really done into a ``[rows, size]`` state, in place.

    :param applied: An action of the env's or, for a batch, one for each row. None leaves a row as it is.
    """
    if applied is None:
        return state
    actions: Any = applied if is_batch else [applied]
    if not (isinstance(actions, list | tuple) or np.ndim(actions)) or len(actions) != len(state):
        raise ValueError(f"applied must have an action, or None, for each of the {len(state)} observation(s)")
    if not (rows := [row for row, action in enumerate(actions) if action is not None]):
        return state
    for leaf in codec.leaves:
        try:
            values = np.array([np.reshape(leaf.pick(actions[row]), leaf.shape) for row in rows], np.float64)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"applied must have the form of the policy's own actions, not {applied!r:.80}") from None
        if fault := leaf.first_fault(values):
            raise ValueError(f"applied{f', row {rows[fault[0]]}' if is_batch else ''}: {fault[1]}")
        state[:, ACTION_OFFSET:][rows, codec.columns[leaf.name]] = values.reshape(len(rows), leaf.size)
    state[rows, ACTION_OFFSET - 1] = 1
    return state
