"""Arguments that are declared once: their default, their check, what they depend on, and when they may change."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import torch as th
from stable_baselines3.common.utils import get_device

from sb3_axiom.checks import Check

Self = TypeVar("Self", bound="Configured")


@dataclass
class Argument:
    """See ``argument``. It has no ``__get__``, so a value is read straight from the model's ``__dict__``."""

    default: Any
    check: Check | None
    needs: Sequence[str]
    changes: Literal["live", "on load", "never"]
    then: Callable[[Any], None] | None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: "Configured", value: Any) -> None:
        name, values = self.name, vars(model)
        if not model._is_built:
            values[name] = value
        elif self.changes == "live":
            before, values[name] = values[name], value
            try:
                model._check_arguments([name])
            except BaseException:
                values[name] = before
                raise
            if self.then and differs(value, before):
                self.then(model)
        elif differs(value, values[name]):
            other_way = ", or to load()" if self.changes == "on load" else ""
            raise ValueError(f"{name} cannot be set on this model now; give it to the constructor{other_way}")


def argument(
    default: Any = None,
    check: Check | None = None,
    *,
    needs: str | Sequence[str] = (),
    changes: Literal["live", "on load", "never"] = "live",
    then: Callable[[Any], None] | None = None,
) -> Any:
    """Declare an algorithm's argument, as a class attribute.

    That makes it a keyword of the constructor and of ``load``, and a key of a zoo config; has it saved, and shown by
    ``info()``; and has each assignment checked.

    :param default: A constructor that spells the argument out gives its own.
    :param check: ``f(name, value)``, which raises a ``ValueError``; ``sb3_axiom.checks`` has the usual ones.
    :param needs: Arguments that must be on for this one to have an effect.
    :param changes: "live" on a model at any time, "on load" as an override of ``load``, or "never".
    :param then: ``f(model)``, which takes up a new value on a live model.
    """
    return Argument(default, check, [needs] if isinstance(needs, str) else needs, changes, then)


def differs(value: Any, other: Any) -> bool:
    if isinstance(other, th.device) and isinstance(value, th.device | str):
        return get_device(value) != other
    is_plain = isinstance(value, int | float | str | tuple | list) and not (callable(value) or callable(other))
    return value is not other and not (is_plain and value == other)


def passed_on(local_variables: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its ``locals()``, so that none can be dropped on the way to the base class."""
    named = {name: x for name, x in local_variables.items() if name not in ("self", "kwargs", "__class__")}
    return named | local_variables["kwargs"]


class Configured:
    """A class whose arguments are declared with ``argument``, or are keywords that its constructor stores itself."""

    #: The declared arguments, by name.
    arguments: ClassVar[dict[str, Argument]]
    _defaults: ClassVar[dict[str, Any]]
    _is_built = False
    #: The arguments that the caller named. Some defaults follow other arguments, unless they are among these.
    _named: Collection[str] = ()

    def __init_subclass__(cls) -> None:
        cls.arguments = {name: x for name, x in inspect.getmembers(cls) if isinstance(x, Argument)}
        cls._defaults = {}
        for base in (base for base in cls.__mro__ if issubclass(base, Configured)):
            optional = {x.name: x.default for x in _parameters(base) if x.default is not x.empty and x.name[0] != "_"}
            declared = {name: x.default for name, x in cls.arguments.items() if vars(base).get(name) is x}
            cls._defaults |= {name: x for name, x in (declared | optional).items() if name not in cls._defaults}

    def __new__(cls: type[Self], *args: Any, **kwargs: Any) -> Self:
        model, positional = super().__new__(cls), []
        for parameters in filter(None, map(_parameters, cls.__mro__)):
            positional += [each.name for each in parameters[1:] if each.kind is each.POSITIONAL_OR_KEYWORD]
            if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
                break
        model._named = [*list(dict.fromkeys(positional))[: len(args)], *kwargs]
        return model

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every optional argument of the constructor, with its default."""
        return cls._defaults.copy()

    def validate(self) -> None:
        """Refuse arguments that contradict each other. It runs at construction, on loading and at each assignment."""

    def _is_on(self, name: str) -> bool:
        return bool(getattr(self, name))

    def _check_arguments(self, given: Collection[str]) -> None:
        """:param given: The arguments that have just been set, and so must have an effect."""
        for name, declared in self.arguments.items():
            if type(value := getattr(self, name)) is float and value.is_integer() and type(declared.default) is int:
                vars(self)[name] = int(value)  # Such as 1e4.
            if declared.check:
                declared.check(name, getattr(self, name))
        for name, declared in self.arguments.items():
            value, default = getattr(self, name), self._defaults[name]
            # A setting may lie idle once its switch has been turned off. Another switch may not.
            must_act = declared.needs and (name in given or not default) and value and differs(value, default)
            for switch in declared.needs if must_act else ():
                if not self._is_on(switch):
                    fix = f"{switch}=True" if isinstance(self._defaults[switch], bool) else switch
                    raise ValueError(f"{name}={value!r} needs {switch}; give {fix}, or leave {name} out")
        self.validate()


def _parameters(cls: type) -> list[inspect.Parameter]:
    """Of the constructor that a class defines itself."""
    constructor = vars(cls).get("__init__")
    return list(inspect.signature(constructor).parameters.values()) if inspect.isfunction(constructor) else []
