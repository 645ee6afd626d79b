"""The runs behind the README's results, each on one thread.

python plugins/fleet/experiments.py recommended --seeds 5
"""

import argparse
import resource
import time
from pathlib import Path

import axiom_fleet
import gymnasium as gym
import torch as th
from sb3_axiom.zoo.experiment import Experiment
from sb3_axiom.zoo.learner import build

from sb3_axiom import AxiomQRDQN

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
FLEETS = {
    "defaults": {},
    "defaults-small": {"n_urban": 10, "n_rural": 15, "horizon": 50, "cost_weight": 0.0005},
    "defaults-harsh": {"n_urban": 30, "n_rural": 30, **HARSH},
}
FILES = {"recommended": "qrdqn.yml", "year": "qrdqn_year.yml", "large": "qrdqn_large.yml"}


def with_defaults(name, seed, steps):
    env = gym.make("BridgeFleet-v0", **FLEETS[name])
    model = AxiomQRDQN("MlpPolicy", env, policy_kwargs={"shared_components": True}, seed=seed)
    return model.learn(steps or 60_000), env.unwrapped.fleet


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
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="in place of the run's own budget")
    args = parser.parse_args()
    th.set_num_threads(1)
    for name in args.names:
        for seed in range(args.seeds):
            start = time.process_time()
            model, fleet = (with_config if name in FILES else with_defaults)(name, seed, args.steps)
            seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            result = axiom_fleet.score(model, fleet)
            print(
                f"{name}, seed {seed}: {result.mean:,.1f} ± {result.standard_error:.1f} of {result.optimum:,.1f} "
                f"({result.mean / result.optimum:.1%}); {seconds:.0f} s, {memory:.1f} GB at the process's peak, "
                f"{model.info()['n_parameters']:,} "
                f"weights, {model.active_engine} engine",
                flush=True,
            )


if __name__ == "__main__":
    main()
