"""Play episodes with a trained model or an ONNX file, and report the returns."""

import argparse
import json
import sys
import warnings
from contextlib import ExitStack, closing, redirect_stdout
from itertools import islice
from typing import Any

from sb3_axiom.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_policy_flags(parser, "a run folder, a model's zip or an ONNX file", options.FRESH_SEED)
    add = parser.add_argument
    length = parser.add_mutually_exclusive_group().add_argument
    length("--episodes", "--eval-episodes", type=options.count, default=10, metavar="N", help="default: 10")
    length("-n", "--n-timesteps", type=options.count, metavar="N", help="play whole episodes until N steps are done")
    acting = parser.add_mutually_exclusive_group().add_argument
    acting("--deterministic", action="store_true", help="act greedily (the default, except in Atari games)")
    acting("--stochastic", action="store_true", help="act as in training")
    add("--info-key", metavar="KEY", help="also report this key's sum over an episode (default: the run's --best-on)")
    add("--baseline", metavar="MODULE:NAME", help="your own rule, a function or a class, to play the same episodes")
    add("--trace", type=options.ending_in(".png"), metavar="FILE", help="draw the first episode over time")
    add("--worst", action="store_true", help="have --gif and --trace show the policy's worst episode instead")
    add("--json", action="store_true", help="print the result as JSON, and nothing else")
    showing = parser.add_mutually_exclusive_group().add_argument
    showing("--gif", type=options.ending_in(".gif"), metavar="FILE", help="record the first episode")
    showing("--render", action="store_true", help="show the episodes in a window")
    add("--no-render", action="store_false", dest="render", help="show no window (the default)")


def run(args: argparse.Namespace) -> None:
    if args.worst and not (args.gif or args.trace):
        raise ValueError("--worst chooses the episode of --gif or --trace; give one of them")
    if args.baseline and args.episodes < 2:
        raise ValueError("--baseline needs at least 2 episodes, for the interval of the difference")
    with redirect_stdout(sys.stderr if args.json else sys.stdout), ExitStack() as cleanup:  # An environment may print.
        result, lines = _evaluate(args, cleanup)
    print(json.dumps(result) if args.json else "\n".join(lines))


def _evaluate(args: argparse.Namespace, cleanup: ExitStack) -> tuple[dict[str, Any], list[str]]:
    """The result for a program, and for a reader."""
    from sb3_axiom.zoo.plots.figures import save_figure
    from sb3_axiom.zoo.plots.trace import draw_traces
    from sb3_axiom.zoo.runs import limits, measures
    from sb3_axiom.zoo.runs.players import load_player, rule_player
    from sb3_axiom.zoo.runs.trained import run_of

    rendering = {"render_mode": "rgb_array" if args.gif else "human"} if args.gif or args.render else {}
    source, choice = options.find_source(args), options.env_choice(args, **rendering)
    player = load_player(source, choice, args.load_best, args.device, args.algo if args.source else None)
    players, experiment, trained_in = {"policy": player}, player.experiment, run_of(player.path)
    cleanup.enter_context(closing(player.env))
    if args.baseline:
        unseen = options.env_choice(args).experiment(player.path, trained_in, experiment.algo)
        players["baseline"] = rule = rule_player(args.baseline, unseen)
        cleanup.enter_context(closing(rule.env))
    traces = {name: each.env.env_method("trace_episodes")[0] for name, each in players.items() if args.trace}
    info_key = args.info_key or experiment.best_on
    limited = limits.limits_of(player.policy)
    keys = list(dict.fromkeys(filter(None, [info_key, *experiment.info_keys, *limited])))

    episodes, shown = _play(args, player, keys)
    if trained_in and 0 <= experiment.seed - args.seed < len(episodes):
        warnings.warn(
            f"the run trained on the seed {experiment.seed}; leave out --seed for fresh episodes", stacklevel=2
        )
    result = {"model": str(player.path), "env": experiment.env, "seed": args.seed, **_summary(episodes, info_key)}
    columns = measures.columns_of(episodes)
    lines = [f"{player.path} on {experiment.env}, {len(episodes)} episodes: {_describe(episodes)}"]
    lines += _add_limits(result, episodes, limited)
    if args.baseline:
        if len(episodes) < 2:
            raise ValueError("--baseline needs at least 2 episodes, and -n gave one; raise it")
        theirs = list(islice(rule.play(args.seed, True, keys), len(episodes)))
        result["baseline"] = {"rule": args.baseline, **_summary(theirs, info_key)}
        result["differences"] = measures.differences(measures.columns_of(theirs), columns)
        lines.append(f"baseline {args.baseline} on the same episodes: {_describe(theirs)}")
        lines += _add_limits(result["baseline"], theirs, limited)
        for name, found in result["differences"].items():
            lines.append(f"{measures.label(name)}, policy less baseline: {measures.describe_difference(name, found)}")
    if args.trace:
        title = f"{experiment.env}, seed {args.seed + shown}"
        save_figure(draw_traces({name: each[shown] for name, each in traces.items()}, title), args.trace)
    if args.worst:
        result["worst_seed"] = args.seed + shown
        lines.append(f"the worst episode has the seed {args.seed + shown}: {_describe([episodes[shown]])}")
    return result, lines


