"""Find each plant's best known return: python plugins/operators/best.py > plugins/operators/best.csv"""

import gymnasium as gym
from axiom_operators import PLANTS, operator_return, rule_return, true_return

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomTD3

CLASSES = {"battery": AxiomDQN, "greenhouse": AxiomTD3, "filter": AxiomHybrid}
STEPS, SEEDS = 100_000, (0, 1)

if __name__ == "__main__":
    print("plant,policy,return")
    for name, plant in PLANTS.items():
        print(f"{name},operator,{operator_return(plant):.1f}")
        print(f"{name},operator with no noise,{operator_return(plant, noise=0):.1f}")
        print(f"{name},expert,{rule_return(plant, plant.expert):.1f}")
        for seed in SEEDS:
            env = gym.make(f"{name.title()}-v0")
            model = CLASSES[name]("MlpPolicy", env, gamma=0.95, policy_kwargs={"net_arch": [64, 64]}, seed=seed)
            earned = true_return(plant, model.learn(STEPS), env.get_wrapper_attr("codebook"))
            print(f"{name},{type(model).__name__} seed {seed},{earned:.1f}", flush=True)
