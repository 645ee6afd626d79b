"""Does ``diagnose`` name a planted fault, and keep quiet about a sound run? The set-ups are in broken.py.

python benchmarks/diagnosis.py held-out results.jsonl --checkpoints FOLDER
python benchmarks/diagnosis.py million results.jsonl

A set-up is trained once, and its checkpoint is diagnosed again by each later call.
"""

import argparse
import json
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import broken
import gymnasium as gym
import numpy as np

from sb3_axiom import AxiomDQN, AxiomSAC, Transitions
from sb3_axiom.diagnosis import diagnose, evidence_of

#: Each group's set-ups and seeds. Seed 0 served to tune the checks.
GROUPS = {"tuning": (broken.TUNING, [0]), "sound-tuning": (broken.SOUND, [0])}


def trained(name: str, setup: broken.Setup, seed: int, folder: Path) -> Any:
    env, file = setup.make_env(), folder / f"{re.sub(r'[^a-z0-9]+', '_', name)}_{seed}.zip"
    is_discrete = isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    cls = AxiomDQN if is_discrete else AxiomSAC
    if not file.exists():
        options = ({} if is_discrete else broken.SMALL) | setup.options()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cls("MultiInputPolicy", env, seed=seed, device="cpu", **options).learn(setup.steps).save_checkpoint(file)
    return cls.load_checkpoint(file, device="cpu")


def findings(group: str, folder: Path) -> Iterator[dict[str, Any]]:
    setups, seeds = GROUPS[group]
    for seed in seeds:
        for name, setup in setups.items():
            model = trained(name, setup, seed, folder)
            found = [each.kind for each in model.diagnose()]
            certain = [each.kind for each in diagnose(evidence_of(model, 10_000), only_certain=True)]
            is_right = set(setup.kinds.split()) <= set(found) if setup.kinds else not found
            yield {
                "name": name,
                "seed": seed,
                "planted": setup.kinds,
                "found": found,
                "certain": certain,
                "right": is_right,
            }


def million() -> Iterator[dict[str, Any]]:
    """The time for a full buffer of a million steps: Hopper's or Humanoid's size, with a hidden state to confirm."""
    rng, n_steps = np.random.default_rng(0), 1_000_000
    for n_inputs, n_actions in ((11, 3), (105, 8), (348, 17)):
        actions = rng.uniform(-1, 1, (n_steps, n_actions)).astype(np.float32)
        drive = np.roll(actions, 3, axis=0) @ rng.normal(size=(n_actions, n_inputs)).astype(np.float32)
        spaces = gym.spaces.Box(-np.inf, np.inf, (n_inputs,)), gym.spaces.Box(-1, 1, (n_actions,))
        model = AxiomSAC.from_spaces("MlpPolicy", *spaces, buffer_size=n_steps, device="cpu")
        ends = np.arange(1, n_steps + 1) % 1000 == 0
        model.add_transitions(
            Transitions.from_arrays(drive, actions, drive[:, 0], np.roll(drive, -1, axis=0), None, ends)
        )
        start, clock = time.process_time(), time.perf_counter()
        found = [each.kind for each in model.diagnose()]
        seconds = {
            "cpu_seconds": round(time.process_time() - start, 2),
            "seconds": round(time.perf_counter() - clock, 2),
        }
        start = time.process_time()
        diagnose(evidence_of(model, 10_000), only_certain=True)
        yield {
            "inputs": n_inputs,
            "found": found,
            **seconds,
            "certain_cpu_seconds": round(time.process_time() - start, 3),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("group", choices=[*GROUPS, "million"])
    parser.add_argument("results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("--checkpoints", type=Path, default=Path("logs/diagnosis"))
    args = parser.parse_args()
    with args.results.open("a", encoding="utf-8") as file:
        for row in million() if args.group == "million" else findings(args.group, args.checkpoints):
            print(line := json.dumps({"group": args.group, **row}), flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
