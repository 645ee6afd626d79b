"""One of SB3's replay buffers, or a subclass of one, behind the calls that the learner makes of our own."""

import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_axiom.native.calls import Step
from sb3_axiom.replay import AxiomReplayBuffer, Drawn
from sb3_axiom.replay.hindsight import HindsightBuffer
from sb3_axiom.replay.overrides import take_samples
from sb3_axiom.replay.sampler import FACTOR, GAMMA
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec

#: How many transitions stand for the new ones when the scaling is measured.
N_MEASURED = 256


def relabels(cls: Any) -> bool:
    """Whether a ``replay_buffer_class`` is one for hindsight."""
    return isinstance(cls, type) and issubclass(cls, HerReplayBuffer | HindsightBuffer)


def is_stock_class(cls: Any, options: Mapping[str, Any]) -> bool:
    """Whether a ``replay_buffer_class`` is used as it is, behind a ``StockReplay``."""
    return isinstance(cls, type) and own_class(cls, options) is None


def own_class(cls: Any, options: Mapping[str, Any]) -> type[AxiomReplayBuffer] | None:
    """The class of ours that serves for a ``replay_buffer_class`` with its keywords, if one does."""
    if cls is HerReplayBuffer and not options.get("copy_info_dict"):
        return HindsightBuffer
    return AxiomReplayBuffer if cls is None else cls if issubclass(cls, AxiomReplayBuffer) else None


class StockReplay:
    """It holds no state of its own. Its batches are evenly weighted, with no demonstrations."""

    has_trap_rule = has_raw_rewards = False
    n_steps, trap_penalty, info_keys, reward_terms = 1, 0.0, (), ()

    def __init__(
        self, buffer: ReplayBuffer, observations: ObservationCodec, actions: ActionCodec, gamma: float
    ) -> None:
        self.buffer, self.observation_codec, self.action_codec, self.gamma = buffer, observations, actions, gamma
        if actions.is_whole.any():  # SB3 would store the actions, which are scaled to [-1, 1], in the space's integers.
            buffer.actions = buffer.actions.astype(np.float32, copy=False)

    @staticmethod
    def options(cls: type[ReplayBuffer], actions: ActionCodec, env: VecEnv | None) -> dict[str, Any]:
        """What a class of SB3's needs, beside the arguments that all buffers take."""
        if actions.is_nested:
            raise ValueError(f"{cls.__name__} cannot store Tuple or Dict actions; leave replay_buffer_class out")
        return {"env": env} if issubclass(cls, HerReplayBuffer) else {}

    def own(self, feature: str) -> Any:
        raise ValueError(f"{feature} needs our own replay buffer; leave replay_buffer_class out")

    def check_memory(self) -> None:
        """SB3's constructor has warned, if need be."""

    def follow(self, env: VecEnv) -> None:
        buffer = self.buffer
        if env.num_envs != buffer.n_envs:
            raise ValueError(f"{type(buffer).__name__} was made for {buffer.n_envs} envs, and this has {env.num_envs}")
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = env

    def add(self, obs: Any, next_obs: Any, *rest: Any) -> None:
        if isinstance(obs, dict):  # SB3's Dict buffer reshapes the entries that it is given.
            obs, next_obs = dict(obs), dict(next_obs)
        self.buffer.add(obs, next_obs, *rest)

    def cut(self) -> None:
        buffer = self.buffer
        if isinstance(buffer, HerReplayBuffer):
            buffer.truncate_last_trajectory()
        elif buffer.size():  # As a time limit, which is how SB3's buffers know a cut.
            buffer.timeouts[buffer.pos - 1] += 1 - buffer.dones[buffer.pos - 1]
            buffer.dones[buffer.pos - 1] = 1

    @property
    def layout(self) -> Any:
        return self.buffer

    def aim(self, drawn: Drawn, beta: float, env: VecNormalize | None, factor: float) -> None:
        drawn.settings[[GAMMA, FACTOR]] = self.gamma, factor

    def drawing(self, drawn: Drawn, rng: Any, env: VecNormalize | None) -> list[Step]:
        return [partial(self._fill, drawn, env)]

    def _fill(self, drawn: Drawn, env: VecNormalize | None) -> None:
        take_samples(drawn, self.buffer.sample(drawn.size, env=env), self.observation_codec)

    def prioritising(self, rows: Any, td_errors: np.ndarray) -> list[Step]:
        return []

    def unmeasured(self, everything: bool, env: VecNormalize | None) -> Iterator[tuple[Arrays, np.ndarray]]:
        samples, codec = self.buffer.sample(N_MEASURED, env=env), self.observation_codec
        leaves: Any = codec.to_arrays(samples.observations)
        observations = {x.name: leaves[x.name].cpu().numpy().reshape(N_MEASURED, *x.shape) for x in codec.leaves}
        yield observations, samples.rewards.cpu().numpy().ravel()

    def recent_reward(self, n: int) -> float | None:
        """The mean reward of the newest ``n`` transitions. None if there are none."""
        buffer = self.buffer
        rewards, count = buffer.rewards.reshape(-1), min(n, buffer.size() * buffer.n_envs)
        newest = rewards.take(buffer.pos * buffer.n_envs - 1 - np.arange(count), mode="wrap")
        return float(newest.mean(dtype=np.float64)) if len(newest) else None

    def logged(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> np.ndarray:
        """SB3 offers a buffer only as its pickle."""
        return np.frombuffer(pickle.dumps(self.buffer), np.uint8)

    def load_state_dict(self, state: Any) -> None:
        kept = {name: value for name, value in vars(self.buffer).items() if name in ("device", "env")}
        vars(self.buffer).update(vars(pickle.loads(state.tobytes())) | kept)
