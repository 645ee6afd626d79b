"""Write an operator's log, or find what a policy that was fitted to one really earns."""

import argparse
from collections.abc import Sequence

from axiom_operators import PLANTS, make_log, operator_return, true_return, write_log
from axiom_operators.logs import NOISE


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m axiom_operators", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    log, score = commands.add_parser("log", help="write a log"), commands.add_parser("score", help="play a policy")
    for command in (log, score):
        command.add_argument("plant", choices=PLANTS)
        command.add_argument(
            "--noise", type=float, default=NOISE, help=f"the operator's, from 0 to 1 (default: {NOISE})"
        )
        command.add_argument("--seed", type=int, default=0, help="(default: 0)")
    log.add_argument("file", help="a .csv, .csv.gz, .xlsx or .parquet file")
    log.add_argument("--rows", type=int, default=20_000, help="(default: 20000)")
    score.add_argument("file", help="an ONNX file that was fitted to this plant's log")
    args = parser.parse_args(argv)
    plant = PLANTS[args.plant]
    try:
        if args.command == "log":
            write_log(make_log(plant, args.rows, args.noise, args.seed), args.file)
            return
        from sb3_axiom.runtime import OnnxPolicy

        earned = true_return(plant, OnnxPolicy(args.file), noise=args.noise, seed=args.seed)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    logged = operator_return(plant, args.noise, seed=args.seed)
    print(f"operator {logged:.1f}, policy {earned:.1f}, best known {plant.best:.1f}")
    print(f"the policy closes {(earned - logged) / (plant.best - logged):.0%} of the gap")


if __name__ == "__main__":
    main()
