"""The manual's examples run, and its links lead somewhere. Commands and configs run on tiny budgets."""

import re
import runpy
import shutil
import sys

import axiom_operators
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import record_demos, registry
from sb3_axiom.cli import build_parser, main
from sb3_axiom.zoo import Experiment, Run, load_trained
from sb3_axiom.zoo.config.yaml_files import parse_yaml
from sb3_axiom.zoo.runs import training
from tests.manual import MANUAL, ROOT, commands, examples
from tests.offline.hurry import hurry

PAGES = [*MANUAL, *sorted(ROOT.glob("plugins/*/README.md"))]
#: Flags that go after an example's own, and so replace them.
TRAINING = ["-n", "60", "--eval-episodes", "1"]
TINY = {
    "train": [*TRAINING, "--seed", "0"],  # With some seeds no episode ends so soon, and there is nothing to plot.
    "sweep": [*TRAINING, "--seeds", "0", "--n-jobs", "1"],
    "tune": [*TRAINING, "--n-trials", "2", "--n-jobs", "1", "--n-evaluations", "1"],
    **{command: ["--episodes", "2"] for command in ("evaluate", "enjoy", "record", "compare")},
    "axiom_operators log": ["--rows", "320"],
}
#: They install, need another language or a cluster, or take minutes. tests/cli/test_rl_zoo.py runs the last one.
NOT_RUN_HERE = r"(make|pip|cd|node|ray|python -m (axiom_traplab\.ablation|sb3_axiom\.zoo\.rl_zoo)) "


def name(page):
    return page.relative_to(ROOT).as_posix()


def sb3_axiom(*words):
    words = list(map(str, words))
    assert main([*words, *([] if "--resume" in words else TINY.get(words[0], [])), "--debug"]) == 0, words


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the examples take their reader to have."""
    root = tmp_path_factory.mktemp("reader")
    for file, keys in {"ppo": "n_steps: 64", "plain": "noisy: false", "noisy": "noisy: true"}.items():
        (root / f"{file}.yml").write_text(f"default: {{policy_kwargs: {{net_arch: [8]}}, {keys}}}")
    for algo in ("dqn", "sb3_dqn"):
        flags = ["--env", "CartPole-v1", "-f", root / "logs", "--seed", "0", "-params", "buffer_size:100"]
        sb3_axiom("train", "--algo", algo, *flags)
    run = Run(root / "logs" / "dqn" / "CartPole-v1_1")
    shutil.copy(run.model, root / "model.zip")
    for file in ("policy.onnx", "live.onnx", "candidate.onnx"):
        shutil.copy(run.onnx, root / file)
    record_demos(gym.make("CartPole-v1"), load_trained(run.folder).model, 1, 0).save(root / "yesterday.npz")
    env = VecNormalize(make_vec_env("CartPole-v1"))
    PPO("MlpPolicy", env, device="cpu").save(root / "ppo_model.zip")
    env.save(root / "vecnormalize.pkl")
    registry.register_envs()
    record_demos(gym.make("PlantWatering-v0"), lambda _: 0, 1, 0).save(root / "demos" / "plants.npz")
    shutil.copy(ROOT / "plugins" / "traplab" / "ablation.csv", root / "results.csv")
    depot = pd.DataFrame(
        np.random.default_rng(0).integers(4, size=(240, 4)), columns=["Stock", "Demand", "Order", "Profit"]
    )
    depot = depot.assign(Weather=["sun", "rain"] * 120, Site="North", Date=pd.date_range("2025-03-01", periods=240))
    depot[:31].to_excel(root / "march.xlsx", index=False)
    depot[31:].to_parquet(root / "april.parquet")
    return root


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    hurry(monkeypatch)
    make_log = axiom_operators.make_log
    monkeypatch.setattr(axiom_operators, "make_log", lambda plant, rows=320, *others: make_log(plant, rows, *others))


@pytest.fixture
def files(page, readers_files, tmp_path, monkeypatch):
    """Enters a folder with the reader's files and the page's YAML examples, which start with their file's name."""
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "work"))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(training, "_export", lambda *_: None)  # Most of a tiny run's time, and done above.
    found = {}
    for example in examples(page, "ya?ml"):
        title = re.match(r"# (\S+\.yml)\n", example)
        assert title, f"start this example with its file's name, as in '# mine.yml':\n{example}"
        (tmp_path / "work" / title[1]).write_text(example, encoding="utf-8")
        found[title[1]] = parse_yaml(example)
    return found


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in examples(page, "python"):
        exec(compile(example, name(page), "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in MANUAL if commands(page)], ids=name)
def test_the_commands_run(page, files, monkeypatch):
    for words in commands(page):
        if words[0] == "sb3-axiom" and any(word.startswith("--ray") or word == "ray" for word in words):
            build_parser().parse_args(words[1:])  # Its address is not ours to call. The tests of Ray start their own.
        elif words[0] == "sb3-axiom":
            sb3_axiom(*words[1:])
        elif not re.match(NOT_RUN_HERE, " ".join(words)):
            assert words[:2] == ["python", "-m"], f"no test runs {words}"
            monkeypatch.setattr(sys, "argv", [*words[2:], *TINY.get(" ".join(words[2:4]), [])])
            for module in (words[2], f"{words[2]}.__main__"):
                monkeypatch.delitem(sys.modules, module, raising=False)
            runpy.run_module(words[2], run_name="__main__")


@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page, "ya?ml")], ids=name)
def test_each_yaml_example_trains_or_is_given_to_a_command(page, files):
    for file, blocks in files.items():
        envs = [key for key in blocks if re.search(r"-v\d+$", key)]
        assert envs or any(file in words for words in commands(page))
        for env in envs:
            overrides = {"n_timesteps": 60, "learning_starts": 50} | (
                {"pretrain_steps": 2} if "demos" in blocks[env] else {}
            )
            experiment = Experiment.from_config("dqn", env, file, overrides, eval_episodes=1, seed=0)
            assert training.train(experiment).result.keys() >= {"steps", "mean_reward"}


def test_the_readme_s_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (line,) = re.findall(r"`sb3-axiom (train [^`]+)`", MANUAL[0].read_text(encoding="utf-8"))[:1]
    sb3_axiom(*line.split())


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
