"""Compilation with numba, where it imports.

Without numba a kernel stays a plain Python function: right, and slow. The replay buffer accepts that; the fused engine
steps aside for the torch engine.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

try:
    import numba
except Exception as error:  # A numba built for another NumPy or LLVM fails in more ways than ImportError.
    NUMBA_FAILURE: str | None = f"numba does not import ({error})"
else:
    NUMBA_FAILURE = None

# Sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning.
_REORDERED = {"reassoc", "contract", "arcp", "nsz"}


def _compile(function: Function, **options: Any) -> Function:
    if NUMBA_FAILURE:
        return function
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy", **options)(function))
    except RuntimeError:  # Neither the install nor the user's cache folder is writable.
        return cast(Function, numba.njit(error_model="numpy", **options)(function))


def kernel(function: Function) -> Function:
    """Compile on first call, with strict floating point, and cache the result on disk."""
    return _compile(function)


def vector_kernel(function: Function) -> Function:
    """As ``kernel``, for float32 arithmetic whose order of summation does not matter."""
    return _compile(function, fastmath=_REORDERED)
