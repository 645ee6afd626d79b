"""Joining logs, and taking steps and episodes from them."""

import re
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_axiom import AxiomDQN, record_demos
from sb3_axiom.data import LogWarning, Transitions, prepare
from sb3_axiom.offline.logs import _with_options
from tests.data.helpers import as_lists, encode

SPACES = spaces.Box(0, 100, (1,)), spaces.Discrete(2)
#: For each episode, its length and how it ends.
PLANS = st.lists(
    st.tuples(st.integers(1, 4), st.sampled_from(["terminated", "truncated", "break"])), min_size=1, max_size=4
)


def planned(plan, first=0):
    """A log whose rewards number its steps, and those numbers by episode.

    Nearly every observation is 0, so that nothing but the flags keeps two episodes apart.
    """
    ends = [end * (step == length - 1) for length, end in plan for step in range(length)]
    numbers = np.arange(first, first + len(ends))
    following = [[float(end == "break")] for end in ends[:-1]] + [[0.0]]
    flags = [[end == kind for end in ends] for kind in ("terminated", "truncated")]
    log = Transitions(np.zeros((len(ends), 1)), numbers % 2, numbers, following, *flags, {"number": numbers})
    return log, [part.tolist() for part in np.split(numbers, np.cumsum([length for length, _ in plan])[:-1])]


def as_stored(log):
    """The rewards by episode, as the replay buffer links them."""
    steps = encode(log, *SPACES)
    return [part.tolist() for part in np.split(steps.rewards, np.flatnonzero(steps.ends)[:-1] + 1)]


@given(st.lists(PLANS, min_size=1, max_size=4))
def test_joining_keeps_every_episode_apart(plans):
    logs, episodes = zip(*(planned(plan, 100 * at) for at, plan in enumerate(plans)), strict=True)
    before = [as_lists(log) for log in logs]
    joined = sum(logs)
    assert as_stored(joined) == [episode for own in episodes for episode in own]
    assert as_lists(Transitions.load(logs)) == as_lists(joined)
    assert joined.terminations.tolist() == [flag for log in logs for flag in log.terminations]
    assert sum(joined.account.ends.values()) == len(joined.episodes)
    assert [as_lists(log) for log in logs] == before


@given(PLANS, st.data())
def test_a_chosen_step_goes_on_only_into_its_own_successor(plan, data):
    log, episodes = planned(plan)
    size, before = len(log), as_lists(log)
    positions = st.lists(st.integers(-size, size - 1), max_size=12)
    index = data.draw(st.slices(size) | positions | st.lists(st.booleans(), min_size=size, max_size=size))
    if not (rows := np.arange(size)[index].tolist()):
        with pytest.raises(ValueError, match="chooses none"):
            log[index]
        return
    expected = []
    for row in rows:
        if expected and expected[-1][-1] == row - 1 and all(row != episode[0] for episode in episodes):
            expected[-1].append(row)
        else:
            expected.append([row])
    part = log[index]
    assert as_stored(part) == expected
    assert part.infos["number"].tolist() == rows and part.terminations.tolist() == log.terminations[rows].tolist()
    assert as_lists(log) == before == as_lists(log[:])


@given(PLANS, st.data())
def test_episodes_are_counted_walked_and_chosen(plan, data):
    log, expected = planned(plan)
    episodes = log.episodes
    assert [episode.rewards.tolist() for episode in episodes] == expected
    assert episodes.returns.tolist() == [*map(sum, expected)] and episodes.lengths.tolist() == [*map(len, expected)]
    chosen = data.draw(st.lists(st.integers(-len(plan), len(plan) - 1), min_size=1, max_size=6))
    assert as_stored(episodes[chosen]) == [expected[at] for at in chosen]
    least = sum(expected[chosen[0]])
    assert as_stored(episodes[episodes.returns >= least]) == [x for x in expected if sum(x) >= least]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (2, IndexError, "there is no episode 2: the log has 2"),
        ([True] * 5, IndexError, "the mask has shape (5,), and the log has 2 episodes"),
        ([False, False], ValueError, "none of the log's 2 episodes"),
        ("rewards", TypeError, "not 'rewards'"),
        ((0, 1), TypeError, "not (0, 1)"),
    ],
)
def test_a_wrong_index_is_explained(index, error, message):
    with pytest.raises(error, match=re.escape(message)):
        planned([(2, "terminated"), (3, "truncated")])[0].episodes[index]


