"""PI controllers for the loops, and their tuning on a grid."""

from typing import Any

import numpy as np

from axiom_plants.loops import Loop


class OvenPI:
    """PI with feed-forward and a clamped integrator. Make a new one for each episode."""

    def __init__(self, kp: float = 0.5, ki: float = 0.02) -> None:
        self.kp, self.ki, self.integral = kp, ki, 0.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        error = observation[1] - observation[0]
        self.integral += self.ki * np.clip(error, -6, 6)
        return np.clip([(observation[1] - 20) / 3 + self.kp * error + self.integral], 0, 100).astype(np.float32)


class PI:
    """PI for any loop, with an exact feed-forward of the set point. Make a new one for each episode.

    Against wind-up, the integrator takes in errors only up to ``band``, and rests while the action is at a limit.

    :param tuning: ``kp``, ``ki`` and ``band``; by default the plant's own.
    """

    def __init__(self, plant: Loop, tuning: tuple[Any, Any, Any] | None = None) -> None:
        self.plant, self.tuning = plant, tuning or plant.tuning
        self.integral: Any = 0.0

    def act(self, measured: Any, set_point: float) -> Any:
        (kp, ki, band), error = self.tuning, set_point - measured
        integral = self.integral + ki * np.clip(error, -band, band)
        wanted = self.plant.holding(set_point) + kp * error + integral
        action = np.clip(wanted, 0, 100)
        self.integral = np.where(action == wanted, integral, self.integral)
        return action

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return np.array([self.act(*observation)], np.float32)


def tune(plant: Loop, n_episodes: int = 100) -> tuple[float, float, float]:
    """The ``kp``, ``ki`` and ``band`` with the least error, of 6,400 on a grid, over the seeds from 0."""
    spread = plant.set_points[1] - plant.set_points[0]
    axes = np.geomspace(0.05, 50, 32) / plant.gain, np.geomspace(1e-3, 3, 25) / plant.gain, spread / 2.0 ** np.arange(8)
    kp, ki, band = (x.ravel() for x in np.meshgrid(*axes))
    errors = np.zeros(len(kp))
    for seed in range(n_episodes):
        plant.reset(seed=seed)
        controller = PI(plant, (kp, ki, band))
        for _ in range(plant.length):
            errors += plant.advance(controller.act(plant.measure(), plant.set_point))
    best = errors.argmin()
    return float(f"{kp[best]:.3g}"), float(f"{ki[best]:.3g}"), float(f"{band[best]:.3g}")
