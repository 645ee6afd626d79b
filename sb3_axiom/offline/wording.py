"""Figures as the terminal and the report write them."""

import math


def number(value: float, sign: bool = False, beside: float = 0.0) -> str:
    """Three significant digits, and no exponent.

    :param beside: A difference from another figure, of which two digits must show too, as far as six allow.
    """
    if not math.isfinite(value):
        return "unknown"
    own, other = (math.floor(math.log10(abs(x))) if 0 < abs(x) < math.inf else 2 for x in (value, beside or value))
    text = f"{value:{'+' * sign},.{min(max(2 - own, min(1 - other, 5 - own), 0), 9)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def percent(share: float) -> str:
    """Never 0% for some, nor 100% for nearly all."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"
