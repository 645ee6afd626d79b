"""Config files as people write them, through ``train --dry-run``."""

import importlib.util
from pathlib import Path

import pytest
import yaml

from sb3_axiom import AxiomDQN, registry
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.yaml_files import read_yaml

CLEAN = """\
CartPole-v1:
  n_timesteps: 2000
  policy: MlpPolicy
  learning_rate: 0.0002
  buffer_size: 30000
  per: true
  policy_kwargs:
    net_arch: [16, 8]
    activation_fn: torch.nn.Tanh
"""
NESTED = CLEAN[CLEAN.index("  policy_kwargs") :]
SAME = {
    "numbers": CLEAN.replace("2000", "2e3").replace("0.0002", "2e-4").replace("30000", "30_000").replace("16", "1.6e1"),
    "tags": CLEAN.replace("2000", "!!float 2e3").replace("30000", "!!float 3e4").replace("true", "yes"),
    "quoted numbers": CLEAN.replace("2000", "'2000'").replace("0.0002", '"2e-4"'),
    "string": CLEAN.replace(NESTED, '  policy_kwargs: "dict(\n    net_arch=(16, 8),\n    activation_fn=nn.Tanh,\n  )"'),
    "short name": CLEAN.replace("torch.nn", "nn"),
    "default": CLEAN.replace("CartPole-v1", "default"),
    "own block first": "default:\n  gamma: 0.5\n" + CLEAN,
    "anchor": CLEAN.replace("CartPole-v1:", "other: &base").replace("0.0002", "1")
    + "CartPole-v1:\n  <<: *base\n  learning_rate: 0.0002  # à la main\n",
    "windows": ("\ufeff---\n" + CLEAN).replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "ansi": ("# Größe\n" + CLEAN).encode("cp1252"),
    "tabs between words": CLEAN.replace("per: true", "per:\ttrue\t# on\n\t"),
    "pasted spaces": CLEAN.replace("  ", "\xa0\xa0"),
}
REFUSED = {
    "call": (CLEAN.replace(NESTED, '  policy_kwargs: "dict(net_arch=[len(())])"'), "policy_kwargs: len(()) is a call"),
    "contradiction": (CLEAN.replace("per: true", "per: false\n  trap_aware: true"), "trap_aware"),
    "comma": (CLEAN.replace("0.0002", "0,0002"), "learning_rate: '0,0002' is not a number"),
    "misspelt": (CLEAN.replace("buffer_size", "bufer_size"), "did you mean 'buffer_size'?"),
    "misspelt inside": (CLEAN.replace("net_arch", "net_ach"), "did you mean 'net_arch'?"),
    "other env": (
        CLEAN.replace("CartPole", "Acrobot"),
        "no block for CartPole-v1 and no default; there are: Acrobot-v1",
    ),
    "twice": (CLEAN + "  per: false\n", "line 10: per is given twice (also on line 6)"),
    "tab": (CLEAN.replace("  per", "\tper"), "line 6: a tab in the indentation"),
    "fraction": (CLEAN.replace("2000", "20.5"), "n_timesteps must be an integer"),
    "no value": (CLEAN.replace(" 2000", ""), "n_timesteps must be an integer"),
    "no class": (CLEAN + "  env_wrapper: gymnasium.wrappers.Nothing\n", "env_wrapper: cannot import"),
    "half a pair": (CLEAN + "  noise_std: 0.1\n", "noise_type and noise_std"),
    "no demos": (CLEAN + "  demos: absent.npz\n", "demos: there is no file"),
    "no demos in a mapping": (CLEAN + "  demos: {path: absent.csv}\n", "demos: there is no file"),
    "object": (CLEAN + "  gamma: !!python/object:fractions.Fraction {}\n", "line 10: "),
    "empty": ("", "expected a block"),
    "empty block": ("CartPole-v1:\n", "must have 'key: value' lines"),
}


@pytest.fixture
def flags(tmp_path):
    def write(content, algo="dqn"):
        (tmp_path / "mine.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            "train",
            "--algo",
            algo,
            "--env",
            "CartPole-v1",
            "-conf",
            tmp_path / "mine.yml",
            "-f",
            tmp_path / "logs",
        ]

    return write


def test_dry_run_prints_the_resolved_config_alone(succeed, flags, tmp_path):
    printed = succeed(*flags(CLEAN), "--dry-run")
    resolved = yaml.safe_load(printed)
    assert resolved.items() >= yaml.safe_load(CLEAN)["CartPole-v1"].items()
    assert resolved["gamma"] == AxiomDQN.defaults()["gamma"]
    assert not (tmp_path / "logs").exists()
    assert succeed(*flags(printed), "--dry-run") == printed


@pytest.mark.parametrize("name", SAME)
def test_each_form_gives_the_same_run(succeed, flags, name):
    assert succeed(*flags(SAME[name]), "--dry-run") == succeed(*flags(CLEAN), "--dry-run")


