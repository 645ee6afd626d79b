"""Whole ``learn()`` steps, in µs, beside SB3's and, if they are installed, SBX's and RLtools', with the same network, batch,
number of updates and threads.

    python benchmarks/speed.py                      # every workload, one thread, one env
    python benchmarks/speed.py dqn-64 --threads 2 --envs 16
    python benchmarks/speed.py --rltools PYTHON --before FOLDER   # RLtools' venv, and another checkout of this package

The contestants take turns, a slice each, so that a change in the machine's load falls on all of them. A time is that of the
median slice, and a ratio that of the median round. Construction, compilation and the first updates come before.
"""

import argparse
import importlib.util
import os
import platform
import statistics
import subprocess
import sys
import time
import timeit
from collections import Counter
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

from sb3_axiom import compat
from sb3_axiom.networks.extractors import GridExtractor

SWITCHES = {"double": True, "dueling": True, "per": True, "n_steps": 3}
STOCK = {"DQN": DQN, "QRDQN": QRDQN, "TD3": TD3, "SAC": SAC}


class Frames(gym.Env):
    """Four stacked 84×84 frames that cost almost nothing to make."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.film, self.time = self.np_random.integers(0, 256, (84, 84, 204), np.uint8), 0
        return self.film[..., :4], {}

    def step(self, action):
        self.time += 1
        return self.film[..., self.time : self.time + 4], float(action == 0), self.time == 200, False, {}


class Grid(Frames):
    """As large as a MinAtar game: 10×10 cells with four channels of flags."""

    observation_space = gym.spaces.Box(0, 1, (10, 10, 4), bool)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.film, self.time = self.np_random.random((10, 10, 204)) < 0.1, 0
        return self.film[..., :4], {}


@dataclass
class Workload:
    family: str
    widths: list[int]
    batch_size: int
    env: object = "CartPole-v1"
    policy: str = "MlpPolicy"
    #: Given to our model alone.
    ours: dict = field(default_factory=dict)
    #: For every library.
    policy_kwargs: dict = field(default_factory=dict)


WORKLOADS = {
    "dqn-64": Workload("DQN", [64, 64], 32),
    "dqn-64-switches": Workload("DQN", [64, 64], 32, ours=SWITCHES),
    "dqn-256": Workload("DQN", [256, 256], 64),
    "dqn-256-switches": Workload("DQN", [256, 256], 64, ours=SWITCHES),
    "qrdqn-64": Workload("QRDQN", [64, 64], 32),
    "qrdqn-256": Workload("QRDQN", [256, 256], 64),
    "td3-64": Workload("TD3", [64, 64], 64, "Pendulum-v1"),
    "td3-256": Workload("TD3", [256, 256], 256, "Pendulum-v1"),
    "sac-64": Workload("SAC", [64, 64], 64, "Pendulum-v1"),
    "sac-256": Workload("SAC", [256, 256], 256, "Pendulum-v1"),
    "dqn-64-torch": Workload("DQN", [64, 64], 32, ours={"engine": "torch"}),
    "dqn-cnn": Workload("DQN", [], 32, Frames, "CnnPolicy"),
    "dqn-minatar": Workload(
        "DQN", [], 32, Grid, "CnnPolicy", policy_kwargs={"features_extractor_class": GridExtractor, "net_arch": []}
    ),
    "dqn-taxi": Workload("DQN", [128, 128], 64, "Taxi-v4"),
}


def libraries(workload):
    """A constructor for each library that has this workload."""
    found = {"ours": partial(getattr(compat, workload.family), **workload.ours), "SB3": STOCK[workload.family]}
    if importlib.util.find_spec("sbx") and workload.family != "QRDQN" and not workload.policy_kwargs:
        found["SBX"] = lambda *args, **kwargs: getattr(import_module("sbx"), workload.family)(*args, **kwargs)
    return found


def build(constructor, workload, n_envs):
    """Every step of the VecEnv is followed by one update for each env."""
    env = make_vec_env(workload.env, n_envs, seed=0) if n_envs > 1 or callable(workload.env) else workload.env
    options = {"train_freq": 1, "gradient_steps": n_envs, "learning_starts": 0, "buffer_size": 20_000, "seed": 0}
    options |= {"policy_kwargs": {"net_arch": workload.widths}} if workload.widths else {}
    options |= {"policy_kwargs": dict(workload.policy_kwargs)} if workload.policy_kwargs else {}
    return constructor(workload.policy, env, batch_size=workload.batch_size, device="cpu", **options)


def peak(n_sums=12, n_rounds=10**6):
    """One core's FLOP/s in a loop of multiply-adds that never leaves the registers."""
    import numba
    from llvmlite import ir
    from numba.core import cgutils

    from sb3_axiom.engines.fused.kernels.simd import LANES

    vector = ir.VectorType(ir.FloatType(), LANES)

    def generate(context, builder, signature, arguments):
        sums = [cgutils.alloca_once_value(builder, vector([n + 2.0] * LANES)) for n in range(n_sums)]
        with cgutils.for_range(builder, arguments[0]):
            for total in sums:
                product = builder.fmul(builder.load(total), vector([0.9] * LANES), flags=["contract"])
                builder.store(builder.fadd(product, vector([1.0] * LANES), flags=["contract"]), total)
        bits = builder.bitcast(reduce(builder.fadd, map(builder.load, sums)), ir.IntType(32 * LANES))
        return builder.trunc(builder.ctpop(bits), ir.IntType(64))  # Every lane counts, so none is left out.

    loop = numba.extending.intrinsic(lambda context, n: (numba.int64(n), generate))
    run = partial(numba.njit(lambda n: loop(n)), n_rounds)
    return 2 * LANES * n_sums * n_rounds / min(timeit.repeat(run, number=1, repeat=50))


