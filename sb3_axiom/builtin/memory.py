"""Memory as a fixed linear filter: a cascade of first-order lags, kin to the Legendre memory (Voelker et al. 2019)."""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_axiom import ObservationStage, checks
from sb3_axiom.networks import OneHot, Tensors
from sb3_axiom.spaces import ActionCodec, Leaf

#: The lags of each signal, and how many of those, at least, are a delay of exactly one step.
N_LAGS, N_EXACT = 9, 4
#: With this reach the time constants are 1, 1, 1, 1, 2, 4, 8, 16 and 32 steps.
REACH = 66
#: The most numbers that it takes in at each step. The replay buffer then needs 20 kB for a step.
MOST_SIGNALS = 512
#: The gain on all but the observation's newest change. As loud as the observation, they would drown it and the action.
QUIET = 0.1


def time_constants(reach: int) -> np.ndarray:
    """Ones, and then a geometric series. Their sum, the mean age of what the last lag holds, is ``reach``."""
    if reach <= N_LAGS:
        return np.ones(reach)
    roots = np.roots([*[1] * (N_LAGS - N_EXACT), N_EXACT - reach])
    ratio = roots[np.isreal(roots)].real.max()
    return ratio ** np.arange(1 - N_EXACT, 1 + N_LAGS - N_EXACT).clip(0)


class Memory(ObservationStage):
    """The signals are the observation and the action before it, with discrete parts one-hot.

    At each step, every lag moves towards what the one before it held. The features are the last action, and the differences
    of adjacent lags. Nothing is learned, so the features of a stored step stay right.

    :param reach: How many steps back it must reach.
    :param keys: The parts of the observation to remember; None for all.
    """

    rates: th.Tensor
    ownership: th.Tensor | None

    def __init__(self, reach: int = REACH, keys: Sequence[str] | None = None) -> None:
        super().__init__()
        checks.positive_count("memory's reach", reach)
        checks.listing("memory's keys", keys)
        self.reach, self.keys = reach, keys

    @property
    def key(self) -> str:
        """It names settings that are not the usual ones, so that a replay buffer of other features is refused."""
        inputs = [leaf.name for leaf in self.observation_codec.inputs]
        parts = "" if self.keys is None else "_of_" + "_".join(str(inputs.index(x.name)) for x in self.leaves)
        return f"_memory{'' if self.reach == REACH else f'_reach_{self.reach}'}{parts}"

    def setup(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.leaves, actions = self._chosen(), self.action_codec
        self.encoders = nn.ModuleList(OneHot(x) if x.kind == "discrete" else nn.Identity() for x in self.leaves)
        # The place that a chosen row had says nothing, since the rows have no order.
        n_observed, n_acted = (
            sum(map(_width, self.leaves)),
            0 if actions.by_row else actions.n_actions + actions.n_parameters,
        )
        self.width, lags = n_observed + n_acted, time_constants(self.reach)
        if not self.width:
            raise ValueError(
                "memory keeps the observation's other entries and not a set's rows, and there are none; leave it out"
            )
        if self.width > MOST_SIGNALS:
            raise ValueError(
                f"memory keeps up to {MOST_SIGNALS} numbers a step, and the observation has {n_observed:,} and the action "
                f"{n_acted:,}; name the small parts of a Dict, as in memory={{'keys': ['speed']}}, or stack images with "
                "VecFrameStack in place of memory"
            )
        self.state_size = self.width * (1 + len(lags))
        self.gains = [*[QUIET] * n_acted, *[1.0] * n_observed, *[QUIET] * (self.width * len(lags) - n_observed)]
        self.register_buffer("rates", th.tensor(1 / lags).float().repeat_interleave(self.width), persistent=False)
        ownership = None if actions.ownership is None else th.from_numpy(actions.ownership)
        self.register_buffer("ownership", ownership, persistent=False)
        if self.key != "_memory":  # So are weights that were trained on others.
            self.register_buffer(self.key, th.zeros(()))
        self.choices = OneHot(_choices(actions)) if actions.n_branches else None

    def _chosen(self) -> list[Leaf]:
        leaves = {leaf.name: leaf for leaf in self.observation_codec.inputs if leaf.size}
        for name in (leaf.name for leaf in self.observation_codec.sets):
            if name in (self.keys or ()):
                raise ValueError(
                    f"memory's keys: {name!r} is a set, whose rows have no order to follow over time; leave it out"
                )
            del leaves[name]
        for key in set(self.keys or ()) - leaves.keys():
            raise ValueError(f"memory's keys: {key!r} is no part of the observation; {checks.suggestion(key, leaves)}")
        return [leaf for name, leaf in leaves.items() if self.keys is None or name in self.keys]

    def forward(
        self, observations: Tensors, last_action: th.Tensor, state: th.Tensor, is_first: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        action, width = self._encoded(last_action, is_first), self.width
        pairs = zip(self.leaves, self.encoders, strict=True)
        signals = th.cat(
            [*(encode(observations[x.name].reshape(-1, x.size)).float() for x, encode in pairs), action], 1
        )
        # An episode begins as if its first observation had always been there.
        old = th.where(is_first, th.cat([signals] * (self.state_size // width), dim=1), state)
        new = th.cat([signals, old[:, width:] + self.rates * (old[:, :-width] - old[:, width:])], dim=1)
        return th.cat([action, new[:, :-width] - new[:, width:]], dim=1), new

    def _encoded(self, action: th.Tensor, is_first: th.Tensor) -> th.Tensor:
        if self.choices is None or self.action_codec.by_row:
            return action[:, self.action_codec.n_branches :]
        n_branches = self.action_codec.n_branches
        choices, parameters = self.choices(action[:, :n_branches]) * (~is_first).float(), action[:, n_branches:]
        if self.ownership is not None:  # The env reads only the chosen action's parameters.
            parameters = parameters * (choices @ self.ownership)
        return th.cat([choices, parameters], dim=1) if self.action_codec.n_parameters else choices


def _width(leaf: Leaf) -> int:
    return int(leaf.counts.sum()) if leaf.kind == "discrete" else leaf.size


def _choices(actions: ActionCodec) -> Leaf:
    counts = actions.branches
    return Leaf("choices", (), "discrete", counts.shape, counts.dtype, 0 * counts, counts - 1)
