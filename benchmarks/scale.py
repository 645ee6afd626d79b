"""Long runs, large buffers, memory and start-up, on one thread.

python benchmarks/scale.py late buffer frames peak start fleet budget interrupt
"""

import _thread
import argparse
import copy
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from speed import timed
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_axiom import AxiomDQN, AxiomQRDQN, AxiomTD3, Transitions


def interleaved(models, steps, rounds=10):
    """Each model's median µs a step."""
    slices = [[timed(model, steps) for model in models] for _ in range(rounds)]
    return [1e6 * statistics.median(times) for times in zip(*slices, strict=True)]


def late():
    """Steps 190,000 to 200,000 of a run with no race against its steps 10,000 to 20,000, which a copy takes in turns."""
    model = AxiomDQN("MlpPolicy", "CartPole-v1", gamma=0.99, n_steps=3, seed=0)
    model.learn(200_000, lambda variables, _: model.num_timesteps < 10_000)
    early = copy.deepcopy(model)
    model.learn(180_000, reset_num_timesteps=False)
    print("late: {:.0f} µs a step early, {:.0f} late".format(*interleaved([early, model], 1000)))


def buffer():
    """A full prioritised buffer of ten million against one of 100,000, at 256×256."""
    models, rng = [], np.random.default_rng(0)
    for size in (100_000, 10_000_000):
        model = AxiomDQN.with_sb3_defaults(
            "MlpPolicy", "CartPole-v1", per=True, buffer_size=size, batch_size=64, train_freq=1,
            policy_kwargs={"net_arch": [256, 256]},
        )  # fmt: skip
        states, ends = rng.normal(0, 0.1, (size + 1, 4)).astype(np.float32), rng.random(size) < 0.01
        model.add_transitions(
            Transitions.from_arrays(states[:-1], rng.integers(2, size=size), np.ones(size), states[1:], ends)
        )
        models.append(model.learn(200))
    print("buffer: {:.0f} µs a step at 100,000, {:.0f} at ten million".format(*interleaved(models, 1000)))


class Screen(gym.Env):
    """84×84 frames, no two alike, in episodes of 500 steps."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        frame = np.zeros((84, 84, 1), np.uint8)
        frame[0, :16, 0] = self.np_random.integers(256, size=16)
        return frame, 0.0, self.time > 500, False, {}


def frames():
    """The whole process's memory with a million transitions of four stacked Atari-sized frames, and after more."""
    env = VecFrameStack(make_vec_env(Screen, 8, seed=0), 4, "last")
    model = AxiomDQN("CnnPolicy", env, buffer_size=1_000_000, learning_starts=2_000_000)
    for steps in (1_000_000, 100_000, 100_000):
        model.learn(steps, reset_num_timesteps=False)
        print(
            f"frames: {psutil.Process().memory_info().rss / 1e9:.2f} GB after {model.num_timesteps:,} steps", flush=True
        )


def run(code, **environment):
    """The seconds and the peak memory, in MB, of a new process."""
    start, largest = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-c", code], env={**os.environ, **environment}, cwd=Path(__file__).parent)
    while process.poll() is None:
        largest = max(largest, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, code)
    return time.perf_counter() - start, largest / 1e6


def short_scripts(column, unit):
    """A script that ends with ``learn(1000)``, on the ``compat`` classes and on SB3's, in turns. Gives the medians."""
    code = "from {} import {} as Model; Model('MlpPolicy', {!r}, device='cpu').learn(1000)"
    for name, env in (("DQN", "CartPole-v1"), ("TD3", "Pendulum-v1"), ("SAC", "Pendulum-v1")):
        ours, theirs = (code.format(library, name, env) for library in ("sb3_axiom.compat", "stable_baselines3"))
        turns = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                turns.append([run(script, NUMBA_CACHE_DIR=cache)[column] for script in (ours, ours, theirs)])
        cold, warm, stock = np.median(turns, axis=0)
        print(
            f"{name}: {warm:.1f} {unit} with a warm cache ({warm / stock:.2f}×), "
            f"{cold:.1f} with none ({cold / stock:.2f}×), SB3 {stock:.1f}",
            flush=True,
        )


def start():
    """From a new process to its end."""
    short_scripts(0, "s")


def peak():
    """The peak memory of that process."""
    short_scripts(1, "MB")


def fleet():
    """1,000 bridges against 100, with shared components. Needs plugins/fleet."""
    models, sizes = [], []
    for n_bridges in (100, 100, 1000):  # The first loads the kernels.
        before = psutil.Process().memory_info().rss
        env = gym.make("axiom_fleet:BridgeFleet-v0", n_urban=n_bridges // 5, n_rural=n_bridges * 4 // 5)
        models.append(AxiomQRDQN("MlpPolicy", env, policy_kwargs={"shared_components": True}).learn(1000))
        sizes.append((psutil.Process().memory_info().rss - before) / 1e6)
    print(
        "fleet: {:.0f} and {:.0f} µs a step; {:.1f} and {:.1f} MB".format(*interleaved(models[1:], 100, 5), *sizes[1:])
    )


def budget():
    """The same fleets with no cap, and with one of 80 k$ for each bridge."""
    for n_bridges in (100, 300, 1000):
        models, sizes = [], {"n_urban": n_bridges // 5, "n_rural": n_bridges * 4 // 5}
        for cap in (None, 80 * n_bridges):
            env = gym.make("axiom_fleet:BridgeFleet-v0", cap=cap, **sizes)
            options = {"policy_kwargs": {"shared_components": True}, "budget": env.unwrapped.fleet.budget}
            models.append(AxiomQRDQN("MlpPolicy", env, **options).learn(300))
        free, capped = interleaved(models, 20_000 // n_bridges, 7)
        print(f"budget, {n_bridges}: {free:.0f} µs a step without, {capped:.0f} with: {capped / free:.2f}×", flush=True)


def interrupt():
    """The longest of ten waits for Ctrl-C to end a ``gradient_steps`` of a billion, with small and with large updates."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    for width in (64, 1024):
        model = AxiomTD3(
            "MlpPolicy", "Pendulum-v1", learning_starts=50, policy_kwargs={"net_arch": [width] * 2, "plain": True}
        ).learn(60)
        model.gradient_steps, waits = 10**9, []
        for delay in np.linspace(0.5, 0.8, 10):
            due = time.perf_counter() + delay
            threading.Timer(delay, _thread.interrupt_main).start()
            try:
                model.learn(1, reset_num_timesteps=False)
            except KeyboardInterrupt:
                waits.append(time.perf_counter() - due)
        print(f"interrupt, {width}×{width}: {max(waits):.3f} s")


if __name__ == "__main__":
    benchmarks = {
        function.__name__: function for function in (late, buffer, frames, peak, start, fleet, budget, interrupt)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    th.set_num_threads(1)
    for benchmark in parser.parse_args().names:
        with ProcessPoolExecutor(1) as process:  # So that one's memory is not in the next's figure.
            process.submit(benchmarks[benchmark]).result()
