"""An observation stage of the user's own gives the same features in training, on logs, in predict and in the file."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, ObservationStage, estimate, export_onnx, record_demos
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import Masked, Random, actions_of, box, small


class Integral(ObservationStage):
    """The sum of the episode's observations so far, and the last action."""

    state_size = 3

    def forward(self, observations, last_action, state, is_first):
        total = state + observations["obs"]
        return th.cat([total, last_action], dim=1), total


def assert_stored_right(steps):
    total, action = 0, 0 * steps.actions[0]
    for row, ends in enumerate(steps.ends):
        total = total + steps.observations["obs"][row]
        following = np.append(total + steps.next_observations["obs"][row], steps.actions[row])
        np.testing.assert_allclose(steps.observations["Integral"][row], np.append(total, action), atol=1e-5)
        np.testing.assert_allclose(steps.next_observations["Integral"][row], following, atol=1e-5)
        total, action = (0, 0 * action) if ends else (total, steps.actions[row])


@pytest.mark.parametrize("cls", [AxiomDQN, AxiomQRDQN, AxiomSAC, AxiomHybrid])
def test_the_features_are_the_same_everywhere(cls, tmp_path):
    env = Random(None, actions_of(cls))
    demos = record_demos(env, lambda _: env.action_space.sample(), 3, seed=0)
    options = {"observation_stages": [Integral()], "demos": demos, "pretrain_steps": 2, "engine": "fused"}
    seen = []
    model = small(
        cls,
        make_vec_env(lambda: Random(None, actions_of(cls)), 2),
        traps=lambda obs, *_: seen.append(obs) or True,
        **options,
    )
    buffer = model.learn(60).replay_buffer
    for sampler in (buffer.experience, buffer.demos):
        assert_stored_right(sampler.storage.to_steps())
    assert seen[0].shape == buffer.to_transitions().observations[0].shape == (3,)

    model.save_checkpoint(tmp_path / "checkpoint")
    policies = (
        model,
        cls.load_checkpoint(tmp_path / "checkpoint"),
        OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx")),
    )
    observations, states = np.random.default_rng(0).uniform(-1, 1, (4, 2, 3)).astype(np.float32), [None] * 3
    for step, batch in enumerate(observations):
        states = [
            x.predict(batch, state, [False, step == 2], True)[1] for x, state in zip(policies, states, strict=True)
        ]
    for (state,) in states:
        np.testing.assert_allclose(state, states[0][0], atol=1e-4)
        np.testing.assert_allclose(state[:, -3:], [observations[:, 0].sum(0), observations[2:, 1].sum(0)], atol=1e-5)


class Cue(gym.Env):
    """The first observation says which action pays at the third step."""

    observation_space, action_space = spaces.Dict(state=box(1)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return {"state": np.float32([2 * self.cue - 1])}, {}

    def step(self, action):
        self.time += 1
        return (
            {"state": np.zeros(1, np.float32)},
            float(self.time == 3 and action == self.cue),
            self.time == 3,
            False,
            {},
        )


class First(ObservationStage):
    state_size = 1

    def forward(self, observations, last_action, state, is_first):
        return (th.where(is_first, observations["state"], state),) * 2


def test_it_solves_what_needs_memory_from_the_file_and_tells_a_caller_who_drops_the_state(tmp_path):
    model = small(AxiomDQN, Cue(), observation_stages=[First()], learning_rate=0.01).learn(900)
    file = OnnxPolicy(export_onnx(model, tmp_path / "policy.onnx"))
    assert [port.name for port in file.session.get_inputs()] == ["state_2", "state"]
    for policy in (model, file):
        assert evaluate_policy(policy, make_vec_env(Cue, 2, seed=1), 20)[0] == 1
        with pytest.warns(UserWarning, match="without state"):
            for _ in range(5):
                policy.predict({"state": [0.0]}, deterministic=True)


def test_it_keeps_the_mask():
    model = small(AxiomDQN, Masked(), observation_stages=[Integral()]).learn(40)
    assert_stored_right(model.replay_buffer.experience.storage.to_steps())


def test_what_it_cannot_work_with_is_refused():
    with pytest.raises(ValueError, match="norm_obs=False"):
        small(AxiomDQN, VecNormalize(make_vec_env(Random)), observation_stages=[Integral()])
    with pytest.raises(ValueError, match="key of its own"):
        small(AxiomDQN, observation_stages=[Integral(), Integral()])
    (learned := Integral()).layer = th.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="nothing would train"):
        small(AxiomDQN, observation_stages=[learned])


def test_recording_and_values_carry_the_state_as_an_estimate_does():
    model = small(AxiomDQN, Random(), observation_stages=[Integral()]).learn(30)
    for env in (Random(), make_vec_env(Random, 2)):
        log, state = record_demos(env, model, 4, seed=0), None
        for observation, action, ends in zip(
            log.observations, log.actions, log.terminations | log.truncations, strict=True
        ):
            assert action == model.q_values(observation, state).argmax()
            state = None if ends else model.predict(observation, state, [state is None], True)[1]
    assert len(set(log.actions.tolist())) > 1
    assert estimate(model, record_demos(Random(), model, 40, seed=0)).departure == 0
