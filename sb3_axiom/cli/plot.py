"""Plot the learning curves of one run or many."""

import argparse

from sb3_axiom.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", default=["logs"], metavar="FOLDER", help="runs, or folders of them (default: logs)")
    add("--metric", default="return", help="return (default), length, a monitored info key, or a key of the logger")
    add("-x", "--x-axis", choices=["steps", "time"], default="steps", help="time is seconds of training")
    add("-w", "--window", type=options.count, metavar="N", help="episodes to average over (default: 20)")
    add("-o", "--output", default="curves.png", metavar="FILE", help="a PNG, SVG or PDF file (default: curves.png)")
    add("--csv", metavar="FILE", help="also write the plotted numbers, as a tidy table")


def run(args: argparse.Namespace) -> None:
    import pandas as pd

    from sb3_axiom.files import atomic_write
    from sb3_axiom.zoo.plots.curves import LIMIT, of_limits, of_objectives, summarise
    from sb3_axiom.zoo.plots.figures import draw, save_figure
    from sb3_axiom.zoo.runs.folder import find_runs
    from sb3_axiom.zoo.runs.history import csv_cell

    runs = {each.folder.resolve(): each for folder in args.folders for each in find_runs(folder)}
    x = "seconds" if args.x_axis == "time" else "steps"
    table = summarise(list(runs.values()), args.metric, x, args.window)
    if args.metric == "return":
        others = (each for tables in (of_objectives, of_limits) for each in tables(list(runs.values()), x))
        table = pd.concat([table, *others], ignore_index=True)
    save_figure(draw(table), args.output)
    if args.csv:
        with atomic_write(args.csv) as file:
            table.map(csv_cell).to_csv(file, index=False)
    for last in table[~table["group"].str.startswith(LIMIT)].groupby(["env", "metric", "group"]).tail(1).itertuples():
        band = f" (95%: {last.low:.4g} to {last.high:.4g}, {last.runs} runs)" if last.runs > 1 else ""
        print(f"{last.env}, {last.group}: last {last.metric} {last.iqm:.4g}{band}")
    print(f"Wrote {' and '.join(filter(None, [args.output, args.csv]))}")
