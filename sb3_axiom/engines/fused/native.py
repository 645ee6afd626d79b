"""Compiling kernels for this CPU, and running a list of them in one call."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from sb3_axiom.engines.fused.codegen import I32, I64, KERNEL, Emitter, Kernel, repeat
from sb3_axiom.engines.fused.kernels.simd import CPU_FEATURES, CPU_NAME

#: How many kernels are remembered for other programs to use. A program keeps its own alive.
MAX_KERNELS = 4096


class Compiled(NamedTuple):
    address: int
    #: The code lives as long as this.
    owner: Any


_compiled: dict[Kernel, Compiled] = {}
_lock = threading.Lock()

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def _load(module: ir.Module) -> Any:
    """The code is written as it should run, so LLVM's optimiser, which would take most of the time, is left out."""
    # A context of its own, since the global one would keep every constant for good.
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine


def compiled(kernels: Iterable[Kernel]) -> dict[Kernel, Compiled]:
    with _lock:
        found = {kernel: _compiled.pop(kernel, None) for kernel in dict.fromkeys(kernels)}
        if missing := [kernel for kernel, code in found.items() if code is None]:
            module = ir.Module()
            for n, kernel in enumerate(missing):
                Emitter(module, f"loop{n}", kernel)
            engine = _load(module)
            found |= {x: Compiled(engine.get_function_address(f"loop{n}"), engine) for n, x in enumerate(missing)}
        _compiled.update(found)  # type: ignore[arg-type]
        for kernel in list(_compiled)[:-MAX_KERNELS]:
            del _compiled[kernel]
        return found  # type: ignore[return-value]


@cache
def runner() -> Callable[[int, int], int]:
    """``run(calls, count)``, for an array of kernels' addresses, each followed by its table's. It releases the GIL.

    It gives 0, or the status of the first kernel that failed.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(I32, [I64.as_pointer(), I64]), "run")
    builder, (calls, count) = ir.IRBuilder(function.append_basic_block()), function.args

    def call(index: Any, _: Any) -> list[Any]:
        kernel, table = (builder.load(builder.gep(calls, [builder.add(index, I64(n))])) for n in (0, 1))
        status = builder.call(builder.inttoptr(kernel, KERNEL.as_pointer()), [builder.inttoptr(table, calls.type)] * 2)
        with builder.if_then(builder.icmp_signed("!=", status, I32(0)), likely=False):
            builder.ret(status)
        return []

    repeat(builder, 0, 2, builder.mul(count, I64(2)), [], call)
    builder.ret(I32(0))
    engine = _load(module)
    run: Any = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("run"))
    run.owner = engine
    return run
