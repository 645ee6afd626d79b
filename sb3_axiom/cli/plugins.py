"""List the installed plugins and what each offers."""

import argparse
from collections import defaultdict

_HOOKS = {
    "axiom_algorithms": "algorithms",
    "axiom_trap_rules": "trap rules",
    "axiom_priority_rules": "priority rules",
    "axiom_zoo_configs": "zoo configs",
}
_ACTIONS = {"axiom_load_transitions": "loads logged steps", "axiom_register_envs": "registers environments"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> None:
    from sb3_axiom import registry

    manager = registry.plugin_manager()
    offers: dict[str, dict[str, str]] = defaultdict(dict)
    for hook, kind in _HOOKS.items():
        for plugin, answer in registry.answers(hook):
            offers[plugin][kind] = ", ".join(map(str, answer))
    for hook, kind in _ACTIONS.items():
        for implementation in getattr(manager.hook, hook).get_hookimpls():
            offers[implementation.plugin_name][kind] = "yes"
    for name, module in manager.list_name_plugin():
        print(f"{name} ({getattr(module, '__name__', type(module).__name__)})")
        for kind, names in offers[name].items():
            if names:
                print(f"  {kind}: {names}")
    registry.algorithms()  # Raises where two plugins claim one name.
