"""Does ``diagnose`` name a planted fault, and keep quiet about a sound run? The set-ups are in faults.py.

python benchmarks/diagnosis.py held-out results.jsonl --checkpoints FOLDER
python benchmarks/diagnosis.py million results.jsonl

A set-up is trained once, and its checkpoint is diagnosed again by each later call.
"""

import argparse
import json
import re
import textwrap
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faults
import gymnasium as gym
import numpy as np
import outside

from sb3_axiom import AxiomDQN, AxiomSAC, Transitions, record_demos
from sb3_axiom.diagnosis import diagnose, evidence_of

#: Each group's set-ups and seeds. Seed 0 served to tune the checks.
GROUPS = {
    "tuning": (faults.TUNING, [0]),
    "held-out": (faults.HELD_OUT, [1]),
    "sound": (faults.SOUND, [1]),
    "sound-held-out": (faults.SOUND_HELD_OUT, [1, 2]),
}


def trained(name: str, setup: faults.Setup, seed: int, folder: Path) -> Any:
    env, file = setup.make_env(), folder / f"{re.sub(r'[^a-z0-9]+', '_', name)}_{seed}.zip"
    is_discrete = isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    cls = AxiomDQN if is_discrete else AxiomSAC
    if not file.exists():
        options = ({} if is_discrete else faults.SMALL) | setup.options()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cls("MultiInputPolicy", env, seed=seed, **options | {"device": "cpu"}).learn(setup.steps).save_checkpoint(
                file
            )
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


def pasted(message: str) -> dict[str, Any]:
    """The arguments that a user gets by pasting the rule of a loophole's finding."""
    namespace: dict[str, Any] = {}
    exec(textwrap.dedent("\n".join(line for line in message.splitlines() if line.startswith(" "))), namespace)
    return {"traps": namespace["loophole"], "trap_penalty": float(message.rpartition("=")[2].rstrip("."))}


def cures(folder: Path) -> Iterator[dict[str, Any]]:
    """Each loophole's true score: as exploited, in a new run with the proposed rule, and in the old model with it."""
    for seed in (2, 3):
        for name, (setup, key) in faults.LOOPHOLES.items():
            model = trained(name, setup, seed, folder)
            row = {"name": name, "seed": seed, "exploiting": true_score(model, setup, key)}
            if rules := [pasted(x.message) for x in model.diagnose() if "def loophole" in x.message]:
                model.save(folder / "old.zip")
                options = setup.options() | rules[0]
                new = AxiomDQN("MultiInputPolicy", setup.make_env(), seed=seed + 10, **options)
                kept = {"demos": options["demos"]} if "demos" in options else {}
                old = AxiomDQN.load(folder / "old.zip", setup.make_env(), **kept, **rules[0])
                row |= {x: true_score(each.learn(setup.steps), setup, key) for x, each in (("new", new), ("old", old))}
            yield row


def true_score(model: Any, setup: faults.Setup, key: str | None) -> float:
    """The mean sum of an ``info`` key over 30 fresh episodes, or else the share of them that terminates."""
    log = record_demos(setup.make_env(), model, 30, seed=1000)
    return round(float((log.infos[key] if key else log.terminations).sum() / 30), 2)


def advice(folder: Path) -> Iterator[dict[str, Any]]:
    """The supply chain as it comes, and with the bounds and the end that its findings ask for."""
    setup = faults.TUNING["supply chain"]
    for seed in range(3):
        model = trained("supply chain", setup, seed, folder)
        found = {each.kind: each.message for each in model.diagnose()}
        low, high = (np.array(json.loads(x), np.float32) for x in re.findall(r"=(\[.*?\])", found["action_range"]))

        def mended(space: gym.Space = gym.spaces.Box(low, high)) -> gym.Env:  # noqa: B008
            env = faults.acting(setup.make_env(), lambda action: action, space)
            return faults.Edited(env, lambda _, obs, reward, __, cut, info: (obs, reward, cut, False, info))

        after = trained("supply chain mended", setup._replace(make_env=mended), seed, folder)
        seeds = outside.SUPPLY_CHAIN_SEEDS
        scores = [
            np.mean([record_demos(setup.make_env(), x, 1, n).rewards.sum() for n in seeds]) for x in (model, after)
        ]
        yield {"seed": seed, "found": [*found], "high": high.tolist(), "scores": np.round(scores, 1).tolist()}


def million() -> Iterator[dict[str, Any]]:
    """The time for a full buffer of a million steps: Hopper's or Ant's size, with a hidden state to confirm."""
    rng, n_steps = np.random.default_rng(0), 1_000_000
    for n_inputs, n_actions in ((11, 3), (105, 8)):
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
    parser.add_argument("group", choices=[*GROUPS, "cures", "advice", "million"])
    parser.add_argument("results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("--checkpoints", type=Path, default=Path("logs/diagnosis"))
    args = parser.parse_args()
    with args.results.open("a", encoding="utf-8") as file:
        others = {"cures": cures(args.checkpoints), "advice": advice(args.checkpoints), "million": million()}
        for row in others.get(args.group) or findings(args.group, args.checkpoints):
            print(line := json.dumps({"group": args.group, **row}), flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
