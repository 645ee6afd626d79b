"""The three plants. Each runs many machines at once, an hour at a step, on arrays by column name."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

#: One array for each column, with an entry for each machine.
Columns = dict[str, np.ndarray]


class Plant(ABC):
    """A simulator, with the rule that its operator follows and a better one."""

    name: ClassVar[str]
    observations: ClassVar[list[str]]
    actions: ClassVar[list[str]]
    reward: ClassVar[str]
    #: The column whose sensor sometimes gives nothing. Neither rule reads it.
    unreliable: ClassVar[str]
    #: The best known return; the README says where it comes from.
    best: ClassVar[float]

    @property
    def options(self) -> dict[str, Any]:
        """The options that read this plant's log."""
        columns = {"observations": self.observations, "actions": self.actions, "rewards": self.reward}
        return {"columns": columns, "episode": "Machine", "order": "Time", "ends": "truncated"}

    @abstractmethod
    def start(self, hours: np.ndarray, rng: np.random.Generator) -> Columns:
        """The state of one new machine for each hour of the day given."""

    @abstractmethod
    def step(self, state: Columns, decision: Columns, rng: np.random.Generator) -> tuple[Columns, np.ndarray]:
        """The next state, and the reward."""

    @abstractmethod
    def operator(self, seen: Columns) -> Columns:
        """What the operator means to do."""

    @abstractmethod
    def vary(self, decision: Columns, noise: float, rng: np.random.Generator) -> Columns:
        """What the operator then does."""

    @abstractmethod
    def expert(self, seen: Columns) -> Columns:
        """A rule written with knowledge of the simulator."""


def _drift(words: np.ndarray, among: list[str], chance: float, rng: np.random.Generator) -> np.ndarray:
    """Each word, or by this chance one drawn afresh."""
    return np.where(rng.random(len(words)) < chance, rng.choice(among, len(words)), words)


def _pick(words: np.ndarray, **values: float) -> np.ndarray:
    return np.select([words == word for word in values], list(values.values()))


def _daylight(hours: np.ndarray) -> np.ndarray:
    return np.maximum(np.sin((hours - 6) * np.pi / 12), 0)


class Battery(Plant):
    """Buys or sells 25 kWh an hour. The operator's timetable dates from before the sun made noon cheap."""

    name = "battery"
    observations: ClassVar = ["Hour", "Charge", "Price", "Weather", "Cell temperature"]
    actions: ClassVar = ["Order"]
    reward, unreliable, best = "Profit", "Cell temperature", 91.3
    _WEATHER: ClassVar = ["cloudy", "sunny", "windy"]

    def _market(self, hours: np.ndarray, weather: np.ndarray, swing: np.ndarray, rng: np.random.Generator) -> Columns:
        peaks = 50 * np.exp(-(((hours - 8) / 2) ** 2)) + 110 * np.exp(-(((hours - 19) / 2.5) ** 2))
        price = 70 + peaks - _pick(weather, sunny=55) * _daylight(hours) - _pick(weather, windy=25) + swing
        warmth = 22 + 4 * _daylight(hours) + rng.normal(0, 1, len(hours))
        return {
            "Hour": hours,
            "Price": price.round(2),
            "Weather": weather,
            "Cell temperature": warmth.round(1),
            "swing": swing,
        }

    def start(self, hours: np.ndarray, rng: np.random.Generator) -> Columns:
        market = self._market(hours, rng.choice(self._WEATHER, len(hours)), rng.normal(0, 12, len(hours)), rng)
        return {**market, "Charge": 25 * rng.integers(0, 5, len(hours))}

    def step(self, state: Columns, decision: Columns, rng: np.random.Generator) -> tuple[Columns, np.ndarray]:
        charge = np.clip(state["Charge"] + _pick(decision["Order"], buy=25, sell=-25), 0, 100).astype(int)
        bought = charge - state["Charge"]
        profit = -bought * state["Price"] / 1000 * np.where(bought < 0, 0.9, 1) - 0.004 * np.abs(bought)
        weather = _drift(state["Weather"], self._WEATHER, 0.06, rng)
        swing = 0.7 * state["swing"] + rng.normal(0, 8.5, len(charge))
        return {**self._market((state["Hour"] + 1) % 24, weather, swing, rng), "Charge": charge}, profit

    def operator(self, seen: Columns) -> Columns:
        hours = seen["Hour"]
        return {"Order": np.select([hours < 5, (hours >= 15) & (hours < 20)], ["buy", "sell"], "hold")}

    def vary(self, decision: Columns, noise: float, rng: np.random.Generator) -> Columns:
        return {"Order": _drift(decision["Order"], ["buy", "hold", "sell"], noise, rng)}

    def expert(self, seen: Columns) -> Columns:
        hours, price = seen["Hour"], seen["Price"]
        sells = ((hours >= 18) & (hours <= 21)) | ((hours >= 7) & (hours <= 9) & (price > 75))
        buys = ((hours >= 2) & (hours <= 5) & (price < 80)) | ((hours >= 11) & (hours <= 14))
        return {"Order": np.select([sells, buys], ["sell", "buy"], "hold")}


