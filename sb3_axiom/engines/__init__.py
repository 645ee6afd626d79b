"""Two engines for one set of weights: torch's autograd, and compiled kernels for dense networks on a CPU."""

from sb3_axiom.engines.interface import Engine, Learner, Loss, Settings
from sb3_axiom.engines.selection import EngineChoice

__all__ = ["Engine", "EngineChoice", "Learner", "Loss", "Settings"]
