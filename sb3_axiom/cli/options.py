"""Flags that several commands share. They have RL Zoo's names, and no defaults: those are ``Experiment``'s."""

import argparse
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_axiom.zoo.config.experiment import Experiment
    from sb3_axiom.zoo.runs.trained import EnvChoice

_FIELDS = (
    *("seed", "defaults", "device", "num_threads", "vec_env", "gym_packages", "eval_freq", "eval_episodes"),
    *("n_eval_envs", "best_on", "save_freq", "save_replay_buffer", "trained_agent", "tensorboard_log"),
    *("log_interval", "verbose", "baseline"),
)
#: The first seed of ``evaluate`` and ``compare``. Training and demonstrations tend to have small ones.
FRESH_SEED = 1_000_000_000
PAIRS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "KEY:VALUE"}


def integer(text: str) -> int:
    """A whole number, also when written as 1e5 or 100_000."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def count(text: str) -> int:
    """A whole number of at least 1."""
    if integer(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return integer(text)


def ending_in(suffix: str) -> Callable[[str], str]:
    """The type of a flag that names a file of one format."""

    def file(text: str) -> str:
        if Path(text).suffix.lower() != suffix:
            raise argparse.ArgumentTypeError(f"must end in {suffix}, and {text} does not")
        return text

    return file


def add_experiment_flags(parser: argparse.ArgumentParser, many: bool = False) -> None:
    """The flags that say what to train.

    :param many: Let ``--algo``, ``--env`` and ``-conf`` take several values.
    """
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+"} if many else {}
    add("--algo", help="dqn, qrdqn, sac, td3, hybrid, sb3_ppo, ...; 'sb3-axiom plugins' lists them all", **several)
    add("--env", help="the environment's id", **several)
    add("-conf", "--conf-file", metavar="FILE", help="a zoo config (default: the installed one)", **several)
    add("-params", "--hyperparams", help="hyperparameters that replace the config's", **PAIRS)
    add("--defaults", choices=["axiom", "sb3"], help="whose defaults fill what the config omits (default: axiom)")
    add("-n", "--n-timesteps", type=integer, metavar="N", help="the budget, in place of the config's")
    add("-f", "--log-folder", metavar="FOLDER", help="where the output goes (default: logs)")
    add("--device", help="a torch device (default: auto)")
    add("--num-threads", type=integer, metavar="N", help="torch's threads")
    add("--vec-env", choices=["dummy", "subproc", "ray"], help="where the envs step (default: dummy, this process)")
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="use this Ray cluster, or start one on this machine")
    add("--gym-packages", nargs="+", metavar="MODULE", help="modules that register environments")
    add("--env-kwargs", help="arguments of the environment", **PAIRS)
    add("--eval-env-kwargs", help="arguments that differ for the evaluation environment", **PAIRS)
    add("--eval-episodes", type=count, metavar="N", help="episodes in an evaluation (default: 5)")
    add("--n-eval-envs", type=count, metavar="N", help="environments for evaluation (default: 1)")
    add("--best-on", metavar="INFO_KEY", help="choose the best on this key's sum over an episode, not on the return")


def add_gpu_flag(parser: argparse.ArgumentParser) -> None:
    """The flag of the commands whose jobs may be Ray tasks."""

    def share(text: str) -> float:
        if not 0.001 <= float(text) <= 1:
            raise argparse.ArgumentTypeError(f"must be from 0.001 to 1, not {text}")
        return float(text)

    text = "on Ray, the part of a GPU that a job reserves (default: 1 with --device cuda, else none)"
    parser.add_argument("--gpus-per-job", type=share, metavar="SHARE", help=text)


def jobs_on_ray(args: argparse.Namespace, experiments: "list[Experiment]") -> bool:
    on_ray = bool(args.ray) or any(each.vec_env == "ray" for each in experiments)
    if args.gpus_per_job and not on_ray:
        raise ValueError("--gpus-per-job applies only with --ray; without it, --n-jobs says how many share the GPU")
    return on_ray


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that say what a run writes."""
    add = parser.add_argument
    add("-i", "--trained-agent", metavar="ZIP", help="start from this model")
    add("--baseline", metavar="MODULE:NAME", help="your own rule, which plays each evaluation's episodes too")
    add("-tb", "--tensorboard-log", metavar="FOLDER", help="write TensorBoard logs")
    add("--eval-freq", type=integer, metavar="N", help="steps between evaluations; -1 for none (default: 25000)")
    add("--save-freq", type=integer, metavar="N", help="steps between checkpoints; -1 for none (default: budget / 10)")
    add("--save-replay-buffer", action="store_true", default=None, help="keep the replay buffer of a finished run")
    add("--log-interval", type=integer, metavar="N", help="episodes between rows of metrics; -2 for none")


