"""The calls that a policy's networks have in SB3, for code that uses one on its own."""

import copy
import warnings
from typing import Any, ClassVar, TypeVar

import torch as th
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Network, is_in_engine, submodule

Self = TypeVar("Self", bound="Part")


class _Owner:
    """A policy, held so that it is no submodule, and is not copied with one of its networks."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Owner":
        return _Owner(memo.get(id(self.policy), self.policy))


class Part(Network):
    encoder: Encoder = submodule()
    #: The policy's name for it.
    role: ClassVar[str]
    _owner: _Owner | None = None

    def belong_to(self, policy: nn.Module) -> None:
        self._owner = _Owner(policy)

    @property
    def features_extractor(self) -> nn.Module:
        return self.encoder.extractor

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def _in_reward_units(self, values: th.Tensor) -> th.Tensor:
        return values if self._owner is None else values / self._owner.policy.reward_scale.factor

    def _as_asked(self, values: th.Tensor, observations: Any) -> th.Tensor:
        """Losses work in scaled units, and give their observations by leaf name. SB3's way of calling gets reward units."""
        if is_in_engine() or self._owner is None:
            return values
        if not isinstance(observations, dict):
            return self._in_reward_units(values)
        if self._owner.policy.observation_codec.is_dict and self._owner.policy.reward_scale.factor != 1:
            warnings.warn(
                "for a dict of observations, this network gives values in the scaled units of training; divide them by "
                "model.policy.reward_scale.factor, call model.q_values(), or train with reward_scale=1",
                stacklevel=5,
            )
        return values

    def _as_policy(self) -> Any:
        """Its policy, with this very network in the part's place: it may be a target, or a copy."""
        if self._owner is None:
            raise ValueError(f"this {type(self).__name__} belongs to no policy")
        policy = copy.copy(self._owner.policy)
        vars(policy).update(_modules={**policy._modules, self.role: self})
        vars(policy).pop("_modules_with_modes", None)
        return policy

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As the policy's."""
        return self._as_policy().predict(*args, **kwargs)

    def save(self, path: PathLike) -> None:
        """As in SB3, this is a pickle."""
        policy = self._as_policy()
        saved = {"class": type(policy), "data": policy._get_constructor_parameters()}
        with atomic_write(path) as file:
            th.save(saved | {"policy": policy.state_dict(), "own": self.state_dict()}, file)

    @classmethod
    def load(cls: type[Self], path: PathLike, device: th.device | str = "auto") -> Self:
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        policy = saved["class"](**saved["data"])
        policy.load_state_dict(saved["policy"])
        policy.get_submodule(cls.role).load_state_dict(saved["own"])  # A copy has a preprocessor of its own.
        return policy.to(get_device(device)).get_submodule(cls.role).viewed_as(cls)

    def viewed_as(self, cls: type[Self]) -> Self:
        """The same layers, behind the calls of a subclass."""
        view = object.__new__(cls)
        view.__dict__ = self.__dict__
        return view
