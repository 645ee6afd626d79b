"""Drawing an episode over time, for one policy or several."""

import math
from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from sb3_axiom.zoo.plots.labels import AS_WRITTEN, add_legend
from sb3_axiom.zoo.runs.monitors import Trace

MAX_PANELS = 30


def draw_traces(traces: Mapping[str, Trace], title: str) -> Figure:
    """A panel for the return so far, and for each number of the action, the observation and ``info``."""
    tables = {name: pd.DataFrame(trace) for name, trace in traces.items()}
    for table in tables.values():
        table.insert(0, "return so far", table["reward"].cumsum())
    both = pd.concat(tables.values())
    names = [*both]
    if len(names) > MAX_PANELS:  # Those that never change are the first to go.
        names.sort(key=lambda name: both[name].nunique() < 2)
    if len(names) > MAX_PANELS:
        title, names = f"{title} (the first {MAX_PANELS} of {len(names)} signals)", names[:MAX_PANELS]
    n_columns = math.ceil(len(names) / 10)
    n_rows = math.ceil(len(names) / n_columns)
    figure = Figure(figsize=(2 + 5 * n_columns, 1 + 1.3 * n_rows), layout="constrained")
    figure.suptitle(title, **AS_WRITTEN)
    for index, name in enumerate(names):
        panel = figure.add_subplot(n_rows, n_columns, index + 1, sharex=figure.axes[0] if index else None)
        for policy, table in tables.items():
            panel.plot(table.get(name, []), drawstyle="steps-post" if name.startswith("action") else None, label=policy)
        panel.set_title(name, loc="left", fontsize="small", **AS_WRITTEN)
        panel.grid(alpha=0.3)
    figure.supxlabel("step", fontsize="medium")
    add_legend(figure.axes[0], figure.axes[0].lines, fontsize="small")
    return figure
