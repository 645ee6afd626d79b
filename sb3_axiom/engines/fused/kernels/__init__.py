"""The kernels that are written by hand, in numba: products whose speed depends on how their operands are packed."""

from functools import cache
from importlib import import_module
from typing import Any

from sb3_axiom.jit import c_function

_HOMES = {"matmul": "matmul", "chosen": "chosen", "chosen_backward": "chosen"}


@cache
def _compiled(name: str) -> Any:
    entry = getattr(import_module(f"{__name__}.{_HOMES[name]}"), f"call_{name}")
    return c_function(entry, "int32(CPointer(voidptr), CPointer(int64))")


def address_of(name: str) -> int:
    """A kernel's entry point, which is compiled or read from the cache at its first use."""
    return _compiled(name).address
