"""The torch modules that policies are built from. The names here are for a plugin's policy too."""

from sb3_axiom.networks.actors import Actor, GaussianActor
from sb3_axiom.networks.branches import Branches, branches_of
from sb3_axiom.networks.choices import RowQNetwork
from sb3_axiom.networks.critics import Critic
from sb3_axiom.networks.layers import Head, LayerStyle
from sb3_axiom.networks.preprocessing import OneHot, Tensors
from sb3_axiom.networks.values import QNetwork, ValueNetwork

__all__ = [
    "Actor",
    "Branches",
    "Critic",
    "GaussianActor",
    "Head",
    "LayerStyle",
    "OneHot",
    "QNetwork",
    "RowQNetwork",
    "Tensors",
    "ValueNetwork",
    "branches_of",
]
