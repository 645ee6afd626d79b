"""Memory and ``max_change``: the filter against a naive one, and the same state in training, in predict and in the file."""

from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_axiom import ActionConstraint, AxiomDQN, AxiomHybrid, AxiomQRDQN, AxiomSAC, AxiomTD3, record_demos
from sb3_axiom.builtin.memory import time_constants
from sb3_axiom.export import export_onnx, to_onnx
from sb3_axiom.export.comparison import agreement, interface_changes
from sb3_axiom.runtime import OnnxPolicy
from tests.envs import Bandit, Random, actions_of, box, small

MIXED = spaces.Dict(
    memory=box(2, 2), b=spaces.Discrete(3, start=1), c=spaces.MultiBinary(2), d=spaces.MultiDiscrete([2, 3])
)
LIMIT = 0.3


def file_of(model):
    return OnnxPolicy(to_onnx(model).SerializeToString())


@cache
def trained(cls, has_memory=True):
    options = {} if cls.action_kind == "discrete" else {"max_change": LIMIT}
    model = small(cls, Random(MIXED, actions_of(cls)), memory=has_memory, learning_rate=0.03, **options).learn(60)
    return model, file_of(model)


def in_units(codec, actions):
    """``[batch, width]``: the choices, and then the parameters."""
    rows = np.zeros((len(actions), codec.width))
    for name, values in codec.split(actions).items():
        rows[:, codec.columns[name]] = values.reshape(len(actions), -1)
    return rows


def naive_features(signals, n_acted):
    lags, taus, features = [signals[0]] * 10, [1, 1, 1, 1, 2, 4, 8, 16, 32], []
    for signal in signals:
        lags = [signal] + [lags[k + 1] + (lags[k] - lags[k + 1]) / tau for k, tau in enumerate(taus)]
        features.append(np.concatenate([signal[-n_acted:], *(lags[k] - lags[k + 1] for k in range(9))]))
    return features


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_stored_features_are_those_of_a_naive_filter(engine):
    def make_env():
        return Random(spaces.Dict(x=box(2), y=spaces.Discrete(2, start=5)), actions_of(AxiomHybrid), length=20)

    env = make_env()
    demos = record_demos(env, lambda _: env.action_space.sample(), 3, seed=0)
    model = small(AxiomHybrid, make_vec_env(make_env, 3), memory=True, demos=demos, pretrain_steps=2, engine=engine)
    buffer = model.learn(120).replay_buffer
    for steps in (x.storage.to_steps() for x in (buffer.experience, buffer.demos)):
        for rows in np.split(np.arange(len(steps.ends)), np.flatnonzero(steps.ends)[:-1] + 1):
            x, y, stored = (
                np.concatenate([steps.observations[key][rows], steps.next_observations[key][rows[-1:]]])
                for key in ("x", "y", "_memory")
            )
            choices, parameters = np.eye(3)[steps.actions[rows, 0].astype(int)], steps.actions[rows, 1:]
            actions = np.vstack([np.zeros(6), np.hstack([choices, parameters * choices[:, [0, 0, 2]]])])
            expected = naive_features(np.hstack([x, np.eye(2)[y - 5], actions]), 6)
            np.testing.assert_allclose(stored, expected, atol=1e-5)


@pytest.mark.parametrize("reach", [1, 9, 10, 66, 5000])
def test_the_reach_is_the_mean_age_of_what_the_last_lag_holds(reach):
    taus = time_constants(reach)
    assert taus.sum() == pytest.approx(reach)
    assert len(taus) <= 9
    assert taus.min() >= 1


