"""Whose a piece of Python is, what it names, and whether it may be trusted to give the same each time."""

import copy
import dataclasses
import dis
import functools
import sys
import sysconfig
import types
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
import typing_extensions

#: A LIBRARY holds no state of the user's, and is not looked into. REFLECTION reads every attribute of what it is given.
#: TORCH's code reads the objects that it is given, by name; of its MODULES it is also known that they hold no other state.
#: OURS is trusted to use nothing but tensors and plain values, unless OUTSIDE code, which is all the rest, has called it.
LIBRARY, REFLECTION, TORCH, MODULES, OURS, OUTSIDE = range(6)

_TORCH = Path(th.__file__).parent
#: The first that holds a file counts.
_FOLDERS = {
    **{Path(module.__file__ or ""): REFLECTION for module in (copy, dataclasses)},
    Path(__file__).parent: LIBRARY,
    Path(sys.modules["sb3_axiom"].__path__[0]): OURS,
    **{_TORCH / "nn" / name: MODULES for name in ("modules", "utils")},
    _TORCH: TORCH,
    Path(np.__file__).parent: LIBRARY,
    Path(typing_extensions.__file__): LIBRARY,  # It patches ``typing``, which torch calls in a backward pass.
}
#: Modules whose functions give the same for the same arguments, or draw from torch's own generator.
_PURE = (
    *("torch", "numpy", "math", "builtins", "operator", "_operator", "functools", "_functools", "itertools"),
    *("typing", "collections", "contextlib", "dataclasses", "copy", "abc", "types"),
)
_IMPURE = (
    "numpy.random",
    "numpy.fromfile",
    "numpy.memmap",
    "torch.random",
    "torch.serialization",
    "torch.distributed",
    "torch.cuda",
    "torch.set_",
    "numpy.datetime64",
    "operator.attrgetter",
)
_HEAP_TYPE = 1 << 9


@functools.cache
def file_origin(filename: str) -> int:
    path = Path(filename)
    for folder, origin in _FOLDERS.items():
        if path.is_relative_to(folder):
            return origin
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return LIBRARY if is_standard or filename.startswith("<frozen ") else OUTSIDE


def module_origin(name: str) -> int:
    filename = getattr(sys.modules.get(name), "__file__", None)
    if name.partition(".")[0] in sys.stdlib_module_names:
        return LIBRARY
    return OUTSIDE if filename is None else file_origin(filename)


def class_origin(cls: type) -> int:
    """A class that was made by a call, and not written out, bears the name of the module that made it."""
    is_at_home = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls or not cls.__flags__ & _HEAP_TYPE
    return module_origin(cls.__module__) if is_at_home else OUTSIDE


@functools.lru_cache(1024)
def mentions(code: types.CodeType) -> tuple[set[str], list[list[str]], set[str]]:
    """The attributes, the globals and the modules that some code names. A global is a path, as ``np.random.normal``."""
    attributes, modules = {code.co_name}, set()
    paths: list[list[str]] = []
    path: list[str] = []
    for each in [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]:
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and not each.is_jump_target:
            path.append(each.argval)
        else:
            path = [each.argval]
        if each.opname.endswith("_GLOBAL"):
            paths.append(path)
        elif each.opname == "IMPORT_NAME":
            modules |= {each.argval, each.argval.partition(".")[0]}
        elif each.opname == "MATCH_CLASS" and each.arg:  # A pattern by position reads attributes that it does not name.
            attributes.add("__dict__")
        elif each.opcode in dis.hasname or each.opname == "LOAD_CONST":
            constants = each.argval if isinstance(each.argval, tuple) else [each.argval]
            attributes |= {name for name in constants if isinstance(name, str)}
    return attributes, paths, modules


def is_library(origin: int) -> bool:
    """Whether the functions and classes from there are taken to stay as they are."""
    return origin in (LIBRARY, TORCH)


def catches_errors(code: types.CodeType) -> bool:
    """Whether it may go on after an error: it has a ``try``, uses ``suppress``, or ends a ``with``."""
    count = Counter(each.opname for each in dis.get_instructions(code))
    # Since Python 3.11 a ``with`` has a handler too.
    has_try = count["SETUP_FINALLY"] or count["PUSH_EXC_INFO"] > count["WITH_EXCEPT_START"]
    return bool(has_try or "suppress" in code.co_names or code.co_name == "__exit__")


def is_pure(function: Any) -> bool:
    """For a library's function, class, or method of an object."""
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, type | types.ModuleType | None):
        return False
    module = getattr(function, "__module__", None) or getattr(owner, "__module__", None) or ""
    # A wrapper, such as th.no_grad()'s, takes the module of what it wraps.
    if isinstance(function, types.FunctionType) and hasattr(function, "__wrapped__"):
        return True
    if f"{module}.{function.__name__}".startswith(_IMPURE):
        return False
    return module.partition(".")[0] in _PURE
