"""The torch modules that policies are built from. The names here are for a plugin's policy too."""

from sb3_axiom.networks.actor_critic import Actor, Critic, GaussianActor
from sb3_axiom.networks.branches import Branches
from sb3_axiom.networks.layers import Head
from sb3_axiom.networks.values import QNetwork, ValueNetwork

__all__ = ["Actor", "Branches", "Critic", "GaussianActor", "Head", "QNetwork", "ValueNetwork"]
