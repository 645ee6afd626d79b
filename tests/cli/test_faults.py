"""Envs, files and terminals that are not as a command would like them."""

import csv
import inspect
import json
import os
import shutil
import subprocess
import sys

import gymnasium as gym
import pandas as pd
import pytest

from sb3_axiom import AxiomTD3, export_onnx
from sb3_axiom.cli import main
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.zoo import Run, curve, load_trained
from sb3_axiom.zoo.runs import evaluation, training
from tests.zoo.helpers import Masked, tiny

RESCALE = "gymnasium.wrappers.RescaleAction: {min_action: 0.0, max_action: 1.0}"


@pytest.fixture
def no_exports(monkeypatch):
    monkeypatch.setattr(training, "_export", lambda *_: None)  # Most of a tiny run's time.


def only_run(folder):
    (path,) = folder.glob("logs/*/[!.]*")
    return Run(path)


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    """A policy that was trained behind a wrapper, as a zip and an ONNX file, and its return there from seed 0."""
    folder, env = tmp_path_factory.mktemp("wrapped"), gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), 0.0, 1.0)
    model = AxiomTD3("MlpPolicy", env, buffer_size=10, policy_kwargs={"net_arch": [8]}, seed=0)
    model.save(folder / "model.zip")
    with pytest.warns(UserWarning, match="RescaleAction"):
        policy = OnnxPolicy(export_onnx(model, folder / "policy.onnx"))
    observation, total = env.reset(seed=0)[0], 0
    for _ in range(200):
        observation, reward, *_ = env.step(policy.predict(observation)[0])
        total += reward
    return folder, total


@pytest.mark.parametrize("name", ["policy.onnx", "model.zip"])
def test_a_policy_plays_behind_its_wrappers_or_not_at_all(succeed, refuse, wrapped, name):
    words = ["evaluate", wrapped[0] / name, "--env", "Pendulum-v1", "--episodes", "1", "--seed", "0", "--json"]
    assert "behind RescaleAction, which this env lacks" in refuse(*words)
    assert json.loads(succeed(*words, "--wrappers", RESCALE))["rewards"] == pytest.approx([wrapped[1]], rel=1e-4)
    assert json.loads(succeed(*words, "--wrappers"))["rewards"] != pytest.approx([wrapped[1]], rel=1e-4)


def test_compare_and_record_need_the_wrappers_too(succeed, refuse, wrapped, tmp_path):
    onnx, model, flags = wrapped[0] / "policy.onnx", wrapped[0] / "model.zip", ["--env", "Pendulum-v1", "--episodes", 2]
    for words in (["compare", onnx, onnx], ["record", model, "-o", tmp_path / "demos.npz"]):
        assert "behind RescaleAction" in refuse(*words, *flags)
        succeed(*words, *flags, "--wrappers", RESCALE)


def test_a_config_in_a_fit_s_folder_is_not_followed(refuse, wrapped, tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "args.yml").write_text(
        "{algo: td3, env: Pendulum-v1, format_version: 1, gym_packages: [absent]}"
    )
    (tmp_path / "env" / "config.yml").write_text("{}")
    file = shutil.copy(wrapped[0] / "policy.onnx", tmp_path)
    assert "cannot import 'absent'" in refuse("evaluate", file)
    (tmp_path / "estimate.json").write_text("{}")
    assert "not in a run folder" in refuse("evaluate", file)


@pytest.mark.parametrize("reward", [".nan", "-.inf", "None"])
def test_a_bad_reward_in_the_last_evaluation_is_named_and_loses_no_training(refuse, tmp_path, reward):
    flags = [*tiny(tmp_path, env="ZooFragile-v0", steps=10), "--save-freq", "-1"]
    line = refuse("train", *flags, "--eval-env-kwargs", f"reward:{reward}")
    assert "in the evaluation at step 10, the env's reward" in line
    assert load_trained(only_run(tmp_path).checkpoint).model.num_timesteps == 10


def test_a_bad_score_and_a_stock_algorithm_s_bad_reward_are_named(refuse, tmp_path):
    flags = [*tiny(tmp_path, env="ZooWordy-v0", steps=10), "--env-kwargs", "cost:.nan", "--best-on", "cost"]
    assert "info['cost'] is nan" in refuse("train", *flags)
    flags = [*tiny(tmp_path, algo="sb3_dqn", env="ZooFragile-v0"), "--env-kwargs", "reward:.nan", "--eval-freq", "-1"]
    assert "reward is nan" in refuse("train", *flags)