@pytest.mark.parametrize("name", REFUSED)
def test_a_mistake_gets_one_line_and_no_folder(refuse, flags, tmp_path, name):
    content, cause = REFUSED[name]
    line = refuse(*flags(content))
    assert "mine.yml" in line and cause in line
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("param", ["batch_size:3.5", "gamma:0,9", "optimize_memory_usage:2", "policy:Mlp", "per:True"])
def test_stock_arguments_are_checked_too(refuse, param):
    line = refuse("train", "--algo", "sb3_dqn", "--env", "CartPole-v1", "--dry-run", "-params", param)
    assert param.partition(":")[0] in line


def test_flags_replace_the_file(succeed, flags):
    more = ["-n", "1e3", "-params", "per:False", "policy_kwargs.net_arch:[4]", "--env-kwargs", "mode:easy"]
    resolved = yaml.safe_load(succeed(*flags(CLEAN + "  env_kwargs: {size: 3}\n"), "--dry-run", *more))
    assert (resolved["n_timesteps"], resolved["per"]) == (1000, False)
    assert resolved["policy_kwargs"] == {"net_arch": [4], "activation_fn": "torch.nn.Tanh"}
    assert resolved["env_kwargs"] == {"size": 3, "mode": "easy"}


def test_defaults_sb3_fills_what_sb3_would(succeed, flags):
    config = "CartPole-v1: {n_timesteps: 10, dueling: true}"
    ours = yaml.safe_load(succeed(*flags(config), "--dry-run", "--defaults", "sb3"))
    stock = yaml.safe_load(succeed(*flags("CartPole-v1: {n_timesteps: 10}", "sb3_dqn"), "--dry-run"))
    assert {key: ours[key] for key in stock} == {**stock, "policy_kwargs": {"net_arch": [64, 64], "plain": True}}
    assert (ours["dueling"], ours["double"], ours["per"]) == (True, False, False)


@pytest.mark.parametrize("form", ["{}", "{{path: {}}}", "\"dict(path='{}', episode='ship_class')\""])
def test_demos_lie_beside_the_config(succeed, flags, tmp_path, form):
    (tmp_path / "log.csv").touch()
    resolved, expected = (
        yaml.safe_load(succeed(*flags(f"{CLEAN}  demos: {form.format(path)}\n"), "--dry-run"))["demos"]
        for path in ("log.csv", (tmp_path / "log.csv").resolve().as_posix())
    )
    assert resolved == expected
    assert Path(resolved if form == "{}" else resolved["path"]) == (tmp_path / "log.csv").resolve()


def test_several_demos_are_listed_in_a_config_or_a_flag(succeed, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path.resolve() / name for name in ("monday.npz", "tuesday.npz")]
    for path in paths:
        path.touch()
    in_config = succeed(*flags(f"{CLEAN}  demos: [monday.npz, tuesday.npz]\n"), "--dry-run")
    in_flag = succeed(*flags(CLEAN), "--dry-run", "-params", "demos:[monday.npz,tuesday.npz]")
    assert yaml.safe_load(in_config)["demos"] == yaml.safe_load(in_flag)["demos"] == [*map(str, paths)]


def test_demos_in_a_flag_lie_in_the_working_folder(succeed, flags, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    Path("log.csv").touch()
    resolved = yaml.safe_load(succeed(*flags(CLEAN), "--dry-run", "-params", "demos.path:log.csv"))
    assert resolved["demos"] == {"path": str(Path("log.csv").resolve())}


def test_an_atari_game_takes_the_atari_block(tmp_path):
    (tmp_path / "a.yml").write_text("default: {n_timesteps: 1}\natari: {n_timesteps: 2}")
    budgets = [
        Experiment.from_config("dqn", env, tmp_path / "a.yml").config["n_timesteps"]
        for env in ("ALE/Pong-v5", "CartPole-v1")
    ]
    assert budgets == [2, 1]


def env_ids(file):
    return [{"atari": "PongNoFrameskip-v4", "default": "Unlisted-v0"}.get(name, name) for name in read_yaml(file)]


@pytest.mark.parametrize("algo", ["dqn", "qrdqn", "td3", "ddpg", "sac"])
@pytest.mark.parametrize("defaults", ["axiom", "sb3"])
def test_every_block_of_rl_zoo(succeed, algo, defaults):
    file = Path(importlib.util.find_spec("rl_zoo3").origin).with_name("hyperparams") / f"{algo}.yml"
    for env, block in zip(env_ids(file), yaml.safe_load(file.read_text()).values(), strict=True):
        # Wrappers from a repository that cannot be installed, and from a module that Gymnasium 1.0 removed.
        if "ae.wrapper" in str(block) or "wrappers.time_limit" in str(block):
            continue
        words = ["train", "--algo", algo, "--env", env, "-conf", file, "--defaults", defaults, "--dry-run"]
        resolved = yaml.safe_load(succeed(*words))
        numbers = {key: value for key, value in block.items() if isinstance(value, int | float)}
        assert resolved.items() >= numbers.items()
        assert type(resolved["n_timesteps"]) is type(resolved["buffer_size"]) is int


def test_every_installed_block():
    files = [file for folder in registry.zoo_config_folders() for file in folder.glob("*.yml")]
    assert files
    for file in files:
        algo = max((name for name in registry.algorithms() if file.stem.startswith(name)), key=len)
        for env in env_ids(file):
            assert Experiment.from_config(algo, env, file).config["n_timesteps"] > 0
