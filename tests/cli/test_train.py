import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium.envs.toy_text import CliffWalkingEnv
from PIL import Image
from stable_baselines3 import A2C, DDPG, DQN, PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results

from sb3_axiom import AxiomDQN, Transitions
from sb3_axiom.cli import COMMANDS, main
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.runs import evaluation
from sb3_axiom.zoo.runs.building import build
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.trained import best_score, load_trained
from tests.zoo.helpers import Ticker, moments, tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A finished run with most of the zoo's keys, on raw observations near 1000."""
    root = tmp_path_factory.mktemp("run")
    params = ["n_envs:2", "normalize:True", "frame_stack:2", "learning_rate:lin_1e-2", "train_freq:[1,'step']"]
    params += ["monitor_kwargs:dict(info_keywords=('true',))", "env_wrapper:{gym.wrappers.ClipReward: {max_reward: 1}}"]
    flags = ["--env-kwargs", "offset:1000", "pay:3", "--eval-env-kwargs", "pay:2", "--eval-freq", "150", "--seed", "1"]
    flags += ["--n-eval-envs", "2", "--eval-episodes", "3", "--best-on", "true", "--save-replay-buffer"]
    assert (
        main(
            ["train", *tiny(root, *params, steps=400), *flags, "--save-freq", "200", "-tb", str(root / "tb"), "--debug"]
        )
        == 0
    )
    return root / "logs" / "dqn" / "ZooTicker-v0_1"


def test_the_run_folder(folder):
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*.*")} == {
        *(
            "ZooTicker-v0.zip",
            "best_model.zip",
            "rl_model_200_steps.zip",
            "rl_model_400_steps.zip",
            "replay_buffer.pkl",
        ),
        *("ZooTicker-v0/args.yml", "ZooTicker-v0/config.yml", "ZooTicker-v0/vecnormalize.pkl"),
        *("0.monitor.csv", "1.monitor.csv", "evaluations.npz", "progress.json", "result.json", "findings.json"),
        *("policy.onnx", "policy.safetensors", "curve.png"),
    }
    assert list((folder.parents[2] / "tb" / "ZooTicker-v0" / "dqn_1").glob("events.*"))
    assert Image.open(folder / "curve.png").format == "PNG"


def test_sb3_reads_the_monitor_files(folder):
    episodes = load_results(str(folder))
    assert episodes["l"].sum() == 400 and set(episodes["true"]) <= {0, 1}
    assert episodes["r"].max() > 10  # The env's own reward, before the wrapper clips it.


def test_the_config_reaches_the_model(folder):
    trained = load_trained(folder)
    assert type(trained.model) is AxiomDQN and trained.model.observation_space.shape == (4,)
    assert [trained.model.lr_schedule(left) for left in (1, 0.25)] == pytest.approx([1e-2, 2.5e-3])
    assert moments(trained)["mean"][2] == pytest.approx(1004.5, abs=0.5)


def test_evaluations_keep_the_best_on_the_info_key(folder):
    evaluations = np.load(folder / "evaluations.npz")
    assert evaluations["timesteps"].tolist() == [150, 300, 400]
    np.testing.assert_array_equal(evaluations["results"], 2 * (10 - evaluations["scores"]))
    assert best_score(Run(folder)) == evaluations["scores"].mean(axis=1).max()
    best = load_trained(folder, best=True)
    assert best.model.num_timesteps == evaluations["timesteps"][evaluations["scores"].mean(axis=1).argmax()]
    assert moments(best)["count"] == pytest.approx(best.model.num_timesteps + 2, abs=0.01)


def test_the_zip_and_the_onnx_file_play_alike(succeed, folder):
    from_zip = json.loads(succeed("evaluate", folder, "--json", "--episodes", "4"))
    from_onnx = json.loads(succeed("evaluate", folder / "policy.onnx", "--json", "--episodes", "4"))
    assert from_zip["rewards"] == from_onnx["rewards"] == [2 * (10 - score) for score in from_zip["scores"]]
    assert from_zip["lengths"] == [10] * 4 and from_zip["mean_reward"] > 15


