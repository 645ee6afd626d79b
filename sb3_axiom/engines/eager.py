"""The torch engine: it calls the function, and so defines what the other engines must give."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.native.arrays import as_tensor
from sb3_axiom.native.calls import Chain, Step
from sb3_axiom.spaces import Arrays

#: Tensors in, and named tensors out. An argument is a tensor, a dict of tensors, or anything hashable.
Function = Callable[..., dict[str, th.Tensor]]
#: Gives a function's results, which the next call may overwrite.
Run = Callable[[], Arrays]


class Executable(Chain):
    """Steps that stand for a function, and the arrays in which they leave its results.

    :param prepare: Makes the next runs quicker.
    """

    def __init__(self, steps: Iterable[Step], results: Arrays, prepare: Step | None = None) -> None:
        super().__init__(steps)
        self.results, self.prepare = results, prepare

    def __call__(self) -> Arrays:
        super().__call__()
        return self.results


def map_arrays(function: Callable[[np.ndarray], Any], arguments: tuple[Any, ...]) -> list[Any]:
    return [
        function(argument)
        if isinstance(argument, np.ndarray)
        else {key: function(array) for key, array in argument.items()}
        if isinstance(argument, dict)
        else argument
        for argument in arguments
    ]


def to_arrays(results: dict[str, th.Tensor]) -> Arrays:
    """Results on the host, at the cost of one wait for a device."""
    if all(tensor.is_cpu for tensor in results.values()):
        return {name: tensor.numpy() for name, tensor in results.items()}
    joined = th.cat([tensor.flatten().float() for tensor in results.values()]).cpu()
    parts = joined.split([tensor.numel() for tensor in results.values()])
    return {name: part.view_as(x).to(x.dtype).numpy() for (name, x), part in zip(results.items(), parts, strict=True)}


class TorchEngine:
    """Runs one function, again and again, on arrays."""

    name = "torch"
    #: Why it runs through torch, for an engine that would rather not.
    obstacle: str | None = None

    def __init__(self, function: Function, device: th.device) -> None:
        self.function, self.device = function, device

    @property
    def replays(self) -> bool:
        """Whether ``replay_of`` may give anything."""
        return False

    def __call__(self, *arguments: Any) -> Arrays:
        """Run it once, through torch. It gets copies, which it may keep."""
        device = self.device
        return to_arrays(self.function(*map_arrays(lambda array: as_tensor(array.copy(), device), arguments)))

    def bind(self, *arguments: Any) -> Run:
        """What runs it on whatever these arrays hold by then. They are writable, and not float64."""
        if self.device.type != "cpu":
            return partial(self, *arguments)
        return lambda: to_arrays(self.function(*map_arrays(lambda array: th.from_numpy(array.copy()), arguments)))

    def replay_of(self, run: Run, n_runs: int = 1) -> Executable | None:
        """What may be called in place of ``run``, so many times, until Python next changes something."""
        return None

    def review(self) -> None:
        """Look at whether the ``obstacle`` may have gone."""
