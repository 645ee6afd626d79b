"""Control loops with hidden state: an actuator's lag, dead time, an unmeasured load and a noisy sensor."""

from collections import deque
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Loop(gym.Env):
    """Observation: [measured value, set point]. Action: 0 to 100 %. Reward: ``-|true error| / unit``.

    The action arrives after ``delay`` steps, and drives the plant through a lag::

        drive += (action - drive) / lag
        value += (offset + gain * drive - load - leak * value) / time_constant

    An episode starts at rest, away from its set point, which jumps once at half time.

    :param delay: The dead time, in steps.
    :param noise: The sensor's standard deviation.
    """

    delay: int
    noise: float
    lag: float
    time_constant: float
    offset: float
    gain: float
    #: 1 for a plant that settles, and 0 for one that integrates.
    leak = 1
    #: The first load is uniform within this of 0. At each step it then drifts by a normal draw, within the same bounds.
    most_load: float
    drift = 0.0
    set_points: tuple[float, float]
    #: The sensor's range is from 0 to this.
    full_scale: float
    unit = 1.0
    length = 200
    #: The best ``kp``, ``ki`` and ``band`` that ``tune`` finds for the plant's own dead time and noise.
    tuning: ClassVar[tuple[float, float, float]]

    def __init__(self, delay: int | None = None, noise: float | None = None) -> None:
        self.delay, self.noise = self.delay if delay is None else delay, self.noise if noise is None else noise
        self.observation_space = spaces.Box(0, self.full_scale, (2,), np.float32)
        self.action_space = spaces.Box(0, 100, (1,), np.float32)

    def holding(self, value: Any, load: float = 0.0) -> Any:
        """The action that holds the plant at this value."""
        return (self.leak * value - self.offset + load) / self.gain

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.load = 0, self.np_random.uniform(-self.most_load, self.most_load)
        self.value, self.set_point = self.np_random.uniform(*self.set_points, 2)
        self.drive = self.holding(self.value, self.load)
        self.pipe = deque([self.drive] * self.delay)
        return np.array([self.measure(), self.set_point], np.float32), {}

    def measure(self) -> Any:
        return self.value + self.np_random.normal(0, self.noise)

    def advance(self, action: Any) -> Any:
        """Take a step, and give the true error. An array of actions runs so many plants, which share their luck."""
        self.pipe.append(action)
        self.drive = self.drive + (self.pipe.popleft() - self.drive) / self.lag
        pull = self.offset + self.gain * self.drive - self.load - self.leak * self.value
        self.value = self.value + pull / self.time_constant
        if not self.leak:  # It runs dry, or spills.
            self.value = np.clip(self.value, 0, self.full_scale)
        if self.drift:
            self.load = min(max(self.load + self.np_random.normal(0, self.drift), -self.most_load), self.most_load)
        self.t += 1
        error = abs(self.value - self.set_point)
        if self.t == self.length // 2:
            self.set_point = self.np_random.uniform(*self.set_points)
        return error

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        error = self.advance(min(max(float(action[0]), 0.0), 100.0))
        observation = np.array([self.measure(), self.set_point], np.float32)
        return observation, -error / self.unit, False, self.t >= self.length, {"error": error}


class Oven(Loop):
    """A heater's power sets a temperature in °C, 8 steps later. Its rule is ``OvenPI``."""

    delay, lag, time_constant, noise = 8, 4, 25, 2.0
    offset, gain, most_load = 20, 3, 30
    set_points, full_scale, unit = (120, 200), 400, 10
    tuning = 0.589, 0.0255, 5.0


class Room(Loop):
    """A slow radiator sets a temperature in °C, with no dead time, while the weather drifts."""

    delay, lag, time_constant, noise = 0, 10, 30, 0.2
    offset, gain, most_load, drift = 5, 0.3, 5, 0.3
    set_points, full_scale = (17, 24), 50
    tuning = 85.4, 0.968, 0.438


class Tank(Loop):
    """A valve fills a tank, 5 steps later, against an unmeasured outflow. The level, in %, integrates."""

    delay, lag, time_constant, noise = 5, 2, 25, 0.5
    offset, gain, leak, most_load = -50, 1, 0, 20
    set_points, full_scale, unit = (30, 70), 100, 5
    tuning = 2.76, 0.107, 5.0


class Blender(Loop):
    """A dosing pump sets a concentration in g/l, which is measured 12 steps downstream. The feed drifts."""

    delay, lag, time_constant, noise = 12, 2, 8, 1.0
    offset, gain, most_load, drift = 5, 0.8, 10, 0.2
    set_points, full_scale, unit = (30, 60), 120, 5
    tuning = 0.58, 0.049, 3.75


class Dryer(Loop):
    """More heat leaves less moisture, in %, at the end of a belt that takes 24 steps. The feed's moisture drifts."""

    delay, lag, time_constant, noise = 24, 3, 15, 0.3
    offset, gain, most_load, drift = 35, -0.3, 3, 0.05
    set_points, full_scale, length = (14, 26), 50, 300
    tuning = -1.24, -0.0937, 0.75


class Kiln(Loop):
    """Fuel sets a temperature in °C, 30 steps later and slowly."""

    delay, lag, time_constant, noise = 30, 6, 40, 3.0
    offset, gain, most_load = 600, 6, 50
    set_points, full_scale, unit, length = (820, 980), 1400, 20, 400
    tuning = 0.151, 0.00336, 10.0
