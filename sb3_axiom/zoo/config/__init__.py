"""Reading a zoo config, and checking it against an algorithm."""

from sb3_axiom import moved

__getattr__ = moved.getter(__name__)
