"""From one NumPy array to another, and to torch."""

import numpy as np
import torch as th

from sb3_axiom.native.calls import Call
from sb3_axiom.native.jit import kernel


def as_tensor(array: np.ndarray, device: th.device) -> th.Tensor:
    """An array on a device. Doubles become float32, which every device has."""
    if array.dtype == np.float64 or not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.astype(np.float32 if array.dtype == np.float64 else array.dtype, order="C")
    tensor = th.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device)


def copying(source: np.ndarray, out: np.ndarray) -> Call:
    """The step ``out[...] = source``, for contiguous arrays of one size."""
    return Call(_copy, source.reshape(-1), out.reshape(-1))


@kernel
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = source[i]
