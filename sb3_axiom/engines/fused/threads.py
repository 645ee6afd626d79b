"""Threads that take parts of a program's large steps. Whatever no helper takes, the caller runs itself."""

import threading
import timeit
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sb3_axiom.engines.fused.kernels import refuse_index
from sb3_axiom.engines.fused.kernels.simd import intrinsic
from sb3_axiom.native.calls import Call, Chain
from sb3_axiom.native.jit import CPU_FEATURES, call_address, read_address, threaded_kernel

# The words of a pool's control block, a cache line apart. PARTS is the address of the step's entries.
UNCLAIMED, FINISHED, PARTS, FAILED, STALLED = range(0, 40, 8)
#: After waiting so many seconds a helper ends, and the caller takes it that a helper has lost its core.
PATIENCE = 0.002
#: It then works alone for a while, which doubles as long as that goes on happening, up to so many runs.
LONGEST_REST = 1000


class ThreadPool:
    """A step's parts write to different places, so the result does not depend on who runs which."""

    def __init__(self, size: int) -> None:
        self.size, self._control = size, np.zeros(40, np.int64)
        self._helpers: list[threading.Thread] = []
        self.is_needed, self._rest, self._next_rest = False, 0, 1.0

    def sharing(self, parts: Sequence[Call]) -> Call:
        """One step that runs the parts, with neighbours on one thread."""
        n_shares, self.is_needed = min(self.size, len(parts)), True
        bounds = [len(parts) * n // n_shares for n in range(n_shares + 1)]
        shares = [Chain(parts[start:stop]).as_call() for start, stop in pairwise(bounds)]
        step = Call(
            _share, self._control, np.array([share.entry for share in shares]), _most_waits(), on_failure=refuse_index
        )
        step.owners = shares
        return step

    def wake(self) -> None:
        """Start the helpers that have ended. While runs follow closely on one another, none does."""
        if self._control[STALLED]:
            self._control[STALLED], self._rest = 0, int(self._next_rest)
            self._next_rest = min(2 * self._next_rest, LONGEST_REST)
        elif self._rest:
            self._rest -= 1
        else:
            self._next_rest = max(0.98 * self._next_rest, 1)
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        while len(self._helpers) < self.size - 1 and not self._rest:
            self._helpers.append(threading.Thread(target=_help, args=(self._control, _most_waits()), name="sb3-axiom"))
            self._helpers[-1].start()


@cache
def _most_waits() -> int:
    """``PATIENCE`` in turns of a waiting loop, which has no clock."""
    return int(PATIENCE / min(timeit.repeat(partial(_help, np.zeros(40, np.int64), 1000), number=1)) * 1000)


def _atomic(operation: str) -> Any:
    @intrinsic
    def atomic(context: Any, control: Any, index: Any, value: Any) -> Any:
        """Gives what the word held."""

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            word = builder.gep(context.make_array(control)(context, builder, arguments[0]).data, [arguments[1]])
            if operation == "load":
                return builder.load_atomic(word, "acquire", 8)
            return builder.atomic_rmw(operation, word, arguments[2], "acq_rel")

        return types.int64(control, types.int64, types.int64), generate

    return atomic


_load, _add, _exchange = map(_atomic, ("load", "add", "xchg"))


@intrinsic
def _pause(context: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        if "+sse2" in CPU_FEATURES:
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=kind), [])
        return context.get_dummy_value()

    return types.void(), generate


@threaded_kernel
def _take_part(control: np.ndarray) -> bool:
    """Returns whether there was one. The control block does not change before a part that was claimed is finished."""
    number = _add(control, UNCLAIMED, -1) if _load(control, UNCLAIMED, 0) > 0 else 0
    if number > 0:
        entry = control[PARTS] + 16 * (number - 1)
        if call_address(read_address(entry), (read_address(entry + 8), 0)):
            control[FAILED] = 1
        _add(control, FINISHED, 1)
    return number > 0


@threaded_kernel
def _share(control: np.ndarray, entries: np.ndarray, most_waits: int) -> int:
    control[PARTS], control[FINISHED], control[FAILED] = entries.ctypes.data, 0, 0
    last, n_waits = len(entries) - 1, 0
    _exchange(control, UNCLAIMED, last)
    if call_address(entries[last, 0], (entries[last, 1], 0)):  # Always the caller's, whose cache has the same rows.
        control[FAILED] = 1
    while _load(control, FINISHED, 0) < last:
        if not _take_part(control):
            n_waits += 1
            _pause()
    if n_waits > most_waits:
        control[STALLED] = 1
    return control[FAILED]


@threaded_kernel
def _help(control: np.ndarray, most_waits: int) -> None:
    n_waits = 0
    while n_waits < most_waits and not control[STALLED]:
        n_waits = 0 if _take_part(control) else n_waits + 1
        _pause()
