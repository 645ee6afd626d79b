"""Compiled loops on contiguous float32 matrices. Outputs come last and are overwritten; ``dx`` is the gradient for ``x``."""