def products(model, n_updates=20):
    """The seconds and the FLOP of the matrix products in one update, with each of its kernels timed in its place.

    A product of m×k and k×n counts as 2mkn, though the kernel skips the zeros of a ReLU.
    """
    from sb3_axiom.native.calls import Chain

    seconds, flop, loop, idle = [], 0, model._axiom.updater.loop, Chain([])
    overhead = min(timeit.repeat(idle, number=1, repeat=100))
    for number in range(1, n_updates + 1):
        if not (update := loop.chain(number, 1)) or not update.is_native:
            return None
        seconds.append(0)
        for call, step in [(call, Chain([call])) for call in update._parts[0].calls]:
            start = time.perf_counter()
            step()
            if getattr(call.kernel, "__name__", "") == "matmul":
                seconds[-1] += time.perf_counter() - start - overhead
                flop += 2 * call.arguments[0].size * call.arguments[1].shape[-1]
    return statistics.median(np.reshape(seconds, (-1, 2)).mean(axis=1)), flop / n_updates  # TD3's updates alternate.


def python_calls(model, steps):
    """How many Python functions a step calls, the env's included."""
    events = Counter()
    sys.setprofile(lambda frame, event, _: events.update([event]))
    model.learn(steps, reset_num_timesteps=False)
    sys.setprofile(None)
    return events["call"] / steps


def timed(model, steps):
    """Seconds for each step."""
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (time.perf_counter() - start) / (model.num_timesteps - before)


class Elsewhere:
    """A contestant in another process, which runs only when it is its turn."""

    def __init__(self, command, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(list(map(str, command)), env=os.environ | variables, **pipes)

    def __call__(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        return float(next(line for line in self.process.stdout if line.startswith("seconds")).split()[1])


def serve(workload, n_envs):
    model = build(libraries(workload)["ours"], workload, n_envs)
    for line in sys.stdin:
        print("seconds", timed(model, int(line)), flush=True)


def contestants(name, args):
    """For each, what makes its ``f(steps) -> seconds a step``."""
    workload = WORKLOADS[name]
    found = {
        library: lambda constructor=constructor: partial(timed, build(constructor, workload, args.envs))
        for library, constructor in libraries(workload).items()
    }
    if args.before:
        command = [sys.executable, __file__, name, "--serve", f"--threads={args.threads}", f"--envs={args.envs}"]
        found["before"] = partial(Elsewhere, command, PYTHONPATH=args.before)
    if args.rltools and name.startswith(("td3", "sac")) and args.envs == args.threads == 1:
        script = Path(__file__).with_name("rltools_peer.py")
        found["RLtools"] = partial(
            Elsewhere, [args.rltools, script, workload.family, workload.env, workload.widths[0], workload.batch_size]
        )
    return found


def race(runners, args):
    """For each contestant, the seconds for a step in each round."""
    steps = {}
    for name, run in runners.items():
        run(8 * args.envs)
        steps[name] = 16
        for share in (0.3, 1):  # A short call is mostly its own start.
            steps[name] = max(16, int(share * args.slice / run(steps[name])))
    slices = [{name: run(steps[name]) for name, run in runners.items()} for _ in range(args.rounds)]
    return {name: np.array([times[name] for times in slices]) for name in runners}


def row(name, peers, most_flops, args):
    runners = {library: make() for library, make in contestants(name, args).items()}
    times, model = race(runners, args), runners["ours"].args[0]
    ours = np.median(times["ours"])
    cells = [f"{np.median(times[x]) * 1e6:,.0f}" if x in times else "" for x in ("ours", *peers)]
    cells += [f"{np.median(times[x] / times['ours']):.2f}×" if x in times else "" for x in peers]
    cells.append(f"{python_calls(model, max(16, int(args.slice / ours))):.0f}")
    measured = products(model) if args.threads == 1 and model.active_engine == "fused" else None
    return cells + (
        [f"{measured[0] / ours:.0%}", f"{measured[1] / measured[0] / most_flops:.0%}"] if measured else ["", ""]
    )


def cpu_name():
    from llvmlite.binding import get_host_cpu_name

    return f"{get_host_cpu_name()} with {th.backends.cpu.get_cpu_capability()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--envs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slice", type=float, default=0.3, help="seconds that a contestant runs in each round")
    parser.add_argument("--before", metavar="FOLDER", help="another checkout of this package, as one more contestant")
    parser.add_argument(
        "--rltools", metavar="PYTHON", help="of a venv for rltools_peer.py, as one more for TD3 and SAC"
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    th.set_num_threads(args.threads)
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads, so the process is held to as many cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    if args.serve:
        return serve(WORKLOADS[args.workloads[0]], args.envs)
    peers = ["SB3", "SBX", *["RLtools"] * bool(args.rltools), *["before"] * bool(args.before)]
    titles = ["workload", "ours", *peers, *(f"against {peer}" for peer in peers)]
    titles += ["Python calls", "in products", "their rate, of the peak"]
    most_flops = peak()
    print(f"{cpu_name()}, Python {platform.python_version()}; one core's peak is {most_flops / 1e9:.0f} GFLOP/s\n")
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    for name in args.workloads:
        print(f"| {name} | {' | '.join(row(name, peers, most_flops, args))} |", flush=True)


if __name__ == "__main__":
    main()
