"""Learning from a log, with no environment."""

import warnings
from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_axiom.checks import check_integer
from sb3_axiom.data import prepare
from sb3_axiom.data.returns import return_bounds
from sb3_axiom.learner.saving import Saved
from sb3_axiom.learner.stretches import Absent, run_stretches
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.spaces.description import flatten

Self = TypeVar("Self", bound="FromLogs")

#: Values are doubted where this share of the log's states lies above the bound, by this share of the bound's size.
DOUBTFUL = 0.05


def report_error(callback: Any) -> None:
    """Call ``on_training_error`` of each callback that has one. SB3 tells them nothing when ``learn`` raises."""
    for inner in callback if isinstance(callback, list) else getattr(callback, "callbacks", ()):
        report_error(inner)
    if hasattr(callback, "on_training_error"):
        callback.on_training_error()


class FromLogs(Saved):
    """The calls of ``AxiomAlgorithm`` that need no env."""

    #: What ``from_logs`` fills in. A longer window would follow the log's later actions, and so give the log's own values.
    log_defaults: ClassVar[dict[str, Any]] = {"n_steps": 1, "per": False}

    #: What ``get_env`` gives to the callbacks of ``learn_offline``.
    _absent_env: VecEnv | None = None

    @abstractmethod
    def _review(self) -> None: ...

    @abstractmethod
    def _configure_logger(self, tb_log_name: str, is_new_run: bool) -> None: ...

    @classmethod
    def from_spaces(
        cls: type[Self],
        policy: str | type[AxiomPolicy],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        **kwargs: Any,
    ) -> Self:
        """A model with no env, to learn from logs. For masks, give the observation space a key ``action_mask``."""
        make: Any = cls
        model = make(policy, None, _init_setup_model=False, **kwargs)
        model.observation_space, model.action_space, model.n_envs = flatten(observation_space), action_space, 1
        model._setup_model()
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
        """A model that holds a log, for ``learn_offline``. Its spaces, column names and labels are the log's.

        Unless they are given, ``n_steps`` is 1, ``per`` and ``noisy`` are off, ``support`` is 0.1, and the replay buffer
        is large enough for the log.

        :param log: Whatever ``Transitions.load`` takes.
        :param observation_space: Takes the place of the one that the log shows.
        :param action_space: Likewise. A log shows only the actions, and the range, that were used.
        """
        log, observation_space, action_space = prepare(log, observation_space, action_space)
        # A setting that needs a switch, as per_alpha does, leaves that switch as the class has it.
        needed = {switch for name in kwargs.keys() & cls.arguments.keys() for switch in cls.arguments[name].needs}
        defaults = {name: value for name, value in cls.log_defaults.items() if name not in needed}
        defaults["buffer_size"] = max(len(log), cls.defaults()["buffer_size"])
        weight = kwargs.pop("bc_weight") if "bc_weight" in kwargs.keys() & cls.arguments.keys() else None
        model = cls.from_spaces(policy, observation_space, action_space, **(defaults | kwargs))
        model.progress.is_offline, model.codebook = True, log.codebook
        if weight is not None:  # Only now is there something to clone.
            model.bc_weight = weight  # type: ignore[attr-defined]
        model.add_transitions(log)
        return model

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
        if log_interval is not None:
            check_integer("log_interval", log_interval, 1)
        if self.replay.own("learn_offline").is_empty:
            raise ValueError(
                "this model holds no log, which save() leaves out; make it with from_logs(), call add_transitions(), or "
                "load a checkpoint"
            )
        progress = self.progress
        progress.is_offline = progress.is_pretrained = True
        self._review()
        if reset_num_timesteps:
            self.num_timesteps = 0
            progress.reset()
        self._total_timesteps = end = self.num_timesteps + n_updates
        progress.rate_end, progress.beta_end = max(progress.rate_end, end), progress.beta_end or end
        self._configure_logger(tb_log_name or type(self).__name__, reset_num_timesteps)
        try:
            self._absent_env = DummyVecEnv([lambda: Absent(self.observation_space, self.action_space)])
            callbacks = self._init_callback(callback, progress_bar)
            callbacks.on_training_start({"self": self, "total_timesteps": end, "callback": callbacks}, globals())
            run_stretches(self, callbacks if callback or progress_bar else None, log_interval)
            callbacks.on_training_end()
        except BaseException:
            report_error(callback)
            raise
        finally:
            del self._absent_env
            progress.is_fine_tuning = progress.keeps_final_exploration = self._n_updates > 0
        self._doubt_values()
        return self

    def get_env(self) -> VecEnv | None:
        return self._absent_env if self.env is None else self.env

    def _doubt_values(self) -> None:
        """Warn if the values of the greedy choices are more than the rewards could add up to."""
        buffer, policy = self.replay_buffer, self.policy
        if not (isinstance(buffer, AxiomReplayBuffer) and policy.action_codec.n_branches and self._n_updates):
            return
        if self._vec_normalize_env is not None:
            return
        logs = [x.storage.to_steps() for x in (buffer.experience, buffer.demos) if x and x.storage.size]
        rewards, terminated, ends = (
            np.concatenate([getattr(log, name) for log in logs]) for name in ("rewards", "terminated", "ends")
        )
        low, high = return_bounds(rewards, terminated, ends, self.gamma)
        log = max(logs, key=lambda log: len(log.rewards))
        rows = np.linspace(0, len(log.rewards) - 1, 512).astype(int)
        with th.no_grad():
            outputs = policy.outputs(policy.to_tensors({key: x[rows] for key, x in log.observations.items()}))
        if "q_values" not in outputs:
            return
        columns = outputs["choices"].cpu().numpy() + policy.action_codec.offsets[:-1]
        values = np.take_along_axis(outputs["q_values"].cpu().numpy(), columns, axis=1).sum(axis=1)
        # Values start near 0, and may not have fallen to a negative bound yet.
        if (value := np.quantile(values, 1 - DOUBTFUL)) > max(high, 0) + DOUBTFUL * max(abs(high), abs(low)):
            warnings.warn(
                f"the learned values reach {value:.4g}, and the log's rewards allow no more than {high:.4g}: the model "
                "prefers actions that the log lacks, and its values cannot be trusted; give support=0.1 or more, or use "
                "sb3_axiom.fit, and judge the policy with sb3_axiom.estimate",
                stacklevel=3,
            )
