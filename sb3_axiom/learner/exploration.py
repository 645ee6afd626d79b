"""Replacing greedy actions with random legal ones."""

import numpy as np

from sb3_axiom.jit import kernel
from sb3_axiom.spaces import ActionCodec

_NO_MASK = np.zeros((0, 0), np.bool_)


def randomize(
    rows: np.ndarray, epsilon: float, codec: ActionCodec, mask: np.ndarray | None, rng: np.random.Generator
) -> None:
    """With probability ``epsilon``, draw encoded actions anew, in place.

    Each row has its own coin, and so has each branch of a discrete action. An action with parameters is drawn whole.
    """
    legal = _NO_MASK if mask is None else np.ascontiguousarray(mask, np.bool_).reshape(len(rows), -1)
    if not _randomize(rows, float(epsilon), codec.offsets, legal, rng.random((len(rows), 2, codec.width))):
        codec.check_mask(legal)


@kernel
def _randomize(rows: np.ndarray, epsilon: float, offsets: np.ndarray, legal: np.ndarray, uniform: np.ndarray) -> bool:
    """Returns whether every branch had a legal action."""
    n_branches, width = len(offsets) - 1, rows.shape[1]
    for i in range(len(rows)):
        for k in range(n_branches):
            count = 0
            for a in range(offsets[k], offsets[k + 1]):
                count += not len(legal) or legal[i, a]
            if not count:
                return False
            if uniform[i, 0, k if width == n_branches else 0] < epsilon:
                remaining = int(uniform[i, 1, k] * count)
                for a in range(offsets[k], offsets[k + 1]):
                    if not len(legal) or legal[i, a]:
                        if remaining == 0:
                            rows[i, k] = a - offsets[k]
                        remaining -= 1
        if uniform[i, 0, 0] < epsilon:
            for j in range(n_branches, width):
                rows[i, j] = 2 * uniform[i, 1, j] - 1
    return True
