"""Compilation with numba, where it works.

Without numba a kernel stays a plain Python function: right, and slow. The replay buffer accepts that; the fused engine
steps aside for the torch engine.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import c_void_p, cast
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from sb3_axiom.native import cache as disk

Function = TypeVar("Function", bound=Callable[..., Any])

try:
    import llvmlite
    import numba
    from llvmlite import binding as llvm
    from llvmlite import ir
    from numba import extending
    from numba.core import caching, cgutils, codegen, datamodel, event, runtime
    from numba.np.random import generator_core  # noqa: F401  # It says how a generator lies in memory.
except Exception as error:  # A numba built for another NumPy or LLVM fails in more ways than ImportError.
    NUMBA_FAILURE: str | None = f"numba does not import ({error})"
else:
    NUMBA_FAILURE = "NUMBA_DISABLE_JIT is set" if vars(numba.config)["DISABLE_JIT"] else None
    # numba's settings are there where the user has it compile for another CPU than this.
    _NAME, _FEATURES = vars(numba.config).get("CPU_NAME"), vars(numba.config).get("CPU_FEATURES")
    CPU_NAME = llvm.get_host_cpu_name() if _NAME is None else _NAME
    CPU_FEATURES = codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES

    class _Notice(event.Listener):
        """Says once why the first run pauses. A kernel that comes from the cache raises no event."""

        is_due = True

        def on_start(self, compilation: Any) -> None:
            if self.is_due and compilation.data["dispatcher"].py_func.__module__.startswith("sb3_axiom."):
                self.is_due = False
                print("sb3-axiom: compiling kernels for this CPU; later runs load them from a cache.", file=sys.stderr)

        def on_end(self, compilation: Any) -> None:
            pass

    class _CacheFiles(caching.IndexDataCacheFile):
        """One file for each signature, with a checksum.

        numba's own trust their contents, and share an index, which two processes that write at once can leave wrong.
        """

        def __init__(self, folder: str, name: str, source: str) -> None:
            super().__init__(folder, name, source)
            self._stem = Path(folder, name)

        def _entry(self, key: Any) -> tuple[Path, str]:
            path = Path(f"{self._stem}.{_hash(repr(key))[:16]}.nbc")
            return path, repr((key, self._source_stamp, self._version))

        def load(self, key: Any) -> Any:
            content = disk.read(*self._entry(key))
            return content and pickle.loads(content)

        def save(self, key: Any, data: Any) -> None:
            disk.write(*self._entry(key), self._dump(data))

    class _Cache(caching.FunctionCache):
        """numba's own notices a change in a kernel's own source file only."""

        def __init__(self, function: Any) -> None:
            super().__init__(function)
            source = digest(Path(function.__code__.co_filename).parent) + digest(Path(__file__).parent)
            self._cache_file = _CacheFiles(self.cache_path, self._impl.filename_base, source)

        def load_overload(self, signature: Any, context: Any) -> Any:
            """numba's own first imports all that it can compile, SciPy included. Finished code needs only its runtime."""
            runtime.rtsys.initialize(context)
            return self._load_overload(signature, context)

        def save_overload(self, *arguments: Any) -> None:
            with suppress(OSError):  # Its folder may have become read-only.
                super().save_overload(*arguments)

    @extending.intrinsic
    def _call_address(context: Any, address: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            word, values = arguments[0].type, cgutils.unpack_tuple(builder, arguments[1])
            function = builder.inttoptr(arguments[0], ir.FunctionType(word, [word] * len(values)).as_pointer())
            return builder.call(function, values)

        return numba.int64(numba.int64, numba.types.UniTuple(numba.int64, len(words))), generate

    @extending.intrinsic
    def _read_address(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(builder.inttoptr(arguments[0], arguments[0].type.as_pointer()))

        return numba.int64(numba.int64), generate

    event.register("numba:compile", _Notice())

#: ``call_address(address, (a, b, ...))``, inside a kernel: calls a C function that takes words and gives one.
call_address: Any = None if NUMBA_FAILURE else _call_address
#: ``read_address(address)``, inside a kernel: the word that lies there.
read_address: Any = None if NUMBA_FAILURE else _read_address

# Sums may be reordered, which lets them vectorise. NaN and infinity keep their meaning.
_REORDERED = {"reassoc", "contract", "arcp", "nsz"}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def digest(folder: Path) -> str:
    """Of a folder's source, which with this one's holds all that its kernels may call."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


def _compile(function: Function, signature: str | None = None, **options: Any) -> Function:
    if NUMBA_FAILURE:
        return function
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True}
    compiled: Any = numba.njit(**options)(function)
    with suppress(RuntimeError):  # Neither the install nor the user's cache folder is writable.
        compiled._cache = _Cache(function)
    if signature:
        compiled.compile(signature)
        compiled.disable_compile()
    return compiled


def kernel(function: Function) -> Function:
    """Compile on first call, with strict floating point, and cache the result on disk."""
    return _compile(function)


def threaded_kernel(function: Function) -> Function:
    """As ``kernel``, and other threads may run Python meanwhile."""
    return _compile(function, nogil=True)


def inner_kernel(function: Function) -> Function:
    """A part of a ``typed_kernel``, which is compiled and cached along with that. Python cannot call it."""
    options: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return function if NUMBA_FAILURE else numba.njit(error_model="numpy", fastmath=_REORDERED, **options)(function)


def typed_kernel(signature: str) -> Callable[[Function], Function]:
    """As ``kernel``, but compiled at once and only for this signature, for sums whose order does not matter."""
    return lambda function: _compile(function, signature, fastmath=_REORDERED)


def address_of(compiled: Any, arguments: Sequence[Any]) -> tuple[int, Sequence[Any]]:
    """Of a kernel's code for these arguments, and the types that it takes them as."""
    types = tuple(map(numba.typeof, arguments))
    if compiled._can_compile:
        compiled.compile(types)
    else:
        (types,) = compiled.overloads
    code = compiled.overloads[types]
    return code.library.get_pointer_to_function(code.fndesc.llvm_func_name), types


def words_of(kind: Any, value: Any) -> Iterator[int | float]:
    """An argument as that code takes it. It is given no owner to count references to: the caller keeps the value alive."""
    if isinstance(kind, numba.types.Array):
        fields = {"nitems": [value.size], "itemsize": [value.itemsize], "data": [value.ctypes.data]}
        fields |= {"shape": value.shape, "strides": value.strides}
    elif isinstance(kind, numba.types.NumPyRandomGeneratorType):
        fields = {"bit_generator": list(words_of(numba.typeof(value.bit_generator), value.bit_generator))}
    elif isinstance(kind, numba.types.NumPyRandomBitGeneratorType):
        names = [name for name in value.ctypes._fields if name != "state_address"]
        fields = {x.replace("next", "fnptr_next"): [cast(getattr(value.ctypes, x), c_void_p).value] for x in names}
        fields["state_address"] = fields["state"]
    else:
        yield {numba.int64: int, numba.float64: float}[kind](value)
        return
    for name in datamodel.default_manager[kind]._fields:
        yield from [0] if name in ("meminfo", "parent") else fields[name]


def load(module: Any, optimization: int = 2) -> Any:
    """Machine code for this CPU, from LLVM code that is written as it should run. It lives as long as the result."""
    return load_all({str(module): lambda: module}, optimization)


def load_all(writers: Mapping[str, Callable[[], Any]], optimization: int = 2) -> Any:
    """As ``load``, for several modules. Each is written and compiled only if the cache lacks it.

    :param writers: For each module: all that its code depends on, as text, and what writes it.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=optimization, jit=True)
    circumstances = repr((machine.triple, CPU_NAME, CPU_FEATURES, optimization, llvmlite.__version__))
    circumstances += repr((llvm.llvm_version_info, digest(Path(__file__).parent)))
    # A context of its own, since the global one would keep every constant for good.
    context, folder, has_grown = llvm.create_context(), _code_folder(), False
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
    for description, write in writers.items():
        key = circumstances + description
        path = folder and folder / f"{_hash(key)[:32]}.o"
        if not (code := path and disk.read(path, key)):
            parsed = llvm.parse_assembly(str(write()), context)
            parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
            code, has_grown = machine.emit_object(parsed), True
            if path:
                disk.write(path, key, code)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if folder and has_grown:
        disk.trim(folder)
    return engine


@cache
def _code_folder() -> Path | None:
    """Where numba would keep a kernel of this file: in ``NUMBA_CACHE_DIR``, beside the package, or in the user's cache."""
    with suppress(RuntimeError):
        return Path(_Cache(load).cache_path, "code")
    return None
