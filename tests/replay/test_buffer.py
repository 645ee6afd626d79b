import pickle
from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from sb3_axiom import AxiomDQN, PriorityRule, Transitions
from sb3_axiom.builtin.traps import InfoTrap
from sb3_axiom.native.calls import Chain
from sb3_axiom.replay import AxiomReplayBuffer, Rows
from sb3_axiom.replay.rules import TrapCap
from sb3_axiom.replay.storage import USED

NUMBERS, ACTIONS = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)


def make(size, n_envs=1, **options):
    return AxiomReplayBuffer(size, NUMBERS, ACTIONS, "cpu", n_envs, **options)


def fill(buffer, count, is_trap=lambda number: False):
    """Steps from n to n + n_envs with reward n, in episodes that never end."""
    n_envs, first = buffer.n_envs, buffer.experience.storage.n_added
    for start in range(first, first + count, n_envs):
        numbers = np.arange(start, start + n_envs, dtype=np.float32)
        infos = [{"is_trap": is_trap(number), "cost": 2 * number} for number in numbers]
        buffer.add(numbers[:, None], numbers[:, None] + n_envs, np.zeros(n_envs), numbers, np.zeros(n_envs), infos)
    return buffer


def give_demos(buffer, count=10):
    """Observations and rewards -1, -2 and so on, in episodes of five steps."""
    numbers = -np.arange(1.0, count + 1)
    demos = Transitions.from_arrays(
        numbers[:, None], np.ones(count, int), numbers, numbers[:, None] - 1, numbers % 5 == 0
    )
    buffer.set_demos(demos.encode(buffer.observation_codec, buffer.action_codec))
    return buffer


def refresh(buffer, slots, errors):
    none = np.zeros(len(slots), bool)
    buffer.update_priorities(Rows(np.array(slots), none, none, {}), np.array(errors, np.float32))


EVENTS = st.sampled_from(["step"] * 4 + ["terminated", "truncated"])


@settings(max_examples=60)
@given(
    script=st.lists(
        st.tuples(st.lists(EVENTS, min_size=3, max_size=3), st.sampled_from([""] * 6 + ["cut", "jump"])),
        min_size=1,
        max_size=40,
    ),
    n_envs=st.integers(1, 3),
    capacity=st.integers(3, 20),
    n_steps=st.integers(1, 4),
)
def test_windows_agree_with_lists_of_episodes(script, n_envs, capacity, n_steps):
    buffer, counter = make(capacity, n_envs, n_steps=n_steps, gamma=0.5), iter(range(10**6))
    obs, episodes, added = [next(counter) for _ in range(n_envs)], [[] for _ in range(n_envs)], []
    for events, between in script:
        events, next_obs = events[:n_envs], [next(counter) for _ in range(n_envs)]
        infos, dones = [{"TimeLimit.truncated": e == "truncated"} for e in events], [e != "step" for e in events]
        buffer.add(
            np.float32(obs)[:, None], np.float32(next_obs)[:, None], np.zeros(n_envs), np.float32(obs), dones, infos
        )
        for env in range(n_envs):
            added.append((episodes[env], len(episodes[env])))
            episodes[env].append((obs[env], next_obs[env], events[env] == "terminated"))
            obs[env] = next_obs[env]
            if dones[env] or between:
                obs[env], episodes[env] = obs[env] if between == "cut" else next(counter), []
        if between == "cut":
            buffer.cut()

    expected = set()
    for episode, start in added[-capacity:]:
        window = episode[start : start + n_steps]
        reward = sum(0.5**k * step[0] for k, step in enumerate(window))
        expected.add((window[0][0], window[-1][1], reward, window[-1][2], 0.5 ** len(window)))
    batch, _ = pickle.loads(pickle.dumps(buffer)).draw(600, np.random.default_rng(0))
    columns = (
        batch.observations["obs"][:, 0],
        batch.next_observations["obs"][:, 0],
        batch.rewards,
        batch.terminated,
        batch.discounts,
    )
    assert set(zip(*(column.tolist() for column in columns), strict=True)) == expected
    assert sorted(buffer.to_transitions().rewards.tolist()) == sorted(window[0] for window in expected)
    assert buffer.experience.storage.counts[USED] <= 2 * capacity + 3 * n_envs


