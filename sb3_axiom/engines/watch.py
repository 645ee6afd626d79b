"""Finding the Python state that a function reads, which a recording of its tensor operations would freeze.

While the function runs, each piece of code that it enters gives the names that it mentions. Those names are followed from
the function's object, globals and closures, before that code has run, and every place on the way is watched. Following
every name on every object errs towards finding too much. What cannot be watched is a doubt.
"""

import builtins
import cProfile
import enum
import functools
import gc
import sys
import types
from abc import ABC
from argparse import Namespace
from collections import deque
from typing import Any, Generic, NamedTuple

import numpy as np
import numpy.random  # NumPy would import it only at its first use, too late to be followed.
import torch as th

from sb3_axiom.engines.origins import (
    KNOWN,
    LIBRARY,
    MODULES,
    OUTSIDE,
    REFLECTION,
    class_origin,
    file_origin,
    is_pure,
    mentions,
    module_origin,
)
from sb3_axiom.engines.places import Place, Places

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, slice, range, type(...), enum.Enum),
    *(np.generic, np.dtype, np.ufunc, th.dtype, th.device, th.memory_format, th.layout, th.finfo),
    *(types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, type(Place.label)),  # The fields of slots and of named tuples.
)
_IMPURE_BUILTINS = {"getattr", "setattr", "vars", "globals", "eval", "exec", "print", "input", "breakpoint"}
#: A tensor's methods that hand its values to Python without an ATen call.
_LEAKS = {"numpy", "tolist", "data_ptr", "_to_dlpack", "apply_", "map_"}
#: Library classes that add no state of their own to a subclass.
_BASES = (object, ABC, Generic, dict, list, tuple)
#: What torch's modules read on each call, and never bind anew.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_hooks")
_MAX_ITEMS, _MAX_ARRAY_BYTES = 2000, 2**16


class _Reached(NamedTuple):
    """The ``__dict__`` of an object, a class or a module."""

    namespace: Any
    label: str
    #: Whether outside code may have it in hand. It mentions ``rewards``, say, but never gets to the replay buffer's.
    is_outside: bool


