"""Each planted fault draws its finding and no other, from random steps."""

import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, compat, hookimpl, record_demos, registry
from sb3_axiom.diagnosis import Finding, certain, evidence_of
from tests.diagnosis.envs import Cart, Corridor
from tests.zoo.helpers import Mixed, Nested, Picture

pytestmark = pytest.mark.filterwarnings("error:the check")


def stepped(env, steps=2000, cls=None, **options):
    """A model that has taken random steps, and what ``learn`` warned of."""
    cls = cls or (AxiomSAC if isinstance(env.action_space, gym.spaces.Box) else AxiomDQN)
    options = {"gradient_steps": 0, "learning_starts": steps, "gamma": 0.99, "n_steps": 1, "seed": 0} | options
    if "demos" in options:  # With them the warm-up follows the policy.
        options |= {"pretrain_steps": 0} | ({"exploration_final_eps": 1.0} if cls is AxiomDQN else {})
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = cls("MultiInputPolicy", env, policy_kwargs={"net_arch": [8]}, engine="torch", **options).learn(steps)
    return model, [str(each.message).partition(":")[0] for each in said]


def found(model):
    return {each.kind: each.message for each in model.diagnose()}


@pytest.mark.parametrize(
    ("bug", "kind", "words"),
    [
        ("flat", "no_reward", "had the reward -1"),
        ("frozen", "frozen_observation", "only reset() changes it"),
        ("unwired", "constant_input", "obs[2] is 0 in all 2,000 steps"),
        ("late", "hidden_state", "memory=True"),
        ("stuck", "idle_action", "action[1] varied freely"),
        ("wide", "action_range", "action[0] may be -100 to 100, but beyond -1.56 to 1.56"),
        ("offset", "reward_offset", "return reward - 99."),
        ("total", "running_total", "only ever falls"),
        ("fragile", "quitting_pays", "a last reward of -5"),
        ("clock", "time_limit", "obs[2] is a clock"),
        ("sudden", "time_limit", "after exactly 50 steps with terminated=True"),
        ("swapped", "time_limit", "That is no time limit"),
    ],
)
def test_a_fault_draws_its_finding(bug, kind, words):
    model, warned = stepped(Cart(bug))
    assert list(findings := found(model)) == [kind] + ["hidden_state"] * (bug == "total") and words in findings[kind]
    assert warned == [kind] * (bug in ("flat", "frozen"))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Cart(), {}),
        (Cart("late"), {"memory": True}),
        (Cart("fragile"), {"gamma": 0.5}),
        (Cart(), {"replay_buffer_class": ReplayBuffer, "optimize_memory_usage": False, "buffer_size": 700}),
        (Corridor(limit=200), {}),
        (gym.make("CartPole-v1"), {"cls": AxiomQRDQN, "buffer_size": 1600}),
        (VecNormalize(make_vec_env("CartPole-v1", 3)), {}),
        (BitFlippingEnv(30, continuous=False), {"replay_buffer_class": HerReplayBuffer, "steps": 1200}),
    ],
)
def test_a_sound_run_draws_none(env, options):
    model, warned = stepped(env, **options)
    assert not found(model) and not warned


@pytest.mark.parametrize(("env", "cls"), [(Picture(), AxiomDQN), (Nested(), AxiomDQN), (Mixed(), AxiomHybrid)])
def test_any_space_can_be_diagnosed(env, cls):
    assert found(stepped(env, 1600, cls)[0]).keys() <= {"time_limit", "idle_action"}


def test_a_choice_that_does_nothing_is_named():
    assert "action 1 and 2 never changed" in "".join(x.message for x in stepped(Corridor("lame"))[0].diagnose())


@pytest.mark.parametrize(("env", "layer"), [(Corridor(limit=200), "q_net"), (Cart(), "critic")])
def test_values_that_have_diverged(env, layer):
    model, _ = stepped(env, 500, reward_scale=2.0)
    for name, bias in getattr(model, layer).named_parameters():
        bias.data += 1e4 * (name.endswith("bias") and len(bias) < 8)
    run, model._n_updates = evidence_of(model), 100
    if layer == "q_net":
        expected = model.q_values({key: x[:5] for key, x in run.steps.observations.items()})
        np.testing.assert_allclose(run.values(np.arange(5)), expected[range(5), run.actions[:5, 0].astype(int)], 1e-5)
    assert "values" in found(model)


