"""Two tasks that others wrote, each with its rule. defaults.py trains on them. They need

pip install --no-deps gym-electric-motor==3.0.3 gym-invmgmt==0.2.1
"""

import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np

MOTOR = "Cont-CC-PMSM-v0"
#: Those of the table that gym-invmgmt's authors publish.
SUPPLY_CHAIN_SEEDS = (42, 123, 456, 789, 1011, 2022, 3033, 4044, 5055, 6066)


def motor(rotor_frame: bool = True) -> gym.Env:
    """gym-electric-motor's current loop of a permanent-magnet motor at 10 kHz, with a time limit of 500 steps.

    The observation is a Tuple of 14 measurements and 2 references. The action is two voltages in the frame that turns with
    the rotor, or else three phase voltages. Too much current trips the drive, which costs 10 and ends the episode.
    """
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

    wrappers = (DqToAbcActionProcessor.make("PMSM"),) if rotor_frame else ()
    env = gem.make(MOTOR, visualization=(), disable_env_checker=True, physical_system_wrappers=wrappers)
    return gym.wrappers.TimeLimit(env, 500)


def pi_controller(env: gym.Env) -> Callable[[Any], np.ndarray]:
    """The package's field-oriented PI control, tuned from the motor's data sheet, for one episode. It gives phase voltages."""
    for name in ("", ".components", ".predefined_components"):  # Only for drawing, and it needs LaTeX.
        sys.modules.setdefault("control_block_diagram" + name, MagicMock())
    from gem_controllers import GemController

    controller = GemController.make(env.unwrapped, MOTOR, block_diagram=False, plot_references=False)
    controller.reset()
    return lambda observation: controller.control(*observation)


def supply_chain() -> gym.Env:
    """gym-invmgmt's serial supply chain: three stocks, lead times of 4, 4 and 0, a Poisson demand of 20, and 30 periods.

    The observation is the demand, the backlog, three stocks, two pipelines of four, the time and the goodwill. The action is
    three orders of up to 3,200.
    """
    return gym.make("gym_invmgmt:GymInvMgmt/Serial-v0", disable_env_checker=True)


def base_stock(observation: np.ndarray) -> np.ndarray:
    """Each stage orders up to a level, counting all that lies between it and the customer.

    The factory buys nothing from period 19 on, since what is left at the end has no value.
    """
    backlog, stocks, period = observation[1], observation[2:5], observation[13]
    positions = stocks + np.array([observation[5:9].sum() - backlog, observation[9:13].sum(), 0])
    return np.maximum(np.array([120, 220, 250]) - positions.cumsum(), 0) * [1, 1, period < 19]
