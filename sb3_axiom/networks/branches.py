"""Operations on values for several discrete choices that lie end to end (Tavakoli et al. 2018)."""

from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.spaces import ActionCodec


class Branches(nn.Module):
    """:param sizes: The number of actions in each branch."""

    offsets: th.Tensor
    owners: th.Tensor
    counts: th.Tensor
    padded: th.Tensor
    is_padding: th.Tensor

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        super().__init__()
        self.sizes = np.array(sizes, np.int64)
        self.n_branches, self.n_actions, self.widest = len(self.sizes), int(self.sizes.sum()), int(self.sizes.max())
        self.is_even = bool((self.sizes == self.widest).all())
        offsets = np.cumsum(self.sizes) - self.sizes
        is_padding = np.arange(self.widest) >= self.sizes[:, None]
        tables = {
            "offsets": offsets,
            "owners": np.repeat(np.arange(self.n_branches), self.sizes),
            "counts": self.sizes.astype(np.float32),
            "padded": np.where(is_padding, 0, offsets[:, None] + np.arange(self.widest)).ravel(),
            "is_padding": is_padding,
        }
        for name, table in tables.items():
            self.register_buffer(name, th.from_numpy(table), persistent=False)

    def split(self, values: th.Tensor, fill: float) -> th.Tensor:
        """``[rows, actions]`` as ``[rows, branches, widest]``, with shorter branches filled up."""
        if self.is_even:
            return values.reshape(-1, self.n_branches, self.widest)
        return (
            values.index_select(1, self.padded)
            .reshape(-1, self.n_branches, self.widest)
            .masked_fill(self.is_padding, fill)
        )

    def centre(self, values: th.Tensor) -> th.Tensor:
        """``[rows, actions]``, or ``[rows, actions, n]``, less the mean of each one's branch."""
        if self.n_branches == 1:
            return values - values.mean(dim=1, keepdim=True)
        if values.dim() > 2:
            sums = values.new_zeros(len(values), self.n_branches, values.shape[2]).index_add(1, self.owners, values)
            return values - (sums / self.counts[:, None]).index_select(1, self.owners)
        return values - (self.split(values, 0).sum(dim=2) / self.counts).index_select(1, self.owners)

    def legal(self, values: th.Tensor, mask: th.Tensor | None) -> th.Tensor:
        """As ``split``, with illegal actions at minus infinity."""
        return self.split(values if mask is None else values.masked_fill(~mask.bool().flatten(1), -th.inf), -th.inf)

    def greedy(self, values: th.Tensor, mask: th.Tensor | None = None) -> th.Tensor:
        """``[rows, branches]``: each branch's best legal action."""
        if self.n_branches == 1 and mask is None:
            return values.argmax(dim=1, keepdim=True)
        return self.legal(values, mask).argmax(dim=2)

    def pick(self, values: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """``[rows, branches]``: the values of the chosen actions."""
        return values.gather(1, choices + self.offsets if self.n_branches > 1 else choices)

    def total(self, values: th.Tensor, choices: th.Tensor) -> th.Tensor:
        """``[rows, 1]``: the value of the whole action, which is the sum of those."""
        picked = self.pick(values, choices)
        return picked if self.n_branches == 1 else picked.sum(dim=1, keepdim=True)

    def places(self, choices: th.Tensor) -> th.Tensor:
        """Where the chosen actions lie along the last axis of ``legal``."""
        return choices

    def spread(self, values: th.Tensor) -> th.Tensor:
        """``[rows, branches]`` values, for each of their branch's actions."""
        return values.index_select(1, self.owners)

    def one_hot(self, choices: th.Tensor) -> th.Tensor:
        """``[rows, actions]``: 1 for the chosen actions."""
        return th.zeros(len(choices), self.n_actions, device=choices.device).scatter_(1, choices + self.offsets, 1.0)


class RowChoice(Branches):
    """One branch whose actions are the rows of a set, however many there are. Where none is legal, the choice is -1."""

    def split(self, values: th.Tensor, fill: float) -> th.Tensor:
        return values.unsqueeze(1)

    def legal(self, values: th.Tensor, mask: th.Tensor | None) -> th.Tensor:
        """Where no row is legal, the first stands in for the choice of none, so that a loss stays finite."""
        if mask is not None:
            is_first = th.arange(values.shape[1], device=values.device) == 0
            mask = mask.bool() | (is_first & (mask.float().sum(dim=1, keepdim=True) == 0))
        return super().legal(values, mask)

    def greedy(self, values: th.Tensor, mask: th.Tensor | None = None) -> th.Tensor:
        if not values.shape[1]:
            return values.new_full((len(values), 1), -1, dtype=th.int64)
        best = super().legal(values, mask).argmax(dim=2)
        return best if mask is None else th.where(mask.float().sum(dim=1, keepdim=True) > 0, best, -1)

    def places(self, choices: th.Tensor) -> th.Tensor:
        """In an empty set the first row is padding, which has the value of choosing none."""
        return choices.clamp(min=0)

    def spread(self, values: th.Tensor) -> th.Tensor:
        return values

    def pick(self, values: th.Tensor, choices: th.Tensor) -> th.Tensor:
        return super().pick(values, self.places(choices))

    def one_hot(self, choices: th.Tensor) -> th.Tensor:
        return super().one_hot(self.places(choices))


def branches_of(actions: ActionCodec) -> Branches:
    """For an action with no discrete choice, one branch with one action."""
    return (RowChoice if actions.by_row else Branches)(actions.branches if actions.n_branches else [1])
