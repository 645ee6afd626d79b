"""An env whose every true transition can be told from a false one, and the check that a log holds only those."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_axiom import AxiomDQN, export_onnx
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import small

SPACE = spaces.Box(0, 100, (2,), np.float32)


class Counter(gym.Env):
    """Observes ``[time, last action]`` and pays the new time, until a time limit.

    :param form: Makes what the env returns of that array.
    :param in_place: Write into one array, and return it each time.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, length=4, form=None, space=SPACE, in_place=False):
        self.length, self.form, self.observation_space, self.in_place = length, form, space, in_place
        self.values = np.zeros(2, np.float32)

    def observe(self, action):
        self.values[:] = self.time, action
        values = self.values if self.in_place else self.values.copy()
        return self.form(values) if self.form else values

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(0), {}

    def step(self, action):
        self.time += 1
        return self.observe(action), float(self.time), False, self.time == self.length, {"time": self.time}


def assert_counted(log, lengths=(4,), key=None):
    """Every step of ``log`` is one that a ``Counter`` made, and it has some that end an episode."""
    before, after = (part if key is None else part[key] for part in (log.observations, log.next_observations))
    np.testing.assert_array_equal(after, np.stack([before[:, 0] + 1, log.actions], axis=1))
    np.testing.assert_array_equal(log.rewards, after[:, 0])
    assert after[:, 0].max() == max(lengths) and not log.terminations.any()
    assert log.truncations[after[:, 0] == max(lengths)].all()


def trained(env, steps=48, **options):
    model = small(AxiomDQN, env, **options).learn(steps)
    assert model.info()["updates"] > 0
    return model


def assert_exports(model, folder, observation):
    policy = OnnxPolicy(export_onnx(model, folder / "policy.onnx"))
    assert policy.predict(observation)[0] == model.predict(observation, deterministic=True)[0]
    return policy
