"""Finding a loophole, the rule that is proposed for it, and unlearning it."""

import json
import re
import textwrap

import gymnasium as gym
import numpy as np
import pytest

from sb3_axiom import AxiomDQN, record_demos
from sb3_axiom.cli import main
from sb3_axiom.diagnosis import Objective, evidence_of
from sb3_axiom.diagnosis.cycles import find_cycles
from sb3_axiom.diagnosis.loopholes import loophole
from sb3_axiom.zoo import Run, load_trained
from tests.diagnosis.envs import Cart, Corridor, waits_for_coins
from tests.diagnosis.test_checks import found, stepped
from tests.zoo.helpers import tiny

pytestmark = pytest.mark.filterwarnings("error:the check")
CELL = "the 'cell'"


def small(env, **options):
    return AxiomDQN("MultiInputPolicy", env, gamma=0.99, n_steps=1, seed=0, policy_kwargs={"net_arch": [32]}, **options)


def pasted(message):
    namespace = {}
    exec(textwrap.dedent("\n".join(line for line in message.splitlines() if line.startswith(" "))), namespace)
    return {"traps": namespace["loophole"], "trap_penalty": float(re.search(r"trap_penalty=([\d.]*\d)", message)[1])}


def success(model, bug):
    return record_demos(Corridor(bug), model, 10, seed=9).terminations.sum() / 10


def test_the_cycles_are_what_a_naive_erasure_leaves_out():
    run = evidence_of(stepped(Corridor("oneway"), 600)[0])
    cycles, expected = find_cycles(run), []
    for first, last in zip(run.first, run.last, strict=True):
        cells, rows = [run.steps.observations[CELL][first]], []
        for row in range(first, last + 1):
            rows.append(row)
            cells.append(cell := run.steps.next_observations[CELL][row])
            if (depth := cells.index(cell)) < len(rows):
                expected.append(rows[depth:])
                cells, rows = cells[: depth + 1], rows[:depth]
    assert cycles.steps == expected and cycles.gains == pytest.approx([run.rewards[rows].sum() for rows in expected])


@pytest.mark.parametrize("bug", ["coin", "oneway"])
def test_a_loophole_is_found_and_its_rule_cures_an_old_model_and_a_new_one(bug, tmp_path):
    model = small(Corridor(bug)).learn(4000)
    message = found(model)["loophole"]
    assert success(model, bug) < 0.5 and "but for obs['hud'][0], obs['hud'][1]" in message
    assert bug != "coin" or f"where obs[{CELL!r}] = 1: action 2 pays 0.3." in message
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    old = AxiomDQN.load(tmp_path / "model.zip", Corridor(bug), **pasted(message))
    old.load_replay_buffer(tmp_path / "buffer.pkl")
    assert old.replay_buffer.reader.n_traps > 1000
    for cured in (old.learn(6000), small(Corridor(bug), **pasted(message)).learn(3000)):
        assert success(cured, bug) == 1 and not found(cured)
    assert "Unlearning" in old._axiom.notes[0] and not old.learn(600)._axiom.notes


def test_a_policy_that_keeps_clear_of_traps_keeps_its_values():
    model = small(Corridor(), traps=waits_for_coins).learn(2000)
    model.trap_penalty = 0.5
    assert not model.learn(600, reset_num_timesteps=False)._axiom.notes and success(model, None) == 1


def test_steps_that_were_saved_with_no_rule_get_its_marks(tmp_path):
    (model := stepped(Corridor("coin"), 1500, buffer_size=1200)[0]).save_replay_buffer(tmp_path / "buffer")
    (later := small(Corridor("coin"), traps=waits_for_coins, trap_penalty=2)).load_replay_buffer(tmp_path / "buffer")
    paid = evidence_of(model).rewards
    np.testing.assert_allclose(evidence_of(later).rewards, paid - 2 * np.isclose(paid, 0.3))
    with pytest.warns(UserWarning, match="this one reads info"):
        small(Corridor(), traps=lambda *step: step[-1].get("is_trap")).load_replay_buffer(tmp_path / "buffer")


def test_keeping_away_from_a_goal_that_ends_the_payments():
    class Hover(gym.Wrapper):
        def step(self, action):
            observation, _, _, truncated, info = self.env.step(action)
            won = bool(np.abs(observation[:2]).max() < 0.04)
            return observation, 5.0 if won else 1 / (1 + np.abs(observation[:2]).sum()), won, truncated, info

    assert "The goal ends the payments" in found(stepped(Hover(Cart()))[0])["loophole"]


def test_a_named_objective_decides():
    run, rising = evidence_of(stepped(Corridor("coin"))[0]), np.arange(10.0)
    run.objective = Objective("progress", rising, rising)
    assert loophole(run) is None
    run.objective = Objective("progress", np.zeros(10), rising)
    assert "while progress is 0 at a return of 8.5" in loophole(run).message


def test_train_ends_with_the_findings_and_a_config_names_the_rule(tmp_path, capsys):
    def train(*params, flags=(), algo="dqn"):
        words = tiny(
            tmp_path,
            "policy:MultiInputPolicy",
            "env_kwargs.bug:coin",
            *params,
            algo=algo,
            env="Corridor-v0",
            steps=3000,
        )
        assert main(["train", *words, "--seed", "0", "--debug", *flags]) == 0
        return Run(sorted((tmp_path / "logs" / algo).iterdir())[-1]), capsys.readouterr().out

    def diagnose(run):
        assert main(["diagnose", str(run.folder), "--json", "--debug"]) == 0
        return json.loads(capsys.readouterr().out)

    run, printed = train(flags=["--best-on", "progress", "--save-replay-buffer"])
    findings = diagnose(run)
    assert findings[0]["kind"] == "loophole" and "while progress is" in findings[0]["message"]
    assert printed.endswith(findings[-1]["message"] + "\n")
    run.replay_buffer.unlink()
    assert diagnose(run) == findings
    assert diagnose(train("exploration_final_eps:1", algo="sb3_dqn")[0])[0]["kind"] == "loophole"
    run, _ = train("traps:tests.diagnosis.envs:waits_for_coins", "trap_penalty:0.5")
    assert load_trained(run.folder).model.traps is waits_for_coins and not diagnose(run)
    assert main(["diagnose", str(train(algo="sb3_ppo")[0].folder)]) == 1 and "has none" in capsys.readouterr().err


def test_a_horizon_that_was_left_to_a_race_is_sought_again(tmp_path, monkeypatch):
    options = {"seed": 0, "policy_kwargs": {"net_arch": [32]}, "n_steps": 2}
    monkeypatch.setattr("sb3_axiom.algorithms.contests.LEAST_STEPS", 1000)
    AxiomDQN("MultiInputPolicy", Corridor("coin"), **options).learn(2000).save(tmp_path / "model.zip")
    for given, races in (({}, True), ({"gamma": 0.9}, False)):
        rule = {"traps": waits_for_coins, "trap_penalty": 0.5}
        model = AxiomDQN.load(tmp_path / "model.zip", Corridor("coin"), **rule, **given).learn(2000)
        assert [x.split()[0] for x in model._axiom.notes] == ["Unlearning:", "Chose"][: 1 + races]
        assert model.n_steps == 2
