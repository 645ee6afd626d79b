"""The planner's report: pictures of a policy beside the optimum."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from axiom_fleet.bound import bound
from axiom_fleet.caps import returns_by_cap
from axiom_fleet.env import COLOURS
from axiom_fleet.fleet import CONDITIONS, Fleet
from axiom_fleet.scoring import Policy, Rollouts, roll_out
from axiom_fleet.solver import best_rule, solve
from sb3_axiom.checks import check_number
from sb3_axiom.files import PathLike, atomic_write

POLICY: dict[str, Any] = {"color": "#0072b2", "label": "this policy"}
OPTIMUM: dict[str, Any] = {"color": "black", "linestyle": "--", "label": "uncapped optimum"}
GREEDY: dict[str, Any] = POLICY | {"label": "greedy", "marker": "."}
RISK_COLOUR = "#d55e00"


def write_report(
    policy: Policy,
    fleet: Fleet,
    folder: PathLike,
    history: pd.DataFrame | None = None,
    n_episodes: int = 5000,
    risk: float = 0.05,
    seed: int = 0,
) -> dict[str, float]:
    """Write ``learning.png``, ``works.png``, ``years.png`` and ``returns.png``, and return the main figures.

    Under a cap there is ``caps.png`` too. With a range of caps, the others are for its middle.

    :param policy: Anything with SB3's ``predict``. If it has ``quantiles``, its own forecast is drawn too.
    :param history: What ``read_history`` gives. Without it there is no ``learning.png``.
    :param risk: The share of worst outcomes for VaR and CVaR
    """
    check_number("risk", risk, high=1, above=True)
    by_cap, cap = None, fleet.caps and sum(fleet.caps) / 2
    if cap is not None:
        limit = (getattr(policy, "budget", None) or {}).get("limit")
        if isinstance(limit, float) and limit < cap:
            warnings.warn(f"the policy's budget is {limit:,.0f}, which is below the cap of {cap:,.0f}", stacklevel=2)
        by_cap, fleet = returns_by_cap(policy, fleet, min(n_episodes, 500), seed), fleet.with_cap(cap)
    played = roll_out(policy, fleet, n_episodes, seed)
    fleet_with_year = fleet.with_cap(None)
    fleet_with_year.observe_year = True
    optimal = roll_out(solve(fleet), fleet_with_year, n_episodes, seed)
    forecast = forecast_returns(policy, fleet, seed) if hasattr(policy, "quantiles") else None
    figures = {
        "works": plot_works(fleet, played, optimal),
        "years": plot_years(played, optimal, cap),
        "returns": plot_returns(played, optimal, forecast, risk),
    }
    if history is not None:
        figures["learning"] = plot_learning(fleet, history)
    if by_cap is not None:
        figures["caps"] = plot_caps(by_cap, played.score.optimum)
    for name, figure in figures.items():
        with atomic_write(Path(folder) / f"{name}.png") as file:
            figure.savefig(file, format="png", dpi=110)
    var, cvar = tail_risk(played.returns, risk)
    return {
        "expected return": played.score.mean,
        "standard error": played.score.standard_error,
        "optimum": played.score.optimum,
        **(
            {}
            if cap is None
            else {"cap, k$": cap, "bound": bound(fleet), "dearest year, k$": float(played.costs.max())}
        ),
        "mean total cost, k$": float(played.costs.sum(1).mean()),
        f"VaR {100 * risk:g}%": var,
        f"CVaR {100 * risk:g}%": cvar,
    }


def tail_risk(returns: np.ndarray, risk: float) -> tuple[float, float]:
    """VaR and CVaR: the best and the mean of the worst ``risk`` share of the returns."""
    # Rounded first, because 0.07 * 100 is a little over 7.
    worst = np.sort(returns)[: max(1, math.ceil(round(risk * len(returns), 9)))]
    return float(worst[-1]), float(worst.mean())


def forecast_returns(model: Any, fleet: Fleet, seed: int, n_starts: int = 50) -> np.ndarray:
    """A quantile model's quantiles of the fleet's return in the first year, pooled over ``n_starts`` fleets."""
    first_works = np.arange(fleet.n_bridges) * fleet.n_works
    pooled = []
    for condition in fleet.start(np.random.default_rng(seed), n_starts):
        observation = fleet.observe(condition, 0)
        work, _ = model.predict(observation, deterministic=True)
        pooled.append(model.quantiles(observation)[first_works + work].sum(0))
    return np.concatenate(pooled)


def _figure(title: str, rows: int, columns: int, **shared: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(5.5 * columns, 8), 1 + 2.8 * rows), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_learning(fleet: Fleet, history: pd.DataFrame) -> Figure:
    """Return, cost and loss during training."""
    figure, axes = _figure("Learning", 2, 2, sharex=True)
    (returns, shortfall), (cost, loss) = axes
    optimum, rule, greedy = solve(fleet).mean, best_rule(fleet).mean, history["expected_return"].dropna()
    _curve(returns, history["reward"], color="grey", label="while exploring")
    _curve(returns, greedy, **GREEDY)
    returns.axhline(optimum, **OPTIMUM | {"label": f"uncapped optimum, {optimum:,.0f}"})
    returns.set_ylabel("return of an episode")
    returns.legend()
    _curve(shortfall, optimum - greedy, **GREEDY)
    shortfall.axhline(optimum - rule, color="black", linestyle=":", label="best rule on condition alone")
    shortfall.set_yscale("symlog", linthresh=10)
    shortfall.set(ylabel="shortfall from the optimum", ylim=(0, None))
    shortfall.legend()
    _curve(cost, history["cost"] / 1000, color="grey")
    cost.set(xlabel="steps", ylabel="cost of an episode, M$", ylim=(0, None))
    _curve(loss, history["loss"], color="grey")
    losses = history["loss"].dropna()
    loss.set(xlabel="steps", ylabel="loss", yscale="log" if len(losses) and losses.min() > 0 else "linear")
    return figure


def _curve(ax: Axes, values: pd.Series, **style: Any) -> None:
    values = values.dropna()
    if len(values):
        ax.plot(values, **style)
    elif not ax.lines:
        ax.text(0.5, 0.5, "not recorded", ha="center", color="grey", transform=ax.transAxes)


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1)


def plot_works(fleet: Fleet, played: Rollouts, optimal: Rollouts) -> Figure:
    """The share of each work in each condition, over all years."""
    kinds = [(kind, name) for kind, name in enumerate(("urban", "rural")) if played.counts[:, kind].any()]
    figure, axes = _figure("Which work is chosen in which condition", len(kinds), 2)
    works = [f"{name}\n{cost:,.0f} k$" for name, cost in zip(fleet.work_names, fleet.costs, strict=True)]
    for row, (kind, name) in zip(axes, kinds, strict=True):
        for ax, rollouts, style in zip(row, (played, optimal), (POLICY, OPTIMUM), strict=True):
            shares = _shares(rollouts.counts[:, kind].sum(0))
            ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            ax.set_xticks(range(fleet.n_works), works)
            ax.set_yticks(range(len(CONDITIONS)), CONDITIONS)
            ax.set_title(f"{name} bridges, {style['label']}")
            for condition, work in np.argwhere(shares >= 0.005):
                share = shares[condition, work]
                ax.text(work, condition, f"{share:.0%}", ha="center", va="center", c="w" if share > 0.5 else "k")
    return figure


def plot_years(played: Rollouts, optimal: Rollouts, cap: float | None = None) -> Figure:
    """Cost and condition in each year."""
    figure, axes = _figure("Year by year", 1, 2)
    cost, condition = axes[0]
    years = np.arange(played.costs.shape[1]) + 1
    low, high = np.quantile(played.costs / 1000, [0.05, 0.95], axis=0)
    cost.plot(years, played.costs.mean(0) / 1000, **POLICY)
    cost.fill_between(years, low, high, color=POLICY["color"], alpha=0.2, label="9 episodes in 10")
    cost.plot(years, optimal.costs.mean(0) / 1000, **OPTIMUM)
    if cap is not None:
        cost.plot(years, played.costs.max(0) / 1000, ".", color=POLICY["color"], label="dearest episode")
        cost.axhline(cap / 1000, color=RISK_COLOUR, label="cap")
    cost.set(ylabel="cost, M$", ylim=(0, None))
    shares, optimal_shares = (_shares(rollouts.counts.sum((1, 3))) for rollouts in (played, optimal))
    for index, name in enumerate(CONDITIONS):
        condition.plot(years, shares[:, index], color=COLOURS[index] / 255, label=name)
        condition.plot(years, optimal_shares[:, index], color=COLOURS[index] / 255, linestyle="--")
    condition.plot([], [], **OPTIMUM)
    condition.set(ylabel="bridges at the start of the year", ylim=(0, 1))
    condition.yaxis.set_major_formatter(PercentFormatter(1))
    for ax in axes[0]:
        ax.set_xlabel("year")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend(ncols=2)
    return figure


def plot_caps(by_cap: pd.DataFrame, optimum: float) -> Figure:
    """:param by_cap: From ``returns_by_cap``."""
    figure, axes = _figure("Return against the size of the cap", 1, 1)
    ax, caps = axes[0, 0], by_cap.index / 1000
    ax.axhline(optimum, **OPTIMUM)
    ax.plot(caps, by_cap["bound"], color=RISK_COLOUR, marker=".", label="bound")
    ax.errorbar(caps, by_cap["mean"], 2 * by_cap["standard_error"], marker="o", **POLICY)
    ax.set(xlabel="cap for each year, M$", ylabel="expected return", xlim=(0, None))
    ax.legend()
    return figure


def plot_returns(played: Rollouts, optimal: Rollouts, forecast: np.ndarray | None, risk: float) -> Figure:
    """The distribution of returns, and the model's forecast on axes of its own, since that is discounted."""
    figure, axes = _figure("Distribution of returns", 1, 1 if forecast is None else 2)
    ax = axes[0, 0]
    ax.hist(optimal.returns, bins=40, density=True, histtype="step", **OPTIMUM)
    _histogram(ax, played.returns, risk, POLICY["label"])
    ax.set(title=f"{len(played.returns):,} simulated episodes", xlabel="return")
    if forecast is not None:
        _histogram(axes[0, 1], forecast, risk, "quantiles")
        axes[0, 1].set(title="the model's own forecast in the first year", xlabel="discounted return")
    return figure


def _histogram(ax: Axes, returns: np.ndarray, risk: float, label: str) -> None:
    var, cvar = tail_risk(returns, risk)
    ax.hist(returns, bins=40, density=True, color=POLICY["color"], alpha=0.5, label=label)
    ax.axvline(returns.mean(), color=POLICY["color"], label=f"mean {returns.mean():,.0f}")
    ax.axvline(var, color=RISK_COLOUR, linestyle=":", label=f"VaR {100 * risk:g}%: {var:,.0f}")
    ax.axvline(cvar, color=RISK_COLOUR, label=f"CVaR {100 * risk:g}%: {cvar:,.0f}")
    ax.set_yticks([])
    ax.legend(loc="upper left", bbox_to_anchor=(0, -0.2), ncols=3, frameon=False)
