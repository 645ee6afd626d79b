import re

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_axiom import hookimpl, registry
from sb3_axiom.data import Transitions
from sb3_axiom.spaces.description import flatten
from tests.data.helpers import as_lists, encode

VECTOR, TORQUE = spaces.Box(-10, 10, (2,)), spaces.Box(-2, 2, (1,))
HYBRID = spaces.Tuple(
    [
        spaces.Discrete(3, start=1),
        spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.Box(0, 4, (2,)), spaces.Box(0, 1, (0,))]),
    ]
)


def arrays(**changes):
    states = np.arange(8.0).reshape(4, 2)
    fields = {"observations": states[:3], "actions": [-2, 0, 1], "rewards": [1, 2, 3], "next_observations": states[1:]}
    return {**fields, **changes}


def test_steps_have_the_spaces_own_form_and_scaled_actions():
    steps = encode(Transitions.from_arrays(**arrays(infos={"is_trap": [0, 1, 0]})), VECTOR, TORQUE)
    assert steps.actions.tolist() == [[-1], [0], [0.5]]
    assert steps.observations["obs"].dtype == steps.rewards.dtype == np.float32
    assert steps.ends.tolist() == [False, False, True]
    assert not steps.terminated.any()
    assert steps.infos["is_trap"].tolist() == [0, 1, 0]


