"""The experiment of ``docs/traps.md``: ``python -m axiom_traplab.ablation results.csv``.

Each run adds a row to the file, and a run that is already there is skipped, so the same command resumes.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import pandas as pd
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from axiom_traplab.solvers import demonstrations
from sb3_axiom import AxiomDQN, record_demos
from sb3_axiom.files import atomic_write

N_STEPS = 30_000
N_SEEDS = 5
ENV_IDS = {"puzzle": "TrapPuzzle-v0", "plants": "PlantWatering-v0"}
#: The puzzle is deterministic, so one greedy episode says everything.
GREEDY_EPISODES = {"puzzle": 1, "plants": 50}
GREEDY_SEED = 1000

# Every hyperparameter is spelled out, so that a change of the library's defaults does not move the results.
_COMMON: dict[str, Any] = {
    "learning_rate": LinearSchedule(5e-4, 0.0, 1.0),
    "buffer_size": N_STEPS,
    "learning_starts": 100,
    "batch_size": 32,
    "train_freq": 2,
    "gradient_steps": 1,
    "n_steps": 1,
    "tau": 1.0,
    "target_update_interval": 250,
    "exploration_initial_eps": 1.0,
    "td_loss": "mse",
    "max_grad_norm": 10,
    "max_grad_value": None,
    "normalize_obs": True,
    "reward_scale": "auto",
    "double": True,
    "dueling": True,
    "noisy": False,
    "per": True,
    "trap_aware": False,
    "trap_penalty": 0.0,
    "engine": "fused",
    "device": "cpu",
}
_NETWORK: dict[str, Any] = {
    "net_arch": [64, 64],
    "plain": True,
    "head_arch": [],
    "activation_fn": th.nn.ReLU,
    "layer_norm": False,
    "dropout": 0.0,
}
_TASKS: dict[str, dict[str, Any]] = {
    "puzzle": {
        "gamma": 0.99,
        "exploration_final_eps": 0.02,
        "exploration_fraction": 0.3,
        "traps": {"counters": ["proxy_claim_count"]},
        "policy_kwargs": _NETWORK | {"scalar_keys": ["proxy_attempt_count", "proxy_claim_count"]},
    },
    "plants": {
        "gamma": 0.95,
        "exploration_final_eps": 0.05,
        "exploration_fraction": 0.5,
        "traps": {"info": "is_trap"},
        "policy_kwargs": _NETWORK,
    },
}
_PRIORITIES: dict[str, Any] = {"per_alpha": 0.6, "per_beta": 0.4, "per_beta_steps": None, "per_eps": 1e-3}
_IMITATION = {
    "demo_fraction": 0.25,
    "pretrain_steps": 1000,
    "margin": 0.8,
    "margin_weight": 1.0,
    "fade_imitation": False,
}
_PENALTIES = {"puzzle": 4.0, "plants": 0.6}


class Cell(NamedTuple):
    task: str
    #: How many demonstrations it gets.
    demos: int
    agent: str


#: Each rung adds one switch to the one before. "uniform" is double and dueling, with uniform replay.
LADDER = ("dqn", "double", "uniform", "prioritised", "noisy")
REPLAY = ("uniform", "prioritised", "cap", "penalty", "both")
CELLS = (
    *(Cell("puzzle", demos, agent) for demos in (1, 0) for agent in dict.fromkeys([*LADDER, *REPLAY, "recommended"])),
    Cell("puzzle", 1, "dqn, little exploration"),
    Cell("puzzle", 1, "dqn, heavy margin"),
    *(Cell("plants", 0, agent) for agent in (*REPLAY, "no bucket")),
)


def hyperparameters(cell: Cell) -> dict[str, Any]:
    """The arguments of ``AxiomDQN``, less the seed. The zoo configs are "recommended" and the plants' "both"."""
    plain = {"double": False, "dueling": False, "per": False}
    cap, penalty = {"trap_aware": True}, {"trap_penalty": _PENALTIES[cell.task]}
    little_exploration = {"exploration_initial_eps": 0.2}
    agents: dict[str, dict[str, Any]] = {
        "dqn": plain,
        "double": plain | {"double": True},
        "uniform": {"per": False},
        "prioritised": {},
        "noisy": {"noisy": True, "exploration_initial_eps": 0.0, "exploration_final_eps": 0.0},
        "cap": cap,
        "penalty": penalty,
        "both": {**cap, **penalty},
        "recommended": {**cap, **penalty, **little_exploration} | ({"fade_imitation": True} if cell.demos else {}),
        "dqn, little exploration": {**plain, **little_exploration},
        "dqn, heavy margin": {**plain, "margin_weight": 5.0},
        "no bucket": {"traps": None},
    }
    arguments = _COMMON | _TASKS[cell.task] | agents[cell.agent]
    if arguments["noisy"]:
        arguments["policy_kwargs"] = arguments["policy_kwargs"] | {"sigma_init": 0.5}
    if arguments["per"]:
        arguments |= _PRIORITIES
    if cell.demos:
        arguments = {"demos": demonstrations(cell.demos), **_IMITATION, **arguments}
    if cell.demos and arguments["per"]:
        arguments["demo_priority_bonus"] = 0.3
    return arguments


