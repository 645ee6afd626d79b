"""The callbacks of a run."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_axiom.callbacks import CheckpointCallback
from sb3_axiom.envs.normalization import statistics_of
from sb3_axiom.envs.values import BadValue, check_finite
from sb3_axiom.stock.views import view_of
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.registration import is_atari
from sb3_axiom.zoo.runs import measures
from sb3_axiom.zoo.runs.envs import info_column, info_keywords, use_statistics
from sb3_axiom.zoo.runs.evaluation import Episode, Totals, evaluate, missing_key
from sb3_axiom.zoo.runs.history import STEP_REWARD, History
from sb3_axiom.zoo.runs.players import Player
from sb3_axiom.zoo.runs.trained import best_means, best_score, save_model

# Keeps the evaluation's episodes apart from those that the training envs play.
_EVALUATION_SEEDS = 2**20
_QUIET_STEPS = 1000
_RECENT_EPISODES = 100


def _evaluate_at(step: int, experiment: Experiment, policy: Any, env: VecEnv, **options: Any) -> list[Episode]:
    """The episodes of the evaluation at this step, which are the same for every policy."""
    seed = (experiment.seed + _EVALUATION_SEEDS + step) % 2**31
    try:
        return evaluate(policy, env, experiment.eval_episodes, info_keys=experiment.info_keys, seed=seed, **options)
    except BadValue as fault:
        raise ValueError(f"in the evaluation at step {step}, {fault}") from fault.__cause__


class Evaluate(BaseCallback):
    """Evaluate at each multiple of ``eval_freq`` steps, counted from the start of the run and over all envs.

    :param report: Is given the step and the episodes of each evaluation.
    :param last_step: The step of the last evaluation before the run was resumed.
    """

    def __init__(
        self, experiment: Experiment, env: VecEnv, report: Callable[[int, list[Episode]], None], last_step: int = 0
    ) -> None:
        super().__init__()
        self.experiment, self.env, self.report, self.last_step = experiment, env, report, last_step
        # A greedy agent can wait for ever in an Atari game.
        self.deterministic = not is_atari(experiment.env)
        # The key is looked for in the first training episode too, so that a misspelt one fails at once.
        self._unseen_key = None if experiment.eval_env_kwargs else experiment.best_on

    def _on_training_start(self) -> None:
        self._first_step = self.model.num_timesteps

    def _on_step(self) -> bool:
        if self._unseen_key:
            infos = self.locals["infos"]
            if any(self._unseen_key in info for info in infos):
                self._unseen_key = None
            elif any("episode" in info for info in infos):
                raise missing_key(self._unseen_key, infos[0])
        interval = self.experiment.eval_freq
        if self.num_timesteps // interval > max(self.last_step, self._first_step) // interval:
            self._evaluate()
        return True

    def finish(self) -> None:
        """Evaluate the final model, unless that was done when it reached its budget."""
        if self.last_step < min(self.experiment.config["n_timesteps"], self.model.num_timesteps):
            self._evaluate()

    def _evaluate(self) -> None:
        experiment, step = self.experiment, self.model.num_timesteps
        self.last_step = step
        normalizer = self.model.get_vec_normalize_env()
        use_statistics(self.env, statistics_of(normalizer) if normalizer else None)
        options = {"deterministic": self.deterministic, "masks": view_of(self.model).asks_env_for_masks}
        self.report(step, _evaluate_at(step, experiment, self.model, self.env, **options))


class RunRecorder(BaseCallback):
    """Log each episode and evaluation. Keep the best model and, given ``--save-freq``, one at each multiple.

    :param logs_steps: While no episode ends, log the mean reward of a step, with what the algorithm has recorded.
    :param baseline: The user's rule, which plays the episodes of each evaluation too.
    """

    def __init__(self, history: History, verbose: int, logs_steps: bool, baseline: Player | None = None) -> None:
        super().__init__(verbose)
        self.history, self.run, self.logs_steps, self.baseline = history, history.run, logs_steps, baseline
        # Read from the zip, since it may be from after the checkpoint that the run goes on from.
        self.best_score, self.best_means = best_score(self.run), best_means(self.run)
        #: The last episodes of training.
        self.recent: deque[Episode] = deque(maxlen=_RECENT_EPISODES)
        #: The rule's columns in the last evaluation.
        self.baseline_columns: measures.Columns = {}
        self.keywords = info_keywords(self.run.experiment.config)
        self.snapshot_freq = max(self.run.experiment.save_freq or 0, 0)
        self._has_final_best = False
        self._rewards: list[float] = []  # Since the last episode's end, or the last row about them.

    def _on_training_start(self) -> None:
        self._normalizer = self.model.get_vec_normalize_env()
        self._totals = Totals(self.run.experiment.info_keys, self.training_env.num_envs)
        if self.baseline:  # Now, so that a fault in the rule does not wait for the first evaluation.
            line = self._play_baseline(self.baseline, self.model.num_timesteps)
            self._say(f"step {self.model.num_timesteps:,}: {line} (each evaluation plays new episodes)")

    def _on_step(self) -> bool:
        infos = self.locals["infos"]
        self._rewards += (self._normalizer.old_reward if self._normalizer else self.locals["rewards"]).tolist()
        for index, info in enumerate(infos):
            self._totals.add(index, info)
            if "episode" in info:
                self._add_recent(self._totals.end(index, info, info["episode"]["r"], info["episode"]["l"]))
                self._take_rewards(log=False)
                episode = {info_column(key): info[key] for key in self.keywords if key in info} | info["episode"]
                if missing := [key for key in self.keywords if info_column(key) not in episode]:
                    raise ValueError(f"info_keywords: an episode's last info has no {missing[0]!r}, only {list(info)}")
                self.history.add_episode(index, episode, self.num_timesteps)
        if len(self._rewards) >= _QUIET_STEPS:
            self._take_rewards(log=True)
        if self.snapshot_freq and self.num_timesteps % self.snapshot_freq < len(infos):
            save_model(self.model, self.run.snapshot(self.num_timesteps))
        return True

    def _on_training_end(self) -> None:
        self._take_rewards(log=not self.model.ep_info_buffer)
        if self.best_means and self._has_final_best:
            self._keep_if_best(self.best_means)  # Again, now that it has its trial.

    def _add_recent(self, episode: Episode) -> None:
        """SB3 logs the return and the success itself."""
        self.recent.append(episode)
        for key in episode.totals:
            mean = sum(each.totals.get(key, 0.0) for each in self.recent) / len(self.recent)
            self.logger.record(f"rollout/{measures.logged_name(measures.name_of(key))}", mean)

    def _take_rewards(self, log: bool) -> None:
        total = check_finite("reward", sum(self._rewards))  # SB3's own algorithms would go on with NaN.
        if log and self.logs_steps and self._rewards:
            self.logger.record(STEP_REWARD, total / len(self._rewards))
            self.logger.dump(self.model.num_timesteps)
        self._rewards.clear()

    def add_evaluation(self, step: int, episodes: list[Episode]) -> None:
        key, columns = self.run.experiment.best_on, measures.columns_of(episodes)
        arrays: dict[str, list[Any]] = {"results": columns[measures.RETURN], "ep_lengths": [x.length for x in episodes]}
        if key:
            arrays["scores"] = columns[measures.name_of(key)]
        if measures.SUCCESS in columns:
            arrays["successes"] = [bool(episode.success) for episode in episodes]
        is_best = self._keep_if_best(measures.means_of(columns))
        self.history.add_evaluation(step, arrays)
        self._record("eval", columns)
        self.logger.record("eval/mean_ep_length", float(np.mean(arrays["ep_lengths"])))
        line = f"step {step:,}: {measures.describe(columns)}" + " (best)" * is_best
        if self.baseline:
            line += f"; {self._play_baseline(self.baseline, step)}"
            self._record("baseline", self.baseline_columns)
        self.logger.dump(step)
        self._say(line)

    def _keep_if_best(self, means: dict[str, float]) -> bool:
        key = self.run.experiment.best_on
        score = measures.rank(means, key)[-1]
        if self.run.experiment.limits:  # The best return of a few episodes is that of a policy which breaks them.
            is_best = self._has_final_best = self.model.num_timesteps >= self.model._total_timesteps
        elif self.best_means:
            is_best = measures.rank(means, key) > measures.rank(self.best_means, key)
        else:
            is_best = score > self.best_score
        if is_best:
            save_model(self.model, self.run.best_model, score, means)
            self.best_score, self.best_means = score, means
        return is_best

    def _play_baseline(self, rule: Player, step: int) -> str:
        self.baseline_columns = measures.columns_of(_evaluate_at(step, self.run.experiment, rule.policy, rule.env))
        return f"baseline: {measures.describe(self.baseline_columns)}"

    def _record(self, group: str, columns: measures.Columns) -> None:
        for name, mean in measures.means_of(columns).items():
            self.logger.record(f"{group}/{measures.logged_name(name)}", mean)

    def _say(self, line: str) -> None:
        if self.verbose:
            with tqdm.external_write_mode():  # Above the progress bar, if there is one.
                print(line, flush=True)


class RunCheckpoint(CheckpointCallback):
    """The checkpoint of a run, which never gets ahead of its logs."""

    def __init__(self, history: History, on_save: Callable[[], None] | None = None) -> None:
        save_freq = history.run.experiment.save_freq
        super().__init__(history.run.checkpoint, None if save_freq is None else max(save_freq, 0))
        self.history, self.on_save = history, on_save

    def save(self) -> None:
        self.history.sync()
        super().save()
        if self.on_save:
            self.on_save()


class ProgressBar(BaseCallback):
    """Moves a bar, and shows the means of the recent episodes beside it."""

    def __init__(self, bar: tqdm, recorder: RunRecorder) -> None:
        super().__init__()
        self.bar, self.recorder = bar, recorder

    def _on_step(self) -> bool:
        is_drawn = self.bar.update(self.num_timesteps - self.bar.n) or self.num_timesteps >= self.bar.total
        if is_drawn and (episodes := self.recorder.recent):
            text = measures.describe(measures.columns_of(episodes), spread=False)
            if columns := self.recorder.baseline_columns:
                text += f"; baseline: {measures.describe(columns, spread=False)}"
            self.bar.set_postfix_str(text)
        return True
