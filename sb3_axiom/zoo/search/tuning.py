"""Hyperparameter search with Optuna."""

import dataclasses
import math
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.logger import Logger

from sb3_axiom.files import check_format_version
from sb3_axiom.files.folders import lock
from sb3_axiom.learner.bounds import tolerated
from sb3_axiom.zoo.config.blocks import Config, override, tidy
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.yaml_files import to_yaml, write_yaml
from sb3_axiom.zoo.runs import measures
from sb3_axiom.zoo.runs.building import build
from sb3_axiom.zoo.runs.callbacks import Evaluate
from sb3_axiom.zoo.runs.evaluation import Episode
from sb3_axiom.zoo.runs.limits import limits_of
from sb3_axiom.zoo.search import space as search
from sb3_axiom.zoo.search.cluster import capacity, reservation
from sb3_axiom.zoo.search.home import check_reach
from sb3_axiom.zoo.search.journal import mend_journal
from sb3_axiom.zoo.search.workers import JobError, run_jobs

try:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
    from optuna.trial import FrozenTrial, TrialState
except ImportError:
    raise ImportError('tuning needs Optuna: pip install "sb3-axiom[tune]"') from None

FORMAT_VERSION = 1


class _Job(NamedTuple):
    """A trial as a worker gets it, with the trials that it is pruned against."""

    number: int
    seed: int
    chosen: Config
    earlier: list[FrozenTrial]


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

    def load(self) -> optuna.Study:
        """The Optuna study. Its journal file needs no database."""
        path = str(self.folder / "study.log")
        storage = optuna.storages.JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
        return self._create(storage=storage, study_name="sb3-axiom", load_if_exists=True)

    def _create(self, **options: Any) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruners = {
            "median": optuna.pruners.MedianPruner(self.n_startup_trials, n_warmup_steps=self.n_evaluations // 3 + 1),
            "halving": optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
            "none": optuna.pruners.NopPruner(),
        }
        return optuna.create_study(direction="maximize", pruner=pruners[self.pruner], **options)

    def run(
        self, n_trials: int, n_jobs: int | None = None, on_ray: bool = False, gpus: float | None = None
    ) -> Generator[FrozenTrial, None, None]:
        """Bring the study to ``n_trials`` trials, yielding each as it ends and keeping ``best.yml`` up to date.

        Only this process writes the study, so a worker needs no way to its folder, and cannot leave it half done.

        :param n_jobs: How many trials run at once (default: one, or all that fit on Ray).
        :param gpus: On Ray, the share of a GPU that each trial reserves.
        """
        with build(dataclasses.replace(self.experiment.resolved(), vec_env="dummy")):
            pass  # So that a mistake leaves no folder.
        reserved = reservation(self.experiment, gpus) if on_ray else None
        if reserved:
            check_reach(self._extremes())
            n_jobs = n_jobs or capacity(reserved)
        self.folder.mkdir(parents=True, exist_ok=True)
        with lock(self.folder), ExitStack() as cleanup:
            mend_journal(self.folder / "study.log")
            study = self.load()
            self._check_same(study)
            _fail_lost_trials(study)
            cleanup.callback(_fail_lost_trials, study)
            self._write_best(study)
            ended = [trial for trial in study.trials if trial.state != TrialState.FAIL or "error" in trial.user_attrs]
            trials: dict[int, optuna.Trial] = {}
            jobs = (self._ask(study, trials) for _ in range(n_trials - len(ended)))
            outcomes = run_jobs(self._train, jobs, n_jobs or 1, (lambda _: reserved) if reserved else None)
            for job, outcome in cleanup.enter_context(closing(outcomes)):
                trial = _tell(study, trials.pop(job.number), outcome)
                self._write_best(study)
                yield trial

    def _ask(self, study: optuna.Study, running: dict[int, optuna.Trial]) -> _Job:
        """Begin a trial, and add it to ``running``. Its number decides its seed, so a study goes on as it would have."""
        earlier = study.get_trials(deepcopy=False)
        seed = (self.experiment.seed + len(earlier)) % 2**31
        study.sampler = optuna.samplers.RandomSampler(seed)
        if self.sampler == "tpe":
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=self.n_startup_trials, seed=seed)
        trial = study.ask()
        running[trial.number] = trial
        return _Job(
            trial.number, seed, search.suggest(trial, self.space), [x for x in earlier if x.state.is_finished()]
        )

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

    def _train(self, job: _Job) -> tuple[list[float], bool]:
        """In a worker: the score of each of a trial's evaluations, and whether it was pruned."""
        config = self._config(job.chosen)
        budget = config["n_timesteps"]
        eval_freq = math.ceil(budget / self.n_evaluations)
        experiment = dataclasses.replace(self.experiment, config=config, seed=job.seed, eval_freq=eval_freq)
        study = self._create()
        study.add_trials(job.earlier)
        trial, scores = study.ask(), []

        def report(step: int, episodes: list[Episode]) -> None:
            scores.append(measures.rank(measures.means_of(measures.columns_of(episodes)), experiment.best_on)[-1])
            trial.report(scores[-1], len(scores))
            # Under limits, an early lead may come of breaking them.
            if step < budget and not limits_of(learner.model) and trial.should_prune():
                raise optuna.TrialPruned

        with suppress(optuna.TrialPruned), build(experiment) as learner:
            evaluate = Evaluate(experiment, learner.eval_env, report)  # type: ignore[arg-type]
            learner.model.set_logger(Logger(None, []))
            learner.model.learn(budget, [*learner.callbacks, evaluate])
            evaluate.finish()
            return scores, _breaks_limits(learner.model)
        return scores, True


def _breaks_limits(model: Any) -> bool:
    """Such a trial counts as pruned, so that it cannot be the best."""
    if not limits_of(model):
        return False
    return not model.trial or any(model.trial.costs[key] > tolerated(x) for key, x in model.trial.unkept.items())


def _tell(study: optuna.Study, trial: optuna.Trial, outcome: tuple[list[float], bool] | JobError) -> FrozenTrial:
    if isinstance(outcome, JobError):  # Such as settings under which the learner diverges, or the simulator crashes.
        trial.set_user_attr("error", str(outcome))
        return study.tell(trial, state=TrialState.FAIL)
    scores, is_pruned = outcome
    for count, score in enumerate(scores, 1):
        trial.report(score, count)
        trial.should_prune()  # Successive halving notes here which rungs the trial has reached.
    return study.tell(trial, state=TrialState.PRUNED) if is_pruned else study.tell(trial, scores[-1])


def _fail_lost_trials(study: optuna.Study) -> None:
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
