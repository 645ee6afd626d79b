"""A config that leaves an argument out gets what Python gets, also where that depends on the env."""

import gymnasium as gym
import pytest
import torch as th

from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.runs.building import build
from tests.envs import Random

PICTURE = gym.spaces.Box(0, 255, (3, 64, 64), "uint8")
gym.register("Picture-v0", lambda: Random(PICTURE, gym.spaces.Discrete(2)), disable_env_checker=True)


@pytest.mark.parametrize(
    ("algo", "env", "arguments"),
    [
        ("sac", "Pendulum-v1", {}),
        ("sac", "Pendulum-v1", {"memory": True}),
        ("sac", "Pendulum-v1", {"memory": True, "gradient_steps": 3, "max_change": 0.1}),
        ("sac", "Pendulum-v1", {"max_change": 0.1}),
        ("td3", "Pendulum-v1", {"memory": True}),
        ("dqn", "CartPole-v1", {"memory": True}),
        ("dqn", "Picture-v0", {}),
    ],
)
def test_a_config_gives_the_model_that_python_does(algo, env, arguments, tmp_path):
    arguments = arguments | {"buffer_size": 9}
    (file := tmp_path / "config.yml").write_text(f"{env}: {arguments}")
    experiment = Experiment.from_config(algo, env, file, seed=0, eval_freq=0)
    expected = experiment.cls("MlpPolicy", gym.make(env), seed=0, **arguments)
    with build(experiment.resolved().resolved()) as setup:
        assert setup.model.info()["hyperparameters"] == expected.info()["hyperparameters"]
        th.testing.assert_close(setup.model.policy.state_dict(), expected.policy.state_dict())
