"""An experiment: everything that decides a run, as plain data that can be stored or sent to a worker."""

import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch as th

from sb3_axiom import registry
from sb3_axiom.checks import check_integer, check_option
from sb3_axiom.files import PathLike
from sb3_axiom.stock.views import view_of
from sb3_axiom.zoo.config import hyperparameters
from sb3_axiom.zoo.config.blocks import Config, as_number, find_block, override, tidy
from sb3_axiom.zoo.config.registration import import_packages, is_atari


@dataclass(frozen=True)
class Experiment:
    """The hyperparameters that were given, in ``config``, and the value of each of ``train``'s flags under its own name."""

    algo: str
    env: str
    config: Config
    defaults: str = "axiom"
    seed: int = field(default_factory=lambda: secrets.randbelow(2**31))
    device: str = "auto"
    num_threads: int | None = None
    vec_env: str = "dummy"
    gym_packages: list[str] = field(default_factory=list)
    eval_freq: int = 25_000
    eval_episodes: int = 5
    n_eval_envs: int = 1
    eval_env_kwargs: Config | None = None
    best_on: str | None = None
    save_freq: int | None = None
    save_replay_buffer: bool = False
    trained_agent: str | None = None
    tensorboard_log: str | None = None
    log_interval: int | None = None
    verbose: int = 1
    baseline: str | None = None

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0)
        if self.seed >= 2**32:
            raise ValueError(f"seed must be below 2**32, not {self.seed}")
        check_integer("--eval-episodes", self.eval_episodes, 1)
        check_integer("--n-eval-envs", self.n_eval_envs, 1)
        check_integer("verbose", self.verbose, 0)
        check_option("--defaults", self.defaults, ("axiom", "sb3"))
        check_option("--vec-env", self.vec_env, ("dummy", "subproc", "ray"))
        try:
            th.device("cpu" if self.device == "auto" else self.device)
        except (RuntimeError, TypeError):
            raise ValueError(f"device must be auto, cpu, cuda or another of torch's, not {self.device!r}") from None
        if self.eval_freq <= 0 and (self.best_on or self.eval_env_kwargs or self.baseline):
            raise ValueError(
                "--baseline, --best-on and --eval-env-kwargs need evaluations; give an --eval-freq above 0"
            )

    @property
    def cls(self) -> Any:
        return registry.algorithm(self.algo)

    @property
    def info_keys(self) -> list[str]:
        """The ``info`` keys whose sums over an episode are shown wherever its return is."""
        return list(dict.fromkeys(filter(None, [self.best_on, *self.limits])))

    @property
    def limits(self) -> Config:
        return self.config.get("limits") or {}

    @property
    def env_name(self) -> str:
        """The env's id as the name of a file."""
        return file_name(self.env)

    def resolved(self) -> "Experiment":
        """The same, with every hyperparameter in ``config``. A trained agent keeps its own for those left out."""
        config = hyperparameters.typed(self.cls, self.config)
        filled = hyperparameters.resolve(self.cls, config, self.defaults == "sb3")
        return replace(self, config=config if self.trained_agent else filled)

    @classmethod
    def from_config(
        cls,
        algo: str,
        env: str,
        conf_file: PathLike | None = None,
        overrides: Config | None = None,
        **options: Any,
    ) -> "Experiment":
        """Read and check a zoo config. No environment is built.

        :param conf_file: A YAML file. Without one, the installed config of the algorithm is read.
        :param overrides: Hyperparameters that replace the file's.
        :param options: The other fields of an experiment.
        """
        import_packages(options.get("gym_packages") or ())
        algorithm = registry.algorithm(algo)
        file, block = find_block(algo, env, is_atari(env), Path(conf_file) if conf_file else None)
        try:
            config = tidy(block, file.parent if file else Path())
            config = override(config, tidy(overrides or {}, Path()))
            in_config = {key: as_number(config.pop(key, None), int) for key in hyperparameters.FLAG_KEYS}
            options = {**{key: value for key, value in in_config.items() if value is not None}, **options}
            config = hyperparameters.typed(algorithm, config)
            hyperparameters.resolve(algorithm, config, options.get("defaults") == "sb3")
        except (ValueError, TypeError, MemoryError) as error:
            source = " with ".join([str(file)] * bool(file) + ["the flags"] * bool(overrides))
            raise ValueError(f"{source or algo}: {error}") from error
        if options.get("save_replay_buffer") and not view_of(algorithm).has_replay_buffer:
            raise ValueError(f"--save-replay-buffer does not apply: {algo} has no replay buffer")
        if options.get("trained_agent") and not Path(options["trained_agent"]).exists():
            raise ValueError(f"there is no trained agent at {options['trained_agent']}")
        if options.get("trained_agent") and options.get("defaults") == "sb3":
            raise ValueError(
                "--defaults does not apply with -i: the agent keeps its settings where the config has none"
            )
        for key in ("trained_agent", "tensorboard_log"):
            if options.get(key):
                options[key] = str(Path(options[key]).resolve())
        return cls(algo, env, config, **options)


def file_name(env_id: str) -> str:
    """An env's id with the characters that a file's name cannot hold replaced, as in RL Zoo."""
    return env_id.replace("/", "-").replace(":", "-")
