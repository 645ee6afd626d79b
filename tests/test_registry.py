import sys
import types
from importlib.metadata import EntryPoint, entry_points

import pytest

from sb3_axiom import AxiomDQN, hookimpl, registry
from tests.envs import small, weights


@pytest.fixture
def install(monkeypatch):
    """Adds entry points, for modules made of the given hooks."""
    entries = list(entry_points(group="sb3_axiom"))
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)

    def add(name, **hooks):
        if hooks:
            module = types.ModuleType(name)
            vars(module).update({hook: hookimpl(function) for hook, function in hooks.items()})
            monkeypatch.setitem(sys.modules, name, module)
        entries.append(EntryPoint(name, name, "sb3_axiom"))
        registry.plugin_manager.cache_clear()

    yield add
    registry.plugin_manager.cache_clear()


def test_the_built_in_algorithms_come_through_the_entry_point():
    offered = dict(registry.answers("axiom_algorithms"))
    assert list(offered["builtin"]) == ["dqn", "qrdqn", "td3", "ddpg", "sac", "hybrid"]
    assert registry.algorithm("dqn") is AxiomDQN
    with pytest.raises(ValueError, match="did you mean 'qrdqn'"):
        registry.algorithm("qr-dqn")


@pytest.mark.parametrize("hooks", [{}, {"axiom_algorithms": lambda: 1 / 0}, {"axiom_algoritms": lambda: {}}])
def test_a_broken_plugin_is_named_and_the_rest_go_on(install, hooks):
    install("broken", **hooks)
    install("sound", axiom_algorithms=lambda: {"mine": AxiomDQN})
    with pytest.warns(UserWarning, match="plugin 'broken' failed"):
        assert {"dqn", "mine"} <= set(registry.algorithms())


def test_two_claims_to_one_name_are_an_error_that_names_both(install):
    install("rival", axiom_algorithms=lambda: {"dqn": object})
    with pytest.raises(ValueError, match="'builtin' and 'rival' both claim the algorithm 'dqn'"):
        registry.algorithm("dqn")


def test_a_plugins_rules_act_only_when_named(install):
    def run(**options):
        return weights(small(AxiomDQN, **options).learn(40)).tolist()

    before = run()
    install(
        "rules",
        axiom_priority_rules=lambda: {"costly": lambda power=1: lambda p, rows: p * (0.1 + rows.info["cost"]) ** power},
        axiom_trap_rules=lambda: {"above": lambda limit: lambda obs, action, reward, *_: reward > limit},
    )
    assert run() == run(priority_rules=[{"costly": {"power": 0}}], info_keys=["cost"]) == before
    assert run(priority_rules=["costly"], info_keys=["cost"]) != before
    assert run(traps={"above": 1}, trap_penalty=2.0) == run(trap_penalty=2.0) != before
    with pytest.raises(ValueError, match="'costly' does not take the settings"):
        run(priority_rules=[{"costly": {"strength": 2}}])