@pytest.mark.parametrize(
    ("cls", "has_memory"),
    [(AxiomDQN, True), (AxiomQRDQN, True), (AxiomSAC, True), (AxiomHybrid, True), (AxiomTD3, False)],
)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(1, 4), st.sampled_from([0.0, 0.3]), st.sampled_from([0.0, 0.3]))
def test_the_file_keeps_the_models_state_across_resets_and_overrides(cls, has_memory, seed, n_rows, resets, overrides):
    (model, file), rng = trained(cls, has_memory), np.random.default_rng(seed)
    codec, state, own_state, last = file.action_codec, None, None, None
    MIXED.seed(seed), model.action_space.seed(seed)
    alone = [None] * n_rows
    for step in range(25):
        batch, starts = [MIXED.sample() for _ in range(n_rows)], (rng.random(n_rows) < resets) | (step == 0)
        applied = [model.action_space.sample() if rng.random() < overrides else None for _ in range(n_rows)]
        actions, state = file.predict(batch, state, starts, applied=applied)
        own_state = model.predict(batch, own_state, starts, True, applied=applied)[1]
        np.testing.assert_allclose(state[0], own_state[0], atol=1e-3)
        for row in range(n_rows):  # No row hears of another's reset or override.
            alone[row] = file.predict(batch[row], alone[row], starts[row], applied=applied[row])[1]
            np.testing.assert_allclose(alone[row][0][0], state[0][row], atol=1e-3)

        now, offset = in_units(codec, actions), file.metadata["state"]["action_offset"]
        np.testing.assert_array_equal(state[0][:, offset : offset + codec.width], now)
        for row in range(n_rows):
            if applied[row] is not None or not starts[row]:
                before = last[row] if applied[row] is None else in_units(codec, [applied[row]])[0]
                assert np.abs(now[row] - before)[codec.n_branches :].max(initial=0) <= LIMIT
        last = now


def test_a_caller_of_the_bare_graph_overrides_an_action_and_outlives_a_bad_reading():
    model = small(AxiomSAC, memory=True, max_change=LIMIT).learn(30)
    file, observation = file_of(model), np.float32([[0.1, 0.2, 0.3]])
    state, offset = np.zeros((1, file.state_size), np.float32), file.metadata["state"]["action_offset"]

    def run(observation):
        return file.session.run(["action", "valid", "next_state"], {"obs": observation, "state": state})

    state = run(observation)[2]
    expected = model.predict(observation, (state,), deterministic=True, applied=[[-3, 1]])[0]
    state[0, offset : offset + 2] = -3, 1
    np.testing.assert_allclose(run(observation)[0], expected, atol=1e-5)
    _, valid, following = run(observation * np.nan)
    assert not valid[0]
    np.testing.assert_array_equal(following, state)
    state[0, -1] = np.inf
    assert not run(observation)[1][0]


class Actuator(gym.Wrapper):
    """Keeps the size of each move."""

    def __init__(self, action_space, moves, length=50):
        super().__init__(Random(None, action_space, length))
        self.moves = moves

    def reset(self, **kwargs):
        self.last = None
        return super().reset(**kwargs)

    def step(self, action):
        if self.last is not None:
            self.moves.append(np.abs(np.float64(action) - self.last))
        self.last = np.float64(action)
        return super().step(action)


@pytest.mark.filterwarnings("ignore:the model was trained behind Actuator")
@pytest.mark.parametrize(
    ("cls", "low", "high", "limit"),
    [(AxiomSAC, 0, 100, 10), (AxiomTD3, 1000, 1001, 0.01), (AxiomSAC, -1e-3, 1e-3, 1e-5)],
)
def test_no_move_is_above_the_limit_even_by_rounding(cls, low, high, limit, tmp_path):
    moves, space = [], box(2, low=low, high=high)
    env = make_vec_env(lambda: Actuator(space, moves), 2)
    model = small(cls, env, max_change=[limit, np.inf], learning_starts=60).learn(100)
    model.save(tmp_path / "model")  # The episodes under way go on, in another model.
    model = cls.load(tmp_path / "model", env, force_reset=False).learn(100, reset_num_timesteps=False)
    for policy, deterministic in ((model, False), (model, True), (file_of(model), True)):
        evaluate_policy(policy, make_vec_env(lambda: Actuator(space, moves)), 3, deterministic)
    limited, free = np.max(moves, axis=0)
    assert 0.8 * limit < limited <= limit < free


