"""Building an experiment's model, environments and callbacks."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom import registry
from sb3_axiom.callbacks import load_checkpoint
from sb3_axiom.envs.normalization import restore_statistics, statistics_of
from sb3_axiom.stock.views import view_of
from sb3_axiom.stock.zips import algorithm_of
from sb3_axiom.zoo.config import hyperparameters
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.runs.envs import make_vec_env, was_stacked_last
from sb3_axiom.zoo.runs.players import Player, rule_player
from sb3_axiom.zoo.runs.trained import find_model, run_of, saved_normalizer

_ENV_KEYS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack")


@dataclass(frozen=True)
class Setup:
    """A model with its env, the env to evaluate it in, if any, the config's own callbacks, and the user's rule."""

    model: BaseAlgorithm
    eval_env: VecEnv | None
    callbacks: list[BaseCallback]
    baseline: Player | None = None


@contextmanager
def build(experiment: Experiment, checkpoint: Path | None = None) -> Iterator[Setup]:
    """Build all that a resolved experiment needs, writing nothing. The envs are closed when the block ends."""
    with ExitStack() as cleanup:
        if experiment.num_threads and experiment.num_threads > 0:
            cleanup.callback(th.set_num_threads, th.get_num_threads())
            th.set_num_threads(experiment.num_threads)
        if str(experiment.device).startswith("cuda") and not th.cuda.is_available():  # SB3 falls back in silence.
            warnings.warn(f"torch finds no {experiment.device} device, so this run is on the CPU", stacklevel=2)
        set_random_seed(experiment.seed)
        env, eval_env = make_vec_env(experiment, experiment.config["n_envs"]), None
        cleanup.callback(_close, env)
        if experiment.eval_freq > 0:
            eval_env = make_vec_env(experiment, experiment.n_eval_envs, experiment.eval_env_kwargs)
            cleanup.callback(_close, eval_env)
        if baseline := rule_player(experiment.baseline, experiment) if experiment.baseline else None:
            cleanup.callback(_close, baseline.env)
        if checkpoint:
            model = load_checkpoint(experiment.cls, checkpoint, env, experiment.device)
        else:
            model = _new_model(experiment, env)
        callbacks = [cls(**kwargs) for cls, kwargs in hyperparameters.class_list(experiment.config, "callback")]
        yield Setup(model, eval_env, callbacks, baseline)


def _close(env: VecEnv) -> None:
    with suppress(EOFError, OSError):  # A signal may have ended its subprocesses already.
        env.close()


def _new_model(experiment: Experiment, env: VecEnv) -> BaseAlgorithm:
    kwargs = hyperparameters.arguments(experiment.config, env.action_space)
    kwargs |= {"seed": experiment.seed, "device": experiment.device}
    if experiment.trained_agent:
        return _trained_agent(experiment, find_model(experiment.trained_agent), env, kwargs)
    return experiment.cls(hyperparameters.policy(experiment.config), env, **kwargs)


def _trained_agent(experiment: Experiment, path: Path, env: VecEnv, kwargs: dict[str, Any]) -> BaseAlgorithm:
    saver = registry.algorithm(algorithm_of(path))
    before, now = (run.experiment if (run := run_of(path)) else experiment).config, experiment.config
    if changes := [f"{key} was {before.get(key)}" for key in _ENV_KEYS if before.get(key) != now.get(key)]:
        warnings.warn(f"the env follows this config, and not that of {path}, whose {', '.join(changes)}", stacklevel=2)
    network = kwargs.pop("policy_kwargs", None) or {}
    # A constructor takes None for an empty mapping, and ``load`` does not.
    kwargs = {key: value for key, value in kwargs.items() if value is not None or not key.endswith("_kwargs")}
    model = view_of(experiment.cls).start_from(path, saver, env, kwargs)
    if different := [key for key, value in network.items() if model.policy_kwargs.get(key) != value]:
        warnings.warn(f"{path} keeps its own network; policy_kwargs {', '.join(different)} do not apply", stacklevel=2)
    source, target = saved_normalizer(saver, path, run), model.get_vec_normalize_env()
    if target is None and (source or view_of(model).statistics):
        raise ValueError(f"{path} was trained on normalised observations or rewards; set normalize in the config")
    settings = experiment.config.get("normalize")
    if target is not None and not (isinstance(settings, dict) and "gamma" in settings):
        target.gamma = model.gamma  # The config need not have one.
    if source:
        restore_statistics(target, statistics_of(source), keep_own=True)
    if view_of(model).has_replay_buffer and was_stacked_last(view_of(model).statistics, model.observation_space):
        raise ValueError(
            f"{path} stacks frames after normalising them, as in RL Zoo, and here an off-policy agent stacks them "
            "first; go on with it in RL Zoo"
        )
    if target is not None and any(each["count"] < 1 for each in statistics_of(target)["observations"].values()):
        warnings.warn(f"{path} has no observation statistics, so normalize changes what it sees", stacklevel=2)
    if (buffer := path.with_name("replay_buffer.pkl")).exists():
        try:
            model.load_replay_buffer(buffer)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{buffer} is damaged: {error}; remove it to start with an empty buffer") from error
    return model
