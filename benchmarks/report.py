"""Rewrite the learning tables in docs/benchmarks.md, and their picture, from learning.jsonl.

python benchmarks/report.py
"""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from learning import TASKS, read_results
from matplotlib.figure import Figure
from scipy import stats

from sb3_axiom.files import atomic_write
from sb3_axiom.zoo.plots.curves import aggregate
from sb3_axiom.zoo.plots.figures import save_figure

DOCS = Path(__file__).parent.parent / "docs"
BLOCK = re.compile(r"(?<=<!-- report.py -->\n).*(?=<!-- end -->)", re.DOTALL)
LABELS = {"defaults": "our defaults", "zoo": "our zoo config", "sb3": "SB3, tuned"}
#: RL Zoo's published results for sb3-contrib's QR-DQN, each the greedy return of one run.
PUBLISHED_QRDQN = {"CartPole-v1": 500, "MountainCar-v0": -106.0, "LunarLander-v3": "70, on v2"}


def cells():
    """The rows of each task and column."""
    grouped = defaultdict(list)
    for (task, column, _), row in sorted(read_results().items()):
        grouped[task, column].append(row)
    return grouped


def final_return(rows):
    """The mean over seeds, with a 95% t interval."""
    finals = [row["final"] for row in rows]
    if len(finals) < 2:
        return f"{finals[0]:.1f} (one seed)" if finals else ""
    text = f"{np.mean(finals):.1f} ± {stats.sem(finals) * stats.t.ppf(0.975, len(finals) - 1):.1f}"
    return text if len(finals) == 5 else f"{text} ({len(finals)} seeds)"


def seconds_to(threshold, rows):
    """For each seed, when its curve first reached the threshold; infinity if it never did."""
    return [
        min((s for s, r in zip(x["seconds"], x["returns"], strict=True) if r >= threshold), default=np.inf)
        for x in rows
    ]


def time_to(threshold, rows, baseline):
    if not rows:
        return ""
    times = seconds_to(threshold, rows)
    median, count = np.median(times), f"{np.isfinite(times).sum()} of {len(times)}"
    if np.isinf(median):
        return f"never ({count})"
    text = f"{median:.1f} ({count})"
    if not baseline or baseline is rows or len({row["cpu"] for row in rows + baseline}) > 1:
        return text
    return f"{text}, {np.median(seconds_to(threshold, baseline)) / median:.1f}× sooner"


def table(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return re.sub(r"(?<= )-(?=\d)", "−", "\n".join(lines)) + "\n"


def tables(runs):
    finals = [
        [f"{name}, {task.budget:,} steps", *(final_return(runs[name, x]) for x in LABELS)]
        for name, task in TASKS.items()
    ]
    times = [
        [f"{name}, {task.threshold}", *(time_to(task.threshold, runs[name, x], runs[name, "sb3"]) for x in LABELS)]
        for name, task in TASKS.items()
    ]
    quantiles = [
        [name, *(final_return(runs[name, x]) for x in ("qrdqn_defaults", "qrdqn")), figure]
        for name, figure in PUBLISHED_QRDQN.items()
    ]
    return "\n".join([
        "",
        table(["final return", *LABELS.values()], finals),
        table(["seconds to the threshold", *LABELS.values()], times),
        table(["QR-DQN's final return", LABELS["defaults"], LABELS["zoo"], "RL Zoo's one run"], quantiles),
        "",
    ])  # fmt: skip


def picture(runs):
    figure = Figure(figsize=(11, 6), layout="constrained")
    *panels, key = figure.subplots(2, 3).flat
    lines = {}
    for panel, (name, task) in zip(panels, TASKS.items(), strict=True):
        for number, (column, label) in enumerate(LABELS.items()):
            if rows := runs[name, column]:
                band = aggregate([pd.Series(row["returns"]) for row in rows])
                seconds = np.median([row["seconds"] for row in rows], axis=0)
                (lines[label],) = panel.plot(seconds, band["iqm"], color=f"C{number}")
                panel.fill_between(seconds, band["low"], band["high"], color=f"C{number}", alpha=0.2, linewidth=0)
        lines["threshold"] = panel.axhline(task.threshold, color="grey", linestyle=":")
        panel.set(title=name, xscale="log", xlabel="seconds on one core", ylabel="greedy return")
        panel.grid(alpha=0.3)
    key.axis("off")
    key.legend(lines.values(), lines.keys(), loc="center", frameon=False, fontsize="large")
    return figure


if __name__ == "__main__":
    page = DOCS / "benchmarks.md"
    text = BLOCK.sub(tables(cells()), page.read_text(encoding="utf-8"))
    with atomic_write(page) as file:
        file.write(text.encode())
    save_figure(picture(cells()), DOCS / "img" / "learning.png")
