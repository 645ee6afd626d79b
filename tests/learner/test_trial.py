"""``keep_best`` and ``model.trial``."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import AxiomDQN, RewardTerm, export_onnx, load_safetensors, record_demos, save_safetensors
from sb3_axiom.runtime import OnnxPolicy
from tests.algorithms.test_every_algorithm import stop_at
from tests.envs import Random, small


class Dial(gym.Env):
    """Each step pays the action's number, with noise, and costs its square."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(4)

    def __init__(self, length=5):
        self.length, self.n_steps = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time, self.n_steps = self.time + 1, self.n_steps + 1
        return 0, action + self.np_random.normal(0, 0.5), False, self.time == self.length, {}


class Wear(RewardTerm):
    limit = 21.0

    def __call__(self, obs, action, reward, next_obs, info):
        return float(action) ** 2


def scripted(env, **kwargs):
    """A model that learns nothing, and a callback that makes its policy take 2, 3 and, from step 1,400 to 1,500, 0."""
    model = small(AxiomDQN, env, keep_best=True, learning_rate=0.0, dueling=False, gamma=0.9, n_steps=1, **kwargs)

    def turn(variables, _):
        model = variables["self"]
        if model.num_timesteps <= 1500:
            action = 2 if model.num_timesteps < 1300 else 3 if model.num_timesteps < 1400 else 0
            with th.no_grad():
                model.q_net.q_net[-1].bias.copy_(100 * th.eye(4)[action])
        return True

    return model, ConvertCallback(turn)


def action_of(model):
    return model.predict(0, deterministic=True)[0]


@pytest.mark.parametrize("n_envs", [1, 4])
def test_it_ends_on_the_best_recent_policy_within_the_steps_asked_for(n_envs):
    env = VecNormalize(make_vec_env(Dial, n_envs), norm_obs=False)
    model, callback = scripted(env)
    model.learn(2000, callback)
    assert action_of(model) == 3
    assert sum(env.get_attr("n_steps")) == model.num_timesteps == 2000
    assert model._n_updates * n_envs <= 1500
    trial, (low, high) = model.trial, model.trial.intervals["reward"]
    assert trial.episodes >= 30 and trial.reward == pytest.approx(15, abs=0.6)
    assert 13 < low < 15 < high < 16
    assert (trial.costs, trial.keeps_limits, trial.cut_at) == ({}, True, None)


def test_prices_and_limits_decide_too():
    model, callback = scripted(Dial(), reward_terms=[Wear()])
    assert action_of(model.learn(2000, callback)) == 2
    assert model.trial.costs == {"Wear": 20}
    dear = Wear()
    dear.price, dear.limit = 1.0, -1.0
    model, callback = scripted(Dial(), reward_terms=[dear])
    with pytest.warns(UserWarning, match="breaks its limit of -1 on 'Wear'"):
        assert action_of(model.learn(2000, callback)) == 0
    assert not model.trial.keeps_limits


def test_a_plant_that_never_ends_is_tried_in_pieces():
    model, callback = scripted(Dial(length=None))
    assert action_of(model.learn(2000, callback)) == 3
    assert model.trial.reward / model.trial.cut_at == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("step", [1350, 1600, 1900])
def test_it_goes_on_from_a_checkpoint(step, tmp_path):
    model, callback = scripted(Dial())
    model.learn(2000, [callback, stop_at(step)]).save_checkpoint(tmp_path / "checkpoint.zip")
    assert model.trial is None
    model = AxiomDQN.load_checkpoint(tmp_path / "checkpoint.zip", Dial())
    assert action_of(model.learn(2000 - step, callback, reset_num_timesteps=False)) == 3
    assert model.trial.episodes >= 30


def test_the_trial_goes_with_the_policy_into_its_files_and_no_further(tmp_path):
    model, callback = scripted(Dial())
    trial = model.learn(2000, callback).trial
    model.save(tmp_path / "model")
    save_safetensors(model, tmp_path / "model.safetensors")
    assert AxiomDQN.load(tmp_path / "model").trial == load_safetensors(tmp_path / "model.safetensors").trial == trial
    stored = OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx")).metadata["trial"]
    assert (stored["reward"], stored["intervals"]["reward"]) == (trial.reward, list(trial.intervals["reward"]))
    assert AxiomDQN.load(tmp_path / "model", budget={"costs": [0, 1, 2, 3], "limit": 1}).trial is None
    changes = [
        lambda x: x.set_parameters(small(AxiomDQN, Dial(), dueling=False).get_parameters()),
        lambda x: x.q_net.q_net[-1].bias.data.zero_(),
        lambda x: setattr(x, "budget", {"costs": [0, 1, 2, 3], "limit": 1}),
        lambda x: (setattr(x, "learning_rate", 0.1), x.learn(40, stop_at(20))),
    ]
    for change in changes:
        change(loaded := AxiomDQN.load(tmp_path / "model", Dial()))
        assert loaded.trial is None and "trial" not in loaded.info()


def test_the_interval_holds_the_truth_though_the_winner_was_lucky_and_failures_are_rare():
    class Fragile(Dial):
        def step(self, action):
            return 0, float(self.np_random.random() > 0.05), True, False, {}

    model, holds = small(AxiomDQN, Fragile(), keep_best=True, gradient_steps=0), []
    for _ in range(40):
        low, high = model.learn(200).trial.intervals["reward"]
        holds.append(low <= 0.95 <= high)
    assert np.mean(holds) >= 0.85


def test_the_end_of_the_run_does_not_favour_short_episodes():
    class Uneven(Dial):
        def reset(self, **kwargs):
            result = super().reset(**kwargs)
            self.length = self.np_random.choice([1, 19])
            return result

        def step(self, action):
            return 0, 1.0, *super().step(action)[2:]

    model = small(AxiomDQN, make_vec_env(Uneven, 8, seed=0), keep_best=True, gradient_steps=0, gamma=0.9, n_steps=1)
    assert np.mean([model.learn(2000).trial.reward for _ in range(30)]) == pytest.approx(10, abs=0.9)


def test_where_there_can_be_no_trial_it_says_so():
    with pytest.warns(UserWarning, match="too few for two fresh episodes"):
        assert small(AxiomDQN, Dial(50), keep_best=True).learn(200).trial is None
    with pytest.raises(ValueError, match="inside the warm-up"):
        small(AxiomDQN, keep_best=True, learning_starts=80).learn(100)
    log = record_demos(Random(), lambda _: 0, 3, seed=0)
    with pytest.raises(ValueError, match="keep_best"):
        AxiomDQN.from_logs("MlpPolicy", log, keep_best=True).learn_offline(1)