def _play(args: argparse.Namespace, player: Any, keys: list[str]) -> tuple[list[Any], int]:
    """The policy's episodes, and the number of the one to show. That one's GIF is written."""
    from sb3_axiom.zoo.plots.gif import GifRecorder
    from sb3_axiom.zoo.runs import measures

    def add_frame() -> None:
        if args.gif and (args.worst or not episodes):
            recording.add_frame()

    episodes: list[Any] = []
    recording, steps, shown = GifRecorder(player.env), 0, None
    deterministic = args.deterministic or (False if args.stochastic else None)
    for episode in player.play(args.seed, deterministic, keys, add_frame):
        rank = measures.rank(measures.means_of(measures.columns_of([episode])), player.experiment.best_on)
        if shown is None or (args.worst and rank < shown[0]):
            shown = rank, len(episodes), recording
        episodes.append(episode)
        recording, steps = GifRecorder(player.env), steps + episode.length
        if steps >= args.n_timesteps if args.n_timesteps else len(episodes) == args.episodes:
            break
    assert shown
    if args.gif:
        shown[2].save(args.gif)
    return episodes, shown[1]


def _summary(episodes: list[Any], info_key: str | None) -> dict[str, Any]:
    import numpy as np

    from sb3_axiom.zoo.runs import measures

    rewards, lengths = [each.reward for each in episodes], [each.length for each in episodes]
    means = measures.means_of(measures.columns_of(episodes))
    result = {"episodes": len(episodes), "mean_reward": np.mean(rewards), "std_reward": np.std(rewards), "means": means}
    result |= {"mean_length": np.mean(lengths), "rewards": rewards, "lengths": lengths}
    if measures.SUCCESS in means:
        result["success_rate"] = means[measures.SUCCESS]
    if info_key:
        scores = [each.totals[info_key] for each in episodes]
        result |= {"info_key": info_key, "mean_score": np.mean(scores), "scores": scores}
    return result


def _add_limits(summary: dict[str, Any], episodes: list[Any], limited: dict[str, Any]) -> list[str]:
    """Put each cost's verdict into the summary, and give a line for each."""
    from sb3_axiom.zoo.runs import limits

    found = limits.judge(episodes, limited)
    summary |= {"limits": found} if found else {}
    return [f"  {limits.describe(*item)}" for item in found.items()]


def _describe(episodes: list[Any]) -> str:
    from sb3_axiom.zoo.runs import measures

    length = sum(each.length for each in episodes) / len(episodes)
    return f"{measures.describe(measures.columns_of(episodes), len(episodes) > 1)}, length {length:.1f}"
