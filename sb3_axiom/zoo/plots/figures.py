"""Drawing learning curves. No window opens, and pyplot's state is left alone."""

import textwrap
from contextlib import suppress
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.zoo.plots.curves import LIMIT, curve
from sb3_axiom.zoo.plots.labels import AS_WRITTEN, add_legend
from sb3_axiom.zoo.runs import measures
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.history import STEP_REWARD

_GROUPS = {"training": "rollout", "evaluation": "eval", "baseline": "baseline"}
_STYLES = {"training": "C0-", "evaluation": "C1o-", "baseline": "ks--", "limit": "r:"}


def draw(table: pd.DataFrame) -> Figure:
    """The table of ``curves.summarise``, with one panel for each env and metric."""
    x, by_panel = (
        "steps" if "steps" in table else "seconds",
        table.groupby(["env", "metric"], sort=False),
    )
    labels = {
        key: key[2]
        if key[2].startswith(LIMIT)
        else textwrap.fill(f"{key[2]} ({n_runs} run{'s' * int(n_runs > 1)})", 85)
        for key, n_runs in table.groupby(["env", "metric", "group"])["runs"].first().items()
    }
    # The legends lie below their panels, and the figure grows by their height.
    n_lines = sum(label.count("\n") + 1 for label in labels.values())
    figure = Figure(figsize=(7, 4 * len(by_panel) + 0.2 * n_lines), layout="constrained")
    panels = figure.subplots(len(by_panel), squeeze=False)[:, 0]
    for panel, ((env, metric), rows) in zip(panels, by_panel, strict=True):
        for index, (name, group) in enumerate(rows.groupby("group")):
            style = "o" * (len(group) < 20) + ("-", "--", ":", "-.")[index // 10 % 4]  # There are ten colours.
            style = _STYLES["limit"] if name.startswith(LIMIT) else style
            (line,) = panel.plot(group[x], group["iqm"], style, label=labels[env, metric, name])
            panel.fill_between(group[x], group["low"], group["high"], color=line.get_color(), alpha=0.2, linewidth=0)
        panel.set_title(env, **AS_WRITTEN)
        panel.set_xlabel(x)
        panel.set_ylabel(metric, **AS_WRITTEN)
        panel.grid(alpha=0.3)
        # The padding, in heights of the font, leaves room for the axis's label.
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.5, "frameon": False}
        add_legend(panel, panel.lines, fontsize="small", **below)
    return figure


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write a figure in the format that the file's suffix names."""
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=120)


def save_run_curve(run: Run) -> None:
    """Write ``curve.png``: a panel for each column of the evaluations, with training and the baseline beside them."""
    panels = {}
    for name in (measures.RETURN, measures.SUCCESS, *map(measures.name_of, run.experiment.info_keys)):
        metrics = {label: f"{group}/{measures.logged_name(name)}" for label, group in _GROUPS.items()}
        panels[measures.label(name)] = _curves(run, metrics | ({"training": name} if name == measures.RETURN else {}))
    lengths = _curves(run, {"evaluation": "eval/mean_ep_length"})
    for key, limit in run.experiment.limits.items():
        lines = panels[unit := measures.label(measures.name_of(key))]
        if isinstance(limit, dict):
            lines = {label: lines[label] / lengths[label] for label in lengths}
            del panels[unit]
            unit += " per step"
        panels[unit] = lines | _curves(run, {"training": f"replay/{key}_mean", "limit": f"replay/{key}_limit"})
        panels[f"price of {key}"] = _curves(run, {"training": f"replay/{key}_price"})
    if "training" not in panels["return"]:  # No episode has ended.
        lines = {label: values / lengths["evaluation"] for label, values in panels.pop("return").items()}
        panels = {"reward per step": _curves(run, {"training": STEP_REWARD}) | lines, **panels}
    shown = [(unit, lines) for index, (unit, lines) in enumerate(panels.items()) if lines or not index]
    figure = Figure(figsize=(7, 1.5 + 2.5 * len(shown)), layout="constrained")
    for panel, (unit, lines) in zip(figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0], shown, strict=True):
        for label, values in lines.items():
            panel.plot(values, _STYLES[label], label=label)
        if lines:
            panel.legend()
        panel.set_ylabel(unit, **AS_WRITTEN)
        panel.grid(alpha=0.3)
    figure.axes[0].set_title(f"{run.experiment.algo} on {run.experiment.env}", **AS_WRITTEN)
    figure.axes[-1].set_xlabel("steps")
    save_figure(figure, run.curve)


def _curves(run: Run, metrics: dict[str, str]) -> dict[str, pd.Series]:
    """Those that the run has logged, by label."""
    found = {}
    for label, metric in metrics.items():
        with suppress(LookupError):
            found[label] = curve(run, metric)
    return found