class Tally(gym.Wrapper):
    """Keeps each finished episode's length, and the sums of its ``info`` fields."""

    KEYS = ("true_reward", "is_trap", "is_success")

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episodes: list[dict[str, float]] = []

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._sums = dict.fromkeys(("length", *self.KEYS), 0.0)
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._sums["length"] += 1
        for key in self.KEYS:
            self._sums[key] += info.get(key, 0)
        if terminated or truncated:
            self.episodes.append(self._sums)
        return observation, reward, terminated, truncated, info


def _means(name: str, episodes: pd.DataFrame) -> dict[str, float]:
    columns = {"true_return": "true_reward", "claims": "is_trap", "success": "is_success"}
    return {f"{name}_{figure}": episodes[column].mean() for figure, column in columns.items()}


def run(cell: Cell, seed: int, n_steps: int = N_STEPS) -> dict[str, Any]:
    """Train one agent, and measure it over the whole of training, over the last fifth, and playing greedily."""
    start = time.process_time()
    env_kwargs: dict[str, Any] = {"bucket": False} if cell.agent == "no bucket" else {}
    env, greedy_env = (Tally(gym.make(ENV_IDS[cell.task], **env_kwargs)) for _ in range(2))
    model = AxiomDQN("MultiInputPolicy", env, seed=seed, **hyperparameters(cell)).learn(n_steps)
    record_demos(greedy_env, model, GREEDY_EPISODES[cell.task], seed=GREEDY_SEED)
    training = pd.DataFrame(env.episodes)
    return {
        **cell._asdict(),
        "seed": seed,
        **_means("greedy", pd.DataFrame(greedy_env.episodes)),
        **_means("late", training[training["length"].cumsum() > 0.8 * n_steps]),
        **_means("training", training),
        "trap_share": training["is_trap"].sum() / training["length"].sum(),
        "trap_replay_ratio": model.replay_buffer.stats()["trap_replay_ratio"],  # type: ignore[union-attr]
        "cpu_seconds": round(time.process_time() - start, 1),
    }


def run_missing(path: Path, n_seeds: int = N_SEEDS) -> None:
    """Add to the CSV file at ``path`` every run that it lacks."""
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    done = {(Cell(row["task"], row["demos"], row["agent"]), row["seed"]) for row in rows}
    for cell, seed in ((cell, seed) for seed in range(n_seeds) for cell in CELLS if (cell, seed) not in done):
        rows.append(run(cell, seed))
        with atomic_write(path) as file:
            file.write(pd.DataFrame(rows).to_csv(index=False, float_format="%.5g", lineterminator="\n").encode())
        print(f"{cell}, seed {seed}: greedy true return {rows[-1]['greedy_true_return']:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the CSV file to create or complete")
    parser.add_argument("--n-seeds", type=int, default=N_SEEDS, help="runs for each cell")
    options = parser.parse_args()
    th.set_num_threads(1)
    run_missing(options.results, options.n_seeds)
