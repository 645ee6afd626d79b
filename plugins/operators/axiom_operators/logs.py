"""An operator's log, as a plant would export it."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from axiom_operators.plants import Columns, Plant
from sb3_axiom.checks import check_integer, check_number

if TYPE_CHECKING:
    import pandas as pd

NOISE = 0.3
#: How often the unreliable sensor gives nothing.
BLANK_SHARE = 0.02
_MACHINES = 8
_OUTAGE_HOURS = 9
_FIRST_HOUR = "2025-03-01"


def observe(plant: Plant, state: Columns, rng: np.random.Generator) -> Columns:
    """What the sensors show of a state."""
    seen = {name: state[name] for name in plant.observations}
    values = seen[plant.unreliable]
    return {**seen, plant.unreliable: np.where(rng.random(len(values)) < BLANK_SHARE, np.nan, values)}


def make_log(plant: Plant, rows: int = 20_000, noise: float = NOISE, seed: int = 0) -> "pd.DataFrame":
    """Hourly rows of eight machines, interleaved. Halfway, nothing is recorded for nine hours.

    :param noise: From 0 to 1: how often the operator makes a choice at random, and how far a number strays.
    """
    import pandas as pd  # Here, since every run imports every plugin.

    check_integer("rows", rows, 1)
    check_number("noise", noise, high=1)
    rng, n_hours = np.random.default_rng(seed), -(-rows // _MACHINES)
    state, hours = plant.start(np.zeros(_MACHINES, int), rng), []
    for hour in range(n_hours + _OUTAGE_HOURS):
        seen = observe(plant, state, rng)
        decision = plant.vary(plant.operator(seen), noise, rng)
        state, reward = plant.step(state, decision, rng)
        if not 0 <= hour - n_hours // 2 < _OUTAGE_HOURS:
            place = {"Time": np.full(_MACHINES, hour), "Machine": np.arange(_MACHINES) + 1}
            hours.append({**place, **seen, **decision, plant.reward: reward.round(3) + 0.0})
    log = pd.DataFrame({name: np.concatenate([hour[name] for hour in hours])[:rows] for name in hours[0]})
    log["Time"] = pd.Timestamp(_FIRST_HOUR) + pd.to_timedelta(log["Time"], unit="h")
    log["Machine"] = f"{plant.name.title()} " + log["Machine"].astype(str)
    return log


def write_log(log: "pd.DataFrame", path: str | Path) -> None:
    """Write Excel, Parquet or CSV, compressed or not, as the name's ending says."""
    writers = {".xlsx": log.to_excel, ".parquet": log.to_parquet}
    writers.get(Path(path).suffix.lower(), log.to_csv)(path, index=False)
