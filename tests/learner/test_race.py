"""``gamma="auto"`` and ``n_steps="auto"``."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import MultiBinary
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_ind
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import AxiomDQN, AxiomTD3, compat
from sb3_axiom.algorithms import contests
from sb3_axiom.learner.contest import lead_of
from sb3_axiom.learner.snapshots import Weights
from tests.algorithms.test_every_algorithm import everything, stop_at, vec_env_of
from tests.envs import ALGORITHMS, Bandit, Chain, Random, small, weights

CELLS, SHARED = np.arange(5), {"shared_components": True}


class Myopic(AxiomDQN):
    """At its first horizon, the near end of the chain looks better from two cells of five."""

    horizons = ((0.3, 1), (0.2, 1), (0.95, 1))


@pytest.fixture
def short_races(monkeypatch):
    monkeypatch.setattr(contests, "LEAST_STEPS", 100)
    monkeypatch.setattr(contests, "LEAST_STEPS_EACH", 10)


def horizons_tried(model, steps=300, callback=None):
    """Those that any update drew a batch with."""
    tried, aim = set(), model._axiom.replay.aim

    def noting(*args):
        tried.add((model._axiom.replay.gamma, model._axiom.replay.n_steps))
        aim(*args)

    model._axiom.replay.aim = noting
    model.learn(steps, callback)
    return tried


def at(step, action):
    return ConvertCallback(lambda variables, _: [variables["self"].num_timesteps == step and action(variables["self"])])


def on_the_chain(cls=Myopic, env=None, **kwargs):
    options = {"batch_size": 32, "learning_rate": 3e-3, "target_update_interval": 30, "exploration_final_eps": 0.2}
    return small(cls, env or Chain(), buffer_size=5000, **options | kwargs)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_the_horizon_that_earns_most_wins_with_the_values_that_it_learned(n_envs, capsys, short_races):
    model, seen = on_the_chain(env=make_vec_env(Chain, n_envs), gradient_steps=-1, verbose=1), []
    policy = model.policy

    def look(variables, _):
        if model.num_timesteps in range(3000, 5000, 100):
            seen.append(np.abs(model.q_values(CELLS) - Chain().q_table(model.gamma)).max())
        return True

    model.learn(5000, ConvertCallback(look), log_interval=None)
    assert (model.gamma, model.n_steps, model.policy) == (0.95, 1, policy)
    assert np.median(seen) < 0.05  # A callback sees the weights that go with the model's gamma.
    np.testing.assert_allclose(model.q_values(CELLS), Chain().q_table(0.95), atol=0.05)
    assert model._n_updates == 5000 - 16
    assert "Chose gamma=0.95, n_steps=1" in capsys.readouterr().out
    assert horizons_tried(model) == {(0.95, 1)}  # Once is enough.


def test_a_target_that_reads_the_models_gamma_gets_each_horizons_own(short_races):
    class Own(Myopic):
        def compute_target(self, batch):
            return super().compute_target(batch._replace(discounts=th.ones_like(batch.discounts) * self.gamma))

    model = on_the_chain(Own).learn(2500)
    np.testing.assert_allclose(model.q_values(CELLS), Chain().q_table(0.95), atol=0.05)


def test_a_race_goes_on_from_a_checkpoint_but_not_from_a_saved_model(tmp_path):
    model = on_the_chain().learn(5000, stop_at(800))
    model.save_checkpoint(tmp_path / "checkpoint")
    model.save(tmp_path / "model")
    for resumed in (Myopic.load_checkpoint(tmp_path / "checkpoint.zip", Chain()), copy.deepcopy(model)):
        assert resumed.gamma == 0.3
        assert resumed.learn(4200, reset_num_timesteps=False).gamma == 0.95  # Too few steps for a new race.
    assert horizons_tried(Myopic.load(tmp_path / "model", Chain()), 5000) == {(0.3, 1)}
    assert Myopic.load(tmp_path / "model", Chain(), gamma="auto").learn(5000).gamma == 0.95


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_every_class_races_with_every_switch_and_repeats_by_seed(cls, short_races):
    options = {name: x for name, x in everything(cls).items() if name != "n_steps"}
    first, second = (small(cls, vec_env_of(cls, 3, seed=0), keep_best=True, **options) for _ in range(2))
    assert horizons_tried(first, 900) == {cls.horizons[0], cls.horizons[-1]}  # With demonstrations.
    np.testing.assert_array_equal(weights(second.learn(900)), weights(first))
    assert (first.gamma, first.n_steps) in cls.horizons
    assert (first.num_timesteps, first.active_engine, first.trial) == (900, "fused", second.trial)


def test_a_number_is_kept_and_the_other_is_sought(short_races):
    assert horizons_tried(small(AxiomDQN, gamma=0.99)) == {(0.99, 3), (0.99, 1)}
    assert horizons_tried(small(AxiomDQN, n_steps=2)) == {(0.99, 2), (0.9, 2)}
    assigned = small(AxiomDQN)
    assigned.gamma = assigned.gamma
    assert horizons_tried(assigned) == {(0.99, 3), (0.99, 1)}
    model = small(AxiomDQN).learn(400, at(100, lambda x: setattr(x, "gamma", 0.5)))
    assert model.gamma == 0.5
    model.gamma = "auto"
    assert {gamma for gamma, _ in horizons_tried(model)} == {0.99, 0.9}


class OwnTrain(AxiomDQN):
    def train(self, *args, **kwargs):
        super().train(*args, **kwargs)


class OnlyLong(AxiomDQN):
    def validate(self):
        if self.n_steps == 1:
            raise ValueError("n_steps must be above 1")


@pytest.mark.parametrize(
    ("make", "horizon"),
    [
        (lambda: small(OwnTrain), (0.99, 3)),
        (lambda: small(OnlyLong), (0.99, 3)),
        (lambda: small(compat.DQN), (0.99, 1)),
        (lambda: small(AxiomDQN, replay_buffer_class=ReplayBuffer), (0.99, 1)),
        (lambda: small(AxiomDQN, VecNormalize(vec_env_of(AxiomDQN, 1))), (0.99, 3)),
        (lambda: small(AxiomDQN, Bandit(Random().action_space, lambda *_: 1)), (0.99, 3)),
        (lambda: small(AxiomDQN, Random(None, MultiBinary(3)), gamma="auto", policy_kwargs=SHARED), (0.97, 1)),
    ],
)
def test_what_cannot_race_keeps_its_horizon(make, horizon, short_races):
    assert horizons_tried(make()) == {horizon}


@pytest.mark.parametrize("horizons", [(), (0.9, 1), ((0.99, 3), (0.9, 0)), ((0.99, 3), (7, 1))])
def test_a_list_of_horizons_is_checked(horizons):
    with pytest.raises(ValueError, match=r"Own\.horizons"):
        small(type("Own", (AxiomDQN,), {"horizons": horizons}))


def test_a_short_run_is_the_run_of_the_first_horizon():
    automatic, fixed = small(AxiomDQN).learn(200), small(AxiomDQN, gamma=0.99, n_steps=3).learn(200)
    np.testing.assert_array_equal(weights(automatic), weights(fixed))


def test_weights_that_are_set_during_a_race_are_not_replaced_by_older_ones(short_races):
    model = small(AxiomDQN, learning_rate=0.0)
    given = small(AxiomDQN, seed=1).learn(20)
    model.learn(400, at(100, lambda x: x.set_parameters(given.get_parameters())))
    np.testing.assert_allclose(model.policy.q_net.parameters_to_vector(), given.policy.q_net.parameters_to_vector())


def test_action_noise_moves_on_once_a_step_however_many_play(short_races):
    class Counting(OrnsteinUhlenbeckActionNoise):
        calls = 0

        def __call__(self):
            Counting.calls += 1
            return super().__call__()

    small(AxiomTD3, vec_env_of(AxiomTD3, 3), action_noise=Counting(np.zeros(2), np.ones(2))).learn(300)
    assert Counting.calls == 300


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_a_copy_learns_as_the_model_would_and_leaves_it_as_it_was(cls):
    model = small(cls, normalize_obs=False, per=False).learn(40)
    twin, before = copy.deepcopy(model), copy.deepcopy(model.get_parameters())
    own = Weights(lambda: (model.policy, model._phases()), with_statistics=False)
    with own.learning_as(snapshot := own.take()):
        model.train(6)
    for name, state in model.get_parameters().items():
        th.testing.assert_close(state.get("state", state), before[name].get("state", before[name]), rtol=0, atol=0)
    own.put(snapshot)
    twin.train(6)
    np.testing.assert_allclose(weights(model), weights(twin), atol=1e-5)


def test_a_copy_follows_a_new_reward_scale():
    model = small(AxiomDQN, Chain()).learn(60)
    own, values = Weights(lambda: (model.policy, model._phases()), with_statistics=True), model.q_values(CELLS)
    snapshot, model.reward_scale = own.take(), 50.0
    own.put(snapshot)
    np.testing.assert_allclose(model.q_values(CELLS), values, rtol=1e-4, atol=1e-6)


@given(st.integers(0, 1000), st.integers(2, 30), st.integers(2, 30))
def test_a_lead_is_students_t(seed, n, m):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=n), rng.normal(size=m)
    assert lead_of(first, second) == pytest.approx(ttest_ind(first, second).statistic)
