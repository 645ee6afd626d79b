"""A saved policy, from a zip or an ONNX file, together with an environment to play in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_axiom import registry
from sb3_axiom.data import Transitions, record_demos
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.stock.views import view_of
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.registration import is_atari
from sb3_axiom.zoo.runs.baseline import RulePolicy
from sb3_axiom.zoo.runs.envs import make_raw_vec_env, was_stacked_last
from sb3_axiom.zoo.runs.evaluation import Episode, play
from sb3_axiom.zoo.runs.trained import EnvChoice, SavedModel, load_trained, run_of


@dataclass(frozen=True)
class Player:
    """``policy.predict`` takes the observations of ``env``, which was made from ``experiment``."""

    path: Path
    policy: Any
    env: VecEnv
    experiment: Experiment

    def play(
        self,
        seed: int,
        deterministic: bool | None = None,
        info_keys: Sequence[str] = (),
        before_step: Callable[[], object] | None = None,
    ) -> Iterator[Episode]:
        """Yield episodes for ever. Unless told otherwise it acts greedily, except a model in an Atari game."""
        if deterministic is None:
            deterministic = not (isinstance(self.policy, BaseAlgorithm) and is_atari(self.experiment.env))
        set_random_seed(seed)
        masks = view_of(self.experiment.cls).asks_env_for_masks
        return play(self.policy, self.env, deterministic, info_keys, masks, before_step, seed)


def load_player(
    source: Path, choice: EnvChoice, best: bool = False, device: str = "cpu", algo: str | None = None
) -> Player:
    """Load a run folder, a zip or an ONNX file. The last arguments are those of ``load_trained``."""
    if source.suffix.lower() == ".onnx" and not best:
        if algo or device not in ("cpu", "auto"):
            raise ValueError(f"--algo and --device do not apply to {source}, which onnxruntime plays on the CPU")
        return onnx_player(source, source, choice)
    trained = load_trained(source, best, device, algo)
    experiment = choice.experiment(trained.path, trained.run, trained.algo)
    return Player(trained.path, trained.model, trained.make_env(**vars(choice)), experiment)


def onnx_player(file: Path, path: Path, choice: EnvChoice) -> Player:
    """:param path: The file itself, or what it was exported from. If that lies in a run, the env is the run's."""
    policy, run = OnnxPolicy(file), run_of(path)
    names = {cls.__name__: name for name, cls in registry.algorithms().items()}
    # The algorithm decides only how masks reach the policy, and a class that is not installed is taken for one of ours.
    experiment = choice.experiment(path, run, names.get(policy.metadata["algorithm"], "dqn"))
    env = make_raw_vec_env(experiment, 1, experiment.eval_env_kwargs)
    choice.check_wrappers(path, run, policy.metadata["wrappers"], env)
    return Player(path, policy, env, experiment)


def rule_player(name: str, experiment: Experiment) -> Player:
    """The rule ``module:name`` in an experiment's evaluation env, with no normalisation and no frame stacking."""
    experiment = replace(experiment, algo="dqn", vec_env="dummy")  # Our classes take any nested observation.
    env = make_raw_vec_env(experiment, 1, experiment.eval_env_kwargs)
    return Player(Path(name), RulePolicy(name, env), env, experiment)


def record(trained: SavedModel, n_episodes: int, seed: int, choice: EnvChoice) -> Transitions:
    """A model's greedy episodes in its evaluation env, with observations as they were before normalisation."""
    if was_stacked_last(trained.statistics, trained.model.observation_space):
        raise ValueError(f"cannot record {trained.path}: it stacks frames after normalising them, and demos are raw")
    with closing(trained.make_env(**vars(choice))) as vec_env:
        if not view_of(trained.model).asks_env_for_masks:
            return record_demos(vec_env, trained.model, n_episodes, seed)
        # record_demos reads masks only from an env that it can wrap itself.
        (env,) = cast(DummyVecEnv, vec_env.unwrapped).envs

        def act(observation: Any) -> Any:
            seen = trained.vec_normalize.normalize_obs(observation) if trained.vec_normalize else observation
            masks = {"action_masks": env.get_wrapper_attr("action_masks")()}
            return trained.model.predict(seen, deterministic=True, **masks)[0]

        return record_demos(env, act, n_episodes, seed)
