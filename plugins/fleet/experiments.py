"""The runs behind the README's results, each on one thread.

python plugins/fleet/experiments.py recommended --seeds 0 1 2 3 4
"""

import argparse
import resource
import time
from pathlib import Path

import axiom_fleet
import gymnasium as gym
import torch as th
from axiom_fleet.caps import returns_by_cap

from sb3_axiom import AxiomQRDQN
from sb3_axiom.zoo import Experiment, build

CONFIGS = Path(axiom_fleet.__file__).parent / "zoo_configs"
# Three works on bridges that age four to five times as fast: nothing, a repair of one grade, and a replacement.
HARSH = {
    "transitions": [
        [[0.95, 0.05, 0], [0, 0.92, 0.08], [0, 0, 1]],
        [[0.98, 0.02, 0], [0.5, 0.5, 0], [0, 0.3, 0.7]],
        [[1, 0, 0], [1, 0, 0], [1, 0, 0]],
    ],
    "costs": [0, 3000, 12_000],
}
# Pumps: nothing, a tune-up that makes one Good for a year or so, and a rebuild that makes it Fair for decades. With money for
# all, yearly tune-ups are best. With two works a year for 40 pumps, rebuilds are.
PUMPS = {
    "transitions": [[[0.3, 0, 0.7], [0, 0.98, 0.02], [0, 0, 1]], [[1, 0, 0]] * 3, [[0, 1, 0]] * 3],
    "costs": [0, 1000, 1000],
    "cost_weight": 0.0002,
}
FLEETS = {
    "defaults": {},
    "defaults-small": {"n_urban": 10, "n_rural": 15, "horizon": 50, "cost_weight": 0.0005},
    "defaults-harsh": {"n_urban": 30, "n_rural": 30, **HARSH},
    "cap-15000": {"cap": 15_000},
    "cap-8000": {"cap": 8000},
    "pumps": {"n_urban": 10, "n_rural": 30, "cap": 2000, **PUMPS},
}
FILES = {
    "recommended": "qrdqn.yml",
    "year": "qrdqn_year.yml",
    "large": "qrdqn_large.yml",
    "any-cap": "qrdqn_any_cap.yml",
}


def with_defaults(name, seed, steps, cut_down=False):
    """:param cut_down: Learn with no cap, and get the budget only afterwards."""
    fleet = axiom_fleet.Fleet(**FLEETS[name])
    env = gym.make("BridgeFleet-v0", **FLEETS[name] | ({"cap": None} if cut_down else {}))
    options = {"policy_kwargs": {"shared_components": True}, "budget": env.unwrapped.fleet.budget, "seed": seed}
    model = AxiomQRDQN("MlpPolicy", env, **options).learn(steps or (100_000 if fleet.caps else 60_000))
    model.budget = fleet.budget
    return model, fleet


def with_config(name, seed, steps):
    changes = {} if th.cuda.is_available() else {"mixed_precision": False}  # Many CPUs only emulate it.
    experiment = Experiment.from_config(
        "qrdqn", "BridgeFleet-v0", CONFIGS / FILES[name], changes, seed=seed, eval_freq=0
    ).resolved()
    with build(experiment) as learner:
        model = learner.model.learn(steps or experiment.config["n_timesteps"])
        return model, model.env.get_attr("fleet")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*FILES, *FLEETS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--cut-down", action="store_true", help="learn with no cap, and keep it only when scored")
    parser.add_argument("--steps", type=int, help="in place of the run's own budget")
    args = parser.parse_args()
    if args.cut_down and FILES.keys() & args.names:
        parser.error("--cut-down does not apply to a run from a config")
    th.set_num_threads(1)
    for name in args.names:
        for seed in args.seeds:
            start = time.process_time()
            if name in FILES:
                model, fleet = with_config(name, seed, args.steps)
            else:
                model, fleet = with_defaults(name, seed, args.steps, args.cut_down)
            seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            result = axiom_fleet.score(model, fleet, 2000 if fleet.caps else 500)
            if fleet.observes_cap:
                print(returns_by_cap(model, fleet).round(1))
            elif fleet.caps:
                result = result._replace(optimum=axiom_fleet.bound(fleet))
            print(
                f"{name}, seed {seed}: {result.mean:,.1f} ± {result.standard_error:.1f} of {result.optimum:,.1f}; "
                f"{seconds:.0f} s, {memory:.1f} GB at the process's peak, "
                f"{model.info()['n_parameters']:,} weights, {model.active_engine} engine",
                flush=True,
            )


if __name__ == "__main__":
    main()