def steps(**changes):
    fields = {"observations": np.zeros((3, 2)), "actions": [0, 1], "rewards": [1, 2], "terminations": [0, 1]}
    return Transitions.from_arrays(**fields | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((3, 5))}, "a row of observations has shape (2,) in one, and (5,) in the other"),
        (
            {"observations": {"x": np.zeros((3, 2))}},
            "observations has one array in one, and the keys ['x'] in the other",
        ),
        ({"actions": [[0.5], [1.0]]}, "actions holds integers in one, and fractions in the other"),
    ],
)
def test_a_recording_that_does_not_fit_is_named(tmp_path, changes, message):
    steps(**changes).save(path := tmp_path / "odd.npz")
    with pytest.raises(ValueError, match=re.escape(f"cannot join recording 0 and {path}: {message}")):
        Transitions.load([steps(), steps(), path])


def test_prepared_recordings_are_measured_afresh():
    low, high = (prepare(steps(observations=np.full((3, 2), x))).log for x in (1.0, 9.0))
    assert [(x.low, x.high) for x in (low + high).codebook.inputs] == [(1, 9)] * 2
    with pytest.raises(ValueError, match="an observation has 2 numbers in one, and 3 in the other"):
        low + prepare(steps(observations=np.ones((3, 3)))).log


def test_an_error_names_the_recording_and_its_own_row():
    joined = steps() + steps() + steps(actions=[0, 7])
    for log in (joined, joined[3:], joined.episodes[::-1]):
        with pytest.raises(ValueError, match=re.escape("actions[1] of recording 2 = 7")):
            encode(log, spaces.Box(0, 1, (2,)), spaces.Discrete(2))


def test_an_info_field_of_only_some_is_kept():
    with pytest.warns(LogWarning, match="'cost' as 0 in recording 0, where it was not logged"):
        joined = steps() + steps(infos={"cost": [0.5, 2]})
    assert joined.infos["cost"].tolist() == [0, 0, 0.5, 2]


def test_a_blank_observation_ends_no_episode():
    frame = pd.DataFrame({"obs": [1, None, 3], "next_obs": [None, 3, 4], "action": [0, 1, 0], "reward": 1})
    log = Transitions.from_dataframe(frame, ends="terminated", fill_blanks=True)
    assert log.terminations.tolist() == [False, False, True] and len(log.episodes) == 1


COLUMNS = {"observations": ["stock", "sky"], "actions": "do", "rewards": "profit"}


def shop(stock, sky, do):
    return pd.DataFrame(
        {"stock": stock, "sky": sky, "do": do, "profit": 1.0, "done": np.arange(len(do)) == len(do) - 1}
    )


@st.composite
def shops(draw, actions):
    def column(cells):
        return draw(st.lists(st.sampled_from(cells), min_size=3, max_size=3))

    return shop(
        [5, *column([1.5, 7, None])], [*column(["rain", "sun", "fog"]), "sun"], [*column(actions[1:]), actions[0]]
    )


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        (["wait", "buy", "sell"], {}),
        (["wait", "buy", "sell"], {"action_labels": {"buy": 2, "sell": 0, "wait": 1}}),
        ([50, 0, 10], {}),
        ([50, 7, 10], {"categories": "do"}),
    ],
)
@settings(max_examples=15)
@given(data=st.data())
def test_tables_that_were_read_apart_join_as_if_read_together(actions, options, data):
    frames = data.draw(st.lists(shops(actions), min_size=2, max_size=3))
    read = data.draw(st.sampled_from([Transitions.load, lambda source: prepare(source).log]))
    turned = COLUMNS | {"observations": ["sky", "stock"]}
    apart = [read({"path": frame, "columns": turned if at else COLUMNS, **options}) for at, frame in enumerate(frames)]
    joined, together = prepare(sum(apart)), prepare({"path": frames, "columns": COLUMNS, **options})
    assert as_lists(joined.log) == as_lists(together.log)
    assert (joined.log.codebook, joined[1:]) == (together.log.codebook, together[1:])


