"""A plant that owns the loop."""

from collections.abc import Callable

import numpy as np


class Rig:
    """A motor's speed loop at 50 Hz. It is no Gymnasium env, has no reset, and calls you.

    Measurement: [speed, reference]. Action: volts, -12 to 12. For 25 ticks in 250 an operator takes over.
    """

    def __init__(self, seed: int = 0) -> None:
        self.rng, self.t, self.speed, self.reference = np.random.default_rng(seed), 0, 0.0, 0.0
        #: What the last tick really did, and whether that was the operator's choice.
        self.applied: np.ndarray | None = None
        self.overridden = False

    def tick(self, callback: Callable[[np.ndarray, np.ndarray | None], np.ndarray]) -> float:
        """Call ``callback(measurement, applied)`` for the volts, and give the size of the error that follows."""
        if self.t % 50 == 0:
            self.reference = self.rng.uniform(-60, 60)
        measurement = np.array([self.speed + self.rng.normal(0, 0.3), self.reference], np.float32)
        volts = callback(measurement, self.applied)
        self.overridden = self.t % 250 >= 225
        self.applied = applied = np.clip([-0.05 * self.speed] if self.overridden else volts, -12, 12).astype(np.float32)
        self.speed += 0.15 * (10 * float(applied[0]) - self.speed - 10 * np.tanh(self.speed / 5))
        self.t += 1
        return abs(self.speed - self.reference)


def rig_p(measurement: np.ndarray, applied: np.ndarray | None) -> np.ndarray:
    """Proportional control, with a feed-forward that knows the friction."""
    speed, reference = measurement
    return np.array([reference / 10 + np.tanh(reference / 5) + 0.4 * (reference - speed)])
