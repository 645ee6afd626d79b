"""What stands between an environment and a model, which whoever deploys the model has to reproduce."""

import re
from typing import Any

from gymnasium import Wrapper, spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecFrameStack, VecTransposeImage

from sb3_axiom.spaces import PLAIN_KEY

Pipeline = dict[str, Any]


def describe_pipeline(env: VecEnv) -> Pipeline:
    """The wrappers of an env, as JSON.

    :return: The class names of the ``vec_wrappers`` and of the first env's ``wrappers``, outermost first; the leaves
        that a ``VecTransposeImage`` has ``transposed``; and the ``frame_stack``, if any: its ``n`` frames, and the
        ``axes`` that they lie along in each leaf as the model sees it.
    """
    vec_wrappers, transposed, frame_stack = [], [], None
    while isinstance(env, VecEnvWrapper):
        vec_wrappers.append(type(env).__name__)
        if isinstance(env, VecTransposeImage) and not env.skip:
            transposed += env.image_space_keys if isinstance(env.observation_space, spaces.Dict) else [PLAIN_KEY]
        elif isinstance(env, VecFrameStack) and frame_stack is None:
            frame_stack = _frame_stack(env, transposed)
        env = env.venv
    wrappers = _wrappers(env)
    return {"vec_wrappers": vec_wrappers, "wrappers": wrappers, "transposed": transposed, "frame_stack": frame_stack}


def _wrappers(env: VecEnv) -> list[str]:
    if isinstance(env, DummyVecEnv):
        names, single = [], env.envs[0]
        while isinstance(single, Wrapper):
            names.append(type(single).__name__)
            single = single.env
        return names
    try:
        # An env in another process can still be printed, as <Outer<Inner<Env<id>>>> or <Outer<Inner<Env instance>>>.
        text = env.env_method("__str__", indices=[0])[0]
    except (AttributeError, NotImplementedError, OSError, EOFError):  # The last two come from closed workers.
        return []
    return re.findall(r"<(\w+)(?=<)(?!<[\w/:.-]+>+$)", text)


def _frame_stack(env: VecFrameStack, transposed_later: list[str]) -> dict[str, Any]:
    stacks = getattr(env.stacked_obs, "sub_stacked_observations", {PLAIN_KEY: env.stacked_obs})
    axes = {key: stack.repeat_axis % len(stack.stacked_shape) for key, stack in stacks.items()}
    moved = {key: (axes[key] + 1) % 3 for key in transposed_later}
    return {"n": int(env.stacked_obs.n_stack), "axes": axes | moved}
