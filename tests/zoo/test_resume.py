import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_axiom import AxiomDQN
from sb3_axiom.callbacks import CheckpointCallback, load_checkpoint
from sb3_axiom.cli import main
from sb3_axiom.files import folders
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.trained import load_trained
from tests.zoo.helpers import Signal, Ticker, assert_whole_curve, moments, signal_param, tiny

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "sb3_axiom", "train"]
FREQUENT = ["--eval-freq", "50", "--eval-episodes", "1", "--seed", "0"]


def only_run(tmp_path):
    (folder,) = tmp_path.glob("logs/*/[!.]*")
    return folder


@pytest.mark.parametrize(("algo", "name"), [("dqn", "SIGINT"), ("sb3_dqn", "SIGTERM"), ("sb3_ppo", "SIGINT")])
def test_a_signal_saves_and_resume_finishes(tmp_path, capsys, algo, name):
    params = ["learning_rate:lin_1e-3", "normalize:True", signal_param(100, name, tmp_path / "once")]
    flags = [*tiny(tmp_path, *params, algo=algo), *FREQUENT, "--save-freq", "-1"]
    assert main(["train", *flags]) == 128 + getattr(signal, name)
    folder = only_run(tmp_path)
    assert f"train --resume {folder}" in capsys.readouterr().err
    assert main(["train", "--resume", str(folder), "--debug"]) == 0
    assert "from step 100" in capsys.readouterr().out
    assert_whole_curve(folder, 200, 50)
    trained = load_trained(folder)
    assert trained.model._total_timesteps == 200 and moments(trained)["count"] > 200
    assert main(["train", "--resume", str(folder)]) == 0
    assert "finished already" in capsys.readouterr().out


def test_resume_after_a_kill_drops_what_the_checkpoint_has_not_seen(tmp_path):
    flags = [*tiny(tmp_path, signal_param(165, "SIGKILL", tmp_path / "once")), *FREQUENT, "--save-freq", "100"]
    assert subprocess.run([*COMMAND, *flags], cwd=ROOT, capture_output=True).returncode != 0
    folder = only_run(tmp_path)
    assert np.load(folder / "evaluations.npz")["timesteps"][-1] == 150
    for name, cut_short in [
        ("0.monitor.csv", "3.0,1"),
        ("progress.json", '{"roll'),
    ]:
        with (folder / name).open("a") as file:
            file.write(cut_short)
    assert main(["train", "--resume", str(folder), "--debug"]) == 0
    assert_whole_curve(folder, 200, 50)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, capsys, monkeypatch):
    def fsync(descriptor):
        if list(tmp_path.rglob(".checkpoint.zip.*")) and list(tmp_path.rglob("checkpoint.zip")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main(["train", *tiny(tmp_path), *FREQUENT, "--save-freq", "60"]) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert main(["train", "--resume", str(only_run(tmp_path))]) == 0
    assert "from step 60" in capsys.readouterr().out
    assert_whole_curve(only_run(tmp_path), 200, 50)


def test_runs_started_at_once_get_their_own_folders(tmp_path):
    experiments = [Experiment("dqn", "ALE/Pong-v5", {}, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        made = list(pool.map(lambda experiment: Run.create(experiment, tmp_path), experiments))
    assert {path.name for path in (tmp_path / "dqn").iterdir()} == {f"ALE-Pong-v5_{n}" for n in range(1, 13)}
    assert [Run(run.folder).experiment for run in made] == experiments


def test_a_run_has_one_trainer(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0)
    run = Run.create(Experiment.from_config("dqn", "CartPole-v1"), tmp_path)
    with folders.lock(run.folder):
        assert main(["train", "--resume", str(run.folder)]) == 1
    assert "still training" in capsys.readouterr().err


@pytest.mark.parametrize("cls", [AxiomDQN, DQN])
def test_the_callback_saves_and_then_lets_ctrl_c_through(tmp_path, cls):
    def make_env():
        return VecNormalize(DummyVecEnv([Ticker] * 2))

    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    model = cls("MlpPolicy", make_env(), buffer_size=200, learning_starts=10, policy_kwargs={"net_arch": [8]})
    model.learn(70, CheckpointCallback(tmp_path / "a.zip", save_freq=32))
    assert load_checkpoint(cls, tmp_path / "a.zip", make_env()).num_timesteps == 64
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, [Signal(42, "SIGINT"), CheckpointCallback(tmp_path / "a.zip", save_freq=0)])
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    loaded = load_checkpoint(cls, tmp_path / "a.zip", make_env())
    assert loaded.num_timesteps == 42 and loaded.replay_buffer.size() == model.replay_buffer.size()
    np.testing.assert_array_equal(loaded.env.obs_rms.mean, model.env.obs_rms.mean)


class Clock(Ticker):
    def observe(self):
        return np.array([self.time, self.time % 3], np.float32)


@pytest.mark.parametrize("cls", [AxiomDQN, DQN, PPO])
def test_going_on_from_the_end_of_an_episode_is_exact_under_vec_normalize(tmp_path, cls):
    def make_env():
        return VecNormalize(DummyVecEnv([Clock] * 2))

    options = (
        {"n_steps": 10, "n_epochs": 1} if cls is PPO else {"learning_starts": 10, "train_freq": 5, "buffer_size": 200}
    )
    whole = cls("MlpPolicy", make_env(), seed=0, batch_size=10, policy_kwargs={"net_arch": [8]}, **options)
    whole.learn(100, CheckpointCallback(tmp_path / "a.zip", save_freq=60))
    resumed = load_checkpoint(cls, tmp_path / "a.zip", make_env()).learn(40, reset_num_timesteps=False)
    assert resumed.num_timesteps == 100 and resumed.env.obs_rms.count == whole.env.obs_rms.count
    th.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    model = DQN("MlpPolicy", Ticker(), buffer_size=10)
    with pytest.raises(KeyboardInterrupt):
        model.learn(20, [Signal(5, "SIGINT"), Signal(5, "SIGINT"), CheckpointCallback(tmp_path / "a.zip", 0)])
    assert not (tmp_path / "a.zip").exists()


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path):
    """Every other kill falls while a checkpoint is being written. A copy of the folder is finished after each."""
    steps, rng = 3000, random.Random(0)
    flags = [*tiny(tmp_path, "train_freq:1", steps=steps), *FREQUENT, "--save-freq", "100"]
    for kill in range(20):
        name, most = ("checkpoint.zip", 1000) if kill % 2 else ("evaluations.npz", 20_000)
        moment = [name, str(rng.randint(1, 2)), str(rng.randint(10, most))]
        assert subprocess.run([sys.executable, "-m", "tests.zoo.killed", *moment, *flags], cwd=ROOT).returncode == 9
        folder = only_run(tmp_path)
        assert Run(folder).result is None
        assert not kill % 2 or list(folder.glob(".checkpoint.zip.*.partial"))
        copy = shutil.copytree(folder, tmp_path / f"copy_{kill}")
        assert main(["train", "--resume", str(copy), "--verbose", "0", "--debug"]) == 0
        assert_whole_curve(copy, steps, 50)
        flags = ["--resume", str(folder)]
