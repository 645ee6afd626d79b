"""The figures of the updates. They are summed by kernels, and become Python's numbers only when they are logged."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_axiom.learner.update import FAILED, NORM, TD_ERRORS, TOTAL
from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.spaces import Arrays

# The entries of `Metrics.numbers`, and those of a figure's cell.
LAST, ROUND = range(2)
SUM, COUNT, OF_ROUND = range(3)


class Metrics:
    """Each figure's mean over the last round, which is a call of ``train``, that had it."""

    def __init__(self, loss_name: str = "critic_loss") -> None:
        #: The number of the last update that was made in full, and that of the round.
        self.numbers = np.zeros(2, np.int64)
        self._special = {"critic" + TOTAL: f"train/{loss_name}", "critic" + NORM: "train/grad_norm"}
        self._cells: dict[str, np.ndarray] = defaultdict(partial(np.zeros, 3))
        self.n_rounds = self._n_logged = self.env_step = 0
        #: Whether a round has ended since ``hand_over``, and no other has begun.
        self.has_news = False
        #: Whether they wait until the logger is next asked for.
        self.is_lazy = False
        #: The schedules' values that have yet to be recorded, by the logger's keys.
        self.rates: dict[str, float] = {}

    @property
    def n_updates(self) -> int:
        return self.numbers.item(LAST)

    def begin_round(self, n_updates: int, step: int) -> None:
        self.n_rounds, self.has_news, self.env_step = self.n_rounds + 1, False, step
        self.numbers[LAST], self.numbers[ROUND] = n_updates, self.n_rounds

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """The block's updates are another learner's, and leave no trace."""
        numbers, cells, kept = self.numbers.copy(), {k: x.copy() for k, x in self._cells.items()}, vars(self).copy()
        self.is_lazy = True
        try:
            yield
        finally:
            vars(self).update(kept)
            self.numbers[:] = numbers
            for key, cell in self._cells.items():
                cell[:] = cells.get(key, 0)

    def _key_of(self, name: str) -> str | None:
        is_logged = not name.endswith((NORM, FAILED, TD_ERRORS))
        return self._special.get(name, f"train/{name.replace(TOTAL, '_loss')}" if is_logged else None)

    def counting(self, results: Arrays) -> list[Step]:
        """The steps that take in one update."""
        cells = [(x.reshape(1), self._cells[key]) for name, x in results.items() if (key := self._key_of(name))]
        return [*[Call(_add, value, cell, self.numbers) for value, cell in cells], Call(_count, self.numbers)]

    def hand_over(self, logger: Logger) -> None:
        """Record what is new."""
        while self.rates:
            logger.record(*self.rates.popitem())
        if self.has_news:
            for key, cell in self._cells.items():
                total, count, number = cell.tolist()
                if number > self._n_logged:
                    logger.record(key, total / count)
            logger.record("train/n_updates", self.n_updates, exclude="tensorboard")
            self._n_logged, self.has_news = self.n_rounds, False


@kernel
def _add(value: np.ndarray, cell: np.ndarray, numbers: np.ndarray) -> None:
    if cell[OF_ROUND] != numbers[ROUND]:
        cell[SUM], cell[COUNT], cell[OF_ROUND] = 0, 0, numbers[ROUND]
    cell[SUM] += value[0]
    cell[COUNT] += 1


@kernel
def _count(numbers: np.ndarray) -> None:
    numbers[LAST] += 1
