import json
import random
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, RecurrentPPO
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomTD3, export_onnx
from sb3_axiom.envs.pipeline import describe_pipeline
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import Random, box, small, weights
from tests.export.helpers import Extractor, assert_same_actions, image, predicted, raw_batch, trained, vec_env


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


@pytest.fixture(scope="module")
def model():
    return trained(AxiomDQN)


def ports(path):
    session = ort.InferenceSession(path)
    return [[(x.name, x.type[7:-1], x.shape) for x in side] for side in (session.get_inputs(), session.get_outputs())]


def test_inputs_and_outputs(path):
    space = spaces.Dict(
        action=box(2), cell=spaces.Discrete(3), deep=spaces.Dict(bits=spaces.MultiBinary(2), view=image(4, 4, 3))
    )
    export_onnx(trained(AxiomHybrid, vec_env(AxiomHybrid, space, masked=True)), path)
    inputs, outputs = ports(path)
    assert inputs == [
        ("action_2", "float", ["batch", 2]),
        ("cell", "int64", ["batch"]),
        ("deep.bits", "int64", ["batch", 2]),
        ("deep.view", "uint8", ["batch", 4, 4, 3]),
        ("action_mask", "bool", ["batch", 3]),
    ]
    assert outputs == [
        ("action", "int64", ["batch"]),
        ("parameters", "float", ["batch", 3]),
        ("q_values", "float", ["batch", 3]),
        ("valid", "bool", ["batch"]),
    ]
    assert OnnxPolicy(path).metadata["inputs"]["action"] == "action_2"


@pytest.mark.parametrize("opset", [15, 17])
def test_the_opset_is_the_one_asked_for_in_one_file(path, opset):
    export_onnx(trained(AxiomDQN, policy_kwargs={"layer_norm": True}), path, **({"opset": 15} if opset == 15 else {}))
    proto = onnx.load(path)
    assert [(each.domain, each.version) for each in proto.opset_import] == [("", opset)]
    assert proto.ir_version == 8 and not any(node.domain for node in proto.graph.node)
    assert list(path.parent.iterdir()) == [path]


def test_values_are_in_the_envs_reward_units(path):
    model = trained(AxiomQRDQN, vec_env(AxiomQRDQN, normalize=True), risk=0.5)
    batch, _ = raw_batch(model, 20)
    outputs, seen = OnnxPolicy(export_onnx(model, path)).outputs(batch), model.env.normalize_obs(batch)
    np.testing.assert_allclose(outputs["q_values"], model.q_values(seen), atol=1e-5)
    np.testing.assert_allclose(outputs["quantiles"], model.quantiles(seen), atol=1e-5)


def test_stock_quantiles_have_our_layout(path):
    model = trained(QRDQN, policy_kwargs={"n_quantiles": 4})
    batch, _ = raw_batch(model, 5)
    expected = model.quantile_net(th.from_numpy(batch)).detach().numpy().transpose(0, 2, 1)
    np.testing.assert_allclose(OnnxPolicy(export_onnx(model, path)).outputs(batch)["quantiles"], expected, atol=1e-5)


