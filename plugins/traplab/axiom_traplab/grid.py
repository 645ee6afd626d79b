"""What the two grid worlds share. A map is one string, row after row, and a cell is an index into it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

WALL, FLOOR = "#", "."
Colour = tuple[int, int, int]

_COLOURS = {WALL: (55, 55, 65), FLOOR: (235, 232, 222)}
_AGENT_COLOUR = (30, 90, 220)
_TILE = 24


def moves(width: int) -> tuple[int, int, int, int]:
    """What up, right, down and left add to a cell."""
    return -width, 1, width, -1


def checked_action(action: Any, n_actions: int) -> int:
    index = int(action)
    if index != action or not 0 <= index < n_actions:
        raise ValueError(f"the action must be a whole number from 0 to {n_actions - 1}, not {action!r}")
    return index


def draw(tiles: str, width: int, agent: int, colours: Mapping[str, Colour]) -> np.ndarray:
    """A picture of a map, with the agent as a smaller square on its tile."""
    palette = {**_COLOURS, **colours}
    cells = np.array([palette[tile] for tile in tiles], np.uint8).reshape(-1, width, 3)
    image = cells.repeat(_TILE, axis=0).repeat(_TILE, axis=1)
    top, left = (_TILE * index + _TILE // 4 for index in divmod(agent, width))
    image[top : top + _TILE // 2, left : left + _TILE // 2] = _AGENT_COLOUR
    return image
