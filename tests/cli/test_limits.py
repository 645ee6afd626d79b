"""``limits`` in a run, and in the commands that judge its policy."""

import json

import gymnasium as gym
import pandas as pd
import pytest
import torch as th

from sb3_axiom import AxiomDQN, export_onnx
from sb3_axiom.cli import main
from sb3_axiom.zoo import Run
from tests.envs import small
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


def test_compare_passes_no_policy_that_breaks_a_limit(capsys, tmp_path):
    def always(action, limit):
        model = small(AxiomDQN, Offers(), dueling=False, limits=limit and {"cost": limit})
        with th.no_grad():
            model.q_net.q_net[-1].bias[action] = 100
        return export_onnx(model, tmp_path / f"{action}_{limit}.onnx")

    def verdict(old, new, *flags):
        main(["compare", str(old), str(new), *flags])
        return capsys.readouterr().out.splitlines()[-1]

    with pytest.warns(UserWarning, match="no trial has checked that this policy keeps its limits"):
        idle, greedy, unlimited, loose = always(0, 3), always(1, 3), always(1, None), always(1, 20)
    env = ["--env", "Offers-v0", "--episodes", "5"]
    for new in (greedy, unlimited, loose):
        assert verdict(idle, new, *env) == "FAIL: NEW breaks the limit on cost"
    assert verdict(greedy, idle, *env) == verdict(idle, loose, *env, "--limits", "cost:20") == "PASS"
    assert verdict(unlimited, unlimited, *env, "--limits", "cost:9").startswith("FAIL")
    assert verdict(idle, idle, *env, "--episodes", "2").endswith("may break the limit on cost; play more episodes")
    assert verdict(idle, idle) == "UNCLEAR: NEW may break the limit on cost; give --env"
