"""Two dosing plants with dead time and a rate limit: a policy's C file against a tuned feedforward and PI rule.

    python benchmarks/dosing.py ammonia
    python benchmarks/dosing.py chlorine --gamma 0.95

Nothing was tuned on the first. The second was among the plants on which the anti-windup term was chosen. It needs gcc.
"""

import argparse
import ctypes
import math
import subprocess
import tempfile
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th

from sb3_axiom import AxiomSAC, export_c
from sb3_axiom.export.comparison import paired_difference


def clip(value, low, high):
    return min(max(value, low), high)


class Ammonia(gym.Env):
    """Ammonia takes NOx out of flue gas. What the catalyst has stored is hidden, and the stack's analyser is 9 steps late.

    It shows the NOx at the stack, its set point and the NOx at the inlet, in ppm, and the valve in %.
    """

    observation_space = gym.spaces.Box(np.zeros(4, np.float32), np.float32([500, 100, 500, 100]))
    action_space, max_change = gym.spaces.Box(0, 100, (1,)), 3.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        uniform, self.time, self.drift = self.np_random.uniform, 0, 0.0
        self.activity, self.strength, self.bias = uniform(3.6, 4.8), uniform(3.5, 4.5), uniform(0.95, 1.05)
        self.inlet = self.load = uniform(180, 320)
        self.wanted = uniform(35, 60)
        self.measured = outlet = self.wanted * uniform(0.8, 1.3)
        self.stored = -math.log(outlet / self.inlet) / self.activity
        self.dose = (self.inlet - outlet + 4 * self.stored) / (1 - math.exp(-7 * (1 - self.stored)))
        self.position, self.line = self.dose / self.strength, deque([outlet] * 9)
        return self.observe(self.inlet), {}

    def observe(self, inlet):
        noise = self.np_random.standard_normal(2)
        stack, inlet = clip(self.measured + noise[0], 0, 500), clip(inlet * self.bias + 2 * noise[1], 0, 500)
        return np.float32([stack, self.wanted, inlet, self.position])

    def step(self, action):
        luck, noise, before = self.np_random.random(4), self.np_random.standard_normal(2), self.inlet
        move = clip(clip(float(action[0]), 0, 100) - self.position, -self.max_change, self.max_change)
        self.position += move
        self.load = 180 + 140 * luck[1] if luck[0] < 1 / 60 else self.load
        self.wanted = 35 + 25 * luck[3] if luck[2] < 1 / 150 else self.wanted
        self.inlet += 0.12 * (self.load - self.inlet) + 1.5 * noise[0]
        self.drift = 0.99 * self.drift + 0.005 * noise[1]
        self.dose += 0.5 * (self.strength * (1 + self.drift) * self.position - self.dose)
        caught, outlet = 1 - math.exp(-7 * (1 - self.stored)), self.inlet * math.exp(-self.activity * self.stored)
        slip = self.dose * (1 - caught) + 4 * self.stored
        self.stored = clip(self.stored + (self.dose - slip - (self.inlet - outlet)) / 2000, 0, 1)
        self.line.append(outlet)
        self.measured += 0.5 * (self.line.popleft() - self.measured)
        self.time += 1
        cost = abs(outlet - self.wanted) / 10 + slip / 50 + 0.02 * move * move
        return self.observe(before), -cost, False, self.time >= 240, {}

    def rule(self, observation):
        """Ratio feedforward with a lead, and a PI trim with a bumpless start and anti-windup. Send it each observation."""
        kp, ki, ratio, lead, lag, per_wanted, windup, inlet_filter, error_filter = TUNING
        stack, wanted, inlet, position = map(float, observation)
        quick, slow, error = inlet, inlet, stack - wanted
        integral = position - (ratio * inlet - per_wanted * wanted) - kp * error
        while True:
            stack, wanted, inlet, position = map(float, observation)
            quick += inlet_filter * (inlet - quick)
            slow += lag * (quick - slow)
            error += error_filter * (stack - wanted - error)
            integral += ki * error
            asked = ratio * quick + lead * (quick - slow) - per_wanted * wanted + kp * error + integral
            action = clip(asked, max(position - self.max_change, 0), min(position + self.max_change, 100))
            integral += windup * (action - asked)
            observation = yield action


