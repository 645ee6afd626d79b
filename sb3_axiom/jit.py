"""Compilation with numba, where it works.

Without numba a kernel stays a plain Python function: right, and slow. The replay buffer accepts that; the fused engine
steps aside for the torch engine.
"""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

try:
    import numba
    from llvmlite import ir
    from numba import extending
    from numba.core import caching, ccallback, event, sigutils
except Exception as error:  # A numba built for another NumPy or LLVM fails in more ways than ImportError.
    NUMBA_FAILURE: str | None = f"numba does not import ({error})"
else:
    NUMBA_FAILURE = "NUMBA_DISABLE_JIT is set" if vars(numba.config)["DISABLE_JIT"] else None

    class _Notice(event.Listener):
        """Says once why the first run pauses. A kernel that comes from the cache raises no event."""

        is_due = True

        def on_start(self, compilation: Any) -> None:
            if self.is_due and compilation.data["dispatcher"].py_func.__module__.startswith("sb3_axiom."):
                self.is_due = False
                print("sb3-axiom: compiling kernels for this CPU; later runs load them from a cache.", file=sys.stderr)

        def on_end(self, compilation: Any) -> None:
            pass

    class _Cache(caching.FunctionCache):
        """numba's own trusts its files, and notices a change in a kernel's own source file only."""

        def _index_key(self, *arguments: Any) -> Any:
            return *super()._index_key(*arguments), _digest(Path(self._py_func.__code__.co_filename).parent)

        def load_overload(self, *arguments: Any) -> Any:
            try:
                return super().load_overload(*arguments)
            except Exception:  # A damaged pickle raises almost anything.
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            with suppress(OSError):  # A full disk costs the next run its compilation, and no more.
                super().save_overload(*arguments)

    @extending.intrinsic
    def _call_address(context: Any, address: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            word = arguments[0].type
            function = builder.inttoptr(arguments[0], ir.FunctionType(word, [word, word]).as_pointer())
            return builder.call(function, arguments[1:])

        return numba.int64(numba.int64, numba.int64, numba.int64), generate

    @extending.intrinsic
    def _read_address(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()))

        return numba.int64(numba.int64), generate

    event.register("numba:compile", _Notice())

#: ``call_address(address, a, b)``, inside a kernel: calls a C function that takes up to two words and gives one.
call_address: Any = None if NUMBA_FAILURE else _call_address
#: ``read_address(address)``, inside a kernel: the word that lies there.
read_address: Any = None if NUMBA_FAILURE else _read_address

# Sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning.
_REORDERED = {"reassoc", "contract", "arcp", "nsz"}


@cache
def _digest(folder: Path) -> str:
    """Of a folder's source, which holds all that its kernels may call."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    with suppress(RuntimeError):  # Neither the install nor the user's cache folder is writable.
        compiled._cache = _Cache(function)
    return compiled


def _compile(function: Function, signature: str | None = None, **options: Any) -> Function:
    if NUMBA_FAILURE:
        return function
    compiled = _cached(numba.njit(error_model="numpy", **options)(function), function)
    if signature:
        compiled.compile(signature)
        compiled.disable_compile()
    return compiled


def kernel(function: Function) -> Function:
    """Compile on first call, with strict floating point, and cache the result on disk."""
    return _compile(function)


def vector_kernel(function: Function) -> Function:
    """As ``kernel``, for float32 arithmetic whose order of summation does not matter."""
    return _compile(function, fastmath=_REORDERED)


def typed_kernel(signature: str) -> Callable[[Function], Function]:
    """As ``vector_kernel``, but compiled at once, and only for this signature."""
    return lambda function: _compile(function, signature, fastmath=_REORDERED)


def c_function(function: Callable[..., Any], signature: str) -> Any:
    """A kernel that native code can call by its ``address``."""
    compiled = ccallback.CFunc(function, sigutils.normalize_signature(signature), {}, {"error_model": "numpy"})
    _cached(compiled, function).compile()
    return compiled
