"""The true objective and the user's rule, wherever a return is shown."""

import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scipy import stats

from sb3_axiom import AxiomDQN, export_onnx
from sb3_axiom.cli import main
from sb3_axiom.cli.options import FRESH_SEED
from sb3_axiom.zoo import Run, curve
from sb3_axiom.zoo.plots import trace
from sb3_axiom.zoo.runs import measures
from sb3_axiom.zoo.runs.trained import best_means
from tests.zoo.helpers import Ticker, tiny

HERE = "tests.cli.test_baseline"


class Gamble(Ticker):
    """Action 1 pays the number that is shown. A success, which only then is reported, is to have left it alone."""

    def observe(self):
        self.shown = super().observe()
        return self.shown

    def step(self, action):
        pay = float(self.shown[1]) * int(action)
        observation, _, _, ends, info = super().step(action)
        return observation, pay, False, ends, info | ({"is_success": True} if ends and not action else {})

    def render(self):
        return np.full((8, 8, 3), 255 * self.shown[1], np.uint8)


if "Gamble-v0" not in gym.registry:
    gym.register("Gamble-v0", Gamble)


def picky(obs):
    return obs[1] > 0.5


class FirstThree:
    count = 0

    def __call__(self, obs):
        self.count += 1
        return self.count <= 3


class Resetting(FirstThree):
    def reset(self):
        self.count = 0


class Peeking:
    def __init__(self, env):
        self.env = env

    def __call__(self, obs):
        return self.env.time < 3


resetting, too_large, broken = Resetting(), lambda obs: 2, lambda obs: obs[5]


def nested(obs):
    return obs["inner"]["time"] % 2


def returns(rule, seeds):
    """In a plain loop."""
    env, totals = Gamble(), []
    for seed in seeds:
        obs, act, total = env.reset(seed=seed)[0], rule() if isinstance(rule, type) else rule, 0.0
        for _ in range(10):
            obs, reward, *_ = env.step(act(obs))
            total += reward
        totals.append(total)
    return totals


@pytest.fixture(scope="module")
def always(tmp_path_factory):
    """Files that always take action 0 and action 1."""
    files = [tmp_path_factory.mktemp("always") / "policy.onnx" for _ in range(2)]
    model = AxiomDQN("MlpPolicy", Gamble(), dueling=False, noisy=False, engine="torch", policy_kwargs={"net_arch": []})
    for action, file in enumerate(files):
        for parameter in model.q_net.parameters():
            parameter.data[:] = 0
            parameter.data[action] = parameter.ndim == 1
        export_onnx(model, file)
    return files


@pytest.mark.parametrize("name", ["picky", "FirstThree", "resetting", "Peeking"])
def test_a_rule_plays_the_same_fresh_seeds(succeed, always, name):
    flags = ["--env", "Gamble-v0", "--baseline", f"{HERE}:{name}", "--episodes", 4, "--json"]
    result, seeds = json.loads(succeed("evaluate", always[1], *flags)), range(FRESH_SEED, FRESH_SEED + 4)
    ours, theirs = returns(lambda _: 1, seeds), returns(picky if name == "picky" else FirstThree, seeds)
    assert result["rewards"] == pytest.approx(ours) and result["baseline"]["rewards"] == pytest.approx(theirs, abs=1e-6)
    found = result["differences"]["return"]
    assert [found["low"], found["high"]] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), abs=1e-5)


def test_the_worst_episode_is_the_one_that_is_shown(succeed, always, tmp_path, monkeypatch):
    drawn, draw = [], trace.draw_traces
    monkeypatch.setattr(trace, "draw_traces", lambda *x: drawn.append(draw(*x)) or drawn[-1])
    flags = ["--gif", tmp_path / "a.gif", "--trace", tmp_path / "a.png", "--worst", "--baseline", f"{HERE}:picky"]
    printed = succeed("evaluate", always[1], "--env", "Gamble-v0", "--seed", 0, *flags)
    seed = int(np.argmin(totals := returns(lambda _: 1, range(10))))
    assert seed and f"the worst episode has the seed {seed}" in printed
    first = Gamble().reset(seed=seed)[0][1]
    assert Image.open(tmp_path / "a.gif").convert("L").getpixel((0, 0)) == int(255 * first)
    panels = {panel.get_title("left"): [line.get_ydata() for line in panel.lines] for panel in drawn[0].axes}
    assert [x[-1] for x in panels["return so far"]] == pytest.approx([totals[seed], *returns(picky, [seed])])
    assert [x[0] for x in panels["obs[1]"]] == [first] * 2 and Image.open(tmp_path / "a.png").format == "PNG"


