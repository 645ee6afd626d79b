"""The right answers: the best setting for one page, and the best for all pages at once."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from axiom_extraction.pages import N_BLOCKS, N_MEASURES, N_PARAGRAPHS, WIDTHS, Page, Setting, span, token_f1

_SELECTIONS = list(product(range(N_BLOCKS), WIDTHS))
_GRID = np.linspace(-1, 1, 41, dtype=np.float32)
_STARTS = (-1.0, -0.4, 0.0)
_MARGIN = 0.4


def best_setting(page: Page) -> Setting:
    """The setting with the highest F1 on this page. The search is exhaustive, so no policy scores more."""
    settings = [
        Setting(block, width, _best_thresholds(page, span(block, width)))
        for block, width in _SELECTIONS
        if page.article[span(block, width)].any()
    ]
    # Ties go to the article's own block and width, so that demonstrations agree with each other.
    planted = (page.block, page.width)
    return max(settings, key=lambda setting: (page.f1(page.extract(setting)), setting[:2] == planted))


def _best_thresholds(page: Page, sections: slice) -> np.ndarray:
    measures = page.measures[sections].reshape(-1, N_MEASURES)
    tokens, article = page.tokens[sections].ravel(), page.article[sections].ravel()
    # A threshold can rise to the nearest article paragraph at no loss, so only those values need trying. Each keeps a
    # set of paragraphs, held as the bits of an integer, and six thresholds keep the intersection of their sets.
    bits = 1 << np.arange(len(tokens), dtype=np.int64)
    sets = bits.sum(keepdims=True)
    for values in measures.T:
        sets = np.unique(sets[:, None] & (values >= values[article > 0, None]) @ bits)
    members = (sets[:, None] & bits) > 0
    kept = members[token_f1(members @ article, members @ tokens, page.article.sum()).argmax()]
    # Lower each threshold halfway to the nearest paragraph that it must drop, so that an imitator has room for error.
    tightest = measures[kept].min(0)
    gaps = tightest - measures[~kept]
    room = np.full(N_MEASURES, 2 * _MARGIN, dtype=np.float32)
    np.minimum.at(room, gaps.argmax(1), gaps.max(1))
    return np.maximum(tightest - room / 2, -1)


def best_fixed_setting(pages: Sequence[Page]) -> Setting:
    """The one block, width and thresholds with the highest mean F1 on these pages. Every block and width is tried."""
    found = [_fit_thresholds(pages, [span(block, width)] * len(pages)) for block, width in _SELECTIONS]
    best = int(np.argmax([total for total, _ in found]))
    return Setting(*_SELECTIONS[best], found[best][1])


def best_fixed_thresholds(pages: Sequence[Page]) -> np.ndarray:
    """The thresholds with the highest mean F1 on these pages, when each article's block and width are given."""
    return _fit_thresholds(pages, [span(page.block, page.width) for page in pages])[1]


def _fit_thresholds(pages: Sequence[Page], selections: Sequence[slice]) -> tuple[float, np.ndarray]:
    """The highest sum of F1 that coordinate ascent finds on a grid, from several starts, and its thresholds."""
    if not pages:
        raise ValueError("the search needs at least one page")
    # The other pages score 0 whatever the thresholds.
    scoring = [(page, part) for page, part in zip(pages, selections, strict=True) if page.article[part].any()]
    measures = np.zeros((len(scoring), WIDTHS[-1] * N_PARAGRAPHS, N_MEASURES), dtype=np.float32)
    counts = np.zeros((len(scoring), 2, measures.shape[1]), dtype=np.float32)
    for row, (page, part) in enumerate(scoring):
        size = page.tokens[part].size
        measures[row, :size] = page.measures[part].reshape(size, N_MEASURES)
        counts[row, :, :size] = page.article[part].ravel(), page.tokens[part].ravel()
    article = np.array([page.article.sum() for page, _ in scoring])[:, None]
    reaches = [(measures[..., measure, None] >= _GRID).astype(np.float32) for measure in range(N_MEASURES)]

    def climb(start: float) -> tuple[float, np.ndarray]:
        thresholds = np.full(N_MEASURES, start, dtype=np.float32)
        before, total = -1.0, 0.0
        while total > before:
            before = total
            for measure in range(N_MEASURES):
                thresholds[measure] = -1
                kept_by_others = (measures[:, None] >= thresholds).all(-1)
                shared, extracted = ((counts * kept_by_others) @ reaches[measure]).swapaxes(0, 1)
                totals = token_f1(shared, extracted, article).sum(0)
                thresholds[measure], total = _GRID[totals.argmax()], float(totals.max())
        return total, thresholds

    return max(map(climb, _STARTS), key=lambda found: found[0])
