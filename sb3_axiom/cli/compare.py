"""Check a new policy against the old one before a roll-out. The exit code is 3 if it fails, and 4 if a log cannot tell."""

import argparse
import dataclasses
import json
import tempfile
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from sb3_axiom.checks import check_integer, check_number
from sb3_axiom.cli import log_flags, options
from sb3_axiom.cli.export import load_model
from sb3_axiom.files.fit_folder import policy_in

FAILED = 3
#: The exit code when a log was to judge the two, and cannot.
UNCLEAR = 4
#: Each part's flags, with their defaults.
_ACTION_FLAGS = {"min_agreement": 0.0, "tolerance": 0.01}
_RETURN_FLAGS = {"seed": options.FRESH_SEED, "max_drop": 0.0}
_ENV_FLAGS = {"episodes": 50, "env_kwargs": [], "wrappers": None, "best_on": None, "max_objective_drop": 0.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # _sort_words requires them, since --observations may have taken them for columns.
    add("old", metavar="OLD", help="an ONNX or safetensors file, a zip, a run's or a fit's folder").required = False
    add("new", metavar="NEW", help="the same").required = False
    log_flags.add_log_flags(parser, "with no LOG: one file of logged steps or an .npy array, to compare actions alone")
    add("--allow-interface-change", action="store_true", help="report a changed interface, but do not fail on it")
    add("--json", action="store_true", help="print the result as JSON, and nothing else")
    add = parser.add_argument_group("actions on logged observations").add_argument
    add("--min-agreement", type=float, metavar="SHARE", help="fail if they agree on less than this (default: 0)")
    add("--tolerance", type=float, metavar="SHARE", help="of a continuous action's range (default: 0.01)")
    add = parser.add_argument_group("returns, on paired seeds or from a LOG").add_argument
    options.add_env_flags(add)
    add("--episodes", type=options.integer, metavar="N", help="for each policy; 0 for none (default: 50)")
    add("--seed", type=options.integer, help=f"of the first episode (default: {options.FRESH_SEED}), and a LOG's (0)")
    add("--max-drop", type=float, metavar="RETURN", help="fail if NEW is surely worse by more than this (default: 0)")
    add("--best-on", metavar="INFO_KEY", help="the true objective, which NEW must not lose (default: the runs')")
    add("--max-objective-drop", type=float, metavar="X", help="as --max-drop, for that and for success (default: 0)")
    add("--limits", help="on costs, which NEW must keep (default: those that either was trained with)", **options.PAIRS)


def run(args: argparse.Namespace) -> int:
    from sb3_axiom.export.comparison import agreement, interface_changes
    from sb3_axiom.runtime import OnnxPolicy
    from sb3_axiom.zoo.config.expressions import parse_pairs
    from sb3_axiom.zoo.config.registration import import_packages
    from sb3_axiom.zoo.runs import limits

    import_packages(args.gym_packages)
    observed = _sort_words(args)
    resolved = log_flags.resolve(args, args.old, args.new) if args.logs or args.conf_file else None
    sources = [policy_in(Path(args.old)), policy_in(Path(args.new))]
    env_id = args.env or _env_of_runs(sources)
    _fill_flags(args, env_id, observed, resolved)
    with tempfile.TemporaryDirectory() as folder, log_flags.speaking_of_flags():
        files = [_as_onnx(source, Path(folder, f"{index}.onnx")) for index, source in enumerate(sources)]
        old, new = map(OnnxPolicy, files)
        result: dict[str, Any] = {"interface_changes": interface_changes(old, new)}
        limited = limits.strictest(*map(limits.limits_of, (old, new))) | parse_pairs("--limits", args.limits or [])
        result |= {"limits": {"new": limits.by_trial(new, limited)} if limited else None}
        result |= {"agreement": None, "returns": None, "estimates": None}
        # After a change that fails the check anyway, the log or the env may suit only one of the two.
        if args.allow_interface_change or not result["interface_changes"]:
            log = _read(old, resolved) if resolved else observed
            if log and old.action_codec.description == new.action_codec.description:
                result["agreement"] = agreement(old, new, log, args.tolerance)
            elif observed or args.min_agreement:
                raise ValueError(
                    f"{'--observations' if observed else '--min-agreement'} needs two policies with the same action space"
                )
            if resolved:
                result["estimates"] = _estimates(sources, resolved, args.max_drop)
            if env_id and args.episodes:
                result["returns"], result["limits"] = _returns(sources, files, env_id, args, limited)
    result["failures"] = _failures(result, args)
    result["verdict"], remark = _verdict(result, args)
    print(json.dumps(result) if args.json else _describe(result, remark))
    return FAILED if result["failures"] else UNCLEAR if resolved and result["verdict"] == "unclear" else 0


def _sort_words(args: argparse.Namespace) -> str | None:
    """The file that ``--observations`` names, if there is no LOG for it to name the columns of."""
    if args.new and (args.logs or args.conf_file):
        return None
    observed, *rest = args.observations or [None]
    words: list[Any] = [word for word in (args.old, args.new, *rest) if word]
    args.old, args.new = [*words, None, None][:2]
    if args.new is None:
        raise ValueError("name the two policies, OLD and NEW")
    if words[2:]:
        raise ValueError(
            "--observations names columns only after a LOG: sb3-axiom compare OLD NEW LOG --observations ..."
        )
    for name in (*log_flags.TABLE_FLAGS, "gamma"):
        if name != "observations" and getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs a log: sb3-axiom compare OLD NEW LOG ...")
    return observed


def _env_of_runs(sources: list[Path]) -> str | None:
    from sb3_axiom.zoo.runs.folder import Run
    from sb3_axiom.zoo.runs.trained import run_of

    runs = [Run(source) if source.is_dir() else run_of(source) for source in sources]
    names = sorted({each.experiment.env for each in runs if each})
    if len(names) > 1:
        raise ValueError(f"the runs trained on {' and '.join(names)}; name the one to compare on with --env")
    return names[0] if names else None


def _fill_flags(args: argparse.Namespace, env_id: str | None, observed: str | None, resolved: Any) -> None:
    """Give the flags their defaults, and refuse one whose part of the check will not run."""
    plays = env_id is not None and args.episodes != 0
    for flags, runs, needed in (
        (_ACTION_FLAGS, observed or resolved, "--observations or a LOG"),
        (_RETURN_FLAGS, plays or resolved, "--env and episodes, or a LOG"),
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
    check_number("--max-objective-drop", args.max_objective_drop)
    check_integer("--seed", args.seed, 0)
    if args.episodes:
        check_integer("--episodes", args.episodes, 2)


def _as_onnx(source: Path, scratch: Path) -> Path:
    from sb3_axiom.export import export_onnx

    return source if source.suffix.lower() == ".onnx" else export_onnx(load_model(source), scratch)


def _returns(
    sources: list[Path], files: list[Path], env_id: str, args: argparse.Namespace, limited: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """And how each of the two keeps the limits."""
    from sb3_axiom.zoo.runs import limits, measures
    from sb3_axiom.zoo.runs.players import load_player, onnx_player

    choice = dataclasses.replace(options.env_choice(args), env_id=env_id)
    with ExitStack() as stack:
        players = []
        for source, file in zip(sources, files, strict=True):
            is_weights = source.suffix.lower() == ".safetensors"
            players.append(onnx_player(file, source, choice) if is_weights else load_player(source, choice))
            stack.enter_context(closing(players[-1].env))
        settings = [x.experiment.config.get("env_kwargs", {}) | x.experiment.eval_env_kwargs for x in players]
        if settings[0] != settings[1]:
            raise ValueError(f"the two would play with {settings[0]} and {settings[1]}; settle that with --env-kwargs")
        named = [args.best_on] if args.best_on else [x.experiment.best_on for x in players]
        keys = [*named, *(key for x in players for key in x.experiment.info_keys if key != x.experiment.best_on)]
        played = (x.play(args.seed, True, list(dict.fromkeys(filter(None, [*keys, *limited])))) for x in players)
        old, new = (list(islice(x, args.episodes)) for x in played)
    found = measures.differences(measures.columns_of(old), measures.columns_of(new))
    judged = {"old": limits.judge(old, limited), "new": limits.judge(new, limited)} if limited else None
    returns = found.pop(measures.RETURN)
    return {"env": env_id, **returns, "others": found, "objectives": measures.objectives(found, named)}, judged


def _objectives(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The difference in each thing that says what the task really is, by its label."""
    from sb3_axiom.zoo.runs.measures import label

    returns = result["returns"]
    return {label(name): returns["others"][name] for name in returns["objectives"]} if returns else {}


def _gains_objective(result: dict[str, Any]) -> bool:
    """Then the return may fall, as it does when a policy gives up a loophole, or begins to keep a limit."""
    return any(found["low"] > 0 for found in _objectives(result).values()) or bool(_costs(result, "old", "broken"))


def _costs(result: dict[str, Any], policy: str, verdict: str) -> list[str]:
    """Those on whose limits one of the two has this verdict."""
    return [key for key, found in (result["limits"] or {}).get(policy, {}).items() if found["verdict"] == verdict]


def _read(policy: Any, resolved: dict[str, Any]) -> Any:
    from sb3_axiom.offline.estimator import read_for

    return read_for(policy, log_flags.source_of(resolved), resolved["gamma"]).log


def _estimates(sources: list[Path], resolved: dict[str, Any], max_drop: float) -> dict[str, Any]:
    from sb3_axiom.offline import estimate
    from sb3_axiom.offline.comparing import difference
    from sb3_axiom.offline.folder import finite

    before, after = (estimate(x, log_flags.source_of(resolved), resolved["gamma"], resolved["seed"]) for x in sources)
    return finite(difference(before, after, max_drop))


def _failures(result: dict[str, Any], args: argparse.Namespace) -> list[str]:
    failures = []
    if result["interface_changes"] and not args.allow_interface_change:
        failures.append("the interface has changed")
    failures += [f"NEW breaks the limit on {key}" for key in _costs(result, "new", "broken")]
    if result["agreement"] and result["agreement"]["share"] < args.min_agreement:
        failures.append(f"the actions agree on less than {100 * args.min_agreement:g}%")
    for name, found in _objectives(result).items():
        if found["high"] < -args.max_objective_drop:
            failures.append(f"{name}, the true objective, has dropped by more than {args.max_objective_drop:g}")
    if result["returns"] and not result["returns"]["high"] >= -args.max_drop and not _gains_objective(result):
        failures.append(f"the return has dropped by more than {args.max_drop:g}")
    if (found := result["estimates"]) and not found["doubt"] and found["high"] < -args.max_drop:
        failures.append(f"by the log, the return has dropped by more than {args.max_drop:g}")
    return failures


def _verdict(result: dict[str, Any], args: argparse.Namespace) -> tuple[str, str]:
    """Only what was shown passes: a return that holds up or, with none to go by, the agreement that was asked for."""
    if result["failures"]:
        return "fail", "; ".join(result["failures"])
    if keys := _costs(result, "new", "unclear"):
        advice = "play more episodes" if result["returns"] else "give --env"
        return "unclear", f"NEW may break the limit on {' and '.join(keys)}; {advice}"
    for name, found in _objectives(result).items():
        if found["low"] < -args.max_objective_drop:
            advice = "play more episodes, or say with --max-objective-drop how much is acceptable"
            return "unclear", f"the interval leaves room for a drop in {name}; {advice}"
    if _gains_objective(result):
        return "pass", ""
    returns, estimates = result["returns"], result["estimates"]
    if any(found and not found.get("doubt") and found["low"] >= -args.max_drop for found in (returns, estimates)):
        return "pass", ""
    if estimates and estimates["doubt"]:
        return "unclear", log_flags.as_flags(estimates["doubt"])
    if returns or estimates:
        advice = "play more episodes" if returns else "give a longer log"
        return (
            "unclear",
            f"the interval leaves room for a drop; {advice}, or say with --max-drop how much is acceptable",
        )
    if result["agreement"] and args.min_agreement:
        return "pass", "on the actions alone, as no return was compared"
    return "unchecked", "nothing here shows that NEW is as good as OLD; give --env, a LOG or --min-agreement"


def _describe(result: dict[str, Any], remark: str) -> str:
    from sb3_axiom.zoo.runs import limits
    from sb3_axiom.zoo.runs.measures import RETURN, describe_difference, label, number

    lines = [f"interface: {change}" for change in result["interface_changes"] or ["the same"]]
    actions = returns = "not compared"
    if found := result["agreement"]:
        actions = f"the same on {found['share']:.2%} of {found['observations']:,} observations"
        if "largest_gap" in found:
            actions += f"; the largest gap is {found['largest_gap']:.2%} of a range"
    if found := result["returns"]:
        returns = "{old:.2f} -> {new:.2f} on {episodes} paired episodes of {env}; the difference is ".format(**found)
        returns += describe_difference(RETURN, found)
    lines += [f"actions: {actions}", *([f"returns: {returns}"] if result["returns"] or not result["estimates"] else [])]
    for name, found in result["returns"]["others"].items() if result["returns"] else ():
        change = f"{number(name, found['old'])} -> {number(name, found['new'])}"
        lines.append(f"{label(name)}: {change}; the difference is {describe_difference(name, found)}")
    for name, costs in (result["limits"] or {}).items():
        lines += [f"{name.upper()}: {limits.describe(*item)}" for item in costs.items()]
    if found := result["estimates"]:
        for name in ("old", "new"):
            lines.append(
                f"{name.upper()} against the operator: {found[name]['verdict']}, with coverage {found[name]['coverage']:.0%}"
            )
        lines += map(log_flags.as_flags, found["findings"])
        if not found["doubt"]:
            lines.append(
                "returns, estimated from the log: {old[value]:.4g} -> {new[value]:.4g}; "
                "the difference is {difference:+.4g} (90% interval {low:+.4g} to {high:+.4g})".format(**found)
            )
    return "\n".join([*lines, result["verdict"].upper() + (f": {remark}" if remark else "")])
