"""Living beside RL Zoo. rl_zoo3 patches Gymnasium when it is imported, so it runs only in subprocesses."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_axiom import AxiomDQN
from sb3_axiom.zoo.plots.curves import curve
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.trained import load_trained
from tests.zoo.helpers import moments

HYPERPARAMS = Path(importlib.util.find_spec("rl_zoo3").origin).with_name("hyperparams")
SCRIPTS = """
import json, sys
from sb3_axiom.zoo.rl_zoo import main
for argv in json.loads(sys.argv[1]):
    sys.argv = ["rl_zoo", *argv]
    main()
"""


def test_rl_zoo_runs_our_algorithm_and_we_read_its_run(succeed, tmp_path):
    where = ["--env", "CartPole-v1", "-f", str(tmp_path / "logs")]
    small = ["-n", "100", "--eval-freq", "50", "-params", "learning_starts:50", "normalize:True", "gradient_steps:1"]
    scripts = [
        ["train", "--algo", "axiom_dqn", *where, *small],
        ["enjoy", "--algo", "axiom_dqn", *where, "-n", "600", "--no-render"],
    ]
    done = subprocess.run([sys.executable, "-c", SCRIPTS, json.dumps(scripts)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Mean reward" in done.stdout
    theirs = Run(tmp_path / "logs" / "axiom_dqn" / "CartPole-v1_1")
    trained = load_trained(theirs.folder)
    assert type(trained.model) is AxiomDQN and moments(trained)["count"] > 100
    assert json.loads(succeed("evaluate", theirs.folder, "--json", "--episodes", "1"))["mean_reward"] > 5
    assert curve(theirs, "eval/mean_reward", "steps").index.tolist()[:2] == [50, 100]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env"),
    [
        *((algo, env) for algo in ("dqn", "qrdqn") for env in ("CartPole-v1", "MountainCar-v0", "Acrobot-v1")),
        *((algo, env) for algo in ("dqn", "qrdqn") for env in ("LunarLander-v3", "PongNoFrameskip-v4")),
        *((algo, env) for algo in ("td3", "ddpg") for env in ("Pendulum-v1", "MountainCarContinuous-v0")),
        *((algo, env) for algo in ("td3", "ddpg") for env in ("LunarLanderContinuous-v3", "Hopper-v4")),
        *((algo, env) for algo in ("td3", "ddpg") for env in ("BipedalWalker-v3", "BipedalWalkerHardcore-v3")),
    ],
)
def test_rl_zoo_s_blocks_train(succeed, tmp_path, algo, env):
    pytest.importorskip(
        {"Pong": "ale_py", "Hopp": "mujoco", "Luna": "Box2D", "Bipe": "Box2D"}.get(env[:4], "gymnasium")
    )
    flags = ["--algo", algo, "--env", env, "-conf", HYPERPARAMS / f"{algo}.yml", "-f", tmp_path, "--defaults", "sb3"]
    succeed("train", *flags, "-n", "300", "--eval-episodes", "1", "-params", "buffer_size:1000", "learning_starts:250")
    run = Run(tmp_path / algo / f"{env}_1")
    assert load_trained(run.folder).model._n_updates > 0 and run.onnx.exists()