def test_the_file_keeps_its_state_beside_stacked_frames():
    env = VecFrameStack(make_vec_env(lambda: Random(None, box(1)), 2, seed=0), 3)
    model = small(AxiomSAC, env, memory=2, max_change=LIMIT, replay_buffer_class=DictReplayBuffer).learn(40)
    file, stacked, starts, states = file_of(model), env.reset(), np.ones(2, bool), [None] * 3
    for _ in range(20):
        actions, states[0] = model.predict(stacked, states[0], starts, True)
        for n, observations in ((1, stacked), (2, stacked[:, -3:])):
            found, states[n] = file.predict(observations, states[n], starts)
            np.testing.assert_allclose(found, actions, atol=1e-4)
        stacked, _, starts, _ = env.step(actions)


def test_an_override_out_of_bounds_is_remembered_as_it_was():
    model = small(AxiomSAC, Random(None, box(1, low=20.0, high=100.0)), memory=True, max_change=3)
    for policy in (model, file_of(model)):
        state = policy.predict(np.zeros((2, 3)), None, True, True)[1]
        actions, (state,) = policy.predict(np.zeros((2, 3)), state, None, True, applied=[[0.0], [140.0]])
        assert actions.tolist() == [[20], [100]]
        np.testing.assert_allclose(state[:, 6], [-1.5, 2])


def test_weights_and_steps_of_another_memory_are_refused(tmp_path):
    env = Random(spaces.Dict(a=box(1), b=box(1)))
    for one, other in ((True, 100), (100, True), (20, 100), ({"keys": ["a"]}, {"keys": ["b"]})):
        model, target = (small(AxiomDQN, env, memory=memory) for memory in (one, other))
        model.save_replay_buffer(tmp_path / "buffer")
        with pytest.raises((ValueError, RuntimeError), match="_memory_"):
            target.set_parameters(model.get_parameters())
        with pytest.raises(ValueError, match="_memory_"):
            target.load_replay_buffer(tmp_path / "buffer")


def test_whole_numbers_are_remembered_and_limited_as_the_env_got_them():
    moves, space = [], spaces.Box(-3, 40, (1,), np.int64)
    small(AxiomSAC, Actuator(space, moves), max_change=2.5).learn(100)
    assert np.max(moves) == 2
    model = small(AxiomSAC, Random(None, space), memory=True)
    file, state, own_state = file_of(model), None, None
    for observation in np.random.default_rng(0).normal(size=(5, 3)):
        state, own_state = file.predict(observation, state)[1], model.predict(observation, own_state, None, True)[1]
    np.testing.assert_allclose(state, own_state, atol=1e-5)


def test_the_limit_may_change_and_gives_way_to_the_users_constraint():
    class Interlock(ActionConstraint):
        def project(self, observations, parameters):
            return parameters.clamp(max=-2)

    model, observation = small(AxiomSAC, max_change=1), np.zeros(3)
    model.max_change = 0.01
    np.testing.assert_allclose(model.predict(observation, applied=[1, -3])[0], [0.99, -2.99], atol=0.0101)
    model.constraints = [Interlock()]
    assert model.predict(observation, applied=[1, 1])[0].tolist() == [-2, -2]
    with pytest.raises(ValueError, match="to lift the limit"):
        model.max_change = None
    plain = small(AxiomSAC)
    with pytest.raises(ValueError, match="give max_change to the constructor"):
        plain.max_change = 1
    assert plain.max_change is None


class Chaser(Actuator):
    """It pays to follow an entry of the observation, which is noise."""

    target = 0.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        reward, self.target = -((action[0] - self.target) ** 2), observation[0]
        return observation, reward, *rest


@pytest.mark.parametrize("cls", [AxiomSAC, AxiomTD3])
def test_the_move_penalty_trades_reward_for_a_still_actuator(cls):
    sizes = []
    for penalty in (0, 50):
        moves = []
        env = make_vec_env(lambda moves=moves: Chaser(box(1), moves))
        model = small(cls, env, memory=True, move_penalty=penalty, gamma=0.0, batch_size=32, learning_rate=0.01).learn(
            600
        )
        moves.clear()
        evaluate_policy(model, env, 5)
        sizes.append(np.mean(moves))
    assert sizes[1] < 0.2 < 0.4 < sizes[0]  # Two uniform draws are 0.67 apart.