def test_a_stock_algorithm_takes_a_reward_in_an_array(succeed, tmp_path, no_exports):
    succeed("train", *tiny(tmp_path, algo="sb3_dqn", env="ZooFragile-v0", steps=10), "--env-kwargs", "reward:[2]")
    assert only_run(tmp_path).result["mean_reward"] == 20


@pytest.mark.parametrize("algo", ["dqn", "sb3_dqn"])
def test_a_run_in_which_no_episode_ends_has_curves(succeed, tmp_path, monkeypatch, algo):
    monkeypatch.setattr(evaluation, "MAX_STEPS", 20)
    flags = tiny(tmp_path, "normalize:True", "train_freq:100", algo=algo, env="ZooFragile-v0", steps=2200)
    succeed("train", *flags, "--env-kwargs", "ends:False", "reward:3")
    assert len(curve(only_run(tmp_path), "train/loss")) >= 2 and only_run(tmp_path).curve.exists()
    succeed("plot", tmp_path, "-o", tmp_path / "a.png", "--csv", tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv")[["metric", "steps", "iqm"]]
    assert table.to_numpy().tolist() == [["rollout/step_rew_mean", step, 3] for step in (1000, 2000, 2200)]


def test_a_bug_in_the_env_is_shown_with_its_file_and_line(refuse, tmp_path):
    lines, first = inspect.getsourcelines(Masked.step)
    number = first + next(index for index, line in enumerate(lines) if "raise" in line)
    line = refuse("train", *tiny(tmp_path, algo="sb3_dqn", env="ZooMasked-v0"), "--seed", "0")
    assert line.endswith(f"RuntimeError: an illegal action ({inspect.getfile(Masked)}, line {number}, in step)")
    assert "helpers.py, line" in refuse("train", *tiny(tmp_path, env="ZooFragile-v0"), "--env-kwargs", "file:absent")
    assert ", line " not in refuse("train", *tiny(tmp_path), "--env", "Absent-v0")


def test_text_stays_text_in_a_spreadsheet(succeed, tmp_path, no_exports):
    info = {"a": "=1+1", "b": " @SUM(A1)", "c": "-x", "d": -2.5, "e": "x=1", "+f": 1}
    params = [f"env_kwargs:{info}", f"monitor_kwargs.info_keywords:{list(info)}"]
    succeed("train", *tiny(tmp_path, *params, env="ZooWordy-v0", steps=10))
    header, row = csv.reader((only_run(tmp_path).folder / "0.monitor.csv").read_text().splitlines()[1:])
    assert row[3:-1] == ["'=1+1", "' @SUM(A1)", "'-x", "-2.5", "x=1", "1"] and header[-2] == "'+f"
    succeed("plot", tmp_path, "--metric", "+f", "-o", tmp_path / "a.png", "--csv", tmp_path / "a.csv")
    assert pd.read_csv(tmp_path / "a.csv")[["metric", "iqm"]].to_numpy().tolist() == [["'+f", 1]]


def test_a_relative_path_keeps_its_meaning_in_another_folder(succeed, tmp_path, monkeypatch, no_exports):
    for name, reward in (("here", "1"), ("there", "-7")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "pay.txt").write_text(reward)
    monkeypatch.chdir(tmp_path / "here")
    succeed("train", *tiny(tmp_path, env="ZooFragile-v0", steps=10), "--env-kwargs", "file:pay.txt")
    monkeypatch.chdir(tmp_path / "there")
    words = ["evaluate", only_run(tmp_path).folder, "--json"]
    assert json.loads(succeed(*words))["mean_reward"] == 10
    assert json.loads(succeed(*words, "--env-kwargs", "file:pay.txt"))["mean_reward"] == -70


@pytest.mark.parametrize("buffering", [1, -1])
def test_printing_cannot_fail(tmp_path, monkeypatch, buffering):
    (tmp_path / "log.csv").write_text("obs,action,reward,done,Δp\n1,0,1,0,2\n2,1,1,1,2\n", encoding="utf-8")
    reader, writer = os.pipe()
    with open(writer, "w", buffering, encoding="cp1252") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["info", str(tmp_path / "log.csv")]) == 0
        assert b"\\u0394p" in os.read(reader, 10_000)
        os.close(reader)
        assert main(["info", str(tmp_path / "log.csv")]) == 0


def test_a_command_that_takes_no_module_leaves_the_working_folder_off_the_path(tmp_path):
    code = "import os, sys; from sb3_axiom.cli import main; main(['info', 'a']); sys.exit(os.getcwd() in sys.path)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).returncode == 0
