"""The fused engine: a recording of torch's calls, replayed as native code on a CPU.

``lower`` turns the calls into ``loops``, ``fuse`` merges those, ``codegen`` writes them as vector code, and ``program``
gives them their memory and runs them. The matrix products are in ``kernels``.
"""

import torch as th

from sb3_axiom.engines.capturing import Binding, CapturingEngine
from sb3_axiom.engines.eager import Run, to_arrays
from sb3_axiom.engines.fused.fuse import optimized
from sb3_axiom.engines.fused.lower import Lowering
from sb3_axiom.engines.fused.program import Program
from sb3_axiom.engines.record import Recording
from sb3_axiom.spaces import Arrays


class FusedEngine(CapturingEngine):
    name = "fused"

    def compile(self, recording: Recording, binding: Binding, results: dict[str, th.Tensor]) -> Run:
        program, arrays = Program(optimized(Lowering(recording, results.values()).steps)), to_arrays(results)

        def replay() -> Arrays:
            program()
            return arrays

        return replay
