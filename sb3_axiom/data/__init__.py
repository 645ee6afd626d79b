"""Logged steps: recording them, reading and writing them, and checking them against a model's spaces."""

from sb3_axiom.data.recording import record_demos
from sb3_axiom.data.steps import Steps
from sb3_axiom.data.transitions import Transitions

__all__ = ["Steps", "Transitions", "record_demos"]
