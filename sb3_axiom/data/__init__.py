"""Logged steps: recording them, reading and writing them, and checking them against a model's spaces."""

from sb3_axiom.data.account import Account, LogWarning
from sb3_axiom.data.encoding import EncodedSteps
from sb3_axiom.data.preparing import prepare
from sb3_axiom.data.recording import record_demos
from sb3_axiom.data.transitions import Episodes, Transitions

__all__ = ["Account", "EncodedSteps", "Episodes", "LogWarning", "Transitions", "prepare", "record_demos"]