def test_valid_marks_each_bad_row(path):
    space = spaces.Dict(x=box(2), cell=spaces.Discrete(3, start=1))
    export_onnx(trained(AxiomQRDQN, vec_env(AxiomQRDQN, space, masked=True)), path)
    feed = {
        "x": np.full((7, 2), 50, np.float32),
        "cell": np.array([1, 0, 4, 3, 3, 3, 3]),
        "action_mask": np.ones((7, 5), bool),
    }
    feed["x"][3, 1], feed["x"][4, 0], feed["action_mask"][5, 3:] = np.nan, -np.inf, False
    assert ort.InferenceSession(path).run(["valid"], feed)[0].tolist() == [
        True,
        False,
        False,
        False,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("cls", [AxiomTD3, TD3])
def test_the_action_is_the_one_that_the_env_got(path, cls):
    """Near a million, where float32 cannot hold the mean that VecNormalize subtracts."""
    env = vec_env(cls, box(3, low=1e6, high=1e6 + 10), normalize=True)
    model = trained(cls, env)
    env.training, env.obs_rms.mean, env.obs_rms.var = False, np.full(3, 1e6 + 5.03), np.full(3, 8.0)
    policy, observation = OnnxPolicy(export_onnx(model, path)), env.reset()
    for _ in range(10):
        action = model.predict(observation, deterministic=True)[0]
        np.testing.assert_allclose(policy.predict(env.get_original_obs())[0], action, atol=1e-4, rtol=0)
        observation = env.step(action)[0]


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_a_best_model_has_the_statistics_of_its_moment(tmp_path, path):
    env, eval_env = (vec_env(AxiomTD3, normalize=True) for _ in range(2))
    model = small(AxiomTD3, env, engine="torch")
    (batch, _), expected = raw_batch(model, 20), []
    note = ConvertCallback(lambda *_: expected.extend(predicted(model, batch)) or True)
    model.learn(50, EvalCallback(eval_env, note, n_eval_episodes=1, eval_freq=30, best_model_save_path=tmp_path))
    export_onnx(AxiomTD3.load(tmp_path / "best_model.zip"), path)
    assert_same_actions(model.action_space, OnnxPolicy(path).predict(batch)[0], expected)


def test_a_bare_stock_zip_warns_until_it_is_told(tmp_path, path):
    model = trained(TD3, vec_env(TD3, normalize=True))
    model.save(tmp_path / "model.zip")
    model.env.save(tmp_path / "statistics.pkl")
    bare, (batch, _) = TD3.load(tmp_path / "model.zip"), raw_batch(model, 20)
    with pytest.warns(UserWarning, match="whether the model was trained under VecNormalize"):
        export_onnx(bare, path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        export_onnx(bare, path, vec_normalize=False)
        for statistics in (model.env, tmp_path / "statistics.pkl"):
            policy = OnnxPolicy(export_onnx(bare, path, statistics))
            assert_same_actions(model.action_space, policy.predict(batch)[0], predicted(model, batch))
    with pytest.raises(ValueError, match="damaged or is not a saved VecNormalize"):
        export_onnx(bare, path, tmp_path / "model.zip")
    with pytest.raises(ValueError, match=r"statistics of shape \(4,\)"):
        export_onnx(bare, path, vec_env(TD3, box(4), normalize=True))
    with pytest.raises(ValueError, match="was trained under VecNormalize"):
        export_onnx(model, path, vec_normalize=False)


@pytest.mark.parametrize(("channels", "shape"), [(None, [8, 6, 3]), ("last", [8, 6, 3]), ("first", [3, 8, 6])])
def test_the_image_layout_of_a_bare_stock_zip(tmp_path, path, channels, shape):
    trained(DQN, vec_env(DQN, image(8, 6, 3)), steps=0).save(tmp_path / "model.zip")
    with nullcontext() if channels else pytest.warns(UserWarning, match="channels"):
        export_onnx(DQN.load(tmp_path / "model.zip"), path, False, channels=channels)
    assert ports(path)[0] == [("obs", "uint8", ["batch", *shape])]


def test_sb3_ignores_a_start_and_so_does_its_file(path):
    model = trained(DQN, vec_env(DQN, action_space=spaces.Discrete(3, start=5)), steps=0)
    with pytest.warns(UserWarning, match="start=5"):
        policy = OnnxPolicy(export_onnx(model, path))
    batch, _ = raw_batch(model, 20)
    np.testing.assert_array_equal(policy.predict(batch)[0], predicted(model, batch))


def test_metadata(tmp_path, path):
    class Named(Extractor):
        def __init__(self, observation_space, weights):
            super().__init__(observation_space)

    extractor = {"features_extractor_class": Named, "features_extractor_kwargs": {"weights": str(tmp_path / "w.pt")}}
    model = trained(AxiomDQN, policy_kwargs=extractor, gamma=0.9)
    model.tensorboard_log = str(tmp_path)
    policy = OnnxPolicy(export_onnx(model, path, metadata={"commit": "abc", "scores": [1, 2]}))
    found = policy.metadata
    assert (found["algorithm"], found["steps"], found["hyperparameters"]["gamma"]) == ("AxiomDQN", 24, 0.9)
    assert found["user"] == {"commit": "abc", "scores": [1, 2]} and th.__version__.startswith(
        found["versions"]["torch"]
    )
    assert policy.session.get_modelmeta().custom_metadata_map["commit"] == "abc"
    for folder in (tmp_path, Path(__file__).parent, Path(th.__file__).parent):
        assert json.dumps(str(folder))[1:-1].encode() not in path.read_bytes()
    assert len(found["examples"]) == 3
    for example in found["examples"]:
        observation = np.array(example["inputs"]["obs"], np.float32)
        assert model.predict(observation, deterministic=True)[0].tolist() == example["outputs"]["action"]
        np.testing.assert_allclose(model.q_values(observation), example["outputs"]["q_values"], atol=1e-5)


@pytest.mark.parametrize("make", [Random, lambda: gym.make("CartPole-v1")])
def test_the_wrappers_of_an_env_in_another_process_are_read_from_its_text(make):
    near = DummyVecEnv([lambda: gym.wrappers.FlattenObservation(make())])
    assert describe_pipeline(SimpleNamespace(env_method=near.env_method)) == describe_pipeline(near)
    assert describe_pipeline(near)["wrappers"][0] == "FlattenObservation"


def test_wrappers_that_the_caller_must_reproduce(path):
    class Passing(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        export_onnx(small(AxiomDQN, VecNormalize(make_vec_env("CartPole-v1")), engine="torch"), path)
    env = gym.wrappers.FrameStackObservation(gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 1), 2)
    with pytest.warns(UserWarning, match="behind FrameStackObservation, which"):
        export_onnx(small(AxiomDQN, env, engine="torch"), path)
    assert OnnxPolicy(path).metadata["wrappers"] == ["FrameStackObservation"]
    env = Passing(VecNormalize(DummyVecEnv([lambda: gym.wrappers.FlattenObservation(Random())])))
    with pytest.warns(UserWarning) as caught:
        export_onnx(trained(DQN, env, steps=0), path)
    assert "behind Passing, FlattenObservation" in str(caught[0].message)
    assert "Passing came after VecNormalize" in str(caught[1].message)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (AxiomQRDQN, {"engine": "auto"}),
        (AxiomDQN, {"policy_kwargs": {"features_extractor_class": Extractor}}),
        (PPO, {"use_sde": True, "policy_kwargs": {"features_extractor_class": Extractor}}),
    ],
)
def test_training_goes_on_the_same(path, cls, options):
    def run(export):
        model = trained(cls, vec_env(cls, normalize=True), **options)
        model.policy.set_training_mode(True)
        if export:
            export_onnx(model, path)
        modes = [module.training for module in model.policy.modules()]
        draws = random.random(), np.random.random(), th.rand(1).item()
        return modes, draws, weights(model.learn(24, reset_num_timesteps=False)).tolist()

    assert run(export=True) == run(export=False)


