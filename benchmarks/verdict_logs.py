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


SHIFTS, PLANS = np.array(["early", "late", "night"]), np.array(["eco", "fast", "usual"])


class Kiln:
    """Four kilns, three plans, and a category among the observations. The rule fires fast where it is damp."""

    def __init__(self, rng, aim):
        self.rng, self.n, self.noise = rng, (n := int(rng.choice([4000, 6000, 10_000]))), rng.uniform(0.3, 1.2)
        self.kiln, self.age = np.arange(n) * 4 // n, np.arange(n) % (n // 4) / (n // 4)
        self.damp, self.heat, self.shift = wander(rng, n, 0.6), wander(rng, n, 0.9), rng.integers(3, size=n)
        self.logits = np.column_stack([0.4 * self.heat - 0.3, 0.5 * self.damp - 0.4, 0.3 * (self.shift == 2)])
        self.is_fast = self.damp > -0.8
        self.effects = np.column_stack([0.3 * self.heat - 0.1, 0.3 * np.tanh(self.damp), np.zeros(n)])
        self.level = (
            20 + np.sin(self.heat) - 0.4 * np.abs(self.damp) + 0.5 * self.shift + self.noise * rng.standard_t(8, n)
        )
        slight = -rng.uniform(0.2, 3) * self.noise / n**0.5
        self.wanted = {"gain": rng.uniform(0.4, 1), "loss": -rng.uniform(0.3, 1), "slight": slight}[aim]
        self.lure = rng.uniform(1, 2.5) * (-1 if aim == "gain" else 1)

    def draw(self, now=slice(None)):
        """What each row's plan earns, such that the rule gains what is wanted over the operator of the rows ``now``."""
        chances = special.softmax(self.logits, axis=1)
        self.plan = (chances.cumsum(axis=1) > self.rng.random((self.n, 1))).argmax(axis=1)
        more = (np.eye(3)[np.where(self.is_fast, 1, 2)] - chances)[now]
        self.effects[:, 1] += (self.wanted - (more * self.effects[now]).sum(axis=1).mean()) / more[:, 1].mean()
        self.fast = 1.0 * (self.plan == 1)
        return self.effects[range(self.n), self.plan]

    def case(self, margin, columns=(), is_sequence=True):
        table = pd.DataFrame(
            {"Damp": self.damp, "Heat": self.heat, "Shift": SHIFTS[self.shift], "Plan": PLANS[self.plan]}
        )
        table = table.assign(Margin=self.level + margin, **dict(columns))
        log = {"columns": {"observations": ["Damp", "Heat", "Shift"], "actions": "Plan", "rewards": "Margin"}}
        if is_sequence:
            table = table.assign(Date=np.tile(hours(self.n // 4), 4), Kiln=self.kiln).sort_values("Date", kind="stable")
            log |= {"episode": "Kiln", "order": "Date", "ends": "truncated"}
        else:
            table = table.sample(frac=1, random_state=0).reset_index(drop=True)
        return Case({"path": table, **log}, lambda row: "fast" if row["Damp"] > -0.8 else "usual", self.wanted)

    def later(self, kernel, amounts):
        """What arrives in each row of each kiln, with a discounted sum of ``amounts``."""
        kernel = kernel / (kernel @ GAMMA ** np.arange(1, len(kernel) + 1))
        return signal.lfilter([0, *kernel], [1], amounts.reshape(4, -1), axis=1).ravel()


def sound_kilns(rng, aim):
    kiln = Kiln(rng, aim)
    return kiln.case(
        kiln.draw(), {"Batch": rng.integers(10**6, size=kiln.n), "Crew": rng.choice(list("ABCDE"), kiln.n)}
    )


def sound_single_decisions(rng, aim):
    kiln = Kiln(rng, aim)
    return kiln.case(kiln.draw(), is_sequence=False)


def sound_machine_that_wears(rng, aim):
    """Six states of wear, and a repair that costs. The rule repairs from some wear on, and its gain is solved for."""
    n, rate, cost = 6000, rng.uniform(0.15, 0.4), rng.uniform(2, 4)
    moves = np.stack(
        [(1 - rate) * np.eye(6) + rate * np.eye(6)[np.minimum(np.arange(1, 7), 5)], np.eye(6)[[0] * 6]], axis=1
    )
    rewards = np.column_stack([3 - 0.7 * np.arange(6), np.full(6, 3 - cost)])

    def values(repairs):
        chances = np.column_stack([1 - repairs, repairs])
        return np.linalg.solve(
            np.eye(6) - GAMMA * np.einsum("sa,sat->st", chances, moves), (chances * rewards).sum(axis=1)
        )

    # An operator who repairs at random, or one who is close to the best.
    habit = np.full(6, 0.07) if aim == "gain" else np.array([0.05, 0.3, 0.6, 0.8, 0.8, 0.8])
    gains = {x: values(1.0 * (np.arange(6) >= x)) - values(habit) for x in range(6)}
    wear, rows = 0, []
    for draw, luck in rng.random((n, 2)):
        rows.append((wear, repair := int(draw < habit[wear]), rewards[wear, repair]))
        wear = min(moves[wear, repair].cumsum().searchsorted(luck), 5)
    table = pd.DataFrame(rows, columns=["Wear", "Repair", "Output"])
    truths = {x: (1 - GAMMA) * gain[table.Wear].mean() for x, gain in gains.items()}
    losses = [x for x in truths if truths[x] < 0]
    start = max(truths, key=truths.get) if aim == "gain" else (max if aim == "slight" else min)(losses, key=truths.get)
    table = table.assign(Output=table.Output + rng.normal(size=n), Day=range(n))
    roles = {"observations": ["Wear"], "actions": "Repair", "rewards": "Output"}
    return Case(
        {"path": table, "columns": roles, "order": "Day", "ends": "truncated"},
        lambda row: int(row["Wear"] >= start),
        truths[start],
    )


def delay_that_fades(rng, aim):
    """A dead time of up to 60 steps, and then an exponential tail."""
    kiln = Kiln(rng, aim)
    kernel = np.append(np.zeros(rng.integers(60)), np.exp(-np.arange(60) / rng.uniform(1, 15)))
    return kiln.case(kiln.draw() + kiln.lure * kiln.fast - kiln.later(kernel, kiln.lure * kiln.fast))


def delay_that_depends_on_the_state(rng, aim):
    """One sharp delay of up to 100 steps. What is lent at once, and paid back late, grows with the damp."""
    kiln, lag = Kiln(rng, aim), rng.integers(1, 101)
    earned = kiln.draw()
    amounts = kiln.lure * kiln.fast * (1 + 0.5 * kiln.damp)
    return kiln.case(earned + amounts - kiln.later(np.eye(lag)[-1], amounts))


def drift_along_a_curve(rng, aim):
    """The lure fades over a tenth to a half of the log, in all kilns at once."""
    kiln = Kiln(rng, aim)
    earned, left = kiln.draw(), special.expit((rng.uniform(0.4, 0.7) - kiln.age) / rng.uniform(0.02, 0.1))
    return kiln.case(earned + 1.5 * kiln.lure * kiln.fast * (left - left.min()))


def seasons(rng, aim):
    """The habit and the level of the reward follow one slow wave. The effect of a plan stays."""
    kiln = Kiln(rng, aim)
    wave = np.sin(2 * np.pi * (rng.uniform(0.7, 2) * kiln.age + rng.random()))
    kiln.logits[:, 1] += wave
    return kiln.case(kiln.draw() + 2 * kiln.lure * wave)


def pooled_machines(rng, aim):
    kiln = Kiln(rng, aim)
    kind = rng.permutation([-1, -0.4, 0.4, 1])[kiln.kiln]
    kiln.logits[:, 1] += kind
    return kiln.case(kiln.draw() + 2 * kiln.lure * kind)


def heavy_tailed_costs(rng, aim):
    """One plan in fifty has a cost from a Pareto tail with no variance."""
    kiln, shape = Kiln(rng, aim), rng.uniform(1.5, 2)
    earned = kiln.draw()
    costs = (rng.random(kiln.n) < 0.02) * (1 + rng.pareto(shape, kiln.n)) * (shape - 1) / shape / 0.02
    return kiln.case(earned + kiln.lure * kiln.fast * (1 - costs), is_sequence=rng.random() < 0.5)


def confounder_among_many_columns(rng, aim):
    """One of eight suppliers, in words, among twelve columns of noise."""
    kiln = Kiln(rng, aim)
    quality, supplier = rng.permutation(np.linspace(-1.3, 1.3, 8)), rng.integers(8, size=kiln.n)
    kiln.logits[:, 1] += quality[supplier]
    columns = {f"Sensor {at}": rng.normal(size=kiln.n) for at in range(12)} | {
        "Supplier": np.array(list("ABCDEFGH"))[supplier]
    }
    return kiln.case(kiln.draw() + 1.5 * kiln.lure * quality[supplier], columns, is_sequence=rng.random() < 0.5)


def slow_rise_in_prices(rng, aim):
    """Prices compound, and the operator takes up firing fast along an S-curve. Rows are single decisions, with dates."""
    kiln = Kiln(rng, aim)
    kiln.age = np.arange(kiln.n) / kiln.n
    kiln.logits[:, 1] += 2.4 * special.expit(8 * (kiln.age - rng.uniform(0.3, 0.7))) - 1.2
    margin = kiln.draw() + kiln.lure * np.expm1(1.5 * kiln.age)
    log, rule, truth = kiln.case(margin, {"Date": hours(kiln.n).floor("D")}, is_sequence=False)
    return Case(log | {"order": "Date", "one_step": True}, rule, truth)


def delay_and_a_new_habit(rng, aim):
    """Two faults at once: a cost that is spread over a window of later steps, and a habit that changes halfway."""
    kiln, first = Kiln(rng, aim), rng.integers(1, 50)
    kiln.logits[:, 1] += np.where(kiln.age > 0.5, 0.8, -0.8)
    earned, kernel = kiln.draw(), np.append(np.zeros(first), np.ones(rng.integers(2, 50)))
    return kiln.case(earned + kiln.lure * kiln.fast - kiln.later(kernel, kiln.lure * kiln.fast))


#: Those on which the method was worked out, with seeds below 6 and from 1,000 up.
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
    seasons,
]
#: Those that were written once the method was fixed.
FRESH = [
    sound_kilns,
    sound_single_decisions,
    sound_machine_that_wears,
    delay_that_fades,
    delay_that_depends_on_the_state,
    drift_along_a_curve,
    slow_rise_in_prices,
    delay_and_a_new_habit,
    pooled_machines,
    heavy_tailed_costs,
    confounder_among_many_columns,
]