@pytest.mark.parametrize("name", ["ZooTicker-v0.zip", "policy.onnx"])
def test_a_file_outside_its_run_brings_its_statistics_and_stacking(succeed, folder, tmp_path, name):
    flags = ["--env", "ZooTicker-v0", "--env-kwargs", "offset:1000", "pay:2", "--json", "--episodes", "2"]
    alone = json.loads(succeed("evaluate", shutil.copy(folder / name, tmp_path), *flags))
    assert alone["rewards"] == json.loads(succeed("evaluate", folder, *flags))["rewards"]


def test_enjoy_finds_the_run_and_records_a_gif(succeed, folder, tmp_path):
    where = ["--algo", "dqn", "--env", "ZooTicker-v0", "-f", folder.parents[1], "--load-best"]
    printed = succeed("enjoy", *where, "-n", "25", "--gif", tmp_path / "play.gif")
    assert "best_model.zip on ZooTicker-v0, 3 episodes" in printed
    assert Image.open(tmp_path / "play.gif").n_frames == 10


def test_record_keeps_raw_observations(succeed, folder, tmp_path):
    succeed("record", folder, "--episodes", "2", "-o", tmp_path / "demos.npz")
    demos = Transitions.load(tmp_path / "demos.npz")
    np.testing.assert_array_equal(demos.observations[:, 2], np.tile(1000 + np.arange(10), 2))
    np.testing.assert_array_equal(demos.rewards, demos.actions)  # Clipped by the wrapper, as in training.


def test_a_trained_agent_goes_on_with_its_statistics_and_buffer(succeed, folder, tmp_path):
    flags = tiny(tmp_path, "n_envs:2", "normalize:True", "frame_stack:2", "gamma:0.5", steps=20)
    succeed("train", *flags, "-i", folder / "ZooTicker-v0.zip", "--env-kwargs", "offset:1000", "--save-replay-buffer")
    later = load_trained(tmp_path / "logs" / "dqn" / "ZooTicker-v0_1")
    assert later.model.gamma == 0.5 and moments(later)["count"] > 420
    later.model.load_replay_buffer(later.run.replay_buffer)
    assert later.model.replay_buffer.size() == 420 // 2


def test_a_run_s_own_config_serves_to_go_on_from_it(succeed, folder, tmp_path):
    flags = ["-conf", folder / "ZooTicker-v0" / "config.yml", "-i", folder, "-n", "10", "--eval-freq", "-1"]
    assert "Finished" in succeed("train", *tiny(tmp_path), *flags)


def test_the_normaliser_takes_the_gamma_that_a_trained_agent_keeps(tmp_path):
    DQN("MlpPolicy", Ticker(), buffer_size=10, gamma=0.5).save(agent := tmp_path / "stock.zip")
    config = {"normalize": {"norm_obs": False}}
    with build(
        Experiment.from_config("dqn", "ZooTicker-v0", None, config, trained_agent=str(agent)).resolved()
    ) as setup:
        assert setup.model.get_vec_normalize_env().gamma == 0.5


def test_a_stock_agent_goes_on_as_ours_but_not_the_other_way(succeed, refuse, folder, tmp_path):
    stock = DQN("MlpPolicy", Ticker(), buffer_size=10, policy_kwargs={"net_arch": [8]})
    stock.save(tmp_path / "stock.zip")
    succeed("train", *tiny(tmp_path, steps=10), "-i", tmp_path / "stock.zip")
    observations = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    ours = load_trained(tmp_path / "logs" / "dqn" / "ZooTicker-v0_1").model
    np.testing.assert_allclose(ours.q_values(observations), stock.q_net(th.tensor(observations)).detach(), atol=1e-6)
    assert "cannot go on" in refuse("train", *tiny(tmp_path, algo="sb3_dqn"), "-i", folder)


