"""The hooks that a plugin may implement.

A plugin is a module named in the entry-point group ``sb3_axiom``, whose functions carry ``@hookimpl``. Installing one
changes no run: an algorithm or a rule acts only when it is named. pluggy calls the hooks, so ``wrapper``, ``tryfirst``,
``trylast`` and ``specname`` work as in pytest.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

PROJECT = "sb3_axiom"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def axiom_algorithms() -> "dict[str, type[BaseAlgorithm]] | None":
    """Return algorithm classes by the name that ``--algo`` takes."""


@hookspec
def axiom_trap_rules() -> dict[str, Callable[..., Any]] | None:
    """Return factories of trap rules by name.

    ``traps="name"`` calls ``factory()``, ``traps={"name": value}`` calls ``factory(value)``, and a mapping as the value
    gives keywords. The factory returns ``f(obs, action, reward, next_obs, info) -> bool``.
    """


@hookspec
def axiom_priority_rules() -> dict[str, Callable[..., Any]] | None:
    """Return factories of priority rules by name.

    Entries of ``priority_rules`` name them as ``traps`` names a trap rule. The factory returns a ``PriorityRule``.
    """


@hookspec
def axiom_observation_stages() -> dict[str, Callable[..., Any]] | None:
    """Return factories of observation stages by name. They are named and given settings as trap rules are."""


@hookspec
def axiom_action_constraints() -> dict[str, Callable[..., Any]] | None:
    """Return factories of action constraints by name. They are named and given settings as trap rules are."""


@hookspec
def axiom_reward_terms() -> dict[str, Callable[..., Any]] | None:
    """Return factories of reward terms by name. They are named and given settings as trap rules are."""


@hookspec
def axiom_exporters() -> dict[str, Callable[..., Any]] | None:
    """Return exporters by the suffix of the files that they write, such as ``".onnx"``. See ``export.Exporter``."""


@hookspec
def axiom_checks() -> dict[str, Callable[..., Any]] | None:
    """Return checks by name, for ``model.diagnose()``. Each takes a ``diagnosis.Evidence``, and gives ``Finding`` objects."""


@hookspec(firstresult=True)
def axiom_load_transitions(source: Any) -> Any:
    """Return the ``Transitions`` in ``source``, or None to leave it to another plugin."""


@hookspec
def axiom_zoo_configs() -> Iterable[Path] | None:
    """Return folders that hold zoo configs, one ``<algorithm>.yml`` for each algorithm."""


@hookspec
def axiom_register_envs() -> None:
    """Register environments with Gymnasium.

    Called once in each process that makes an environment from its id, and again if another plugin fails in this hook.
    """
