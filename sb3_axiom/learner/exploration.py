"""Replacing greedy actions with random legal ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.spaces import ActionCodec

_NO_MASK = np.zeros((0, 0), np.bool_)
#: How often a space's own ``sample`` is asked for an action that the mask allows.
_MOST_TRIES = 1000


def has_own_sample(space: spaces.Space) -> bool:
    """Whether a space, or a part of it, draws otherwise than Gymnasium's do."""
    parts = getattr(space, "spaces", ())
    is_own = "sample" in vars(space) or not type(space).sample.__module__.startswith("gymnasium.spaces.")
    return is_own or any(map(has_own_sample, parts.values() if isinstance(parts, dict) else parts))


def sample_from(
    sample: Callable[[], Any], rows: np.ndarray, epsilon: float, codec: ActionCodec, mask: np.ndarray | None,
    rng: np.random.Generator,
) -> None:  # fmt: skip
    """As ``randomize``, with whole actions from a space's own ``sample``."""
    for row in np.flatnonzero(rng.random(len(rows)) < epsilon):
        if codec.by_row and mask is not None and not mask[row].any():
            rows[row] = -1
            continue
        for _ in range(_MOST_TRIES):
            rows[row] = codec.encode(codec.split([sample()]))[0]
            if mask is None or not codec.is_forbidden(mask[row].reshape(1, -1), rows[row, None]).any():
                break
        else:
            raise ValueError(
                f"in {_MOST_TRIES} tries, the action space's own sample() gave no action that the mask allows"
            )


def randomize(
    rows: np.ndarray, epsilon: float, codec: ActionCodec, mask: np.ndarray | None, rng: np.random.Generator
) -> None:
    """With probability ``epsilon``, draw encoded actions anew, in place.

    Each row has its own coin, and so has each branch of a discrete action. An action with parameters is drawn whole.
    """
    if mask is None and not epsilon:
        return
    uniform = rng.random((len(rows), 2, codec.width))
    if mask is not None or min(uniform[:, 0].flat, default=1) < epsilon:
        legal = None if mask is None else np.ascontiguousarray(mask, np.bool_)
        _replacing(rows, np.array([epsilon], float), codec, legal, uniform)()


def randomizing(
    rows: np.ndarray, epsilon: np.ndarray, codec: ActionCodec, mask: np.ndarray | None, rng: np.random.Generator
) -> list[Step]:
    """``randomize``, for whatever the arrays hold by then."""
    uniform = np.zeros((len(rows), 2, codec.width))
    drawing = Call(_draw, epsilon, int(mask is not None), rng, uniform.reshape(-1))
    return [drawing, _replacing(rows, epsilon, codec, mask, uniform)]


def _replacing(
    rows: np.ndarray, epsilon: np.ndarray, codec: ActionCodec, mask: np.ndarray | None, uniform: np.ndarray
) -> Step:
    """:param uniform: ``[rows, 2, width]``: the coins, and the draws for the new actions."""
    legal = _NO_MASK if mask is None else mask.reshape(len(rows), -1)
    offsets = np.array([0, legal.shape[1]]) if codec.by_row and mask is not None else codec.offsets
    refuse = partial(codec.check_mask, legal)
    return Call(_replace, rows, epsilon, offsets, legal, uniform, int(codec.by_row), on_failure=refuse)


@kernel
def _draw(chance: np.ndarray, has_mask: int, rng: np.random.Generator, uniform: np.ndarray) -> None:
    for i in range(len(uniform) if chance[0] or has_mask else 0):
        uniform[i] = rng.random()


@kernel
def _replace(
    rows: np.ndarray,
    chance: np.ndarray,
    offsets: np.ndarray,
    legal: np.ndarray,
    draws: np.ndarray,
    may_choose_none: int,
) -> bool:
    """Returns whether a branch had no legal action, and needs one."""
    n_branches, width, epsilon = len(offsets) - 1, rows.shape[1], chance[0]
    for i in range(len(rows) if epsilon or len(legal) else 0):
        uniform = draws[i]
        for k in range(n_branches):
            count = 0
            for a in range(offsets[k], offsets[k + 1]):
                count += not len(legal) or legal[i, a]
            if not count:
                if not may_choose_none:
                    return True
                rows[i, k] = -1
            if uniform[0, k if width == n_branches else 0] < epsilon:
                remaining = int(uniform[1, k] * count)
                for a in range(offsets[k], offsets[k + 1]):
                    if not len(legal) or legal[i, a]:
                        if remaining == 0:
                            rows[i, k] = a - offsets[k]
                        remaining -= 1
        if uniform[0, 0] < epsilon:
            for j in range(n_branches, width):
                rows[i, j] = 2 * uniform[1, j] - 1
    return False
