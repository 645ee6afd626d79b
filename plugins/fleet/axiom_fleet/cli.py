"""The command ``sb3-axiom-fleet``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from axiom_fleet import ENV_ID
from axiom_fleet.fleet import Fleet


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-axiom-fleet", description="Tools for runs on BridgeFleet-v0.")
    commands = parser.add_subparsers(required=True, dest="command")
    report = commands.add_parser("report", help="draw a planner's report of a run")
    report.add_argument("run", type=Path, metavar="RUN_FOLDER", help="such as logs/qrdqn/BridgeFleet-v0_1")
    report.add_argument("-o", "--output", type=Path, help="folder for the pictures (default: RUN_FOLDER/report)")
    report.add_argument("--load-best", action="store_true", help="use best_model.zip, not the final model")
    report.add_argument("--episodes", type=int, default=5000, help="episodes to simulate (default: %(default)s)")
    report.add_argument("--risk", type=float, default=0.05, help="share of worst outcomes (default: %(default)s)")
    report.add_argument("--seed", type=int, default=0, help="seed of the simulation (default: %(default)s)")
    return parser


def _report(args: argparse.Namespace) -> None:
    # Imported here, so that --help does not wait for torch.
    from axiom_fleet.history import read_history
    from axiom_fleet.report import write_report
    from sb3_axiom.zoo import Run, load_trained

    run = Run(args.run)
    config = run.experiment.config
    if run.experiment.env != ENV_ID:
        raise ValueError(f"{args.run} is a run on {run.experiment.env}, not on {ENV_ID}")
    arguments = {key: value for key, value in config.get("env_kwargs", {}).items() if key != "render_mode"}
    for key in ("env_wrapper", "vec_env_wrapper", "frame_stack", "normalize", "max_episode_steps"):
        if config.get(key) or arguments.get(key):
            raise ValueError(
                f"{args.run} was trained with {key}, and the report plays the bare fleet; "
                "call axiom_fleet.report.write_report with a policy that applies it"
            )
    fleet = Fleet(**arguments)
    folder = args.output or run.folder / "report"
    model = load_trained(run.folder, best=args.load_best).model
    figures = write_report(model, fleet, folder, read_history(run), args.episodes, args.risk, args.seed)
    for name, value in figures.items():
        print(f"{name:<20}{value:>14,.2f}")
    print(f"The pictures are in {folder}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        _report(parser.parse_args(argv))
    except (ValueError, OSError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
