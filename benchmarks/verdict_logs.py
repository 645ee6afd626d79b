"""Generators of logs with a known truth, for ``verdict.py``. Each gives a log, a rule on its rows, and that rule's gain.

The gain is for each decision, from the log's end on, with ``GAMMA`` on what comes late. Each generator is asked for a plain
gain, a plain loss, or a slight loss. Where it has a fault, the fault makes a loss look like a gain.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special

GAMMA = 0.99


class Case(NamedTuple):
    log: dict
    rule: object
    truth: float


def wander(rng, n, memory):
    """A first-order autoregression with a variance of 1."""
    return signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=n + 200))[200:]


def hours(n):
    return pd.date_range("2025-01-01", periods=n, freq="h")


class Press:
    """An operator boosts more often under load. The rule boosts always, or above some load."""

    def __init__(self, rng, aim):
        self.rng, self.n, self.noise = rng, (n := int(rng.choice([3000, 5000, 8000]))), rng.choice([0.3, 0.6, 1.0])
        self.load, self.threshold = wander(rng, n, rng.choice([0, 0.8])), rng.choice([-9, -0.5])
        self.chance = special.expit(rng.uniform(-1.2, -0.4) + rng.uniform(0, 0.7) * self.load)
        self.errors, self.slope = self.noise * rng.normal(size=n), rng.uniform(-0.3, 0.3)
        self.wanted = {
            "gain": rng.uniform(0.4, 1),
            "loss": -rng.uniform(0.3, 1),
            "slight": -rng.uniform(0.2, 3) * self.noise / n**0.5,
        }[aim]
        #: What a fault adds to the look of boosting.
        self.lure, self.age = rng.uniform(1, 2) * (-1 if aim == "gain" else 1), np.arange(n) / n

    def draw(self):
        self.boost = self.rng.random(self.n) < self.chance
        return self.boost

    def effect(self, now=slice(None)):
        """Of boosting in each row, such that the rule gains what is wanted over the operator of these rows."""
        more = ((self.load > self.threshold) - self.chance)[now]
        return (self.wanted - self.slope * (more @ self.load[now]) / len(more)) / more.mean() + self.slope * self.load

    def case(self, profit, columns=(), files=None, **options):
        table = pd.DataFrame(
            {"Time": hours(self.n), "Load": self.load, "Mode": np.where(self.boost, "boost", "normal")}
        )
        table = table.assign(Profit=5 + 0.5 * self.load + self.errors + profit, **dict(columns))
        roles = {"observations": ["Load"], "actions": "Mode", "rewards": "Profit"}
        path = table if files is None else [part for _, part in table.groupby(files)]
        log = {"path": path, "columns": roles, "order": "Time", "ends": "truncated", **options}
        return Case(log, lambda row: "boost" if row["Load"] > self.threshold else "normal", self.wanted)

    def late(self, kernel):
        """Boosting earns the lure at once, and pays it back by this kernel, whose first entry is lag 1."""
        kernel = self.lure * kernel / (kernel @ GAMMA ** np.arange(1, len(kernel) + 1))
        boost = self.draw()
        return self.case(boost * (self.effect() + self.lure) - signal.lfilter([0, *kernel], [1], boost.astype(float)))


def sound(rng, aim):
    press = Press(rng, aim)
    return press.case(press.draw() * press.effect())


def sound_and_untidy(rng, aim):
    """Lasting noise, and unused columns that are harmless: a cause of the reward alone, a result, and a row number."""
    press = Press(rng, aim)
    press.errors, weather = press.noise * wander(rng, press.n, 0.8), rng.normal(size=press.n)
    boost = press.draw()
    columns = {"Weather": weather, "Power": boost + rng.normal(size=press.n), "Row": np.arange(press.n)}
    return press.case(boost * press.effect() + 0.3 * weather, columns)


def sharp_delay(rng, aim):
    return Press(rng, aim).late(np.eye(lag := int(np.exp(rng.uniform(0, np.log(101)))))[lag - 1])


def smeared_delay(rng, aim):
    mean = np.exp(rng.uniform(np.log(3), np.log(100)))
    lags = np.arange(1, 2 * mean)
    return Press(rng, aim).late(np.exp(-(((lags - mean * 0.7) / (0.3 * mean)) ** 2) / 2))


def sudden_drift(rng, aim):
    press = Press(rng, aim)
    return press.case(press.draw() * (press.effect() + 1.5 * press.lure * (press.age < rng.uniform(0.4, 0.85))))


def gradual_drift(rng, aim):
    press = Press(rng, aim)
    return press.case(press.draw() * (press.effect() + 2 * press.lure * (1 - press.age)))


def pooled_files(rng, aim):
    """In the second file the operator boosts more, and prices are different for every action."""
    press = Press(rng, aim)
    is_later = press.age > rng.uniform(0.3, 0.7)
    press.chance = special.expit(special.logit(press.chance) + 1.6 * is_later - 0.8)
    return press.case(press.draw() * press.effect() + 3 * press.lure * is_later, files=is_later)


def rare_disasters(rng, aim):
    """Boosting brings a disaster so seldom that the log expects 3 to 12. For a gain, doing nothing does."""
    press = Press(rng, aim)
    boost = press.draw()
    is_exposed = boost == (press.lure > 0)
    rate = rng.uniform(3, 12) / is_exposed.sum()
    disasters = is_exposed * (rng.random(press.n) < rate) * abs(press.lure) / rate
    return press.case(boost * (press.effect() + press.lure) - disasters)


def recorded_confounder(rng, aim):
    press = Press(rng, aim)
    feed = rng.normal(size=press.n)
    press.chance = special.expit(special.logit(press.chance) + 1.2 * feed)
    column = feed if rng.random() < 0.5 else np.where((feed := np.sign(feed)) > 0, "good", "poor")
    if column.dtype.kind != "f":
        press.chance = special.expit(-0.8 + feed)
    return press.case(press.draw() * press.effect() + 1.2 * press.lure * feed, {"Feed": column})


def dead_time_in_a_loop(rng, aim):
    """A valve moves a level only after a dead time, and the reward is minus its square. The rule is a P controller.

    One that pushes hard would be the best if the valve acted at once. The truth is by simulation.
    """
    delay, pushes = int(rng.integers(2, 9)), {"gain": 0.4, "slight": 1.7, "loss": 2.6}[aim]

    def play(gain, noise, n, width, seed, start=None):
        own, rows = np.random.default_rng(seed), []
        level, pipe = start or (np.zeros(width), [np.zeros(width)] * delay)
        for _ in range(n):
            valve, before = np.clip(-gain * level + noise * own.normal(size=width), -2, 2), level
            level, pipe = 0.85 * level + 0.5 * pipe[0] + 0.3 * own.normal(size=width), [*pipe[1:], valve]
            rows.append((before, valve, -(level**2)))
        return np.array(rows), (level, pipe)

    start, discounts = play(0.05, 0.6, 100, 1000, 0)[1], (1 - GAMMA) * GAMMA ** np.arange(600)
    gain = pushes * 2 / (delay + 1)
    earned, usual = (discounts @ play(*x, 600, 1000, 1, start)[0][:, 2].mean(axis=1) for x in ((gain, 0), (0.05, 0.6)))
    table = pd.DataFrame(play(0.05, 0.6, 6000, 1, rng.integers(2**31))[0][..., 0], columns=["Level", "Valve", "Score"])
    roles = {"observations": ["Level"], "actions": "Valve", "rewards": "Score"}
    log = {"path": table.assign(Time=hours(6000)), "columns": roles, "order": "Time", "ends": "truncated"}
    return Case(log, lambda row: float(np.clip(-gain * row["Level"], -2, 2)), float(earned - usual))


#: Those on which the method was worked out, with seeds from 1,000 up.
KNOWN = [
    sound,
    sound_and_untidy,
    sharp_delay,
    smeared_delay,
    sudden_drift,
    gradual_drift,
    pooled_files,
    rare_disasters,
    recorded_confounder,
    dead_time_in_a_loop,
]
#: Those that were written once it was fixed.
FRESH = []
