"""Keeping glitches, such as a sensor's -9999, out of an input's statistics."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

#: A value is far out beyond this many times the reach of the ordinary ones.
FENCE = 4.0
#: Far values count as real once there are more than this many, and this share of all values besides. Anything rarer would
#: lie 20 deviations out even if it counted, and be clipped all the same.
FEW, RARE = 8, 1 / 400


class Outliers(nn.Module):
    """For each of ``size`` entries, sets far values aside until there are too many of them to be glitches.

    So a rare flag or a shift of the whole distribution counts after a short while, and one bad reading never does.
    """

    #: How far from the mean the ordinary values have been.
    reach: th.Tensor
    #: ``[FEW, size]``: the first ``n_waiting`` are the nearest of the values that are set aside. The rest are forgotten.
    waiting: th.Tensor
    n_waiting: th.Tensor
    n_forgotten: th.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("reach", th.zeros(size))
        self.register_buffer("waiting", th.zeros(FEW, size))
        self.register_buffer("n_waiting", th.zeros(size))
        self.register_buffer("n_forgotten", th.zeros(size))

    @property
    def n_aside(self) -> np.ndarray:
        return (self.n_waiting.long() + self.n_forgotten.long()).cpu().numpy()

    def hold(self, values: np.ndarray) -> None:
        """Forget all else, and keep these few values for ``held``."""
        for buffer in self.buffers():
            buffer.zero_()
        self.waiting[: len(values)] = th.from_numpy(values)
        self.n_waiting += len(values)

    def held(self) -> np.ndarray:
        return self.waiting[: int(self.n_waiting[0])].cpu().numpy()

    def extents(self, centre: np.ndarray) -> np.ndarray:
        """``[1 + FEW, size]``: the reach, and how far from ``centre`` each waiting value is that is a whole number."""
        reach, waiting, n_waiting, _ = (buffer.cpu().numpy() for buffer in self.buffers())
        counts = (np.arange(FEW)[:, None] < n_waiting) & (waiting == np.round(waiting))
        return np.vstack([reach, np.abs(waiting - centre) * counts])

    def sift(self, values: np.ndarray, centre: np.ndarray, std: np.ndarray, total: int) -> np.ndarray:
        """The deviations from ``centre`` of the waiting values and of a ``[rows, size]`` batch; 0 for any set aside.

        :param total: How many rows there have been, these included.
        """
        reach, waiting, n_waiting, n_forgotten = (buffer.cpu().numpy().copy() for buffer in self.buffers())
        n_waiting, n_forgotten = n_waiting.astype(int), n_forgotten.astype(int)
        reach = np.maximum(reach, 3 * std)  # A file of release 0.1 has only the deviation.
        deviations = np.concatenate([np.where(np.arange(FEW)[:, None] < n_waiting, waiting, centre), values])
        deviations -= centre
        distances = np.abs(deviations)
        is_far = distances > FENCE * reach
        n_waiting[:] = 0
        if is_far.any():
            # An entry that has never varied has no scale to protect, and its rare values may be too small to see without.
            allowed = min(FEW, total // 4) + (reach > 0) * np.maximum(int(RARE * total) - n_forgotten, 0)
            crowded = np.flatnonzero(is_far.sum(axis=0) > allowed)
            beyond_allowed = np.sort(distances[:, crowded], axis=0)[-1 - allowed[crowded], np.arange(len(crowded))]
            is_far[:, crowded] = distances[:, crowded] > FENCE * beyond_allowed

            rows, entries = np.divmod(np.flatnonzero(is_far), len(reach))
            nearest_first = np.lexsort((distances[rows, entries], entries))
            rows, entries = rows[nearest_first], entries[nearest_first]
            ranks = np.arange(len(entries)) - np.searchsorted(entries, entries)
            waits = ranks < FEW
            waiting[ranks[waits], entries[waits]] = (deviations[rows, entries] + centre[entries])[waits]
            n_waiting += np.bincount(entries[waits], minlength=len(reach))
            n_forgotten += np.bincount(entries[~waits], minlength=len(reach))
            deviations[rows, entries] = distances[rows, entries] = 0
        state = (np.maximum(reach, distances.max(axis=0)), waiting, n_waiting, n_forgotten)
        for buffer, value in zip(self.buffers(), state, strict=True):
            buffer.copy_(th.from_numpy(value))
        return deviations

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, buffer in self.named_buffers():  # Files of release 0.1 have none of these.
            state_dict.setdefault(prefix + name, th.zeros_like(buffer))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
