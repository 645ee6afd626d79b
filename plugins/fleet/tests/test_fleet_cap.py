from pathlib import Path

import axiom_fleet
import numpy as np
import pytest
from axiom_fleet import BridgeFleetEnv, Fleet, bound, evaluate_plan, roll_out, solve
from axiom_fleet.caps import returns_by_cap
from axiom_fleet.cli import main
from axiom_fleet.report import plot_years
from gymnasium.utils.env_checker import check_env

from sb3_axiom.zoo import Experiment, load_trained, train
from sb3_axiom.zoo.runs.building import build

SMALL = {"n_urban": 1, "n_rural": 5, "horizon": 5}


def test_the_bound_runs_from_doing_nothing_to_the_optimum():
    fleet = Fleet()
    assert bound(fleet, 0) == pytest.approx(evaluate_plan(fleet, [0, 0, 0]).mean)
    assert bound(fleet, 1e9) == pytest.approx(solve(fleet).mean)
    assert [round(bound(Fleet(cap=cap))) for cap in (8000, 15_000)] == [6506, 6606]


def test_the_env_shows_each_episodes_cap_and_refuses_more():
    env = BridgeFleetEnv(cap=(1000, 2000), **SMALL)
    caps = {env.reset(seed=seed)[0]["cap"].item() for seed in range(5)}
    assert len(caps) == 5 and 1000 <= min(caps) <= max(caps) <= 2000
    assert env.step(np.array([3, 0, 0, 0, 0, 0]))[4]["cost"] == 766.76
    with pytest.raises(ValueError, match="more than the cap; give the model budget="):
        env.step(np.array([3, 3, 3, 0, 0, 0]))
    check_env(BridgeFleetEnv(cap=(2e4, 3e4), observe_year=True, **SMALL), skip_render_check=True)


@pytest.mark.parametrize("cap", [-1, (5, 2), (1, 2, 3), "much"])
def test_a_bad_cap_is_refused(cap):
    with pytest.raises(ValueError, match="cap must be"):
        Fleet(cap=cap)


@pytest.mark.parametrize(("file", "cap"), [("qrdqn_cap.yml", 15_000), ("qrdqn_any_cap.yml", [2000, 6000])])
def test_a_config_trains_within_its_cap_and_is_reported(tmp_path, capsys, file, cap):
    overrides = {"n_timesteps": 110, "engine": "torch", "env_kwargs": SMALL | {"cap": cap}}
    path = Path(axiom_fleet.__file__).with_name("zoo_configs") / file
    run = train(Experiment.from_config("qrdqn", "BridgeFleet-v0", path, overrides, eval_episodes=1, seed=0), tmp_path)
    model, fleet = load_trained(run.folder).model, Fleet(cap=cap, **SMALL)
    before, table = model.budget, returns_by_cap(model, fleet, 4)
    assert model.budget == before == {**fleet.budget, "costs": axiom_fleet.COSTS}
    assert len(table.dropna()) == 6 and table["bound"].is_monotonic_increasing
    main(["report", str(run.folder), "--episodes", "4"])
    assert "dearest year" in capsys.readouterr().out and (run.folder / "report" / "caps.png").exists()


def test_a_configs_normalize_leaves_the_limit_alone():
    path = Path(axiom_fleet.__file__).with_name("zoo_configs") / "qrdqn_any_cap.yml"
    overrides = {"normalize": True, "env_kwargs": {"cap": [1, 2], "observe_year": True}}
    with build(Experiment.from_config("qrdqn", "BridgeFleet-v0", path, overrides).resolved()) as setup:
        assert setup.model.get_vec_normalize_env().norm_obs_keys == ["year"]


def test_the_picture_of_years_shows_the_cap():
    fleet = Fleet(cap=9000, **SMALL)
    played = roll_out(evaluate_plan(fleet, [3, 3, 3]), fleet, 3)
    lines = {line.get_label(): line.get_ydata()[0] for line in plot_years(played, played, 9000).axes[0].lines}
    assert (lines["cap"], lines["dearest episode"]) == (9, pytest.approx(6 * 0.76676))