def test_the_same_seed_gives_the_same_weights(succeed, tmp_path):
    for _ in range(2):
        succeed("train", *tiny(tmp_path, "seed:3", steps=60))
    first, second = (load_trained(tmp_path / "logs" / "dqn" / f"ZooTicker-v0_{n}").model for n in (1, 2))
    th.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algo", "env", "params"),
    [
        ("qrdqn", "ZooNested-v0", ["policy:MultiInputPolicy", "normalize:True"]),
        ("hybrid", "ZooMixed-v0", ["noise_type:normal", "noise_std:0.1"]),
        ("td3", "Pendulum-v1", ["noise_type:ornstein-uhlenbeck", "noise_std:0.1", "normalize:{norm_reward: false}"]),
        ("sb3_maskable_ppo", "ZooMasked-v0", ["normalize:True"]),
        ("sb3_ppo", "CartPole-v1", ["normalize:True", "frame_stack:3", "clip_range:lin_0.2"]),
    ],
)
def test_each_family_trains_and_plays_from_both_files(succeed, tmp_path, algo, env, params):
    succeed("train", *tiny(tmp_path, *params, algo=algo, env=env, steps=50), "--eval-episodes", "1", "--seed", "0")
    run = Run(tmp_path / "logs" / algo / f"{env}_1")
    played = [json.loads(succeed("evaluate", file, "--json", "--episodes", "1")) for file in (run.model, run.onnx)]
    assert played[0]["rewards"] == pytest.approx(played[1]["rewards"], rel=1e-3)
    if env in ("ZooNested-v0", "ZooMasked-v0"):
        succeed("record", run.folder, "--episodes", "1", "-o", tmp_path / "demos.npz")
        np.testing.assert_array_equal(Transitions.load(tmp_path / "demos.npz").actions, np.arange(10) % 2)


@pytest.mark.parametrize("cls", [A2C, PPO, DQN, TD3, DDPG, AxiomDQN])
def test_a_bare_zip_tells_its_algorithm(cls, tmp_path):
    env = "Pendulum-v1" if cls in (TD3, DDPG) else "CartPole-v1"
    cls("MlpPolicy", env, policy_kwargs={"net_arch": [4]}).save(tmp_path / "model")
    assert type(load_trained(tmp_path / "model").model) is cls


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--algo", "dqm"], "did you mean 'dqn'?"),
        (["--env", "CartPol-v1"], "CartPole"),
        (["--env", "Pendulum-v1"], "Box"),
        (["--env-kwargs", "size:3"], "size"),
        (["--best-on", "ture"], "did you mean 'true'?"),
        (["-params", "traps:{info: absent}"], "absent"),
        (["-params", "noise_type:normal", "noise_std:0.1"], "noise_type does not apply to AxiomDQN"),
        (["--device", "gpu", "--dry-run"], "device must be"),
        (["-i", __file__, "--defaults", "sb3"], "--defaults does not apply with -i"),
        (["--env", "ZooMasked-v0", "-params", "frame_stack:2"], "frame_stack cannot stack action_mask"),
        (["--gym-packages", "absent"], "cannot import 'absent'"),
        (["-i", "absent.zip"], "absent.zip"),
        (["-conf", "absent.yml"], "absent.yml"),
        (["-n", "1.5"], "--n-timesteps"),
        (["--ray"], "--vec-env ray"),
        (["--resume", "anywhere"], "takes no --algo"),
    ],
)
def test_a_mistake_in_the_flags_leaves_no_run(refuse, tmp_path, flags, cause):
    assert cause in refuse("train", *tiny(tmp_path), *flags)
    assert not list(tmp_path.glob("logs/*/*"))


