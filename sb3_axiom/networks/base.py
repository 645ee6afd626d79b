"""What a policy and each of its networks can do alone, as in SB3: predict, and be saved."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import get_device

from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.native.arrays import as_tensor
from sb3_axiom.networks.constraints import Constraints
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import is_training_pass, submodule, training_pass
from sb3_axiom.networks.preprocessing import Preprocessor, Tensors
from sb3_axiom.networks.reward_scale import RewardScale
from sb3_axiom.networks.stages import Stages, Staging
from sb3_axiom.runtime.state import State
from sb3_axiom.spaces import MASK_KEY, ActionCodec, Arrays, ByLeaf, ObservationCodec

Self = TypeVar("Self", bound="Network")


class Lock(type(RLock())):  # type: ignore[misc]
    """A reentrant lock. A copy or a pickle of it is a new one."""

    def __reduce__(self) -> Any:
        return Lock, ()


@dataclass(eq=False)
class Shared:
    """What a policy shares with its networks. They do not hold the policy, so that a dropped one is freed at once."""

    observation_codec: ObservationCodec
    action_codec: ActionCodec
    constraints: Constraints
    reward_scale: RewardScale
    stages: Stages | None = None
    #: The policy's class, and the arguments that build it again.
    recipe: tuple[Any, dict[str, Any]] = (None, {})
    #: Held while the learner changes anything, and by other threads that must not see it half done.
    lock: Lock = field(default_factory=Lock)

    @property
    def env_codec(self) -> ObservationCodec:
        """The observation as the env gives it, before any stage."""
        return self.observation_codec if self.stages is None else self.stages.env_codec


class Predictor(BasePolicy):
    """SB3's ``predict``, for our observations, actions and constraints."""

    shared: Shared

    def observe(
        self,
        observation: Any,
        state: State | None,
        episode_start: Any,
        action_masks: Any,
        applied: Any = None,
        staging: Staging | None = None,
    ) -> tuple[Arrays, bool, np.ndarray | None]:
        """From the arguments of ``predict`` to a checked batch, with all that is legal as its mask.

        :return: That, whether a batch was given, and the stages' next state, which still lacks the action.
        """
        shared, codec, memory = self.shared, self.shared.env_codec, None
        arrays, is_batch = codec.batch(observation, action_masks, shared.action_codec.n_actions or None)
        codec.require_mask(arrays)
        if MASK_KEY in arrays:
            shared.action_codec.check_mask(arrays[MASK_KEY])
        if shared.stages is not None:
            arrays, memory = shared.stages.resume(arrays, state, episode_start, applied, is_batch, staging)
        if shared.constraints.binds_exploration:
            shared.constraints.check(arrays := shared.constraints.with_mask(arrays))
        return arrays, is_batch, memory

    def answer(
        self,
        observations: Arrays,
        rows: np.ndarray,
        is_batch: bool,
        memory: np.ndarray | None,
        state: State | None,
        in_units: Callable[..., np.ndarray] | None = None,
    ) -> tuple[Any, State | None]:
        """From encoded actions to what ``predict`` returns."""
        codec, stages = self.shared.action_codec, self.shared.stages
        actions = self.shared.constraints.decode(observations, rows, in_units)
        state = state if stages is None or memory is None else stages.set_action(memory, rows)
        return actions if is_batch else codec.single(actions), state

    def to_tensors(self, arrays: Arrays) -> Tensors:
        device = self.device
        return {key: as_tensor(values, device) for key, values in arrays.items()}

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        arrays, is_batch = self.seen(observation)
        return self.shared.observation_codec.from_arrays(self.to_tensors(arrays)), is_batch

    def seen(self, observation: Any, state: State | None = None, staging: Staging | None = None) -> tuple[Arrays, bool]:
        """A checked batch, with the stages' features. With no ``state``, it is an episode's first observation."""
        shared, stages = self.shared, self.shared.stages
        arrays, is_batch = shared.env_codec.batch(observation, None, shared.action_codec.n_actions or None, pads=False)
        n_rows = len(next(iter(arrays.values())))
        return arrays if stages is None else stages.resume(arrays, state, [state is None] * n_rows, run=staging)[
            0
        ], is_batch

    def act(self, observations: Tensors, deterministic: bool = True) -> th.Tensor:
        """``_predict`` as encoded actions, for observations by leaf name."""
        codec = self.shared.observation_codec
        actions = self._predict(
            codec.from_arrays(observations) if len(observations) == 1 else observations, deterministic
        )
        return actions.reshape(-1, self.shared.action_codec.width).float()

    def between_updates(self) -> Any:
        """For a ``with`` block that runs the networks in eval mode, while another thread may be training them."""
        return self.shared.lock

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
        """The greedy action, or SAC's sample. As in SB3, other exploration belongs to the algorithm's ``predict``."""
        with self.between_updates(), th.no_grad():
            self.set_training_mode(False)
            arrays, is_batch, memory = self.observe(observation, state, episode_start, action_masks, applied)
            rows = self.act(self.to_tensors(arrays), deterministic).cpu().numpy()
        return self.answer(arrays, rows, is_batch, memory, state)


