"""What people do with SB3's classes works with ours, and SB3's own is the answer."""

import copy
import inspect
import pickle

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_axiom import AxiomDQN, AxiomQRDQN, AxiomSAC, AxiomTD3, compat, export_onnx
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import ALGORITHMS, Random, actions_of, box, small, weights

PAIRS = [(getattr(compat, x), getattr(sb3_contrib if x == "QRDQN" else sb3, x)) for x in compat.__all__]
SMALL = {"learning_starts": 10, "batch_size": 8, "buffer_size": 100, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


def env_for(cls, observations=None):
    return Random(observations or box(4), spaces.Discrete(3) if cls.action_kind == "discrete" else box(2, high=4.0))


def act_alike(first, second, space):
    space.seed(0)
    observations = np.stack([space.sample() for _ in range(20)])
    np.testing.assert_allclose(*(x.predict(observations, deterministic=True)[0] for x in (first, second)), atol=1e-5)


class Paying(gym.RewardWrapper):
    def reward(self, reward):
        return 100.0


@pytest.mark.parametrize(("ours", "stock"), PAIRS)
def test_the_signature_is_sb3s(ours, stock):
    own = inspect.signature(ours).parameters
    assert [(x.name, x.default) for x in inspect.signature(stock).parameters.values()] == [
        (x.name, x.default) for x in own.values() if x.kind is x.POSITIONAL_OR_KEYWORD
    ]
    model, twin = ours("MlpPolicy", env_for(ours), 1e-3, **SMALL), ours.__base__.with_sb3_defaults
    reference = twin("MlpPolicy", env_for(ours), learning_rate=1e-3, **SMALL)
    assert model.info()["hyperparameters"] == reference.info()["hyperparameters"]


@pytest.mark.parametrize(("ours", "stock"), PAIRS)
def test_a_model_goes_from_sb3_and_back(ours, stock, tmp_path):
    original = stock("MlpPolicy", env_for(ours), gamma=0.9, **copy.deepcopy(SMALL)).learn(20)
    original.save(tmp_path / "stock")
    model = ours.load(tmp_path / "stock", env_for(ours), policy_kwargs=SMALL["policy_kwargs"])
    act_alike(original, model, box(4))
    model.learn(24).save(tmp_path / "ours")
    model = ours.load(tmp_path / "ours", env_for(ours), policy_kwargs=SMALL["policy_kwargs"])
    model.to_sb3().save(tmp_path / "back")
    back = stock.load(tmp_path / "back", env_for(ours))
    act_alike(back, model, box(4))
    assert (type(back), back.gamma, back.learn(20, reset_num_timesteps=False).num_timesteps) == (stock, 0.9, 44)


def test_to_sb3_gives_values_in_reward_units_and_leaves_the_model_alone():
    model = compat.DQN("MlpPolicy", Paying(env_for(compat.DQN)), reward_scale="auto", per=True, **SMALL).learn(30)
    before, observations = weights(model), np.ones((1, 4), np.float32)
    values = model.to_sb3().q_net(th.from_numpy(observations)).detach()
    np.testing.assert_allclose(values, model.q_values(observations), rtol=1e-5)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize(
    "switch",
    [{"dueling": True}, {"noisy": True}, {"normalize_obs": True}, {"policy_kwargs": {"layer_norm": True}}],
)
def test_to_sb3_names_the_switch_that_sb3_lacks(switch):
    with pytest.raises(
        ValueError, match=f"SB3 has no model with {next(iter(switch.get('policy_kwargs', switch)))}=True"
    ):
        compat.DQN("MlpPolicy", "CartPole-v1", **SMALL | switch).to_sb3()


def test_images_with_their_channels_last(tmp_path):
    options = SMALL | {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}, "engine": "torch"}
    stock = compat.DQN("CnnPolicy", env_for(compat.DQN, IMAGE), **options).learn(12).to_sb3()
    stock.save(tmp_path / "stock")
    model = AxiomDQN.from_sb3(tmp_path / "stock", engine="torch")
    model.set_env(env_for(AxiomDQN, IMAGE))
    act_alike(stock, model, IMAGE)
    model.learn(12).save(tmp_path / "ours")
    model = compat.DQN.load(tmp_path / "ours", env_for(AxiomDQN, IMAGE))
    assert model.observation_space.shape == (3, 36, 40)
    act_alike(OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx")), model, IMAGE)


def test_tensorboard_folders_keep_their_names(tmp_path):
    compat.DQN("MlpPolicy", "CartPole-v1", tensorboard_log=str(tmp_path), **SMALL).learn(12)
    assert [path.name for path in tmp_path.iterdir()] == ["DQN_1"]


def test_a_train_of_the_users_own_learns_the_right_value():
    class Own(AxiomDQN):
        def train(self, gradient_steps, batch_size):
            batch = self.replay_buffer.sample(batch_size)
            with th.no_grad():
                target = batch.rewards + self.gamma * self.q_net_target(batch.next_observations).amax(1, keepdim=True)
            self.policy.optimizer.zero_grad()
            (self.q_net(batch.observations).gather(1, batch.actions) - target).square().mean().backward()
            self.policy.optimizer.step()

    env = gym.wrappers.TransformReward(Random(spaces.Discrete(1), spaces.Discrete(1), length=10**6), lambda _: 1.0)
    model = small(Own, env, "MlpPolicy", gamma=0.5, learning_rate=0.02, target_update_interval=10, reward_scale=3.0)
    with pytest.warns(UserWarning, match="never calls ours, which is where per, normalize_obs, reward_scale would"):
        model.learn(250)
    assert model.q_values(0) == pytest.approx([2], abs=0.05)


def test_windows_are_sampled_where_the_user_asked_for_them(tmp_path):
    def discounts(model):
        return model.learn(20).replay_buffer.sample(50).discounts.min().item()

    model = small(AxiomDQN, gamma=0.5, n_steps=3, gradient_steps=0)
    model.save(tmp_path / "model")
    assert discounts(model) == discounts(AxiomDQN.load(tmp_path / "model", model.env)) == 0.125
    assert discounts(small(AxiomDQN, gamma=0.5, gradient_steps=0)) == 0.5


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_a_predict_of_the_users_own_acts_in_training(cls):
    class Safe(cls):
        def predict(self, observation, *args, **kwargs):
            return [allowed] * len(super().predict(observation, *args, **kwargs)[0]), None

    allowed, options = actions_of(cls).sample(), {"action_noise": None} if "action_noise" in cls.defaults() else {}
    buffer = small(Safe, learning_starts=0, gradient_steps=0, **options).learn(10).replay_buffer
    expected = buffer.action_codec.encode(buffer.action_codec.split([allowed] * 10))
    np.testing.assert_allclose(buffer.actions[:10, 0], expected, atol=1e-6)


def test_a_vector_takes_the_scaling_with_it():
    trained, fresh = (AxiomDQN("MlpPolicy", Paying(gym.make("CartPole-v1")), **SMALL) for _ in range(2))
    vector = trained.learn(30).policy.parameters_to_vector()
    with pytest.warns(UserWarning, match="statistics for normalize_obs"):
        fresh.policy.load_from_vector(vector + 0)
    fresh.policy.load_from_vector(pickle.loads(pickle.dumps(vector.copy())))
    np.testing.assert_array_equal(fresh.q_values(np.ones(4)), trained.q_values(np.ones(4)))
    assert type(vector.sum()) is np.float32


def test_the_networks_give_reward_units_to_sb3s_calls():
    observations, actions = np.ones((3, 4), np.float32), th.zeros(3, 2)
    models = [small(cls, env_for(cls), "MlpPolicy", reward_scale=0.01) for cls in (AxiomQRDQN, AxiomTD3)]
    with th.no_grad():
        model, tensor = models[0], th.from_numpy(observations)
        np.testing.assert_allclose(model.q_net(tensor), model.q_values(observations), rtol=1e-5)
        np.testing.assert_allclose(model.policy.quantile_net(tensor).mT, model.quantiles(observations), atol=1e-4)
        critic = models[1].critic
        expected = 100 * critic.of({"obs": tensor}, actions[:, :0], actions)
        th.testing.assert_close(
            [*critic(tensor, actions), critic.q1_forward(tensor, actions)], [*expected.split(1, 1), expected[:, :1]]
        )
    model = small(AxiomDQN, Random(spaces.Dict(a=box(2))), reward_scale=0.01)
    values = model.q_net(model.policy.obs_to_tensor({"a": np.zeros(2)})[0]).detach()[0]
    np.testing.assert_allclose(values, model.q_values({"a": np.zeros(2)}), rtol=1e-5)


@pytest.mark.parametrize(("cls", "name"), [(AxiomDQN, "q_net"), (AxiomQRDQN, "quantile_net"), (AxiomSAC, "actor")])
def test_a_network_predicts_and_is_saved_on_its_own(cls, name, tmp_path):
    model = small(cls, env_for(cls), "MlpPolicy").learn(24)
    network, before = copy.deepcopy(getattr(model, name)), copy.deepcopy(model.policy)
    assert all(parameter.grad.any() for parameter in list(getattr(model, name).parameters())[-2:])
    model.policy.load_state_dict({key: th.rand_like(x) for key, x in model.policy.state_dict().items()})
    network.save(tmp_path / "network")
    act_alike(network, before, box(4))
    act_alike(type(network).load(tmp_path / "network"), before, box(4))
    assert network.features_extractor.features_dim == 4


@pytest.mark.parametrize("observations", [box(2, 3), spaces.Discrete(4)])
def test_the_buffers_arrays_are_sb3s(observations):
    def make(**options):
        env = sb3.common.env_util.make_vec_env(
            lambda: gym.wrappers.TimeLimit(Random(observations, length=9), 5), 2, seed=0
        )
        return compat.DQN("MlpPolicy", env, gradient_steps=0, **SMALL | options).learn(130).replay_buffer

    ours, theirs = make(), make(replay_buffer_class=ReplayBuffer)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        ours.dones[0] = 1


def test_whole_floats_are_counts_and_tau_may_be_zero():
    model = small(AxiomTD3, learning_starts=1e1, buffer_size=1e3, tau=0)
    before = copy.deepcopy(list(model.critic_target.parameters()))
    model.batch_size = 4.0
    assert (model.learn(20)._n_updates, model.replay_buffer.buffer_size) == (10, 1000)
    th.testing.assert_close(list(model.critic_target.parameters()), before, atol=0, rtol=0)


def test_a_loop_of_the_users_own_moves_the_target():
    model = small(AxiomDQN, target_update_interval=50).learn(30)
    for moved in [False] * 19 + [True]:
        model._on_step()
        assert all(map(th.equal, model.q_net.parameters(), model.q_net_target.parameters())) == moved


def test_a_plain_run_logs_only_what_is_on():
    model = small(AxiomDQN).learn(20)
    assert list(model.replay_buffer.logged()) == ["mean_nontrap_priority"]


@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_set_parameters_takes_a_stock_zip_and_a_stock_dict(tmp_path, name, env):
    options = {"buffer_size": 9, "policy_kwargs": {"net_arch": [4]}}  # SB3's SAC writes use_sde into this.
    stock, ours = (getattr(library, name)("MlpPolicy", env, **options) for library in (sb3, compat))
    stock.save(tmp_path / "stock")
    seen = np.array([stock.observation_space.sample() for _ in range(20)])
    for source in (tmp_path / "stock", stock.get_parameters()):
        ours.policy.load_from_vector(np.zeros_like(weights(ours)))
        ours.set_parameters(source)
        np.testing.assert_allclose(*(x.predict(seen, deterministic=True)[0] for x in (ours, stock)), atol=1e-5)
    assert compat.HerReplayBuffer is sb3.HerReplayBuffer
