"""An engine for callers who bring their own arrays, of any shape and from any thread."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.capturing import MAX_PROGRAMS
from sb3_axiom.engines.eager import Function, Run, TorchEngine
from sb3_axiom.engines.selection import make_engine
from sb3_axiom.spaces import Arrays

#: Beyond so many rows or bytes, torch's overhead is small beside the arithmetic, and a program would hold much memory.
MAX_ROWS, MAX_BYTES = 1024, 2**20


class OnCall:
    """``function``, whose arguments are dicts of arrays with a row for each observation. Calls take turns.

    The first call with each shape is recorded, so that a result does not depend on how many calls came before it.

    :param device: Gives the device of the weights, which may be moved.
    :param asked: The model's ``engine``. Where the fused one does not apply, torch runs the function with no complaint.
    """

    def __init__(self, function: Function, device: Callable[[], th.device], asked: str) -> None:
        self._function, self._device, self._asked, self._lock = function, device, asked, threading.RLock()
        #: By whether it is for single observations, which batches of ever new sizes must not send to torch.
        self._engines: dict[bool, TorchEngine] = {}
        self._bound: dict[Any, tuple[TorchEngine, Run, list[Arrays]]] = {}

    def __call__(self, *arguments: Arrays) -> Arrays:
        """Gives new arrays."""
        key = tuple([(n, name, x.shape, x.dtype) for n, arrays in enumerate(arguments) for name, x in arrays.items()])
        with self._lock:
            if bound := self._bound.get(key) or self._bind(key, arguments):
                engine, run, inputs = bound
                for own, given in zip(inputs, arguments, strict=True):
                    for name in own:
                        own[name][...] = given[name]
                if results := (engine.replay_of(run) or self._recording(engine, run))():
                    return {name: values.copy() for name, values in results.items()}
        return TorchEngine(self._function, self._device())(*arguments)

    def _recording(self, engine: TorchEngine, run: Run) -> Run:
        """What the engine makes of a call that it cannot simply replay. That gives nothing once the weights have left."""
        engine.review()
        return th.inference_mode(False)(run) if self._device().type == "cpu" else dict

    def _bind(self, key: Any, arguments: tuple[Arrays, ...]) -> tuple[TorchEngine, Run, list[Arrays]] | None:
        n_rows, device = len(next(iter(arguments[0].values()))), self._device()
        is_small = 0 < n_rows <= MAX_ROWS and sum(x.nbytes for each in arguments for x in each.values()) <= MAX_BYTES
        if self._asked == "torch" or device.type != "cpu" or not is_small:
            return None
        if (is_single := n_rows == 1) not in self._engines:
            self._engines[is_single] = make_engine(self._function, device, "auto", 0)
        inputs = [
            {name: np.zeros(x.shape, np.float32 if x.dtype.kind == "f" else x.dtype) for name, x in arrays.items()}
            for arrays in arguments
        ]
        self._bound = dict(list(self._bound.items())[1 - 2 * MAX_PROGRAMS :])
        with th.inference_mode(False):
            self._bound[key] = self._engines[is_single], self._engines[is_single].bind(*inputs), inputs
        return self._bound[key]
