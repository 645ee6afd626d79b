"""Living beside RL Zoo. rl_zoo3 patches Gymnasium when it is imported, so it runs only in subprocesses."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_axiom import AxiomDQN
from sb3_axiom.zoo.plots.curves import curve
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.trained import load_trained
from tests.manual import ROOT, commands
from tests.zoo.helpers import Ticker, moments, tiny

HYPERPARAMS = Path(importlib.util.find_spec("rl_zoo3").origin).with_name("hyperparams")
SCRIPTS = """
import json, sys
from sb3_axiom.zoo.rl_zoo import main
for argv in json.loads(sys.argv[1]):
    sys.argv = ["rl_zoo", *argv]
    try:
        main()
    except Exception as error:
        print("Raised:", argv[2], repr(error))
"""
CONFIG = """
from fractions import Fraction
from stable_baselines3.common.noise import NormalActionNoise
import numpy as np
small = dict(n_timesteps=40, policy="MlpPolicy", buffer_size=100, learning_starts=20, policy_kwargs="dict(net_arch=[4] * 2)")
hyperparams = {
    "default": small,
    "ZooTicker-v0": dict(small, normalize=True, frame_stack=2, env_kwargs=dict(offset=1000)),
    "ZooPicture-v0": dict(small, normalize=dict(norm_obs=False), frame_stack=2),
    "ZooWordy-v0": dict(small, env_kwargs=dict(share=Fraction(1, 2))),
    "Pendulum-v1": dict(small, action_noise=NormalActionNoise(np.zeros(1), np.ones(1))),
}
"""


@pytest.fixture(scope="module")
def rl_zoo(tmp_path_factory):
    """Runs rl_zoo3's scripts in one process, and gives their log folder and what they printed."""
    root = tmp_path_factory.mktemp("rl_zoo")
    (root / "config.py").write_text(CONFIG)
    (root / "a2c.yml").write_text("default: {n_timesteps: 40, policy: MlpPolicy, normalize: true, frame_stack: 2}")

    def train(algo, env, *more):
        flags = ["-conf", "config.py", "--gym-packages", "tests.zoo.helpers", "--eval-episodes", "1", "--seed", "0"]
        return ["train", "--algo", algo, "--env", env, "--eval-freq", "20", *flags, *more]

    small = ["-n", "100", "--eval-freq", "50", "-params", "learning_starts:50", "normalize:True", "gradient_steps:1"]
    search = ["-optimize", "--n-trials", "1", "--n-evaluations", "1", "--no-optim-plots", "-n", "10"]
    manual = commands(ROOT / "docs" / "configs.md")
    manual_train, manual_enjoy = (words[3:] for words in manual if "sb3_axiom.zoo.rl_zoo" in words)
    scripts = [
        [*manual_train, *small],
        [*manual_enjoy, "-n", "600", "--no-render"],
        train("axiom_dqn", "ZooTicker-v0"),
        train("a2c", "ZooTicker-v0", "-conf", "a2c.yml", "--env-kwargs", "offset:1000"),
        *(train("axiom_dqn", env) for env in ("ZooPicture-v0", "ZooWordy-v0")),
        train("axiom_qrdqn", "ZooPicture-v0", "-params", "normalize:True"),
        train("axiom_td3", "Pendulum-v1", "--eval-freq", "-1"),
        train("axiom_sac", "Pendulum-v1", *search),
        train("axiom_qrdqn", "ZooTicker-v0", *search),
        train("axiom_ddpg", "Pendulum-v1", *search),
        train("axiom_hybrid", "ZooMixed-v0", *search),
    ]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-c", SCRIPTS, json.dumps(scripts)], {**os.environ, "PYTHONPATH": paths}
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return root / "logs", done.stdout


def test_rl_zoo_trains_plays_and_searches_wherever_it_has_a_search_space(rl_zoo):
    _, printed = rl_zoo
    (raised,) = re.findall("Raised: (.*)", printed)
    assert raised.startswith("axiom_hybrid ValueError") and "sb3-axiom tune" in raised
    assert "Mean reward" in printed and printed.count("Best trial:") == 3


