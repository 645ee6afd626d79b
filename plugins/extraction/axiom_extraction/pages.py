"""Generated pages, as numbers, and the extractor that runs on them.

A page is a run of sections of ten paragraphs. Two sections make a candidate block, and a footer closes the page. The
article starts at one block and fills one to three sections, with clutter (captions, adverts, share links) among its
paragraphs. Readers' comments follow it. All else is boilerplate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

N_BLOCKS = 13
N_SECTIONS = 2 * N_BLOCKS + 1
N_PARAGRAPHS = 10
N_CLUTTER = 4
# The sections that an article or a selection covers: narrowed, a whole block, widened.
WIDTHS = (1, 2, 3)
WHOLE_BLOCK = 2
# Each lies in [-1, 1], turned so that higher is more like prose: a threshold is always a minimum.
MEASURES = ("length", "few links", "stop words", "punctuation", "little markup", "few capitals")
N_MEASURES = len(MEASURES)

# How a site's two traits, wordy and plain, move the line between its prose and its clutter on each measure.
_STYLES = np.array([[0.55, 0.0, 0.4, 0.4, -0.15, 0.15], [0.0, 0.55, 0.15, -0.15, 0.4, 0.4]], dtype=np.float32)
# How far boilerplate falls below prose on each measure: menus, link lists, adverts, legal notices.
_BOILERPLATE = np.array(
    [
        [0.9, 0.9, 0.7, 0.7, 0.5, 0.5],
        [0.4, 0.9, 0.3, 0.6, 0.5, 0.6],
        [0.6, 0.5, 0.6, 0.2, 0.9, 0.8],
        [0.1, 0.3, 0.2, 0.1, 0.3, 0.6],
    ],
    dtype=np.float32,
)
_MEAN = np.full(N_PARAGRAPHS, 1 / N_PARAGRAPHS, dtype=np.float32)


class Setting(NamedTuple):
    """How to extract: from ``width`` sections that start at ``block``, the paragraphs that reach every threshold."""

    block: int
    width: int
    thresholds: np.ndarray


def span(block: int, width: int) -> slice:
    """The sections that a selection covers."""
    return slice(2 * block, 2 * block + width)


def token_f1(shared: np.ndarray, extracted: np.ndarray, article: np.ndarray) -> np.ndarray:
    """The harmonic mean of precision and recall, from counts of tokens."""
    return 2 * shared / (extracted + article)


@dataclass(frozen=True)
class Page:
    """A page with its planted article.

    :param measures: ``[section, paragraph, measure]``
    :param tokens: Each paragraph's number of tokens, ``[section, paragraph]``
    :param article: The same, with 0 for paragraphs that are not the article's
    :param features: What an agent is told of each section: the mean of each measure, then three noisy hints (words
        shared with the title, a heading, a class name that suggests content) and its size
    :param block: Where the article starts
    :param width: The sections that the article fills
    """

    measures: np.ndarray
    tokens: np.ndarray
    article: np.ndarray
    features: np.ndarray
    block: int
    width: int

    def extract(self, setting: Setting) -> np.ndarray:
        """Which paragraphs ``setting`` keeps, ``[section, paragraph]``."""
        sections = span(setting.block, setting.width)
        kept = np.zeros(self.tokens.shape, dtype=bool)
        kept[sections] = (self.measures[sections] >= setting.thresholds).all(-1)
        return kept

    def f1(self, kept: np.ndarray) -> float:
        """The token F1 of the kept paragraphs against the article."""
        return float(token_f1(self.article[kept].sum(), self.tokens[kept].sum(), self.article.sum()))


def generate_page(rng: np.random.Generator) -> Page:
    """Draw a page."""
    draw = rng.random(4, dtype=np.float32)
    block = int(draw[0] * N_BLOCKS)
    width = 1 if draw[1] < 0.2 else 3 if draw[1] >= 0.8 else WHOLE_BLOCK
    line = (2 * draw[2:] - 1) @ _STYLES - 0.1
    planted, prose = span(block, width), span(block, WIDTHS[-1])

    # Prose lies above the line, but for a thin tail: no thresholds are perfect on every page.
    measures = line - 0.05 + 0.9 * np.sqrt(rng.random((N_SECTIONS, N_PARAGRAPHS, N_MEASURES), dtype=np.float32))
    below = _BOILERPLATE[rng.integers(len(_BOILERPLATE), size=N_SECTIONS)]
    below[prose] = 0
    measures -= below[:, None]

    # A piece of clutter passes for prose on all measures but one, so that every threshold has work to do.
    order = rng.random((width, N_PARAGRAPHS)).argsort()
    section, paragraph = np.nonzero(order < N_CLUTTER)
    section += planted.start
    measure = (np.arange(len(section)) + order[0, 0]) % N_MEASURES
    measures[section, paragraph, measure] = line[measure] + 0.05 - 0.55 * rng.random(len(section))
    np.maximum(np.minimum(measures, 1, out=measures), -1, out=measures)

    tokens = (40 * np.exp2(measures[..., 0])).astype(np.int64)
    article = np.zeros(tokens.shape, dtype=np.int64)
    article[planted] = tokens[planted] * (order >= N_CLUTTER)

    hints = 0.3 * rng.random((N_SECTIONS, 3), dtype=np.float32)
    hints[planted, 0] += 0.7
    hints[planted.start, 1] += 0.7
    hints[prose, 2] += 0.4
    size = (tokens @ _MEAN / 80)[:, None]
    features = np.concatenate([_MEAN @ measures, hints, size], axis=1, dtype=np.float32)
    return Page(measures, tokens, article, features, block, width)
