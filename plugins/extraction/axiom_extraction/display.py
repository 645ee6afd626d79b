"""A page as words and as a picture. Training needs neither."""

import numpy as np

from axiom_extraction.pages import N_BLOCKS, N_PARAGRAPHS, Page

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
_LONGEST = 80
# [is the article's, is kept]
_COLOURS = np.array([[[200, 200, 200], [213, 94, 0]], [[240, 200, 66], [0, 114, 178]]], dtype=np.uint8)
_LINE, _MARGIN, _COLUMNS = 4, 8, 5


def _word(position: int) -> str:
    # Multiplying by a prime shuffles the words and keeps them distinct, so a count of shared words is exact.
    base = len(_SYLLABLES)
    number = position * 100_003 % base**3
    return "".join(_SYLLABLES[number // base**place % base] for place in range(3))


def text(page: Page, kept: np.ndarray) -> str:
    """The kept paragraphs in made-up words, one paragraph a line."""
    return "\n".join(
        " ".join(_word(paragraph * _LONGEST + token) for token in range(page.tokens.flat[paragraph]))
        for paragraph in np.flatnonzero(kept).tolist()
    )


def picture(page: Page, kept: np.ndarray) -> np.ndarray:
    """The blocks in reading order, each paragraph a bar as long as its text.

    Blue is article that was kept, yellow article that was missed, red other text that was kept.
    """
    height, width = 2 * N_PARAGRAPHS * _LINE + 2 * _MARGIN, _LONGEST + 2 * _MARGIN
    image = np.full(((N_BLOCKS // _COLUMNS + 1) * height, _COLUMNS * width, 3), 255, dtype=np.uint8)
    colours = _COLOURS[np.sign(page.article), kept.astype(int)].reshape(-1, 3)
    for paragraph, tokens in enumerate(page.tokens.flat):
        block, line = divmod(paragraph, 2 * N_PARAGRAPHS)
        top, left = block // _COLUMNS * height + _MARGIN + line * _LINE, block % _COLUMNS * width + _MARGIN
        image[top : top + _LINE - 1, left : left + tokens] = colours[paragraph]
    return image
