"""What the installed plugins offer. The built-in features arrive the same way, from ``sb3_axiom.builtin``."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pluggy

from sb3_axiom import hookspecs
from sb3_axiom.checks import suggestion

_BUILTIN = "sb3_axiom.builtin"


@cache
def plugin_manager() -> pluggy.PluginManager:
    """The process's plugin manager. ``plugin_manager().register(module)`` adds a plugin that is not installed."""
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    # pluggy calls the last registered first, so a plugin's loader is asked before the built-in ones.
    for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: (entry.value != _BUILTIN, entry.name)):
        name = entry.name
        if manager.has_plugin(name):
            name = f"{name} ({entry.value})"
        try:
            plugin = entry.load()
            if not manager.is_registered(plugin):
                manager.register(plugin, name)
                manager.check_pending()
        except Exception as error:
            if manager.has_plugin(name):
                manager.unregister(name=name)
            _warn_of(name, error)
    return manager


def _warn_of(plugin: str, error: Exception) -> None:
    warnings.warn(f"sb3-axiom plugin {plugin!r} failed and is left out: {type(error).__name__}: {error}", stacklevel=3)


def answers(hook: str) -> Iterator[tuple[str, Any]]:
    """Each plugin's name and its answer to a hook without arguments. One that fails is named in a warning."""
    for implementation in getattr(plugin_manager().hook, hook).get_hookimpls():
        try:
            answer = implementation.function()
        except Exception as error:
            _warn_of(implementation.plugin_name, error)
        else:
            if answer is not None:
                yield implementation.plugin_name, answer


def _named(hook: str, kind: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for plugin, offered in answers(hook):
        for name, item in offered.items():
            if name in found:
                raise ValueError(
                    f"plugins {owners[name]!r} and {plugin!r} both claim the {kind} {name!r}; uninstall one"
                )
            found[name], owners[name] = item, plugin
    return found


def _look_up(hook: str, kind: str, name: str) -> Any:
    found = _named(hook, kind)
    if name not in found:
        raise ValueError(f"no {kind} is named {name!r}; {suggestion(name, found)}")
    return found[name]


def algorithms() -> dict[str, type]:
    """Every algorithm class, by name."""
    return _named("axiom_algorithms", "algorithm")


def algorithm(name: str) -> Any:
    """The algorithm class with this name."""
    return _look_up("axiom_algorithms", "algorithm", name)


def _make_rule(hook: str, kind: str, spec: Any) -> Callable[..., Any]:
    if isinstance(spec, type):
        return spec()
    if callable(spec):
        return spec
    if isinstance(spec, str):
        spec = {spec: {}}
    if not isinstance(spec, Mapping) or len(spec) != 1:
        raise ValueError(f"a {kind} is a name, a mapping from one name to its settings, or a callable, not {spec!r}")
    ((name, settings),) = spec.items()
    factory = _look_up(hook, kind, name)
    try:
        return factory(**settings) if isinstance(settings, Mapping) else factory(settings)
    except TypeError as error:
        raise ValueError(f"the {kind} {name!r} does not take the settings {settings!r}: {error}") from error


def trap_rule(spec: Any) -> Callable[..., Any]:
    """The rule that ``traps=spec`` stands for."""
    return _make_rule("axiom_trap_rules", "trap rule", spec)


def priority_rule(spec: Any) -> Callable[..., Any]:
    """The rule that an entry of ``priority_rules`` stands for."""
    return _make_rule("axiom_priority_rules", "priority rule", spec)


def zoo_config_folders() -> list[Path]:
    """The folders of zoo configs, the built-in one first."""
    return [Path(folder) for _, folders in answers("axiom_zoo_configs") for folder in folders]


@cache
def register_envs() -> None:
    """Let every plugin register its environments with Gymnasium, once."""
    list(answers("axiom_register_envs"))