def test_we_read_its_run(succeed, rl_zoo):
    theirs = Run(rl_zoo[0] / "axiom_dqn" / "CartPole-v1_1")
    trained = load_trained(theirs.folder)
    assert type(trained.model) is AxiomDQN and moments(trained)["count"] > 100
    assert json.loads(succeed("evaluate", theirs.folder, "--json", "--episodes", "1"))["mean_reward"] > 5
    assert curve(theirs, "eval/mean_reward", "steps").index.tolist()[:2] == [50, 100]


@pytest.mark.parametrize("algo", ["axiom_dqn", "a2c"])
def test_its_frames_are_stacked_after_they_are_normalised(succeed, rl_zoo, algo):
    run = Run(rl_zoo[0] / algo / "ZooTicker-v0_1")
    theirs = VecFrameStack(VecNormalize.load(run.statistics, DummyVecEnv([lambda: Ticker(offset=1000)])), 2)
    theirs.venv.training = False
    theirs.seed(0)
    np.testing.assert_array_equal(load_trained(run.folder).make_env(seed=0).reset(), theirs.reset())
    succeed("export", run.folder, "-o", run.onnx)
    played = [json.loads(succeed("evaluate", file, "--json", "--episodes", "2")) for file in (run.folder, run.onnx)]
    assert played[0]["rewards"] == played[1]["rewards"]


def test_an_off_policy_agent_that_stacked_last_cannot_go_on_here(refuse, rl_zoo, tmp_path):
    flags = [*tiny(tmp_path, "normalize:True", "frame_stack:2"), "-i", rl_zoo[0] / "axiom_dqn" / "ZooTicker-v0_1"]
    assert "stacks frames after normalising" in refuse("train", *flags)


@pytest.mark.parametrize("algo", ["axiom_dqn", "axiom_qrdqn"])
def test_images_under_normalize_are_evaluated(succeed, rl_zoo, algo):
    run = Run(rl_zoo[0] / algo / "ZooPicture-v0_1")
    assert curve(run, "eval/mean_reward").index.tolist() == [20, 40]
    succeed("export", run.folder, "-o", run.onnx)
    played = [json.loads(succeed("evaluate", file, "--json", "--episodes", "1")) for file in (run.folder, run.onnx)]
    assert played[0]["rewards"] == played[1]["rewards"] and played[0]["lengths"] == [10]


def test_an_object_in_its_config_matters_only_where_the_env_needs_it(succeed, refuse, rl_zoo):
    noisy, wordy = rl_zoo[0] / "axiom_td3" / "Pendulum-v1_1", rl_zoo[0] / "axiom_dqn" / "ZooWordy-v0_1"
    assert "!!python/object:" in (noisy / "Pendulum-v1" / "config.yml").read_text()
    assert "length 200" in succeed("evaluate", noisy, "--episodes", "1")
    assert "share as a Python object (fractions.Fraction)" in refuse("evaluate", wordy)
    assert "length 10" in succeed("evaluate", wordy, "--env-kwargs", "share:0.5")


def test_its_damaged_statistics_are_named(refuse, rl_zoo, tmp_path):
    run = Run(shutil.copytree(rl_zoo[0] / "a2c" / "ZooTicker-v0_1", tmp_path / "run"))
    run.statistics.write_bytes(b"")
    assert "vecnormalize.pkl is damaged" in refuse("evaluate", run.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env"),
    [
        *((algo, env) for algo in ("dqn", "qrdqn") for env in ("CartPole-v1", "MountainCar-v0", "Acrobot-v1")),
        *((algo, env) for algo in ("dqn", "qrdqn") for env in ("LunarLander-v3", "PongNoFrameskip-v4")),
        *((algo, env) for algo in ("td3", "ddpg") for env in ("Pendulum-v1", "MountainCarContinuous-v0")),
        *((algo, env) for algo in ("td3", "ddpg") for env in ("LunarLanderContinuous-v3", "Hopper-v4")),
        *((algo, env) for algo in ("td3", "ddpg") for env in ("BipedalWalker-v3", "BipedalWalkerHardcore-v3")),
        *(("sac", env) for env in ("Pendulum-v1", "LunarLanderContinuous-v3", "Hopper-v4", "BipedalWalkerHardcore-v3")),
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
