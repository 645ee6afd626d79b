"""Learning curves: one metric of one run, and the interquartile mean over many."""

import warnings
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.stats import trim_mean

from sb3_axiom.checks import suggestion
from sb3_axiom.zoo.config.blocks import Config
from sb3_axiom.zoo.runs import measures
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.history import SECONDS, STEP, STEP_REWARD, read_episodes, read_evaluations, read_metrics

N_POINTS = 200
N_RESAMPLES = 2000
#: What the label of a limit's line begins with.
LIMIT = "limit of"
_COLUMNS = {"r": "return", "l": "length", "t": "seconds", "timestep": "steps"}


def _episodes(run: Run) -> pd.DataFrame:
    rows = [row for path in sorted(run.folder.glob("*monitor.csv")) for row in read_episodes(run, path)]
    if not rows:
        return pd.DataFrame()
    table = pd.DataFrame(rows).replace({"True": "1", "False": "0"}).apply(pd.to_numeric, errors="coerce")
    table = table.sort_values("t", kind="stable")
    if "timestep" not in table:  # RL Zoo's files.
        table["timestep"] = table["l"].cumsum()
    return table.rename(columns=_COLUMNS | {name: f"info/{name}" for name in _COLUMNS.values()})


def _logged(run: Run) -> pd.DataFrame:
    if not run.from_rl_zoo:
        return pd.DataFrame(read_metrics(run)).rename(columns={STEP: "steps", SECONDS: "seconds"})
    stored, episodes = read_evaluations(run), _episodes(run)
    if not stored:
        return pd.DataFrame()
    steps, means = stored["timesteps"], np.mean(stored["results"], axis=1)
    seconds = np.interp(steps, episodes["steps"], episodes["seconds"]) if len(episodes) else np.nan
    return pd.DataFrame({"steps": steps, "eval/mean_reward": means, "seconds": seconds})


def curve(run: Run, metric: str = "return", x: str = "steps", window: int | None = None) -> pd.Series:
    """A metric of one run, indexed by steps or seconds.

    :param metric: ``return``, ``length``, an ``info`` key in the monitor files, or any key of the logger.
    :param window: How many episodes the mean of a metric of episodes looks back over; 20 if it is not given.
    """
    episodes = _episodes(run)
    if metric not in episodes and f"info/{metric}" in episodes:
        metric = f"info/{metric}"
    table = episodes if metric in episodes else _logged(run)
    if metric not in table:
        known = {*episodes, *table} - {"steps", "seconds"}
        raise LookupError(f"{run.folder} has logged no {metric!r}; {suggestion(metric, known)}")
    values = pd.Series(pd.to_numeric(table[metric], errors="coerce").to_numpy(float), index=table[x]).dropna()
    if values.empty:
        raise LookupError(f"{run.folder} has logged no number for {metric!r}")
    if table is episodes:
        values = values.rolling(window or 20, min_periods=1).mean()
    elif window:
        raise ValueError(f"--window averages over episodes, and {metric!r} is a key of the logger; leave it out")
    return values.groupby(level=0).last()


def aggregate(curves: list[pd.Series]) -> pd.DataFrame:
    """The interquartile mean of some curves where all have data, with a 95% bootstrap band (Agarwal et al. 2021)."""
    first, last = max(each.index[0] for each in curves), min(each.index[-1] for each in curves)
    grid = np.unique(np.concatenate([each.index for each in curves]))
    grid = grid[(first <= grid) & (grid <= last)]
    if len(grid) > N_POINTS:
        grid = np.linspace(first, last, N_POINTS)
    values = np.stack([np.interp(grid, each.index, each) for each in curves])  # [runs, points]
    picks = np.random.default_rng(0).integers(len(curves), size=(len(curves), N_RESAMPLES if curves[1:] else 1))
    low, high = np.transpose([np.percentile(trim_mean(point[picks], 0.25), [2.5, 97.5]) for point in values.T])
    return pd.DataFrame({"x": grid, "iqm": trim_mean(values, 0.25), "low": low, "high": high, "runs": len(curves)})


def groups(runs: list[Run]) -> dict[tuple[str, str], list[Run]]:
    """Runs that differ in nothing but their seed, by env and by a label that says what sets them apart."""
    alike = defaultdict(list)
    for run in runs:
        alike[run.experiment.env, run.experiment.algo, _origin(run)].append(run)
    grouped = defaultdict(list)
    for (env, algo, origin), members in alike.items():
        is_mixed = sum(other[:2] == (env, algo) for other in alike) > 1
        name = f"{algo} {origin}" if origin and is_mixed else algo
        settings = [
            _flat({**x.experiment.config, "eval_env_kwargs": x.experiment.eval_env_kwargs or {}}) for x in members
        ]
        keys = sorted({key for one in settings for key in one if any(one[key] != other.get(key) for other in settings)})
        for run, own in zip(members, settings, strict=True):
            grouped[env, " ".join([name, *(f"{key}={own.get(key)}" for key in keys)])].append(run)
    return dict(sorted(grouped.items()))


