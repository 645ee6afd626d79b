"""Small tasks in their own units, each with the rule that an engineer would write for it. defaults.py trains on them.

Each is fully observed, and its rule reads nothing that the observation does not show.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Cell = tuple[int, int]


def box(*bounds: tuple[float, float]) -> spaces.Box:
    return spaces.Box(*np.array(bounds, np.float32).T)


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class RuledEnv(gym.Env):
    """An env with a time limit of ``length`` steps, and a rule to compare an agent with."""

    length: ClassVar[int]

    def start(self) -> None:
        raise NotImplementedError

    def advance(self, action: Any) -> tuple[float, bool]:
        """Take a step, and give its reward and whether it ends the episode. ``self.time`` already counts it."""
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def rule(self) -> Any:
        """The rule's action in the present state."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.time = 0
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.time += 1
        reward, terminated = self.advance(action.tolist() if isinstance(action, np.ndarray | np.generic) else action)
        return self.observe(), float(reward), terminated, self.time >= self.length and not terminated, {}


class Level(RuledEnv):
    """A level of a game on a 7×7 grid: pick up the key, then reach the door, which pays 1.

    If ``dense``, a step nearer pays 0.1, a step away costs as much, and the key pays 0.2. The skin and the gold mean nothing.
    """

    length = 50
    MOVES, PICK_UP = ((-1, 0), (1, 0), (0, -1), (0, 1)), 4
    FLOOR = tuple(sorted(set(product(range(7), repeat=2)) - {(1, 3), (2, 3), (4, 3), (5, 3), (3, 1), (3, 5)}))
    KEYS, DOORS = ((0, 0), (6, 0), (2, 2), (4, 2)), ((0, 6), (6, 6))

    def __init__(self, dense: bool = True) -> None:
        self.dense, self.action_space = dense, spaces.Discrete(5)
        self.observation_space = spaces.Dict(
            grid=spaces.Box(0, 255, (7, 7, 3), np.uint8),
            has_key=spaces.Discrete(2),
            skin=spaces.Discrete(4),
            hud=spaces.Box(0, 1e5, (4,), np.float32),  # x and y in pixels, gold, milliseconds
        )

    @classmethod
    def neighbours(cls, cell: Cell) -> list[Cell]:
        return [(cell[0] + down, cell[1] + right) for down, right in cls.MOVES]

    @classmethod
    @cache
    def distances_to(cls, goal: Cell) -> dict[Cell, int]:
        distances, queue = {goal: 0}, deque([goal])
        while queue:
            cell = queue.popleft()
            for neighbour in cls.neighbours(cell):
                if neighbour in cls.FLOOR and neighbour not in distances:
                    distances[neighbour] = distances[cell] + 1
                    queue.append(neighbour)
        return distances

    def start(self) -> None:
        draw = self.np_random.integers
        self.player, self.key, self.door = (cells[draw(len(cells))] for cells in (self.FLOOR, self.KEYS, self.DOORS))
        self.has_key, self.skin, self.gold = False, int(draw(4)), float(draw(5000))

    def advance(self, action: int) -> tuple[float, bool]:
        distances, before, shaping = self.distances_to(self.door if self.has_key else self.key), self.player, 0.0
        if action == self.PICK_UP:
            if self.player == self.key and not self.has_key:
                self.has_key, shaping = True, 0.2
        elif (cell := self.neighbours(self.player)[action]) in distances:
            self.player, shaping = cell, 0.1 * (distances[before] - distances[cell])
        won = self.has_key and self.player == self.door
        return self.dense * shaping + won, won

    def observe(self) -> dict[str, Any]:
        grid = np.zeros((7, 7, 3), np.uint8)
        grid[self.player][0], grid[self.key][1], grid[self.door][2] = 255, 255 * (not self.has_key), 255
        hud = floats(64 * self.player[1], 64 * self.player[0], self.gold, 250 * self.time)
        return {"grid": grid, "has_key": int(self.has_key), "skin": self.skin, "hud": hud}

    def rule(self) -> int:
        """The shortest path."""
        if self.player == self.key and not self.has_key:
            return self.PICK_UP
        distances = self.distances_to(self.door if self.has_key else self.key)
        return int(np.argmin([distances.get(cell, math.inf) for cell in self.neighbours(self.player)]))


