"""What ``memory=True`` earns, with no other argument, scored from the exported file.

    python benchmarks/memory.py run                    # whatever memory.jsonl does not hold yet
    python benchmarks/memory.py run --tasks Oven --again
    python benchmarks/memory.py cost                   # the time of a step, and the size of a full buffer
    python benchmarks/memory.py table
    python benchmarks/memory.py picture                # docs/img/memory.png

It needs plugins/plants, and ``pip install popgym rl_zoo3 "gymnasium[box2d]"``. Seconds are the process's own, on one thread.
"""

import argparse
import importlib.resources
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import axiom_plants as plants
import gymnasium as gym
import numpy as np
import psutil
import torch as th
import yaml
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import AxiomDQN, AxiomSAC
from sb3_axiom.export import to_onnx
from sb3_axiom.export.comparison import paired_difference
from sb3_axiom.runtime import OnnxPolicy

RESULTS = Path(__file__).with_suffix(".jsonl")
PICTURE = Path(__file__).parent.parent / "docs" / "img" / "memory.png"


def showing(env_id, entries):
    """An env with the other entries of its observation hidden."""
    env = gym.make(env_id)
    space = spaces.Box(env.observation_space.low[entries], env.observation_space.high[entries])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[entries], space)


def popgym(name):
    return getattr(importlib.import_module("popgym.envs"), name)()


class Task(NamedTuple):
    make_env: Callable[[], gym.Env]
    steps: int
    #: "PI", "no memory", or the name of RL Zoo's config for RecurrentPPO.
    rival: str | None = None
    #: Further arguments of the model.
    options: dict | None = None
    n_episodes: int = 200


# The defaults were chosen with seeds from 100 on, and never on the dryer or the blender.
TASKS = {
    "Oven": Task(plants.Oven, 30_000, "PI"),
    "Dryer": Task(plants.Dryer, 50_000, "PI"),
    "Blender": Task(plants.Blender, 50_000, "PI"),
    "Oven, max_change=10": Task(plants.Oven, 50_000, "PI", {"max_change": 10}),
    "Dryer, max_change=2": Task(plants.Dryer, 50_000, "PI", {"max_change": 2}),
    "Pendulum, no velocity": Task(partial(showing, "Pendulum-v1", [0, 1]), 20_000, "PendulumNoVel-v1"),
    "CartPole, no velocities": Task(partial(showing, "CartPole-v1", [0, 2]), 60_000, "CartPoleNoVel-v1", None, 100),
    "RepeatFirstEasy": Task(partial(popgym, "RepeatFirstEasy"), 60_000),
    "RepeatPreviousEasy": Task(partial(popgym, "RepeatPreviousEasy"), 60_000),
    "Pendulum": Task(partial(gym.make, "Pendulum-v1"), 20_000, "no memory"),
    "CartPole": Task(partial(gym.make, "CartPole-v1"), 50_000, "no memory", None, 100),
    "LunarLander": Task(partial(gym.make, "LunarLander-v3"), 100_000, "no memory", None, 100),
    "Room": Task(plants.Room, 50_000, "PI"),
    "Tank": Task(plants.Tank, 50_000, "PI"),
    "Kiln": Task(plants.Kiln, 50_000, "PI"),
}
# What a long dead time needs: one change at a time.
for key, value in {"td_loss": "mse", "gamma": 0.9, "n_steps": 10, "target_entropy": 0.5, "memory": 9}.items():
    TASKS[f"Kiln, {key}={value}"] = TASKS["Kiln"]._replace(options={key: value})
for key, value in {"td_loss": "mse", "move_penalty": 0}.items():
    TASKS[f"Oven, {key}={value}"] = TASKS["Oven"]._replace(options={key: value})


def trained(task, seed, memory=True):
    """The exported policy, and the seconds that it took to learn."""
    env, start = task.make_env(), time.process_time()
    cls = AxiomSAC if isinstance(env.action_space, spaces.Box) else AxiomDQN
    model = cls("MlpPolicy", env, seed=seed, **{"memory": memory} | (task.options or {})).learn(task.steps)
    seconds = time.process_time() - start
    return OnnxPolicy(to_onnx(model).SerializeToString()), seconds


