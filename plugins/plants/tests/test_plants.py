"""The plants behave as they say, and their rules earn what the README says."""

import copy

import axiom_plants as plants
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_axiom import AxiomDQN, AxiomSAC, export_onnx
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.zoo import Experiment
from sb3_axiom.zoo.runs.training import train


def test_the_rules_earn_their_known_returns():
    assert plants.returns(plants.Oven(), plants.OvenPI, 50).mean() == pytest.approx(-138.11, abs=0.005)
    assert plants.returns(plants.Dispatch(), lambda: plants.wspt, 20).mean() == pytest.approx(-30.78, abs=0.005)
    assert plants.returns(plants.Press(), plants.thermostat, 50, "cost").mean() == pytest.approx(4.56)
    rig = plants.Rig(1)
    errors = [error for error in (rig.tick(plants.rig_p) for _ in range(1000)) if not rig.overridden]
    assert np.mean(errors) == pytest.approx(0.766, abs=0.001)


def test_a_rule_of_thresholds_comes_close_to_the_desks_optimum():
    def make_rule():
        return lambda observation: int(observation[1] > 0.38 + 0.12 * observation[0])

    fees, waiting = (plants.returns(plants.Desk(), make_rule, 30, key).mean() for key in ("rewards", "waiting"))
    assert 0.96 < fees / plants.desk_optimum(waiting / 1000) < 1.01


def best_of_all_orders(env):
    """By trying every legal row at every step."""
    results = []
    for action in np.flatnonzero(env.action_masks()) if hasattr(env, "action_masks") else range(len(env.jobs)):
        _, reward, terminated, _, _ = (branch := copy.deepcopy(env)).step(action)
        results.append(reward + (0 if terminated else best_of_all_orders(branch)))
    return max(results)


@pytest.mark.parametrize(
    ("env", "optimum"), [(plants.Setups(5), plants.best_schedule), (plants.Knapsack(9), plants.best_packing)]
)
@pytest.mark.parametrize("seed", range(3))
def test_an_optimum_is_the_best_of_all_orders(env, optimum, seed):
    assert optimum(env.reset(seed=seed)[0]) == pytest.approx(best_of_all_orders(env), rel=1e-5)


@pytest.mark.parametrize("name", ["Dispatch", "Setups", "Courier", "Knapsack"])
def test_a_zoo_config_trains_a_choice_from_a_set(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(Experiment.from_config("dqn", f"{name}-v0", None, {"n_timesteps": 102}, eval_episodes=1, seed=0))
    assert OnnxPolicy(run.onnx).action_codec.by_row


@pytest.mark.slow
def test_a_schedule_from_the_file_beats_the_rule_with_setups(tmp_path):
    model = AxiomDQN("MlpPolicy", "Setups-v0", choose_from="obs", seed=0).learn(40_000)
    file, env = OnnxPolicy(export_onnx(model, tmp_path / "setups.onnx")), plants.Setups()
    ours, rule = (plants.returns(env, x) for x in (lambda: plants.as_rule(file), lambda: plants.wspt_with_setups))
    assert ours.mean() > rule.mean()


@pytest.mark.filterwarnings("ignore:.*normalized space")
@pytest.mark.parametrize("cls", plants.LOOPS)
def test_a_loop_rests_until_an_action_has_waited_out_its_dead_time(cls):
    plant = gym.make(f"{cls.__name__}-v0").unwrapped
    check_env(plant, skip_render_check=True)
    plant.drift = 0
    plant.reset(seed=0)
    start, values = plant.value, []
    for _ in range(cls.delay + 1):
        plant.step([100])
        values.append(plant.value)
    assert np.flatnonzero(np.abs(np.subtract(values, start)) > 1e-9).tolist() == [cls.delay]


@pytest.mark.parametrize("cls", plants.LOOPS)
def test_no_neighbour_of_a_tuning_is_clearly_better(cls):
    plant, factors = cls(), np.vstack([np.ones(3), 1 + np.eye(3) / 2, 1 - np.eye(3) / 3])
    errors = 0
    for seed in range(30):
        plant.reset(seed=seed)
        controller = plants.PI(plant, tuple((cls.tuning * factors).T))
        errors += sum(plant.advance(controller.act(plant.measure(), plant.set_point)) for _ in range(plant.length))
    assert errors[0] < 1.02 * errors.min()


def test_the_grid_finds_a_rival_as_good_as_the_ovens_own():
    oven = plants.Oven()
    tuning = plants.tune(oven, 20)
    own = plants.returns(oven, plants.OvenPI, 20).mean()
    assert plants.returns(oven, lambda: plants.PI(oven, tuning), 20).mean() > 1.03 * own


def test_a_zoo_config_trains_with_memory_and_max_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = {"n_timesteps": 60, "learning_starts": 50, "max_change": 10}
    run = train(Experiment.from_config("sac", "Tank-v0", None, overrides, eval_episodes=1, seed=0))
    file = OnnxPolicy(run.onnx)
    assert (file.state_size, file.metadata["max_change"]) == (33, [10])


@pytest.mark.slow
def test_memory_beats_the_ovens_pi_from_its_file(tmp_path):
    model = AxiomSAC("MlpPolicy", "Oven-v0", memory=True, seed=0).learn(30_000)
    file, oven = OnnxPolicy(export_onnx(model, tmp_path / "oven.onnx")), plants.Oven()
    assert plants.returns(oven, lambda: plants.as_rule(file)).mean() > plants.returns(oven, plants.OvenPI).mean()
