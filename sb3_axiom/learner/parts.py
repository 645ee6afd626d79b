"""All that a model holds beside SB3's attributes and its arguments, and how a part calls the model without holding it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.envs.normalization import Statistics
from sb3_axiom.learner.behaviour import Behaviour
from sb3_axiom.learner.collector import Collector
from sb3_axiom.learner.imitation import Imitation
from sb3_axiom.learner.in_place import InPlace
from sb3_axiom.learner.inference import Inference
from sb3_axiom.learner.metrics import Metrics
from sb3_axiom.learner.own_layers import Layers
from sb3_axiom.learner.progress import Progress
from sb3_axiom.learner.race import Race
from sb3_axiom.learner.trial import Selection, Trial, fingerprint
from sb3_axiom.learner.updater import Updater
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.spaces import Codebook


@dataclass(eq=False)
class Parts:
    """It is the model's one attribute ``_axiom``, so that a subclass has every other name to itself."""

    #: The arguments that the caller named. Some defaults follow other arguments, unless they are among these.
    named: set[str] = field(default_factory=set)
    is_built: bool = False
    is_learning: bool = False
    #: How often an attribute of the model has been assigned. Our own counters go straight into its ``__dict__``.
    n_assignments: int = 0
    #: Whether an agent of ``live`` has the model, and whether a copy in another process makes its updates.
    is_live: bool = False
    learns_elsewhere: bool = False
    #: Whether the device is left to us.
    picks_device: bool = False
    progress: Progress = field(default_factory=Progress)
    metrics: Metrics = field(default_factory=Metrics)
    #: All of training's own draws come from the first. ``predict`` has another, so that calling it changes no run.
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    predict_rng: np.random.Generator = field(default_factory=np.random.default_rng)

    #: None for a policy class of the user's.
    policy_name: str | None = None
    #: The wrappers of the env that it was last given; see ``describe_pipeline``.
    env_pipeline: dict[str, Any] | None = None
    #: Those of the VecNormalize that it was saved under.
    saved_statistics: Statistics | None = None
    #: For a model that was made from a log: how that log's columns stand for its observations and actions.
    codebook: Codebook | None = None
    #: The fingerprints of the logged steps that it has learned from, so that those do not judge it.
    training_rows: list[np.ndarray] = field(default_factory=list)
    #: The plain values of a subclass's attributes, as its ``_setup_model`` left them.
    as_built: dict[str, Any] = field(default_factory=dict)
    #: The policy's layers as they were built.
    layers: Layers = field(default_factory=dict)
    #: The ``stamp`` of the folder in which its last agent left it.
    left: Any = None
    #: Where the last log that was added broke off inside an episode, and the stages' state there.
    open_log: Any = None
    #: Whether the next reset is the one after a checkpoint.
    resumes: bool = False
    #: What the logger was made from, and the step at which an episode last ended or the logger last wrote.
    logger_options: Any = None
    last_logged: int = 0
    #: What ``get_env`` gives to the callbacks of ``learn_offline``.
    absent_env: VecEnv | None = None

    #: The race of horizons and the trial of ``keep_best``, from the start of their run until they are over.
    race: Race | None = None
    selection: Selection | None = None
    has_raced: bool = False
    #: What the last ``learn`` chose, for the user.
    notes: list[str] = field(default_factory=list)
    #: What the last trial showed, and the ``fingerprint`` of the policy that it chose.
    trial: Trial | None = None
    tried: int = 0
    imitation: Imitation = field(default_factory=Imitation)

    #: The replay buffer or, for one of SB3's, what stands for it.
    replay: Any = None
    # These are built when they are first needed, and again after what they were given has been replaced.
    behaviour: Behaviour | None = None
    collector: Collector | None = None
    updater: Updater | None = None
    inference: Inference | None = None
    in_place: InPlace | None = None

    def drop_engines(self) -> None:
        self.behaviour = self.updater = self.inference = self.in_place = None

    def refuse_if_live(self, action: str) -> None:
        if self.is_live:
            raise ValueError(
                f"{action} has to wait while the model is live; leave the block of live(), or close() its agent"
            )

    def trial_of(self, policy: AxiomPolicy) -> Trial | None:
        return self.trial if self.trial and self.tried == fingerprint(policy) else None

    def forget_weights(self) -> None:
        """The learner has been given others, so no copy of the old may take their place."""
        for contest in filter(None, (self.race, self.selection)):
            contest.forget_copies()

    def __getstate__(self) -> dict[str, Any]:
        engines = dict.fromkeys(["behaviour", "collector", "updater", "inference", "in_place"])  # They hold addresses.
        return vars(self) | engines | {"is_live": False, "learns_elsewhere": False}


class WeakCall:
    """``function(model, ...)``, for a part. The model holds its parts, so one that held the model would keep it alive."""

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self.model, self.function = weakref.ref(model), function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(self.model(), *arguments)


def method_of(model: Any, name: str) -> Callable[..., Any]:
    """One of our methods with a common word for its name. SB3 leaves that free, so a subclass may keep a value there."""
    found = getattr(model, name)
    return (
        found if isinstance(found, MethodType | FunctionType | partial) else getattr(type(model), name).__get__(model)
    )


class readable:
    """A property that gives way to an attribute of the same name."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function, self.__doc__ = function, function.__doc__

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        return self if model is None else self.function(model)


def alias(name: str) -> Any:
    """One of SB3's names on the model for a network of the policy. Assigning to it replaces that network."""

    def replace(model: Any, network: Any) -> None:
        if network is not getattr(model.policy, name):
            setattr(model.policy, name, network)

    return property(lambda model: getattr(model.policy, name), replace, doc=f"``policy.{name}``.")
