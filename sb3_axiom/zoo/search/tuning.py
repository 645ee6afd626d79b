"""Hyperparameter search with Optuna."""

import dataclasses
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_axiom.files import check_format_version
from sb3_axiom.zoo.config.blocks import Config, override, tidy
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.yaml_files import to_yaml, write_yaml
from sb3_axiom.zoo.runs.building import build
from sb3_axiom.zoo.runs.callbacks import Evaluate
from sb3_axiom.zoo.runs.evaluation import Episode
from sb3_axiom.zoo.runs.folder import lock
from sb3_axiom.zoo.search import space as search
from sb3_axiom.zoo.search.cluster import reservation
from sb3_axiom.zoo.search.home import Home, check_reach
from sb3_axiom.zoo.search.workers import JobError, run_jobs

try:
    import optuna
    from optuna.trial import FrozenTrial, TrialState

    from sb3_axiom.zoo.search.journal import open_journal
except ImportError:
    raise ImportError('tuning needs Optuna: pip install "sb3-axiom[tune]"') from None

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Study:
    """A search around an experiment, kept in a folder so that it can go on later.

    :param space: The values to try, by key; see ``search.check_space``.
    :param n_evaluations: Evaluations in a trial. A poor trial is pruned at one of them; the last gives its score.
    :param n_startup_trials: Random trials, none of which is pruned by the median, before the search begins.
    """

    experiment: Experiment
    space: Config
    folder: Path
    sampler: str = "tpe"
    pruner: str = "median"
    n_evaluations: int = 5
    n_startup_trials: int = 10

    @property
    def best_config(self) -> Path:
        return self.folder / "best.yml"

    def check(self) -> None:
        """Try each choice, and each end of a range, against the config."""
        search.check_space(self.space)
        self._extremes()

    def _extremes(self) -> list[Experiment]:
        chosen = [{key: value} for key, values in self.space.items() for value in search.extremes(values)]
        return [dataclasses.replace(self.experiment, config=self._config(each)) for each in chosen]

    def _config(self, chosen: Config) -> Config:
        config = override(self.experiment.config, tidy(chosen, Path()))
        return dataclasses.replace(self.experiment, config=config).resolved().config

    def load(self, seed: int = 0, home: Home | None = None) -> optuna.Study:
        """The Optuna study. Its journal file needs no database.

        :param home: In a job on Ray, the way to the folder.
        """
        sampler: Any = optuna.samplers.RandomSampler(seed)
        if self.sampler == "tpe":
            sampler = optuna.samplers.TPESampler(n_startup_trials=self.n_startup_trials, seed=seed)
        pruners = {
            "median": optuna.pruners.MedianPruner(self.n_startup_trials, n_warmup_steps=self.n_evaluations // 3 + 1),
            "halving": optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
            "none": optuna.pruners.NopPruner(),
        }
        return optuna.create_study(
            storage=optuna.storages.JournalStorage(open_journal(self.folder / "study.log", home)),
            study_name="sb3-axiom",
            direction="maximize",
            sampler=sampler,
            pruner=pruners[self.pruner],
            load_if_exists=True,
        )

    def run(
        self, n_trials: int, n_jobs: int | None = None, on_ray: bool = False, gpus: float | None = None
    ) -> Generator[FrozenTrial, None, None]:
        """Bring the study to ``n_trials`` trials, yielding each as it ends and keeping ``best.yml`` up to date.

        :param gpus: On Ray, the share of a GPU that each trial reserves.
        """
        with build(dataclasses.replace(self.experiment.resolved(), vec_env="dummy")):
            pass  # So that a mistake leaves no folder.
        reserved, home = {}, None
        if on_ray:
            check_reach(self._extremes(), [self.folder])
            reserved, home = reservation(self.experiment, gpus), Home([self.folder])
        self.folder.mkdir(parents=True, exist_ok=True)
        with lock(self.folder):
            # Optuna's own lock outlives a process that was killed, and would be waited for.
            (self.folder / "study.log.lock").unlink(missing_ok=True)
            study = self.load()
            self._check_same(study)
            _fail_lost_trials(study)
            self._write_best(study)
            ended = [trial for trial in study.trials if trial.state != TrialState.FAIL or "error" in trial.user_attrs]
            first = len(study.trials)
            jobs = range(first, first + n_trials - len(ended))
            with closing(
                run_jobs(partial(self._run_trial, home), jobs, n_jobs, on_ray, lambda _: reserved)
            ) as outcomes:
                for _, outcome in outcomes:
                    if isinstance(outcome, JobError):
                        raise ValueError(f"a trial could not run: {outcome}")
                    self._write_best(study)
                    yield study.trials[outcome]
            _fail_lost_trials(study)

    def _check_same(self, study: optuna.Study) -> None:
        """Scores from different settings cannot be compared."""
        keys = ("algo", "env", "best_on", "eval_episodes", "eval_env_kwargs")
        settings = {key: getattr(self.experiment, key) for key in keys} | self.experiment.resolved().config
        settings |= {"search space": self.space, "n_evaluations": self.n_evaluations}
        texts = {key: to_yaml(value) for key, value in settings.items()}
        if "settings" not in study.user_attrs:
            study.set_user_attr("format_version", FORMAT_VERSION)
            study.set_user_attr("settings", texts)
        check_format_version(self.folder, "study", study.user_attrs["format_version"], FORMAT_VERSION)
        stored = study.user_attrs["settings"]
        # An argument that a later release adds is no change, unless the config names it.
        if changed := sorted(key for key in {*stored, *self.experiment.config} if stored.get(key) != texts.get(key)):
            raise ValueError(f"the study in {self.folder} has another {', '.join(changed)}; give a new --study-name")

    def _write_best(self, study: optuna.Study) -> None:
        if study.get_trials(states=[TrialState.COMPLETE]):
            chosen = search.suggest(optuna.trial.FixedTrial(study.best_params), self.space)
            write_yaml(self.best_config, {self.experiment.env: self._config(chosen)})

    def _run_trial(self, home: Home | None, index: int) -> int:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (self.experiment.seed + index) % 2**31
        study = self.load(seed, home)
        trial = study.ask()
        try:
            study.tell(trial, self._score(trial, seed))
        except optuna.TrialPruned:
            study.tell(trial, state=TrialState.PRUNED)
        except Exception as error:  # Such as settings under which the learner diverges.
            trial.set_user_attr("error", " ".join(str(error).split()))
            study.tell(trial, state=TrialState.FAIL)
        return trial.number

    def _score(self, trial: optuna.Trial, seed: int) -> float:
        config = self._config(search.suggest(trial, self.space))
        budget = config["n_timesteps"]
        eval_freq = math.ceil(budget / self.n_evaluations)
        experiment = dataclasses.replace(self.experiment, config=config, seed=seed, eval_freq=eval_freq)
        scores: dict[int, float] = {}

        def report(step: int, episodes: list[Episode]) -> None:
            scores[step] = float(np.mean([episode.score for episode in episodes]))
            trial.report(scores[step], len(scores))
            if step < budget and trial.should_prune():
                raise optuna.TrialPruned

        with build(experiment) as learner:
            evaluate = Evaluate(experiment, learner.eval_env, report)  # type: ignore[arg-type]
            learner.model.set_logger(Logger(None, []))
            learner.model.learn(budget, [*learner.callbacks, evaluate])
            evaluate.finish()
        return scores[max(scores)]


def _fail_lost_trials(study: optuna.Study) -> None:
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