def test_mistakes_with_a_rule(refuse, always):
    for flags, cause in {
        ("--baseline", "rules.py:picky"): "takes module:name",
        ("--baseline", f"{HERE}:absent"): "cannot import",
        ("--baseline", f"{HERE}:Gamble"): "a class with __call__",
        ("--baseline", f"{HERE}:too_large"): "returned 2, which is no action of Discrete(2)",
        ("--baseline", f"{HERE}:broken"): "broken raised IndexError",
        ("--baseline", f"{HERE}:picky", "-n", 1): "at least 2 episodes",
        ("--worst",): "--gif or --trace",
    }.items():
        assert cause in refuse("evaluate", always[0], "--env", "Gamble-v0", *flags)


def test_compare_puts_the_true_objective_before_the_return(capsys, always):
    def verdict(old, new, env, *flags):
        main(["compare", str(always[old]), str(always[new]), "--env", env, "--episodes", "3", *flags])
        return capsys.readouterr().out.splitlines()[-1]

    assert verdict(0, 1, "Gamble-v0") == "FAIL: success, the true objective, has dropped by more than 0"
    assert verdict(1, 0, "Gamble-v0") == verdict(0, 1, "ZooTicker-v0") == "PASS"
    assert verdict(0, 1, "ZooTicker-v0", "--best-on", "true").startswith("FAIL: true, the true objective")
    assert verdict(0, 1, "ZooTicker-v0", "--best-on", "true", "--max-objective-drop", "10") == "PASS"


def test_success_outranks_the_return():
    honest, exploiting = {"return": 1.0, "success_rate": 0.2}, {"return": 9.0}
    assert measures.rank(honest | {"return": 2.0}, None) > measures.rank(honest, None) > measures.rank(exploiting, None)


def test_a_run_shows_its_objective_and_its_baseline(capsys, succeed, tmp_path):
    flags = [*tiny(tmp_path, "normalize:True", "frame_stack:2", env="Gamble-v0", steps=100), "--eval-freq", "50"]
    flags += ["--baseline", f"{HERE}:picky", "--best-on", "true", "--n-eval-envs", "2", "--seed", "0", "-P"]
    assert main(["train", *flags]) == 0
    run, printed = Run(tmp_path / "logs/dqn/Gamble-v0_1"), capsys.readouterr()
    expected = [np.mean(returns(picky, range(2**20 + step, 2**20 + step + 5))) for step in (50, 100)]
    assert curve(run, "baseline/mean_reward").tolist() == pytest.approx(expected, abs=1e-5)
    assert f"; baseline: return {expected[1]:.2f}" in printed.out and ", true " in printed.err.rpartition("100/100")[2]
    assert 0 < curve(run, "rollout/mean_true").iloc[-1] < 10 and best_means(run)["true"] == run.result["best_score"]
    plotted = succeed("plot", run.folder, "-o", tmp_path / "plot.png")
    assert f"baseline {HERE}:picky: last return" in plotted
    assert f"dqn: last eval/mean_true {run.result['mean_score']:.4g}" in plotted
    assert main(["evaluate", str(run.folder), "--seed", "0"]) == 0
    assert "the run trained on the seed 0" in capsys.readouterr().err


def test_a_rule_sees_the_env_s_own_nesting(succeed, tmp_path):
    flags = tiny(tmp_path, "policy:MultiInputPolicy", env="ZooNested-v0", steps=10)
    assert "baseline: return 5.00 +/- 0.00" in succeed("train", *flags, "--baseline", f"{HERE}:nested")


def test_rules_may_lie_in_a_file_in_the_working_folder(succeed, tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text("def mine(obs):\n    return 1\n\ndef trap(*step):\n    return True\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    flags = [*tiny(tmp_path, "traps:own_rules:trap", steps=10), "--baseline", "own_rules:mine"]
    assert "baseline: return 10.00" in succeed("train", *flags)
    assert "return 10.00" in succeed("evaluate", "logs/dqn/ZooTicker-v0_1", "--baseline", "own_rules:mine")
