"""Files that the release wrote open whole, act as they did, and train on."""

import json

import numpy as np
import pytest

from sb3_axiom import AxiomQRDQN
from sb3_axiom.learner import saving
from sb3_axiom.learner.files import read_zip
from tests.released import cases
from tests.released.cases import CASES, FOLDER, OBSERVATIONS

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_holds(found, expected, where=""):
    """``found`` has all of ``expected``, to float32's rounding. A dict may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where}/{key}"
            assert_holds(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, f"{where}/{index}")
    else:
        assert found == (pytest.approx(expected, 1e-3, 1e-6) if isinstance(expected, float) else expected), where


@pytest.mark.parametrize("with_env", [False, True], ids=["alone", "with_env"])
@pytest.mark.parametrize("name", CASES)
def test_it_acts_as_it_did(name, with_env):
    model = cases.open_model(name, with_env)
    assert_holds(cases.behaviour(model), EXPECTED[name]["behaviour"])
    assert model.num_timesteps == EXPECTED[name]["num_timesteps"]


@pytest.mark.parametrize("how", ["going_on", "fine_tuning"])
@pytest.mark.parametrize("name", CASES)
def test_it_trains_on_with_its_schedules(name, how):
    model = cases.open_model(name)
    before = model.policy.parameters_to_vector()
    model.learn(40, reset_num_timesteps=how == "fine_tuning")
    assert_holds(cases.progress(model), EXPECTED[name][how])
    after = model.policy.parameters_to_vector()
    assert np.isfinite(after).all() and (after != before).any()


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(".zip")])
def test_it_is_the_same_when_saved_again(name, tmp_path):
    cases.open_model(name).save(tmp_path / name)
    model = CASES[name].cls.load(tmp_path / name, CASES[name].make_env())
    assert_holds(cases.behaviour(model), EXPECTED[name]["behaviour"])
    assert_holds(cases.progress(model.learn(40, reset_num_timesteps=False)), EXPECTED[name]["going_on"])


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith(".checkpoint")])
def test_a_checkpoint_has_its_buffer(name):
    buffer = cases.open_model(name).replay_buffer
    found = cases.listed({"stats": buffer.stats(), "rewards": buffer.to_transitions().rewards})
    assert_holds(found, EXPECTED[name]["buffer"])


@pytest.mark.parametrize("name", ["own_rule.zip", "own_rule.checkpoint"])
def test_a_users_attribute_and_rule_are_kept(name):
    model = cases.open_model(name)
    assert model.plant == {"name": "north", "tanks": [1, 2, 3]}
    [rule] = model.priority_rules
    assert (rule.limit, rule.calls) == (2.0, model.info()["updates"])
    assert model.learn(40, reset_num_timesteps=False).info()["updates"] == rule.calls


@pytest.mark.parametrize(("dueling", "widths"), [(True, [256, 128, 600, 128, 200]), (False, [256, 256, 600])])
def test_a_qrdqn_with_the_default_network_gets_that_of_the_release(dueling, widths):
    # Such a file would be 9 MB, so this is a small one's settings without its net_arch.
    data = read_zip(FOLDER / "masks.zip")[0] | {"policy_kwargs": {}, "dueling": dueling}
    model = saving.restore(AxiomQRDQN, data, None, None, "cpu", {})
    assert [
        len(x) for name, x in model.quantile_net.quantile_net.named_parameters() if name.endswith(".weight")
    ] == widths
    assert (model.noisy, model.target_update_interval, model.lr_schedule(1)) == (True, 50, 5e-4)


def test_a_policy_that_was_saved_alone():
    policy = type(cases.open_model("own_rule.zip").policy).load(FOLDER / "policy.pth")
    model = cases.open_model("own_rule.zip")
    assert policy.predict(OBSERVATIONS)[0].tolist() == EXPECTED["own_rule.zip"]["behaviour"]["actions"]
    model.policy.load_state_dict(policy.state_dict())
    assert_holds(cases.behaviour(model), EXPECTED["own_rule.zip"]["behaviour"])
