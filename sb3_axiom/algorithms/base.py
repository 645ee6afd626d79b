"""The base of every algorithm: the arguments that all take, and SB3's calls, which drive the parts."""

import copy
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_axiom import checks, diagnosis
from sb3_axiom.algorithms import arguments, building, contests, defaults, fast_loop, live
from sb3_axiom.algorithms.looks import Looks
from sb3_axiom.checks import check_flag, check_integer, check_number, check_option, optional
from sb3_axiom.data import prepare
from sb3_axiom.envs.normalization import Statistics, hand_over, reward_unit, statistics_of
from sb3_axiom.envs.pipeline import describe_pipeline
from sb3_axiom.envs.vec import as_vec_env, fitted_env, with_rows
from sb3_axiom.files import PathLike
from sb3_axiom.learner import offline, runs, saving, summary
from sb3_axiom.learner.config import Schema, declared, differs, documentation, passed_on, takes_declared
from sb3_axiom.learner.imitation import Imitation
from sb3_axiom.learner.metrics import Metrics
from sb3_axiom.learner.parts import Parts, method_of, readable
from sb3_axiom.learner.phases import Loss, Phase
from sb3_axiom.learner.progress import DEFAULT_TIMESTEPS, FallingRate
from sb3_axiom.learner.race import Horizon
from sb3_axiom.learner.trial import Trial
from sb3_axiom.learner.updater import Settings, set_rate
from sb3_axiom.live.agent import LiveAgent
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.keywords import check_policy_kwargs
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import MASK_KEY, Codebook
from sb3_axiom.spaces.description import flatten, row_counts
from sb3_axiom.stock.defaults import sb3_arguments
from sb3_axiom.stock.from_sb3 import from_stock
from sb3_axiom.stock.to_sb3 import to_stock

Self = TypeVar("Self", bound="AxiomAlgorithm")

