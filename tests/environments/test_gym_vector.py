"""Gymnasium's vector envs train, however they reset, and only true transitions are kept."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from packaging.version import Version
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_axiom import AxiomDQN, AxiomHybrid, AxiomTD3, record_demos, wrap_env
from tests.environments.helpers import SPACE, Counter, assert_counted, assert_exports, trained
from tests.envs import Masked, Random, actions_of, small

LENGTHS = (3, 4)
COUNTERS = [partial(Counter, length) for length in LENGTHS]
KINDS = {
    "next step": lambda makers: SyncVectorEnv(makers),
    "same step": lambda makers: SyncVectorEnv(makers, autoreset_mode="SameStep"),
    "disabled": lambda makers: SyncVectorEnv(makers, autoreset_mode="Disabled"),
    "one array": lambda makers: SyncVectorEnv(makers, copy=False),
    "next step, wrapped": lambda makers: gym.vector.VectorWrapper(SyncVectorEnv(makers)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_true_steps_are_kept(kind):
    model = trained(
        KINDS[kind](COUNTERS),
        info_keys=["time"],
        priority_rules=[lambda priorities, rows: priorities],
        traps={"info": "time"},
    )
    for log in (model.replay_buffer.to_transitions(), record_demos(KINDS[kind](COUNTERS), model, 4)):
        assert_counted(log, LENGTHS)
        np.testing.assert_array_equal(log.infos["time"], log.rewards)
    assert {(episode["l"], episode["r"]) for episode in model.ep_info_buffer} == {(3, 6), (4, 10)}
    assert evaluate_policy(model, model.env, 2, return_episode_rewards=True) == ([6, 10], [3, 4])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shared_memory": False}, {"autoreset_mode": "SameStep"}])
def test_envs_in_other_processes(options, tmp_path):
    model = trained(AsyncVectorEnv(COUNTERS, **options))
    assert_counted(model.replay_buffer.to_transitions(), LENGTHS)
    assert_exports(model, tmp_path, [1, 0])
    model.env.close()


class Plain(Counter):
    def reset(self, *, seed=None, options=None):
        assert options is None
        return super().reset(seed=seed)


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("cls", [SyncVectorEnv, AsyncVectorEnv])
def test_an_ended_env_is_reset_with_no_options(cls, mode):
    env = cls([partial(Plain, length) for length in LENGTHS], autoreset_mode=mode)
    assert_counted(record_demos(env, lambda _: 0, 4), LENGTHS)
    env.close()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gymnasium_s_own_statistics_are_right(mode):
    if mode == "SameStep" and Version(gym.__version__) < Version("1.4"):
        pytest.skip("this release's own wrapper drops the first step of each episode")
    env = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(COUNTERS, autoreset_mode=mode))
    model = small(AxiomDQN, env, learning_starts=0, gradient_steps=0).learn(48)
    assert {(episode["l"], episode["r"]) for episode in model.ep_info_buffer} == {(3, 6), (4, 10)}
    assert set(env.return_queue) == {6, 10}


@pytest.mark.parametrize("kind", KINDS)
def test_nested_observations(kind):
    nested = partial(
        Counter, 4, lambda values: {"a": (1, values)}, spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), SPACE]))
    )
    model = trained(KINDS[kind]([nested] * 2))
    assert_counted(model.replay_buffer.to_transitions(), key="a.1")
    assert model.predict({"a": (1, [2, 0])})[0] in (0, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_need_wrap_env(kind):
    with pytest.raises(ValueError, match=r"has action_masks.*wrappers=\[wrap_env\]"):
        small(AxiomDQN, KINDS[kind]([Masked] * 2))
    trained(KINDS[kind]([lambda: wrap_env(Masked())] * 2))  # The env refuses an illegal action.


@pytest.mark.parametrize("cls", [AxiomTD3, AxiomHybrid])
def test_other_actions_and_a_seed(cls):
    def rewards():
        model = small(cls, SyncVectorEnv([partial(Random, None, actions_of(cls))] * 2)).learn(24)
        return model.replay_buffer.to_transitions().rewards.tolist()

    assert rewards() == rewards()


def test_an_env_that_is_vectorised_itself(tmp_path):
    model = trained(gym.make_vec("CartPole-v1", 3, "vector_entry_point"), 300, n_steps=3)
    log = model.replay_buffer.to_transitions()
    position, speed = log.observations[:, :2].T
    np.testing.assert_allclose(log.next_observations[:, 0], position + 0.02 * speed, atol=1e-6)
    assert log.rewards.all() and 300 - log.terminations.sum() <= len(log) < 300
    assert log.truncations.sum() <= 3  # Episodes are stored whole.
    assert_exports(model, tmp_path, np.zeros(4))
    with pytest.raises(ValueError, match="resets in a step of its own needs our own replay buffer"):
        trained(gym.make_vec("CartPole-v1", 3), replay_buffer_class=ReplayBuffer, per=False)


def test_export_names_the_wrappers_that_it_does_not_hold(tmp_path):
    env = gym.make_vec("CartPole-v1", 2, "sync", wrappers=[gym.wrappers.FlattenObservation])
    model = small(AxiomDQN, gym.wrappers.vector.TransformObservation(env, lambda x: 2 * x))
    with pytest.warns(UserWarning, match="behind TransformObservation, FlattenObservation, which"):
        assert_exports(model, tmp_path, np.zeros(4))