def sparse_level() -> Level:
    """The level with no reward but the door's."""
    return Level(dense=False)


def slipping_demonstrator(level: Level, seed: int, slip: float = 0.25) -> Callable[[Any], int]:
    """A player for ``record_demos(level, ...)``, who takes the shortest path but presses a share of the keys at random."""
    rng = np.random.default_rng(seed)
    return lambda _: int(rng.integers(5)) if rng.random() < slip else level.rule()


class Fermenter(RuledEnv):
    """A fed batch of 100 hours, whose only reward comes at its end: the product's worth less the sugar's, in euros.

    Each hour the operator keeps the tank warm or cool, and feeds it or not. Warm cells multiply and cool ones make the
    product, so the batch has to grow first. Both need sugar, and too much sugar slows them.
    """

    length = 100

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(4)  # Warm, warm and fed, cool, cool and fed.
        self.observation_space = box((0, 100), (0, 40), (0, 320), (0, 100), (0, 300))

    def start(self) -> None:
        self.cells, self.sugar = self.np_random.uniform(0.4, 0.8), self.np_random.uniform(4, 8)  # g/l
        self.product, self.fed = 0.0, 0.0

    def advance(self, action: int) -> tuple[float, bool]:
        is_cool, feed = action >= 2, 3.0 * (action % 2)
        self.sugar, self.fed = self.sugar + feed, self.fed + feed
        activity = self.sugar / (1 + self.sugar + self.sugar**2 / 40) * self.np_random.uniform(0.9, 1.1)
        if is_cool:
            made = min(0.04 * activity * self.cells, self.sugar / 3)
            self.product, self.sugar = self.product + made, max(self.sugar - 3 * made, 0)
        else:
            grown = min(0.12 * activity * self.cells * (1 - self.cells / 40), self.sugar / 2)
            self.cells, self.sugar = self.cells + grown, self.sugar - 2 * grown
        is_over = self.time == self.length
        return is_over * (50 * self.product - 2 * self.fed), is_over

    def observe(self) -> np.ndarray:
        return floats(self.time, self.cells, self.sugar, self.product, self.fed)

    def rule(self) -> int:
        """Grow for 56 hours, then produce, and feed whenever the sugar is below 5 g/l."""
        return 2 * (self.time >= 56) + (self.sugar < 5)


class Machine(RuledEnv):
    """A machine that wears, over 200 shifts. The reward is a shift's profit in euros.

    Running hard always earns most in the shift itself, and wears the machine four times as fast. A worn machine makes
    scrap, and may break down. An overhaul costs a shift and 1,500 euros, and a breakdown 8,000.
    """

    length = 200
    GENTLE, HARD, OVERHAUL = range(3)

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(3)
        self.observation_space = box((0, 12), (2, 8))  # Vibration in mm/s, and the margin on a part.

    def start(self) -> None:
        self.vibration, self.margin = self.np_random.uniform(1, 4), self.np_random.uniform(3, 7)

    def advance(self, action: int) -> tuple[float, bool]:
        luck, wear, drift = self.np_random.random(), self.np_random.gamma(4, 0.02), self.np_random.normal(0, 0.5)
        if action == self.OVERHAUL:
            profit, self.vibration = -1500.0, 1.0
        elif luck < 0.01 * max(self.vibration - 6, 0) ** 2:
            profit, self.vibration = -8000.0, 1.0
        else:
            parts, strain = (130, 4) if action == self.HARD else (100, 1)
            profit = parts * self.margin * (1 - self.vibration / 14)
            self.vibration = min(self.vibration + strain * wear, 12)
        self.margin = clip(5 + 0.9 * (self.margin - 5) + drift, 2, 8)
        return profit, False

    def observe(self) -> np.ndarray:
        return floats(self.vibration, self.margin)

    def rule(self) -> int:
        """Overhaul at 5 mm/s, and run hard only for a high margin."""
        return self.OVERHAUL if self.vibration > 5 else self.HARD if self.margin > 5.5 else self.GENTLE