_FOR_SB3 = (
    *("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "train_freq", "gradient_steps"),
    *("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage", "n_steps", "stats_window_size"),
    *("tensorboard_log", "policy_kwargs", "seed", "device"),
)


_STEP = TrainFrequencyUnit.STEP
_limit = optional(partial(check_number, high=math.inf, above=True))
_fixed = partial(declared, changes="on load")


class AxiomAlgorithm(OffPolicyAlgorithm):
    """An algorithm names its ``default_policy`` and its ``action_kind``, declares its arguments, and lists its ``phases``.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of the algorithm's own policy.
    :param env: A Gymnasium env, its id, or a vector env.
    :param learning_rate: A number, or a function of the share of the run that remains.
    :param buffer_size: How many transitions the replay buffer holds, beside the demonstrations.
    :param learning_starts: How many random steps come before the first update.
    :param batch_size: The transitions in each update.
    :param tau: The share of the way that a target network moves towards its network.
    :param gamma: The discount factor. With "auto", ``learn`` races a few horizons and keeps the one that earns most.
    :param train_freq: Update after so many steps, or as in ``(5, "episode")``.
    :param gradient_steps: How many updates that is; -1 for one for each new transition.
    :param replay_buffer_class: ``HerReplayBuffer`` for hindsight, or a buffer of your own.
    :param replay_buffer_kwargs: Its keywords.
    :param optimize_memory_usage: For one of SB3's buffers. Ours stores each observation once anyway.
    :param n_steps: The length of n-step returns, or "auto" to find it in that race.
    :param stats_window_size: How many episodes the logged means are over.
    :param tensorboard_log: A folder for TensorBoard's logs.
    :param policy_kwargs: The network and its optimiser, such as ``net_arch``; see ``AxiomPolicy``.
    :param verbose: 1 prints the log, and the device and the engine that were chosen.
    :param seed: For the env, the weights and every draw.
    :param device: A torch device, or "auto" for the quicker of the CPU and the GPU at the size of the update.
    :param per: Prioritised experience replay (Schaul et al. 2016).
    :param per_alpha: The priority is ``(|δ| + per_eps + bonus) ** per_alpha``.
    :param per_beta: The importance weights' first exponent, which rises to 1.
    :param per_beta_steps: Over how many updates it rises; by default, over the run.
    :param per_eps: Keeps every priority above 0.
    :param demos: Demonstrations that are imitated and never overwritten: whatever ``Transitions.load`` takes.
    :param demo_fraction: Their least share of each batch.
    :param demo_priority_bonus: Added to their TD errors in the priority.
    :param pretrain_steps: Updates on them before the first step in the env.
    :param fade_imitation: Stop imitating them once the agent's own episodes match them, or it does better without.
    :param traps: What a trap step is: ``{"info": key}``, ``{"counters": keys}``, a plugin's rule, or
        ``f(obs, action, reward, next_obs, info) -> bool``. The next two read ``info["is_trap"]`` if it is None.
    :param trap_aware: Cap a trap's priority at the median of the ordinary ones.
    :param trap_penalty: Subtracted from a trap step's reward for training, in the environment's units.
    :param priority_rules: Further links in the chain of priorities, as ``PriorityRule`` objects or by name.
    :param info_keys: Numeric ``info`` fields to store with each transition, for those rules.
    :param limits: The most that costs in ``info`` may come to on average: ``{"cost": 5}`` in an episode, or
        ``{"cost": {"per_step": 0.05}}``. ``learn`` then ends with a trial, as under ``keep_best``.
    :param constraints: What is legal, as ``ActionConstraint`` objects or by name.
    :param reward_terms: Priced amounts that come off the reward, as ``RewardTerm`` objects or by name.
    :param observation_stages: Add features with a state to the observation, as ``ObservationStage`` objects or by name.
    :param memory: The policy also sees a summary of its past observations and actions, for an env with hidden state. A
        number says how many steps back that must reach, and ``{"keys": [...]}`` which parts of a Dict it holds.
    :param max_change: The most that a continuous action moves in a step, in the env's units: a number, or one for each entry.
    :param max_rows: The most rows that a ``Sequence`` observation has in training. ``predict`` takes any number.
    :param normalize_obs: Standardise Box observations inside the model.
    :param reward_scale: The factor on rewards for training, or "auto" to bring them to a size of about 1.
    :param max_grad_norm: Clip the gradient to this norm.
    :param max_grad_value: Then clip each of its entries to this size.
    :param keep_best: Spend the last quarter of ``learn`` on trying recent policies, and end on the best; see ``trial``.
    :param engine: "fused", "torch", or "auto" for the fused engine wherever it applies.
    :param mixed_precision: Run the networks under autocast, on the torch engine.
    """

    learning_rate = declared(checks.unless(callable, checks.size), then=lambda x: x._setup_lr_schedule())
    buffer_size: int = _fixed(arguments.check_buffer_size)
    learning_starts: int = declared(checks.count)
    batch_size: int = declared(checks.positive_count)
    tau: float = declared(checks.share)
    gamma: float = declared(checks.share)
    train_freq: Any = declared(arguments.check_train_freq, then=lambda x: x._convert_train_freq())
    gradient_steps: int = declared(partial(check_integer, low=-1))
    replay_buffer_class: Any = _fixed(optional(checks.subclass_of(ReplayBuffer)))
    replay_buffer_kwargs: dict[str, Any] = _fixed(checks.mapping)
    optimize_memory_usage: bool = _fixed(check_flag)
    n_steps: int = declared(checks.positive_count, then=arguments.take_up_n_steps)
    stats_window_size: int = declared(checks.positive_count, then=lambda x: x._resize_statistics())
    tensorboard_log: str | None = declared()
    policy_kwargs: dict[str, Any] = declared(checks.mapping, changes="never")
    verbose: int = declared()
    seed: int | None = declared(optional(checks.count), then=lambda x: x.set_random_seed(x.seed))
    device: Any = _fixed()
    per: bool = _fixed(check_flag)
    per_alpha: float = _fixed(checks.share, needs="per")
    per_beta: float = declared(checks.share, needs="per")
    per_beta_steps: int | None = declared(optional(checks.positive_count), needs="per")
    per_eps: float = _fixed(checks.positive_size, needs="per")
    demos: Any = _fixed()
    demo_fraction: float = _fixed(checks.share, needs="demos")
    demo_priority_bonus: float = _fixed(checks.size, needs=("per", "demos"))
    pretrain_steps: int = declared(
        checks.count, needs="demos", then=lambda x: setattr(x._axiom.progress, "is_pretrained", False)
    )
    fade_imitation: bool = declared(check_flag)
    traps: Any = _fixed()
    trap_aware: bool = _fixed(check_flag, needs="per")
    trap_penalty: float = declared(checks.size)
    priority_rules: Sequence[Any] | None = _fixed(checks.listing, needs="per")
    info_keys: Sequence[str] | None = _fixed(checks.listing, needs="priority_rules")
    limits: Mapping[str, Any] | None = _fixed(checks.mapping)
    constraints: Sequence[Any] | None = declared(checks.listing, then=building.replace_constraints)
    reward_terms: Sequence[Any] | None = _fixed(checks.listing)
    observation_stages: Sequence[Any] | None = _fixed(checks.listing)
    memory: bool | int | Mapping[str, Any] = declared(arguments.check_memory, changes="never")
    max_change: float | Sequence[float] | None = declared(
        optional(arguments.check_max_change), then=building.replace_constraints
    )
    max_rows: int | None = _fixed(optional(checks.positive_count))
    normalize_obs: bool = declared(check_flag, changes="never")
    reward_scale: float | str = declared(
        checks.unless(checks.is_auto, checks.positive_size), then=arguments.take_up_reward_scale
    )
    max_grad_norm: float | None = declared(_limit)
    max_grad_value: float | None = declared(_limit)
    keep_best: bool = declared(check_flag)
    engine: str = declared(
        partial(check_option, options=("auto", "fused", "torch")), then=lambda x: x._axiom.drop_engines()
    )
    mixed_precision: bool = declared(check_flag, then=lambda x: x._axiom.drop_engines())

    default_policy: ClassVar[type[AxiomPolicy]]
    #: "discrete", "continuous" or "hybrid", or several of these.
    action_kind: ClassVar[str | tuple[str, ...]]
    #: The pairs of ``gamma`` and ``n_steps`` that "auto" chooses from. The first holds until another has beaten it.
    horizons: ClassVar[Sequence[Horizon]] = ((0.99, 1), (0.9, 1))
    #: SB3's name for the logged loss of the phase called "critic".
    loss_name: ClassVar[str] = "critic_loss"
    #: Numeric ``info`` fields that the losses read, as ``batch.extras[key]``.
    extra_keys: Sequence[str] = ()
    #: The chance of a random action.
    exploration_rate = 0.0
    #: An argument of the Q-learners alone.
    choose_from: str | None = None
    policy: AxiomPolicy

    _axiom: Parts
    _schema: ClassVar[Schema]
    #: The name of the first class to give it its networks: one of ours that it extends, or else a plugin's own.
    _family: ClassVar[str] = ""
    #: Whether it stands in for a class of SB3's, as those of ``sb3_axiom.compat`` do.
    _follows_sb3: ClassVar[bool] = False

    def __init_subclass__(cls, is_abstract: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._schema = Schema(cls, AxiomAlgorithm)
        if not is_abstract:
            cls._family = cls._family or cls.__name__
            cls.__doc__ = documentation(cls, ["policy", "env", *cls._schema.defaults])

    def __new__(cls: type[Self], *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        named = {*cls._schema.positional[: len(args)], *kwargs}
        vars(model)["_axiom"] = Parts(named, metrics=Metrics(cls.loss_name))
        return model

    @takes_declared
    def __init__(
        self,
        policy: str | type[AxiomPolicy],
        env: GymEnv | str | None,
        *,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 100_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float | str = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | str = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        per: bool = True,
        per_alpha: float = 0.6,
        per_beta: float = 0.4,
        per_beta_steps: int | None = None,
        per_eps: float = 1e-3,
        demos: Any = None,
        demo_fraction: float = 0.25,
        demo_priority_bonus: float = 0.3,
        pretrain_steps: int = 1000,
        fade_imitation: bool = True,
        traps: Any = None,
        trap_aware: bool = False,
        trap_penalty: float = 0.0,
        priority_rules: Sequence[Any] | None = None,
        info_keys: Sequence[str] | None = None,
        limits: Mapping[str, Any] | None = None,
        constraints: Sequence[Any] | None = None,
        reward_terms: Sequence[Any] | None = None,
        observation_stages: Sequence[Any] | None = None,
        memory: bool | int | Mapping[str, Any] = False,
        max_change: float | Sequence[float] | None = None,
        max_rows: int | None = None,
        normalize_obs: bool = True,
        reward_scale: float | str = "auto",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        keep_best: bool = False,
        engine: str = "auto",
        mixed_precision: bool = False,
    ) -> None:
        values, parts, schema = passed_on(locals()), self._axiom, self._schema
        values = {name: vars(self).get(name, schema.defaults[name]) for name in schema.arguments} | values
        del values["policy"], values["env"], values["_init_setup_model"]
        for name in ("policy_kwargs", "replay_buffer_kwargs"):
            checks.mapping(name, values[name])
            values[name] = dict(values[name] or {})
        parts.policy_name, policy_class = building.policy_class(policy, self.default_policy)
        own = vars(self) | values
        given = parts.named | {name for name, value in schema.defaults.items() if differs(own.get(name, value), value)}
        given -= (automatic := {name for name in contests.HORIZON if checks.is_auto(values[name])})
        parts.named -= automatic
        values = defaults.resolve(values, given, parts.policy_name)

        for_sb3 = {name: values.pop(name) for name in _FOR_SB3}
        super().__init__(policy_class, None, support_multi_env=True, sde_support=False, **for_sb3)  # type: ignore[arg-type]
        for name, value in values.items():
            setattr(self, name, value)
        self.stats_window_size, self._logger, parts.picks_device = stats_window_size, Logger(None, []), device == "auto"
        self._check_arguments(given)
        if env is not None:
            env = self._vec_env(env)
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self._attach(env)
        if _init_setup_model:
            if env is None:
                raise ValueError(f"{type(self).__name__} needs an env; for a model without one, use from_spaces")
            saving.set_up(self)

    def __setattr__(self, name: str, value: Any) -> None:
        parts, schema = self._axiom, self._schema
        parts.n_assignments += 1
        if parts.is_built and name in schema.arguments:
            if parts.learns_elsewhere:
                parts.refuse_if_live(f"changing {name}")
            schema.assign(self, name, value)
            parts.named.add(name)
            return
        if parts.is_built and name not in vars(self):
            schema.warn_if_mistyped(self, name)
        super().__setattr__(name, value)
        if name == "policy":
            parts.drop_engines()
        if name == "env" or (name == "policy" and parts.collector and parts.collector.streams):
            parts.collector = None
        elif name == "replay_buffer" and "policy" in vars(self):
            building.connect_buffer(self)
        elif name == "exploration_schedule":
            parts.progress.keeps_final_exploration = False

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _axiom=copy.copy(attributes["_axiom"]))  # Its parts will call this very model.
        if hasattr(saved := self.replay_buffer, "state_of_rules"):  # A pickled buffer has lost the model's rules.
            self.replay_buffer = building.replay_buffer(self)
            self._axiom.replay.take_over(saved)

    def __del__(self) -> None:
        self._axiom.drop_engines()  # They watch the model's attributes, and would keep them until a garbage collection.

    # Other ways to make a model

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every optional argument of the constructor, with its default."""
        return cls._schema.defaults.copy()

    @classmethod
    def check_arguments(cls, policy: str | type[AxiomPolicy], **kwargs: Any) -> None:
        """Raise the error that the constructor would, as far as that can be known without an env."""
        cls(policy, None, _init_setup_model=False, **kwargs)

    @classmethod
    def with_sb3_defaults(cls: type[Self], policy: str | type[AxiomPolicy], env: GymEnv | str, **kwargs: Any) -> Self:
        """A model with SB3's value for each argument that is not given, and our additions off unless they are named."""
        return cls(policy, env, **sb3_arguments(cls._family, cls.action_kind == "discrete", policy, kwargs))

    @classmethod
    def from_sb3(
        cls: type[Self],
        path: Any,
        env: GymEnv | str | None = None,
        custom_objects: dict[str, Any] | None = None,
        **overrides: Any,
    ) -> Self:
        """A model that SB3 or sb3-contrib saved, as our class: its weights, optimiser, settings and counters.

        :param custom_objects: As in SB3's ``load``: values to take in place of saved ones, which are then not unpickled.
        """
        return from_stock(cls, path, env, custom_objects or {}, overrides)

    @classmethod
    def from_spaces(
        cls: type[Self],
        policy: str | type[AxiomPolicy],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        **kwargs: Any,
    ) -> Self:
        """A model with no env, to learn from logs. For masks, give the observation space a key ``action_mask``."""
        model = cls(policy, None, _init_setup_model=False, **kwargs)
        n_rows = row_counts(observation_space, action_space, model.choose_from, model.max_rows)
        model.observation_space, model.action_space = flatten(observation_space, n_rows=n_rows), action_space
        model.n_envs = 1
        saving.set_up(model)
        return model

    @classmethod
    def from_logs(
        cls: type[Self],
        policy: str | type[AxiomPolicy],
        log: Any,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        **kwargs: Any,
    ) -> Self:
        """A model that holds a log, for offline RL with ``learn_offline``. Its spaces, columns and labels are the log's.

        Unless they are given, ``n_steps`` is 1, ``per`` and ``noisy`` are off, ``support`` is 0.1, and the replay buffer
        is large enough for the log.

        :param log: Whatever ``Transitions.load`` takes.
        :param observation_space: Takes the place of the one that the log shows.
        :param action_space: Likewise. A log shows only the actions, and the range, that were used.
        """
        if (kwargs.get("choose_from") or kwargs.get("max_rows")) and None in (observation_space, action_space):
            raise ValueError(
                "a log does not show which rows of a set are padding; give from_logs both of the env's spaces"
            )
        log, observation_space, action_space = prepare(log, observation_space, action_space)
        declarations = cls._schema.arguments
        # A setting that needs a switch, as per_alpha does, leaves that switch as the class has it.
        needed = {switch for name in kwargs.keys() & declarations for switch in declarations[name].needs}
        usual = {name: x for name, x in defaults.FOR_LOGS.items() if name in declarations and name not in needed}
        usual["buffer_size"] = max(len(log), cls.defaults()["buffer_size"])
        cloning = {name: kwargs.pop(name) for name in kwargs.keys() & declarations.keys() & {"bc_weight"}}
        model = cls.from_spaces(policy, observation_space, action_space, **usual | kwargs)
        model._axiom.progress.is_offline, model._axiom.codebook = True, log.codebook
        for name, value in cloning.items():  # Only now is there something to clone.
            setattr(model, name, value)
        model.add_transitions(log)
        return model

    def to_sb3(self) -> BaseAlgorithm:
        """A model of SB3's own class that acts the same, with the weights, the settings and the env, but not the buffer.

        Where SB3 has no such network, the error names the switch.
        """
        return to_stock(self)

    # What an algorithm supplies

    def phases(self) -> Sequence[Phase]:
        """The gradient steps of one update, in their order."""
        raise NotImplementedError

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``[batch, quantiles]``, or ``[batch, 1]``: what the values of the batch's actions are trained towards."""
        raise NotImplementedError

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        """The loss of the values against that target, with the TD errors."""
        raise NotImplementedError

    def actor_loss(self, batch: Batch) -> Loss:
        """The loss of the actor, where there is one."""
        raise NotImplementedError

    def noise(self) -> Mapping[str, int]:
        """Standard normal draws for the losses, as ``batch.noise[name]``: how many for each sample, by name."""
        return {}

    def acting_noise(self) -> Mapping[str, int]:
        """Standard normal draws for ``explore``, as its ``noise[name]``: how many for each env, by name."""
        return {}

    def explore(self, observations: Tensors, noise: Tensors) -> th.Tensor:
        """The encoded actions that training takes, before ε and ``perturb_parameters``. It is recorded, as a loss is."""
        return self.policy.act(observations, deterministic=False)

    def perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        """Add exploration noise to the continuous part of encoded actions, in place."""

    def validate(self) -> None:
        """Refuse arguments that contradict each other. It runs at construction, on loading and at each assignment."""

    # What it may use

    def critic_phase(self, batch: Batch) -> Loss:
        """A phase's loss: ``critic_loss``, against ``compute_target`` with no gradient and the networks in eval mode."""
        self.policy.set_training_mode(False)
        with th.no_grad():
            if self.policy.constraints.computes_mask:
                batch = batch._replace(observations=self.policy.constraints.masked(batch.observations))
            batch = batch._replace(next_observations=self._with_candidates(batch.next_observations))
            target = self.compute_target(batch)
        if target.shape != (shape := (len(batch.rewards), self.policy.n_quantiles)):
            raise ValueError(f"compute_target must return a tensor of shape {shape}, not {tuple(target.shape)}")
        self.policy.set_training_mode(True)
        return self.critic_loss(batch, target)

    def _with_candidates(self, observations: Tensors) -> Tensors:
        """With what the constraints allow as their mask, which binds a ``compute_target`` that knows only of masks."""
        constraints = self.policy.constraints
        if not constraints.narrowing or getattr(self.compute_target, "keeps_constraints", False):
            return constraints.masked(observations)
        mask = constraints.candidates(observations, self._next_scores(constraints.masked(observations)))
        return observations if mask is None else {**constraints.masked(observations), MASK_KEY: mask}

    def _next_scores(self, observations: Tensors) -> th.Tensor:
        """``[batch, actions]``: what a target's choice maximises."""
        return self.policy.scores_in(self.policy.outputs(observations))

    def _phases(self) -> list[Phase]:
        return [
            *method_of(self, "phases")(),
            *(x for each in self.policy.constraints.members.values() for x in each.phases()),
        ]

    def move_targets(self) -> None:
        """Move the targets of the phases that have no ``target_every`` a share ``tau`` of the way."""
        building.updater(self).move_targets(self.tau)
        if self._axiom.race:
            self._axiom.race.moves += 1

    @readable
    def imitates(self) -> bool:
        """Whether the replay buffer holds demonstrations."""
        return getattr(vars(self).get("replay_buffer"), "demos", None) is not None

    # Setting up

    def _left_to_env(self) -> set[str]:
        return defaults.left_to_env(self)

    def _check_arguments(self, given: Collection[str]) -> None:
        """:param given: The arguments that have just been set, and so must have an effect."""
        automatic = contests.fill_in(self)
        self._schema.check(self, given)
        # A list could be changed without our knowing.
        for name in ("constraints", "reward_terms", "observation_stages"):
            vars(self)[name] = tuple(getattr(self, name) or ()) or None
        vars(self)["limits"] = copy.deepcopy(dict(self.limits or {})) or None
        method_of(self, "validate")()
        building.check_buffer_arguments(self)
        if not self._axiom.is_built:
            assert issubclass(self.policy_class, AxiomPolicy)
            check_policy_kwargs(self.policy_class, self.policy_kwargs, self._policy_arguments().get("noisy", False))
            building.check_named(self)
        contests.take_up(self, given, automatic)

    def _policy_arguments(self) -> dict[str, Any]:
        """Those of the policy's keywords that the algorithm sets."""
        return {"normalize_obs": self.normalize_obs}

    def _setup_model(self) -> None:
        parts = self._axiom
        parts.is_built = False
        building.take_up_sets(self)
        building.check_spaces(self)
        self._setup_lr_schedule()
        self._convert_train_freq()
        self._seed_generators(self.seed)
        self.set_random_seed(self.seed)
        self.policy = building.policy(self)
        defaults.follow_network(self)
        parts.imitation = Imitation(self.device)
        self._create_aliases()
        if self.env is not None:
            building.check_env(self.env, self.policy)
        parts.progress.has_own_n_steps |= "n_steps" in parts.named
        self.replay_buffer = building.replay_buffer(self)
        if (
            self.env is not None or not parts.progress.lifetime_steps
        ):  # One loaded to predict may be from a larger machine.
            parts.replay.check_memory()
        if self.demos is not None:
            parts.replay.own("demos").set_demos(building.encoded(self, self.demos, "demos"))
            parts.progress.had_demos = parts.progress.scaling_is_due = True
            building.check_demos(self)
        building.updater(self)
        parts.is_built = True

    def _create_aliases(self) -> None:
        """SB3's hook. Its aliases, such as ``actor`` and ``q_net``, follow the policy here by themselves."""

    def _setup_lr_schedule(self) -> None:
        rate = self.learning_rate
        self.lr_schedule = rate if isinstance(rate, FallingRate) else FloatSchedule(rate)

    def _convert_train_freq(self) -> None:
        if isinstance(self.train_freq, list):
            self.train_freq = tuple(self.train_freq)
        super()._convert_train_freq()

    def _resize_statistics(self) -> None:
        size = self._stats_window_size = self.stats_window_size
        self.ep_info_buffer, self.ep_success_buffer = (
            deque(x or (), size) for x in (self.ep_info_buffer, self.ep_success_buffer)
        )

    def _seed_generators(self, seed: int | None) -> None:
        entropy = np.random.randint(2**31, size=4).tolist() if seed is None else seed
        for own, seeded in zip(
            (self._axiom.rng, self._axiom.predict_rng), np.random.default_rng(entropy).spawn(2), strict=True
        ):
            own.bit_generator.state = seeded.bit_generator.state  # In place, since the parts hold them.

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_generators(seed)

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose, monitor_wrapper)

    def _vec_env(self, env: GymEnv | str) -> VecEnv:
        return self._wrap_env(with_rows(env, self.choose_from, self.max_rows), self.verbose)

    def _attach(self, env: VecEnv) -> None:
        self.env, self.n_envs = env, env.num_envs
        self._vec_normalize_env, self._axiom.env_pipeline = unwrap_vec_normalize(env), describe_pipeline(env)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The number of envs may change, and a new ``VecNormalize`` gets the statistics of the last one."""
        self._axiom.refuse_if_live("set_env()")
        env, statistics = self._vec_env(env), self.vec_normalize_statistics()
        env = fitted_env(env, self.observation_space, self.action_space)
        building.check_env(env, self.policy)
        self._axiom.replay.follow(env)
        if force_reset or env.num_envs != self.n_envs:
            self._last_obs = None
        self._attach(env)
        self._axiom.saved_statistics = statistics
        hand_over(statistics, self._vec_normalize_env, self._n_updates > 0)

    def get_env(self) -> VecEnv | None:
        return self._axiom.absent_env if self.env is None else self.env

    # Learning in an env

    def learn(
        self: Self,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3, with 100,000 steps by default. After an error or Ctrl-C the model can be used, saved and trained."""
        check_number("total_timesteps", total_timesteps, high=1e18)
        is_empty, tb_log_name = not total_timesteps, tb_log_name or type(self).__name__
        with runs.online(self, callback) as started:
            looks = Looks(self)
            total_timesteps, callback = self._setup_learn(
                math.ceil(total_timesteps), callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            started(callback, locals(), globals())
            is_watched = not runs.is_no_callback(callback)
            while self.num_timesteps < total_timesteps:
                rollout = None if is_watched else fast_loop.run(self, _OUR_CALLS, total_timesteps, looks, log_interval)
                rollout = rollout or self.collect_rollouts(
                    self.env,  # type: ignore[arg-type]
                    train_freq=self.train_freq,
                    action_noise=self.action_noise,
                    callback=callback,
                    learning_starts=self.learning_starts,
                    replay_buffer=self.replay_buffer,  # type: ignore[arg-type]
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                if self._axiom.progress.lifetime_steps >= looks.next_step:
                    looks.take(self)
                count = runs.updates_due(self, rollout.episode_timesteps)
                if count and not (self._axiom.selection and contests.is_on_trial(self)):
                    with self.policy.shared.lock:
                        self.train(batch_size=self.batch_size, gradient_steps=count)
                        if self._axiom.race:
                            contests.advance_race(self, count)
            contests.end_trial(self, callback)
            callback.on_training_end()
        if not is_empty:
            runs.warn_of_idle_settings(self, contests.has_own_train(self))
            looks.finish(self)
        return self

    def _review(self) -> None:
        """Before a run, look at what may have been changed without our knowing."""
        self._axiom.refuse_if_live("learning in another way")
        self._check_arguments(())
        building.check_overrides(self.policy)
        building.check_demos(self)
        building.follow_action_space(self)
        self.policy.review_modes()
        for constraint in self.policy.constraints.members.values():
            constraint.start(self._axiom.is_learning, self.imitates, self._n_updates > 0)
        _ = self.active_engine

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        collector = building.collector(self)
        defaults.follow_run(self, total_timesteps)
        self._review()
        runs.plan(self, collector, total_timesteps, reset_num_timesteps)
        end = contests.plan(self, reset_num_timesteps)
        self._axiom.progress.plan(self.num_timesteps, end, isinstance(self.learning_rate, FallingRate))
        runs.configure_logger(self, tb_log_name, reset_num_timesteps)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        callback = self._init_callback(callback, progress_bar)
        if self.imitates and not self._axiom.progress.is_pretrained:
            self.pretrain(self.pretrain_steps)
        return self._total_timesteps, callback

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """As in SB3, with its local variables for callbacks. A step on which a callback stops training is kept."""
        if env is not self.env:
            self.set_env(env, force_reset=False)
        parts, attributes, n_envs = self._axiom, vars(self), env.num_envs
        num_collected_steps = num_collected_episodes = 0
        in_steps, continue_training = train_freq.unit is _STEP, True
        if is_watched := not runs.is_no_callback(callback):
            callback.on_rollout_start()
        while (num_collected_steps if in_steps else num_collected_episodes) < train_freq.frequency:
            if self.use_sde:
                runs.redraw_sde(self, num_collected_steps, n_envs)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, n_envs)
            step = self.num_timesteps + n_envs
            new_obs, rewards, dones, infos = (parts.collector or building.collector(self)).step(actions, step)
            attributes["num_timesteps"] = step
            parts.progress.lifetime_steps += n_envs
            num_collected_steps += 1
            if is_watched:
                callback.update_locals(locals())
                continue_training = bool(callback.on_step())
            outcome = new_obs, rewards, dones, infos
            num_collected_episodes += runs.take_in(
                self, replay_buffer, buffer_actions, outcome, action_noise, log_interval
            )
            if not continue_training:
                break
        if continue_training and is_watched:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        parts, is_warming_up = self._axiom, runs.acts_at_random(self, learning_starts)
        if parts.race or parts.selection:
            return contests.act(self, is_warming_up, action_noise)
        return self._act(is_warming_up, action_noise)

    def _act(self, is_warming_up: bool, action_noise: Any, is_greedy: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and as they are stored."""
        collector, last = self._axiom.collector or building.collector(self), self._last_obs
        return self._act_on(last, collector.seen(last), collector.streams, is_warming_up, action_noise, is_greedy)

    def _act_on(
        self,
        given: Any,
        observations: Any,
        streams: Any,
        is_warming_up: bool,
        action_noise: Any,
        is_greedy: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As ``_act``, for a batch as a VecEnv gives it, the same by leaf name with its features, and their state."""
        behaviour = self._axiom.behaviour or building.behaviour(self)
        predicts = getattr(self.predict, "__func__", None), getattr(self.policy.predict, "__func__", None)
        if is_warming_up or (predicts == _OUR_PREDICTS and not is_greedy):
            rows = behaviour.act(observations, self.exploration_rate, action_noise, not is_warming_up)
            actions = behaviour.decode(observations, rows)
        else:
            inference = self._axiom.inference or building.inference(self)
            if predicts == _OUR_PREDICTS:
                rows = inference.act_greedily(observations)
            else:
                state: Any = {"state": (streams.state,)} if streams else {}
                rows = inference.adopt(
                    observations, self.predict(given, deterministic=is_greedy, **state)[0], action_noise
                )
            actions = behaviour.constraints.decode(observations, rows, inference.in_units)
        # As in SB3, a Discrete action is stored from the very array that the env gets, and that a callback may edit.
        return actions, actions if behaviour.stores_actions_as_given else rows

    def _store_transition(
        self, replay_buffer: ReplayBuffer, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        parts, attributes = self._axiom, vars(self)
        collector = parts.collector or building.collector(self)
        runs.watch_rewards(self, reward)
        last = self._last_obs if collector.env.normalizer is None else self._last_original_obs
        into = None if replay_buffer is self.replay_buffer else replay_buffer
        original = collector.store(last, buffer_action, new_obs, reward, dones, infos, into)
        attributes["_last_obs"], attributes["_last_original_obs"] = new_obs, original
        if parts.race or parts.selection or parts.progress.had_demos:
            contests.record(self, reward, dones)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        progress, metrics, attributes = self._axiom.progress, self._axiom.metrics, self.__dict__
        end = progress.rate_end or 1
        attributes["_current_progress_remaining"] = 1 - num_timesteps / end if num_timesteps < end else 0.0
        if "exploration_fraction" in self._schema.arguments:
            rate = self.exploration_schedule(1 - progress.of_exploration(num_timesteps))  # type: ignore[attr-defined]
            attributes["exploration_rate"] = metrics.rates["rollout/exploration_rate"] = rate
            if not metrics.is_lazy:
                metrics.hand_over(self._logger)

    # Learning in a loop of the user's own

    def live(
        self,
        folder: PathLike | None = None,
        background: bool = True,
        steps: int = DEFAULT_TIMESTEPS,
        *,
        max_streams: int = 20_000,
        save_every: float = 30.0,
        log_interval: int | None = 4,
    ) -> LiveAgent:
        """An agent with ``act`` and ``observe``, for a ``with`` block, after which the model has all that it learned.

        :param folder: Keep a checkpoint, a journal of the steps since, and ``policy.onnx`` there. If it holds a run, the
            model takes that up.
        :param background: Learn in another process, which drops updates rather than hold the caller up. With False,
            ``observe`` makes the updates, and a seed repeats.
        :param steps: The span of the schedules, such as ε's and the learning rate's. The agent goes on past it.
        :param max_streams: How many streams may be under way. A further one replaces the one that was used longest ago.
        :param save_every: The seconds between two checkpoints.
        :param log_interval: Write the logger's figures after so many episodes, or after 1,000 steps in which none ends.
        """
        return live.start(self, folder, background, steps, max_streams, save_every, log_interval)

    # Updating

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Make ``gradient_steps`` updates, each on a new batch from the replay buffer."""
        self._update(gradient_steps, batch_size or self.batch_size)

    def _update(
        self, count: int, batch_size: int, after_each: Callable[[], None] | None = None, is_challenger: bool = False
    ) -> None:
        parts, metrics, end = self._axiom, self._axiom.metrics, self._n_updates + count
        updater = parts.updater or building.updater(self)
        updater.begin_round(self._n_updates, self.num_timesteps)
        while self._n_updates < end:
            settings = self._settings(batch_size, not is_challenger)
            with self.policy.shared.lock:
                try:  # Where Python has something to do after each update, they go one at a time.
                    updater.run(1 if after_each or self.per_beta_steps else end - self._n_updates, settings)
                finally:
                    vars(self)["_n_updates"] = metrics.n_updates
                if after_each:
                    after_each()
        metrics.has_news = True
        if not metrics.is_lazy:
            metrics.hand_over(self._logger)

    def _settings(self, batch_size: int, measures: bool = True) -> Settings:
        return Settings(
            batch_size, self.gamma, self.n_steps, self.tau, self._beta() if self.per else 1.0, self.trap_penalty,
            self.reward_scale, self.max_grad_norm, self.max_grad_value,
            self._vec_normalize_env and building.collector(self).normalizer, measures,
        )  # fmt: skip

    def _beta(self) -> float:
        """The exponent of the importance weights, now."""
        steps = self.per_beta_steps
        done = self._axiom.progress.of_beta(self.num_timesteps) if steps is None else min(self._n_updates / steps, 1.0)
        return self.per_beta + (1 - self.per_beta) * done

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        rate = self.lr_schedule(self._current_progress_remaining)  # SB3's asks again for each optimiser.
        (metrics := self._axiom.metrics).rates["train/learning_rate"] = rate
        if not metrics.is_lazy:
            metrics.hand_over(self._logger)
        set_rate(optimizers if isinstance(optimizers, list) else [optimizers], rate)

    @property
    def active_engine(self) -> str:
        """Which engine runs the update: "fused" or "torch". Python that cannot be recorded shows only once it has run."""
        (updater := building.updater(self)).prepare()
        updater.engine.review()
        return "torch" if updater.engine.obstacle else updater.engine.name

    # Learning from stored steps

    def add_transitions(self, data: Any) -> None:
        """Put logged steps into the replay buffer as ordinary experience: learned from, not imitated, not protected.

        If the last call's steps broke off inside an episode, and these begin where they led, that episode goes on.

        :param data: Whatever ``Transitions.load`` takes.
        """
        self._axiom.refuse_if_live("add_transitions()")
        building.add_log(self, data)

    def pretrain(self: Self, n_updates: int) -> Self:
        """Update from what the replay buffer holds, with no step in the env. The target's interval counts updates."""
        check_integer("n_updates", n_updates, 0)
        self._review()
        progress = self._axiom.progress
        if self.env is None:
            progress.offline_end = progress.offline_end or progress.offline_updates + n_updates
        self._update(n_updates, self.batch_size, self._on_offline_update)
        progress.is_pretrained = True
        if self.env is None:
            offline.doubt_values(self)
        return self

    def learn_offline(
        self: Self,
        n_updates: int,
        callback: MaybeCallback = None,
        progress_bar: bool = False,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
    ) -> Self:
        """As ``learn``, from what the replay buffer holds. ``num_timesteps``, and all that follows it, counts updates.

        Continuous parameters are cloned from every row, with ``bc_weight``.

        :param log_interval: Write the logger's figures after every so many updates.
        """
        check_integer("n_updates", n_updates, 0)
        optional(checks.positive_count)("log_interval", log_interval)
        with runs.from_log(self, callback, n_updates, reset_num_timesteps) as started:
            self._review()
            runs.configure_logger(self, tb_log_name or type(self).__name__, reset_num_timesteps)
            callbacks = self._init_callback(callback, progress_bar)
            started(
                callbacks, {"self": self, "total_timesteps": self._total_timesteps, "callback": callbacks}, globals()
            )
            offline.run_offline(self, callbacks if callback or progress_bar else None, log_interval)
            callbacks.on_training_end()
        offline.doubt_values(self)
        return self

    def _on_offline_update(self) -> None:
        """Takes the place of ``_on_step`` after an update of ``pretrain`` or ``learn_offline``."""
        self._axiom.progress.offline_updates += 1

    # The log

    @property
    def logger(self) -> Logger:
        self._axiom.metrics.hand_over(self._logger)
        return self._logger

    def dump_logs(self) -> None:
        for name, value in self._axiom.replay.logged().items():
            self.logger.record(f"replay/{name}", value)
        if self.per:
            self.logger.record("replay/beta", self._beta())
        if self._axiom.has_raced:
            self.logger.record("train/gamma", self.gamma)
            self.logger.record("train/n_steps", self.n_steps)
        if self.imitates and self.fade_imitation:
            self.logger.record("train/imitation", self._axiom.imitation.weight.item())
        super().dump_logs()

    # Using the model

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        *,
        applied: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for one observation, or one for each of a batch, in the environment's own form.

        :param observation: Flat or nested, and under ``VecNormalize`` normalised, as in SB3.
        :param state: With ``memory``, ``max_change`` or observation stages, what the last call returned; None at first.
        :param episode_start: With those, true for each observation that is the first of an episode.
        :param deterministic: Act greedily and without noise. Otherwise a discrete choice, or a policy that samples,
            explores as in training.
        :param action_masks: True for each legal action, with branches end to end; or put it in the observation.
        :param applied: What was really done at the step before, if that was not the policy's action. For a batch it has
            an action, or None, for each observation.
        """
        policy, codec, parts = self.policy, self.policy.action_codec, self._axiom
        observation = parts.codebook.centred(observation) if parts.codebook else observation
        is_greedy = deterministic or not (codec.n_branches or self.acting_noise())
        inference = parts.inference or building.inference(self)
        if getattr(policy.predict, "__func__", None) is not _OUR_PREDICTS[1]:  # It may take SB3's arguments alone.
            extras = {name: x for name, x in (("action_masks", action_masks), ("applied", applied)) if x is not None}
            chosen, following = policy.predict(observation, state, episode_start, deterministic, **extras)
            if is_greedy:
                return chosen, following
        else:
            chosen, following = None, state
        with policy.between_updates():
            policy.set_training_mode(False)
            arrays, is_batch, memory = policy.observe(
                observation, state, episode_start, action_masks, applied, inference.staged
            )
            if is_greedy:
                rows = inference.greedy(arrays)
            else:
                own = None if chosen is None else codec.encode(codec.split(chosen if is_batch else [chosen]))
                rows = inference.explore(arrays, self.exploration_rate, parts.predict_rng, own)
        return policy.answer(arrays, rows, is_batch, memory, following, inference.in_units)

    def _values(self, observation: Any, state: Any, name: str) -> np.ndarray:
        """One of the policy's outputs, in the environment's reward units."""
        policy, codebook, inference = self.policy, self._axiom.codebook, building.inference(self)
        observation = codebook.centred(observation) if codebook else observation
        arrays, is_batch = policy.seen(observation, state, inference.staged)
        with policy.between_updates():
            policy.set_training_mode(False)
            values = inference.output(arrays, name)
        values = values * np.float32(reward_unit(self.vec_normalize_statistics()))
        return values if is_batch else values[0]

    def diagnose(self) -> list[diagnosis.Finding]:
        """What is wrong with the run, by the steps in the replay buffer. The list is empty for a sound run.

        Each finding has a ``kind``, and a ``message`` with its evidence and what to change.
        """
        return diagnosis.diagnose(diagnosis.evidence_of(self))

    def info(self) -> dict[str, Any]:
        """The algorithm, its switches and hyperparameters, spaces, parameter count, steps, episodes and versions."""
        return summary.describe_model(self)

    @readable
    def trial(self) -> Trial | None:
        """How the policy that ``keep_best`` chose did on fresh episodes. None once the policy has changed."""
        return self._axiom.trial_of(self.policy)

    @readable
    def codebook(self) -> Codebook | None:
        """For a model that was made from a log: how that log's columns stand for its observations and actions."""
        return self._axiom.codebook

    def vec_normalize_statistics(self) -> Statistics | None:
        """The statistics of the env's ``VecNormalize`` or, failing that, those that were saved with the model."""
        normalizer = self._vec_normalize_env
        return self._axiom.saved_statistics if normalizer is None else statistics_of(normalizer)

    # Files. Each is written atomically, and may be written from another thread while the model learns.

    def _excluded_save_params(self) -> list[str]:
        made_again = ["_axiom", "demos", "lr_schedule", *(["policy_class"] if self._axiom.policy_name else [])]
        return [*super()._excluded_save_params(), *made_again]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *saving.optimizer_names(self)], []

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, and with the statistics of the env's ``VecNormalize``. Demonstrations are left out."""
        saving.save(self, path, exclude, include)

    @saving.makes_a_model
    def load(
        cls: type[Self],
        path: Any,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **overrides: Any,
    ) -> Self:
        """As in SB3, with ``overrides`` checked as the constructor checks its arguments.

        A following ``learn()`` fine-tunes: exploration stays at its final value unless an override sets its start, and
        the warm-up acts from the policy. With ``reset_num_timesteps=False`` it goes on with the saved run's schedules.
        """
        return saving.load(cls, path, env, device, custom_objects or {}, print_system_info, force_reset, overrides)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3. The dict or the zip may be that of a model of SB3's own."""
        saving.set_parameters(self, load_path_or_dict, exact_match)

    def save_checkpoint(self, path: PathLike) -> None:
        """Save the whole learner in one file: what ``save`` does, the replay buffer and the random generators."""
        saving.save(self, path, is_checkpoint=True)

    @saving.makes_a_model
    def load_checkpoint(
        cls: type[Self], path: PathLike, env: GymEnv | str | None = None, device: th.device | str = "auto"
    ) -> Self:
        """The learner as ``save_checkpoint`` found it. Go on with ``learn(remaining, reset_num_timesteps=False)``."""
        return saving.load_checkpoint(cls, path, env, device)

    def save_replay_buffer(self, path: Any) -> None:
        """As in SB3. Demonstrations and priorities are part of it."""
        saving.save_replay_buffer(self, path)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Take over a saved buffer's contents, ours or SB3's. The settings stay this model's."""
        if vars(self).get("replay_buffer") is None:
            self.replay_buffer = building.replay_buffer(self)
        saving.load_replay_buffer(self, path, truncate_last_traj)


# To tell an override by.
_OUR_PREDICTS = AxiomAlgorithm.predict, AxiomPolicy.predict
_OUR_CALLS = fast_loop.own_calls(AxiomAlgorithm)
