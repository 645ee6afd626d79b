import csv
from pathlib import Path

import axiom_operators as operators
import gymnasium as gym
import numpy as np
import pytest
from axiom_operators.__main__ import main
from axiom_operators.truth import encode
from gymnasium.utils.env_checker import check_env

from sb3_axiom.data import prepare

each_plant = pytest.mark.parametrize("plant", operators.PLANTS.values(), ids=operators.PLANTS)


@each_plant
def test_the_exported_log_reads_back_as_the_simulator_encodes_it(plant, tmp_path):
    main(["log", plant.name, str(tmp_path / "log.csv.gz"), "--rows", "400"])
    log = prepare({"path": tmp_path / "log.csv.gz", **plant.options}).log
    assert (log.account.rows, log.account.ends) == (400, {"episode": 8, "gap": 8})
    assert log.codebook.names()[-1] == f"{plant.unreliable} is blank"
    rows = operators.make_log(plant, 400).iloc[log.origin.rows - 2]
    seen = encode({name: rows[name].to_numpy() for name in plant.observations}, log.codebook)
    np.testing.assert_array_equal(seen, log.observations.astype(np.float32))

    # A policy on those observations earns what its rule earns on the plant's own columns.
    policy, short = operators.as_policy(plant.operator, log.codebook), {"gamma": 0.8, "machines": 4}
    earned = operators.true_return(plant, policy, log.codebook, **short)
    assert earned == pytest.approx(operators.rule_return(plant, plant.operator, **short), rel=1e-3)


@each_plant
def test_with_no_noise_the_operator_follows_the_rule(plant):
    log = operators.make_log(plant, 200, noise=0)
    decisions = plant.operator({name: log[name].to_numpy() for name in plant.observations})
    assert all((log[name] == decisions[name]).all() for name in plant.actions)


@each_plant
def test_the_published_returns(plant):
    with (Path(__file__).parent.parent / "best.csv").open() as file:
        returns = {row["policy"]: float(row["return"]) for row in csv.DictReader(file) if row["plant"] == plant.name}
    assert operators.operator_return(plant) == pytest.approx(returns["operator"], abs=0.06)
    assert operators.rule_return(plant, plant.expert) == pytest.approx(returns["expert"], abs=0.06)
    assert plant.best == max(returns.values()) > 1.5 * returns["operator"]


def test_a_battery_s_hour_by_hand():
    plant, rng = operators.PLANTS["battery"], np.random.default_rng(0)
    state = {**plant.start(np.zeros(4, int), rng), "Charge": np.array([50, 50, 100, 50]), "Price": np.full(4, 100)}
    after, profit = plant.step(state, {"Order": np.array(["buy", "sell", "buy", "hold"])}, rng)
    assert after["Charge"].tolist() == [75, 25, 100, 50] and profit == pytest.approx([-2.6, 2.15, 0, 0])


@pytest.mark.filterwarnings("ignore:.*WARN")
@each_plant
def test_the_environment(plant):
    check_env(gym.make(f"{plant.name.title()}-v0").unwrapped, skip_render_check=True)