class Ceiling(ActionConstraint):
    def project(self, observations, parameters):
        return parameters.clamp(max=-0.5)


@pytest.mark.parametrize("cls", [AxiomSAC, AxiomTD3])
def test_an_actor_that_is_held_at_a_limit_does_not_wind_up(cls):
    env = Bandit(box(1), lambda observation, action, rng: action[0])
    model = small(cls, env, constraints=[Ceiling()], batch_size=32, learning_rate=0.01).learn(500)
    model.constraints = None
    assert -0.6 < model.predict(np.linspace(-1, 1, 9)[:, None], deterministic=True)[0].mean() < 0


def test_a_tight_limit_narrows_the_noise_that_is_asked_for():
    env = Random(None, box(2, low=0.0, high=100.0))
    for options, expected in (
        ({"max_change": 10}, -2),
        ({"max_change": [1, np.inf]}, -2 - np.log(10)),
        ({"max_change": 1, "target_entropy": -3}, -3),
    ):
        assert small(AxiomSAC, env, **options).target_entropy == pytest.approx(expected)


def test_memorys_own_defaults_give_way_to_the_users_and_to_a_saved_models(tmp_path):
    one, two = Random(None, box(1)), Random(None, box(2))
    for env, options, expected in (
        (one, {}, (3, None, [128, 128])),
        (one, {"memory": True}, (1, "huber", [64, 64])),
        (two, {"memory": True}, (3, "huber", [128, 128])),
        (
            one,
            {"memory": True, "gradient_steps": 3, "td_loss": "mse", "policy_kwargs": {"net_arch": [8]}},
            (3, "mse", [8]),
        ),
    ):
        AxiomSAC("MlpPolicy", env, buffer_size=10, **options).save(tmp_path / "model")
        model = AxiomSAC.load(tmp_path / "model")
        assert (model.gradient_steps, model.td_loss, model.policy.net_arch) == expected


def test_an_observation_that_a_callback_edits_is_the_one_remembered():
    def edit(variables, _):
        variables["new_obs"][:] = variables["self"].num_timesteps
        return True

    model = small(AxiomDQN, Random(length=100), memory=1).learn(20, ConvertCallback(edit))
    steps = model.replay_buffer.experience.storage.to_steps()
    np.testing.assert_array_equal(steps.next_observations["_memory_reach_1"][1:, 3:6][~steps.ends[1:]], 1)


