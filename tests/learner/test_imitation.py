"""Imitation gives way to an agent that matches its demonstrator, and to no other."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomSAC, AxiomTD3, record_demos
from sb3_axiom.algorithms import contests
from sb3_axiom.learner import imitation
from sb3_axiom.learner.imitation import Imitation
from tests.envs import Bandit, box, small

#: The action space, the reward, which is 1 at best, and a demonstrator's action, which earns 0.8.
TASKS = {
    AxiomDQN: (spaces.Discrete(3), lambda a: [0, 0.8, 1][a], 1),
    AxiomTD3: (box(1), lambda a: 0.8 + 0.2 * a[0], np.float32([0])),
    AxiomSAC: (box(1), lambda a: 0.8 + 0.2 * a[0], np.float32([0])),
    AxiomHybrid: (spaces.Tuple([spaces.Discrete(3), box(1)]), lambda a: [0, 0.8, 1][a[0]], (1, np.float32([0]))),
}


@pytest.mark.parametrize("cls", TASKS)
def test_the_agent_passes_a_demonstrator_who_is_not_the_best(cls, monkeypatch, tmp_path):
    monkeypatch.setattr(imitation, "SPAN", 300)
    space, reward, action = TASKS[cls]
    env, earned = Bandit(space, lambda _, action, __: reward(action)), {}
    options = {"demos": record_demos(env, lambda _: action, 50, seed=0), "pretrain_steps": 100, "learning_rate": 3e-3}
    options |= {"exploration_final_eps": 0.3} if "margin" in cls.defaults() else {}
    for fades in (False, True):
        model = small(cls, make_vec_env(lambda: env), batch_size=32, fade_imitation=fades, **options).learn(1500)
        earned[fades] = reward(model.predict(np.float32([0]), deterministic=True)[0])
    assert earned[False] < 0.92 < earned[True]
    model.save_checkpoint(tmp_path / "checkpoint.zip")
    assert cls.load_checkpoint(tmp_path / "checkpoint.zip")._axiom.imitation.weight == 0


@pytest.mark.parametrize("is_misled", [False, True])
def test_a_race_shows_whether_an_agent_that_does_not_match_them_should_imitate(is_misled, monkeypatch):
    """The recorded rewards are out of reach, so only the race can end imitation."""
    monkeypatch.setattr(contests, "LEAST_STEPS", 100)
    good = 0 if is_misled else 1
    demos = record_demos(Bandit(spaces.Discrete(2), lambda *_: 1.2), lambda _: 1, 5, seed=0)
    env = Bandit(spaces.Discrete(2), lambda _, action, __: action == good)
    options = {"demo_fraction": 0.1, "learning_rate": 3e-3, "batch_size": 32, "margin_weight": 10.0}
    model = small(AxiomDQN, env, demos=demos, pretrain_steps=100, gamma=0.9, n_steps=1, **options).learn(1500)
    assert model.predict(np.float32([0]), deterministic=True)[0] == good
    assert model._axiom.imitation.weight == (not is_misled)


def play(part, reward, n_episodes, length=10):
    for step in range(n_episodes * length):
        part.record(np.array([reward]), np.array([(step + 1) % length == 0]))
    return part.weight.item()


@pytest.mark.parametrize("demonstrated", [1.0, -1.0])
def test_it_holds_until_there_is_something_to_gain_and_comes_back_if_the_agent_forgets(demonstrated):
    part = Imitation()
    part.begin(np.array([10 * demonstrated]), np.array([10]), np.array([True]), 1)
    assert [play(part, demonstrated + lead, 500) for lead in (-0.5, 0, 0.1, -0.5)] == [1, 1, 0, 1]


def test_a_longer_episode_is_no_match_for_a_recording_that_was_cut_off():
    part = Imitation()
    part.begin(np.array([10.0]), np.array([10]), np.array([False]), 1)
    assert play(part, 0.5, 50, length=100) == 1
