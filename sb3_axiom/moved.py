"""Where the names of earlier releases are now. Programs import them, and the pickles in saved files name them."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_PREFIX = "sb3_axiom."

#: Modules whose names have moved together.
MODULES = {
    "algorithms.arguments": "learner.config",
    "algorithms.exploration": "learner.exploration",
    "algorithms.persistence": "learner.files",
    "algorithms.rollouts": "algorithms.base",
    "algorithms.summary": "learner.summary",
    "algorithms.training": "algorithms.base",
    "data.cells": "cells",
    "data.columns": "data.tables.columns",
    "data.csv_file": "data.tables.csv_file",
    "data.dates": "data.tables.dates",
    "data.tables": "data.tables.rows",
    "engines.interface": "learner.phases",
    "envs.stepper": "envs.checked",
    "export.interface": "export.contract",
    "replay.columns": "replay.pools",
    "replay.store": "replay.sampler",
    "stock": "compat.plugin",
    "zoo.callbacks": "zoo.runs.callbacks",
    "zoo.cluster": "zoo.search.cluster",
    "zoo.config": "zoo.config.blocks",
    "zoo.curves": "zoo.plots.curves",
    "zoo.envs": "zoo.runs.envs",
    "zoo.evaluation": "zoo.runs.evaluation",
    "zoo.experiment": "zoo.config.experiment",
    "zoo.expressions": "zoo.config.expressions",
    "zoo.gif": "zoo.plots.gif",
    "zoo.history": "zoo.runs.history",
    "zoo.hyperparameters": "zoo.config.hyperparameters",
    "zoo.learner": "zoo.runs.building",
    "zoo.names": "zoo.config.names",
    "zoo.players": "zoo.runs.players",
    "zoo.plots": "zoo.plots.figures",
    "zoo.ray_vec_env": "zoo.search.ray_vec_env",
    "zoo.registration": "zoo.config.registration",
    "zoo.runs": "zoo.runs.folder",
    "zoo.search": "zoo.search.space",
    "zoo.sweep": "zoo.search.sweep",
    "zoo.trained": "zoo.runs.trained",
    "zoo.training": "zoo.runs.training",
    "zoo.tuning": "zoo.search.tuning",
    "zoo.workers": "zoo.search.workers",
    "zoo.yaml_files": "zoo.config.yaml_files",
}
#: Names that went another way than the rest of their module, or were renamed.
NAMES = {
    "algorithms.rollouts.RolloutAlgorithm": "algorithms.base.AxiomAlgorithm",
    "algorithms.training.TrainingAlgorithm": "algorithms.base.AxiomAlgorithm",
    "data.Steps": "data.steps.EncodedSteps",
    "data.steps.Steps": "data.steps.EncodedSteps",
    "engines.Loss": "learner.phases.Loss",
    "envs.stepper.Stepper": "envs.checked.CheckedEnv",
    "export.graph.Graph": "export.graph.ActingGraph",
    "export.interface.Interface": "export.contract.Contract",
    "replay.columns.Column": "replay.pools.Pool",
    "replay.columns.FrameColumn": "replay.pools.FramePool",
    "replay.store.Store": "replay.sampler.Sampler",
    "zoo.callbacks.Record": "zoo.runs.callbacks.RunRecorder",
    "zoo.gif.Recording": "zoo.plots.gif.GifRecorder",
    "zoo.hyperparameters.is_axiom": "compat.views.is_axiom",
    "zoo.learner.Learner": "zoo.runs.building.Setup",
    "zoo.trained.Trained": "zoo.runs.trained.SavedModel",
}


def getter(module: str) -> Callable[[str], Any]:
    """The ``__getattr__`` for a module that has lost names, or that is gone."""
    old = module.removeprefix(_PREFIX)

    def find(name: str) -> Any:
        home, _, new_name = NAMES.get(f"{old}.{name}", f"{MODULES.get(old, '')}.{name}").rpartition(".")
        # `from package import module` asks here first, and must not set off another import.
        is_package = "__path__" in vars(sys.modules[module])
        if not home or name.startswith("__") or (is_package and find_spec(f"{module}.{name}")):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(_PREFIX + home), new_name)

    return find


class _GoneModules(MetaPathFinder, Loader):
    """Asked last, and so only for a module that has no file."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = getter(module.__name__)


sys.meta_path.append(_GoneModules())
