"""A run: building it, training it, its folder, and its model afterwards."""

from sb3_axiom import moved

__getattr__ = moved.getter(__name__)
