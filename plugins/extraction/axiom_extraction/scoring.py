"""Demonstrations from the search, and a policy's score beside the search's."""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from gymnasium.utils.seeding import np_random

import sb3_axiom
from axiom_extraction.env import Action, ArticleExtractionEnv, next_action
from axiom_extraction.pages import Page, Setting, generate_page
from axiom_extraction.search import best_fixed_setting, best_fixed_thresholds, best_setting
from sb3_axiom.checks import check_integer

if TYPE_CHECKING:
    from sb3_axiom.data import Transitions

# Beyond the 32 bits of SB3's seeds, so that no training env makes these pages, and far from each other.
HELD_OUT_SEED, TUNING_SEED, DEMO_SEED = 2**40, 2**41, 2**42


class Policy(Protocol):
    def predict(self, observation: Any, *, deterministic: bool) -> tuple[Any, Any]: ...


class Score(NamedTuple):
    """Mean F1 on the held-out pages.

    :param f1: The policy's
    :param standard_error: Of ``f1``
    :param best: With each page's best setting
    :param fixed: With the best fixed setting
    :param fixed_thresholds: With the best fixed thresholds, and each article's true block and width
    """

    f1: float
    standard_error: float
    best: float
    fixed: float
    fixed_thresholds: float

    @property
    def share_of_best(self) -> float:
        return self.f1 / self.best


def demonstrations(n_episodes: int, seed: int | None = 0) -> "Transitions":
    """Episodes that reach each page's best F1 in the fewest steps."""
    env = ArticleExtractionEnv()
    goal: Setting

    def expert(_observation: np.ndarray) -> Action:
        nonlocal goal
        if env.setting is None:
            goal = best_setting(env.page)
        return next_action(env.setting, goal)

    return sb3_axiom.record_demos(env, expert, n_episodes, seed)


def score(policy: Policy, n_pages: int = 500) -> Score:
    """Score a greedy policy on held-out pages, the same ones at every call.

    :param policy: Anything with SB3's ``predict``
    :param n_pages: The number of held-out pages. The fixed settings are searched on twice as many others.
    """
    check_integer("n_pages", n_pages, 2)
    env = ArticleExtractionEnv()
    f1 = np.zeros(n_pages)
    for page in range(n_pages):
        observation, _ = env.reset(seed=HELD_OUT_SEED + page)
        terminated = False
        while not terminated:
            observation, _, terminated, _, info = env.step(policy.predict(observation, deterministic=True)[0])
        f1[page] = info["f1"]
    return Score(float(f1.mean()), float(f1.std(ddof=1) / np.sqrt(n_pages)), *_baselines(n_pages))


def _pages(first_seed: int, n_pages: int) -> list[Page]:
    return [generate_page(np_random(first_seed + page)[0]) for page in range(n_pages)]


@cache
def _baselines(n_pages: int) -> tuple[float, ...]:
    tuning = _pages(TUNING_SEED, 2 * n_pages)
    fixed, thresholds = best_fixed_setting(tuning), best_fixed_thresholds(tuning)
    scores = [
        [
            page.f1(page.extract(setting))
            for setting in (best_setting(page), fixed, Setting(page.block, page.width, thresholds))
        ]
        for page in _pages(HELD_OUT_SEED, n_pages)
    ]
    return tuple(np.mean(scores, axis=0).tolist())
