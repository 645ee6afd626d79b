"""What a user has added or changed comes back from a file, which another thread may write while the model learns."""

import threading

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_axiom import AxiomDQN, AxiomSAC, export_onnx, load_safetensors, record_demos, save_safetensors
from tests.envs import Random, small, weights


class Extended(AxiomDQN):
    def _setup_model(self):
        super()._setup_model()
        self.mean, self.visits, self.n_calls, self.half = th.zeros(3), {"left": np.zeros(2)}, 0, self.batch_size // 2
        self.probe = th.nn.Linear(3, 1)
        self.probe_optimizer = th.optim.Adam([*self.probe.parameters(), *self.q_net.parameters()])


def test_what_setup_model_makes_comes_back_in_the_objects_that_it_makes(tmp_path):
    model = small(Extended)
    model.mean += 5
    model.visits["left"] += 2
    model.n_calls = 7
    model.probe(th.ones(3)).backward()
    model.probe_optimizer.step()
    model.save(tmp_path / "model")
    loaded = Extended.load(tmp_path / "model", batch_size=20)
    assert (loaded.mean.tolist(), loaded.visits["left"].tolist(), loaded.n_calls, loaded.half) == (
        [5] * 3,
        [2, 2],
        7,
        10,
    )
    assert th.equal(loaded.probe.weight, model.probe.weight)
    held = loaded.probe_optimizer.param_groups[0]["params"]
    assert held[0] is loaded.probe.weight and held[2] is next(loaded.q_net.parameters())
    assert loaded.probe_optimizer.state[held[0]]["step"] == 1


def test_a_replaced_optimiser_frozen_layers_and_an_own_schedule_come_back(tmp_path):
    model = small(AxiomDQN)
    model.q_net.q_net[0].requires_grad_(False)
    model.policy.optimizer = th.optim.SGD(model.q_net.q_net[-1].parameters(), lr=0.1, momentum=0.7)
    model.exploration_schedule = lambda remaining: 0.3
    model.learn(30).save_checkpoint(tmp_path / "checkpoint")
    loaded = AxiomDQN.load_checkpoint(tmp_path / "checkpoint", Random(None, model.action_space))
    assert not loaded.q_net.q_net[0].weight.requires_grad and loaded.exploration_schedule(0.5) == 0.3
    np.testing.assert_array_equal(weights(loaded.pretrain(5)), weights(model.pretrain(5)))


def test_a_temperature_that_was_fixed_in_place_comes_back(tmp_path):
    model = small(AxiomSAC, ent_coef=0.2)
    model.ent_coef_tensor.fill_(0.02)
    model.save(tmp_path / "model")
    save_safetensors(model, tmp_path / "model.safetensors")
    for loaded in (AxiomSAC.load(tmp_path / "model"), load_safetensors(tmp_path / "model.safetensors")):
        assert loaded.ent_coef_tensor.item() == pytest.approx(0.02)
    assert AxiomSAC.load(tmp_path / "model", ent_coef=0.5).ent_coef_tensor == 0.5


def test_load_on_a_model_says_that_it_leaves_that_alone(tmp_path):
    (model := small(AxiomDQN)).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="gives a new model.*set_parameters"):
        assert model.load(tmp_path / "model") is not model


@pytest.mark.parametrize("is_offline", [False, True])
def test_another_thread_writes_whole_files_and_changes_nothing(is_offline, tmp_path):
    def make():
        model = small(AxiomDQN, Random(), learning_rate=1e-3, per_beta_steps=10**6)
        model.add_transitions(record_demos(Random(), lambda _: 0, 5, seed=0))
        return model

    def run(model, callback):
        return (model.learn_offline if is_offline else model.learn)(10**6, callback)

    def autosave():
        for n in range(4):
            model.save_checkpoint(tmp_path / f"{n}.zip")
            model.save_replay_buffer(tmp_path / f"{n}.pkl")
        save_safetensors(model, tmp_path / "model.safetensors")

    def until_saved(*_):
        if model.num_timesteps == 30:
            thread.start()
        return model.num_timesteps <= 30 or thread.is_alive()

    model, thread = make(), threading.Thread(target=autosave, daemon=True)
    run(model, until_saved)
    for n in range(4):
        loaded = AxiomDQN.load_checkpoint(tmp_path / f"{n}.zip")
        assert {state["step"].item() for state in loaded.policy.optimizer.state.values()} == {loaded._n_updates}
        loaded.load_replay_buffer(tmp_path / f"{n}.pkl")
    alone = make()
    np.testing.assert_array_equal(
        weights(run(alone, lambda *_: alone.num_timesteps < model.num_timesteps)), weights(model)
    )


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.norm = th.nn.BatchNorm1d(3)

    def forward(self, observations):
        return self.norm(observations)


@pytest.mark.parametrize("call", ["predict", "q_values", "export"])
def test_another_thread_waits_for_an_update_that_has_batch_norm_in_training_mode(call, tmp_path):
    class Interrupted(AxiomDQN):
        def critic_loss(self, batch, target):
            if not threads:
                use = (
                    (lambda _: export_onnx(self, tmp_path / "policy.onnx")) if call == "export" else getattr(self, call)
                )
                threads.append(threading.Thread(target=use, args=(np.zeros(3),)))
                threads[0].start()
                threads[0].join(0.2)
            return super().critic_loss(batch, target)

    threads, options = [], {"engine": "torch", "policy_kwargs": {"features_extractor_class": Normed}}
    ours = small(Interrupted, **options).learn(24).policy.state_dict()
    threads[0].join()
    th.testing.assert_close(ours, small(AxiomDQN, **options).learn(24).policy.state_dict(), atol=0, rtol=0)
