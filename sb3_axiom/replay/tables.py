"""The arrays that SB3's buffers have, for code that reads them."""

from typing import Any

import numpy as np

from sb3_axiom.replay.sampler import Sampler
from sb3_axiom.replay.storage import ENDED, NEXT_ROW, ROW, TERMINATED
from sb3_axiom.spaces import ActionCodec, ObservationCodec


class Tables:
    """Each is ``[buffer_size, n_envs, ...]``, as in SB3. It is built when it is asked for, and so cannot be written to."""

    experience: Sampler
    observation_codec: ObservationCodec
    action_codec: ActionCodec
    n_envs: int

    def _table(self, values: np.ndarray) -> np.ndarray:
        n_rows = self.experience.storage.capacity // self.n_envs
        table = np.zeros((n_rows * self.n_envs, *values.shape[1:]), values.dtype)
        table[: len(values)] = values[: len(table)]
        table.flags.writeable = False
        return table.reshape(n_rows, self.n_envs, *values.shape[1:])

    def _column(self, column: int) -> np.ndarray:
        storage = self.experience.storage
        return storage.links[: storage.size, column]

    def _observations(self, column: int) -> Any:
        leaves = self.experience.storage.observations(self._column(column))
        tables = {key: self._table(x[:, None] if x.ndim == 1 else x) for key, x in leaves.items()}
        return self.observation_codec.from_arrays(tables)

    @property
    def observations(self) -> Any:
        return self._observations(ROW)

    @property
    def next_observations(self) -> Any:
        return self._observations(NEXT_ROW)

    @property
    def actions(self) -> np.ndarray:
        storage, dtype = self.experience.storage, np.float32 if self.action_codec.n_parameters else np.int64
        return self._table(storage.actions[: storage.size].astype(dtype))

    @property
    def rewards(self) -> np.ndarray:
        storage = self.experience.storage
        return self._table(storage.rewards[: storage.size])

    @property
    def dones(self) -> np.ndarray:
        return self._table(self._column(ENDED).astype(np.float32))

    @property
    def timeouts(self) -> np.ndarray:
        return self._table((self._column(ENDED) > self._column(TERMINATED)).astype(np.float32))
