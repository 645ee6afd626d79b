"""Compiling loops for this CPU."""

import hashlib
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from sb3_axiom.engines.fused.codegen import Emitter, Kernel
from sb3_axiom.engines.fused.kernels import refuse_index
from sb3_axiom.native import jit
from sb3_axiom.native.calls import Call, Chain

#: How many kernels are remembered for other programs to use. A program keeps its own alive.
MAX_KERNELS = 4096


class Compiled(NamedTuple):
    address: int
    #: The code lives as long as this.
    owner: Any


_compiled: dict[Kernel, Compiled] = {}
_lock = threading.Lock()


def compiled(kernels: Iterable[Kernel]) -> dict[Kernel, Compiled]:
    with _lock:
        found = {kernel: _compiled.pop(kernel, None) for kernel in dict.fromkeys(kernels)}
        if missing := [kernel for kernel, code in found.items() if code is None]:
            names = {kernel: _name_of(kernel) for kernel in missing}
            engine = jit.load_all({name: partial(_written, name, kernel) for kernel, name in names.items()})
            found |= {kernel: Compiled(engine.get_function_address(name), engine) for kernel, name in names.items()}
        _compiled.update(found)  # type: ignore[arg-type]
        for kernel in list(_compiled)[:-MAX_KERNELS]:
            del _compiled[kernel]
        return found  # type: ignore[return-value]


def _name_of(kernel: Kernel) -> str:
    """It is the same only where the code is."""
    source = jit.digest(Path(__file__).parent), jit.digest(Path(__file__).with_name("kernels"))
    return f"kernel_{hashlib.sha256(repr((source, kernel)).encode()).hexdigest()}"


def _written(name: str, kernel: Kernel) -> ir.Module:
    return Emitter(ir.Module(), name, kernel).module


class LoopCall(Call):
    """A loop's code, and the addresses that it works on."""

    def __init__(self, code: Compiled, table: Sequence[int], owners: Any) -> None:
        super().__init__(code, np.array(table, np.int64), on_failure=refuse_index)
        self.entry, self.owners = (code.address, self.arguments[0].ctypes.data), owners

    def __call__(self) -> None:
        Chain([self])()
