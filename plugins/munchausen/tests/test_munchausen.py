import numpy as np
import pytest
import torch as th
from axiom_munchausen import MunchausenDQN
from scipy.special import softmax

from sb3_axiom.cli import main


def test_the_target_is_the_papers_equation_2():
    model = MunchausenDQN("MlpPolicy", "CartPole-v1", temperature=0.5, log_floor=-0.35, gamma=0.9, seed=0).learn(120)
    batch = model.replay_buffer.draw(64, np.random.default_rng(0))[0]
    tensors = batch.map(th.from_numpy)
    with th.no_grad():
        q, next_q = (model.q_net_target(x).numpy() for x in (tensors.observations, tensors.next_observations))
        target = model.compute_target(tensors)
    taken, next_policy = softmax(q / 0.5, axis=1)[range(64), batch.choices[:, 0]], softmax(next_q / 0.5, axis=1)
    soft_value = (next_policy * (next_q - 0.5 * np.log(next_policy))).sum(axis=1)
    expected = batch.rewards + 0.9 * np.maximum(0.5 * np.log(taken), -0.35) + 0.9 * (1 - batch.terminated) * soft_value
    np.testing.assert_allclose(target[:, 0], expected, rtol=1e-5)
    assert model.active_engine == "fused"


def test_it_trains_from_the_command_line_and_its_arguments_are_saved(tmp_path):
    command = ["train", "--algo", "munchausen", "--env", "CartPole-v1", "-n", "120", "-f", str(tmp_path)]
    assert main([*command, "--eval-episodes", "1", "-params", "alpha:0.5"]) == 0
    run = tmp_path / "munchausen" / "CartPole-v1_1"
    assert MunchausenDQN.load(run / "CartPole-v1.zip").alpha == 0.5
    assert (run / "policy.onnx").exists()


@pytest.mark.parametrize("options", [{"double": True}, {"n_steps": 3}, {"temperature": 0}])
def test_what_the_target_cannot_honour_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MunchausenDQN.check_arguments("MlpPolicy", **options)