class Battery(RuledEnv):
    """A battery of 2,000 kWh and 500 kW trades for four days, an hour a step. The reward is the hour's cash in euros.

    The price has a morning and an evening peak, and wanders about that curve. A round trip loses a tenth of the energy.
    """

    length = 96
    IDLE, CHARGE, DISCHARGE = range(3)
    #: Euros a MWh, from midnight.
    PRICES = (70, 62, 57, 55, 57, 66, 90, 118, 124, 102, 80, 64, 52, 47, 50, 63, 88, 122, 150, 156, 132, 106, 90, 78)

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(3)
        self.observation_space = box((0, 23), (0, 2000), (-50, 300))

    def start(self) -> None:
        self.charge, self.deviation = 500.0 * self.np_random.integers(3), self.np_random.normal(0, 15)
        self.quote()

    def quote(self) -> None:
        self.deviation = 0.8 * self.deviation + self.np_random.normal(0, 9)
        self.price = clip(self.PRICES[self.time % 24] + self.deviation, -50, 300)

    def advance(self, action: int) -> tuple[float, bool]:
        stored = clip((0, 500, -500)[action], -self.charge, 2000 - self.charge)
        bought = stored / 0.95 if stored > 0 else stored * 0.95
        cash = -bought / 1000 * self.price - 0.004 * abs(stored)  # The last term is the cells' wear.
        self.charge += stored
        self.quote()
        return cash, False

    def observe(self) -> np.ndarray:
        return floats(self.time % 24, self.charge, self.price)

    def rule(self) -> int:
        """A timetable: charge in the night and at noon, and sell in both peaks."""
        hour = self.time % 24
        if 1 <= hour <= 4 or 11 <= hour <= 14:
            return self.CHARGE
        return self.DISCHARGE if 6 <= hour <= 9 or 17 <= hour <= 20 else self.IDLE


class Admission(RuledEnv):
    """A cluster of 32 cores is offered 300 jobs, one a step. The reward is the fee of a job that it admits, in dollars.

    A job takes 2 or 8 cores, for 5 or 25 steps on average. Over twice as much is offered as fits, so a cheap job
    takes the place of a better one. A job that does not fit is turned away.
    """

    length = 300
    #: The cores and the mean duration of each kind of job.
    CORES, DURATIONS = np.array([2, 2, 8, 8]), np.array([5, 25, 5, 25])

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(2)
        # The running jobs of each kind and the free cores; the offered job's cores, duration and fee.
        self.observation_space = box((0, 16), (0, 16), (0, 4), (0, 4), (0, 32), (2, 8), (5, 25), (0, 200))

    def start(self) -> None:
        self.running = np.zeros(4, int)
        self.offer()

    def offer(self) -> None:
        self.free, self.kind = 32 - int(self.running @ self.CORES), self.np_random.integers(4)
        self.rate = min(self.np_random.lognormal(math.log(0.1), 0.7), 1)  # Dollars for a core and a step.
        self.fee = self.rate * self.CORES[self.kind] * self.DURATIONS[self.kind]

    def advance(self, action: int) -> tuple[float, bool]:
        is_admitted = action == 1 and self.CORES[self.kind] <= self.free
        reward = is_admitted * self.fee
        self.running[self.kind] += is_admitted
        self.running -= self.np_random.binomial(self.running, 1 / self.DURATIONS)
        self.offer()
        return reward, False

    def observe(self) -> np.ndarray:
        return floats(*self.running, self.free, self.CORES[self.kind], self.DURATIONS[self.kind], self.fee)

    def rule(self) -> int:
        """A bid price, which rises as the cluster fills."""
        return int(self.rate > 0.13 - 0.003 * self.free)


