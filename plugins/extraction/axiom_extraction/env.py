"""``ArticleExtraction-v0``."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from axiom_extraction import display
from axiom_extraction.pages import N_BLOCKS, N_MEASURES, WHOLE_BLOCK, WIDTHS, Setting, generate_page, span
from sb3_axiom.checks import check_option

# The choices below these select a block.
WIDEN, NARROW, STOP = range(N_BLOCKS, N_BLOCKS + 3)
MAX_STEPS = 3

# Where each part lies in the observation.
SECTIONS = slice(0, 260)
PAGE_MEANS = slice(260, 266)
SELECTED_BLOCK = slice(266, 279)
SELECTED_WIDTH = slice(279, 282)
THRESHOLDS = slice(282, 288)
SELECTED_MEANS = slice(288, 294)
TITLE_WORDS = slice(294, 297)
KEPT_PARAGRAPHS, KEPT_TOKENS, STEPS_USED = range(297, 300)
N_FEATURES = 300

Action = tuple[int, np.ndarray]


class ArticleExtractionEnv(gym.Env):
    """Pull the article out of a new page in each episode, in at most three steps.

    Each choice but ``STOP`` extracts again, with its six thresholds. The reward is the change in token F1, so an
    episode's return is the F1 of its last extraction, which ``info["f1"]`` holds too.

    :param render_mode: ``"rgb_array"``, ``"ansi"`` (the extracted text) or None
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        check_option("render_mode", render_mode, (None, "rgb_array", "ansi"))
        self.render_mode = render_mode
        self.observation_space = spaces.Box(-1, 1, (N_FEATURES,))
        self.action_space = spaces.Tuple((spaces.Discrete(STOP + 1), spaces.Box(-1, 1, (N_MEASURES,))))
        self.setting: Setting | None = None
        self._over = True

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"ArticleExtraction takes no reset options, and got {options!r}")
        self.page = generate_page(self.np_random)
        self.setting = None
        self._kept = np.zeros(self.page.tokens.shape, dtype=bool)
        self._f1, self._steps, self._over = 0.0, 0, False
        features = self.page.features
        self._page_observation = np.zeros(N_FEATURES, dtype=np.float32)
        self._page_observation[SECTIONS] = features[:-1].ravel()
        self._page_observation[PAGE_MEANS] = features[:, :N_MEASURES].sum(0) / len(features)
        return self._observe(), {}

    def step(self, action: Action) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._over:
            raise gym.error.ResetNeeded("no episode is under way; call reset()")
        choice, thresholds = _checked(action)
        if choice < N_BLOCKS:
            self.setting = Setting(choice, WHOLE_BLOCK, thresholds)
        elif choice != STOP and self.setting is not None:
            width = self.setting.width + (1 if choice == WIDEN else -1)
            self.setting = Setting(self.setting.block, min(max(width, WIDTHS[0]), WIDTHS[-1]), thresholds)
        before = self._f1
        if choice != STOP and self.setting is not None:
            self._kept = self.page.extract(self.setting)
            self._f1 = self.page.f1(self._kept)
        self._steps += 1
        self._over = choice == STOP or self._steps == MAX_STEPS
        return self._observe(), self._f1 - before, self._over, False, {"f1": self._f1}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return (display.text if self.render_mode == "ansi" else display.picture)(self.page, self._kept)

    def _observe(self) -> np.ndarray:
        observation = self._page_observation.copy()
        observation[STEPS_USED] = self._steps / MAX_STEPS
        if self.setting is not None:
            block, width, thresholds = self.setting
            sections, tokens = span(block, width), self.page.tokens
            observation[SELECTED_BLOCK][block] = observation[SELECTED_WIDTH][width - 1] = 1
            observation[THRESHOLDS] = thresholds
            observation[SELECTED_MEANS] = self.page.features[sections, :N_MEASURES].sum(0) / width
            # Of the sections that widening and narrowing would add or drop, too.
            observation[TITLE_WORDS] = self.page.features[span(block, WIDTHS[-1]), N_MEASURES]
            observation[KEPT_PARAGRAPHS] = np.count_nonzero(self._kept) / tokens[sections].size
            observation[KEPT_TOKENS] = tokens[self._kept].sum() / tokens[sections].sum()
        return observation


def _checked(action: Action) -> Action:
    try:
        choice, parameters = action
        thresholds = np.array(parameters, dtype=np.float32)
    except (TypeError, ValueError):
        raise ValueError(f"an action is (choice, {N_MEASURES} thresholds), not {action!r}") from None
    if choice not in range(STOP + 1):
        raise ValueError(f"the choice must be an integer from 0 to {STOP}, not {choice!r}")
    if thresholds.shape != (N_MEASURES,) or not abs(thresholds).max() <= 1:
        raise ValueError(f"the thresholds must be {N_MEASURES} numbers from -1 to 1, not {parameters!r}")
    return int(choice), thresholds


def next_action(current: Setting | None, goal: Setting) -> Action:
    """The step towards ``goal`` from the env's ``setting``, in an episode that has followed this from its start."""
    if current is None:
        return goal.block, goal.thresholds
    if current.width == goal.width:
        return STOP, goal.thresholds
    return WIDEN if current.width < goal.width else NARROW, goal.thresholds