def _origin(run: Run) -> str:
    """What fills the keys that a run's config leaves out. Configs of two origins cannot be compared key by key."""
    if run.experiment.trained_agent:
        return f"-i={run.experiment.trained_agent}"
    return "(RL Zoo)" if run.from_rl_zoo else ""


def _flat(config: Config, prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in config.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _baselines(runs: list[Run], metrics: dict[str, str], x: str) -> list[pd.DataFrame]:
    """A group for each rule that some runs were given as ``--baseline``, where the metric is one that it has too."""
    curves = defaultdict[tuple[str, str | None], list[pd.Series]](list)
    for run in runs:
        env, rule = run.experiment.env, run.experiment.baseline
        name = "mean_reward" if metrics[env] == "return" else metrics[env].partition("/")[2]
        with suppress(LookupError):
            curves[env, rule] += [curve(run, f"baseline/{name}", x)] if rule else []
    tables = {key: aggregate(_overlap(members)) for key, members in curves.items() if members}
    return [
        table.assign(env=env, group=f"baseline {rule}", metric=metrics[env]) for (env, rule), table in tables.items()
    ]


def _overlap(curves: list[pd.Series]) -> list[pd.Series]:
    """Those that do not end before another begins."""
    first = max(each.index[0] for each in curves)
    return [each for each in curves if each.index[-1] >= first]


def summarise(runs: list[Run], metric: str = "return", x: str = "steps", window: int | None = None) -> pd.DataFrame:
    """A tidy table: one row for each env, group of runs and point on the x axis.

    A run that has not logged the metric is left out, with a warning. An env in which no run has ended an episode has
    no return, and gets the mean reward of a step.
    """
    ended = {run.experiment.env for run in runs if metric != "return" or len(_episodes(run))}
    metrics = {run.experiment.env: metric if run.experiment.env in ended else STEP_REWARD for run in runs}
    curves, faults = {}, []
    for run in runs:
        try:
            curves[run] = curve(run, metrics[run.experiment.env], x, window)
        except (LookupError, OSError) as error:
            faults.append(error)
    if not curves:
        raise faults[0]
    for fault in faults:
        warnings.warn(f"a run is left out: {fault}", stacklevel=2)
    tables = []
    for (env, label), members in groups(list(curves)).items():
        first = max(curves[run].index[0] for run in members)
        for run in (short := [run for run in members if curves[run].index[-1] < first]):
            warnings.warn(f"a run is left out: {run.folder} ends before another of its group begins", stacklevel=2)
        table = aggregate([curves[run] for run in members if run not in short])
        tables.append(table.assign(env=env, group=label, metric=metrics[env]))
    table = pd.concat([*tables, *_baselines(list(curves), metrics, x)], ignore_index=True).rename(columns={"x": x})
    return table[["env", "group", "metric", x, "iqm", "low", "high", "runs"]]


def of_objectives(runs: list[Run], x: str = "steps") -> list[pd.DataFrame]:
    """Tables as that of ``summarise``, for success and each ``--best-on`` key, in the evaluations of the runs that have it."""
    keys = dict.fromkeys(filter(None, (run.experiment.best_on for run in runs)))
    tables, logged = [], {run: {name for row in read_metrics(run) for name in row} for run in runs}
    for name in (measures.SUCCESS, *map(measures.name_of, keys)):
        if having := [run for run in runs if f"eval/{measures.logged_name(name)}" in logged[run]]:
            tables.append(summarise(having, f"eval/{measures.logged_name(name)}", x))
    return tables


def of_limits(runs: list[Run], x: str = "steps") -> list[pd.DataFrame]:
    """Tables as that of ``summarise``, for each cost that has a limit: its mean beside the limit, and its price."""
    tables = []
    for key in dict.fromkeys(key for run in runs for key in run.experiment.limits):
        limited = [run for run in runs if key in run.experiment.limits]
        with suppress(LookupError):  # No run has logged it yet.
            mean, limit, price = (summarise(limited, f"replay/{key}_{name}", x) for name in ("mean", "limit", "price"))
            limit = limit.assign(group=[f"{LIMIT} {value:g}" for value in limit["iqm"]], metric=key)
            limit = limit.drop_duplicates(["env", "group", x]).sort_values(x)
            tables += [mean.assign(metric=key), limit, price.assign(metric=f"price of {key}")]
    return tables
