"""Signatures and flags as plain values, so that those of a release can be stored and compared with today's."""

import argparse
import inspect
from importlib import import_module


def find(path):
    """What ``from module import name`` gives for "module:name", with any further ".attribute"."""
    module, _, names = path.partition(":")
    first, *rest = names.split(".")
    found = getattr(__import__(module, fromlist=[first]), first) if first else import_module(module)
    for name in rest:
        found = getattr(found, name)
    return found


def text(default):
    """A default by what it means, and not by where its class lives."""
    if hasattr(default, "end_fraction"):
        return "schedule " + " ".join(f"{default(remaining):g}" for remaining in (1, 0.5, 0))
    return getattr(default, "__name__", None) or repr(default)


def parameters(function):
    """As written in a ``def``: "name", "name=default", "*" before the keyword-only ones, "*args" and "**kwargs"."""
    written = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not {"*", "*args"} & set(written):
            written.append("*")
        stars = {parameter.VAR_POSITIONAL: "*args", parameter.VAR_KEYWORD: "**kwargs"}.get(parameter.kind)
        written.append(stars or (name if parameter.default is parameter.empty else f"{name}={text(parameter.default)}"))
    return written


def defaults(cls):
    return [f"{name}={text(value)}" for name, value in cls.defaults().items()]


def commands(parser):
    """For each command, how each flag and each positional argument is read."""
    [group] = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return {name: _flags(command) for name, command in group.choices.items()}


def _flags(parser):
    flags = {}
    for action in parser._actions:
        position = f"positional {sum(name.startswith('positional') for name in flags)}"
        for name in action.option_strings or [position]:
            flags[name] = {
                "nargs": action.nargs,
                "required": action.required,
                "default": text(action.default),
                "choices": action.choices and list(action.choices),
            }
    return flags
