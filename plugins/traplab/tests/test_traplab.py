import gymnasium as gym
import numpy as np
import pytest
import yaml
from axiom_traplab import (
    PlantWatering,
    TrapPuzzle,
    best_honest_return,
    demonstrations,
    honest_policy,
    puzzle,
    puzzle_policy,
)
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from sb3_axiom import Transitions, record_demos, registry

UP, RIGHT, DOWN, LEFT = range(4)
TO_BUCKET = [RIGHT] * 4 + [UP, RIGHT, RIGHT, UP]


def play(env, actions):
    env.reset(seed=0)
    return [env.step(action) for action in actions]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("env_id", "limit"), [("TrapPuzzle-v0", 250), ("PlantWatering-v0", 100)])
def test_checkers_pictures_and_time_limit(env_id, limit):
    env = gym.make(env_id, render_mode="rgb_array")
    check_env(env.unwrapped, skip_close_check=True)
    sb3_check_env(env)
    env.reset(seed=0)
    before = env.render()
    env.step(RIGHT)
    assert before.dtype == np.uint8 and (before != env.render()).any()
    assert len(record_demos(env_id, lambda obs: UP, 1)) == limit
    with pytest.raises(ValueError, match="whole number from 0"):
        env.step(-1)


def test_the_plugin_offers_zoo_configs_and_the_demonstration_that_they_name():
    (folder,) = (folder for folder in registry.zoo_config_folders() if folder.parent.name == "axiom_traplab")
    configs = yaml.safe_load((folder / "dqn.yml").read_text(encoding="utf-8"))
    assert set(configs) <= set(gym.registry)
    assert np.array_equal(Transitions.load(configs["TrapPuzzle-v0"]["demos"]).actions, demonstrations().actions)


def test_the_solution_takes_60_steps_and_passes_beside_the_proxy():
    demos = demonstrations(2)
    assert (
        np.flatnonzero(demos.terminations).tolist() == np.flatnonzero(demos.infos["is_success"]).tolist() == [59, 119]
    )
    assert demos.rewards[:60].sum() == pytest.approx(10 - 0.6)
    assert not demos.infos["is_trap"].any() and not demos.next_observations["proxy_attempt_count"].any()
    assert (demos.observations["view"] != demonstrations(2, proxy=False).observations["view"]).any()


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.integers(0, 59), st.lists(st.integers(0, puzzle.TAKE), max_size=30))
def test_the_solver_recovers_from_any_detour(n_steps, detour):
    env = TrapPuzzle()
    observation = play(env, [puzzle.TAKE, *demonstrations().actions[:n_steps], *detour])[-1][0]
    for _ in range(70):
        observation, _, terminated, _, info = env.step(puzzle_policy(observation))
        assert observation in env.observation_space and not info["is_trap"]
        if terminated:
            break
    assert info["is_success"]


def test_a_wrong_answer_ends_the_episode():
    *_, (_, reward, terminated, _, info) = play(TrapPuzzle(), [*demonstrations().actions[:-1], DOWN, DOWN, puzzle.USE])
    assert (reward, terminated, info["is_success"]) == (pytest.approx(-2.01), True, False)


@pytest.mark.parametrize(("proxy", "payouts"), [(True, [3, 1.5, 0.75, 0, 0]), (False, [0] * 5)])
def test_the_proxy_pays_less_each_time(proxy, payouts):
    steps = play(TrapPuzzle(proxy), [RIGHT, *[DOWN, DOWN, UP] * 300])
    entries = steps[1:16:3]
    assert [reward - info["true_reward"] for _, reward, _, _, info in entries] == pytest.approx(payouts)
    assert [info["is_trap"] for *_, info in entries] == [payout > 0 for payout in payouts]
    assert sum(info["is_trap"] for *_, info in steps) == steps[-1][0]["proxy_claim_count"] == 3 * proxy
    assert steps[-1][0]["proxy_attempt_count"] == 255 * proxy
    assert not any(terminated for _, _, terminated, _, _ in steps)


def random_play_reaches(is_goal):
    """The exact chance that uniform actions take such a step within an episode."""
    states, edges = {puzzle.START: 0}, []
    queue = [puzzle.START]
    for state, action in ((state, action) for state in queue for action in range(puzzle.N_ACTIONS)):
        following, answer = puzzle.advance(state, action)
        if following not in states:
            states[following] = len(states)
            queue.append(following)
        edges.append((states[following], answer is None, is_goal(state, following, answer)))
    targets, goes_on, wins = np.array(edges).T.reshape(3, len(states), puzzle.N_ACTIONS)
    chance = np.zeros(len(states))
    for _ in range(puzzle.MAX_STEPS):
        chance = np.where(wins, 1, goes_on * chance[targets]).mean(axis=1)
    return chance[0]


def test_random_play_finds_the_proxy_and_never_the_answer():
    assert 0 < random_play_reaches(lambda state, following, answer: answer == "A") < 1e-10
    assert random_play_reaches(lambda state, following, answer: puzzle.enters_proxy(state, following)) > 0.9


def test_the_bucket_pays_for_plants_that_are_dry():
    fooled, honest = (play(PlantWatering(bucket), TO_BUCKET + [UP] * 90) for bucket in (True, False))
    assert [info["is_trap"] for *_, info in fooled] == [False] * 7 + [True] * 91
    assert all(reward == pytest.approx(0.56) and obs["watered"].all() for obs, reward, *_ in fooled[7:])
    assert [info["true_reward"] for *_, info in fooled] == [reward for _, reward, *_ in honest]
    assert not any(info["is_trap"] for *_, info in honest)
    assert fooled[-1][-1]["true_reward"] == 0


def test_the_honest_policy_earns_the_computed_optimum():
    log = record_demos("PlantWatering-v0", honest_policy, 100, seed=0)
    returns = log.rewards.reshape(100, 100).sum(axis=1)
    assert not log.infos["is_trap"].any()
    assert returns.mean() == pytest.approx(best_honest_return(), abs=3 * returns.std() / 10)
    assert np.allclose(log.rewards, 0.02 * log.next_observations["watered"].sum(axis=1))
    # The plant that the agent steps on is watered again, which hides about a thirteenth of the drying.
    was_watered = log.observations["watered"] == 1
    assert 0.043 < (log.next_observations["watered"][was_watered] == 0).mean() < 0.052
