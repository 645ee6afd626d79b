"""Compilation with numba, where it imports.

Without numba a kernel stays a plain Python function: right, and slow. The replay buffer accepts that; the fused engine
steps aside for the torch engine.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

try:
    import numba
    from numba.core import event
except Exception as error:  # A numba built for another NumPy or LLVM fails in more ways than ImportError.
    NUMBA_FAILURE: str | None = f"numba does not import ({error})"
else:
    NUMBA_FAILURE = None

    class _Notice(event.Listener):
        """Says once why the first run pauses. A kernel that comes from the cache raises no event."""

        is_due = True

        def on_start(self, compilation: Any) -> None:
            if self.is_due and compilation.data["dispatcher"].py_func.__module__.startswith("sb3_axiom."):
                self.is_due = False
                print("sb3-axiom: compiling kernels for this CPU; later runs load them from a cache.", file=sys.stderr)

        def on_end(self, compilation: Any) -> None:
            pass

    event.register("numba:compile", _Notice())

# Sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning.
_REORDERED = {"reassoc", "contract", "arcp", "nsz"}


def _compile(function: Function, *signature: str, **options: Any) -> Function:
    if NUMBA_FAILURE:
        return function
    njit: Any = partial(numba.njit, *signature, error_model="numpy", **options)
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # Neither the install nor the user's cache folder is writable.
        return njit()(function)


def kernel(function: Function) -> Function:
    """Compile on first call, with strict floating point, and cache the result on disk."""
    return _compile(function)


def vector_kernel(function: Function) -> Function:
    """As ``kernel``, for float32 arithmetic whose order of summation does not matter."""
    return _compile(function, fastmath=_REORDERED)


def typed_kernel(signature: str) -> Callable[[Function], Function]:
    """As ``vector_kernel``, but compiled at once, and only for this signature."""
    return lambda function: _compile(function, signature, fastmath=_REORDERED)
