"""Check a new policy against the old one before a roll-out. The exit code is 3 if it fails."""

import argparse
import json
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sb3_axiom.checks import check_integer, check_number
from sb3_axiom.cli import options
from sb3_axiom.cli.export import load_model

FAILED = 3
#: Each part's flags, with their defaults.
_LOG_FLAGS = {"min_agreement": 0.0, "tolerance": 0.01}
_ENV_FLAGS = {"episodes": 50, "seed": 0, "max_drop": 0.0, "env_kwargs": []}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="an ONNX file, a run folder, a model's zip or a safetensors file")
    add("new", metavar="NEW", help="the same")
    add("--allow-interface-change", action="store_true", help="report a changed interface, but do not fail on it")
    add("--json", action="store_true", help="print the result as JSON, and nothing else")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules that register environments")
    add = parser.add_argument_group("actions on logged observations").add_argument
    add("--observations", metavar="LOG", help="logged steps (.npz, .csv), or an .npy array of observations")
    add("--min-agreement", type=float, metavar="SHARE", help="fail if they agree on less than this (default: 0)")
    add("--tolerance", type=float, metavar="SHARE", help="of a continuous action's range (default: 0.01)")
    add = parser.add_argument_group("returns on paired seeds").add_argument
    add("--env", help="the environment's id (default: the runs')")
    add("--env-kwargs", help="arguments of the environment", **options.PAIRS)
    add("--episodes", type=options.integer, metavar="N", help="for each policy; 0 for none (default: 50)")
    add("--seed", type=options.integer, help="of the first episode (default: 0)")
    add("--max-drop", type=float, metavar="RETURN", help="fail if NEW is surely worse by more than this (default: 0)")


def run(args: argparse.Namespace) -> int:
    from sb3_axiom.export.comparison import agreement, interface_changes
    from sb3_axiom.runtime import OnnxPolicy
    from sb3_axiom.zoo.config.registration import import_packages

    import_packages(args.gym_packages)
    sources = [Path(args.old), Path(args.new)]
    env_id = args.env or _env_of_runs(sources)
    _fill_flags(args, env_id)
    with tempfile.TemporaryDirectory() as folder:
        files = [_as_onnx(source, Path(folder, f"{index}.onnx")) for index, source in enumerate(sources)]
        old, new = map(OnnxPolicy, files)
        result: dict[str, Any] = {"interface_changes": interface_changes(old, new), "agreement": None, "returns": None}
        # After a change that fails the check anyway, the log or the env may suit only one of the two.
        if args.allow_interface_change or not result["interface_changes"]:
            if args.observations:
                if old.action_codec.description != new.action_codec.description:
                    raise ValueError("--observations needs two policies with the same action space")
                result["agreement"] = agreement(old, new, args.observations, args.tolerance)
            if env_id and args.episodes:
                playable = [f if s.suffix.lower() == ".safetensors" else s for s, f in zip(sources, files, strict=True)]
                result["returns"] = _returns(playable, env_id, args)
    result["failures"] = _failures(result, args)
    print(json.dumps(result) if args.json else _describe(result))
    return FAILED if result["failures"] else 0


def _env_of_runs(sources: list[Path]) -> str | None:
    from sb3_axiom.zoo.runs.folder import Run
    from sb3_axiom.zoo.runs.trained import run_of

    runs = [Run(source) if source.is_dir() else run_of(source) for source in sources]
    names = sorted({each.experiment.env for each in runs if each})
    if len(names) > 1:
        raise ValueError(f"the runs trained on {' and '.join(names)}; name the one to compare on with --env")
    return names[0] if names else None


def _fill_flags(args: argparse.Namespace, env_id: str | None) -> None:
    """Give the flags their defaults, and refuse one whose part of the check will not run."""
    plays = env_id is not None and args.episodes != 0
    for flags, runs, needed in (
        (_LOG_FLAGS, args.observations, "--observations"),
        (_ENV_FLAGS, plays, "--env and episodes"),
    ):
        for name, default in flags.items():
            if getattr(args, name) is None:
                setattr(args, name, default)
            elif not runs and (name, args.episodes) != ("episodes", 0):
                raise ValueError(f"--{name.replace('_', '-')} needs {needed}")
    check_number("--min-agreement", args.min_agreement, high=1)
    check_number("--tolerance", args.tolerance, high=1)
    check_number("--max-drop", args.max_drop)
    check_integer("--seed", args.seed, 0)
    if args.episodes:
        check_integer("--episodes", args.episodes, 2)


def _as_onnx(source: Path, scratch: Path) -> Path:
    from sb3_axiom.export import export_onnx

    return source if source.suffix.lower() == ".onnx" else export_onnx(load_model(source), scratch)


def _returns(sources: list[Path], env_id: str, args: argparse.Namespace) -> dict[str, Any]:
    from sb3_axiom.export.comparison import paired_difference
    from sb3_axiom.zoo.config.expressions import parse_pairs
    from sb3_axiom.zoo.runs.players import load_player

    given = parse_pairs("--env-kwargs", args.env_kwargs)
    with ExitStack() as stack:
        players, settings = [], []
        for source in sources:
            players.append(load_player(source, env_id=env_id, env_kwargs=given))
            stack.enter_context(closing(players[-1].env))
            experiment = players[-1].experiment
            settings.append({**experiment.config.get("env_kwargs", {}), **(experiment.eval_env_kwargs or {}), **given})
        if settings[0] != settings[1]:
            raise ValueError(f"the two would play with {settings[0]} and {settings[1]}; settle that with --env-kwargs")
        # Each episode has its own seed, so that a longer one does not shift those after it.
        seeds = range(args.seed, args.seed + args.episodes)
        old, new = ([next(player.play(seed, True)).reward for seed in seeds] for player in players)
    return {"env": env_id, **paired_difference(old, new)}


def _failures(result: dict[str, Any], args: argparse.Namespace) -> list[str]:
    failures = []
    if result["interface_changes"] and not args.allow_interface_change:
        failures.append("the interface has changed")
    if result["agreement"] and result["agreement"]["share"] < args.min_agreement:
        failures.append(f"the actions agree on less than {100 * args.min_agreement:g}%")
    if result["returns"] and not result["returns"]["high"] >= -args.max_drop:
        failures.append(f"the return has dropped by more than {args.max_drop:g}")
    return failures


def _describe(result: dict[str, Any]) -> str:
    lines = [f"interface: {change}" for change in result["interface_changes"] or ["the same"]]
    actions = returns = "not compared"
    if found := result["agreement"]:
        actions = f"the same on {found['share']:.2%} of {found['observations']:,} observations"
        if "largest_gap" in found:
            actions += f"; the largest gap is {found['largest_gap']:.2%} of a range"
    if found := result["returns"]:
        returns = (
            "{old:.2f} -> {new:.2f} on {episodes} paired episodes of {env}; "
            "the difference is {difference:+.2f} (95% interval {low:+.2f} to {high:+.2f})"
        ).format(**found)
    verdict = f"FAIL: {'; '.join(result['failures'])}" if result["failures"] else "PASS"
    return "\n".join([*lines, f"actions: {actions}", f"returns: {returns}", verdict])