def test_each_observation_is_stored_once_in_its_own_dtype():
    buffer = AxiomReplayBuffer(100, spaces.Box(0, 255, (4,), np.uint8), ACTIONS, "cpu")
    for step in range(250):
        buffer.add(np.full((1, 4), step), np.full((1, 4), step + 1), np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    values = buffer.state_dict()["experience"]["storage"]["columns"]["obs"]["values"]
    assert (values.dtype, len(values)) == (np.uint8, 102)
    assert (buffer.full, buffer.pos, buffer.size(), buffer.n_transitions) == (True, 50, 100, 100)


@pytest.mark.parametrize("capacity", [7, 1000, 1025])
def test_each_transition_of_four_envs_has_its_own_priority(capacity):
    rng, buffer = np.random.default_rng(0), fill(make(capacity, 4, per=True, per_alpha=0.5, per_eps=0.1), 2 * capacity)
    errors = rng.uniform(0, 9, capacity)
    refresh(buffer, range(capacity), errors)
    drawn = np.concatenate([buffer.draw(100, rng)[0].rewards for _ in range(500)]).astype(int) % capacity
    counts, priorities = np.bincount(drawn, minlength=capacity), np.sqrt(errors + 0.1)
    assert counts[-1] > 0
    assert chisquare(counts, priorities / priorities.sum() * counts.sum()).pvalue > 0.01


def test_the_maximum_falls_once_an_outlier_is_refreshed():
    buffer = fill(make(10, per=True, per_alpha=1.0), 3)
    refresh(buffer, [0, 1, 2], [1e6, 2, 0])
    refresh(fill(buffer, 1), [0], [0.1])
    assert buffer.experience.tree.priorities[3] == pytest.approx(1e6)
    refresh(buffer, [3], [0.1])
    assert fill(buffer, 1).experience.tree.priorities[4] == pytest.approx(2.001)


def test_a_nan_error_leaves_the_priorities_alone():
    buffer = fill(make(10, per=True), 3)
    with pytest.raises(FloatingPointError, match="TD error is NaN"):
        refresh(buffer, [0, 1], [5, np.nan])
    assert buffer.experience.tree.total == 3


def test_sample_gives_sb3s_form():
    samples = fill(make(10, n_steps=2, gamma=0.5), 1).sample(3)
    assert [tuple(field.shape) for field in samples] == [(3, 1)] * 6
    assert samples.discounts.tolist() == [[0.5]] * 3


def test_an_action_outside_the_space_is_refused():
    with pytest.raises(ValueError, match="choices counted from 0"):
        make(10).add(np.zeros((1, 1)), np.zeros((1, 1)), np.array([2]), np.zeros(1), np.zeros(1), [{}])


@pytest.mark.parametrize("per", [False, True])
def test_demonstrations_outlast_ten_wraps_and_a_save(per):
    rng, buffer = np.random.default_rng(0), give_demos(make(200, 2, per=per, n_steps=3, gamma=1.0))
    before = buffer.to_transitions(demos=True)
    assert buffer.draw(32, rng)[1].is_demo.all()
    for _ in range(100):
        batch, rows = fill(buffer, 20).draw(32, rng)
        buffer.update_priorities(rows, np.where(rows.is_demo, 0, 100).astype(np.float32))
    for kept in (buffer, pickle.loads(pickle.dumps(buffer))):
        after = kept.to_transitions(demos=True)
        for name in ("observations", "actions", "rewards", "next_observations", "terminations"):
            np.testing.assert_array_equal(getattr(after, name), getattr(before, name))
        assert kept.n_transitions == 200
        for _ in range(20):
            batch, rows = kept.draw(32, rng)
            assert (batch.rewards < 0).sum() == rows.is_demo.sum() == 8
            assert batch.weights[:8].max() == batch.weights[8:].max() == 1
            # A window stays inside its demonstration.
            first, last = -batch.observations["obs"][:8, 0], -batch.next_observations["obs"][:8, 0]
            np.testing.assert_array_equal(last, np.minimum(first + 3, np.ceil(first / 5) * 5 + 1))


def test_a_demonstration_gets_its_bonus():
    buffer = fill(give_demos(make(10, per=True, per_alpha=0.5, per_eps=0.01, demo_priority_bonus=0.3)), 10)
    _, rows = buffer.draw(4, np.random.default_rng(0))
    buffer.update_priorities(rows, np.full(4, 0.69, np.float32))
    assert buffer.demos.tree.priorities[rows.slots[0]] == pytest.approx(1)
    assert buffer.experience.tree.priorities[rows.slots[-1]] == pytest.approx(0.7**0.5)


def replay_with_traps(trap_aware, n_steps=1):
    """A tenth of the steps are traps, whose errors are a hundred times the others'."""
    rng, options = np.random.default_rng(0), {"per": True, "traps": InfoTrap(), "trap_aware": trap_aware}
    buffer = make(500, n_steps=n_steps, **options)
    tree, storage = buffer.experience.tree, buffer.experience.storage
    for _ in range(600):
        fill(buffer, 1, lambda number: number % 10 == 9)
        newest = np.arange(max(storage.n_added - n_steps, 0), storage.n_added) % 500
        if trap_aware and storage.reaches_trap(newest[-1:], 1)[0]:
            assert tree.priorities[newest].max() <= buffer.rules.cap.median
        _, rows = buffer.draw(32, rng)
        buffer.update_priorities(rows, (rng.uniform(0.5, 1.5, 32) * np.where(rows.is_trap, 100, 1)).astype(np.float32))
        if trap_aware:
            assert tree.priorities[rows.slots[rows.is_trap]].max(initial=0) <= buffer.rules.cap.median < 1.3
    return buffer.stats()


@given(st.lists(st.sampled_from([0.5, 1.0, 2.0]) | st.floats(0.1, 9), min_size=1, max_size=12))
def test_the_cap_is_the_median_of_the_last_ordinary_priorities(priorities):
    cap, flags = TrapCap(True, window=7), np.zeros(len(priorities), bool)
    Chain(cap.applying(np.array(priorities), Rows(np.arange(len(flags)), flags, flags, {})))()
    assert cap.median == np.median(priorities[-7:])


@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_cap_holds_and_more_than_halves_the_replay_of_traps(n_steps):
    free, capped = replay_with_traps(False, n_steps), replay_with_traps(True, n_steps)
    assert capped["trap_replay_ratio"] < free["trap_replay_ratio"] / 2
    assert capped["n_capped_trap"] > 0 == free["n_capped_trap"]
    assert free["mean_trap_priority"] > 5 * free["mean_nontrap_priority"]
    assert free["cap_median_value"] == pytest.approx(1, abs=0.1)
    assert free["trap_sampled"] + free["nontrap_sampled"] == 600 * 32


def test_the_penalty_comes_off_each_trap_step_of_a_window():
    buffer = fill(make(10, n_steps=2, gamma=0.5, traps=InfoTrap(), trap_penalty=10.0), 4, lambda number: number == 2)
    batch, rows = buffer.draw(100, np.random.default_rng(0))
    drawn = set(
        zip(batch.observations["obs"][:, 0].tolist(), batch.rewards.tolist(), rows.is_trap.tolist(), strict=True)
    )
    assert drawn == {(0, 0.5, False), (1, 1 + 0.5 * (2 - 10), True), (2, 2 - 10 + 0.5 * 3, True), (3, 3, False)}


class ByCost(PriorityRule):
    def __init__(self):
        self.n_calls = 0

    def __call__(self, priorities, rows):
        self.n_calls += 1
        return priorities * (1 + rows.info["cost"])

    def state_dict(self):
        return {"n_calls": self.n_calls}

    def load_state_dict(self, state):
        self.n_calls = state["n_calls"]


def test_a_rule_sees_stored_fields_comes_last_and_keeps_its_state():
    options = {"per": True, "per_alpha": 0.5, "per_eps": 1.0, "info_keys": ["cost"]}
    buffer = fill(make(10, priority_rules=[ByCost(), lambda priorities, rows: priorities + 1], **options), 5)
    _, rows = buffer.draw(5, np.random.default_rng(0))
    buffer.update_priorities(rows, np.full(5, 3, np.float32))
    assert buffer.experience.tree.priorities[:5].tolist() == [2 * (1 + 2 * n) + 1 for n in range(5)]
    rule = ByCost()
    make(10, priority_rules=[rule], **options).load_state_dict(buffer.state_dict())
    assert rule.n_calls == 1


@pytest.mark.parametrize(("shape", "axis", "step"), [((32, 40, 4), 2, 1), ((6, 40, 32), 0, 3), ((4, 20, 20, 3), 0, 1)])
def test_stacked_frames_are_stored_once(shape, axis, step):
    rng, size = np.random.default_rng(0), shape[axis]
    films = rng.integers(256, size=(2, *shape[:axis], 400 * step + size, *shape[axis + 1 :]), dtype=np.uint8)
    stacks = [films.take(range(time * step, time * step + size), axis + 1) for time in range(401)]
    buffer = AxiomReplayBuffer(100, spaces.Box(0, 255, shape, np.uint8), ACTIONS, "cpu", 2)
    for time in range(400):
        buffer.add(stacks[time], stacks[time + 1], np.zeros(2), 2 * time + np.arange(2), np.zeros(2), [{}, {}])
    held = {id(frame) for frame in buffer.experience.storage.columns["obs"].values.flat}
    assert 100 * step < len(held) < 110 * step + 2 * size
    for kept in (buffer, pickle.loads(pickle.dumps(buffer))):
        batch, _ = kept.draw(50, rng)
        for row, number in enumerate(batch.rewards.astype(int)):
            np.testing.assert_array_equal(batch.observations["obs"][row], stacks[number // 2][number % 2])
            np.testing.assert_array_equal(batch.next_observations["obs"][row], stacks[number // 2 + 1][number % 2])


def test_rows_from_elsewhere_are_refused():
    buffer = fill(make(10, per=True), 3)
    for slot in (-1, 3, 10**9):
        with pytest.raises(ValueError, match="not of a batch of this replay buffer"):
            refresh(buffer, [0, slot], [5, 5])
    assert buffer.experience.tree.total == 3


def test_logging_passes_over_a_large_buffer_only_now_and_then(monkeypatch):
    buffer, passes = fill(make(2000, 50, trap_penalty=1.0), 2000, lambda number: number == 5), []
    storage = buffer.experience.storage
    monkeypatch.setattr(storage, "reaches_trap", lambda *x, call=storage.reaches_trap: passes.append(x) or call(*x))
    for _ in range(20):
        logged = fill(buffer, 50).logged()
    assert len(passes) == 2 and logged == {name: buffer.stats()[name] for name in logged}


def test_an_allocation_that_fails_gives_no_advice_above_the_size(monkeypatch):
    def refuse(*_):
        raise MemoryError

    buffer = make(1000)
    monkeypatch.setattr("sb3_axiom.replay.pools.Pool.grow", refuse)
    with pytest.raises(MemoryError, match=r"buffer_size=1,000 needs .* the system refused that much; lower it, or"):
        buffer.check_memory()


@pytest.mark.parametrize("memory", [False, True])
def test_a_log_that_is_added_in_pieces_is_stored_as_a_whole_one(memory):
    rng = np.random.default_rng(0)
    seen, actions, rewards = rng.normal(size=(13, 1)), rng.integers(2, size=12), rng.normal(size=12)
    log = Transitions.from_arrays(
        seen[:-1], actions, rewards, next_observations=seen[1:], truncations=np.arange(12) == 7
    )
    stored = []
    for cuts in ([0, 12], [0, 1, 2, 5, 8, 11, 12]):
        model = AxiomDQN.from_spaces("MlpPolicy", spaces.Box(-9, 9, (1,)), spaces.Discrete(2), memory=memory)
        for start, end in pairwise(cuts):
            piece = {"next_observations": seen[start + 1 : end + 1], "truncations": log.truncations[start:end]}
            model.add_transitions(
                Transitions.from_arrays(seen[start:end], actions[start:end], rewards[start:end], **piece)
            )
        model.replay_buffer.load_state_dict(model.replay_buffer.state_dict())
        stored.append(model.replay_buffer.experience.storage.to_steps())
    whole, in_pieces = stored
    assert np.flatnonzero(in_pieces.ends).tolist() == [7, 11]
    for key, values in whole.next_observations.items():
        np.testing.assert_allclose(in_pieces.next_observations[key], values, atol=1e-6)


@pytest.mark.parametrize(
    ("space", "action"),
    [(spaces.Box(0, 100, (1,)), 75.0), (spaces.Box(0, 100, (1,)), np.nan), (spaces.Discrete(2), 0.5)],
)
def test_an_action_that_is_not_encoded_is_refused(space, action):
    buffer, seen = AxiomReplayBuffer(4, spaces.Box(-1, 1, (1,)), space), np.zeros((1, 1))
    with pytest.raises(ValueError, match="the replay buffer takes"):
        buffer.add(seen, seen, np.array([[action]]), np.zeros(1), np.zeros(1, bool), [{}])
    assert buffer.n_transitions == 0
