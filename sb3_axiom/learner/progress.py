"""How far a model has come. With its arguments and SB3's own counters, this is all that a file stores beside weights."""

from dataclasses import dataclass, field
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

#: ``learn``'s budget, where none is given.
DEFAULT_TIMESTEPS = 100_000


class FallingRate(LinearSchedule, float):
    """A default learning rate. It falls, so that the last model of a run is as good as its best, but not to 0, so that
    updates after the run still count. As a number, for code that logs it, it is the first rate.
    """

    def __new__(cls, start: float, *_: Any) -> "FallingRate":
        return super().__new__(cls, start)

    def __init__(self, start: float, end: float = 5e-5) -> None:
        super().__init__(start, end, 1.0)

    def __repr__(self) -> str:
        return LinearSchedule.__repr__(self)


@dataclass
class Progress:
    """Steps are SB3's ``num_timesteps``, which ``learn`` may set back to 0, unless they are called lifetime steps."""

    lifetime_steps: int = 0
    lifetime_episodes: int = 0
    #: The step at which the learning rate's schedule ends.
    rate_end: int = 0
    #: The step at which β reaches 1; 0 before the first run.
    beta_end: int = 0
    #: The steps between which ε runs its schedule. With no end, the next ``learn`` plans them.
    exploration_start: int = 0
    exploration_end: int | None = None
    #: The step from which ``learning_starts`` counts.
    warmup_start: int = 0
    #: The lifetime step at which the targets were last moved, where steps decide that.
    last_target_move: int = 0
    #: Updates made with no step in an env, and the one at which β reaches 1 in a model that has no env.
    offline_updates: int = 0
    offline_end: int = 0
    #: Set by ``load`` and ``learn_offline`` for a model that had been trained.
    is_fine_tuning: bool = False
    keeps_final_exploration: bool = False
    is_pretrained: bool = False
    #: Whether it learns from a log: from ``from_logs`` or ``learn_offline`` on, until the next ``learn``.
    is_offline: bool = False
    #: Whether the run is one of ``live``, which the next call of that goes on with.
    is_live: bool = False
    #: The ``fingerprint`` of the weights that such a run began from.
    origin: int = 0
    had_demos: bool = False
    #: The ``trap_penalty`` of the last ``learn``.
    learned_penalty: float = 0.0
    #: Whether ``n_steps`` is the user's own choice.
    has_own_n_steps: bool = False
    #: Those of ``gamma`` and ``n_steps`` that a race has yet to find.
    sought: list[str] = field(default_factory=list)
    #: Those that were left to a race, whether or not it has found them.
    automatic: list[str] = field(default_factory=list)
    scaling_is_due: bool = True

    def reset(self) -> None:
        """A new run begins, at step 0."""
        self.rate_end = self.beta_end = self.warmup_start = 0
        self.exploration_end, self.is_live = None, False

    def plan(self, step: int, end: int, has_default_rate: bool) -> None:
        """Fit the schedules to a call of ``learn``. One that goes on with a run shortens none, and stretches only the rate's.

        A call that is shorter than the run so far is taken for one of many. Stretched to its end alone, a rate would lie at
        its floor, so a default one falls over the default budget, and from then on over twice the run so far.
        """
        if end > self.rate_end:
            room = DEFAULT_TIMESTEPS if end <= DEFAULT_TIMESTEPS else 2 * step
            self.rate_end = room if has_default_rate and end - step < step else end
        self.beta_end = self.beta_end or end
        if self.exploration_end is None:
            self.exploration_start, self.exploration_end = step, step if self.keeps_final_exploration else end

    def of_exploration(self, step: int) -> float:
        """How far ε has come, from 0 to 1."""
        start, end = self.exploration_start, self.exploration_end
        return 0.0 if end is None else 1.0 if step >= end else (step - start) / (end - start)

    def of_beta(self, step: int) -> float:
        done, end = (step, self.beta_end) if self.beta_end else (self.offline_updates, self.offline_end)
        return min(done / end, 1.0) if end else 0.0
