"""``from_logs``, ``learn_offline`` and ``support``."""

import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3, Transitions, export_onnx, record_demos
from sb3_axiom.callbacks import CheckpointCallback
from sb3_axiom.data.returns import return_bounds
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import ALGORITHMS, Masked, Random, actions_of, weights
from tests.offline.chain import HABITS, MOVES, REWARDS, chain_log, dial_log, exact_values

SMALL = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 16, "seed": 0, "engine": "torch"}


def random_log(space, kind=Random):
    env = kind(action_space=space)
    return record_demos(env, lambda _: env.legal_action() if kind is Masked else env.action_space.sample(), 10, seed=0)


def small_model(cls=AxiomDQN, **kwargs):
    return cls.from_logs("MlpPolicy", random_log(actions_of(cls)), action_space=actions_of(cls), **SMALL | kwargs)


class Watch(BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at, self.seen = stop_at, []

    def _on_step(self):
        self.seen.append((self.num_timesteps, self.model._n_updates, self.logger.name_to_value["train/learning_rate"]))
        return self.num_timesteps != self.stop_at


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_schedules_and_callbacks_run_over_the_updates(cls):
    model, watch = small_model(cls, learning_rate=lambda remaining: 1e-3 * remaining), Watch(stop_at=4)
    before = weights(model)
    model.learn_offline(10, watch)
    np.testing.assert_allclose(watch.seen, [(1, 1, 1e-3), (2, 2, 9e-4), (3, 3, 8e-4), (4, 4, 7e-4)])
    assert (weights(model) != before).any()
    assert (model.get_env(), model.n_steps, model.info()["steps"]) == (None, 1, 0)


def test_a_run_is_the_same_with_a_callback_and_across_a_checkpoint(tmp_path):
    whole, first = (small_model(engine="fused", target_update_interval=7) for _ in range(2))
    whole.learn_offline(300)
    first.learn_offline(300, [CheckpointCallback(tmp_path / "run.zip", 100), Watch(stop_at=150)])
    second = AxiomDQN.load_checkpoint(tmp_path / "run.zip")
    assert second.num_timesteps == 100
    np.testing.assert_allclose(weights(second.learn_offline(200, reset_num_timesteps=False)), weights(whole), atol=1e-5)


def test_figures_are_logged_and_sb3s_callbacks_work(capsys):
    class Writer(KVWriter):
        def write(self, values, excluded, step=0):
            written[step] = dict(values)

    model, written = small_model(), {}
    model.set_logger(Logger(None, [Writer()]))
    evaluation = EvalCallback(Monitor(Random(action_space=model.action_space)), eval_freq=7, n_eval_episodes=1)
    model.learn_offline(10, evaluation, progress_bar=True, log_interval=4)
    assert list(written) == [4, 7, 8, 10]
    assert {"train/loss", "train/support_loss", "time/updates_per_second"} <= written[4].keys()
    assert "eval/mean_reward" in written[7]
    assert "10/10" in capsys.readouterr().out


def test_support_gives_the_values_of_the_best_policy_within_the_log():
    habits = HABITS.copy()
    habits[3] = [0.03, 0.87, 0.1]  # Resting at the top is best, and too rare.
    options = {"learning_rate": lambda x: 1e-2 * x, "batch_size": 64, "target_update_interval": 20, "engine": "fused"}
    options["policy_kwargs"] = {"net_arch": [16], "plain": True}  # With no weight decay to shrink the values.
    model = AxiomDQN.from_logs("MlpPolicy", chain_log(3000, habits), gamma=0.6, support=0.2, **SMALL | options)
    model.learn_offline(1500)
    exact = REWARDS + 0.6 * MOVES @ exact_values([0, 1, 1, 1], 0.6)
    np.testing.assert_allclose(model.q_values(np.arange(4))[:, :2], exact[:, :2], atol=0.12)
    assert model.predict(3, deterministic=True)[0] == 1
    model.support = 0
    assert model.predict(3, deterministic=True)[0] == 0


@pytest.mark.parametrize("cls", [AxiomQRDQN, AxiomHybrid])
def test_support_is_one_more_mask_in_the_model_and_in_its_files(cls, tmp_path):
    log = random_log(actions_of(cls), Masked)
    model = cls.from_logs("MultiInputPolicy", log, action_space=actions_of(cls), support=0.7, **SMALL).learn_offline(2)
    model.save(tmp_path / "model.zip")
    codec, seen = model.policy.action_codec, log.observations
    odds = (
        np.exp(model.policy.constraints.members["support"].logits(model.policy.to_tensors(seen)).detach().numpy())
        * seen["action_mask"]
    )
    branches = zip(*(np.split(x, codec.offsets[1:-1], axis=1) for x in (odds, model.q_values(seen))), strict=True)
    expected = np.transpose([np.where(p >= 0.7 * p.max(1, keepdims=True), q, -np.inf).argmax(1) for p, q in branches])

    def choices(policy):
        return codec.encode(codec.split(policy.predict(seen, deterministic=True)[0]))[:, : codec.n_branches]

    for policy in (model, cls.load(tmp_path / "model.zip"), OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx"))):
        np.testing.assert_array_equal(choices(policy), expected)
    assert (choices(cls.load(tmp_path / "model.zip", support=0)) != expected).any()


@pytest.mark.parametrize("cls", [AxiomTD3, AxiomSAC])
def test_the_actor_is_pulled_towards_every_row_of_the_log(cls):
    model = cls.from_logs("MlpPolicy", dial_log(50, 0.1), bc_weight=3.0, **SMALL)
    batch = (
        model.replay_buffer.draw(16, model._axiom.rng)[0].map(th.as_tensor)._replace(noise={"action": th.zeros(16, 1)})
    )
    error = (model.actor.preactivations(batch.observations).tanh() - batch.parameters).square().mean()
    assert model.actor_loss(batch).metrics["bc_loss"].item() == pytest.approx(3 * error.item())


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_in_an_env_the_classifier_stays_as_the_log_left_it(engine):
    env = Random(action_space=actions_of(AxiomDQN))
    with pytest.raises(ValueError, match="support keeps to the choices of a log"):
        AxiomDQN("MlpPolicy", env, support=0.1, **SMALL).learn(5)
    options = {"policy_kwargs": {"net_arch": [16], "optimizer_class": th.optim.AdamW}, "engine": engine}
    model = small_model(learning_starts=0, observation_space=env.observation_space, **options).learn_offline(2)
    model.set_env(env)
    before = [x.clone() for x in model.policy.constraints.members["support"].parameters()]
    assert model.learn(3).logger.name_to_value["train/support_loss"] == 0
    assert all(map(th.equal, before, model.policy.constraints.members["support"].parameters()))


def test_values_beyond_what_the_rewards_allow_get_a_warning():
    model = AxiomDQN.from_logs("MlpPolicy", chain_log(100), action_space=spaces.Discrete(3), support=None, **SMALL)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.learn_offline(1)
    with th.no_grad():
        model.q_net.q_net.outputs[0].bias[2] += 1000  # The action that the log lacks.
    for train in (model.learn_offline, model.pretrain):
        with pytest.warns(UserWarning, match="the log's rewards allow no more than 2.*support="):
            train(1)


@pytest.mark.parametrize(
    ("terminated", "gamma", "bounds"),
    [([0, 0, 0], 0.5, (-2, 10)), ([0, 0, 1], 0.5, (-2, 5)), ([0, 0, 1], 1, (2, 11))],
)
def test_the_bounds_of_a_return(terminated, gamma, bounds):
    ends = np.array([False, False, True])
    assert return_bounds(np.array([-1, 2, 5]), np.array(terminated, bool), ends, gamma) == bounds


def test_what_cannot_work_is_refused(tmp_path):
    model = small_model(support=None)
    with pytest.raises(ValueError, match="support shapes the weights"):
        model.support = 0.1
    model.save(tmp_path / "model.zip")
    with pytest.raises(ValueError, match="holds no log"):
        AxiomDQN.load(tmp_path / "model.zip").learn_offline(1)
    with pytest.raises(ValueError, match="use AxiomDQN"):
        AxiomTD3.from_logs("MlpPolicy", Transitions.from_arrays([[0.0], [1.0], [2.0]], [0, 1], [0.0, 1.0]))
