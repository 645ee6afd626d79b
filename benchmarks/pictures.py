"""Which learning rate suits a convolution: DQN names the column, of five, in which a small ball lies on Pong's greys.

python benchmarks/pictures.py --side 84 --rates 1e-3 2.5e-4 1e-4 --seeds 0 1
"""

import argparse
from itertools import product

import gymnasium as gym
import numpy as np

from sb3_axiom import AxiomDQN
from sb3_axiom.learner.progress import FallingRate

N_COLUMNS, BACKGROUND, PADDLE, WHITE = 5, 87, 147, 236


class Ball(gym.Env):
    """One step. The paddle, the wall and the ball's height only distract."""

    action_space = gym.spaces.Discrete(N_COLUMNS)

    def __init__(self, side):
        self.side, self.observation_space = side, gym.spaces.Box(0, 255, (side, side, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        side, width = self.side, self.side // N_COLUMNS
        self.column, paddle, offset, height = (self.np_random.integers(n) for n in (N_COLUMNS, N_COLUMNS, width - 1, 4))
        y, x = 4 + height * (side - 10) // 4, self.column * width + offset
        self.picture = np.full((side, side, 1), BACKGROUND, np.uint8)
        self.picture[:3] = self.picture[y : y + 2, x : x + 2] = WHITE
        self.picture[-4:-2, paddle * width : (paddle + 1) * width] = PADDLE
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.column), True, False, {}


def share_right(side, rate, seed, steps):
    env, options = Ball(side), {"learning_rate": FallingRate(rate), "buffer_size": steps, "batch_size": 16}
    model = AxiomDQN("CnnPolicy", env, seed=seed, gamma=0.99, n_steps=3, **options).learn(steps, log_interval=None)
    pictures, columns = zip(*[(env.reset()[0], env.column) for _ in range(100)], strict=True)
    return np.mean(model.predict(np.array(pictures), deterministic=True)[0] == columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=84)
    parser.add_argument("--steps", type=int, default=1300)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2.5e-4, 1e-4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    for rate, seed in product(args.rates, args.seeds):
        print(f"rate {rate:g}, seed {seed}: {share_right(args.side, rate, seed, args.steps):.0%} right", flush=True)
