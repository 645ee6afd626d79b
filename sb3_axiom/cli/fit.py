"""Learn a policy from a log, estimate whether it is better than the operator, and write it with a report."""

import argparse
import json
import os
import sys

from sb3_axiom.cli import log_flags, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    log_flags.add_log_flags(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="for the policy, the report and the estimate")
    add("--seed", type=options.integer, help="for the split, the models and the estimators (default: 0)")
    add(
        "--memory",
        type=_memory,
        metavar="STEPS",
        help="how far back the policy sees: auto (the default), on, off or a number",
    )
    add("--json", action="store_true", help="print estimate.json, and nothing else")


def _memory(word: str) -> str | int:
    words: dict[str, str | int] = {"auto": "auto", "on": True, "true": True, "off": False, "false": False}
    return words[word.lower()] if word.lower() in words else options.integer(word)


def run(args: argparse.Namespace) -> None:
    resolved = log_flags.resolve(args) | ({} if args.memory is None else {"memory": args.memory})

    from sb3_axiom.offline import fit
    from sb3_axiom.offline.folder import REPORT, check_folder, summary

    check_folder(args.output)
    with log_flags.speaking_of_flags():
        source, memory = log_flags.source_of(resolved), resolved.get("memory", "auto")
        result = fit(source, resolved["gamma"], resolved["seed"], progress_bar=sys.stderr.isatty(), memory=memory)
    logs = [os.path.abspath(log) if os.path.exists(log) else log for log in resolved["logs"]]
    result.save(args.output, {**resolved, "logs": logs})
    if args.json:
        print(json.dumps(summary(result)))
    else:
        print(log_flags.as_flags(str(result)))
        print(f"Wrote the policy to {args.output}. Read {os.path.join(args.output, REPORT)} before use.")
