"""Recording how a run learns, and reading it back."""

import io
import json

import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback

from axiom_fleet.scoring import score
from sb3_axiom.checks import check_integer
from sb3_axiom.zoo.history import STEP, whole_lines
from sb3_axiom.zoo.runs import Run

EXPECTED_RETURN = "fleet/expected_return"
COLUMNS = ["reward", "cost", "loss", "expected_return"]


class ScoreCallback(BaseCallback):
    """Log the greedy policy's ``fleet/expected_return`` and ``fleet/standard_error`` during training, and at its end.

    :param interval: Steps between scores, over all envs
    :param n_episodes: Episodes in a score
    """

    def __init__(self, interval: int = 1000, n_episodes: int = 10) -> None:
        super().__init__()
        check_integer("interval", interval, 1)
        check_integer("n_episodes", n_episodes, 2)
        self.interval = interval
        self.n_episodes = n_episodes

    def _on_training_start(self) -> None:
        normalizer = self.model.get_vec_normalize_env()
        if normalizer is not None and normalizer.norm_obs:
            raise ValueError("ScoreCallback gives the policy raw observations; set norm_obs=False in VecNormalize")
        (self.fleet,) = self.training_env.get_attr("fleet", 0)
        self._scored_at = self.num_timesteps

    def _on_step(self) -> bool:
        if self.num_timesteps // self.interval > self._scored_at // self.interval:
            self._log_score()
        return True

    def _on_training_end(self) -> None:
        self._log_score()

    def _log_score(self) -> None:
        result = score(self.model, self.fleet, self.n_episodes)
        self.logger.record(EXPECTED_RETURN, result.mean)
        self.logger.record("fleet/standard_error", result.standard_error)
        self.logger.dump(self.num_timesteps)
        self._scored_at = self.num_timesteps


def read_history(run: Run) -> pd.DataFrame:
    """A run's ``reward``, ``cost``, ``loss`` and ``expected_return`` by step, NaN where one was not recorded."""
    # The first line of a monitor file is a comment.
    monitors = ["\n".join(whole_lines(path)[1:]) for path in run.folder.glob("*.monitor.csv")]
    tables = [pd.read_csv(io.StringIO(text)) for text in monitors if text]
    tables.append(pd.DataFrame(map(json.loads, whole_lines(run.progress))))
    names = {"timestep": "step", STEP: "step", "r": "reward", "episode_cost": "cost", "train/loss": "loss"}
    names[EXPECTED_RETURN] = "expected_return"
    tables = [table.rename(columns=names).reindex(columns=["step", *COLUMNS]).astype(float) for table in tables]
    return pd.concat(tables).groupby("step").mean()
