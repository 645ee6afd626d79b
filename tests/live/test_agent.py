"""``act`` and ``observe``, with the learner in the same process."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import AxiomDDPG, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3, RewardTerm, Transitions
from tests.envs import Masked, Random, actions_of, box, small, weights
from tests.live.helpers import NUMBER, count, episodes, stored, tiny

MASKED = spaces.Dict({"obs": NUMBER, "action_mask": spaces.MultiBinary(3)})
AS_UNDER_LEARN = {
    AxiomDQN: lambda: {"memory": True, "traps": {"info": "is_trap"}, "trap_aware": True, "trap_penalty": 1.0},
    AxiomQRDQN: lambda: {"budget": {"costs": [[0, 1, 2], [0, 1]], "limit": 3}, "train_freq": (1, "episode")},
    AxiomTD3: lambda: {"max_change": 2.0, "action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))},
    AxiomDDPG: lambda: {"reward_terms": [{"limit": {"key": "cost", "limit": 2}}], "gradient_steps": -1},
    AxiomSAC: lambda: {"use_sde": True, "sde_sample_freq": 2, "train_freq": 3},
    AxiomHybrid: dict,
}


@pytest.mark.parametrize("cls", AS_UNDER_LEARN)
def test_it_learns_the_very_weights_that_learn_does(cls):
    def make():
        env = (Masked if cls in (AxiomDQN, AxiomHybrid) else Random)(action_space=actions_of(cls))
        return env, small(cls, env, **AS_UNDER_LEARN[cls]())

    expected = make()[1].learn(60)
    n_steps = expected.num_timesteps  # It finishes its rollout.
    env, model = make()
    masks = getattr(env, "action_masks", lambda: None)
    obs, _ = env.reset(seed=0)
    with model.live(background=False, steps=60) as agent:
        for t in range(n_steps):
            obs, reward, terminated, truncated, info = env.step(agent.act(obs, action_masks=masks()))
            if terminated or truncated or t % 2 or t == n_steps - 1:
                agent.observe(reward, obs, terminated, truncated, info, action_masks=masks())
            else:  # The next act() completes it.
                agent.observe(reward, obs if t % 4 else None, info=info)
            obs = env.reset()[0] if terminated or truncated else obs
    assert model._n_updates == expected._n_updates > 0
    np.testing.assert_array_equal(weights(model), weights(expected))
    assert [x["l"] for x in model.ep_info_buffer] == [x["l"] for x in expected.ep_info_buffer]
    assert model.learn(5, reset_num_timesteps=False).num_timesteps >= n_steps + 5


def test_it_chooses_from_a_set():
    model = tiny(observations=spaces.Sequence(NUMBER, stack=True), choose_from="obs")
    with model.live(background=False) as agent:
        with pytest.raises(ValueError, match="4 rows"):
            agent.act(np.ones((4, 1)))
        assert agent.act(np.ones((2, 1))) in (0, 1)
        with pytest.raises(ValueError, match="not among the legal actions"):
            agent.observe(0, applied=2)
        agent.observe(0, applied=1)
        assert agent.act(np.ones((0, 1))) == -1
        agent.observe(1, np.ones((3, 1)), truncated=True)
    assert (episodes(model), stored(model).actions.tolist()) == ([[0, 1]], [[1], [-1]])


def test_streams_from_several_threads_are_stored_as_their_own_logs_are():
    model, from_logs, actions = tiny(memory=True), tiny(memory=True), {}

    def play(start):
        actions[start] = count(agent, start, start + 30, stream=("machine", start))

    with model.live(background=False) as agent:
        threads = [threading.Thread(target=play, args=[start]) for start in (0, 100, 200)]
        for call in ("start", "join"):
            for thread in threads:
                getattr(thread, call)()
        for t in range(3):  # And for certain in turn, with rewards that come late.
            for start in (300, 400):
                actions.setdefault(start, []).append(agent.act([start + t], start))
            for start in (400, 300):
                agent.observe(start + t, [start + t + 1], stream=start)
    for start, taken in actions.items():
        times = start + np.arange(len(taken) + 1.0)
        from_logs.add_transitions(Transitions.from_arrays(times[:, None], taken, times[:-1]))
    assert sorted(episodes(model)) == sorted(episodes(from_logs))
    ours, theirs = stored(model), stored(from_logs)
    for key, values in ours.next_observations.items():
        expected = theirs.next_observations[key][theirs.rewards.argsort()]
        np.testing.assert_allclose(values[ours.rewards.argsort()], expected, atol=1e-4)


def test_an_override_is_stored_and_remembered_and_a_demonstration_is_kept():
    model = tiny(AxiomSAC, actions=box(1, low=0.0, high=100.0), max_change=5, buffer_size=10)
    with model.live(background=False) as agent:
        count(agent, 0, 1, applied=[75.0])
        count(agent, 1, 4, applied=[73.0], demo=True)
        assert 68 <= agent.act([4])[0] <= 78
        with pytest.raises(ValueError, match="the demonstration breaks the constraint MaxChange"):
            agent.observe(4, [5], applied=[10.0], demo=True)
        agent.observe(4, [5], applied=10)
        assert model.replay_buffer.to_transitions().actions.ravel() == pytest.approx([75, 10])
        assert episodes(model) == [[0], [4]]
        assert 5 <= count(agent, 5, 40)[0][0] <= 15
    assert model.replay_buffer.to_transitions(demos=True).actions.ravel() == pytest.approx([73] * 3)
    assert episodes(model, demos=True) == [[1, 2, 3]]
    assert model.imitates


def test_imitation_fades_once_the_agent_does_better():
    model = tiny()
    with model.live(background=False) as agent:
        count(agent, 0, 5, demo=True)
        count(agent, 5, 400)
    assert model._axiom.imitation.weight < 0.95


@pytest.mark.parametrize(
    ("told", "message"),
    [
        ({"reward": np.nan}, "reward must be one finite number"),
        ({"reward": [1, 2]}, "reward must be one finite number"),
        ({"reward": "1"}, "reward must be one finite number"),
        ({"next_obs": [np.inf]}, "next_obs: .* not a finite"),
        ({"next_obs": [1, 2]}, r"next_obs: .* has shape \(2,\)"),
        ({"next_obs": [[1]]}, "one observation at a time"),
        ({"next_obs": None, "truncated": True}, "a truncated step needs next_obs"),
        ({"action_masks": [0, 0, 0]}, "no action is legal"),
        ({"applied": 3}, r"not in the action space: 3 is outside \[0, 2\]"),
        ({"applied": 0.5}, "not a whole number"),
        ({"applied": [0, 1]}, "must have the form of what act"),
        ({"applied": 2}, "not among the legal actions"),
        ({"terminated": {"cost": 1}}, "terminated must be True or False"),
        ({"info": {}}, r"limits reads info\['cost'\]"),
        ({"info": {"cost": np.nan}, "terminated": True}, "must be one finite number"),
        ({"stream": "other"}, "no action to go with on the stream 'other'"),
    ],
)
def test_a_fault_is_an_error_that_stores_nothing(told, message):
    model, sound = tiny(observations=MASKED, limits={"cost": 1}), {"reward": 1, "next_obs": [1], "info": {"cost": 2}}
    with model.live(background=False) as agent:
        agent.act([0], action_masks=[1, 1, 0])
        with pytest.raises(ValueError, match=message):
            agent.observe(**sound | told)
        with pytest.raises(ValueError, match="twice in a row"):
            agent.act([0], action_masks=[1, 1, 0])
        assert model.num_timesteps == model.replay_buffer.n_transitions == 0
        agent.observe(**sound)
        with pytest.raises(ValueError, match=r"obs: .* not a finite"):
            agent.act([np.nan], action_masks=[1, 1, 0])
        assert agent.act([1], action_masks=[0, 0, 1]) == 2
    assert stored(model).next_observations["action_mask"].tolist() == [[0, 0, 1]]
    assert model.replay_buffer.reward_terms[0].state.n_measured == 1
    with pytest.raises(ValueError, match="closed"):
        agent.act([0], action_masks=[1, 1, 0])


def test_the_oldest_stream_makes_way_and_leaves_nothing_to_the_next():
    class Totals(RewardTerm):
        def __call__(self, obs, action, reward, next_obs, info):
            return float(next_obs[0] - obs[0])

        def on_step(self, amount, total, done):
            totals.append(total)

    model, totals = tiny(reward_terms=[Totals()]), []
    with model.live(background=False, max_streams=2) as agent:
        count(agent, 0, 2, stream="a")
        agent.act([0], "b")
        count(agent, 2, 3, stream="c")  # It begins where "a" led, in that one's lane.
        agent.act([0], "d")
        with pytest.warns(RuntimeWarning, match="max_streams=2"), pytest.raises(ValueError, match="max_streams=2"):
            agent.observe(0, stream="b")
        agent.forget("d")
        count(agent, 7, 8, stream="d")
    assert episodes(model) == [[0, 1], [2], [7]]
    assert totals == [1, 2, 1, 1]


def test_steps_that_never_learn_where_they_led_are_told_of():
    with pytest.warns(RuntimeWarning, match="3 steps were not stored"), tiny().live(background=False) as agent:
        for customer in range(3):
            agent.act([0], customer)
            agent.observe(1, stream=customer)


def test_the_logger_reports_a_plant_that_never_ends(tmp_path):
    model = tiny()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    with model.live(background=False) as agent:
        count(agent, 0, 1200)
    log = pd.read_csv(tmp_path / "progress.csv")
    assert log["time/total_timesteps"].tolist() == [1000, 1200]
    assert log["rollout/step_rew_mean"].iloc[-1] == np.arange(1000, 1200).mean()


def test_a_second_block_goes_on_with_the_schedules():
    model = tiny(exploration_fraction=1.0, exploration_final_eps=0.0)
    for start in (0, 25):
        with model.live(background=False, steps=100) as agent:
            count(agent, start, start + 25)
    assert (model.num_timesteps, model.exploration_rate) == (50, 0.5)


@pytest.mark.parametrize("source", ["log", "demos", "env"])
def test_a_model_that_has_learned_takes_no_random_warm_up(source):
    log = Transitions.from_arrays(np.zeros((21, 1)), [1] * 20, np.ones(20))
    options = {"exploration_final_eps": 0.0, "learning_starts": 20}
    if source == "demos":
        model = tiny(demos=log, pretrain_steps=100, exploration_initial_eps=0.0, learning_rate=0.01, **options)
    elif source == "log":
        model = tiny(**options)
        model.add_transitions(log)
        model.learn_offline(5)
    else:
        model = small(AxiomDQN, Random(NUMBER), **options).learn(30)
    with model.live(background=False) as agent:
        greedy = 1 if source == "demos" else model.predict([0], deterministic=True)[0]
        for _ in range(15):
            assert agent.act([0]) == greedy
            agent.observe(0, [0])


@pytest.mark.parametrize("fault", ["loss", "weights"])
def test_a_bad_update_never_reaches_the_acting_policy(fault):
    class Faulty(AxiomTD3):
        def train(self, gradient_steps, batch_size=None):
            self.poison.fill_(np.nan if fault == "loss" and self.num_timesteps == 20 else 1)
            super().train(gradient_steps, batch_size)
            if fault == "weights" and self.num_timesteps == 20:
                next(self.actor.parameters()).data.fill_(np.inf)

        def compute_target(self, batch):
            return super().compute_target(batch) * self.poison

    model = tiny(Faulty, actions=box(1), learning_starts=10, engine="torch", gradient_steps=1)
    model.poison = th.ones(())
    with pytest.warns(RuntimeWarning, match="acting goes on"), model.live(background=False) as agent:
        assert np.isfinite(count(agent, 0, 30)).all()
    assert np.isfinite(weights(model)).all()
    assert len(agent.problems) == 1
    assert model._n_updates == 20 - (fault == "loss")


def test_nothing_is_recorded_in_the_loop_though_the_rewards_scale_changes(monkeypatch):
    model = tiny(budget={"costs": [0, 1, 2], "limit": 1}, memory=True, learning_starts=3, gradient_steps=0)
    with model.live(background=False) as agent:
        monkeypatch.delattr("sb3_axiom.engines.capturing.CapturingEngine._record")
        for start in (0, 20):
            assert max(count(agent, start, start + 20)) == 1
            model.policy.reward_scale.factor *= 8


def test_what_would_be_passed_over_is_refused():
    class Own(AxiomDQN):
        def _store_transition(self, *arguments):
            raise AssertionError

    for model, message in [
        (tiny(keep_best=True), "keep_best"),
        (tiny(Own), "own _store_transition"),
        (small(AxiomDQN, replay_buffer_class=ReplayBuffer), "needs our own replay buffer"),
        (small(AxiomDQN, VecNormalize(make_vec_env(Random))), "VecNormalize"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.live(background=False)
    model = small(AxiomDQN)
    with model.live(background=False) as agent:
        for call in (model.live, model.learn, lambda: model.pretrain(1), lambda: model.add_transitions(None)):
            with pytest.raises(ValueError, match="while the model is live"):
                call()
        with pytest.raises(ValueError, match="has no place for"):
            agent.act([0, 0, 0], action_masks=[1, 1, 1])


def test_a_model_from_a_table_takes_its_rows_and_a_dropped_agent_closes():
    table = pd.DataFrame(
        {"Stock": 1e9 + np.arange(40.0), "Weather": ["sun", "rain"] * 20, "Order": "few", "Profit": 1.0}
    )
    table.loc[::3, "Order"] = "many"
    columns = {"observations": ["Stock", "Weather"], "actions": "Order", "rewards": "Profit"}
    model = AxiomDQN.from_logs("MlpPolicy", Transitions.load(table, columns=columns, one_step=True), support=None)
    agent = model.live(background=False)
    assert model.codebook.decision(agent.act(table.iloc[7])) in ("few", "many")
    agent.observe(2.0, terminated=True)
    del agent
    model.live(background=False).close()
    seen = stored(model).observations["obs"]
    np.testing.assert_array_equal(seen[-1], seen[7])
