"""Small environments whose right answers are known."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3
from sb3_axiom.spaces import ActionCodec
from sb3_axiom.spaces.description import describe


def box(*shape, low=-1.0, high=1.0):
    return spaces.Box(low, high, shape, np.float32)


#: An action space for each algorithm.
ACTIONS = {
    AxiomDQN: spaces.Discrete(3, start=-1),
    AxiomQRDQN: spaces.MultiDiscrete([3, 2]),
    AxiomTD3: box(2, low=0.0, high=10.0),
    AxiomDDPG: box(1, low=-2.0, high=2.0),
    AxiomSAC: box(2, low=-3.0, high=1.0),
    AxiomHybrid: spaces.Tuple([spaces.Discrete(3), spaces.Tuple([box(2, high=5.0), box(0), box(1)])]),
}
ALGORITHMS = list(ACTIONS)
CHOOSERS = [AxiomDQN, AxiomQRDQN, AxiomHybrid]


class Random(gym.Env):
    """Random observations and rewards. It refuses any action outside its space."""

    def __init__(self, observation_space=None, action_space=None, length=7):
        # Copies, so that seeding one env's spaces leaves the others' alone.
        self.observation_space = deepcopy(observation_space or box(3))
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward = self.np_random.normal()
        info = {"is_trap": reward > 1, "cost": abs(reward)}
        return self.observation_space.sample(), reward, self.np_random.random() < 0.05, self.time >= self.length, info


class Masked(Random):
    """As ``Random``, with a new mask at each step. It refuses an illegal action."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.codec = ActionCodec(describe(self.action_space, "action"))

    def _draw_mask(self):
        self.mask = self.np_random.random(self.codec.n_actions) < 0.5
        self.mask[self.codec.offsets[:-1] + self.np_random.integers(self.codec.branches)] = True

    def action_masks(self):
        return self.mask

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self._draw_mask()
        return result

    def step(self, action):
        choices = self.codec.encode(self.codec.split([action]))[0, : self.codec.n_branches].astype(int)
        assert self.mask[self.codec.offsets[:-1] + choices].all(), (action, self.mask)
        self._draw_mask()
        return super().step(action)

    def legal_action(self):
        row = self.np_random.uniform(-1, 1, self.codec.width)
        row[: self.codec.n_branches] = [part.argmax() for part in np.split(self.mask, self.codec.offsets[1:-1])]
        return self.codec.decode(row[None].astype(np.float32))[0]


class Chain(gym.Env):
    """Five cells. A step left from the first pays 0.3, a step right from the last pays 1, and both end the episode.

    With a ``limit``, nothing ends it but time: those two steps lead back to the middle.
    """

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def __init__(self, limit=None):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = int(self.np_random.integers(5)), 0
        return self.cell, {}

    @staticmethod
    def move(cell, action):
        cell += 2 * action - 1
        return (cell, 0.0, False) if 0 <= cell < 5 else (2, 1.0 if action else 0.3, True)

    def step(self, action):
        self.cell, reward, is_over = self.move(self.cell, int(action))
        self.time += 1
        return self.cell, reward, is_over and not self.limit, self.time == self.limit, {}

    def q_table(self, gamma):
        q = np.zeros((5, 2))
        for _ in range(500):
            for cell, action in np.ndindex(5, 2):
                after, reward, is_over = self.move(cell, action)
                q[cell, action] = reward + gamma * (0 if is_over and not self.limit else q[after].max())
        return q


class Bandit(gym.Env):
    """One step: ``reward(observation, action, rng)``."""

    def __init__(self, action_space, reward, observation_space=None):
        self.action_space, self.reward, self.observation_space = action_space, reward, observation_space or box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        return self.observation, float(self.reward(self.observation, action, self.np_random)), True, False, {}


def small(cls, env=None, policy="MultiInputPolicy", **kwargs):
    """A model that is quick to build and to train."""
    policy_kwargs = {"net_arch": [16], "plain": True, **({"n_quantiles": 5} if issubclass(cls, AxiomQRDQN) else {})}
    policy_kwargs |= kwargs.pop("policy_kwargs", {})
    options = {"buffer_size": 500, "learning_starts": 16, "batch_size": 8, "seed": 0, "device": "cpu", **kwargs}
    return cls(
        policy, Random(action_space=actions_of(cls)) if env is None else env, policy_kwargs=policy_kwargs, **options
    )


def actions_of(cls):
    return next(space for base, space in ACTIONS.items() if issubclass(cls, base))


def weights(model):
    return model.policy.parameters_to_vector()


def measure(model):
    """Let the scaling take in what the buffer holds, as it does before an update."""
    model.policy.measure(model.replay_buffer.unmeasured(model._n_updates == 0, None), model.reward_scale)
