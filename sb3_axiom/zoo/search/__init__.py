"""Many runs at once: tuning, sweeps, and the workers that they run on."""

from sb3_axiom import moved

__getattr__ = moved.getter(__name__)
