"""Two engines for one set of weights: torch's autograd, and compiled kernels for dense networks on a CPU."""

from sb3_axiom.engines.interface import Engine, Learner, Loss, Settings
from sb3_axiom.engines.selection import fused_obstacle, make_engine

__all__ = ["Engine", "Learner", "Loss", "Settings", "fused_obstacle", "make_engine"]
