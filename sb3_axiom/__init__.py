"""Fast off-policy agents for Stable-Baselines3, from one line to an ONNX file.

Names are imported on first use, so that ``sb3_axiom.runtime`` works where torch is not installed.
"""

import os as _os
from typing import TYPE_CHECKING

from sb3_axiom._lazy import importer as _importer

if TYPE_CHECKING:
    from sb3_axiom.algorithms.base import AxiomAlgorithm as AxiomAlgorithm
    from sb3_axiom.algorithms.ddpg import AxiomDDPG as AxiomDDPG
    from sb3_axiom.algorithms.dqn import AxiomDQN as AxiomDQN
    from sb3_axiom.algorithms.hybrid import AxiomHybrid as AxiomHybrid
    from sb3_axiom.algorithms.qrdqn import AxiomQRDQN as AxiomQRDQN
    from sb3_axiom.algorithms.sac import AxiomSAC as AxiomSAC
    from sb3_axiom.algorithms.td3 import AxiomTD3 as AxiomTD3
    from sb3_axiom.data import Transitions as Transitions
    from sb3_axiom.data import record_demos as record_demos
    from sb3_axiom.envs.wrapper import wrap_env as wrap_env
    from sb3_axiom.export import export_c as export_c
    from sb3_axiom.export import export_model as export_model
    from sb3_axiom.export import export_onnx as export_onnx
    from sb3_axiom.export import load_safetensors as load_safetensors
    from sb3_axiom.export import save_safetensors as save_safetensors
    from sb3_axiom.hookspecs import hookimpl as hookimpl
    from sb3_axiom.learner.config import argument as argument
    from sb3_axiom.learner.phases import Loss as Loss
    from sb3_axiom.learner.phases import Phase as Phase
    from sb3_axiom.learner.trial import Trial as Trial
    from sb3_axiom.live.agent import LiveAgent as LiveAgent
    from sb3_axiom.networks.constraints import ActionConstraint as ActionConstraint
    from sb3_axiom.networks.stages import ObservationStage as ObservationStage
    from sb3_axiom.offline import estimate as estimate
    from sb3_axiom.offline import fit as fit
    from sb3_axiom.replay import Batch as Batch
    from sb3_axiom.replay.rules import PriorityRule as PriorityRule
    from sb3_axiom.replay.terms import RewardTerm as RewardTerm

__version__ = "0.2.0"

# Before anything imports onnxruntime, which otherwise reports to its makers. See runtime/telemetry.py.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "AxiomDQN": "algorithms.dqn",
    "AxiomQRDQN": "algorithms.qrdqn",
    "AxiomSAC": "algorithms.sac",
    "AxiomTD3": "algorithms.td3",
    "AxiomDDPG": "algorithms.ddpg",
    "AxiomHybrid": "algorithms.hybrid",
    "PriorityRule": "replay.rules",
    "RewardTerm": "replay.terms",
    "Transitions": "data",
    "record_demos": "data",
    "estimate": "offline",
    "fit": "offline",
    "wrap_env": "envs.wrapper",
    "export_model": "export",
    "export_onnx": "export",
    "export_c": "export",
    "save_safetensors": "export",
    "load_safetensors": "export",
    "hookimpl": "hookspecs",
    "AxiomAlgorithm": "algorithms.base",
    "argument": "learner.config",
    "Phase": "learner.phases",
    "Loss": "learner.phases",
    "Trial": "learner.trial",
    "LiveAgent": "live.agent",
    "Batch": "replay",
    "ObservationStage": "networks.stages",
    "ActionConstraint": "networks.constraints",
}
__all__ = list(_HOMES)
__getattr__ = _importer(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
