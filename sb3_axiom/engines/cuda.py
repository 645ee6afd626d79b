"""Replaying a function as a CUDA graph, under the same guards as on a CPU."""

import torch as th

from sb3_axiom.engines.capturing import Binding, CapturingEngine
from sb3_axiom.engines.eager import Run, to_arrays
from sb3_axiom.engines.record import Recording
from sb3_axiom.spaces import Arrays


class GraphEngine(CapturingEngine):
    """To a user this is the torch engine on a GPU: it runs torch's own kernels, with no Python between them."""

    def compile(self, recording: Recording, binding: Binding, results: dict[str, th.Tensor]) -> Run:
        """The recording has warmed the libraries up. The capture itself runs nothing."""
        with th.cuda.device(self.device):
            graph, stream = th.cuda.CUDAGraph(), th.cuda.current_stream()
            try:
                # Left to itself, torch captures on one stream for all devices: that of the first that it met.
                with th.cuda.graph(graph, stream=th.cuda.Stream()):
                    outputs = self.function(*binding.arguments)
            finally:
                th.cuda.set_stream(stream)  # After a failed capture, torch leaves the other one current.

        def replay() -> Arrays:
            graph.replay()
            return to_arrays(outputs)

        return replay
