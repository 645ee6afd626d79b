"""``limits``: the price, the calibration, and what the user is told."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_axiom import AxiomDQN, AxiomSAC, AxiomTD3, Trial, load_safetensors, record_demos, save_safetensors
from sb3_axiom.builtin.limits import Limit
from sb3_axiom.learner.bounds import bounds
from sb3_axiom.learner.calibration import Calibration
from tests.algorithms.test_every_algorithm import stop_at
from tests.envs import Random, box, small
from tests.replay.test_buffer import fill, make
from tests.replay.test_terms import rewards_of

OFFERS = np.linspace(0, 1, 1001, dtype=np.float32)[:, None]


class Offers(gym.Env):
    """Each step offers a uniform reward for a cost of 1. To take a share p of them earns at most p - p²/2 a step."""

    observation_space, action_space = box(1, low=0.0), gym.spaces.Discrete(2)

    def __init__(self, length=10, reward_unit=1.0, cost_unit=1.0):
        self.length, self.reward_unit, self.cost_unit = length, reward_unit, cost_unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        reward, info = action * self.offer.item() * self.reward_unit, {"cost": action * self.cost_unit}
        self.time += 1
        return self._draw(), reward, False, self.time == self.length, info

    def _draw(self):
        """Ten steps have one from each decile, so that a short trial tells much."""
        if not self.time % 10:
            self.offers = np.float32(self.np_random.permutation(10) + self.np_random.random(10)) / 10
        self.offer = self.offers[[self.time % 10]]
        return self.offer


def chooser(env, limit, **kwargs):
    options = {"batch_size": 32, "gamma": 0.5, "n_steps": 1, "buffer_size": 10_000, "learning_rate": 3e-3}
    return small(AxiomDQN, env, limits={"cost": limit}, **options | kwargs)


def share_and_reward(model):
    taken = model.predict(OFFERS, deterministic=True)[0]
    return taken.mean(), (taken * OFFERS[:, 0]).mean()


def assert_takes_the_best(model, share=0.3):
    taken, reward = share_and_reward(model)
    assert 0.9 * share < taken <= 1.05 * share
    assert reward == pytest.approx(taken - taken**2 / 2, rel=0.02)


@pytest.mark.parametrize(
    ("env", "limit", "price", "options"),
    [
        (Offers, 3, 0.7, {"gamma": "auto", "n_steps": "auto"}),
        (lambda: Offers(None, 1e3, 1e-3), {"per_step": 3e-4}, 0.7e6, {}),
        (lambda: Offers(2500), {"per_step": 0.3}, 0.7, {}),
        (lambda: make_vec_env(Offers, 4, seed=0), 3, 0.7, {"gradient_steps": -1}),
        # Random actions alone would break the limit.
        (Offers, 3, 0.7, {"exploration_final_eps": 0.9}),
    ],
)
def test_it_finds_the_price_and_ends_near_the_constrained_optimum(env, limit, price, options):
    model = chooser(env(), limit, **options).learn(8000)
    assert_takes_the_best(model)
    logged = model.replay_buffer.logged()
    assert logged["cost_price"] == pytest.approx(price, rel=0.25)
    for cost in (model.trial.costs["cost"], logged["cost_mean"]):
        assert cost == pytest.approx(logged["cost_limit"], rel=0.3)


def test_a_limit_that_does_not_bind_has_no_price():
    model = chooser(Offers(), 20).learn(2000)
    assert (model.replay_buffer.reward_terms[0].price, model.trial.keeps_limits) == (0, True)
    assert share_and_reward(model)[1] > 0.49


def test_a_limit_that_cannot_be_met_is_reported():
    with pytest.warns(UserWarning, match="breaks its limit of -1 on 'cost'.*cannot be met"):
        model = chooser(Offers(), -1).learn(2000)
    assert (model.trial.keeps_limits, model.trial.unkept) == (False, {"cost": -1})
    assert share_and_reward(model)[0] < 0.01


@pytest.mark.filterwarnings("ignore:.*its limit of 3 on")
@pytest.mark.parametrize(
    ("misread", "message"), [(lambda env, cost: -cost, "never above 0"), (lambda env, cost: env.total, "running total")]
)
def test_a_cost_with_a_penaltys_sign_or_as_a_running_total_is_warned_of(misread, message):
    class Misread(Offers):
        def step(self, action):
            *step, info = super().step(action)
            self.total = info["cost"] + (self.total if self.time > 1 else 0)
            return *step, {"cost": misread(self, info["cost"])}

    with pytest.warns(UserWarning, match=message):
        chooser(Misread(), 3).learn(1200)


def test_one_event_breaks_a_limit_of_0():
    low, high, _ = (x.item() for x in bounds(np.eye(40)[:, :1], np.ones(40), np.array([0, 1])))
    trial = Trial(40, 0.0, {"cost": 0.025}, {"cost": (low, high)}, False, unkept={"cost": 0})
    assert "breaks its limit of 0 on 'cost', at 0.025 [0, " in trial.doubt()


def test_a_limit_on_episodes_that_never_end_is_not_passed():
    with pytest.warns(UserWarning, match="limits may be broken; no episode has ended.*per_step"):
        assert chooser(Offers(None), 1000).learn(400).trial is None


@pytest.mark.parametrize("cls", [AxiomSAC, AxiomTD3])
def test_two_limits_on_a_continuous_action(cls):
    class Shares(Offers):
        """The optimum spends all of both limits."""

        action_space = box(2, low=0.0)

        def step(self, action):
            observation, _, *ends, _ = super().step(0)
            return observation, np.sqrt(action + 0.1).sum(), *ends, {"a": action[0], "b": 100 * action[1]}

    options = {"gamma": 0.5, "n_steps": 1, "batch_size": 32, "gradient_steps": 1, "learning_rate": 3e-3}
    model = small(cls, Shares(), limits={"a": 3, "b": {"per_step": 60}}, buffer_size=5000, **options).learn(5000)
    spent = model.predict(OFFERS, deterministic=True)[0].mean(axis=0) / [0.3, 0.6]
    assert spent.min() > 0.85 and spent.max() < 1.05


@pytest.mark.parametrize("step", [4000, 6300, 7500])
def test_it_goes_on_from_a_checkpoint(step, tmp_path):
    with pytest.warns(UserWarning, match="stopped before the end of its trial"):
        model = chooser(Offers(), 3).learn(8000, stop_at(step))
    model.save_checkpoint(tmp_path / "checkpoint.zip")
    loaded = AxiomDQN.load_checkpoint(tmp_path / "checkpoint.zip", Offers())
    assert loaded.replay_buffer.terms.state_dict() == model.replay_buffer.terms.state_dict()
    assert_takes_the_best(loaded.learn(8000 - step, reset_num_timesteps=False))
    assert loaded.trial.episodes >= 90


def test_a_saved_model_keeps_its_price_and_takes_another_limit(tmp_path):
    model = chooser(Offers(), 3).learn(3000)
    model.save(tmp_path / "model")
    save_safetensors(model, tmp_path / "model.safetensors")
    for loaded in (AxiomDQN.load(tmp_path / "model"), load_safetensors(tmp_path / "model.safetensors")):
        assert (loaded.trial, loaded.limits) == (model.trial, {"cost": 3})
        assert loaded.replay_buffer.reward_terms[0].price == model.replay_buffer.reward_terms[0].price > 0
    loosened = AxiomDQN.load(tmp_path / "model", Offers(), limits={"cost": 6})
    assert loosened.trial is None
    assert_takes_the_best(loosened.learn(4000), 0.6)


def test_the_best_model_of_sb3s_callback_is_not_the_one_that_earned_most(tmp_path):
    callback = EvalCallback(make_vec_env(Offers), eval_freq=100, best_model_save_path=tmp_path, verbose=0)
    chooser(Offers(), 3).learn(3000, [callback])
    assert callback.best_mean_reward > 4
    assert_takes_the_best(AxiomDQN.load(tmp_path / "best_model.zip"))


def test_limits_are_refused_where_they_could_not_act():
    log = record_demos(Offers(), lambda _: 0, 3, seed=0)
    with pytest.raises(ValueError, match="limits sets its prices by episodes"):
        AxiomDQN.from_logs("MlpPolicy", log, limits={"cost": 1}).learn_offline(1)
    with pytest.raises(ValueError, match="limits needs our own replay buffer"):
        small(AxiomDQN, limits={"cost": 1}, replay_buffer_class=ReplayBuffer)


def test_a_price_that_is_far_off_is_mended_by_new_copies():
    model = chooser(Offers(), 3)

    def spoil(*_):
        if model.num_timesteps == 5999:
            model.replay_buffer.reward_terms[0].state.level -= 1
        return True

    assert_takes_the_best(model.learn(8000, spoil))


def test_where_the_cost_jumps_the_search_ends_on_the_safe_side():
    for edge in np.linspace(0.1, 0.9, 17):
        search = Calibration([0], [5.0], [[-1, 1]], [0.5])
        for _ in range(50):
            search.move(np.array([4.0 if search.position[0] > edge else 5.5]), 30)
        search.settle()
        assert edge < search.position[0] < edge + 0.1


def test_the_price_follows_the_steps_with_no_learn():
    """Against a plant whose cost is 10 / price, so that a limit of 5 has a price of 2."""
    term, rng = Limit("cost", 5), np.random.default_rng(0)
    for _ in range(10_000):
        cost = term(None, None, rng.normal(), None, {"cost": rng.poisson(10 / max(term.price, 0.1))})
        term.on_step(cost, cost, True)
    assert term.price == pytest.approx(2, rel=0.1)


def test_under_a_limit_for_each_step_only_the_excess_is_charged():
    term = Limit("cost", {"per_step": 3})
    buffer, term.price = fill(make(5, reward_terms=[term]), 5), 2.0
    assert rewards_of(buffer) == {n: n - 2 * (2 * n - 3) for n in range(5)}


@pytest.mark.filterwarnings("ignore:learn.. was stopped")
def test_a_blend_leaves_what_the_copies_share():
    model = chooser(Offers(), 3, budget={"costs": [0, 1], "limit": 1}).learn(800, stop_at(650))
    weights, copies = model._axiom.selection._weights, model._axiom.selection.calibration.copies
    for share, copy in enumerate(copies):
        weights.blend(copies, [share])
        th.testing.assert_close(weights.tensors[:4], copy.tensors[:4])
    assert all(x.isfinite().all() for x in model.policy.state_dict().values())


@pytest.mark.parametrize(
    ("info", "message"),
    [({"Cost": 1}, r"info\['cost'\], but a step's info has only \['Cost'")]
    + [({"cost": x}, r"info\['cost'\], which must be one finite number") for x in (np.nan, np.inf, None, "1", [1, 2])],
)
def test_a_bad_cost_is_named(info, message):
    class Faulty(Random):
        def step(self, action):
            return *super().step(action)[:4], dict(info)

    with pytest.raises(ValueError, match=message):
        small(AxiomDQN, Faulty(), limits={"cost": 1}).learn(100)


@pytest.mark.parametrize(
    "limits", [5, {"cost": "5"}, {"cost": np.nan}, {"cost": True}, {"cost": {"per_episode": 1}}, {"reward": 1}, {0: 1}]
)
def test_a_bad_limit_is_refused(limits):
    with pytest.raises(ValueError, match="limits"):
        AxiomDQN.check_arguments("MlpPolicy", limits=limits)
