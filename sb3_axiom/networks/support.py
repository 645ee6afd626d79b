"""Which discrete actions a log takes in a state (Fujimoto et al. 2019)."""

import math

import torch as th

from sb3_axiom.networks.branches import Branches
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, Network
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.spaces import MASK_KEY


class Habits(Network):
    """A classifier of the log's choice in each branch, among the legal ones."""

    optimizer: th.optim.Optimizer

    def __init__(self, encoder: Encoder, head: Head, branches: Branches) -> None:
        super().__init__()
        self.encoder, self.head, self.branches = encoder, head, branches

    def forward(self, observations: Tensors) -> th.Tensor:
        """``[batch, actions]``: logits."""
        return self.head(self.encoder(observations)).float()

    def surprise(self, observations: Tensors, choices: th.Tensor) -> th.Tensor:
        """``[batch]``: ``−log p(choices | s)``, averaged over branches."""
        legal = self.branches.legal(self(observations), observations.get(MASK_KEY))
        return -legal.log_softmax(dim=2).gather(2, choices[..., None]).mean(dim=(1, 2))

    def allowed(self, observations: Tensors, support: float) -> th.Tensor:
        """``[batch, actions]``: the legal actions at least ``support`` times as likely as their branch's likeliest."""
        logits, mask = self(observations), observations.get(MASK_KEY)
        least = self.branches.legal(logits, mask).amax(dim=2) + math.log(support)
        is_usual = logits >= least.index_select(1, self.branches.owners)
        return is_usual if mask is None else is_usual & mask.bool().flatten(1)