#: Of ammonia's rule, from a search on other seeds.
TUNING = (0.18048, 0.01305, 0.22283, 0.52912, 0.30913, 0.09251, 0.03083, 0.55503, 0.85713)


class Chlorine(gym.Env):
    """A pump doses a flow of water against a hidden demand.

    It shows the residual, which is 6 to 15 steps late, the flow and the set point.
    """

    observation_space = gym.spaces.Box(np.zeros(3, np.float32), np.float32([5, 200, 5]))
    action_space, max_change, position = gym.spaces.Box(0, 20, (1,)), 1.0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        uniform, self.time = self.np_random.uniform, 0
        self.flow, self.demand, self.wanted = uniform(60, 140), uniform(0.4, 1.2), uniform(0.8, 1.4)
        self.residual = uniform(0.7, 1.5)
        self.pipe = deque([self.residual] * 16, 16)
        return self.observe(), {}

    def observe(self):
        return np.float32([clip(self.residual + self.np_random.normal(0, 0.03), 0, 5), self.flow, self.wanted])

    def step(self, action):
        rng = self.np_random
        self.pipe.appendleft(max(0, 20 * float(action[0]) / self.flow - self.demand))
        self.residual += (self.pipe[int(min(900 / self.flow, 15))] - self.residual) / 4
        self.flow = clip(self.flow + rng.normal(0, 1.5) + (rng.random() < 0.01) * rng.normal(0, 25), 55, 150)
        self.demand, self.time = clip(self.demand + rng.normal(0, 0.012), 0.3, 1.3), self.time + 1
        return self.observe(), -abs(self.residual - self.wanted), False, self.time >= 200, {}

    def rule(self, observation):
        """Flow pacing with the plant's true gain and mean demand, and a PI trim."""
        integral, low, high = 0.0, 0.0, 20.0
        while True:
            residual, flow, wanted = observation
            integral += 0.06 * (error := wanted - residual)
            action = clip((wanted + 0.8 + 0.4 * error + integral) * flow / 20, low, high)
            low, high = max(action - self.max_change, 0), min(action + self.max_change, 20)
            observation = yield action


def compiled(model, source):
    """The model's C file, as a rule."""
    export_c(model, source)
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", source.with_suffix(".so"), "-lm"], check=True)
    library = ctypes.CDLL(str(source.with_suffix(".so")))

    def rule(env, observation):
        state, action = np.zeros(model.policy.shared.stages.size, np.float32), np.zeros(1, np.float32)
        if env.position is not None:
            library.policy_applied(np.float32([env.position]).ctypes, state.ctypes)
        while True:
            assert library.policy_act(observation.ctypes, action.ctypes, state.ctypes) == 0
            observation = yield action[0]

    return rule


def returns(env, rule):
    totals = np.zeros(200)
    for episode in range(len(totals)):
        actions, observation, is_over = rule(env, env.reset(seed=2_000_000 + episode)[0]), None, False
        while not is_over:
            observation, reward, _, is_over, _ = env.step([actions.send(observation)])
            totals[episode] += reward
    return totals


def main():
    plants = {"ammonia": Ammonia, "chlorine": Chlorine}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plant", choices=plants)
    parser.add_argument("--gamma", type=float)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    args = parser.parse_args()
    th.set_num_threads(1)
    plant = plants[args.plant]
    baseline = returns(plant(), plant.rule)
    print(f"the rule: {baseline.mean():.1f}")
    for seed in args.seeds:
        model = AxiomSAC(
            "MlpPolicy", plant(), memory=True, max_change=plant.max_change, gamma=args.gamma or "auto", seed=seed
        )
        with tempfile.TemporaryDirectory() as folder:
            ours = returns(plant(), compiled(model.learn(), Path(folder, "policy.c")))
        print(seed, "{new:.1f}, a gain of {low:+.1f} to {high:+.1f}".format(**paired_difference(baseline, ours)))


if __name__ == "__main__":
    main()