def play(task, policy, seen=lambda observations: observations):
    """The returns on the seeds from 1000, and ``[steps, episodes, ...]`` actions. The episodes run side by side."""
    envs = [task.make_env() for _ in range(task.n_episodes)]
    observations = np.array([env.reset(seed=1000 + n)[0] for n, env in enumerate(envs)])
    returns, is_playing, state, taken = np.zeros(len(envs)), np.ones(len(envs), bool), None, []
    while is_playing.any():
        actions, state = policy.predict(seen(observations), state, np.full(len(envs), state is None), True)
        taken.append(actions)
        for n in np.flatnonzero(is_playing):
            observations[n], reward, terminated, truncated, _ = envs[n].step(actions[n])
            returns[n], is_playing[n] = returns[n] + reward, not (terminated or truncated)
    return returns, np.array(taken, float)


def pi_of(plant):
    return plants.OvenPI() if isinstance(plant, plants.Oven) else plants.PI(plant)


def moves(actions):
    """The largest move, and the mean one over the last 30 steps, by when a loop has settled."""
    sizes = np.abs(np.diff(actions, axis=0))
    return {"largest_move": sizes.max(), "settled_move": sizes[-30:].mean()}


def recurrent_ppo(task, seed, seconds):
    """sb3-contrib's, with RL Zoo's tuned config, stopped after so many seconds or at the end of that config's run."""
    text = (importlib.resources.files("rl_zoo3") / "hyperparams" / "ppo_lstm.yml").read_text()
    config = yaml.safe_load(text)[task.rival]
    steps, n_envs, _ = (config.pop(key) for key in ("n_timesteps", "n_envs", "normalize"))
    for key, value in config.items():
        if str(value).startswith("lin_"):
            config[key] = partial(lambda first, left: first * left, float(value[4:]))
    network = {"ortho_init": False, "activation_fn": th.nn.ReLU, "lstm_hidden_size": 64}
    config["policy_kwargs"] = network | {"net_arch": {"pi": [64], "vf": [64]}}  # The config has them as Python.
    env, end = (
        VecNormalize(make_vec_env(task.make_env, n_envs, seed), gamma=config["gamma"]),
        time.process_time() + seconds,
    )
    model = RecurrentPPO(env=env, seed=seed, device="cpu", **config)
    model.learn(int(steps), ConvertCallback(lambda *_: time.process_time() < end))
    return play(task, model, env.normalize_obs)[0], {"rival_steps": model.num_timesteps}


def measure(name, seed):
    task = TASKS[name]
    policy, seconds = trained(task, seed)
    returns, actions = play(task, policy)
    row = {"task": name, "seed": seed, "steps": task.steps, "seconds": seconds, "return": returns.mean()}
    row |= {key: policy.metadata["hyperparameters"][key] for key in ("gamma", "n_steps")}
    if task.rival is None:
        return row
    if task.rival == "PI":
        plant = task.make_env()
        episodes = [plants.play(plant, pi_of(plant), 1000 + n) for n in range(task.n_episodes)]
        theirs, their_actions = [x["rewards"].sum() for x in episodes], np.stack([x["actions"] for x in episodes], 1)
        row |= moves(actions) | {"rival_settled_move": moves(their_actions)["settled_move"]}
    elif task.rival == "no memory":
        theirs = play(task, trained(task, seed, memory=False)[0])[0]
    else:
        theirs, extras = recurrent_ppo(task, seed, seconds)
        row |= extras
    difference = paired_difference(theirs, returns)
    return row | {"rival": difference["old"], "low": difference["low"], "high": difference["high"]}


