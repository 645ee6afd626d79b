"""What the installed plugins offer. The built-in features arrive the same way, from ``sb3_axiom.builtin``."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import pluggy

from sb3_axiom import hookspecs
from sb3_axiom.checks import suggestion
from sb3_axiom.files.imports import installed_only

#: The hooks that offer things by name, and what each calls them.
KINDS = {
    "axiom_algorithms": "algorithm",
    "axiom_trap_rules": "trap rule",
    "axiom_priority_rules": "priority rule",
    "axiom_observation_stages": "observation stage",
    "axiom_action_constraints": "action constraint",
    "axiom_reward_terms": "reward term",
    "axiom_exporters": "exporter",
    "axiom_checks": "check",
}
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
            # A command puts the working folder on the path, and a download there may claim to be a plugin.
            with installed_only() if _is_in_working_folder(entry) else nullcontext():
                plugin = entry.load()
            if not manager.is_registered(plugin):
                manager.register(plugin, name)
                manager.check_pending()
        except Exception as error:
            if manager.has_plugin(name):
                manager.unregister(name=name)
            _warn_of(name, error)
    return manager


def _is_in_working_folder(entry: EntryPoint) -> bool:
    chosen = {Path(folder).resolve() for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder}
    return entry.dist is not None and Path(str(entry.dist.locate_file(""))).resolve() in {Path.cwd().resolve()} - chosen


def _warn_of(plugin: str, error: Exception) -> None:
    warnings.warn(f"sb3-axiom plugin {plugin!r} failed and is left out: {type(error).__name__}: {error}", stacklevel=3)


def _call_among(hook: str, plugins: Collection[object]) -> list[Any]:
    """Call a hook as if only these plugins were installed."""
    manager = plugin_manager()
    return manager.subset_hook_caller(hook, [plugin for plugin in manager.get_plugins() if plugin not in plugins])()


def _call(hook: str) -> list[Any]:
    """The answers to a hook without arguments, the first registered first. A plugin that fails is named and left out."""
    caller = getattr(plugin_manager().hook, hook)
    with suppress(Exception):
        return caller()[::-1]
    # pluggy does not say whose error it was, so the plugins are let in one at a time. Wrappers come last.
    sound: list[object] = []
    results = []
    for implementation in caller.get_hookimpls():
        try:
            results = _call_among(hook, [*sound, implementation.plugin])
            sound.append(implementation.plugin)
        except Exception as error:
            _warn_of(implementation.plugin_name, error)
    return results[::-1]


def answers(hook: str) -> dict[str, list[Any]]:
    """The names or folders that each plugin offers by itself, by the plugin's name."""
    offers = {}
    for implementation in getattr(plugin_manager().hook, hook).get_hookimpls():
        with suppress(Exception):  # _call names a plugin that fails.
            results = _call_among(hook, [implementation.plugin])
            offers[implementation.plugin_name] = [item for result in results for item in result]
    return offers


def named(hook: str) -> dict[str, Any]:
    """All that the plugins offer through one of the hooks of ``KINDS``, by name."""
    found: dict[str, Any] = {}
    for offered in _call(hook):
        for name in found.keys() & offered.keys():
            owners = " and ".join(repr(plugin) for plugin, names in answers(hook).items() if name in names)
            raise ValueError(f"plugins {owners} both claim the {KINDS[hook]} {name!r}; uninstall one")
        found |= offered
    return found


def _look_up(hook: str, name: str) -> Any:
    found = named(hook)
    if name not in found:
        raise ValueError(f"no {KINDS[hook]} is named {name!r}; {suggestion(name, found)}")
    return found[name]


def algorithms() -> dict[str, type]:
    """Every algorithm class, by name."""
    return named("axiom_algorithms")


def algorithm(name: str) -> Any:
    """The algorithm class with this name."""
    return _look_up("axiom_algorithms", name)


def exporter(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The exporter for a file's suffix. Where several fit, as ``.onnx`` and ``.int8.onnx`` may, the longest is taken."""
    exporters = named("axiom_exporters")
    fitting = [suffix for suffix in exporters if Path(path).name.lower().endswith(suffix.lower())]
    if not fitting:
        raise ValueError(f"an exported file's name must end in {' or '.join(exporters)}, and {path} does not")
    return exporters[max(fitting, key=len)]


def _build(hook: str, spec: Any, is_ready: Callable[[Any], bool] = callable) -> Any:
    """What a user's setting stands for: a class, a finished object, a name, or a name with its settings."""
    kind = KINDS[hook]
    if isinstance(spec, type):
        return spec()
    if is_ready(spec):
        return spec
    if isinstance(spec, str):
        spec = {spec: {}}
    if not isinstance(spec, Mapping) or len(spec) != 1:
        raise ValueError(f"give the {kind} itself, its name, or a mapping from one name to its settings, not {spec!r}")
    ((name, settings),) = spec.items()
    factory = _look_up(hook, name)
    try:
        return factory(**settings) if isinstance(settings, Mapping) else factory(settings)
    except TypeError as error:
        raise ValueError(f"the {kind} {name!r} does not take the settings {settings!r}: {error}") from error


def _is_object(spec: Any) -> bool:
    return not isinstance(spec, str | Mapping | list | tuple | int | float | None)


def trap_rule(spec: Any) -> Callable[..., Any]:
    """The rule that ``traps=spec`` stands for."""
    return _build("axiom_trap_rules", spec)


def priority_rule(spec: Any) -> Callable[..., Any]:
    """The rule that an entry of ``priority_rules`` stands for."""
    return _build("axiom_priority_rules", spec)


def observation_stage(spec: Any) -> Any:
    """The observation stage that ``spec`` stands for."""
    return _build("axiom_observation_stages", spec, _is_object)


def action_constraint(spec: Any) -> Any:
    """The action constraint that ``spec`` stands for."""
    return _build("axiom_action_constraints", spec, _is_object)


def reward_term(spec: Any) -> Any:
    """The reward term that ``spec`` stands for."""
    return _build("axiom_reward_terms", spec, _is_object)


def zoo_config_folders() -> list[Path]:
    """The folders of zoo configs, the built-in one first."""
    return [Path(folder) for folders in _call("axiom_zoo_configs") for folder in folders]


@cache
def register_envs() -> None:
    """Let every plugin register its environments with Gymnasium, once."""
    _call("axiom_register_envs")
