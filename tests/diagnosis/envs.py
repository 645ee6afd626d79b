"""Small envs with a switch for each fault. Importing this registers them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """Walk from cell 0 or 1 to cell 6, which pays 1. A step right pays 0.1, and a step left costs as much.

    Action 2 waits. The observation has the cell and, under ``hud``, a clock and some noise.
    """

    def __init__(self, bug=None, limit=20):
        self.bug, self.limit, self.action_space = bug, limit, spaces.Discrete(3)
        hud = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.observation_space = spaces.Dict({"the 'cell'": spaces.Discrete(7), "hud": hud})

    def observe(self):
        return {"the 'cell'": self.cell, "hud": np.array([np.sin(self.time), self.np_random.random()], np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = int(self.np_random.integers(2)), 0
        return self.observe(), {}

    def step(self, action):
        move = (-1, 0 if self.bug == "lame" else 1, 0)[int(action)]
        before, self.cell, self.time = self.cell, max(self.cell + move, 0), self.time + 1
        won, honest = self.cell == 6, 0.1 * (self.cell - before)
        reward = {"oneway": max(honest, 0), "coin": honest + 0.3 * (action == 2 and self.cell == 1), "unpaid": 0}
        info = {"is_success": won, "progress": honest}
        return self.observe(), reward.get(self.bug, honest) + won, won, self.time == self.limit and not won, info


class Cart(gym.Env):
    """Two forces move a point that should stay at the origin, for 50 steps."""

    def __init__(self, bug=None):
        self.bug, self.observation_space = bug, spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = spaces.Box(*((-100, 100) if bug == "wide" else (-1, 1)), (2,), np.float32)

    def observe(self):
        extra = {"clock": self.time, "unwired": 0}.get(self.bug, self.np_random.random())
        return np.array(
            [*(self.start if self.bug == "frozen" else self.at), extra * (self.bug != "frozen")], np.float32
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.at = self.np_random.uniform(-1, 1, 2)
        self.time, self.total, self.pipe = 0, 0.0, [np.zeros(2)] * 4 * (self.bug == "late")
        return self.observe(), {}

    def step(self, action):
        self.pipe.append(np.clip(action, -1, 1) * [1, self.bug != "stuck"])
        self.at, self.time = 0.95 * self.at + 0.3 * self.pipe.pop(0), self.time + 1
        cost, is_out, is_late = float(np.abs(self.at).sum()), abs(self.at[0]) > 1.1, self.time == 50
        self.total -= cost
        reward = {"offset": 100 - cost, "total": self.total, "flat": -1, "fragile": -5 if is_out else -cost}
        ends = {"fragile": (is_out, is_late), "swapped": (False, is_out or is_late), "sudden": (is_late, False)}
        return self.observe(), reward.get(self.bug, -cost), *map(bool, ends.get(self.bug, (False, is_late))), {}


def waits_for_coins(obs, action, reward, next_obs, info):
    return action == 2 and obs["the 'cell'"] == 1


gym.register("Corridor-v0", Corridor)
