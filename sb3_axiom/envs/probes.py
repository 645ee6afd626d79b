"""Questions to a VecEnv that SB3 itself never asks in training.

A hand-written VecEnv answers them with any error, or with None to everything, and must train all the same. So no
question here fails: the answer is then "no" or "none".
"""

import re
from contextlib import suppress

from gymnasium import Wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_axiom.envs.wrapper import MASK_METHOD, has_mask_key


def layers(env: VecEnv) -> list[VecEnv]:
    """``env`` and the VecEnvs inside it, outermost first. The last may wrap something else, as SuperSuit's does."""
    return [env, *layers(env.venv)] if isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv) else [env]


def hides_masks(env: VecEnv) -> bool:
    """Whether the envs inside have ``action_masks()``, and their observations do not carry it."""
    with suppress(Exception):
        if not has_mask_key(env.observation_space) and env.has_attr(MASK_METHOD):
            # SB3's default says yes whenever get_attr does not raise. A class with its own may be unable to send a method.
            is_guess = type(layers(env)[-1]).has_attr is VecEnv.has_attr
            return not is_guess or callable(env.get_attr(MASK_METHOD)[0])
    return False


def wrapper_names(base: VecEnv) -> list[str]:
    """The Gymnasium wrappers of the first env, outermost first."""
    names = []
    if isinstance(base, DummyVecEnv):
        single = base.envs[0]
        while isinstance(single, Wrapper):
            names.append(type(single).__name__)
            single = single.env
    else:
        with suppress(Exception):
            # An env in another process can still be printed, as <Outer<Inner<Env<id>>>> or <Outer<Inner<Env instance>>>.
            names = re.findall(r"<(\w+)(?=<)(?!<[\w/:.-]+>+$)", base.env_method("__str__", indices=[0])[0])
    return names