def fields(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of an experiment that were given as flags."""
    given = {name: getattr(args, name) for name in _FIELDS if getattr(args, name, None) is not None}
    if given.get("seed", 0) < 0:  # RL Zoo's way to ask for a random one.
        given["seed"] = secrets.randbelow(2**31)
    return given


def hyperparams(args: argparse.Namespace) -> dict[str, Any]:
    """The hyperparameters that were given as flags."""
    from sb3_axiom.zoo.config.expressions import parse_pairs

    given = parse_pairs("-params", args.hyperparams or [])
    given |= {f"env_kwargs.{key}": value for key, value in parse_pairs("--env-kwargs", args.env_kwargs or []).items()}
    if args.n_timesteps not in (None, -1):
        given["n_timesteps"] = args.n_timesteps
    return given


def read_experiment(args: argparse.Namespace, **replaced: Any) -> "Experiment":
    """The experiment that the flags describe, with some of them ``replaced``."""
    args = argparse.Namespace(**{**vars(args), **replaced})
    if not (args.algo and args.env):
        raise ValueError("name an algorithm and an environment, as in --algo dqn --env CartPole-v1")

    from sb3_axiom.zoo.config.experiment import Experiment
    from sb3_axiom.zoo.config.expressions import parse_pairs

    options = fields(args)
    if args.eval_env_kwargs:
        options["eval_env_kwargs"] = parse_pairs("--eval-env-kwargs", args.eval_env_kwargs)
    return Experiment.from_config(args.algo, args.env, args.conf_file, hyperparams(args), **options)


def refuse_with_resume(args: argparse.Namespace, allowed: tuple[str, ...]) -> None:
    """Refuse a flag that ``--resume`` would have to ignore."""
    allowed += ("resume", "command", "debug", "ray", "n_timesteps")
    for name, value in vars(args).items():
        if value is not None and value is not False and name not in allowed:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"--resume goes on with the run's own settings, so it takes no {flag}")


def add_env_flags(add: Callable[..., Any]) -> None:
    """The flags that say where a trained policy plays."""
    add("--env", help="the environment's id (default: the run's)")
    add("--env-kwargs", help="arguments of the environment", **PAIRS)
    add("--wrappers", nargs="*", metavar="CLASS", help="innermost first, each as in a config (default: the run's)")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules that register environments")


def env_choice(args: argparse.Namespace, **env_kwargs: Any) -> "EnvChoice":
    """What ``add_env_flags`` say, with further arguments of the environment."""
    from sb3_axiom.zoo.config.expressions import parse_pairs, parse_word
    from sb3_axiom.zoo.runs.trained import EnvChoice

    wrappers = args.wrappers and [parse_word("--wrappers", entry) for entry in args.wrappers]
    return EnvChoice(args.env, parse_pairs("--env-kwargs", args.env_kwargs or []) | env_kwargs, wrappers)


def add_policy_flags(parser: argparse.ArgumentParser, source: str, seed: int = 0) -> None:
    """The flags that say which trained policy plays, and where."""
    add = parser.add_argument
    add("source", nargs="?", metavar="PATH", help=f"{source}; or find the run with --algo, --env and -f")
    add("--algo", help="the algorithm's name")
    add("-f", "--folder", help="the log folder to look in (default: logs)")
    add("--exp-id", type=integer, metavar="N", help="the run's number (default: the latest)")
    add("--load-best", action="store_true", help="take best_model.zip, not the final model")
    add_env_flags(add)
    add("--seed", type=integer, default=seed, help=f"of the first episode (default: {seed})")
    add("--device", default="cpu", help="a torch device (default: cpu)")


def find_source(args: argparse.Namespace) -> Path:
    """The file or run folder that ``add_policy_flags`` name. It also imports ``--gym-packages``."""
    from sb3_axiom.zoo.config.experiment import file_name
    from sb3_axiom.zoo.config.registration import import_packages
    from sb3_axiom.zoo.runs.folder import latest_number

    import_packages(args.gym_packages)
    if args.source:
        if args.folder or args.exp_id:
            raise ValueError("give either a path, or -f and --exp-id")
        return Path(args.source)
    if not (args.algo and args.env):
        raise ValueError("give a run folder or a model's file, or else --algo and --env")
    parent = Path(args.folder or "logs", args.algo)
    number = args.exp_id or latest_number(parent, args.env)
    if not number:
        raise ValueError(f"there is no run of {args.env} in {parent}")
    return parent / f"{file_name(args.env)}_{number}"