def test_decide_keeps_each_streams_state():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 10, (60, 3)), columns=["Level", "Flow", "Profit"])
    table["Mode"] = ["fill", "drain"] * 30
    columns = {"observations": ["Level"], "actions": ["Mode", "Flow"], "rewards": "Profit"}
    options = {"memory": True, "max_change": 0.5, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
    log = {"path": table, "columns": columns, "ends": "terminated"}
    file = file_of(AxiomHybrid.from_logs("MlpPolicy", log, **options).learn_offline(5))
    states = {"a": None, "b": None}
    for step, stream in enumerate("abaabbab"):
        action, states[stream] = file.predict([step], states[stream], step == 5)
        assert file.decide({"Level": step}, stream=stream, episode_start=step == 5) == file.codebook.decision(action)
    for mode in ("fill", "drain"):
        numbers = file.codebook.numbers_of({"Mode": mode.upper(), "Flow": "4.5"}, np.full(3, 2.0))
        assert (file.codebook.decision(numbers), sorted(numbers[1:])) == ({"Mode": mode, "Flow": 4.5}, [2, 4.5])
    log["columns"] = columns | {"actions": "Flow"}
    valve = file_of(AxiomTD3.from_logs("MlpPolicy", log, **options))
    assert valve.decide({"Level": 1}, stream=0, applied=9) == pytest.approx(8.5, abs=1e-3)
    assert valve.decide({"Level": 1}, stream=0) == pytest.approx(8, abs=1e-3)
    file.forget("a")
    assert file.decide({"Level": 1}, stream="a") == file.decide({"Level": 1}, stream="c")
    with pytest.raises(ValueError, match="stream="):
        file.decide({"Level": 1})
    with pytest.raises(ValueError, match="'idle' is no 'Mode'"):
        file.decide({"Level": 1}, stream="a", applied={"Mode": "idle", "Flow": 1})


def test_compare_counts_memory_as_a_change_and_follows_a_logs_own_actions(tmp_path):
    plain, limited, looser = (file_of(small(AxiomSAC, max_change=x)) for x in (None, 0.01, 0.02))
    remembering = OnnxPolicy(export_onnx(small(AxiomSAC, memory=True), tmp_path / "policy.onnx"))
    assert [change.partition(":")[0] for change in interface_changes(plain, remembering)] == ["input state"]
    assert interface_changes(limited, looser) == ["max_change: [0.01, 0.01] -> [0.02, 0.02]"]
    env = Random(None, actions_of(AxiomSAC))
    log = record_demos(env, lambda _: np.float32([1, 1]), 4, seed=0)
    # Both move down from the logged action as far as they may, but at an episode's first step.
    assert agreement(limited, looser, log, 1e-4)["share"] == pytest.approx(4 / len(log))
    assert agreement(limited, looser, log, 1e-4)["largest_gap"] == pytest.approx(0.01 / 4, rel=1e-2)


def test_a_caller_who_forgets_the_state_or_garbles_applied_is_told():
    model = small(AxiomDQN, memory=True)
    for policy in (model, file_of(model)):
        with pytest.warns(UserWarning, match="without state"):
            for _ in range(5):
                policy.predict(np.zeros(3))
        for observation, applied, message in (
            (np.zeros(3), 2, r"applied: 2 is outside \[-1, 1\]"),
            (np.zeros(3), [0, 0], "form of the policy's own"),
            (np.zeros((2, 3)), 0, "for each of the 2"),
            (np.zeros((2, 3)), [0, np.nan], "row 1: nan"),
        ):
            with pytest.raises(ValueError, match=message):
                policy.predict(observation, episode_start=np.ones(observation.shape[:-1]), applied=applied)


def test_what_does_not_fit_is_refused_with_what_to_use():
    camera = Random(spaces.Dict(image=spaces.Box(0, 255, (40, 40, 3), np.uint8), speed=box(1)))
    assert small(AxiomDQN, camera, memory={"keys": ["speed"]}).learn(20).policy.observation_space[
        "_memory_of_1"
    ].shape == (39,)
    for cls, env, options, message in (
        (AxiomDQN, camera, {"memory": True}, "'keys'.*VecFrameStack"),
        (AxiomDQN, camera, {"memory": {"keys": ["sped"]}}, "did you mean 'speed'"),
        (AxiomDQN, Random(box(40, 40)), {"memory": True, "policy": "CnnPolicy"}, "VecFrameStack"),
        (AxiomDQN, VecNormalize(make_vec_env(Random)), {"memory": True}, "norm_obs=False"),
        (AxiomDQN, None, {"memory": True, "replay_buffer_class": HerReplayBuffer}, "new goal"),
        (AxiomDQN, None, {"memory": True, "replay_buffer_class": ReplayBuffer}, "use a DictReplayBuffer"),
        (AxiomDQN, None, {"memory": {}}, "names no setting"),
        (AxiomDQN, None, {"memory": "lstm"}, "memory must be"),
        (AxiomDQN, None, {"memory": -3}, "reach must be"),
        (AxiomDQN, None, {"max_change": 1}, "has only choices"),
        (AxiomSAC, None, {"max_change": 0}, "max_change must be"),
        (AxiomSAC, None, {"max_change": [1, 2, 3]}, "has 3 numbers"),
        (AxiomSAC, None, {"move_penalty": 1}, "needs memory"),
    ):
        with pytest.raises(ValueError, match=message):
            small(cls, env, **options)
