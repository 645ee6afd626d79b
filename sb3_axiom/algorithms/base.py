"""The base of every algorithm: its arguments, its construction, and the public calls that all of them share."""

import inspect
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv

from sb3_axiom import registry
from sb3_axiom.algorithms import arguments, construction, persistence, stock, summary
from sb3_axiom.algorithms.exploration import randomize
from sb3_axiom.algorithms.training import TrainingAlgorithm
from sb3_axiom.checks import check_names, keyword_defaults
from sb3_axiom.data import Transitions
from sb3_axiom.engines import EngineChoice
from sb3_axiom.envs.normalization import Statistics, reward_unit, statistics_of
from sb3_axiom.files import PathLike
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.spaces import MASK_KEY
from sb3_axiom.spaces.description import flatten

Self = TypeVar("Self", bound="AxiomAlgorithm")


class AxiomAlgorithm(TrainingAlgorithm):
    """What the algorithms share. Each takes these keywords, beside those of its SB3 counterpart.

    :param per: Prioritised replay (Schaul et al. 2016).
    :param per_alpha: The priority is ``(|δ| + per_eps + bonus) ** per_alpha``.
    :param per_beta: The importance weights' first exponent, which rises to 1.
    :param per_beta_steps: Over how many updates it rises; by default, over the run.
    :param per_eps: Keeps every priority above 0.
    :param demos: Demonstrations that are imitated and never overwritten: whatever ``Transitions.load`` takes.
    :param demo_fraction: Their least share of each batch.
    :param demo_priority_bonus: Added to their TD errors in the priority.
    :param pretrain_steps: Updates on them before the first step in the env.
    :param traps: What a trap step is: ``{"info": key}``, ``{"counters": keys}``, a plugin's rule, or
        ``f(obs, action, reward, next_obs, info) -> bool``. The next two read ``info["is_trap"]`` if it is None.
    :param trap_aware: Cap a trap's priority at the median of the ordinary ones.
    :param trap_penalty: Subtracted from a trap step's reward for training, in the environment's units.
    :param priority_rules: Further links in the chain of priorities, as ``PriorityRule`` objects or by name.
    :param info_keys: Numeric ``info`` fields to store with each transition, for those rules.
    :param normalize_obs: Standardise Box observations inside the model.
    :param reward_scale: The factor on rewards for training, or "auto" to bring them to a size of about 1.
    :param max_grad_norm: Clip the gradient to this norm.
    :param max_grad_value: Then clip each of its entries to this size.
    :param engine: "fused", "torch", or "auto" for the fused engine wherever it applies.
    :param mixed_precision: Run the networks under autocast, on the torch engine.
    """

    #: The family's policy, and the kind of action that it takes.
    default_policy: ClassVar[type[AxiomPolicy]]
    action_kind: ClassVar[str]
    #: What ``with_sb3_defaults`` fills in.
    sb3_defaults: ClassVar[dict[str, Any]] = {"per": False, "normalize_obs": False, "reward_scale": 1.0}

    #: The statistics of the VecNormalize it was saved under; ``vec_normalize_statistics()`` gives those in force.
    _saved_statistics: Statistics | None = None
    _named: Collection[str] = ()

    def __new__(cls: type[Self], *args: Any, **kwargs: Any) -> Self:
        # Some defaults follow other arguments, unless the caller has named them.
        model = super().__new__(cls)
        model._named = [*inspect.getfullargspec(cls.__init__).args[1 : 1 + len(args)], *kwargs]
        return model

    def __init__(
        self,
        policy: str | type[AxiomPolicy],
        env: GymEnv | str | None,
        *,
        per: bool = True,
        per_alpha: float = 0.6,
        per_beta: float = 0.4,
        per_beta_steps: int | None = None,
        per_eps: float = 1e-3,
        demos: Any = None,
        demo_fraction: float = 0.25,
        demo_priority_bonus: float = 0.3,
        pretrain_steps: int = 1000,
        traps: Any = None,
        trap_aware: bool = False,
        trap_penalty: float = 0.0,
        priority_rules: Sequence[Any] | None = None,
        info_keys: Sequence[str] | None = None,
        normalize_obs: bool = True,
        reward_scale: float | str = "auto",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        engine: str = "auto",
        mixed_precision: bool = False,
        _init_setup_model: bool = True,
        **common: Any,
    ) -> None:
        defaults = self.defaults()
        if misplaced := (common.keys() - defaults.keys()) & {"net_arch", *arguments.POLICY_CHECKS}:
            raise TypeError(f"{type(self).__name__} takes no argument {min(misplaced)!r}; it is a key of policy_kwargs")
        check_names(type(self).__name__, common, defaults)
        self.policy_name, policy_class = construction.resolve_policy(policy, self.default_policy)
        for name in ("policy_kwargs", "replay_buffer_kwargs"):
            arguments.CHECKS[name](name, common[name])
            common[name] = dict(common[name] or {})
        super().__init__(policy_class, None, support_multi_env=True, sde_support=False, **common)  # type: ignore[arg-type]
        self.per, self.per_alpha, self.per_eps = per, per_alpha, per_eps
        self.per_beta, self.per_beta_steps = per_beta, per_beta_steps
        self.demos, self.pretrain_steps = demos, pretrain_steps
        self.demo_fraction, self.demo_priority_bonus = demo_fraction, demo_priority_bonus
        self.traps, self.trap_aware, self.trap_penalty = traps, trap_aware, trap_penalty
        self.priority_rules, self.info_keys = priority_rules, info_keys
        self.normalize_obs, self.reward_scale = normalize_obs, reward_scale
        self.max_grad_norm, self.max_grad_value = max_grad_norm, max_grad_value
        self.engine, self.mixed_precision = engine, mixed_precision
        self.stats_window_size, self._logger = self._stats_window_size, Logger(None, [])

        changed = [name for name, value in defaults.items() if arguments.differs(vars(self).get(name, value), value)]
        given = {*self._named, *changed}
        vars(self).update({name: value for name, value in self._adapted_defaults(given).items() if name not in given})
        self._check_arguments(given)
        if env is not None:
            self._attach(self._wrap_env(env, self.verbose))
            assert self.env is not None
            self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        if _init_setup_model:
            if env is None:
                raise ValueError(f"{type(self).__name__} needs an env; for a model without one, use from_spaces")
            self._setup_model()

    # Construction

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Every optional argument of the constructor, with its default."""
        return keyword_defaults(cls, last=AxiomAlgorithm)

    @classmethod
    def check_arguments(cls, policy: str | type[AxiomPolicy], **kwargs: Any) -> None:
        """Raise the error that the constructor would, as far as that can be known without an env."""
        cls(policy, None, _init_setup_model=False, **kwargs)

    @classmethod
    def with_sb3_defaults(cls: type[Self], policy: str | type[AxiomPolicy], env: GymEnv | str, **kwargs: Any) -> Self:
        """A model with SB3's value for each argument that is not given, and our additions off unless they are named."""
        return cls(policy, env, **stock.sb3_arguments(cls, policy, kwargs))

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
        model.observation_space, model.action_space, model.n_envs = flatten(observation_space), action_space, 1
        model._setup_model()
        return model

    @classmethod
    def from_sb3(cls: type[Self], path: Any, env: GymEnv | str | None = None, **overrides: Any) -> Self:
        """A model that SB3 or sb3-contrib saved, as our class: its weights, optimiser, settings and counters."""
        return stock.from_sb3(cls, path, env, overrides)

    def _adapted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        """Defaults that depend on other arguments."""
        return {}

    def _check_arguments(self, given: Collection[str]) -> None:
        defaults = self.defaults()
        values = {name: getattr(self, name, default) for name, default in defaults.items()}
        arguments.check_arguments(values, defaults, given)
        assert issubclass(self.policy_class, AxiomPolicy)
        arguments.check_policy_kwargs(self.policy_class, self.policy_kwargs, values.get("noisy", False))
        self._make_rules()

    def _make_rules(self) -> dict[str, Any]:
        spec = {"info": "is_trap"} if self.traps is None and (self.trap_aware or self.trap_penalty) else self.traps
        return {
            "traps": None if spec is None else registry.trap_rule(spec),
            "priority_rules": [registry.priority_rule(rule) for rule in self.priority_rules or ()],
        }

    def _policy_arguments(self) -> dict[str, Any]:
        return {"normalize_obs": self.normalize_obs}

    def _setup_model(self) -> None:
        construction.check_spaces(self)
        self._setup_lr_schedule()
        if isinstance(self.train_freq, list):
            self.train_freq = tuple(self.train_freq)
        self._convert_train_freq()
        self._seed_generators(self.seed)
        self.set_random_seed(self.seed)
        self.policy = construction.make_policy(self)
        if self.reward_scale != "auto":
            self.policy.reward_scale.factor = float(self.reward_scale)
        if self.env is not None:
            self._get_stepper()
        self.replay_buffer = construction.make_buffer(self)
        if self.demos is not None:
            self._own_buffer("demos").set_demos(self._encoded(self.demos, "demos"))
            self._had_demos = self._scaling_is_due = True
        self._engines = EngineChoice(self)
        self._built_with = {name: vars(self)[name] for name in arguments.BUILT_IN if name in vars(self)}

    def _seed_generators(self, seed: int | None) -> None:
        # predict() has a generator of its own, so that calling it changes nothing in training.
        entropy = np.random.randint(2**31, size=4).tolist() if seed is None else seed
        self._rng, self._predict_rng = np.random.default_rng(entropy).spawn(2)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_generators(seed)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The number of envs may change, and a new ``VecNormalize`` gets the statistics of the last one."""
        statistics = self.vec_normalize_statistics()
        super().set_env(env, force_reset)
        self._saved_statistics = statistics
        persistence.restore_normalization(self)

    # Logged experience

    def add_transitions(self, data: Any) -> None:
        """Put logged steps into the replay buffer as ordinary experience: learned from, not imitated, not protected.

        :param data: Whatever ``Transitions.load`` takes.
        """
        self._own_buffer("add_transitions").add_steps(self._encoded(data, "add_transitions"))
        self._scaling_is_due = True

    def _encoded(self, source: Any, name: str) -> Any:
        if self._vec_normalize_env is not None and self._get_stepper().normalizer is None:
            raise ValueError(f"{name} needs VecNormalize to be outside every wrapper that changes the observation")
        logs, codec = Transitions.load(source), self.policy.observation_codec
        if codec.mask is None and isinstance(logs.observations, dict) and MASK_KEY in logs.observations:
            warnings.warn(
                f"{name} has action masks, which a model without them ignores; for from_spaces, take the observation "
                "space from wrap_env(env)",
                stacklevel=3,
            )
        return logs.encode(codec, self.policy.action_codec, name)

    # Using the model

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for one observation, or one for each of a batch, in the environment's own form.

        :param observation: Flat or nested, and under ``VecNormalize`` normalised, as in SB3.
        :param deterministic: Act greedily and without noise. Otherwise a discrete choice explores as in training.
        :param action_masks: True for each legal action, with branches end to end; or put it in the observation.
        """
        policy, codec = self.policy, self.policy.action_codec
        if deterministic or not codec.n_branches:
            return policy.predict(observation, state, episode_start, True, action_masks)
        arrays, is_batch = policy.check_observation(observation, action_masks)
        rows = policy.act(arrays, policy.noise_layout.for_acting(self._predict_rng))
        randomize(rows, self.exploration_rate, codec, arrays.get(MASK_KEY), self._predict_rng)
        self._perturb_parameters(rows, None, self._predict_rng)
        actions = codec.decode(rows)
        return actions if is_batch else codec.single(actions), state

    def _values(self, observation: Any, name: str) -> np.ndarray:
        """One of the policy's outputs, in the environment's reward units."""
        arrays, is_batch = self.policy.observation_codec.batch(observation, None, self.policy.action_codec.n_actions)
        self.policy.set_training_mode(False)
        with th.no_grad():
            values = self.policy.outputs(self.policy.to_tensors(arrays), name == "quantiles")[name].cpu().numpy()
        values = values * np.float32(reward_unit(self.vec_normalize_statistics()))
        return values if is_batch else values[0]

    def vec_normalize_statistics(self) -> Statistics | None:
        """The statistics of the env's ``VecNormalize`` or, failing that, those that were saved with the model."""
        return self._saved_statistics if self._vec_normalize_env is None else statistics_of(self._vec_normalize_env)

    def info(self) -> dict[str, Any]:
        """The algorithm, its switches and hyperparameters, spaces, parameter count, steps, episodes and versions."""
        return summary.summarize(self)

    # Files

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but atomic, and with the statistics of the env's ``VecNormalize``. Demonstrations are left out."""
        persistence.save(self, path, lambda file: BaseAlgorithm.save(self, file, exclude, include))

    @classmethod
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
        return persistence.load(cls, path, env, device, custom_objects, print_system_info, force_reset, overrides)

    def save_checkpoint(self, path: PathLike) -> None:
        """Save the whole learner in one file, atomically: what ``save`` does, the replay buffer and the generators."""
        persistence.save_checkpoint(self, path)

    @classmethod
    def load_checkpoint(
        cls: type[Self], path: PathLike, env: GymEnv | str | None = None, device: th.device | str = "auto"
    ) -> Self:
        """The learner as ``save_checkpoint`` found it. Go on with ``learn(remaining, reset_num_timesteps=False)``."""
        return persistence.load_checkpoint(cls, path, env, device)

    def save_replay_buffer(self, path: Any) -> None:
        """As in SB3, but atomic. Demonstrations and priorities are part of it."""
        persistence.save_replay_buffer(self, path)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Take over a saved buffer's contents, ours or SB3's. The settings stay this model's."""
        if isinstance(self.replay_buffer, AxiomReplayBuffer):
            persistence.load_replay_buffer(self, self.replay_buffer, path)
        else:
            super().load_replay_buffer(path, truncate_last_traj)
        self._scaling_is_due = True

    def _excluded_save_params(self) -> list[str]:
        rebuilt = [
            "_engines",
            "_built_with",
            "_stepper",
            "_is_learning",
            "_rng",
            "_predict_rng",
            "_named",
            "lr_schedule",
        ]
        return [*super()._excluded_save_params(), *rebuilt, "demos", *(["policy_class"] if self.policy_name else [])]
