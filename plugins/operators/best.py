"""Print rows of ``best.csv``: python plugins/operators/best.py battery greenhouse filter"""

import sys

import gymnasium as gym
from axiom_operators import PLANTS, operator_return, rule_return, true_return

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomTD3

RUNS = {"battery": (AxiomDQN, 100_000), "greenhouse": (AxiomTD3, 40_000), "filter": (AxiomHybrid, 40_000)}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        plant, env, (cls, steps) = PLANTS[name], gym.make(f"{name.title()}-v0"), RUNS[name]
        print(f"{name},operator,{operator_return(plant):.1f}")
        print(f"{name},operator with no noise,{operator_return(plant, noise=0):.1f}")
        print(f"{name},expert,{rule_return(plant, plant.expert):.1f}")
        model = cls("MlpPolicy", env, gamma=0.95, policy_kwargs={"net_arch": [64, 64], "plain": True}, seed=0).learn(
            steps
        )
        earned = true_return(plant, model, env.get_wrapper_attr("codebook"))
        print(f"{name},{cls.__name__} seed 0,{earned:.1f}", flush=True)
