"""A small model of each class and feature, and its C file beside its ONNX file. ``benchmarks/c_file.py`` uses these too."""

import subprocess
from pathlib import Path

import numpy as np
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, MaskablePPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3
from sb3_axiom.spaces import MASK_KEY
from tests.envs import Masked, Random, box, small
from tests.export.helpers import image, trained, vec_env
from tests.export.test_matrix import OBSERVATIONS, VARIANTS


def case(cls, observations=None, actions=None, masked=False, normalize=False, **options):
    masked |= cls is MaskablePPO
    return lambda: trained(cls, vec_env(cls, observations, actions, masked, normalize), **options)


class Queue(Random):
    """Up to four jobs."""

    def __init__(self):
        super().__init__(spaces.Dict(jobs=spaces.Sequence(box(2), stack=True), hour=box(1)), spaces.Discrete(4))

    def _jobs(self):
        return {"jobs": self.np_random.uniform(-1, 1, (self.np_random.integers(5), 2)).astype(np.float32)}

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return observation | self._jobs(), info

    def step(self, action):
        observation, *rest = super().step(max(action, 0))
        return observation | self._jobs(), *rest


def with_sets(env, **options):
    return lambda: small(AxiomDQN, env(), engine="torch", **options).learn(24)


WORKS, CAPPED = spaces.MultiDiscrete([3] * 4), spaces.Dict(x=box(3), cap=box(1, low=2.0, high=9.0))
CASES = {
    "masks": case(AxiomDQN, OBSERVATIONS["nested"], masked=True, normalize=True),
    "risk": case(AxiomQRDQN, risk=0.4, masked=True, memory=4),
    "budget": case(AxiomQRDQN, CAPPED, WORKS, budget={"costs": [0, 1, 2.5], "limit": "cap"}),
    "fixed-budget": case(AxiomDQN, None, WORKS, True, budget={"costs": [0, 0.1, 0.2], "limit": 0.8}),
    "memory": case(AxiomSAC, memory=True, max_change=0.3),
    "max-change": case(AxiomDDPG, OBSERVATIONS["tuple"], max_change=0.1),
    "whole-numbers": case(AxiomTD3, OBSERVATIONS["discrete-start"], spaces.Box(0, 9, (2,), np.int64)),
    "hybrid": case(AxiomHybrid, masked=True, memory=True, max_change=0.5),
    "image": case(AxiomDQN, image(7, 7, 3), policy="CnnPolicy"),
    "sequence": with_sets(Queue, choose_from="jobs"),
    "observed-sequence": with_sets(Queue, max_rows=4),
    "padded-rows": with_sets(lambda: Masked(spaces.Dict(jobs=box(3, 2))), choose_from="jobs"),
    "frames": lambda: trained(PPO, VecFrameStack(vec_env(PPO, normalize=True), 3)),
    "image-frames": lambda: trained(AxiomDQN, VecFrameStack(vec_env(AxiomDQN, image(5, 6, 2)), 2), "CnnPolicy"),
    "dict-frames": lambda: trained(
        SAC, VecNormalize(VecFrameStack(vec_env(SAC, spaces.Dict(a=box(2, 3), b=box(1))), 2))
    ),
    "stock-discrete": case(DQN, OBSERVATIONS["multi-discrete"]),
    "stock-image": case(DQN, image(36, 36, 1), policy="CnnPolicy"),
    **{cls.__name__: case(cls, normalize=True) for cls in (DQN, QRDQN, TD3, DDPG, SAC, TQC, PPO, A2C, MaskablePPO)},
    **{f"with-{name}": case(*parts, **options) for name, (*parts, options) in VARIANTS.items()},
}


def episodes(policy, env, n_steps):
    """What the ONNX file does in an env: for each step, the driver's line and the action as a row."""
    lines, actions, codec, is_over = [], [], policy.action_codec, True
    for step in range(n_steps):
        if is_over:
            (observation, _), state = env.reset(seed=step), None
        parts = dict(observation) if isinstance(observation, dict) else {"obs": observation}
        if policy.metadata["masked"]:
            parts[MASK_KEY] = env.get_wrapper_attr("action_masks")()
        action, state = policy.predict(
            observation, state, is_over, action_masks=parts.get(MASK_KEY) if policy.metadata["masked"] else None
        )
        for leaf in (leaf for leaf in policy.observation_codec.sets if leaf.row):
            parts[leaf.name], parts[f"{leaf.name}.present"] = parts[leaf.name][:, :-1], parts[leaf.name][:, -1]
        lines.append(np.concatenate([[is_over], *(np.ravel(parts[key]) for key in policy.metadata["inputs"])]))
        leaves = sorted(codec.leaves, key=lambda leaf: leaf.kind == "box")
        actions.append(np.concatenate([np.ravel(leaf.pick(action)) for leaf in leaves]))
        observation, _, terminated, truncated, _ = env.step(action)
        is_over = terminated or truncated
    return np.array(lines, float), np.array(actions, float)


def build(source, compiler, *flags):
    """The driver for a ``policy.c``. Any warning fails."""
    program, driver = source.with_suffix(".exe"), Path(__file__).with_name("c_driver.c")
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-DPOLICY_SELF_TEST"]
    subprocess.run([compiler, *strict, *flags, "-I", source.parent, source, driver, "-o", program, "-lm"], check=True)
    return program


def drive(program, lines):
    """The code and the action for each line."""
    text = "\n".join(" ".join(f"{x:.9g}" for x in line) for line in lines)
    printed = subprocess.run([program], input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = np.array([line.split() for line in printed.splitlines()], float)
    return rows[:, 0], rows[:, 1:]


def largest_gap(program, policy, lines, expected):
    """As a share of an action's range. Before each step comes one with a NaN or an infinity, which must leave no trace."""
    bad, steps = lines.copy(), np.arange(len(lines))
    bad[steps, 1 + steps % (lines.shape[1] - 1)] = np.resize([np.nan, np.inf, np.nan, -np.inf, np.nan], len(lines))
    codes, actions = drive(program, np.stack([bad, lines], axis=1).reshape(-1, lines.shape[1]))
    assert (codes[::2] == 1).all() and (codes[1::2] == 0).all() and (actions[2::2] == actions[1:-1:2]).all()
    codec = policy.action_codec
    return (np.abs(actions[1::2] - expected) / np.append(np.ones(codec.n_branches), codec.high - codec.low)).max()
