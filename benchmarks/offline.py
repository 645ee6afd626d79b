"""``fit`` and ``estimate`` against known truths: the operators' plants, and ICU-Sepsis.

    python benchmarks/offline.py fit motor steady calibration sepsis scale    # whatever offline.jsonl does not hold yet
    VENV/bin/python benchmarks/offline.py d3rlpy                        # a venv that has d3rlpy as well
    python benchmarks/offline.py report

Each run has one thread, and its time is the process's CPU time. ``sepsis`` and ``calibration`` need
``pip install --no-deps icu-sepsis``. The methods were worked out on seeds below 10 and from 100 up, and for the
motor on 10 to 24, so it adds 20 to its seed.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import axiom_operators as ops
import numpy as np
import pandas as pd
import torch as th
from axiom_plants.rig import rig_p
from sepsis import Sepsis

from sb3_axiom import Transitions, fit
from sb3_axiom.data import prepare
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.estimator import Estimator

GAMMA, ROWS, FIRST_SEED = 0.99, 20_000, 10
FIGURES = ("verdict", "is_covered", "value", "logged", "gain", "interval", "second_gain", "coverage", "variation")


def figures(estimate):
    alarms = [f"{check.name} {check.result}" for check in estimate.checks if not check.passed]
    return {name: getattr(estimate, name) for name in FIGURES} | {"alarms": alarms}


def source(plant, rows, seed, noise=ops.logs.NOISE):
    return {"path": ops.make_log(plant, rows, noise, seed), **plant.options}


def timed_fit(log, **options):
    start = time.process_time()
    result = fit(log, **options)
    tried = [[x.name, x.estimate.gain, x.estimate.interval[0], x.estimate.coverage] for x in result.candidates]
    chosen = next(x.name for x in result.candidates if x.chosen)
    return result.model, {"seconds": time.process_time() - start, "chosen": chosen, "tried": tried} | figures(
        result.estimate
    )


def scores(plant, policy, noise=ops.logs.NOISE, codebook=None):
    earned, operator = ops.true_return(plant, policy, codebook, noise=noise), ops.operator_return(plant, noise)
    return {"return": earned, "operator": operator}


def run_fit(name, seed, noise=ops.logs.NOISE):
    plant = ops.PLANTS[name]
    model, result = timed_fit(source(plant, ROWS, seed, noise), seed=seed)
    truth = ops.true_return(plant, model, None, GAMMA, noise, 48) - ops.operator_return(plant, noise, GAMMA, 48)
    yield result | scores(plant, model, noise) | {"true_gain": truth}


def drive(rule, n_steps, n_motors, seed):
    """The motor of the plants plugin's ``Rig``: ``[steps, motors]`` measurements, volts and rewards."""
    rng, speed, steps = np.random.default_rng(seed), np.zeros(n_motors), []
    for step in range(n_steps):
        if step % 50 == 0:
            reference = rng.uniform(-60, 60, n_motors)
        measured = np.column_stack([speed + rng.normal(0, 0.3, n_motors), reference]).astype(np.float32)
        volts = np.clip(rule(measured, rng), -12, 12).astype(np.float32)
        speed = speed + 0.15 * (10 * volts - speed - 10 * np.tanh(speed / 5))
        steps.append((measured, volts, -np.abs(speed - reference)))
    return [np.array(column) for column in zip(*steps, strict=True)]


