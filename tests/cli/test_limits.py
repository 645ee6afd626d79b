"""``limits`` in a run, and in the commands that judge its policy."""

import json

import gymnasium as gym
import pandas as pd
import pytest

from sb3_axiom import AxiomDQN
from sb3_axiom.zoo import Run
from tests.learner.test_limits import Offers, assert_takes_the_best
from tests.zoo.helpers import tiny

if "Offers-v0" not in gym.registry:
    gym.register("Offers-v0", Offers)


def greedy_rule(obs):
    return 1


@pytest.mark.parametrize(("limit", "value"), [("3", 3), ("{'per_step':0.3}", 0.3)])
def test_a_run_ships_a_policy_that_keeps_its_limit_and_shows_that(limit, value, succeed, tmp_path):
    settings = [f"limits:{{'cost':{limit}}}", "gamma:0.5", "n_steps:1", "batch_size:32", "learning_rate:0.003"]
    flags = tiny(tmp_path, *settings, env="Offers-v0", steps=5000)
    succeed("train", *flags, "--eval-freq", "250", "--eval-episodes", "2", "--seed", "0")
    run = Run(tmp_path / "logs/dqn/Offers-v0_1")
    best = AxiomDQN.load(run.best_model)
    assert_takes_the_best(best)
    assert best.trial == AxiomDQN.load(run.model).trial and best.trial.keeps_limits and run.curve.exists()

    flags = ["--episodes", "100", "--baseline", f"{__name__}:greedy_rule"]
    result = json.loads(succeed("evaluate", run.onnx, *flags, "--json"))
    own, rules = result["limits"]["cost"], result["baseline"]["limits"]["cost"]
    assert (own["verdict"], own["mean"]) == ("kept", pytest.approx(value, rel=0.1))
    assert (rules["verdict"], rules["mean"]) == ("broken", pytest.approx(value / 0.3))

    succeed("plot", run.folder, "-o", tmp_path / "plot.png", "--csv", tmp_path / "plot.csv")
    last = pd.read_csv(tmp_path / "plot.csv").groupby(["metric", "group"])["iqm"].last()
    assert last["cost", "dqn"] == pytest.approx(last["cost", f"limit of {value}"], rel=0.15)
    assert last["price of cost", "dqn"] == pytest.approx(0.7, rel=0.3)
