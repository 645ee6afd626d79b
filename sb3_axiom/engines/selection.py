"""Choosing the engine: the fused one, wherever it applies."""

import logging
from importlib import import_module

import torch as th

from sb3_axiom.engines.eager import Function, TorchEngine
from sb3_axiom.native import jit

#: After so many runs, an engine has recorded a function, checked that, and made its guards quick.
N_CHECKED_RUNS = 5


def make_engine(
    function: Function, device: th.device, asked: str, verbose: int, obstacle: str | None = None
) -> TorchEngine:
    """
    :param asked: "fused", "torch" or "auto". Where the fused engine does not apply, the first refuses and the last says
        why, now or when that shows.
    :param obstacle: What the caller knows against recording the function.
    """

    def on_obstacle(reason: str) -> None:
        if asked == "fused":
            raise ValueError(f"engine='fused' does not apply: {reason}; use engine='auto'")
        kind = "a CUDA graph" if device.type == "cuda" else "the fused one"
        message = f"Using the torch engine, because {kind} does not apply: {reason}"
        logging.getLogger("sb3_axiom").info(message)
        if verbose >= 1:
            print(message)

    engine = TorchEngine(function, device)
    if asked == "torch":
        return engine
    if device.type == "cpu":
        obstacle, (module, name) = jit.NUMBA_FAILURE or obstacle, ("fused", "FusedEngine")
    elif device.type == "cuda" and asked == "auto":
        module, name = "cuda", "GraphEngine"
    else:
        obstacle = f"it runs on the CPU, and the model is on {device}"
    if obstacle is None:
        try:
            cls = getattr(import_module(f"sb3_axiom.engines.{module}"), name)
            return cls(function, device, on_obstacle, insists=asked == "fused")
        except (ImportError, AttributeError) as error:
            obstacle = f"it does not work with this torch or llvmlite ({error})"
    on_obstacle(obstacle)
    engine.obstacle = obstacle
    return engine
