"""Learning curves and GIFs."""

from sb3_axiom import moved

__getattr__ = moved.getter(__name__)