def test_a_row_that_does_not_go_on_ends_an_episode():
    steps = encode(Transitions.from_arrays(**arrays(observations=[[0, 1], [2, 9], [4, 5]])), VECTOR, TORQUE)
    assert steps.ends.tolist() == [True, False, True]


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=5), st.booleans())
def test_no_step_joins_two_episodes(episodes, with_last):
    episodes = [(2, False), *episodes]
    observations, terminations, truncations, expected = [], [], [], []
    for index, (length, terminates) in enumerate(episodes):
        states = [100 * index + t for t in range(length + 1)]
        observations += states if with_last else states[:-1]
        terminations += [False] * (length - 1) + [terminates]
        truncations += [False] * (length - 1) + [not terminates]
        own = [[states[t], states[t + 1], False, False] for t in range(length)]
        own[-1][2] = terminates
        if not with_last:
            own = [*own[:-1], [states[-2], states[-2], True, False]] if terminates else own[:-1]
        if own:
            own[-1][3] = not terminates
        expected += own
    zeros = np.zeros(len(terminations))
    log = Transitions.from_arrays(observations, zeros, zeros, None, terminations, truncations)
    found = zip(log.observations, log.next_observations, log.terminations, log.truncations, strict=True)
    assert [list(row) for row in found] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [0, 2.4, 0]}, "demos: actions[1] = 2.4 at [0] is outside [-2, 2]; are they in the environment's"),
        ({"actions": [0, 0, None]}, "actions[2] = nan"),
        ({"actions": np.zeros((3, 2))}, "each row of actions has shape (2,); the space's is (1,)"),
        ({"actions": ["a", "b", "c"]}, "actions must hold numbers"),
        ({"rewards": [0, np.inf, 0]}, "rewards[1] is not a finite"),
        ({"rewards": [0, 0]}, "rewards has 2 rows"),
        ({"rewards": np.zeros((3, 2))}, "rewards has shape (3, 2)"),
        ({"observations": [[0, 1], [2, 3], [4]]}, "observations[2] has shape (1,)"),
        ({"observations": [{"a": 1}, {"b": 1}, {"a": 1}]}, "observations[1] has no part 'a'"),
        ({"observations": {"x": [0, 0, 0], "y": [0, 0, 0]}}, "has the keys ['x', 'y'], and the space is one array"),
        ({"next_observations": [[0, 1], [2, 1e39], [4, 5]]}, "next_observations[1] = 1e+39 at [1] is not a finite"),
        ({"terminations": [0, 0.5, 1]}, "terminations[1] = 0.5"),
        ({"infos": {"cost": [0, np.nan, 0]}}, "infos/cost[1] is NaN"),
        ({"next_observations": None, "observations": np.zeros((5, 2))}, "expected 3, or 4"),
        ({"next_observations": None, "truncations": [1, 1, 1]}, "no step has a next observation"),
        ({"observations": [], "actions": [], "rewards": [], "next_observations": []}, "the log is empty"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        encode(Transitions.from_arrays(**arrays(**changes)), VECTOR, TORQUE)


def test_an_error_names_the_users_row_after_others_were_dropped():
    log = Transitions.from_arrays(np.zeros((5, 2)), [0, 0, 0, 9, 0], np.zeros(5), truncations=[0, 1, 0, 0, 0])
    with pytest.raises(ValueError, match=r"actions\[3\] = 9"):
        encode(log, VECTOR, TORQUE)


def test_discrete_values_are_held_to_their_range():
    choice = spaces.Discrete(3, start=-1)
    log = Transitions.from_arrays([[-1.0], [0], [1]], [[1], [-1]], [0, 0])
    steps = encode(log, choice, choice)
    assert steps.actions.tolist() == [[2], [0]]
    assert steps.observations["obs"].tolist() == [-1, 0] and steps.observations["obs"].dtype == np.int64
    for actions, message in (([0, 2], r"\[1\] = 2 is outside \[-1, 1\]"), ([0.5, 0], "not a whole number")):
        log.actions = actions
        with pytest.raises(ValueError, match=message):
            encode(log, choice, choice)


def test_a_value_never_wraps_round_in_the_spaces_dtype():
    with pytest.raises(ValueError, match=r"observations\[1\].*uint8"):
        encode(Transitions.from_arrays([1, 300, 2], [0, 0], [0, 0]), spaces.Box(0, 255, (1,), np.uint8), TORQUE)


def test_an_image_may_have_its_channels_on_the_other_side():
    images = np.random.default_rng(0).integers(256, size=(3, 5, 4, 3), dtype=np.uint8)
    steps = encode(Transitions.from_arrays(images, [0, 0], [0, 0]), spaces.Box(0, 255, (3, 5, 4), np.uint8), TORQUE)
    assert np.array_equal(steps.next_observations["obs"], images[1:].transpose(0, 3, 1, 2))


def test_nested_observations_come_as_rows_or_as_batches():
    space = flatten(spaces.Dict({"arm": spaces.Tuple([VECTOR, spaces.Discrete(4)]), "on": spaces.Discrete(2)}))
    rows = [{"on": t % 2, "arm": (np.full(2, t), t)} for t in range(3)]
    batch = {"arm": (np.arange(3).repeat(2).reshape(3, 2), np.arange(3)), "on": [0, 1, 0]}
    by_row, by_batch = (Transitions.from_arrays(observations, [0, 0], [0, 0]) for observations in (rows, batch))
    assert as_lists(by_row) == as_lists(by_batch)
    assert encode(by_row, space, TORQUE).next_observations["arm.1"].tolist() == [1, 2]
    del by_row.observations["on"]
    with pytest.raises(ValueError, match="observations has no 'on'"):
        encode(by_row, space, TORQUE)


@pytest.mark.parametrize(
    "actions",
    [
        [(1, ([10], None, [])), (2, ([-99], [1, 4], [])), (3, ([np.nan], [np.inf, 0], []))],
        {"0": [1, 2, 3], "1.0": [10, None, None], "1.1": [None, [1, 4], None]},
        np.array([[1, 10, np.nan, np.nan], [2, 77, 1, 4], [3, 0, 0, 0]]),
    ],
)
def test_parameters_of_choices_not_taken_may_be_anything(actions):
    steps = encode(Transitions.from_arrays(**arrays(actions=actions)), VECTOR, HYBRID)
    assert steps.actions.tolist() == [[0, 1, 0, 0], [1, 0, -0.5, 1], [2, 0, 0, 0]]


def test_parameters_of_the_choice_taken_are_checked():
    log = Transitions.from_arrays(**arrays(actions={"0": [3, 1, 3], "1.0": [1, None, 1]}))
    with pytest.raises(ValueError, match=r"actions/1.0\[1\] = nan"):
        encode(log, VECTOR, HYBRID)


def test_masks():
    action_space, space = spaces.MultiDiscrete([2, 2], start=[0, 5]), flatten(VECTOR, 4)
    observations = {"obs": np.zeros((3, 2)), "action_mask": [[1, 0, 1, 1], [1, 1, 0, 1], [0, 0, 0, 0]]}

    def steps(actions, observations=observations, terminations=(0, 1)):
        return encode(Transitions.from_arrays(observations, actions, [0, 0], None, terminations), space, action_space)

    assert steps([[0, 5], [1, 6]]).actions.tolist() == [[0, 0], [1, 1]]
    with pytest.raises(ValueError, match=r"actions\[1\] = 5 in branch 1 is forbidden"):
        steps([[0, 5], [1, 5]])
    with pytest.raises(ValueError, match=r"next_observations/action_mask\[1\] leaves no legal action"):
        steps([[0, 5], [1, 6]], terminations=(0, 0))
    with pytest.raises(ValueError, match="has no 'action_mask'"):
        steps([[0, 5], [1, 6]], np.zeros((3, 2)))


def test_a_plugins_loader_is_asked_first_and_gets_the_options():
    log = Transitions.from_arrays(**arrays())

    class Plugin:
        @hookimpl
        def axiom_load_transitions(self, source):
            return log if source in ("plant.csv", {"path": "plant.db", "table": "steps"}) else None

    plugin = Plugin()
    registry.plugin_manager().register(plugin)
    try:
        assert Transitions.load({"path": "plant.csv"}) is log
        assert Transitions.load("plant.db", table="steps") is log
        with pytest.raises(FileNotFoundError, match=r"other\.csv"):
            Transitions.load("other.csv")
    finally:
        registry.plugin_manager().unregister(plugin)


def test_sources_that_are_no_file():
    log = Transitions.from_arrays(**arrays())

    class Buffer:
        def to_transitions(self):
            return log

    assert Transitions.load(log) is Transitions.load(Buffer()) is log
    assert as_lists(Transitions.load(arrays(dones=[0, 0, 0]))) == as_lists(log)
    with pytest.raises(TypeError, match="takes no argument 'order'"):
        Transitions.load(log, order="time")
    with pytest.raises(ValueError, match="no loader reads a set"):
        Transitions.load({1})
