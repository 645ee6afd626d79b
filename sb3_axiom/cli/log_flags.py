"""The flags that say how to read a log, for ``fit``, ``estimate`` and ``compare``, and the YAML file that may hold them."""

import argparse
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sb3_axiom.checks import check_names
from sb3_axiom.cli import options
from sb3_axiom.files.fit_folder import estimate_of

_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations", "probabilities")
_READER = (
    *("episode", "order", "categories", "action_labels", "ends", "max_gap", "one_step", "outcomes"),
    *("date_format", "decimal", "separator", "encoding", "header", "sheet"),
)
#: The flags about columns and files.
TABLE_FLAGS = (*_FIELDS, *_READER)
DEFAULTS = {"gamma": 0.99, "seed": 0}
_ONE_COLUMN = ("rewards", "probabilities", "terminations", "truncations")


def add_log_flags(parser: argparse.ArgumentParser, observations: str = "what was known before each decision") -> None:
    """All but ``--seed``, whose meaning is the command's."""
    parser.add_argument(
        "logs",
        nargs="*",
        default=[],
        metavar="LOG",
        help="CSV, Excel or Parquet files or folders; or one .npz or Minari id",
    )
    parser.add_argument("-conf", "--conf-file", "--config", metavar="FILE", help="a YAML file of these flags, and logs")
    parser.add_argument(
        "--gamma", type=float, help="what a reward is worth one step earlier (default: a fit's own, or 0.99)"
    )
    add = parser.add_argument_group("a table's columns").add_argument
    add("--observations", nargs="+", metavar="COLUMN", help=observations)
    add("--actions", nargs="+", metavar="COLUMN", help="the decision: a label, numbers, or a label with its parameters")
    add("--rewards", metavar="COLUMN", help="what the decision earned")
    add("--probabilities", metavar="COLUMN", help="the chance that the logged action had (its propensity)")
    add(
        "--outcomes", nargs="+", metavar="COLUMN", help="unused columns that are results of the decision, and no causes"
    )
    add("--episode", nargs="*", metavar="COLUMN", help="the machine, site or run that a row belongs to")
    add("--order", nargs="*", metavar="COLUMN", help="the date, time or number of a row; with none, the file's order")
    add("--next-observations", nargs="*", metavar="COLUMN", help="(default: those of the following row)")
    add("--terminations", metavar="COLUMN", help="flags the rows on which an episode came to its end")
    add("--truncations", metavar="COLUMN", help="flags the rows after which one was cut")
    add(
        "--categories",
        nargs="+",
        metavar="COLUMN",
        help="columns that are categories or item ids, although they hold numbers",
    )
    add = parser.add_argument_group("reading a table").add_argument
    add("--ends", choices=["terminated", "truncated"], help="what an unflagged end is; truncated if the plant runs on")
    add("--one-step", action="store_const", const=True, help="each row is a decision by itself (a contextual bandit)")
    add("--max-gap", metavar="SPAN", help="cut an episode at a longer gap, such as 2h (default: auto)")
    add("--action-labels", help="the number of each label, for a policy that knows no labels", **options.PAIRS)
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, where the dates leave it open")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, where the numbers leave it open")
    add("--separator", metavar="CHARACTER", help="between the cells of a CSV file")
    add("--encoding", help="of a CSV file that is neither Unicode nor Windows-1252")
    add("--no-header", dest="header", action="store_const", const=False, help="columns go by position, from 0")
    add("--sheet", help="of a workbook that has several")


def resolve(args: argparse.Namespace, *policies: str) -> dict[str, Any]:
    """The flags over the YAML file over the defaults, in the form of that file.

    :param policies: Paths. The last that is a fit's folder, or lies in one, gives the default ``gamma``.
    """
    fits = [path for policy in policies if (path := estimate_of(Path(policy)))]
    defaults = DEFAULTS | ({"gamma": json.loads(fits[-1].read_bytes()).get("gamma")} if fits else {})
    given = {name: x for name in (*TABLE_FLAGS, *DEFAULTS) if (x := getattr(args, name)) is not None}
    if "action_labels" in given:
        given["action_labels"] = dict(map(_label, given["action_labels"]))
    with suppress(KeyError, ValueError):
        given["max_gap"] = float(given["max_gap"])
    resolved = defaults | (_read(Path(args.conf_file)) if args.conf_file else {}) | given
    if args.logs:
        resolved["logs"] = list(args.logs)
    if not resolved.get("logs"):
        raise ValueError("name the log's files, before any flag that takes several columns")
    return resolved


def _label(pair: str) -> tuple[str, float]:
    label, _, number = pair.rpartition(":")
    try:
        return label or pair, float(number if label else "")
    except ValueError:
        raise ValueError(f"--action-labels takes LABEL:NUMBER, not {pair!r}") from None


def _read(path: Path) -> dict[str, Any]:
    from sb3_axiom.zoo.config.yaml_files import read_yaml

    data = read_yaml(path)
    if not isinstance(data, dict):
        raise ValueError(f"{path} must hold the flags as keys, such as 'rewards: Profit'")
    data = {str(key).replace("-", "_"): value for key, value in data.items() if value is not None}
    check_names(str(path), data, ["logs", "memory", *TABLE_FLAGS, *DEFAULTS])
    logs = data.get("logs", [])
    # A Minari id is no path.
    beside = [
        (str(log), path.parent / Path(str(log)).expanduser()) for log in (logs if isinstance(logs, list) else [logs])
    ]
    return {**data, "logs": [str(file) if file.suffix or file.exists() else log for log, file in beside]}


def source_of(resolved: dict[str, Any]) -> dict[str, Any]:
    """What ``Transitions.load`` takes."""
    for name in _ONE_COLUMN:
        if isinstance(resolved.get(name), list):
            raise ValueError(f"{name} takes one column, not {resolved[name]}")
    columns = {name: resolved[name] for name in _FIELDS if name in resolved}
    logs = resolved["logs"]
    source = {"path": logs[0] if len(logs) == 1 else logs, **{x: resolved[x] for x in _READER if x in resolved}}
    return {**source, "columns": columns} if columns else source


def as_flags(text: str) -> str:
    """A message that advises Python's keywords, with the flags in their place."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2] or ""
        if value == "[]":
            return f"--{name} and no column"
        if value in ("'terminated'", "'truncated'"):
            value = value[1:-1]
        return f"--{name} {value.strip('[]').replace(', ', ' ') if value.startswith('[') else value}".strip()

    text = re.sub(r"columns=\{'(\w+)': (?:\.\.\.|\[\.\.\.\])\}", r"\1=", text)
    text = text.replace("header=False", "--no-header").replace("one_step=True", "--one-step")
    text = text.replace("memory=False", "--memory off")
    names = "|".join([*TABLE_FLAGS, *DEFAULTS, "memory"])
    return re.sub(rf"(?<![\w'\"-])({names})=(\[[^]]*\]|'[^']*'|\d+(?:\.\d+)?)?", flag, text)


@contextmanager
def speaking_of_flags() -> Iterator[None]:
    """Errors and warnings name the flags, and each warning shows once, however often the log is read."""
    show, shown = warnings.showwarning, set()

    def show_once(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show(as_flags(str(message)), *details, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show_once
        try:
            yield
        except ValueError as error:
            raise ValueError(as_flags(str(error))) from error