def test_mistakes_in_evaluate(refuse, folder, tmp_path):
    (tmp_path / "cut.zip").write_bytes((folder / "best_model.zip").read_bytes()[:999])
    (tmp_path / "bare.zip").write_bytes((folder / "best_model.zip").read_bytes())
    assert "damaged" in refuse("evaluate", tmp_path / "cut.zip", "--env", "ZooTicker-v0")
    assert "--env" in refuse("evaluate", tmp_path / "bare.zip")
    assert "not a run folder" in refuse("evaluate", tmp_path)
    assert "acts deterministically" in refuse("evaluate", folder / "policy.onnx", "--stochastic")
    assert "no run of Other-v0" in refuse("evaluate", "--algo", "dqn", "--env", "Other-v0", "-f", tmp_path)


def test_a_file_of_the_wrong_kind_is_named_as_such(refuse, folder, tmp_path):
    assert "is an exported file" in refuse("evaluate", folder / "policy.safetensors")
    assert "is an exported file" in refuse("record", folder / "policy.onnx", "-o", tmp_path / "demos.npz")
    assert "must end in .npz" in refuse("record", folder, "-o", tmp_path / "demos.csv")
    assert "must end in .gif" in refuse("evaluate", folder, "--gif", tmp_path / "play.mp4")
    for flags in (["--device", "cuda"], ["--algo", "td3"]):
        assert "do not apply" in refuse("evaluate", folder / "policy.onnx", *flags)
    assert not list(tmp_path.iterdir())


def test_a_missing_gpu_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(th.cuda, "is_available", lambda: False)
    experiment = Experiment.from_config("sb3_a2c", "CartPole-v1", device="cuda")
    with pytest.warns(UserWarning, match="on the CPU"), build(experiment) as learner:
        assert learner.model.device.type == "cpu"


@pytest.mark.parametrize("cls", [DQN, AxiomDQN])
def test_normalising_an_agent_that_has_no_statistics_warns(cls, tmp_path):
    agent = str(tmp_path / "raw.zip")
    cls("MlpPolicy", Ticker(), buffer_size=10, policy_kwargs={"net_arch": [8]}).save(agent)
    experiment = Experiment("dqn", "ZooTicker-v0", {"normalize": True}, trained_agent=agent).resolved()
    with pytest.warns(UserWarning, match="no observation statistics"), build(experiment) as learner:
        assert learner.model.get_vec_normalize_env() is not None


def test_the_progress_bar_shows_return_and_speed(capsys, tmp_path):
    assert main(["train", *tiny(tmp_path, steps=40), "-P", "--verbose", "0", "--eval-freq", "-1"]) == 0
    printed = capsys.readouterr()
    assert not printed.out and all(part in printed.err for part in ("40/40", "return", "steps/s"))


def test_plugins_lists_the_algorithms(succeed):
    printed = succeed("plugins")
    assert "algorithms: dqn, qrdqn" in printed and "sb3_ppo" in printed


def test_help_needs_no_torch():
    code = "import sys; from sb3_axiom.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert all(name in printed for name in COMMANDS)


def test_going_on_in_another_env_than_the_earlier_runs_warns(tmp_path, capsys):
    assert main(["train", *map(str, tiny(tmp_path, steps=10)), "--env-kwargs", "offset:7"]) == 0
    assert main(["train", *map(str, tiny(tmp_path, steps=10)), "-i", str(tmp_path / "logs/dqn/ZooTicker-v0_1")]) == 0
    assert "env_kwargs was {'offset': 7}" in capsys.readouterr().err


def test_an_episode_that_never_ends_is_cut_with_a_warning(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_STEPS", 30)
    upwards = SimpleNamespace(predict=lambda *_: (np.zeros(2, int), None))
    env = make_vec_env(CliffWalkingEnv, 2)
    with pytest.warns(UserWarning, match="cut after 30 steps.*max_episode_steps"):
        episodes = evaluation.evaluate(upwards, env, 4)
    assert [(episode.reward, episode.length) for episode in episodes] == [(-30, 30)] * 4


def test_the_shipped_default_takes_a_tuple_observation(succeed, tmp_path):
    assert "Finished 10 steps" in succeed("train", "--algo", "dqn", "--env", "Blackjack-v1", "-n", 10, "-f", tmp_path)
