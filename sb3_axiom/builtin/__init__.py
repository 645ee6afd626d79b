"""The built-in features, offered through the same entry point and hooks as any plugin's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sb3_axiom.hookspecs import hookimpl

# Each hook imports what it offers, so that asking one does not load torch for the others.


@hookimpl
def axiom_algorithms() -> dict[str, type]:
    from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3

    return {
        "dqn": AxiomDQN,
        "qrdqn": AxiomQRDQN,
        "td3": AxiomTD3,
        "ddpg": AxiomDDPG,
        "sac": AxiomSAC,
        "hybrid": AxiomHybrid,
    }


@hookimpl
def axiom_trap_rules() -> dict[str, Callable[..., Any]]:
    from sb3_axiom.builtin.traps import CounterTrap, InfoTrap

    return {"info": InfoTrap, "counters": CounterTrap}


@hookimpl
def axiom_reward_terms() -> dict[str, Callable[..., Any]]:
    from sb3_axiom.builtin.limits import Limit
    from sb3_axiom.builtin.traps import TrapPenalty

    return {"trap_penalty": TrapPenalty, "limit": Limit}


@hookimpl
def axiom_action_constraints() -> dict[str, Callable[..., Any]]:
    from sb3_axiom.builtin.budget import WithinBudget
    from sb3_axiom.builtin.mask import ObservedMask
    from sb3_axiom.builtin.max_change import MaxChange
    from sb3_axiom.builtin.support import Support

    return {"mask": ObservedMask, "support": Support, "budget": WithinBudget, "max_change": MaxChange}


@hookimpl
def axiom_observation_stages() -> dict[str, Callable[..., Any]]:
    from sb3_axiom.builtin.max_change import LastAction
    from sb3_axiom.builtin.memory import Memory

    return {"memory": Memory, "last_action": LastAction}


@hookimpl
def axiom_exporters() -> dict[str, Callable[..., Any]]:
    from sb3_axiom.export import export_c, export_onnx, save_safetensors

    return {".onnx": export_onnx, ".safetensors": save_safetensors, ".c": export_c}


@hookimpl
def axiom_checks() -> dict[str, Callable[..., Any]]:
    from sb3_axiom.diagnosis.checks import CHECKS

    return {check.__name__: check for check in CHECKS}


@hookimpl
def axiom_load_transitions(source: Any) -> Any:
    from sb3_axiom.data.loaders import load_builtin

    return load_builtin(source)


@hookimpl
def axiom_zoo_configs() -> list[Path]:
    package = Path(__file__).parent.parent
    in_wheel, in_checkout = package / "zoo_configs", package.parent / "zoo_configs"
    return [in_wheel if in_wheel.is_dir() else in_checkout]
