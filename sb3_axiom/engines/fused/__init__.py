"""The fused engine: the torch engine's update as a fixed list of compiled kernels, for dense networks on a CPU.

``kernels`` and ``matmul`` do the arithmetic. ``ops`` pairs each forward kernel with its backward one on a ``Graph``,
``networks`` follows the torch modules with those, and ``updates`` writes out each family's update once.
"""

from sb3_axiom.engines.fused.engine import FusedEngine

__all__ = ["FusedEngine"]
