"""Grids of ids, and pictures, which a space of bytes does not tell apart."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomSAC, Transitions, export_onnx, load_safetensors, save_safetensors
from sb3_axiom.networks.extractors import GridExtractor
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import ACTIONS, Bandit, Random, measure

RNG = np.random.default_rng(0)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def measured(grids, policy="CnnPolicy", space=None, **options):
    """A model that has seen these observations."""
    space, n = space or image(*grids.shape[1:]), len(grids)
    model = AxiomDQN.from_spaces(policy, space, spaces.Discrete(2), buffer_size=n, dueling=False, **options)
    model.add_transitions(Transitions.from_arrays(grids, np.zeros(n, int), np.ones(n), grids, np.ones(n, bool)))
    measure(model)
    return model


def inputs(model, grids):
    return model.policy.preprocessor(th.from_numpy(grids)).numpy()


class Marked(spaces.Box):
    """An empty room, with an object in one of the last two cells."""

    def sample(self):
        grid = np.ones(self.shape, self.dtype)
        grid[-1, -1 - self.np_random.integers(2), 0] = 2
        return grid


def test_a_grid_of_ids_that_is_declared_as_bytes_is_learned_and_shipped(tmp_path):
    space = Marked(0, 255, (17, 17, 1), np.uint8)
    env = Bandit(spaces.Discrete(2), lambda grid, action, rng: grid[-1, -1 - action, 0] - 1, space)
    model = AxiomDQN("MultiInputPolicy", env, batch_size=16, seed=0).learn(500)
    grids = np.array([space.sample() for _ in range(9)])
    values = 1.0 * (grids[:, -1, :-3:-1, 0] == 2)
    model.save(tmp_path / "model")
    for found in (
        AxiomDQN.load(tmp_path / "model").q_values(grids),
        load_safetensors(save_safetensors(model, tmp_path / "model.safetensors")).q_values(grids),
        OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx")).outputs(grids)["q_values"],
    ):
        np.testing.assert_allclose(found, values, atol=0.2)


@pytest.mark.parametrize("axis", [1, 3], ids=["channels first", "channels last"])
@pytest.mark.parametrize(
    ("levels", "steps"),
    [
        ([[0, 1], [2, 10]], [1, 10 / 11]),
        ([[0, 1], [0, 49]], [1, 0.2]),
        ([[1, 2, 255], [0, 200]], [1, 1 / 255]),
        ([[0, 30], [87, 236]], [1 / 255] * 2),
        ([[0, 255], [0]], [1 / 255] * 2),
    ],
)
def test_each_channel_is_scaled_by_what_it_holds(levels, steps, axis):
    grids = np.stack([RNG.choice(x, (12, 5, 7)) for x in levels], axis).astype(np.uint8)
    model, zeros = measured(grids), np.zeros_like(grids[:1])
    np.testing.assert_allclose((inputs(model, zeros + 1) - inputs(model, zeros))[0, :, 0, 0], steps, rtol=1e-5)


def test_a_picture_is_what_sb3_makes_of_it_and_ids_are_not():
    pictures = RNG.integers(256, size=(9, 2, 36, 36), dtype=np.uint8)
    model = measured(pictures)
    np.testing.assert_allclose(inputs(model, pictures), pictures / 255, rtol=1e-6)
    np.testing.assert_allclose(model.to_sb3().q_net(th.from_numpy(pictures)).detach(), model.q_values(pictures), 1e-4)
    with pytest.raises(ValueError, match="normalize_obs=True"):
        measured(pictures % 4).to_sb3()


@pytest.mark.parametrize(
    "options",
    [
        {"normalize_obs": False},
        {"policy_kwargs": {"plain": True}},
        {"policy_kwargs": {"features_extractor_class": NatureCNN}},
    ],
)
def test_weights_that_were_trained_on_divided_bytes_go_on_getting_those(options):
    grids = RNG.integers(4, size=(9, 2, 36, 36), dtype=np.uint8)
    divided, model = measured(grids, **options), measured(grids)
    model.policy.load_state_dict(divided.policy.state_dict())
    model.policy.preprocessor.measure({"obs": grids})
    for each in (divided, model):
        np.testing.assert_allclose(inputs(each, grids), grids / 255, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("n_each", [1, 4], ids=["set aside", "counted"])
def test_rare_ids_in_a_standardised_grid_stay_apart(dtype, n_each):
    grids = np.zeros((3000, 2, 2), dtype)
    grids[:60, 0, 0], grids[100 : 100 + 3 * n_each, 0, 0] = 1, [7, 8, 9] * n_each
    model = measured(grids, "MlpPolicy", spaces.Box(0, 9, (2, 2), dtype))
    assert (np.diff(inputs(model, grids[100:103])[:, 0, 0]) > 1).all()


@pytest.mark.parametrize("side", range(36, 45))
def test_a_convolution_sees_every_cell(side):
    extractor, grid = GridExtractor(image(1, side, 39), 4, pads=True), th.ones(1, 1, side, 39, requires_grad=True)
    for weights in extractor.parameters():
        th.nn.init.constant_(weights, 0.01)
    extractor(grid).sum().backward()
    assert (grid.grad > 0).all()


def test_sb3_has_no_padded_convolution():
    with pytest.raises(ValueError, match="padded convolution"):
        AxiomDQN("CnnPolicy", Random(image(40, 40, 1)), buffer_size=9, dueling=False).to_sb3()


@pytest.mark.parametrize(
    ("cls", "policy", "space", "options", "rate"),
    [
        (AxiomDQN, "CnnPolicy", image(36, 36, 1), {}, 2.5e-4),
        (AxiomSAC, "MultiInputPolicy", spaces.Dict(camera=image(1, 36, 36)), {}, 2.5e-4),
        (AxiomHybrid, "CnnPolicy", spaces.Box(0, 1, (36, 36)), {}, 2.5e-4),
        (AxiomDQN, "CnnPolicy", image(36, 36, 1), {"learning_rate": 1e-3}, 1e-3),
        (AxiomDQN, "CnnPolicy", image(10, 10, 1), {}, 1e-3),
        (AxiomDQN, "MlpPolicy", image(36, 36, 1), {}, 1e-3),
    ],
)
def test_a_large_convolution_has_a_lower_default_rate(cls, policy, space, options, rate, tmp_path):
    model = cls(policy, Random(space, ACTIONS[cls]), buffer_size=9, **options)
    model.save(tmp_path / "model")
    for each in (model, cls.load(tmp_path / "model")):
        assert {each.lr_schedule(1), *(x.optimizer.param_groups[0]["lr"] for x in each.phases())} == {rate}
