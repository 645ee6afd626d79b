"""Our algorithms under SB3's names. The maths is that of the Axiom classes."""

import inspect
import warnings
from typing import Any, TypeVar

import torch as th
from stable_baselines3 import HerReplayBuffer as HerReplayBuffer  # Scripts import it on the same line.
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.algorithms.ddpg import AxiomDDPG
from sb3_axiom.algorithms.dqn import AxiomDQN
from sb3_axiom.algorithms.qrdqn import AxiomQRDQN
from sb3_axiom.algorithms.sac import AxiomSAC
from sb3_axiom.algorithms.td3 import AxiomTD3
from sb3_axiom.envs.vec import as_vec_env, channels_first
from sb3_axiom.learner.files import read_header
from sb3_axiom.learner.summary import plain

Self = TypeVar("Self", bound="AsInSB3")


class AsInSB3(AxiomAlgorithm):
    """Where a script that was written for SB3 needs another way than the Axiom classes have."""

    @staticmethod
    def _wrap_env(env: GymEnv | str, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """The model's images have their channels first. Around a ``VecNormalize`` that would keep it from its raw steps."""
        vec_env = as_vec_env(env, verbose, monitor_wrapper)
        return vec_env if unwrap_vec_normalize(vec_env) else channels_first(vec_env)

    def _check_buffer_arguments(self) -> None:
        if self.n_steps > 1 and (self._has_stock_buffer or self._relabels):
            name = self.replay_buffer_class.__name__
            warnings.warn(f"n_steps={self.n_steps} has no effect on a {name}, as in SB3", stacklevel=2)
            vars(self)["n_steps"] = 1
        super()._check_buffer_arguments()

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
        """A zip of ours, or one that SB3 saved."""
        if (header := read_header(path)) is None:
            if print_system_info:
                get_system_info()
            return cls.from_sb3(path, env, device=device, custom_objects=custom_objects, **overrides)
        # Those that the model was made with will do, though it has filled more in.
        saved, given = header["info"]["hyperparameters"]["policy_kwargs"], plain(overrides.get("policy_kwargs") or {})
        if given and all(saved.get(key) == value for key, value in given.items()):
            del overrides["policy_kwargs"]
        return super().load(path, env, device, custom_objects, print_system_info, force_reset, **overrides)


def _constructor(base: type[AxiomAlgorithm]) -> Any:
    """That of ``base``, with SB3's defaults in its signature and for whatever is not given."""
    signature = inspect.signature(base.__init__)
    *named, rest = signature.parameters.values()
    defaults = dict(base.sb3_defaults)
    named = [x.replace(default=defaults.pop(x.name, x.default)) for x in named]
    named += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()]

    def __init__(self: AxiomAlgorithm, *args: Any, **kwargs: Any) -> None:
        _, *positional = signature.bind(self, *args, **kwargs).arguments.items()
        given = {name: x for name, x in positional if name != rest.name} | kwargs
        policy, env = given.pop("policy"), given.pop("env")
        own = {name: x for name, x in vars(self).items() if name in base.sb3_defaults}  # A subclass has set them.
        base.__init__(self, policy, env, **self._sb3_arguments(policy, own | given))

    __init__.__signature__ = signature.replace(parameters=[*named, rest])  # type: ignore[attr-defined]
    return __init__


class DQN(AxiomDQN, AsInSB3):
    """``AxiomDQN`` with the defaults of SB3's ``DQN``."""

    __init__ = _constructor(AxiomDQN)


class QRDQN(AxiomQRDQN, AsInSB3):
    """``AxiomQRDQN`` with the defaults of sb3-contrib's ``QRDQN``."""

    __init__ = _constructor(AxiomQRDQN)


class TD3(AxiomTD3, AsInSB3):
    """``AxiomTD3`` with the defaults of SB3's ``TD3``."""

    __init__ = _constructor(AxiomTD3)


class DDPG(AxiomDDPG, AsInSB3):
    """``AxiomDDPG`` with the defaults of SB3's ``DDPG``."""

    __init__ = _constructor(AxiomDDPG)


class SAC(AxiomSAC, AsInSB3):
    """``AxiomSAC`` with the defaults of SB3's ``SAC``."""

    __init__ = _constructor(AxiomSAC)