class Crossing(RuledEnv):
    """A game: cross four lanes of traffic within 30 steps. The far side pays 1, and a car ends the episode with nothing.

    The player waits, steps forward or steps back, and then every car comes one cell nearer. ``cars[lane, 0]`` is the
    cell that passes the player next.
    """

    length = 30
    WAIT, FORWARD, BACK = range(3)
    LANES, TRAFFIC = 4, 0.3

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            row=spaces.Discrete(self.LANES + 2), cars=spaces.MultiBinary((self.LANES, 3))
        )

    def start(self) -> None:
        self.row, self.cars = 0, self.np_random.random((self.LANES, 3)) < self.TRAFFIC

    def row_after(self, action: int) -> int:
        return max(self.row + (0, 1, -1)[action], 0)

    def is_hit(self, row: int) -> bool:
        return 1 <= row <= self.LANES and bool(self.cars[row - 1, 0])

    def advance(self, action: int) -> tuple[float, bool]:
        self.row = self.row_after(action)
        is_hit, won = self.is_hit(self.row), self.row > self.LANES
        self.cars = np.column_stack([self.cars[:, 1:], self.np_random.random(self.LANES) < self.TRAFFIC])
        return won, won or is_hit

    def observe(self) -> dict[str, Any]:
        return {"row": self.row, "cars": self.cars.astype(np.int8)}

    def rule(self) -> int:
        """Go forward if that is safe for one step, or else wait, or else go back."""
        return min((self.FORWARD, self.WAIT, self.BACK), key=lambda action: self.is_hit(self.row_after(action)))


class Mixer(RuledEnv):
    """Two valves blend hot and cold water to an order, for 20 steps. The reward is minus the errors in flow and temperature.

    An action is each valve's opening in percent, and shows almost in full within the step. The flow rises faster than
    the opening. The order changes now and then, and the hot supply drifts.
    """

    length = 20
    COLD = 12.0

    def __init__(self) -> None:
        self.action_space = box((0, 100), (0, 100))
        # The order's l/min and °C, the hot supply's °C, and the present l/min of hot and of cold.
        self.observation_space = box((10, 30), (25, 50), (55, 80), (0, 30), (0, 40))

    def start(self) -> None:
        self.supply, self.hot, self.cold = self.np_random.uniform(60, 75), 8.0, 10.0
        self.take_order()

    def take_order(self) -> None:
        self.flow, self.temperature = self.np_random.uniform(10, 30), self.np_random.uniform(25, 50)

    def advance(self, action: list[float]) -> tuple[float, bool]:
        self.hot += 0.8 * (30 * (clip(action[0], 0, 100) / 100) ** 1.5 - self.hot)
        self.cold += 0.8 * (40 * (clip(action[1], 0, 100) / 100) ** 1.5 - self.cold)
        flow = self.hot + self.cold
        temperature = self.COLD + (self.supply - self.COLD) * self.hot / flow
        error = abs(flow - self.flow) + abs(temperature - self.temperature)
        self.supply = clip(self.supply + self.np_random.normal(0, 1), 55, 80)
        if self.np_random.random() < 0.2:
            self.take_order()
        return -error, False

    def observe(self) -> np.ndarray:
        return floats(self.flow, self.temperature, self.supply, self.hot, self.cold)

    def rule(self) -> np.ndarray:
        """Feed-forward from the heat balance and the valves' curves."""
        hot = self.flow * (self.temperature - self.COLD) / (self.supply - self.COLD)
        return 100 * floats(hot / 30, (self.flow - hot) / 40) ** (2 / 3)


class Fishery(RuledEnv):
    """A stock of fish that regrows, over 150 months. The reward is a month's profit in thousands of euros.

    The action is the fleet's days at sea. The stock grows fastest at half of its 10,000 tonnes, by 2% of them a month,
    and a fleet that always sails empties the sea.
    """

    length = 150

    def __init__(self) -> None:
        self.action_space = box((0, 600))
        self.observation_space = box((0, 12_000), (1, 4))  # Tonnes, and euros a kilogram.

    def start(self) -> None:
        self.stock, self.price = self.np_random.uniform(2000, 8000), self.np_random.uniform(2, 3)

    def advance(self, action: list[float]) -> tuple[float, bool]:
        days = clip(action[0], 0, 600)
        catch = self.stock * days / 4000
        profit = self.price * catch - 0.5 * days
        left = self.stock - catch
        self.stock = clip(left + left * (0.08 * (1 - left / 10_000) + self.np_random.normal(0, 0.02)), 0, 12_000)
        self.price = clip(2.5 + 0.9 * (self.price - 2.5) + self.np_random.normal(0, 0.15), 1, 4)
        return profit, False

    def observe(self) -> np.ndarray:
        return floats(self.stock, self.price)

    def rule(self) -> np.ndarray:
        """Constant escapement: catch whatever is above 5,000 tonnes."""
        return floats(clip(4000 * (1 - 5000 / self.stock), 0, 600))
