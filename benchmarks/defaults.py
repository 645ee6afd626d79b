"""The defaults on tasks that are not textbook ones, beside each task's rule, SB3's defaults and fixed horizons.

    python benchmarks/defaults.py run --tasks level machine --agents rule random sb3 auto 0.99,3 0.9,1 --seeds 0 1 2
    python benchmarks/defaults.py report

``auto`` is AxiomDQN or AxiomSAC with no argument, and ``0.9,1`` the same with that gamma and n_steps. The defaults are chosen
on the tuning half of the tasks, and judged on the held-out half. Each run has one thread, and adds a line to defaults.jsonl
when it ends, so a stopped sweep goes on where it was. outside.py says what the motor and the supply chain need.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import outside
import own_tasks
import torch as th
from learning import cpu
from report import table
from stable_baselines3 import DQN, SAC

from sb3_axiom import AxiomDQN, AxiomSAC, Transitions, record_demos, wrap_env

RESULTS = Path(__file__).with_suffix(".jsonl")
UNTRAINED = ("random", "rule")
NAMED_AGENTS = (*UNTRAINED, "sb3", "auto")
SEEDS = range(10_000, 10_100)


class Episode(NamedTuple):
    rewards: list[float]
    terminated: bool


#: Gives an action for each of some envs, from their observations.
Policy = Callable[[dict[gym.Env, Any]], Iterable[Any]]
#: Plays an episode from each of some seeds.
Play = Callable[[Sequence[int]], list[Episode]]


def play(make_env: Callable[[], gym.Env], policy: Policy, seeds: Sequence[int]) -> list[Episode]:
    """The episodes go side by side, so that a network sees a batch."""
    envs = [make_env() for _ in seeds]
    playing = {env: env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)}
    rewards, terminated = defaultdict(list), {}
    while playing:
        for env, action in zip(list(playing), policy(playing), strict=True):
            playing[env], reward, terminated[env], truncated, _ = env.step(action)
            rewards[env].append(float(reward))
            if terminated[env] or truncated:
                del playing[env]
    return [Episode(rewards[env], bool(terminated[env])) for env in envs]


def mean_return(play: Play, seeds: Sequence[int] = SEEDS) -> dict[str, float]:
    return {"score": np.mean([sum(episode.rewards) for episode in play(seeds)])}


def share_won(play: Play) -> dict[str, float]:
    return {"score": np.mean([episode.terminated for episode in play(SEEDS)])}


def motor_score(play: Play, steps: int = 10_000) -> dict[str, float]:
    """1,000 times the mean reward over a fixed number of steps, so that a trip does not end the losses."""
    rewards, trips, seeds = [], [], count(1000)
    while len(rewards) < steps:
        for episode in play([next(seeds) for _ in range(20)]):
            rewards += episode.rewards
            trips.append(episode.terminated and len(rewards) <= steps)
    return {"score": 1000 * np.mean(rewards[:steps]), "trips": sum(trips)}


class Task(NamedTuple):
    make_env: Callable[[], gym.Env]
    steps: int
    score: Callable[[Play], dict[str, float]] = mean_return
    #: Gives the rule for one episode of an env.
    rule: Callable[[Any], Callable[[Any], Any]] = lambda env: lambda _: env.rule()
    #: For a rule that acts through other actions than the agents do.
    make_rule_env: Callable[[], gym.Env] | None = None
    #: Gives our agents' demonstrations, from the seed.
    demos: Callable[[int], Transitions | None] = lambda _: None


def ten_with_slips(seed: int) -> Transitions:
    level = own_tasks.sparse_level()
    return record_demos(level, own_tasks.slipping_demonstrator(level, seed), 10, seed=seed)


TUNING = {
    "level": Task(own_tasks.Level, 20_000, share_won),
    "level-with-demos": Task(own_tasks.sparse_level, 40_000, share_won, demos=ten_with_slips),
    "motor": Task(outside.motor, 50_000, motor_score, outside.pi_controller, partial(outside.motor, rotor_frame=False)),
    "supply-chain": Task(
        outside.supply_chain,
        20_000,
        partial(mean_return, seeds=outside.SUPPLY_CHAIN_SEEDS),
        lambda _: outside.base_stock,
    ),
    "fermenter": Task(own_tasks.Fermenter, 40_000),
    "machine": Task(own_tasks.Machine, 30_000),
}
HELD_OUT = {
    "battery": Task(own_tasks.Battery, 30_000),
    "admission": Task(own_tasks.Admission, 30_000),
    "crossing": Task(own_tasks.Crossing, 30_000),
    "mixer": Task(own_tasks.Mixer, 10_000),
    "fishery": Task(own_tasks.Fishery, 15_000),
}
TASKS = TUNING | HELD_OUT


def one_for_each(make_rule: Callable[[gym.Env], Callable[[Any], Any]]) -> Policy:
    """Each env gets a rule of its own, since a rule may have a state."""
    rules = {}

    def policy(playing: dict[gym.Env, Any]) -> list[Any]:
        rules.update({env: make_rule(env) for env in playing if env not in rules})
        return [rules[env](observation) for env, observation in playing.items()]

    return policy


def greedy(model: Any, playing: dict[gym.Env, Any]) -> np.ndarray:
    rows = list(playing.values())
    batch = {key: np.stack([x[key] for x in rows]) for key in rows[0]} if isinstance(rows[0], dict) else np.stack(rows)
    return model.predict(batch, deterministic=True)[0]


def untrained(task: Task, agent: str, seed: int) -> dict[str, Any]:
    if agent == "rule":
        return task.score(partial(play, task.make_rule_env or task.make_env, one_for_each(task.rule)))
    actions = task.make_env().action_space
    actions.seed(seed)
    return task.score(partial(play, task.make_env, lambda playing: [actions.sample() for _ in playing]))


def trained(task: Task, agent: str, seed: int) -> dict[str, Any]:
    env = task.make_env()
    is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
    if agent == "sb3":  # It refuses a Tuple, and takes a small grid for an image that its convolution cannot read.
        wrap = gym.wrappers.FlattenObservation
        model = (DQN if is_discrete else SAC)("MlpPolicy", wrap(env), seed=seed, device="cpu")
    else:
        wrap, options = wrap_env, {} if agent == "auto" else horizon(agent)
        options |= {"demos": task.demos(seed)}
        model = (AxiomDQN if is_discrete else AxiomSAC)("MultiInputPolicy", env, seed=seed, device="cpu", **options)
    start = time.process_time()
    model.learn(task.steps)
    seconds = round(time.process_time() - start, 2)
    figures = task.score(partial(play, lambda: wrap(task.make_env()), partial(greedy, model)))
    return figures | {"gamma": model.gamma, "n_steps": model.n_steps, "seconds": seconds, "cpu": cpu()}


def horizon(agent: str) -> dict[str, Any]:
    gamma, n_steps = agent.split(",")
    return {"gamma": float(gamma), "n_steps": int(n_steps)}


def agent_name(text: str) -> str:
    return text if text in NAMED_AGENTS else "{gamma},{n_steps}".format(**horizon(text))


def read_results(path: Path) -> dict[tuple[str, str, int, int], dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {(row["task"], row["agent"], row["seed"], row["steps"]): row for row in map(json.loads, lines)}


def run(tasks: list[str], agents: list[str], seeds: list[int], steps: int | None, out: Path) -> None:
    th.set_num_threads(1)
    for name, agent, seed in product(tasks, agents, seeds):
        task = TASKS[name]._replace(steps=steps or TASKS[name].steps)
        row = {"task": name, "agent": agent, "seed": seed, "steps": task.steps}
        if agent in UNTRAINED:  # One line serves every seed and budget.
            row |= {"seed": 0, "steps": 0}
        if tuple(row.values()) not in read_results(out):
            row |= (untrained if agent in UNTRAINED else trained)(task, agent, row["seed"])
            line = json.dumps(row | {"score": round(row["score"], 3)}, separators=(",", ":"))
            with out.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
            print(line, flush=True)


def cell(rows: list[dict[str, Any]]) -> str:
    """The mean score, with the number of seeds and all their trips."""
    if not rows:
        return ""
    score, trips = np.mean([row["score"] for row in rows]), sum(row.get("trips", 0) for row in rows)
    notes = [f"{len(rows)} seed{'s' * (len(rows) > 1)}"] * (rows[0]["steps"] > 0) + [f"{trips} trips"] * (trips > 0)
    return (f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}") + (f" ({', '.join(notes)})" if notes else "")


def against_fixed(runs: dict[str, list[dict[str, Any]]]) -> list[str]:
    """How far auto is behind the best fixed horizon, as a share of the task's range, and its CPU time over theirs.

    The range goes from the random policy's score to the best mean score of all, the rule's included.
    """
    means = {agent: np.mean([row["score"] for row in rows]) for agent, rows in runs.items()}
    fixed = [agent for agent in runs if agent not in NAMED_AGENTS]
    if not fixed or not {"auto", *UNTRAINED} <= runs.keys():
        return ["", ""]
    behind = (max(means[agent] for agent in fixed) - means["auto"]) / (max(means.values()) - means["random"])
    own, theirs = (
        np.median([row["seconds"] for agent in agents for row in runs[agent]]) for agents in (["auto"], fixed)
    )
    return [f"{behind:.1%}", f"{own / theirs:.2f}×"]


def report(seeds: list[int] | None, out: Path) -> None:
    runs = {name: defaultdict(list) for name in TASKS}
    for (name, agent, seed, steps), row in read_results(out).items():
        if agent in UNTRAINED or (steps == TASKS[name].steps and (seeds is None or seed in seeds)):
            runs[name][agent].append(row)
    for title, half in {"tuning half": TUNING, "held-out half": HELD_OUT}.items():
        fixed = sorted({agent for name in half for agent in runs[name]} - {*NAMED_AGENTS}, reverse=True)
        columns = {"random": "random", "rule": "the rule", "sb3": "SB3"}
        columns |= {agent: "γ {gamma}, n {n_steps}".format(**horizon(agent)) for agent in fixed} | {"auto": "auto"}
        lines = [
            [
                f"{name}, {task.steps:,} steps",
                *(cell(runs[name].get(x, [])) for x in columns),
                *against_fixed(runs[name]),
            ]
            for name, task in half.items()
        ]
        print(table([title, *columns.values(), "behind the best fixed", "CPU over fixed"], lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running, reporting = commands.add_parser("run"), commands.add_parser("report")
    running.add_argument("--tasks", nargs="+", choices=TASKS, required=True)
    running.add_argument(
        "--agents", nargs="+", type=agent_name, required=True, help=f"{', '.join(NAMED_AGENTS)} or GAMMA,N"
    )
    running.add_argument("--seeds", nargs="+", type=int, default=[0])
    running.add_argument("--steps", type=int, help="in place of each task's own; the report leaves such runs out")
    reporting.add_argument("--seeds", nargs="+", type=int, help="only these")
    for command, function in ((running, run), (reporting, report)):
        command.add_argument("--out", type=Path, default=RESULTS, help="the file of results")
        command.set_defaults(function=function)
    args = vars(parser.parse_args())
    args.pop("function")(**args)


if __name__ == "__main__":
    main()
