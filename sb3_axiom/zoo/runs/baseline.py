"""The user's own rule, as a policy that plays the same episodes as a trained one."""

import inspect
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.spaces import ObservationCodec
from sb3_axiom.spaces.description import describe
from sb3_axiom.zoo.config.names import import_name


def import_rule(name: str) -> Any:
    """The function, class or object that ``--baseline module:name`` stands for."""
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not (module and attribute) or module.endswith(".py"):
        raise ValueError(f"--baseline takes module:name, as in rules:base_stock for a file rules.py, not {name!r}")
    try:
        rule = import_name(name)
    except ValueError as error:
        raise ValueError(f"--baseline: {error}") from error
    if not (any("__call__" in vars(x) for x in rule.__mro__) if isinstance(rule, type) else callable(rule)):
        raise ValueError(f"--baseline {name} must be a function f(obs) -> action, or a class with __call__(self, obs)")
    return rule


class RulePolicy:
    """Gives a rule SB3's ``predict``, for a VecEnv that holds one env in this process.

    The rule sees one observation, nested as the env gave it. A class is made anew for each episode, with the env if it
    needs an argument. A ``reset()`` method is called before each episode.
    """

    def __init__(self, name: str, env: VecEnv) -> None:
        self.name, self.source, self.env = name, import_rule(name), env
        self.codec = ObservationCodec(describe(env.observation_space))
        self.rule: Any = None

    def predict(self, observation: Any, state: Any, episode_start: np.ndarray, deterministic: bool) -> tuple[Any, None]:
        leaves = {key: values[0] for key, values in self.codec.to_arrays(observation).items()}
        try:
            if episode_start[0]:
                self._start()
            action = self.rule(self.codec.nested(leaves))
        except Exception as error:
            raise ValueError(f"--baseline {self.name} raised {type(error).__name__}: {error}") from error
        return self._as_batch(action), None

    def _start(self) -> None:
        self.rule = self.source
        if isinstance(self.source, type):
            parameters = inspect.signature(self.source).parameters.values()
            needs_env = any(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
            self.rule = self.source(*self.env.get_attr("unwrapped")) if needs_env else self.source()
        if hasattr(self.rule, "reset"):
            self.rule.reset()

    def _as_batch(self, action: Any) -> Any:
        space = self.env.action_space
        if isinstance(space, spaces.Tuple | spaces.Dict):
            return [action]
        try:
            values = np.asarray(action, float).reshape(1, *space.shape or ())
        except (TypeError, ValueError):
            values = np.full(1, np.nan)
        # A Box's bounds are left to the env, as when the rule runs alone.
        if np.isfinite(values).all() and (
            isinstance(space, spaces.Box) or ((values % 1 == 0).all() and space.contains(values.astype(space.dtype)[0]))
        ):
            return values.astype(space.dtype)
        raise ValueError(f"--baseline {self.name} returned {action!r:.80}, which is no action of {space}")
