"""Drawing our batches from one of SB3's buffers, such as HER's."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.replay.batch import Batch
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec


def draw_foreign(
    buffer: ReplayBuffer,
    batch_size: int,
    gamma: float,
    env: VecNormalize | None,
    observations: ObservationCodec,
    actions: ActionCodec,
) -> Batch:
    """``buffer.sample`` as a ``Batch``: evenly weighted, with no demonstrations."""
    samples = buffer.sample(batch_size, env=env)

    def flat(tensor: Any) -> np.ndarray:
        return tensor.cpu().numpy().astype(np.float32).ravel()

    def leaves(tensors: Any) -> Arrays:
        tensors = observations.to_arrays(tensors)
        return {x.name: tensors[x.name].cpu().numpy().reshape(batch_size, *x.shape) for x in observations.leaves}

    rows = flat(samples.actions).reshape(batch_size, actions.width)
    return Batch(
        leaves(samples.observations),
        rows[:, : actions.n_branches].astype(np.int64),
        rows[:, actions.n_branches :],
        flat(samples.rewards),
        leaves(samples.next_observations),
        flat(samples.dones),
        np.full(batch_size, gamma, np.float32) if samples.discounts is None else flat(samples.discounts),
        np.ones(batch_size, np.float32),
        np.zeros(batch_size, np.bool_),
    )
