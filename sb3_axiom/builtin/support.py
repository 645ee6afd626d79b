"""Keeping discrete choices to those that a log took in such a state: discrete BCQ (Fujimoto et al. 2019)."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_axiom import ActionConstraint, Batch, Loss, Phase, checks
from sb3_axiom.networks import Head, LayerStyle, RowQNetwork, Tensors, branches_of
from sb3_axiom.spaces import MASK_KEY


class Support(ActionConstraint):
    """A classifier of the behaviour policy's choice in each branch. It binds the greedy choice, and not exploration.

    :param threshold: An action is kept if it is at least so many times as likely as its branch's likeliest.
    """

    keys = ()
    encoder: nn.Module
    head: nn.Module

    def __init__(self, threshold: float = 0.1) -> None:
        super().__init__()
        checks.share("support", threshold)
        self.threshold, self.is_online, self.has_demos = threshold, False, False

    def setup(self, policy: Any) -> None:
        self.branches = branches_of(policy.action_codec)
        if policy.action_codec.by_row:
            self.encoder, self.head = nn.Identity(), policy.make_row_net(RowQNetwork, policy.row_style)
        else:
            self._build_dense(policy)
        self.optimizer = policy.make_optimizer(self.parameters())

    def _build_dense(self, policy: Any) -> None:
        arch = [64, 64] if policy.net_arch is None else policy.net_arch
        widths = arch["pi"] if isinstance(arch, dict) else arch
        self.encoder, style = policy.make_encoder(), LayerStyle(policy.activation_fn, policy.style.layer_norm)
        self.head = Head(
            self.encoder.features_dim, [*widths, *(policy.head_arch or ())], policy.action_codec.n_actions, style
        )

    def logits(self, observations: Tensors) -> th.Tensor:
        """``[batch, actions]``."""
        return self.head(self.encoder(observations)).float()

    def narrow(self, observations: Tensors, candidates: th.Tensor | None, values: th.Tensor) -> th.Tensor | None:
        if not self.threshold:
            return candidates
        logits = self.logits(observations)
        least = self.branches.legal(logits, candidates).amax(dim=2) + math.log(self.threshold)
        is_usual = logits >= self.branches.spread(least)
        return is_usual if candidates is None else is_usual & candidates

    def phases(self) -> Sequence[Phase]:
        return [Phase("support", self.loss, self.optimizer, self)]

    def start(self, is_online: bool, has_demos: bool, is_trained: bool) -> None:
        if is_online and self.threshold and not (has_demos or is_trained):
            raise ValueError(
                "support keeps to the choices of a log, and this model has learned none; give demos, call learn_offline() "
                "first, or leave support out"
            )
        self.is_online, self.has_demos = is_online, has_demos

    def loss(self, batch: Batch) -> Loss:
        """``−log p(choices | s)``. Beside an env it learns from demonstrations alone, and not from the agent's own steps."""
        if self.is_online and not self.has_demos:
            return Loss(batch.rewards.new_zeros(()))  # Even with a gradient of 0, decay would wear the weights away.
        legal = self.branches.legal(self.logits(batch.observations), batch.observations.get(MASK_KEY))
        places = self.branches.places(batch.choices)[..., None]
        surprise = -batch.weights * legal.log_softmax(dim=2).gather(2, places).mean(dim=(1, 2))
        return Loss(batch.mean_over_demos(surprise) if self.is_online else surprise.mean())
