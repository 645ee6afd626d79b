"""The kernels that are written by hand, in numba: products whose speed depends on how their operands are packed."""

from collections.abc import Callable
from importlib import import_module

import numpy as np
import torch as th

from sb3_axiom.native.calls import Call

_HOMES = {"matmul": "matmul", "chosen": "chosen", "chosen_backward": "chosen"}


def binder(name: str) -> Callable[..., Call]:
    """What makes the call of a kernel from its tensors. It is compiled, or read from the cache, at its first use."""
    kernel = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def bind(*tensors: th.Tensor) -> Call:
        return Call(kernel, *(tensor.numpy() for tensor in tensors), on_failure=refuse_index)

    return bind


def bind_lookup(*tensors: th.Tensor) -> Call:
    """The call of ``matmul`` for operands that may be nearly all zeros."""
    whole = binder("matmul")(*tensors)
    call = Call(import_module(f"{__name__}.lookup").look_up, *whole.arguments, np.array(whole.entry, np.int64))
    call.owners = whole
    return call


class OutOfRangeError(IndexError, RuntimeError):
    """torch raises the one or the other, depending on the operation."""


def refuse_index() -> None:
    raise OutOfRangeError("an index is out of range in a gather, scatter or index; engine='torch' shows where")
