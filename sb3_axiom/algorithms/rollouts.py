"""Acting, storing and the schedules: SB3's rollout loop, without its overhead and with its loose ends tied."""

import time
from collections import deque
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import check_for_correct_spaces, configure_logger
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.her import HerReplayBuffer

from sb3_axiom.algorithms.exploration import randomize
from sb3_axiom.engines import Engine
from sb3_axiom.envs.checked import CheckedEnv
from sb3_axiom.envs.pipeline import describe_pipeline
from sb3_axiom.envs.vec import as_vec_env
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.spaces import MASK_KEY


class RolloutAlgorithm(OffPolicyAlgorithm):
    """The part of ``AxiomAlgorithm`` that deals with the environment."""

    policy: AxiomPolicy
    stats_window_size: int
    _rng: np.random.Generator
    _stepper: CheckedEnv | None = None

    #: The chance of a random action.
    exploration_rate = 0.0
    #: The wrappers of the env it was last given; see ``describe_pipeline``.
    env_pipeline: dict[str, Any] | None = None

    # EncodedSteps and episodes over every call of learn(), which SB3's counters are not.
    _lifetime_steps = 0
    _lifetime_episodes = 0
    #: The step at which ε and β reach the end of their run; 0 before the first run.
    _anneal_steps = 0
    _anneals_exploration = True
    #: The step at which the learning rate's schedule ends.
    _schedule_steps = 0
    #: The step from which ``learning_starts`` counts.
    _warmup_start = 0
    #: Set by ``load`` for a model that had been trained.
    _is_fine_tuning = False
    _keeps_final_exploration = False

    def _get_engine(self) -> Engine:
        raise NotImplementedError

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose, monitor_wrapper)

    def _attach(self, env: VecEnv) -> None:
        self.env, self.n_envs, self._stepper = env, env.num_envs, None
        self._vec_normalize_env, self.env_pipeline = unwrap_vec_normalize(env), describe_pipeline(env)

    def _get_stepper(self) -> CheckedEnv:
        if self.env is None:
            raise ValueError(
                "the model has no env: give one to load() or set_env(), or learn from logs with pretrain()"
            )
        if self._stepper is None or self._stepper.env is not self.env:
            self._stepper = CheckedEnv(self.env, self.policy.observation_codec)
        return self._stepper

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        env, buffer = self._wrap_env(env, self.verbose), self.replay_buffer
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        CheckedEnv(env, self.policy.observation_codec)  # Refuses a VecNormalize that would spoil the mask.
        if env.num_envs != self.n_envs and not isinstance(buffer, AxiomReplayBuffer):
            raise ValueError(f"{type(buffer).__name__} was made for {self.n_envs} envs, and this has {env.num_envs}")
        if force_reset or env.num_envs != self.n_envs:
            self._last_obs = None
        self._attach(env)
        if isinstance(buffer, AxiomReplayBuffer):
            buffer.n_envs = self.n_envs
        elif isinstance(buffer, HerReplayBuffer):
            buffer.env = env

    @property
    def _annealed(self) -> float:
        """How far ε and β have come through their run, from 0 to 1."""
        return min(self.num_timesteps / self._anneal_steps, 1.0) if self._anneal_steps else 0.0

    @property
    def _is_warming_up(self) -> bool:
        return self.num_timesteps <= self._warmup_start + self.learning_starts

    @property
    def _warms_up_at_random(self) -> bool:
        return not self._is_fine_tuning

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        stepper, buffer = self._get_stepper(), self.replay_buffer
        assert buffer is not None and isinstance(self.train_freq, TrainFreq)
        if self.n_envs > 1 and self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            raise ValueError(f"train_freq in episodes needs one env, and there are {self.n_envs}; count it in steps")
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = self._anneal_steps = self._schedule_steps = self._warmup_start = 0
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self.stats_window_size) for _ in range(2))
        if reset_num_timesteps or self._last_obs is None:
            self._reset_env(stepper, buffer)
        if not buffer.size():
            self._warmup_start = self.num_timesteps
        # A call that goes on with a run neither shortens its schedules nor, for ε and β, stretches them.
        end = self.num_timesteps + total_timesteps
        self._schedule_steps = max(self._schedule_steps, end)
        if not self._anneal_steps:
            self._anneal_steps, self._anneals_exploration = end, not self._keeps_final_exploration
        self._setup_action_noise()
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        self.start_time, self._num_timesteps_at_start, self._total_timesteps = time.time_ns(), self.num_timesteps, end
        self._update_schedules()
        return end, self._init_callback(callback, progress_bar)

    def _reset_env(self, stepper: CheckedEnv, buffer: ReplayBuffer) -> None:
        """Reset the env, so that no n-step window joins the episodes under way to the next ones."""
        if isinstance(buffer, AxiomReplayBuffer):
            buffer.cut()
        elif isinstance(buffer, HerReplayBuffer):
            buffer.truncate_last_trajectory()
        elif buffer.size():  # As a time limit, which is how SB3's buffers know a cut.
            buffer.timeouts[buffer.pos - 1] += 1 - buffer.dones[buffer.pos - 1]
            buffer.dones[buffer.pos - 1] = 1
        self._last_obs = stepper.reset(self.num_timesteps)
        self._last_original_obs = self._last_obs if stepper.normalizer is None else stepper.normalizer.old_obs
        self._last_episode_starts = np.ones(self.n_envs, bool)

    def _setup_action_noise(self) -> None:
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise) and noise.n_envs != self.n_envs:
            noise = noise.base_noise
        if isinstance(noise, ActionNoise):
            if self.n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
                noise = VectorizedActionNoise(noise, self.n_envs)
            noise.reset()
            self.action_noise = noise

    def _update_schedules(self) -> None:
        self._current_progress_remaining = max(1 - self.num_timesteps / max(self._schedule_steps, 1), 0.0)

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
        """As in SB3, with the same local names for callbacks. A step on which a callback stops training is kept."""
        stepper = self._get_stepper()
        num_collected_steps = num_collected_episodes = 0
        in_steps, continue_training = train_freq.unit is TrainFrequencyUnit.STEP, True
        callback.on_rollout_start()
        while (
            continue_training and (num_collected_steps if in_steps else num_collected_episodes) < train_freq.frequency
        ):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = stepper.step(actions, self.num_timesteps + env.num_envs)
            self.num_timesteps += env.num_envs
            self._lifetime_steps += env.num_envs
            num_collected_steps += 1

            callback.update_locals(locals())
            continue_training = bool(callback.on_step())

            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_schedules()
            self._on_step()
            if any(dones.tolist()):
                num_collected_episodes += self._end_episodes(dones, infos, action_noise, log_interval)
        if continue_training:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _end_episodes(
        self, dones: np.ndarray, infos: list[dict[str, Any]], action_noise: Any, log_interval: int | None
    ) -> int:
        self._update_info_buffer(infos, dones)
        ended = np.flatnonzero(dones).tolist()
        for index in ended:
            self._episode_num += 1
            self._lifetime_episodes += 1
            if isinstance(action_noise, ActionNoise):
                action_noise.reset(**({"indices": [index]} if len(dones) > 1 else {}))
            if log_interval is not None and self._episode_num % log_interval == 0:
                self.dump_logs()
        return len(ended)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and the same encoded for the buffer."""
        policy, epsilon = self.policy, self.exploration_rate
        observations = policy.observation_codec.to_arrays(self._last_obs)
        if self.num_timesteps < self._warmup_start + learning_starts and self._warms_up_at_random:
            rows, epsilon = np.zeros((n_envs, policy.action_codec.width), np.float32), 1.0
        else:
            rows = self._get_engine().act(observations, policy.noise_layout.for_acting(self._rng))
        if epsilon or MASK_KEY in observations:
            randomize(rows, epsilon, policy.action_codec, observations.get(MASK_KEY), self._rng)
        self._perturb_parameters(rows, action_noise, self._rng)
        return policy.action_codec.decode(rows), rows

    def _perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        """Add exploration noise to the continuous part of encoded actions, in place."""

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        stepper, original = self._get_stepper(), new_obs
        if stepper.normalizer is None:
            self._last_original_obs = self._last_obs
        else:
            original, reward = stepper.normalizer.old_obs, stepper.normalizer.old_reward
        obs: Any = self._last_original_obs
        next_obs = stepper.next_observations(original, dones, infos)
        if isinstance(obs, dict) and not isinstance(replay_buffer, AxiomReplayBuffer):
            obs, next_obs = dict(obs), dict(next_obs)  # SB3's Dict buffer reshapes the entries that it is given.
        replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)
        self._last_obs, self._last_original_obs = new_obs, original
