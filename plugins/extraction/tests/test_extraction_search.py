from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from axiom_extraction import (
    ArticleExtractionEnv,
    Setting,
    best_fixed_setting,
    best_fixed_thresholds,
    best_setting,
    demonstrations,
    generate_page,
    score,
)
from axiom_extraction.env import PAGE_MEANS, SECTIONS, STEPS_USED, STOP, next_action


def f1(page, setting):
    return page.f1(page.extract(setting))


@pytest.mark.parametrize("seed", range(3))
def test_the_search_equals_brute_force(seed):
    # On random measures of two levels no setting is perfect, and all that differ can be listed.
    rng = np.random.default_rng(seed)
    page = generate_page(rng)
    page = replace(page, measures=rng.choice([-0.5, 0.5], page.measures.shape, p=[0.2, 0.8]))
    settings = product(range(13), (1, 2, 3), np.array(list(product((-1, 0), repeat=6))))
    best = max(f1(page, Setting(*setting)) for setting in settings)
    assert f1(page, best_setting(page)) == pytest.approx(best)
    assert best < 1


def test_no_other_fixed_setting_does_better():
    rng = np.random.default_rng(0)
    pages = [generate_page(rng) for _ in range(30)]
    fixed, thresholds = best_fixed_setting(pages), best_fixed_thresholds(pages)

    def totals(setting, given):
        return np.sum([(f1(page, setting), f1(page, Setting(page.block, page.width, given))) for page in pages], axis=0)

    found = totals(fixed, thresholds)
    for block, width in product(range(13), (1, 2, 3)):
        other = rng.uniform(-1, 0, 6)
        assert np.all(totals(Setting(block, width, other), other) < found)


def test_demonstrations_earn_the_best_score():
    demos = demonstrations(5, seed=3)
    assert demos.terminations.sum() == 5
    assert 10 <= len(demos) <= 15
    assert demos.rewards.sum() == pytest.approx(5, abs=0.1)


class LeastSquares:
    """Reads the block and width off the hints, and fits the thresholds to the page's means."""

    def __init__(self):
        env = ArticleExtractionEnv()
        rows = [(np.append(env.reset(seed=seed)[0][PAGE_MEANS], 1), best_setting(env.page)) for seed in range(80)]
        self.weights = np.linalg.lstsq([x for x, _ in rows], [best.thresholds for _, best in rows], rcond=None)[0]

    def predict(self, observation, deterministic):
        sections = observation[SECTIONS].reshape(26, 10)
        block = sections[::2, 7].argmax()
        width = np.count_nonzero(sections[:, 6] > 0.5)
        goal = Setting(block, width, np.clip(np.append(observation[PAGE_MEANS], 1) @ self.weights, -1, 1))
        current = [None, goal._replace(width=2), goal][round(3 * observation[STEPS_USED])]
        return next_action(current, goal), None


class Quitter:
    def predict(self, observation, deterministic):
        return (STOP, np.zeros(6)), None


def test_the_features_tell_what_no_fixed_setting_knows():
    result = score(LeastSquares(), n_pages=60)
    assert result.share_of_best > 0.93
    assert result.fixed < 0.2
    assert 0.75 < result.fixed_thresholds < 0.88
    assert 0.99 < result.best <= 1
    assert score(Quitter(), n_pages=60) == (0, 0, *result[2:])
