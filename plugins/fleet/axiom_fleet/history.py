"""Recording how a run learns, and reading it back."""

from contextlib import suppress

import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback

from axiom_fleet.scoring import score
from sb3_axiom.checks import check_integer
from sb3_axiom.zoo import Run, curve

EXPECTED_RETURN = "fleet/expected_return"
_METRICS = {"reward": "return", "cost": "episode_cost", "loss": "train/loss", "expected_return": EXPECTED_RETURN}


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
    curves = {}
    for name, metric in _METRICS.items():
        with suppress(LookupError):
            curves[name] = curve(run, metric)
    return pd.DataFrame(curves, columns=list(_METRICS), dtype=float)
