import numpy as np
import pytest

from sb3_axiom import AxiomQRDQN
from sb3_axiom.distributions import plot_returns
from tests.envs import ACTIONS, Masked, small


def test_each_curve_is_the_whole_actions_return():
    model, observation = small(AxiomQRDQN, risk=0.4), np.zeros(3)
    first, second = np.split(model.quantiles(observation), [3])
    expected = second + first[model.predict(observation, deterministic=True)[0][0]]
    curves = plot_returns(model, observation, ["off", "on"], branch=1).axes[0].lines
    for returns, curve, marker in zip(expected, curves[::2], curves[1::2], strict=True):
        np.testing.assert_allclose(np.unique(curve.get_xdata()), np.sort(returns), rtol=1e-5)
        assert marker.get_xdata()[0] == pytest.approx(returns[:2].mean())
    with pytest.raises(ValueError, match="2 labels for 3 actions"):
        plot_returns(model, observation, ["off", "on"])


def test_labels_are_drawn_as_written():
    labels = ["_hold", "$5 to $^"]
    figure = plot_returns(small(AxiomQRDQN), np.zeros(3), labels, branch=1)
    figure.draw_without_rendering()  # As maths, the second would be an error.
    assert [text.get_text().rpartition(":")[0] for text in figure.axes[0].get_legend().get_texts()] == labels


@pytest.mark.parametrize("legal", [0, 1])
def test_the_other_branches_keep_to_the_mask(legal):
    model = small(AxiomQRDQN, Masked(action_space=ACTIONS[AxiomQRDQN]))
    observation = {"obs": np.zeros(3), "action_mask": [1, 1, 1, 1 - legal, legal]}
    quantiles = model.quantiles(observation)
    marker = plot_returns(model, observation).axes[0].lines[1]
    assert marker.get_xdata()[0] == pytest.approx((quantiles[0] + quantiles[3 + legal]).mean())
