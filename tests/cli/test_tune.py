import shutil
from pathlib import Path

import pytest
import yaml
from optuna.trial import TrialState

from sb3_axiom import registry
from sb3_axiom.cli import main
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.search.space import default_space
from sb3_axiom.zoo.search.tuning import Study
from tests.zoo.helpers import signal_param, tiny

pytestmark = pytest.mark.usefixtures("jobs_here")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "run_study_v1"


@pytest.fixture
def flags(tmp_path):
    """The search chooses between rewarding action 1 and punishing it; ``info["true"]`` counts action 0."""

    def make(*params, space="env_kwargs.pay: [1, -1]\npolicy_kwargs.net_arch: [[8], [8, 8]]"):
        (tmp_path / "space.yml").write_text(space)
        run = tiny(tmp_path, "learning_rate:0.02", "gamma:0", "train_freq:1", *params, steps=120)
        return ["tune", *run, "--search", tmp_path / "space.yml", "--seed", "0", "--eval-episodes", "1"]

    return make


def trials(tmp_path):
    return Study(None, {}, tmp_path / "logs" / "dqn" / "tune_ZooTicker-v0").load().trials


@pytest.mark.parametrize(("more", "pay"), [(["--pruner", "halving"], 1), (["--best-on", "true"], -1)])
def test_the_best_trial_becomes_a_config(succeed, flags, tmp_path, more, pay):
    printed = succeed(*flags(), *more, "--n-trials", "6", "--n-startup-trials", "1", "--sampler", "random")
    assert "pruned" in printed and max(trial.value for trial in trials(tmp_path)) == 10
    best = tmp_path / "logs" / "dqn" / "tune_ZooTicker-v0" / "best.yml"
    config = yaml.safe_load(succeed("train", "--algo", "dqn", "--env", "ZooTicker-v0", "-conf", best, "--dry-run"))
    assert config["env_kwargs"] == {"pay": pay} and config["learning_rate"] == 0.02


def test_a_study_resumes_but_not_with_other_settings(succeed, refuse, flags, tmp_path):
    command = [*flags(signal_param(30, "SIGINT", tmp_path / "once")), "--n-trials"]
    assert main([*map(str, command), "2"]) == 130
    succeed(*command, "2")
    assert succeed(*command, "3").count("\ntrial") == 0
    assert [trial.state for trial in trials(tmp_path)] == [TrialState.FAIL] + [TrialState.COMPLETE] * 3
    assert "another n_timesteps" in refuse(*command, "4", "-n", "50")


@pytest.mark.parametrize(
    ("damage", "n_kept"),
    [
        (lambda whole: whole[:-20], 1),
        (lambda whole: whole[:-1], 1),
        (lambda whole: whole + bytes(100), 2),
        (lambda whole: whole[:-20] + whole[: whole.index(b"\n") + 1] * 2, 1),  # Appended to after it was torn.
    ],
)
def test_a_torn_journal_opens_and_goes_on(flags, tmp_path, capsys, damage, n_kept):
    command = [*map(str, flags()), "-n", "20", "--n-evaluations", "1", "--debug", "--n-trials"]
    assert main([*command, "2"]) == 0
    (journal,) = tmp_path.rglob("study.log")
    # Each opening adds a record, and the last trial's result is the one to tear.
    lines = journal.read_bytes().splitlines(keepends=True)
    damaged = damage(b"".join(lines[: 1 + max(i for i, line in enumerate(lines) if b'"values":[' in line)]))
    kept = [trial.params for trial in trials(tmp_path)][:n_kept]
    journal.write_bytes(damaged)
    journal.with_name("study.log.lock").touch()
    assert main([*command, "3"]) == 0
    assert "study.log was cut short or damaged" in capsys.readouterr().err
    assert damaged.endswith(journal.with_name("study.log.damaged").read_bytes())
    complete = [trial.params for trial in trials(tmp_path) if trial.state == TrialState.COMPLETE]
    assert len(complete) == 3 and complete[:n_kept] == kept and len(trials(tmp_path)) == 5 - n_kept


def test_a_failing_trial_does_not_end_the_study(succeed, flags):
    printed = succeed(*flags(space="env_kwargs.pay: [1, .nan]"), "--n-trials", "4", "--sampler", "random")
    assert "failed: " in printed and "Best: " in printed


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ("gama: [0.9]", "did you mean 'gamma'?"),
        ("gamma: [0.9, 1.5]", "gamma must be"),
        ("gamma: [0.9, 0.99]", "gamma is searched, and fixed by a flag too"),
        ("gamma: 0.9", "needs a list of choices or a range"),
        ("gamma: {low: 0, high: 1, log: true}", "low of gamma"),
    ],
)
def test_a_wrong_search_space_leaves_no_folder(refuse, flags, tmp_path, space, cause):
    assert cause in refuse(*flags(space=space))
    assert not (tmp_path / "logs").exists()


def test_a_fixed_entry_of_a_searched_mapping_is_refused(refuse, flags):
    words = flags("policy_kwargs.layer_norm:True", space="policy_kwargs: [{net_arch: [8]}]")
    assert "policy_kwargs is searched, and fixed" in refuse(*words)


def test_the_default_space_suits_every_algorithm(tmp_path):
    for algo in registry.algorithms():
        experiment = Experiment.from_config(algo, "Unlisted-v0")
        space = default_space(experiment)
        assert "learning_rate" in space
        Study(experiment, space, tmp_path).check()


@pytest.mark.parametrize(
    ("overrides", "usual"),
    [({}, [128, 128]), ({"policy": "CnnPolicy"}, []), ({"policy_kwargs": {"shared_components": True}}, [16])],
)
def test_the_default_widths_are_among_those_that_are_searched(overrides, usual):
    experiment = Experiment.from_config("dqn", "Unlisted-v0", overrides=overrides)
    assert usual in default_space(experiment)["policy_kwargs.net_arch"]


def test_n_steps_is_searched_only_where_the_config_allows_it():
    assert "n_steps" in default_space(Experiment.from_config("td3", "Unlisted-v0"))
    her = Experiment.from_config("td3", "Unlisted-v0", overrides={"replay_buffer_class": "HerReplayBuffer"})
    assert "n_steps" not in default_space(her)


def test_a_study_of_format_1_goes_on_and_a_newer_one_is_refused(succeed, refuse, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "sb3_dqn" / "tune_CartPole-v1")
    command = ["tune", "--algo", "sb3_dqn", "--env", "CartPole-v1", "-n", "20", "--n-evaluations", "1", "-f", tmp_path]
    command += ["--search", folder / "space.yml", "--n-trials", "2"]
    assert succeed(*command).startswith("trial 1: ")
    Study(None, {}, folder).load().set_user_attr("format_version", 2)
    assert "upgrade sb3-axiom" in refuse(*command)