def test_tables_that_mean_different_things_are_refused():
    def read(columns=COLUMNS, **options):
        return Transitions.from_dataframe(shop([1, 2], ["sun", "fog"], ["buy", "wait"]), columns, **options)

    with pytest.raises(ValueError, match=re.escape("only one has ['sky (categories)'], and only the other []")):
        read() + read(COLUMNS | {"observations": ["stock"]})
    with pytest.raises(ValueError, match="the action 'wait' is 1 in one, and 0 in the other"):
        read(action_labels={"buy": 0, "wait": 1}) + read(action_labels={"buy": 1, "wait": 0})
    with pytest.raises(ValueError, match="one has categories or labels in its column 'sky', and the other has only"):
        read() + steps()


def test_a_model_of_a_table_takes_another_table_beside_a_recording():
    model = AxiomDQN.from_logs("MlpPolicy", {"path": shop([1, 2], ["fog", "sun"], [10, 50]), "columns": COLUMNS})
    recording = Transitions.from_arrays([[4.0, 1, 0]], [0], [1], terminations=[1])
    model.add_transitions([shop([3], ["sun"], [50]), recording])
    held = model.replay_buffer.to_transitions()[2:]
    assert held.observations.tolist() == [[3, 0, 1], [4, 1, 0]] and held.actions.tolist() == [1, 0]


@pytest.fixture
def sources(tmp_path):
    """Three recordings of CartPole, and the same as a file, a table and an object."""
    logs = [record_demos("CartPole-v1", lambda obs: int(obs[2] > 0), 1, seed=seed) for seed in range(3)]
    logs[0].save(tmp_path / "a.npz")
    sides = {"obs": logs[1].observations, "next_obs": logs[1].next_observations}
    table = {f"{side}_{at}": x[:, at].astype(float) for side, x in sides.items() for at in range(4)}
    table |= {"push": logs[1].actions, "reward": logs[1].rewards, "done": logs[1].terminations}
    pd.DataFrame(table).to_csv(tmp_path / "b.csv", index=False)
    return logs, [tmp_path / "a.npz", {"path": tmp_path / "b.csv", "columns": {"actions": "push"}}, logs[2]]


def test_a_model_takes_several_sources_of_any_kinds(sources):
    logs, given = sources
    with warnings.catch_warnings():
        warnings.simplefilter("error", LogWarning)
        model = AxiomDQN("MlpPolicy", gym.make("CartPole-v1"), demos=tuple(given))
        model.add_transitions(given)
        offline = AxiomDQN.from_logs("MlpPolicy", given)
    for held in (*map(model.replay_buffer.to_transitions, (True, False)), offline.replay_buffer.to_transitions()):
        assert [as_lists(episode) for episode in held.episodes] == [*map(as_lists, logs)]


def test_options_are_for_the_tables_of_a_list(sources):
    logs, (file, table, log) = sources
    source = {"path": [file, [table["path"], log]], "columns": table["columns"]}
    assert Transitions.load(source).episodes.lengths.tolist() == [*map(len, logs)]
    assert len(Transitions.load(_with_options(source, 0)).episodes) == len(logs[1]) + 2
    with pytest.raises((TypeError, ValueError), match="episode"):
        Transitions.load([file, log], episode="machine")
    with pytest.raises(FileNotFoundError, match=r"c\.csv: no such file"):
        Transitions.load([file, log, "c.csv"], episode="machine")
    with pytest.raises(ValueError, match="the list of logs is empty"):
        Transitions.load([])