def homing(obs):
    return np.clip(-obs[:2] + np.random.default_rng(int(1e6 * obs[2])).normal(0, 0.5, 2), -1, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"actions": [1, -1]}, "the demonstrations' action[1] is off"),
        ({"observations": [100, 1, 1], "next_observations": [100, 1, 1]}, "obs[0] runs from"),
    ],
)
def test_demonstrations_from_another_env(change, words):
    demos = record_demos(Cart(), homing, 5, seed=0)
    demos = replace(demos, **{name: getattr(demos, name) * factors for name, factors in change.items()})
    message = found(stepped(Cart(), demos=demos)[0]).get("demos")
    assert words in message if words else message is None


def test_demonstrations_with_swapped_keys_or_too_little_time():
    demos = record_demos(Corridor(), lambda _: 1, 10, seed=0)
    model, warned = stepped(Corridor(limit=4), demos=replace(demos, actions=demos.actions - 1))
    assert (
        warned == ["time_limit"] and "after 4 steps, but the demonstrations need 5 to 6" in found(model)["time_limit"]
    )
    assert "action = 0 in the demonstrations does what 1 does in the env" in found(model)["demos"]


def test_learn_tells_once_and_early_and_only_on_our_own_classes(monkeypatch):
    monkeypatch.setattr("sb3_axiom.algorithms.looks._EARLY_STEPS", 1000)
    model, warned = stepped(Cart("frozen"), 2500)
    assert warned == ["frozen_observation"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="frozen_observation"):
            (fresh := AxiomSAC("MlpPolicy", Cart("frozen"), gradient_steps=0, learning_starts=9000)).learn(9000)
        assert fresh.num_timesteps == 1000
        model.learn(3000)
        compat.SAC("MlpPolicy", Cart("frozen"), gradient_steps=0, learning_starts=2000).learn(1100)


def test_one_reward_among_steps_that_are_not_read_is_a_reward():
    model, _ = stepped(Cart("flat"), 1000)
    model.replay_buffer.rewards[400] = 1
    assert np.ptp((run := evidence_of(model, 100)).rewards) == 0 and run.reward_range == (-1, 1)


def test_a_diagnosis_changes_no_run():
    model, _ = stepped(Cart("late"))
    before = th.get_rng_state(), np.random.get_state()[1].copy(), model._axiom.rng.bit_generator.state
    assert found(model) == found(model)
    np.testing.assert_equal(
        (before[0].numpy(), *before[1:]),
        (th.get_rng_state().numpy(), np.random.get_state()[1], model._axiom.rng.bit_generator.state),
    )


def test_a_model_with_no_steps_of_its_own_is_refused():
    with pytest.raises(ValueError, match="has no steps in one"):
        AxiomDQN("MlpPolicy", "CartPole-v1").diagnose()
    with pytest.raises(ValueError, match="use estimate"):
        AxiomSAC.from_logs("MlpPolicy", record_demos(Cart(), homing, 2, seed=0)).diagnose()


def test_a_plugin_adds_a_check_and_one_that_fails_stops_no_other():
    class Plugin:
        @hookimpl
        def axiom_checks(self):
            return {"broken": lambda run: ["text"], "count": certain(lambda run: Finding("count", f"{len(run)} steps"))}

    registry.plugin_manager().register(plugin := Plugin())
    try:
        model, warned = stepped(Cart(), 1000)
        with pytest.warns(UserWarning, match="'broken' failed .* no sb3_axiom.diagnosis.Finding"):
            assert found(model) == {"count": "1000 steps"} and warned == ["count"]
    finally:
        registry.plugin_manager().unregister(plugin)


def test_a_bandit_has_nothing_to_observe():
    class Arms(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, float(action[0] + self.np_random.normal(0, 0.1)), *rest

    assert not stepped(Arms(Cart("frozen")))[1]


@pytest.mark.parametrize(("forces", "kinds"), [([0, -1, 0], ["idle_action"]), ([0, -1, 1], [])])
def test_two_choices_that_do_the_same_under_noise(forces, kinds):
    rng = np.random.default_rng(0)
    env = gym.wrappers.TransformAction(Cart(), lambda x: rng.normal([forces[x], 0], 0.1), gym.spaces.Discrete(3))
    findings = found(stepped(env)[0])
    assert list(findings) == kinds and all("action 0 and action 2 had the same" in x for x in findings.values())


def test_a_range_is_not_too_wide_if_only_one_of_its_effects_saturates():
    class Valve(gym.Env):
        """A pilot light is full from 3%. Above 25% a flow runs, backwards at first."""

        observation_space, action_space = gym.spaces.Box(-200, 200, (2,)), gym.spaces.Box(0, 100, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(2, np.float32), {}

        def step(self, action):
            light, flow = min(action[0], 3), (action[0] > 25) * (action[0] - 62.5)
            return np.float32([light, flow]), self.np_random.normal(), False, self.np_random.random() < 0.02, {}

    assert "action_range" not in found(stepped(Valve())[0])
