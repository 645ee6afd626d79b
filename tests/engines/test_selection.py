import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_axiom import AxiomDQN
from tests.envs import ALGORITHMS, small, weights


class Dense(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.layer = th.nn.Linear(3, 4)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"policy_kwargs": {"features_extractor_class": Dense}}, "Dense does more than flatten"),
        ({"policy_kwargs": {"activation_fn": th.nn.GELU}}, "no kernel for GELU"),
        ({"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}, "RMSprop"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "amsgrad"),
        ({"mixed_precision": True}, "mixed precision"),
    ],
)
def test_auto_logs_why_and_fused_refuses(options, reason, caplog):
    with caplog.at_level(logging.INFO, "sb3_axiom"):
        model = small(AxiomDQN, **options)
    before = weights(model)
    assert model.learn(30).active_engine == "torch"
    assert reason in caplog.text
    assert not np.array_equal(weights(model), before)
    with pytest.raises(ValueError, match=reason):
        small(AxiomDQN, engine="fused", **options)


def test_a_subclass_that_overrides_the_maths_gets_its_maths():
    class Constant(AxiomDQN):
        def compute_target(self, batch):
            return th.full((len(batch.rewards), 1), 2.0)

    class Renamed(AxiomDQN):
        pass

    model = small(Constant, reward_scale=1.0, learning_rate=0.02).learn(200)
    assert (model.active_engine, small(Renamed).active_engine) == ("torch", "fused")
    assert model.q_values(np.zeros(3)) == pytest.approx(2, abs=0.3)


def test_a_hook_moves_training_to_torch_and_its_removal_moves_it_back():
    model, calls = small(AxiomDQN).learn(30), []
    handle = model.q_net.values.trunk.register_forward_hook(lambda *arguments: calls.append(1))
    model.train(1)
    assert calls and model.active_engine == "torch"
    handle.remove()
    assert model.active_engine == "fused"


def test_a_frozen_layer_stays_as_it_is():
    model = small(AxiomDQN).learn(30)
    layer = model.q_net.values.trunk[0].requires_grad_(False)
    before = layer.weight.clone()
    model.learn(30)
    assert th.equal(layer.weight, before)


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_a_checkpoint_goes_on_in_the_other_engine(cls, tmp_path):
    small(cls).learn(40).save_checkpoint(tmp_path / "checkpoint")
    straight, switching = (cls.load_checkpoint(tmp_path / "checkpoint") for _ in range(2))
    straight.train(6)
    for engine in ("torch", "fused", "torch"):
        switching.engine = engine
        switching.train(2)
        assert switching.active_engine == engine
    # The bias of a dueling head's advantages has no gradient but rounding, so the values are compared.
    observations = straight.policy.to_tensors({"obs": np.random.default_rng(0).uniform(-1, 1, (9, 3))})
    th.testing.assert_close(
        switching.policy.outputs(observations), straight.policy.outputs(observations), atol=1e-4, rtol=0
    )


def test_changes_in_the_middle_of_a_run_reach_the_fused_engine():
    def run(engine):
        model = small(AxiomDQN, engine=engine, dueling=False)
        first = small(AxiomDQN, engine="torch", dueling=False, seed=1).learn(20).get_parameters()

        def meddle(local_variables, _):
            if model.num_timesteps == 22:
                model.set_parameters(first)
            if model.num_timesteps == 24:
                model.max_grad_norm, model.double, model.gamma = 0.01, False, 0.5
            return True

        return weights(model.learn(28, ConvertCallback(meddle)))

    np.testing.assert_allclose(run("fused"), run("torch"), atol=1e-5)


def test_without_numba_the_torch_engine_trains(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('broken on purpose')")
    script = (
        "from sb3_axiom import AxiomDQN\n"
        "model = AxiomDQN('MlpPolicy', 'CartPole-v1', n_steps=3, batch_size=4).learn(110)\n"
        "print(model.active_engine, model._n_updates, model._engines.obstacle)"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert output.stdout.strip() == "torch 10 numba does not import (broken on purpose)"
