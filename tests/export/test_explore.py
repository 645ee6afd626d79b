"""``OnnxPolicy.explore``: the probability that it gives is the one that the action had."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_axiom import AxiomDQN, AxiomTD3, export_onnx
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import Masked, Random
from tests.export.test_decide import ROW, source, table

TINY = {"policy_kwargs": {"net_arch": [8]}, "buffer_size": 100, "seed": 0}


def served(model, folder):
    return OnnxPolicy(export_onnx(model, folder / "policy.onnx"))


def test_the_probabilities_are_the_frequencies_and_masks_hold(tmp_path):
    env, rng, n = Masked(action_space=spaces.Discrete(4, start=2)), np.random.default_rng(0), 20_000
    policy = served(AxiomDQN("MlpPolicy", env, **TINY), tmp_path)
    observations = np.repeat(env.reset(seed=0)[0][None], n, axis=0)
    for mask in ([1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 0]):
        masks = np.tile(np.array(mask, bool), (n, 1))
        actions, chances, _ = policy.explore(observations, 0.3, rng=rng, action_masks=masks)
        shares = np.bincount(actions - 2, minlength=4) / n
        np.testing.assert_array_equal(shares > 0, mask)
        np.testing.assert_allclose(shares[actions - 2], chances, atol=0.012)
    one = policy.explore({"obs": observations[0], "action_mask": masks[0]}, 1.0)
    assert (one.action, one.probability, one.state) == (4, 1.0, None)


def test_a_row_gets_a_label_and_its_stream_remembers_what_was_explored(tmp_path):
    model = AxiomDQN.from_logs("MlpPolicy", source(table(), AxiomDQN), memory=2, **TINY)
    policy, rng = served(model, tmp_path), np.random.default_rng(0)
    for _ in range(20):
        action, probability, state = policy.explore(ROW, 0.9, rng=rng, stream="a")
        assert probability in (pytest.approx(0.3), pytest.approx(0.4))
        assert ["buy", "sell", "wait"][int(state[0][0, 2])] == action and policy._streams["a"] is state
    with pytest.raises(ValueError, match=r"explore\(row, rate, stream="):
        policy.explore(ROW, 0.1)


@pytest.mark.parametrize(
    ("cls", "options", "arguments", "message"),
    [
        (AxiomTD3, {}, {"rate": 0.1}, "needs a Discrete action"),
        (AxiomDQN, {"budget": {"costs": [0, 1, 2], "limit": 1}}, {"rate": 0.1}, "could break"),
        (AxiomDQN, {}, {"rate": 5}, "rate must be"),
        (AxiomDQN, {}, {"rate": 0.1, "rng": 0}, "one generator|a generator"),
        (AxiomDQN, {}, {"rate": 0.1, "stream": "a"}, "goes with a row"),
    ],
)
def test_what_cannot_be_explored_is_refused(tmp_path, cls, options, arguments, message):
    env = Random(action_space=spaces.Box(-1, 1, (1,)) if cls is AxiomTD3 else spaces.Discrete(3))
    with pytest.raises((ValueError, TypeError), match=message):
        served(cls("MlpPolicy", env, **TINY, **options), tmp_path).explore(env.reset()[0], **arguments)