class Watch(Places):
    """Use it in a ``with`` block around one call of ``function``. From then on, ``change()`` names what has changed."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        #: Why the function cannot be watched, if it cannot.
        self.doubt: str | None = None
        self._codes: dict[types.CodeType, int] = {}
        #: All the names that were mentioned, and those that outside code mentioned.
        self._names: set[str] = set()
        self._outside_names: set[str] = set()
        #: With those of torch's modules, which are followed only where they were used.
        self._arrivals: set[str] = set()
        self._followed: set[tuple[int, types.CodeType]] = set()
        self._reached: dict[int, _Reached] = {}
        self._visited: dict[tuple[int, bool], Any] = {}
        #: The functions that have not run yet.
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._visit(function, "the function", False)

    def __enter__(self) -> "Watch":
        self._profiler: Any = sys.getprofile()
        self._collects = gc.isenabled()
        gc.disable()  # It would run other people's finalisers, as if the function had called them.
        sys.setprofile(self._on_event)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        if self._collects:
            gc.enable()
        if isinstance(self._profiler, cProfile.Profile):
            self._profiler.enable()
        else:
            sys.setprofile(self._profiler)
        del self._profiler, self._reached, self._visited, self._codes, self._functions, self._followed

    def _on_event(self, frame: types.FrameType, event: str, callee: Any) -> None:
        try:
            self._look_at(frame, event, callee)
        except Exception as error:  # It would surface in the function, which is not at fault.
            self._suspect(f"what {frame.f_code.co_name} reads could not be followed ({type(error).__name__}: {error})")

    def _look_at(self, frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "call":
            code = frame.f_code
            if (origin := self._codes.get(code)) is None:
                origin = self._codes[code] = file_origin(code.co_filename)
                # Named tuples make their constructors from text.
                if origin >= KNOWN and code.co_name != "__new__":
                    self._enter(frame, origin == OUTSIDE)
            if origin == MODULES:
                self._enter_module_code(frame)
            elif origin == REFLECTION:
                for reached in [self._reached[id(x)] for x in frame.f_locals.values() if id(x) in self._reached]:
                    self._outside_names |= reached.namespace.keys()
                    self._follow(reached, set(reached.namespace))
        elif event == "c_call":
            name, owner = callee.__name__, callee.__self__
            if name in _LEAKS and isinstance(owner, th.Tensor):
                self._suspect(f"Python reads a tensor's values, through {name}()")
            elif callee is open:
                self._suspect("it opens a file")
            elif name in _IMPURE_BUILTINS and owner is builtins and self._codes.get(frame.f_code) == OUTSIDE:
                self._suspect(f"{frame.f_code.co_name} calls {name}()")

    def _suspect(self, reason: str) -> None:
        self.doubt = self.doubt or reason

    def _enter(self, frame: types.FrameType, is_outside: bool) -> None:
        attributes, global_names, modules = mentions(frame.f_code)
        new = attributes - (self._outside_names if is_outside else self._names)
        self._names |= new
        self._arrivals |= new
        self._outside_names |= new if is_outside else set()
        for reached in list(self._reached.values()):
            self._follow(reached, new)
        if not is_outside:
            return
        if "__dict__" in attributes:
            self._suspect(f"{frame.f_code.co_name} reads attributes without naming them")
        for name, argument in frame.f_locals.items():
            if (id(argument), False) in self._visited:
                self._visit(argument, name, True)
        for name in global_names & frame.f_globals.keys():
            self._visit(self.item(frame.f_globals, name, name), name, True)
        for name in modules & sys.modules.keys():
            self._visit(sys.modules[name], name, True)
        for function in self._functions.pop(frame.f_code, ()):
            self._visit_closure(function)

    def _enter_module_code(self, frame: types.FrameType) -> None:
        code, arguments = frame.f_code, frame.f_locals
        for reached in [self._reached[id(x)] for x in arguments.values() if id(x) in self._reached]:
            namespace = reached.namespace
            if code.co_name == "__getattr__":
                name = arguments["name"]
                label, tables = f"{reached.label}.{name}", [namespace[table] for table in _MODULE_TABLES[:3]]
                for table in [table for table in tables if name in table][:1]:
                    self._visit(self.item(table, name, label), label, name in self._outside_names)
                for table in () if any(name in table for table in tables) else tables:
                    self.size(table, label)
            elif (id(namespace), code) not in self._followed:
                self._followed.add((id(namespace), code))
                attributes, global_names, _ = mentions(code)
                self._arrivals |= attributes
                self._follow(reached, attributes)
                for name in [name for name in global_names if name.startswith("_global_")]:  # Hooks for all modules.
                    self._visit(frame.f_globals[name], name, False)

    def _follow(self, reached: _Reached, names: set[str]) -> None:
        namespace = reached.namespace
        is_library = "__spec__" in namespace and module_origin(namespace["__name__"]) != OUTSIDE
        for name in names & namespace.keys():
            label, is_outside = f"{reached.label}.{name}", reached.is_outside and name in self._outside_names
            if is_library:
                if is_outside:
                    self._visit(namespace[name], label, True)
            elif name.endswith(_MODULE_TABLES) and "_modules" in namespace:
                self._visit(namespace[name], label, is_outside)
            elif name.startswith("_forward_hooks_"):  # How to call the hooks, of which there is a table above.
                continue
            elif not name.startswith("__") or isinstance(namespace[name], types.FunctionType):
                self._visit(self.item(namespace, name, label), label, is_outside)

    def _reach(self, owner: Any, label: str, is_outside: bool, may_grow: bool = True) -> None:
        """Follow the names, those mentioned so far and those to come, on an object."""
        if id(owner) not in self._reached or is_outside > self._reached[id(owner)].is_outside:
            reached = self._reached[id(owner)] = _Reached(vars(owner), label, is_outside)
            if may_grow:
                self.namespace(reached.namespace, self._arrivals, label)
            self._follow(reached, self._names.copy())

    def _visit(self, value: Any, label: str, is_outside: bool) -> None:
        if isinstance(value, _CONSTANTS) or (id(value), is_outside) in self._visited:
            return
        self._visited[id(value), is_outside] = value
        if isinstance(value, th.Tensor):
            self.address(value, label)
            if vars(value):
                self._reach(value, label, is_outside)
            if isinstance(value, th.nn.Parameter) or value.requires_grad:
                self.attribute(value, "requires_grad", f"{label}.requires_grad")
                self._visit(self.attribute(value, "_backward_hooks", f"a hook on {label}"), label, is_outside)
        elif isinstance(value, list | tuple | dict | deque | set | frozenset | np.ndarray):
            self._visit_container(value, label, is_outside)
        elif not self._visit_code(value, label, is_outside):
            self._visit_object(value, label, is_outside)

    def _visit_container(self, container: Any, label: str, is_outside: bool) -> None:
        is_array = isinstance(container, np.ndarray)
        if is_array and not is_outside:
            return
        if container.nbytes > _MAX_ARRAY_BYTES if is_array else len(container) > _MAX_ITEMS:
            self._suspect(f"{label} is too large to watch; keep it in a tensor")
        elif is_array or isinstance(container, set):
            self.contents(container, label)
        elif not isinstance(container, tuple | frozenset):
            self.size(container, label)
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                named = f"{label}[{key!r}]" if isinstance(key, str | int) else label
                self._visit(self.item(container, key, named), named, is_outside)
        # A dict's keys are among these.
        for item in container if isinstance(container, tuple | frozenset | set | dict) and not self.doubt else ():
            self._visit(item, label, is_outside)
        if not is_array and class_origin(type(container)) == OUTSIDE:  # A subclass may hold more.
            self._visit_object(container, label, is_outside and hasattr(container, "__dict__"))

    def _visit_code(self, value: Any, label: str, is_outside: bool) -> bool:
        """Returns whether it is a module, a class, or a function of any kind."""
        parts: list[Any] = []
        if isinstance(value, types.ModuleType):
            self._reach(value, label, is_outside, may_grow=module_origin(value.__name__) == OUTSIDE)
        elif isinstance(value, types.MethodType):
            parts = [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            parts = [getattr(value, name, None) for name in ("fget", "func", "__func__")]
        elif isinstance(value, type) and class_origin(value) != LIBRARY:
            self._reach(value, value.__name__, True)
            parts = [base for base in value.__bases__ if class_origin(base) != LIBRARY]
        elif isinstance(value, types.FunctionType) and file_origin(value.__code__.co_filename) != LIBRARY:
            self._functions.setdefault(value.__code__, []).append(value)
            if self._codes.get(value.__code__) == OUTSIDE:
                self._visit_closure(value)
        elif callable(value) and hasattr(value, "__name__") and not isinstance(value, th.nn.Module):
            if is_outside and not is_pure(value):
                self._suspect(f"{label} may give something else each time")
            parts = [getattr(value, "__wrapped__", None)]
        else:
            return False
        for part in parts:
            self._visit(part, label, is_outside)
        return True

    def _visit_closure(self, function: types.FunctionType) -> None:
        label = function.__name__
        self._reach(function, label, True)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._visit(defaults, f"a default of {label}", True)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._visit(self.attribute(cell, "cell_contents", name), name, True)
            except ValueError:
                self._suspect(f"{name} has no value yet")

    def _visit_object(self, value: Any, label: str, is_outside: bool) -> None:
        cls = type(value)
        is_plain = isinstance(value, th.nn.Module | th.optim.Optimizer | types.SimpleNamespace | Namespace)
        is_plain |= all(class_origin(base) != LIBRARY or base in _BASES for base in cls.__mro__)
        has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
        is_plain &= hasattr(value, "__dict__") and not has_slots
        # What our own code reads lies in the ``__dict__``, whatever a subclass has mixed in.
        if is_plain or (hasattr(value, "__dict__") and any(class_origin(base) == KNOWN for base in cls.__mro__)):
            self._reach(value, cls.__name__, is_outside or isinstance(value, th.nn.Module))
            self._visit(cls, label, False)
        if is_outside and not is_plain:
            self._suspect(f"{label} is a {cls.__name__}, whose state cannot be watched")
