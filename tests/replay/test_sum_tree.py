import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from sb3_axiom.replay.sum_tree import MAX, SumTree, draw_strata


def draw(tree, uniform, beta):
    slots, weights = np.empty(len(uniform), np.int64), np.empty(len(uniform), np.float32)
    draw_strata(tree.nodes, uniform.copy(), beta, slots, weights)
    return slots, weights


@given(st.lists(st.tuples(st.integers(0, 12), st.floats(1e-8, 1e8)), min_size=1), st.floats(0, 1, exclude_max=True))
def test_the_tree_agrees_with_a_plain_array(updates, uniform):
    tree, plain = SumTree(13), np.zeros(13)
    for slot, priority in updates:
        tree.set(np.array([slot]), np.array([priority]))
        plain[slot] = priority
    assert (tree.total, tree.nodes[1, MAX]) == (pytest.approx(plain.sum()), plain.max())
    (slot,), _ = draw(tree, np.array([uniform]), 1.0)
    slack = 1e-12 * plain.sum()
    assert plain[slot] > 0
    assert plain[:slot].sum() - slack <= uniform * plain.sum() <= plain[: slot + 1].sum() + slack


@pytest.mark.parametrize("capacity", [1, 7, 1000, 1025])
def test_draws_follow_the_priorities(capacity):
    rng, tree = np.random.default_rng(0), SumTree(capacity)
    priorities = rng.uniform(0.2, 3, capacity)
    tree.set(np.arange(capacity), priorities)
    counts = np.bincount(np.concatenate([draw(tree, rng.random(50), 1.0)[0] for _ in range(2000)]), minlength=capacity)
    assert counts[-1] > 0
    assert capacity == 1 or chisquare(counts, priorities / priorities.sum() * counts.sum()).pvalue > 0.01


def test_weights_by_hand():
    tree = SumTree(2)
    tree.set(np.arange(2), np.array([1.0, 4.0]))
    slots, weights = draw(tree, np.full(5, 0.5), 0.5)
    assert slots.tolist() == [0, 1, 1, 1, 1]
    assert weights.tolist() == [1, 0.5, 0.5, 0.5, 0.5]


def test_sums_do_not_drift_and_unwritten_slots_are_never_drawn():
    rng, tree = np.random.default_rng(0), SumTree(1000)
    for _ in range(1000):
        tree.set(rng.integers(600, size=1000), 10 ** rng.uniform(-8, 8, 1000))
    tree.set(np.arange(600), np.full(600, 1e-8))
    assert tree.total == pytest.approx(tree.priorities.sum(), rel=1e-14)
    assert draw(tree, np.full(1000, np.nextafter(1, 0)), 1.0)[0].max() == 599


@pytest.mark.parametrize("bad", [np.nan, np.inf, 0.0, -1.0])
def test_a_bad_priority_changes_nothing(bad):
    tree = SumTree(4)
    tree.set(np.arange(4), np.ones(4))
    with pytest.raises(ValueError, match="slot 3 is not a positive finite number"):
        tree.set(np.array([0, 3]), np.array([5.0, bad]))
    assert (tree.total, tree.priorities.tolist()) == (4, [1, 1, 1, 1])