class Greenhouse(Plant):
    """Crops grow with light and warmth, and heat costs gas. The operator keeps much the same warmth by day and night."""

    name = "greenhouse"
    observations: ClassVar = ["Hour", "Inside", "Outside", "Sky", "Gas price", "Humidity"]
    actions: ClassVar = ["Set-point"]
    reward, unreliable, best = "Margin", "Humidity", 455.2
    _SKIES: ClassVar = ["clear", "overcast", "rain"]

    def _weather(self, hours: np.ndarray, sky: np.ndarray, front: np.ndarray, rng: np.random.Generator) -> Columns:
        outside = 4 + 5 * _daylight(hours) + front
        humidity = 65 + _pick(sky, rain=15, overcast=5) + rng.normal(0, 4, len(hours))
        return {"Hour": hours, "Sky": sky, "Outside": outside.round(1), "Humidity": humidity.round(), "front": front}

    def start(self, hours: np.ndarray, rng: np.random.Generator) -> Columns:
        n = len(hours)
        weather = self._weather(hours, rng.choice(self._SKIES, n), rng.normal(0, 2, n), rng)
        return {**weather, "Inside": rng.normal(18, 1, n).round(1), "Gas price": rng.uniform(30, 50, n).round(1)}

    def step(self, state: Columns, decision: Columns, rng: np.random.Generator) -> tuple[Columns, np.ndarray]:
        n, before = len(state["Hour"]), state["Inside"]
        inside = before + 0.6 * (np.clip(decision["Set-point"], 8, 30) - before) + rng.normal(0, 0.2, n)
        light = _daylight(state["Hour"]) * _pick(state["Sky"], clear=1, overcast=0.7, rain=0.45)
        growth = 14 * light * np.exp(-(((inside - 23) / 6) ** 2)) - 0.15 * np.maximum(15 - inside, 0) ** 2
        gas = state["Gas price"] / 400 * np.maximum(inside - state["Outside"] + 0.5 * (inside - before), 0)
        sky, front = _drift(state["Sky"], self._SKIES, 0.08, rng), 0.95 * state["front"] + rng.normal(0, 0.6, n)
        price = 40 + 0.95 * (state["Gas price"] - 40) + rng.normal(0, 1.8, n)
        weather = self._weather((state["Hour"] + 1) % 24, sky, front, rng)
        return {**weather, "Inside": inside.round(1), "Gas price": price.round(1)}, growth - gas

    def operator(self, seen: Columns) -> Columns:
        return {"Set-point": np.where(_daylight(seen["Hour"]) > 0.1, 19.0, 18.0)}

    def vary(self, decision: Columns, noise: float, rng: np.random.Generator) -> Columns:
        planned = decision["Set-point"]
        return {"Set-point": np.clip(planned + rng.normal(0, 10 * noise, len(planned)), 10, 28).round(1)}

    def expert(self, seen: Columns) -> Columns:
        target = np.where((seen["Hour"] >= 7) & (seen["Hour"] <= 17), 22.5, 14.7)
        return {"Set-point": np.clip(seen["Inside"] + (target - seen["Inside"]) / 0.6, 10, 28)}


class Filter(Plant):
    """Makes water, and clogs as it does. The operator runs it slowly, whatever power costs, and washes it late."""

    name = "filter"
    observations: ClassVar = ["Clogging", "Source", "Tariff", "Water temperature"]
    actions: ClassVar = ["Job", "Flow"]
    reward, unreliable, best = "Earnings", "Water temperature", 1163.9
    _SOURCES: ClassVar = ["lake", "river", "well"]

    def start(self, hours: np.ndarray, rng: np.random.Generator) -> Columns:
        n = len(hours)
        state = {"Clogging": rng.uniform(0, 60, n).round(1), "Source": rng.choice(self._SOURCES, n)}
        return {**state, "Tariff": rng.uniform(14, 26, n).round(1), "Water temperature": rng.normal(12, 1, n).round(1)}

    def step(self, state: Columns, decision: Columns, rng: np.random.Generator) -> tuple[Columns, np.ndarray]:
        n, clogging, job = len(state["Tariff"]), state["Clogging"], decision["Job"]
        flow = np.where(job == "rest", 0, np.clip(decision["Flow"], 0, 100))
        made, washed = flow * (job == "run"), flow * (job == "wash")
        earnings = 0.2 * made * (1 - clogging / 100) - state["Tariff"] * flow**2 / 20_000 - 1.0 * (job == "wash")
        dirt = made * _pick(state["Source"], lake=0.1, river=0.16, well=0.05) * rng.uniform(0.7, 1.3, n)
        return {
            "Clogging": np.minimum(clogging * np.exp(-washed / 30) + dirt, 100).round(1),
            "Source": _drift(state["Source"], self._SOURCES, 0.05, rng),
            "Tariff": np.maximum(20 + 0.9 * (state["Tariff"] - 20) + rng.normal(0, 2, n), 5).round(1),
            "Water temperature": rng.normal(12, 1, n).round(1),
        }, earnings

    def operator(self, seen: Columns) -> Columns:
        washes = seen["Clogging"] > 60
        return {"Job": np.where(washes, "wash", "run"), "Flow": np.where(washes, 35.0, 50.0)}

    def vary(self, decision: Columns, noise: float, rng: np.random.Generator) -> Columns:
        job = _drift(decision["Job"], ["rest", "run", "wash"], noise, rng)
        flow = np.where(job == "wash", 35, 50) + rng.normal(0, 50 * noise, len(job))
        return {"Job": job, "Flow": np.where(job == "rest", np.nan, np.clip(flow, 5, 100).round(1))}

    def expert(self, seen: Columns) -> Columns:
        washes = seen["Clogging"] > _pick(seen["Source"], lake=34, river=40, well=26)
        worth = 0.2 * (1 - seen["Clogging"] / 100) - _pick(seen["Source"], lake=0.025, river=0.035, well=0.017)
        flow = np.where(washes, 55, worth * 10_000 / seen["Tariff"])
        return {"Job": np.where(washes, "wash", "run"), "Flow": np.clip(flow, 5, 100)}


PLANTS: dict[str, Plant] = {plant.name: plant for plant in (Battery(), Greenhouse(), Filter())}
