"""With no callback, ``learn`` passes by SB3's calls. The same run with an idle callback goes through them."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3, wrap_env
from sb3_axiom.algorithms import contests, fast_loop
from tests.envs import ALGORITHMS, Masked, Random, actions_of, box, small, weights

NESTED = spaces.Dict({"a": spaces.Box(-1, 1, (2,), np.float64), "b": spaces.Discrete(4), "c": spaces.MultiBinary(2)})
CASES = [
    *((cls, {}) for cls in ALGORITHMS),
    (
        AxiomDQN,
        {"per": False, "learning_rate": 1e-3, "reward_scale": 1.0, "train_freq": 3, "target_update_interval": 10},
    ),
    (AxiomDQN, {"trap_aware": True, "trap_penalty": 1.0, "n_steps": 3, "noisy": True}),
    (AxiomDQN, {"limits": {"cost": 2}}),
    (AxiomDQN, {"priority_rules": [lambda priorities, rows: priorities + 1], "observation_space": NESTED}),
    (AxiomQRDQN, {"make": Masked, "n_envs": 3, "gradient_steps": -1}),
    (AxiomQRDQN, {"budget": {"costs": [[0, 1, 2], [0, 1]], "limit": 2}}),
    (AxiomHybrid, {"make": Masked}),
    (AxiomTD3, {"n_envs": 2, "keep_best": True}),
]


@pytest.fixture
def ordinary_steps(monkeypatch):
    """The steps that the fast loop has stored itself. The runs are long enough for a race."""
    steps, store = [], fast_loop._Loop._store
    monkeypatch.setattr(
        fast_loop._Loop, "_store", lambda self, rows, step: steps.append(step) or store(self, rows, step)
    )
    monkeypatch.setattr(contests, "LEAST_STEPS", 0)
    monkeypatch.setattr(contests, "LEAST_STEPS_EACH", 0)
    return steps


def built(cls, make=Random, n_envs=1, observation_space=None, **options):
    env = make_vec_env(lambda: wrap_env(make(observation_space, actions_of(cls))), n_envs)
    return small(cls, env, **{"buffer_size": 150} | options)


def assert_alike(fast, usual):
    np.testing.assert_array_equal(weights(fast), weights(usual))
    np.testing.assert_equal(fast.replay_buffer.state_dict(), usual.replay_buffer.state_dict())
    np.testing.assert_equal(fast._last_obs, usual._last_obs)
    assert fast.logger.name_to_value == usual.logger.name_to_value and fast._axiom.progress == usual._axiom.progress
    for name in ("num_timesteps", "_n_updates", "_episode_num", "exploration_rate", "gamma", "n_steps", "trial"):
        assert getattr(fast, name) == getattr(usual, name)


@pytest.mark.filterwarnings("ignore:over .* fresh episodes")
@pytest.mark.parametrize("cls, options", CASES)
def test_it_gives_the_same_run(cls, options, ordinary_steps):
    usual = built(cls, **options).learn(330, lambda *_: True)
    assert not ordinary_steps
    assert_alike(built(cls, **options).learn(330), usual)
    assert len(ordinary_steps) * usual.n_envs > 100


class Meddling(gym.Wrapper):
    """Does something to its model in the middle of an episode."""

    def step(self, action):
        if self.model.num_timesteps == 60:
            self.meddle(self.model)
        return super().step(action)


def add_steps(model):
    for number in range(200):  # So many episodes that the pool of observations grows.
        observation = np.full((1, 3), number / 200, np.float32)
        model.replay_buffer.add(observation, -observation, np.zeros(1), np.ones(1), np.ones(1), [{}])


MEDDLINGS = {
    "assigns": lambda model: setattr(model, "batch_size", 5),
    "drops the engines": lambda model: setattr(model, "engine", "fused"),
    "hooks": lambda model: model.q_net.register_forward_hook(lambda module, inputs, values: -values),
    "freezes": lambda model: model.q_net.q_net[0].requires_grad_(False),
    "trains": lambda model: model.train(2, 3),
    "adds": add_steps,
    "resets the buffer": lambda model: model.replay_buffer.reset(),
}


@pytest.mark.parametrize("meddle", MEDDLINGS.values(), ids=MEDDLINGS)
def test_what_an_env_does_to_the_model_acts_at_once(meddle, ordinary_steps):
    models = []
    for callback in (None, lambda *_: True):
        env = Meddling(Random(length=1000))
        env.model, env.meddle = small(AxiomDQN, env, gamma=0.9, n_steps=1, per=False, learning_rate=1e-3), meddle
        models.append(env.model.learn(100, callback))
    assert_alike(*models)
    assert {59, 60} <= set(ordinary_steps) and max(ordinary_steps) > 80


@pytest.mark.parametrize("path", fast_loop._CALLS)
def test_a_call_that_has_been_replaced_is_made_as_often(path):
    counts = []
    for callback in (None, lambda *_: True):
        model, (owner, _, name) = small(AxiomDQN, engine="fused"), path.rpartition(".")
        owner, calls = getattr(model, owner, model), []
        own = getattr(owner, name)
        vars(owner)[name] = lambda *args, own=own, calls=calls, **kwargs: calls.append(1) or own(*args, **kwargs)
        model.learn(40, callback)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 20


@pytest.mark.parametrize("place, message", [(0, "observation 'obs' of env 0: nan"), (1, "reward of env 0 is nan")])
def test_a_bad_value_is_refused_and_not_stored(place, message, ordinary_steps):
    class Failing(Random):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            outcome = [observation, reward, False, False, {}]
            outcome[place] *= np.nan if self.time == 50 else 1
            return outcome

    model = small(AxiomDQN, Failing(), gamma=0.9, n_steps=1)
    with pytest.raises(ValueError, match=f"at step 50, the {message}"):
        model.learn(100)
    assert model.num_timesteps == model.replay_buffer.n_transitions == 49 and ordinary_steps[-1] == 50


class Still(gym.Env):
    observation_space, observation = box(3), np.zeros(3, np.float32)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 1.0, False, False, {}


@pytest.mark.parametrize("cls", [AxiomDQN, AxiomSAC])
def test_a_step_calls_few_of_pythons_functions(cls):
    model = small(cls, Still(actions_of(cls)), gamma=0.9, n_steps=1, gradient_steps=1).learn(60)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        model.learn(800, reset_num_timesteps=False)
    finally:
        sys.setprofile(None)
    assert events.count("call") / 800 < 60
