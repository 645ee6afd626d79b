"""What stands between an environment and a model, which whoever deploys the model has to reproduce."""

import re
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


def describe_pipeline(env: VecEnv) -> dict[str, Any]:
    """As JSON: the class names of the ``vec_wrappers`` and of the first env's ``wrappers``, outermost first."""
    vec_wrappers = []
    while isinstance(env, VecEnvWrapper):
        vec_wrappers.append(type(env).__name__)
        env = env.venv
    try:
        # A wrapper prints as <Outer<Inner<Env<id>>>>, in a subprocess too.
        text = env.env_method("__str__", indices=[0])[0]
    except (AttributeError, NotImplementedError):
        text = ""
    return {"vec_wrappers": vec_wrappers, "wrappers": re.findall(r"<(\w+)(?=<)", text)}
