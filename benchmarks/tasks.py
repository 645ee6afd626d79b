"""Train with the defaults on tasks whose answers are known, and print a score for each seed.

    python benchmarks/tasks.py cartpole pendulum --seeds 5
    python benchmarks/tasks.py cartpole --set "n_steps: 3"

Some tasks need ``pip install minigrid hybrid-platform "gymnasium[mujoco]"``. Each run uses one thread.
"""

import argparse
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomTD3, record_demos, wrap_env


def greedy_returns(model, make_env, n_episodes):
    env = make_vec_env(make_env, n_envs=min(n_episodes, 50), seed=1_000_000, wrapper_class=wrap_env)
    return np.array(evaluate_policy(model, env, n_episodes, return_episode_rewards=True)[0])


class Reaches(BaseCallback):
    """Notes the first of the evaluations, every 5,000 steps, whose mean over 100 episodes is at the threshold."""

    def __init__(self, make_env, threshold):
        super().__init__()
        self.make_env, self.threshold, self.step = make_env, threshold, None

    def _on_step(self):
        is_due = self.step is None and self.num_timesteps % 5000 == 0
        if is_due and greedy_returns(self.model, self.make_env, 100).mean() >= self.threshold:
            self.step = self.num_timesteps
        return True


def cartpole(cls, **options):
    make_env = partial(gym.make, "CartPole-v1")
    reaches = Reaches(make_env, 475)
    model = cls("MlpPolicy", make_env(), **options).learn(50_000, reaches)
    return {"final": greedy_returns(model, make_env, 100).mean(), "reached 475 at": reaches.step}


def minigrid(**options):
    def make_env():
        env = gym.make("minigrid:MiniGrid-Empty-Random-6x6-v0")
        return gym.wrappers.FilterObservation(env, ["image", "direction"])

    model = AxiomDQN("MultiInputPolicy", make_env(), **options).learn()
    return {"success": (greedy_returns(model, make_env, 200) > 0).mean(), "engine": model.active_engine}


def pendulum(cls, **options):
    model = cls("MlpPolicy", "Pendulum-v1", **options).learn(20_000)
    return {"final": greedy_returns(model, "Pendulum-v1", 500).mean()}


def final(cls, task, steps, **options):
    model = cls("MlpPolicy", gym.make(task), **options).learn(steps)
    return {"final": greedy_returns(model, partial(gym.make, task), 100).mean()}


def other_units(cls, task, steps, **options):
    """Observations are 1,000 x + 5,000 in an unbounded Box, and rewards 1,000 r. The score is in the task's own units."""

    def make_env():
        env = gym.make(task)
        space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda x: 1000 * x + 5000, space)
        return gym.wrappers.TransformReward(env, lambda reward: 1000 * reward)

    model = cls("MlpPolicy", make_env(), **options).learn(steps)
    return {"final": greedy_returns(model, make_env, 100).mean() / 1000}


def mountain_car(**options):
    """Five demonstrations by a controller that pushes the way the car is moving, with 0.8 of the full force."""
    task = "MountainCarContinuous-v0"
    demos = record_demos(task, lambda obs: np.array([0.8 if obs[1] >= 0 else -0.8], np.float32), 5, options["seed"])
    model = AxiomTD3("MlpPolicy", task, demos=demos, **options).learn(20_000)
    return {"final": greedy_returns(model, task, 100).mean(), "demonstrator": demos.rewards.sum() / 5}


def platform(**options):
    def make_env():
        return gym.make("gym_platform:Platform-v0")

    model = AxiomHybrid("MultiInputPolicy", make_env(), **options).learn(30_000)
    return {"final": greedy_returns(model, make_env, 100).mean()}


class OneStep(gym.Env):
    """A reward of 1 for the right choice with the right parameters, both of which follow from the observation.

    The best choice is the observation's largest entry. Each choice wants parameters of its own, which move with the
    observation. A wrong choice earns half as much, and the reward falls with the parameters' squared error.
    """

    FORMS = ("nested", "flat", "shared", "several", "dict")

    def __init__(self, form):
        boxes = [spaces.Box(100, 500, (2,)), spaces.Box(-0.01, 0.03, (1,)), spaces.Box(0, 1, (0,))]
        choice, self.form = spaces.Discrete(3, start=5), form
        self.observation_space = spaces.Box(-1, 1, (3,))
        self.action_space = {
            "nested": spaces.Tuple([choice, spaces.Tuple(boxes)]),
            "flat": spaces.Tuple([choice, *boxes]),
            "shared": spaces.Tuple([choice, boxes[0]]),
            "several": spaces.Tuple([choice, spaces.Discrete(2), boxes[0]]),
            "dict": spaces.Dict({"what": choice, "a": boxes[0], "b": boxes[1], "c": boxes[2]}),
        }[form]
        self.boxes = boxes if form in ("nested", "flat", "dict") else boxes[:1] * 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.observation, {}

    def step(self, action):
        if self.form == "dict":
            action = (action["what"], action["a"], action["b"], action["c"])
        choice, x = action[0] - 5, self.observation
        values = {"nested": action[1], "flat": action[1:], "dict": action[1:]}.get(self.form, [action[-1]] * 3)[choice]
        box = self.boxes[choice]
        wanted = 0.4 * (choice - 1) + 0.4 * x[: box.shape[0]]
        error = np.square(2 * (values - box.low) / (box.high - box.low) - 1 - wanted).sum()
        reward = (1.0 if choice == x.argmax() else 0.5) * np.exp(-error)
        if self.form == "several" and action[1] != (x[2] > 0):
            reward -= 0.3
        return x, float(reward), True, False, {}


def one_step(form, **options):
    model = AxiomHybrid("MlpPolicy", OneStep(form), **options).learn(15_000)
    return {"share of the optimum": greedy_returns(model, partial(OneStep, form), 2000).mean()}


TASKS = {
    "cartpole": partial(cartpole, AxiomDQN),
    "minigrid": minigrid,
    "pendulum": partial(pendulum, AxiomTD3),
    "pendulum-ddpg": partial(pendulum, AxiomDDPG),
    "cartpole-units": partial(other_units, AxiomDQN, "CartPole-v1", 50_000),
    "pendulum-units": partial(other_units, AxiomTD3, "Pendulum-v1", 20_000),
    "inverted-pendulum": partial(final, AxiomTD3, "InvertedPendulum-v5", 20_000),
    "mountain-car": mountain_car,
    "platform": platform,
    **{f"one-step-{form}": partial(one_step, form) for form in OneStep.FORMS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--set", type=lambda text: yaml.safe_load(f"{{{text}}}"), default={}, help="arguments, as YAML")
    args = parser.parse_args()
    th.set_num_threads(1)
    for task in args.tasks:
        for seed in range(args.seeds):
            start = time.process_time()
            scores = TASKS[task](seed=seed, **args.set)
            figures = ", ".join(
                f"{key} {x:.4g}" if isinstance(x, float | np.floating) else f"{key} {x}" for key, x in scores.items()
            )
            print(f"{task} {args.set or ''} seed {seed}: {figures}; {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
