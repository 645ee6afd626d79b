"""Estimate from a log whether a policy is better than the operator who wrote it."""

import argparse
import json

from sb3_axiom.cli import log_flags, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("policy", metavar="POLICY", help="a folder that fit wrote, an ONNX or safetensors file, a zip or a run folder")
    log_flags.add_log_flags(parser, "what was known before each decision (default: the policy's own columns)")
    add("--seed", type=options.integer, help="for the estimators (default: 0)")
    add("--json", action="store_true", help="print the estimate as JSON, and nothing else")


def run(args: argparse.Namespace) -> None:
    resolved = log_flags.resolve(args, args.policy)

    from sb3_axiom.offline import estimate
    from sb3_axiom.offline.folder import finite

    with log_flags.speaking_of_flags():
        result = estimate(args.policy, log_flags.source_of(resolved), resolved["gamma"], resolved["seed"])
    print(json.dumps(finite(result.to_dict())) if args.json else log_flags.as_flags(str(result)))