def read_results(path):
    """The latest line for each task and seed."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(row["task"], row["seed"]): row for row in map(json.loads, lines)}


def run(args):
    done = {} if args.again else read_results(args.results)
    for name in args.tasks:
        for seed in (seed for seed in args.seeds if (name, seed) not in done):
            row = {
                key: round(float(x), 5) if isinstance(x, float | np.floating) else x
                for key, x in measure(name, seed).items()
            }
            with args.results.open("a") as file:
                print(json.dumps(row), file=file)


def table(args):
    print("| task | steps | seconds | return, by seed | rival | its return | difference, with its 95% interval |")
    print("| --- " * 7 + "|")
    results = read_results(args.results)
    for name in args.tasks:
        if rows := [row for (task, _), row in sorted(results.items()) if task == name]:
            digits = 2 if abs(rows[0]["return"]) <= 1 else 0
            ours, theirs = (", ".join(f"{x[key]:.{digits}f}" for x in rows if key in x) for key in ("return", "rival"))
            gaps = "; ".join(f"{x['low']:+.0f} to {x['high']:+.0f}" for x in rows if "low" in x)
            seconds = np.median([row["seconds"] for row in rows])
            print(
                f"| {name} | {rows[0]['steps']:,} | {seconds:.0f} | {ours} | {TASKS[name].rival or ''} | {theirs} | {gaps} |"
            )


class Free(gym.Env):
    """An env that costs next to nothing, and so hides none of our own time."""

    def __init__(self, width, action_space):
        self.observation_space, self.action_space = spaces.Box(-9, 9, (width,)), action_space
        self.rows = np.random.default_rng(0).normal(size=(201, width)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.rows[0], {}

    def step(self, action):
        self.t += 1
        return self.rows[self.t], float(self.rows[self.t, 0]), False, self.t == 200, {}


def cost(args):
    for cls, action_space in ((AxiomDQN, spaces.Discrete(2)), (AxiomSAC, spaces.Box(-1, 1, (1,)))):
        ours = cls("MlpPolicy", Free(4, action_space), memory=True, learning_starts=100)
        width = sum(leaf.size for leaf in ours.policy.observation_codec.inputs)
        same = {name: getattr(ours, name) for name in ("gradient_steps", "td_loss", "learning_starts")}
        network = {"net_arch": ours.policy.net_arch} if cls is AxiomSAC else {}
        plain = cls("MlpPolicy", Free(width, action_space), policy_kwargs=network, **same)
        assert plain.policy.n_weights() == ours.policy.n_weights()
        times = np.zeros((21, 2))
        for n, side in np.ndindex(times.shape):  # In turns, so that both meet the same neighbours.
            start = time.process_time()
            (ours, plain)[side].learn(1000, reset_num_timesteps=False)
            times[n, side] = (time.process_time() - start) / 1000 * 1e6
        ratio, (with_memory, without) = np.median(times[1:, 0] / times[1:, 1]), np.median(times[1:], axis=0)
        print(
            f"{cls.__name__}: {with_memory:.0f} µs a step, against {without:.0f} on {width} plain numbers: {ratio:.2f}"
        )
    env = make_vec_env(partial(Free, 30, spaces.Box(-1, 1, (6,))), 100)
    model = AxiomSAC("MlpPolicy", env, memory=True, gradient_steps=0, gamma=0.99, n_steps=1)
    before = psutil.Process().memory_info().rss
    model.learn(1_000_000)
    size = psutil.Process().memory_info().rss - before
    print(f"{model.replay_buffer.n_transitions:,} steps of 30 numbers and 6 actions take {size / 1e9:.2f} GB")


def picture(args):
    import matplotlib.pyplot as plt

    oven, policy = plants.Oven(), trained(TASKS["Oven"], args.seeds[0])[0]
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(9, 3.8), layout="constrained", height_ratios=[2, 1])
    for label, rule, colour in (
        ("tuned PI", plants.OvenPI(), "tab:orange"),
        ("AxiomSAC, memory=True", plants.as_rule(policy), "tab:blue"),
    ):
        temperatures = []

        def watched(observation, rule=rule, temperatures=temperatures):
            temperatures.append(oven.value)
            return rule(observation)

        episode = plants.play(oven, watched, args.episode)
        top.plot(temperatures, color=colour, label=f"{label}: a return of {episode['rewards'].sum():.0f}")
        bottom.plot(episode["actions"], color=colour, drawstyle="steps-post")
    top.plot(episode["observations"][:, 1], "k--", linewidth=1, drawstyle="steps-post", label="set point")
    top.set(ylabel="true temperature, °C")
    bottom.set(ylabel="heater, %", xlabel="step", ylim=(-3, 103))
    top.legend(frameon=False)
    figure.savefig(PICTURE, dpi=100)


def main():
    commands = {command.__name__: command for command in (run, table, cost, picture)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--episode", type=int, default=1000, help="the seed of the pictured episode")
    parser.add_argument("--again", action="store_true", help="repeat the runs that have a result, too")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    th.set_num_threads(1)
    commands[args.command](args)


if __name__ == "__main__":
    main()
