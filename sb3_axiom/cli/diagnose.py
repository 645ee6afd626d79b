"""Say why a run does not learn, or what loophole it has found in its reward."""

import argparse
import dataclasses
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder: finished, stopped or still training")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON, and nothing else")


def run(args: argparse.Namespace) -> None:
    from sb3_axiom.zoo.runs.findings import diagnose_run, report
    from sb3_axiom.zoo.runs.folder import Run, is_run

    path = Path(args.run)
    if path.is_file() and is_run(path.parent):
        raise ValueError(f"a diagnosis is of a whole run, and not of one of its files; give its folder, {path.parent}")
    with redirect_stdout(sys.stderr):  # A module that the run names may print as it is imported.
        findings = diagnose_run(Run(path))
    print(json.dumps([dataclasses.asdict(each) for each in findings]) if args.json else report(findings))
