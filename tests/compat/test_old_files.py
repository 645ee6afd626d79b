"""What SB3 1.x saved opens, acts as it did, and trains on. tests/fixtures/make_sb3_1x.py made the files."""

import json
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_axiom import AxiomDQN, compat
from tests.envs import weights

FOLDER = Path(__file__).parents[1] / "fixtures" / "sb3_1x"
RATE = {"learning_rate": 1e-3, "lr_schedule": lambda _: 1e-3}


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("dqn_1_0", "CartPole-v1"),
        ("dqn_her_1_6", BitFlippingEnv(4)),
        *[(f"{x}_1_0", "Pendulum-v1") for x in ("td3", "ddpg", "sac")],
    ],
)
@pytest.mark.parametrize("has_env", [True, False])
def test_it_acts_as_it_did_and_trains_on(name, env, has_env):
    cls = getattr(compat, name.split("_")[0].upper())
    model = cls.load(FOLDER / name, env if has_env else None, custom_objects=RATE if name == "dqn_1_0" else None)
    for observation, action in json.loads((FOLDER / f"{name}.json").read_text()):
        np.testing.assert_allclose(model.predict(observation, deterministic=True)[0], action, atol=1e-6)
    if not has_env:
        model.set_env(env)
    before, n_updates = weights(model), model._n_updates
    model.learn(30, reset_num_timesteps=False)
    assert model._n_updates > n_updates > 0 and (weights(model) != before).any()
    assert {state["step"].item() for state in model.phases()[0].optimizer.state.values()} == {model._n_updates}


def test_a_schedule_that_another_python_pickled_is_asked_for():
    with pytest.raises(ValueError, match=r"learning_rate cannot be read.*custom_objects"), pytest.warns(UserWarning):
        AxiomDQN.from_sb3(FOLDER / "dqn_1_0")
    assert AxiomDQN.from_sb3(FOLDER / "dqn_1_0", learning_rate=0.5).learning_rate == 0.5