def run_motor(_, seed):
    """The operator is a sluggish P controller with 3 V of noise. The best known is ``rig_p``."""

    def operator(measured, rng):
        return 0.15 * (measured[:, 1] - measured[:, 0]) + rng.normal(0, 3, len(measured))

    measured, volts, rewards = drive(operator, ROWS // 2 + 1, 1, seed)
    model, result = timed_fit(Transitions.from_arrays(measured[:, 0], volts[:-1], rewards[:-1, 0]), seed=seed)
    rules = {
        "return": lambda x, _: model.predict(x, deterministic=True)[0][:, 0],
        "operator": operator,
        "best": lambda x, _: rig_p(x.T, None)[0],
    }
    yield result | {name: float(drive(rule, 500, 40, 999)[2].mean()) for name, rule in rules.items()}


def run_sepsis(_, seed):
    task = Sepsis()
    model, result = timed_fit(task.log(ROWS, seed), gamma=1.0, seed=seed)
    yield result | {
        "return": task.survival(model.predict(task.features, deterministic=True)[0]),
        "operator": task.survival(),
    }


def run_scale(rows, seed):
    """In a process of its own, whose peak memory is then this fit's. Linux only: ``ru_maxrss`` would count the parent's."""
    log = source(ops.PLANTS["battery"], rows, seed)
    model, result = timed_fit(log, seed=seed)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    yield result | scores(ops.PLANTS["battery"], model) | {"megabytes": peak / 1e6}


def rules(plant):
    """Good ones, bad ones, ones close to the operator, and ones that leave the log."""

    def changed(rule, **changes):
        return lambda seen: {
            key: changes.get(key.replace("-", ""), lambda x, _: x)(x, seen) for key, x in rule(seen).items()
        }

    def fixed(value):
        return lambda x, _: np.full(len(x), value)

    own = {
        "battery": {
            "by price": lambda s: {"Order": np.select([s["Price"] < 55, s["Price"] > 110], ["buy", "sell"], "hold")},
            "idle": changed(plant.operator, Order=fixed("hold")),
            "against the price": changed(plant.operator, Order=lambda _, s: np.where(s["Price"] > 80, "buy", "sell")),
            "early": lambda s: plant.operator({**s, "Hour": (s["Hour"] + 3) % 24}),
        },
        "greenhouse": {
            "warmer": changed(plant.operator, Setpoint=lambda x, _: x + 3),
            "cooler": changed(plant.operator, Setpoint=lambda x, _: x - 3),
            "by daylight": changed(plant.operator, Setpoint=lambda x, _: np.where(x > 18.5, 22.0, 15.5)),
            "hottest": changed(plant.operator, Setpoint=fixed(28.0)),
        },
        "filter": {
            "washes sooner": lambda s: plant.operator({**s, "Clogging": s["Clogging"] + 25}),
            "never washes": lambda s: plant.operator({**s, "Clogging": 0 * s["Clogging"]}),
            "slower": changed(plant.operator, Flow=lambda x, _: x - 15),
            "flat out": changed(plant.operator, Flow=fixed(100.0)),
        },
    }  # fmt: skip
    return {"the operator's rule": plant.operator, "expert": plant.expert, **own[plant.name]}


def plant_pairs(name, rows, noise, seed):
    plant = ops.PLANTS[name]
    prepared = prepare(source(plant, rows, seed, noise))
    book, operator = prepared.log.codebook, ops.operator_return(plant, noise, GAMMA, machines=480)
    for label, rule in rules(plant).items():
        truth = ops.rule_return(plant, rule, GAMMA, noise, machines=480)
        yield prepared, label, Batched(rule, book, prepared.action_space), truth - operator, operator


class Batched:
    """A rule on a plant's columns, asked for many rows at a time."""

    def __init__(self, rule, codebook, action_space):
        self.rule, self.book, self.space = rule, codebook, action_space

    def predict(self, observations, deterministic=True):
        readings = zip(self.book.inputs, self.book.contract(observations).T, strict=True)
        decisions = self.rule(
            {x.name: np.array(x.categories)[y.astype(int)] if x.categories else y for x, y in readings}
        )
        columns = [
            np.array(x.codes, int)[[x.labels.index(word) for word in decisions[x.name]]]
            if x.labels
            else decisions[x.name]
            for x in self.book.actions
        ]
        if len(columns) == 1:
            return columns[0], None
        sizes = [box.shape[0] for box in self.space[1]]
        return [(job, [np.full(n, flow) for n in sizes]) for job, flow in zip(*columns, strict=True)], None


def sepsis_pairs(episodes, seed):
    task = Sepsis()
    prepared, differences = prepare(task.log(episodes, seed)), task.clinicians
    values = task.moves[:, :, :713] @ task.values(differences) + task.moves[:, :, 714]
    is_usual = differences >= 0.3 * differences.max(axis=1, keepdims=True)
    tables = {
        "commonest": differences.argmax(axis=1),
        "best of the usual": np.where(is_usual, values, -1).argmax(axis=1),
        "worst of the usual": np.where(is_usual, values, 2).argmin(axis=1),
        "rarest": differences.argmin(axis=1),
    }
    states = {features.tobytes(): state for state, features in enumerate(task.features)}
    for label, table in tables.items():
        truth = task.survival(table) - task.survival()
        yield prepared, label, lambda obs, table=table: table[states[obs.tobytes()]], truth, task.survival()


def run_calibration(case, seed):
    name, rows, noise = case.split()
    seed, estimator = seed + int(rows) + round(100 * float(noise)), None
    pairs = sepsis_pairs(int(rows), seed) if name == "sepsis" else plant_pairs(name, int(rows), float(noise), seed)
    for prepared, label, policy, truth, operator in pairs:
        # As estimate() does, with what does not depend on the policy done once.
        estimator = estimator or Estimator(
            Dataset(*prepared, 1.0 if name == "sepsis" else GAMMA), np.random.default_rng(seed)
        )
        yield {"policy": label, "true_gain": truth, "operator": operator} | figures(estimator.estimate(policy))


def run_d3rlpy(case, seed):
    """At its defaults, but with its scalers for observations and actions. It has no default number of steps."""
    import d3rlpy

    name, algorithm, steps = case.split()
    log, _, space = prepare(source(ops.PLANTS[name], ROWS, seed))
    d3rlpy.seed(seed)
    start, is_discrete = time.process_time(), name == "battery"
    ends = np.append((log.observations[1:] != log.next_observations[:-1]).any(axis=1), True)
    dataset = d3rlpy.dataset.MDPDataset(log.observations.astype(np.float32), log.actions, log.rewards, 0 * ends, ends)
    scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    scalers |= {} if is_discrete else {"action_scaler": d3rlpy.preprocessing.MinMaxActionScaler()}
    model = getattr(d3rlpy.algos, f"{algorithm}Config")(**scalers).create()
    model.fit(dataset, int(steps), int(steps), show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
    seconds = time.process_time() - start

    class Policy:
        def predict(self, observations, deterministic):
            actions = model.predict(observations)
            return actions if is_discrete else actions.clip(space.low, space.high), None

    yield {"seconds": seconds, "version": d3rlpy.__version__} | scores(
        ops.PLANTS[name], Policy(), codebook=log.codebook
    )


CALIBRATION = [f"{name} {log}" for name in ops.PLANTS for log in ("2000 0.3", "20000 0.3", "6000 0.1", "6000 0.6")]
#: What runs a task, its cases, and how many seeds each has.
TASKS = {
    "fit": (run_fit, list(ops.PLANTS), 5),
    "steady": (lambda name, seed: run_fit(name, seed, noise=0.0), list(ops.PLANTS), 1),
    "calibration": (run_calibration, [*CALIBRATION, "sepsis 1000 0", "sepsis 10000 0"], 1),
    "motor": (lambda case, seed: run_motor(case, seed + 20), ["motor"], 5),
    "sepsis": (run_sepsis, ["sepsis"], 10),
    "scale": (run_scale, [15 * ROWS], 1),
    "d3rlpy": (run_d3rlpy, ["battery DiscreteCQL 10000", "battery DiscreteBCQ 10000", "greenhouse TD3PlusBC 5000"], 1),
}


def report(results):
    table = pd.DataFrame(results)
    pairs, runs = table[table.task == "calibration"], table[table.task != "calibration"]
    if len(runs):
        best = runs.case.map(lambda case: getattr(ops.PLANTS.get(str(case).split()[0]), "best", np.nan))
        best = best.fillna(runs.get("best", np.nan))
        runs = runs.assign(closed=(runs["return"] - runs.operator) / (best - runs.operator))
        shown = "task case seed operator return closed chosen verdict value gain true_gain coverage seconds megabytes"
        print(runs.reindex(columns=shown.split()).dropna(axis=1, how="all").round(3).to_string(index=False))
    if len(pairs):
        covered = pairs[pairs.is_covered.astype(bool)]
        holds = [low <= truth <= high for (low, high), truth in zip(covered.interval, covered.true_gain, strict=True)]
        # Clearly better: by a tenth of the way to the best known return, in the same discounted units.
        gaps = {name: (x.best - ops.operator_return(x)) / ops.HORIZON / (1 - GAMMA) for name, x in ops.PLANTS.items()}
        clear = covered[covered.true_gain > 0.1 * covered.case.map(lambda x: gaps.get(x.split()[0], 0.8751 - 0.7818))]
        worse, better = pairs[pairs.true_gain < 0], pairs[pairs.true_gain > 0]
        print(f"{len(pairs)} pairs, {len(covered)} covered, and the interval holds the truth in {sum(holds)} of those")
        print(f"{len(worse)} truly worse, and {(worse.verdict == 'better').sum()} of them called better")
        print(f"{len(better)} truly better, and {(better.verdict == 'worse').sum()} of them called worse")
        print(f"{len(clear)} covered and clearly better, and {(clear.verdict == 'better').sum()} of them called so")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=[*TASKS, "report"])
    parser.add_argument("--cases", nargs="+", help="only these")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    args = parser.parse_args()
    th.set_num_threads(1)

    def read():
        return [json.loads(line) for line in args.results.read_text().splitlines()] if args.results.exists() else []

    for task in args.tasks:
        if task == "report":
            report(read())
            continue
        run, cases, n_seeds = TASKS[task]
        for seed in args.seeds or range(FIRST_SEED, FIRST_SEED + n_seeds):
            for case in (x for x in cases if not args.cases or str(x) in args.cases):
                key = {"task": task, "case": case, "seed": seed}
                if any(key.items() <= result.items() for result in read()):
                    continue
                if task == "scale" and len(args.cases or ()) != 1:
                    flags = ["--cases", str(case), "--seeds", str(seed), "--results", args.results]
                    subprocess.run([sys.executable, __file__, task, *flags], check=True)
                    continue
                lines = [json.dumps(key | result) + "\n" for result in run(case, seed)]
                with args.results.open("a") as file:
                    file.writelines(lines)


if __name__ == "__main__":
    main()
