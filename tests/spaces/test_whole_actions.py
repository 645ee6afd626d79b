"""A Box of whole numbers as the action."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_axiom import (
    ActionConstraint,
    AxiomDDPG,
    AxiomHybrid,
    AxiomSAC,
    AxiomTD3,
    Transitions,
    export_onnx,
    load_safetensors,
    record_demos,
    save_safetensors,
)
from sb3_axiom.offline import acting
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import ActionCodec
from sb3_axiom.spaces.description import describe
from tests.envs import Bandit, Random, box, small

ORDERS = spaces.Box(np.array([1, -3, 5]), np.array([4, 2, 5]), dtype=np.int16)
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Tuple([ORDERS, box(1), spaces.Box(0, 255, (2, 1), np.uint8)])])
OBSERVATIONS = np.random.default_rng(0).uniform(-9, 9, (50, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 1, bool), (0, 2, np.int64), (1, 4, np.uint16), (-128, 127, np.int8), (7, 7, np.int32)],
)
def test_every_number_has_an_equal_part_of_the_range(low, high, dtype):
    codec, n = ActionCodec(describe(spaces.Box(low, high, (1,), dtype), "action")), high - low + 1
    evenly = ((np.arange(10 * n) + 0.5) / (5 * n) - 1).astype(np.float32)[:, None]
    actions = codec.decode(evenly)
    assert actions.dtype == dtype and actions.ravel().tolist() == np.arange(low, high + 1).repeat(10).tolist()
    assert codec.decode(np.float32([[-1], [1]])).ravel().tolist() == [low, high]
    np.testing.assert_allclose(
        codec.encode({"action": actions[::10]}), evenly.reshape(n, 10).mean(1)[:, None], atol=1e-6
    )


def test_a_types_largest_number_is_no_bound():
    with pytest.raises(ValueError, match="unbounded"):
        small(AxiomSAC, Random(None, spaces.Box(0, np.iinfo(np.int64).max, (1,), np.int64)))


@pytest.mark.parametrize(
    ("cls", "space"),
    [
        (AxiomSAC, ORDERS),
        (AxiomTD3, spaces.Box(0, 9, (2, 2), np.uint8)),
        (AxiomDDPG, spaces.Box(-4, 4, (), np.int64)),
        (AxiomHybrid, MIXED),
    ],
)
def test_training_demonstrations_and_files_keep_to_the_space(cls, space, tmp_path):
    env = Random(None, space)  # It refuses any other action.
    demos = record_demos(env, lambda _: space.sample(), 2, seed=0)
    model = small(cls, env, demos=demos, pretrain_steps=2, engine="torch").learn(24)
    expected = model.predict(OBSERVATIONS, deterministic=True)[0]
    file = OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx"))
    for other in (file, load_safetensors(save_safetensors(model, tmp_path / "model.safetensors"))):
        actions = other.predict(OBSERVATIONS, deterministic=True)[0]
        np.testing.assert_allclose(
            *([spaces.flatten(space, x) for x in each] for each in (actions, expected)), atol=1e-5
        )
        assert all(map(space.contains, actions))
    raw = file.outputs(OBSERVATIONS)
    assert (raw["parameters"][:, :3] % 1 == 0).all() if cls is AxiomHybrid else raw["action"].dtype == np.int64


@pytest.mark.parametrize("options", [{}, {"replay_buffer_class": ReplayBuffer}], ids=["our buffer", "SB3's"])
def test_the_ends_and_the_middle_are_learned(options):
    def reward(observation, action, rng):
        return -np.abs(action - [0, 3, 2]).sum()

    env = Bandit(spaces.Box(0, 3, (3,), np.int32), reward)
    network = {"net_arch": [32, 32], "plain": False}
    model = small(AxiomSAC, env, policy_kwargs=network, batch_size=32, learning_starts=200, **options).learn(500)
    assert model.predict(np.zeros(1), deterministic=True)[0].tolist() == [0, 3, 2]


def test_a_log_keeps_its_numbers_and_may_have_no_fraction():
    def model_of(actions):
        log = Transitions.from_arrays(
            OBSERVATIONS[:2], np.array(actions), np.ones(2), OBSERVATIONS[:2], np.ones(2, bool)
        )
        return AxiomTD3.from_logs("MlpPolicy", log, action_space=ORDERS)

    actions = [[1.0, 2.0, 5.0], [4.0, -3.0, 5.0]]
    assert model_of(actions).replay_buffer.to_transitions().actions.tolist() == actions
    with pytest.raises(ValueError, match=r"2\.5.* is not a whole number"):
        model_of([[2.5, 2, 5], [4, -3, 5]])


def test_a_rule_that_is_judged_on_a_log_is_encoded_as_the_log_is():
    codec, actions = ActionCodec(describe(ORDERS, "action")), [[1, 2, 5], [4, -3, 5]]
    rows = acting._encoded(actions, codec)
    np.testing.assert_allclose(rows, [[-3 / 4, 5 / 6, 0], [3 / 4, -5 / 6, 0]], rtol=1e-6)
    assert acting.in_own_units(rows, codec)["action"].tolist() == actions


class Between(ActionConstraint):
    def project(self, observations, values):
        return values.clamp(th.tensor([3.2, -3, 5]), th.tensor([4, -1.2, 5]))


def test_rounding_does_not_undo_a_constraint(tmp_path):
    model = small(AxiomSAC, Random(None, ORDERS), constraints=[Between()], engine="torch").learn(24)
    file = OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx"))
    taken = model.replay_buffer.to_transitions().actions
    for actions in (taken, model.predict(OBSERVATIONS)[0], file.predict(OBSERVATIONS)[0]):
        assert (actions[:, 0] == 4).all() and (actions[:, 1] <= -2).all()


def test_sb3s_own_models_give_fractions(tmp_path):
    stock = SAC(
        "MlpPolicy", Random(None, spaces.Box(0, 5, (2,), np.int32)), buffer_size=9, policy_kwargs={"net_arch": [8]}
    )
    fractions = stock.predict(OBSERVATIONS, deterministic=True)[0]
    file = OnnxPolicy(export_onnx(stock, tmp_path / "policy.onnx"))
    np.testing.assert_allclose(file.predict(OBSERVATIONS)[0], fractions, atol=1e-4)
    stock.save(tmp_path / "stock")
    with pytest.warns(UserWarning, match="less than 1 from SB3's"):
        model = AxiomSAC.from_sb3(tmp_path / "stock")
    assert np.abs(model.predict(OBSERVATIONS, deterministic=True)[0] - fractions).max() < 1
    with pytest.raises(ValueError, match="rounded to the whole numbers"):
        model.to_sb3()
