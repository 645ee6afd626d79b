"""``BridgeFleet-v0``."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from axiom_fleet.fleet import CONDITIONS, Fleet, Observation
from sb3_axiom.checks import check_option

# Good, Fair and Poor, told apart by colour-blind readers too.
COLOURS = np.array([[0, 114, 178], [240, 200, 66], [213, 94, 0]], dtype=np.uint8)
_CELL = 32


class BridgeFleetEnv(gym.Env[Observation, np.ndarray]):
    """Choose one work for every bridge, every year, for the fleet's weighted health less its weighted cost.

    ``info`` holds the year's ``cost`` and the ``episode_cost`` so far, in k$. Works beyond the ``cap`` are an error.

    :param render_mode: ``"rgb_array"`` or None
    :param fleet_kwargs: The arguments of ``Fleet``
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **fleet_kwargs: Any) -> None:
        check_option("render_mode", render_mode, (None, "rgb_array"))
        self.render_mode = render_mode
        self.fleet = fleet = Fleet(**fleet_kwargs)
        self.action_space = spaces.MultiDiscrete([fleet.n_works] * fleet.n_bridges)
        conditions: spaces.Space = spaces.MultiDiscrete([len(CONDITIONS)] * fleet.n_bridges)
        others = {"year": spaces.Box(0, 1, (1,))} if fleet.observe_year else {}
        if fleet.caps and fleet.observes_cap:
            others["cap"] = spaces.Box(0, np.float32(fleet.caps[1]), (1,))
        self.observation_space = spaces.Dict(condition=conditions, **others) if others else conditions  # type: ignore[arg-type, assignment]
        self.cap = np.array(np.inf)
        self.condition = np.zeros(fleet.n_bridges, dtype=np.int64)
        self.year = 0
        self._episode_cost = 0.0
        self._last_work: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise ValueError(f"BridgeFleet takes no reset options, and got {options!r}")
        self.condition = self.fleet.start(self.np_random)
        self.cap = self.fleet.draw_cap(self.np_random)
        self.year = 0
        self._episode_cost = 0.0
        self._last_work = None
        return self.fleet.observe(self.condition, self.year, self.cap), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        fleet = self.fleet
        if self.year == fleet.horizon:
            raise gym.error.ResetNeeded("the last year is over; call reset()")
        self._last_work = fleet.checked_works(action, self.condition.shape)
        self.condition, reward, cost = fleet.advance(self.condition, self._last_work, self.np_random, self.cap)
        self.year += 1
        self._episode_cost += float(cost)
        # Without the year, nothing in the observation tells the end: to the agent it is a time limit.
        last = self.year == fleet.horizon
        terminated, truncated = (last, False) if fleet.observe_year else (False, last)
        info = {"cost": float(cost), "episode_cost": self._episode_cost}
        return fleet.observe(self.condition, self.year, self.cap), float(reward), terminated, truncated, info

    def render(self) -> Any:
        """A square for each bridge in its condition's colour: framed if urban, dotted after paid work."""
        if self.render_mode is None:
            return None
        fleet = self.fleet
        columns = math.ceil(math.sqrt(fleet.n_bridges))
        rows = math.ceil(fleet.n_bridges / columns)
        cells = np.full((rows * columns, _CELL, _CELL, 3), 255, dtype=np.uint8)
        bridges = cells[: fleet.n_bridges]
        bridges[fleet.urban, 1:-1, 1:-1] = 0
        bridges[:, 4:-4, 4:-4] = COLOURS[self.condition, None, None]
        if self._last_work is not None:
            bridges[fleet.costs[self._last_work] > 0, 12:-12, 12:-12] = 255
        grid = cells.reshape(rows, columns, _CELL, _CELL, 3).swapaxes(1, 2).reshape(rows * _CELL, columns * _CELL, 3)
        years = np.full((8, columns * _CELL, 3), 220, dtype=np.uint8)
        years[:, : columns * _CELL * self.year // fleet.horizon] = 60
        return np.concatenate([grid, years])
