"""Reading a log for a verdict: with every reward, and as single decisions where it shows that they are."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.data.fields import FLAGS, named
from sb3_axiom.data.loaders import is_table_source, split_sources
from sb3_axiom.data.preparing import Prepared
from sb3_axiom.data.transitions import split_options
from sb3_axiom.offline.assumptions.lags import are_linked
from sb3_axiom.offline.assumptions.residuals import Residuals
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ensemble import CHUNK
from sb3_axiom.offline.refusals import MIN_STEPS
from sb3_axiom.spaces import by_name

#: The kind of the account's note that says so.
RECOGNISED = "one_step"
#: Among how many steps the most similar one is sought.
N_DONORS = 4096
FEW_ROWS = 10


def read_log(source: Any, gamma: float, prepare: Callable[[Any], Prepared], may_be_one_step: bool = True) -> Dataset:
    """:param prepare: Reads a source in the terms that are wanted."""
    single = _as_single_decisions(source, gamma, prepare) if may_be_one_step and gamma else None
    residuals = single and Residuals(single, np.random.default_rng(0))
    if residuals and not are_linked(residuals, by_state=True):
        return _recognised(residuals.logged)
    try:
        return _completed(Dataset(*prepare(_with_options(source, gamma)), gamma))
    except ValueError:
        # Rows that share a time, say, are no sequence, however alike their observations are.
        if residuals and not are_linked(residuals, by_state=False):
            return _recognised(residuals.logged)
        raise


def _with_options(source: Any, gamma: float) -> Any:
    """With a ``gamma`` of 0 nothing follows from a step, so a table's rows need no order and may share a time."""
    if (parts := split_sources(source)) is not None:
        return [_with_options(part, gamma) for part in parts]
    path, options = split_options(source)
    if not is_table_source(path):
        return source
    return {
        "path": path,
        "keep_last": True,
        "one_step": gamma == 0 and not options.keys() & {"ends", "max_gap"},
        **options,
    }


def _as_single_decisions(source: Any, gamma: float, prepare: Callable[[Any], Prepared]) -> Dataset | None:
    """The table with ``one_step=True``, unless the user or a column has said how its rows follow one another."""
    path, options = split_options(source)
    if not is_table_source(path) or options.keys() & {"one_step", "max_gap"} or options.get("ends") == "truncated":
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            logged = Dataset(*prepare({"path": path, **options, "one_step": True}), gamma)
        except ValueError:  # Reading it as a sequence will say why.
            return None
    columns = logged.log.account.columns
    if columns.keys() & {*FLAGS, "not_dones", "is_last", "episode_starts", "next_observations"}:
        return None
    is_usable = len(logged) >= MIN_STEPS and np.ptp(logged.rewards) and np.ptp(logged.steps.actions, axis=0).any()
    # A name with many rows is a machine's, and one with few a customer's.
    n_names = len(machines.labels) if (machines := logged.circumstances.machines) else 1
    has_episodes = "episode" in columns and len(logged) > n_names * (1 if options.get("ends") else FEW_ROWS)
    return logged if is_usable and not has_episodes else None


def _recognised(logged: Dataset) -> Dataset:
    log = logged.log
    log.account.note(RECOGNISED, "read each row as a decision by itself, since no action shows in the rows after it")
    log.account.warn(log.origin.source)
    return logged


def _completed(logged: Dataset) -> Dataset:
    """Where a table does not say what a row led to, it leads where the most similar step did."""
    log, steps = logged.log, logged.steps
    pairs = zip(named("", log.observations).values(), named("", log.next_observations).values(), strict=True)
    stays = np.all([(here == there).reshape(len(log), -1).all(axis=1) for here, there in pairs], axis=0)
    rows, donors = np.flatnonzero(logged.is_cut & stays), np.flatnonzero(~steps.ends)
    if log.origin.context is None or "next_observations" in log.account.columns or not (len(rows) and len(donors)):
        return logged
    donors = donors[:: len(donors) // N_DONORS + 1]
    wanted, known = (th.cat([logged.features[x], 3 * logged.code(steps.actions[x])], dim=1) for x in (rows, donors))
    nearest = donors[th.cat([th.cdist(part, known).argmin(dim=1) for part in wanted.split(CHUNK)]).numpy()]
    following = {key: values.copy() for key, values in by_name(log.next_observations).items()}
    for values in following.values():
        values[rows] = values[nearest]
    field = following if isinstance(log.next_observations, dict) else next(iter(following.values()))
    return Dataset(replace(log, next_observations=field), logged.observation_space, logged.action_space, logged.gamma)