class Network(Predictor):
    """A network that starts from raw observations, with SB3's ``features_extractor`` and ``extract_features``.

    A loss works in the scaled units of training, and gets those. Any other caller gets values in reward units.
    """

    preprocessor: Preprocessor = submodule()
    #: The policy's name for it.
    role: ClassVar[str]
    shared: Shared = None  # type: ignore[assignment]

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(None, None)  # The policy that takes it gives it the spaces.
        self.preprocessor, self.features_extractor = encoder.preprocessor, encoder.features_extractor
        self.features_dim = encoder.features_dim

    def __call__(self, observations: Any, *args: Any, **kwargs: Any) -> Any:
        """A loss gives observations by leaf name. Hooks and ``forward`` get them in SB3's form."""
        with self.units_for(observations):
            return super().__call__(self.as_in_sb3(observations), *args, **kwargs)

    def as_in_sb3(self, observations: Any) -> Any:
        """A plain observation's one tensor, or a Dict observation as it is."""
        is_by_leaf = isinstance(observations, dict) and self.shared is not None
        return self.shared.observation_codec.from_arrays(observations) if is_by_leaf else observations

    def units_for(self, observations: Any) -> Any:
        """For a ``with`` block. A loss that is called outside an update is known by its batch's form of observations."""
        is_sb3s = not isinstance(observations, dict) or (
            self.shared is not None and self.shared.observation_codec.is_dict
        )
        return nullcontext() if is_sb3s and not isinstance(observations, ByLeaf) else training_pass()

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor | None = None) -> th.Tensor:
        extractor: Any = self.features_extractor if features_extractor is None else features_extractor
        return extractor(self.preprocessor(obs))

    def in_units(self, values: th.Tensor) -> th.Tensor:
        """Scaled values, in the units that the caller works in."""
        return values if is_training_pass() or self.shared is None else values / self.shared.reward_scale.divisor

    def save(self, path: PathLike) -> None:
        """As in SB3, this is a pickle."""
        shared, (cls, arguments) = self.shared, self.shared.recipe
        state = shared.reward_scale.state_dict(prefix="reward_scale.") | shared.constraints.state_dict(
            prefix="constraints."
        )
        with atomic_write(path) as file:
            th.save({"class": cls, "data": arguments, "policy": state, "own": self.state_dict()}, file)

    @classmethod
    def load(cls: type[Self], path: PathLike, device: th.device | str = "auto") -> Self:
        saved = th.load(path, map_location="cpu", weights_only=False)
        policy = saved["class"].from_arguments(saved["data"])
        policy.load_state_dict(saved["policy"], strict=False)
        network = getattr(policy, cls.role)
        network.load_state_dict(policy.with_current_keys(saved["own"], network))
        return getattr(policy.to(get_device(device)), cls.role)