class Branching(Extractor):
    def forward(self, observations):
        return super().forward(observations) * (9 if observations[0, 0] > 0 else -9) + 9 * observations.sum(1, True)


class FixedBatch(Extractor):
    def forward(self, observations):
        return super().forward(observations.view(len(observations), -1))


class Unsupported(Extractor):
    def forward(self, observations):
        return super().forward(th.special.i0(observations))


@pytest.mark.parametrize(
    ("cls", "extractor", "message"),
    [
        (AxiomTD3, Branching, "differs from predict"),
        (AxiomDQN, Branching, "chooses other actions"),
        (DQN, FixedBatch, "batch of"),
        (AxiomDQN, Unsupported, "cannot be written as ONNX of opset 17"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file_whole(path, cls, extractor, message):
    model = trained(cls, steps=0, policy_kwargs={"features_extractor_class": extractor})
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=message):
        export_onnx(model, path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_models_that_cannot_be_exported(path):
    diverged = trained(AxiomDQN, steps=0)
    diverged.policy.load_from_vector(weights(diverged) * np.nan)
    with pytest.raises(ValueError, match="diverged"):
        export_onnx(diverged, path)
    with pytest.raises(ValueError, match="recurrent"):
        export_onnx(RecurrentPPO("MlpLstmPolicy", Random(), policy_kwargs={"lstm_hidden_size": 4}), path)
    with pytest.raises(TypeError, match="sb3-axiom export PATH"):
        export_onnx("model.zip", path)
    assert not path.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"opset": 11},
        {"opset": 99},
        {"metadata": {"when": object()}},
        {"metadata": {"sb3_axiom": "mine"}},
        {"vec_normalize": True},
        {"channels": "last"},
        {"frame_stack": 0},
    ],
)
def test_a_bad_argument_is_named(path, model, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        export_onnx(model, path, **options)
    assert not path.exists()


class Attention(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.encoder = th.nn.TransformerEncoder(th.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        self.attention = th.nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, rows):
        rows = self.encoder(rows)
        return self.attention(rows, rows, rows)[0].mean(1)


def test_torchs_attention_layers_export(tmp_path):
    env = vec_env(AxiomDQN, box(3, 4))
    model = AxiomDQN("MlpPolicy", env, policy_kwargs={"features_extractor_class": Attention})
    batch = np.random.default_rng(0).uniform(-1, 1, (7, 3, 4)).astype(np.float32)
    outputs = OnnxPolicy(export_onnx(model, tmp_path / "a.onnx")).outputs(batch)
    np.testing.assert_allclose(outputs["q_values"], model.q_values(batch), atol=1e-5)
    assert th.backends.mha.get_fastpath_enabled()
