"""SB3 policies. They own the weights and the optimisers, whichever engine updates them."""

from sb3_axiom.policies.actor_critic import ActorCriticPolicy, HybridPolicy
from sb3_axiom.policies.base import AxiomPolicy
from sb3_axiom.policies.q_policy import QPolicy, QuantilePolicy
from sb3_axiom.policies.sac import SACPolicy

__all__ = ["ActorCriticPolicy", "AxiomPolicy", "HybridPolicy", "QPolicy", "QuantilePolicy", "SACPolicy"]
