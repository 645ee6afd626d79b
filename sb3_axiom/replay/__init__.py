"""Experience replay: storage, n-step windows, the sum tree, priority rules, and the buffer that composes them."""

from sb3_axiom.replay.batch import Batch, Drawn, Rows
from sb3_axiom.replay.buffer import AxiomReplayBuffer
from sb3_axiom.replay.rules import PriorityRule

__all__ = ["AxiomReplayBuffer", "Batch", "Drawn", "PriorityRule", "Rows"]
