from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_axiom import AxiomDQN, wrap_env
from sb3_axiom.data import record_demos
from sb3_axiom.envs.normalization import statistics_of
from tests.data.helpers import as_lists, encode


class Counter(gym.Env):
    """Counts in hundreds, in one array that it writes over."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=2, terminates=True):
        self.length, self.terminates, self.state = length, terminates, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        self.state += 100
        done = bool(self.state[0] == 100 * self.length)
        info = {"name": "text", **({"is_trap": True} if done else {})}
        return (
            self.state.copy() if done else self.state,
            50,
            done and self.terminates,
            done and not self.terminates,
            info,
        )


class Masked(Counter):
    def action_masks(self):
        return [self.state[0] != 100, self.state[0] == 100]


class Hybrid(Counter):
    action_space: ClassVar = spaces.Tuple([spaces.Discrete(2), spaces.Tuple([spaces.Box(0, 4, (1,))] * 2)])


def policy(observation):
    return int(observation[0] == 100)


def test_steps_are_those_that_the_env_gave():
    assert as_lists(record_demos(Counter(terminates=False), policy, 2)) == {
        "observations": [[0], [100]] * 2,
        "actions": [0, 1] * 2,
        "rewards": [50] * 4,
        "next_observations": [[100], [200]] * 2,
        "terminations": [False] * 4,
        "truncations": [False, True] * 2,
        "infos/is_trap": [False, True] * 2,
    }


def test_an_id_and_a_seed():
    first, again, other = (record_demos("CartPole-v1", lambda obs: 0, 2, seed) for seed in (0, 0, 1))
    assert as_lists(first) == as_lists(again) != as_lists(other)
    assert np.array_equal(first.observations[0], gym.make("CartPole-v1").reset(seed=0)[0])
    assert not np.array_equal(first.observations[0], first.observations[first.terminations.argmax() + 1])


def test_masks_are_recorded_and_a_function_sees_the_raw_observation():
    log = record_demos(Masked(), policy, 1)
    steps = encode(log, wrap_env(Masked()).observation_space, Masked.action_space)
    assert steps.observations["action_mask"].tolist() == [[1, 0], [0, 1]]
    assert steps.next_observations["action_mask"].tolist() == [[0, 1], [1, 0]]
    vec_env = DummyVecEnv([lambda: wrap_env(Masked())])
    assert as_lists(record_demos(vec_env, lambda obs: policy(obs["obs"]), 1)) == as_lists(log)
    with pytest.raises(ValueError, match="wrapper_class=wrap_env"):
        record_demos(DummyVecEnv([Masked]), policy, 1)


def test_a_model_with_no_mask_in_its_space_gets_it_as_an_argument():
    def predict(observation, deterministic, action_masks):
        assert deterministic and observation.shape == (1,)
        return np.array(action_masks.argmax()), None

    model = SimpleNamespace(predict=predict, observation_space=Masked.observation_space)
    assert record_demos(Masked(), model, 1).actions.tolist() == [0, 1]


@pytest.mark.parametrize("make", [Hybrid, lambda: DummyVecEnv([Hybrid] * 2)])
def test_hybrid_actions(make):
    log = record_demos(make(), lambda obs: (policy(obs), ([1.0], [4.0])), 1)
    assert encode(log, Hybrid.observation_space, Hybrid.action_space).actions.tolist() == [[0, -0.5, 0], [1, 0, 1]]


def test_a_vec_env_gives_raw_steps_and_an_equal_share_of_episodes():
    normalizer = VecNormalize(DummyVecEnv([lambda: Counter(1), lambda: Counter(3, False)]), clip_obs=1)
    count = normalizer.obs_rms.count
    log = record_demos(VecMonitor(normalizer), policy, 3)
    assert log.observations.ravel().tolist() == [0, 0, 0, 100, 200]
    assert log.next_observations.ravel().tolist() == [100, 100, 100, 200, 300]
    assert log.rewards.tolist() == [50] * 5
    assert (log.terminations.tolist(), log.truncations.tolist()) == ([1, 1, 0, 0, 0], [0, 0, 0, 0, 1])
    assert normalizer.obs_rms.count == count
    assert normalizer.training and normalizer.norm_obs and normalizer.norm_reward


@pytest.mark.parametrize("where", ["raw env", "training env", "another VecEnv", "loaded with no env", "from a run"])
def test_a_model_sees_what_it_saw_in_training(where, monkeypatch):
    normalizer = VecNormalize(DummyVecEnv([Counter]))
    normalizer.obs_rms.mean[:], normalizer.obs_rms.var[:] = 100, 50**2
    model = DQN("MlpPolicy", normalizer, buffer_size=1, _init_setup_model=False)
    if where in ("loaded with no env", "from a run"):
        model.env = model._vec_normalize_env = None
        model._saved_statistics = statistics_of(normalizer) if where == "from a run" else None
    seen = []

    def predict(observation, deterministic):
        seen.append(observation.item())
        return np.zeros(observation.shape[:-1], int), None

    monkeypatch.setattr(model, "predict", predict)
    env = {"raw env": Counter(), "from a run": Counter(), "another VecEnv": DummyVecEnv([Counter])}.get(
        where, normalizer
    )
    assert record_demos(env, model, 1).observations.tolist() == [[0], [100]]
    assert seen == pytest.approx([-2, 0])


def test_a_loaded_model_normalises_with_the_statistics_in_its_file(tmp_path, monkeypatch):
    normalizer = VecNormalize(DummyVecEnv([lambda: wrap_env(Masked())]), norm_obs_keys=["obs"], clip_obs=1.5)
    normalizer.obs_rms["obs"].mean[:], normalizer.obs_rms["obs"].var[:] = 100, 50**2
    AxiomDQN("MlpPolicy", normalizer, buffer_size=100, engine="torch", device="cpu").save(tmp_path / "model.zip")
    model, seen = AxiomDQN.load(tmp_path / "model.zip", device="cpu"), []
    predict = model.predict
    monkeypatch.setattr(model, "predict", lambda obs, **kwargs: seen.append(obs["obs"]) or predict(obs, **kwargs))
    log = record_demos(Masked(), model, 1)
    assert log.actions.tolist() == [0, 1]
    assert np.array_equal(seen, normalizer.normalize_obs(log.observations)["obs"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Counter(), policy, 0), "n_episodes"),
        ((Counter(), "best.zip", 1), "policy must be"),
        ((Counter, policy, 1), "env must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        record_demos(*arguments)


def test_a_models_predict_method_stands_for_the_model():
    model = DQN("MlpPolicy", Counter(length=6), buffer_size=10, device="cpu")
    by_method, by_model = (record_demos(Counter(length=6), each, 1) for each in (model.predict, model))
    assert by_method.actions.tolist() == by_model.actions.tolist()
