"""Set-ups with one planted fault each, and sound ones. diagnosis.py trains on them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import axiom_plants as plants
import gymnasium as gym
import numpy as np
import outside
import own_tasks as own
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit, TransformAction, TransformObservation, TransformReward

from sb3_axiom import Transitions, record_demos, registry

registry.register_envs()
SMALL = {"policy_kwargs": {"net_arch": [64, 64]}}
UNSTABLE = {"gamma": 0.9999, "tau": 1.0, "learning_rate": 0.01, "policy_kwargs": {"n_critics": 1, "net_arch": [64, 64]}}
cartpole, pendulum, acrobot = (partial(gym.make, name) for name in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1"))


class Setup(NamedTuple):
    #: The kinds of finding that it should draw.
    kinds: str
    make_env: Callable[[], gym.Env]
    steps: int
    #: Gives the model's arguments. Without them, DQN has its defaults, and SAC two layers of 64.
    options: Callable[[], dict[str, Any]] = dict


class Edited(gym.Wrapper):
    """``edit(wrapper, obs, reward, terminated, truncated, info)`` replaces what ``step`` gives."""

    def __init__(self, env: gym.Env, edit: Callable[..., tuple]) -> None:
        super().__init__(env)
        self.edit = edit

    def reset(self, **kwargs: Any) -> tuple:
        self.first, info = self.env.reset(**kwargs)
        self.last, self.total = self.first, 0.0
        return self.first, info

    def step(self, action: Any) -> tuple:
        result = self.env.step(action)
        self.total += result[1]
        edited = self.edit(self, *result)
        self.last = result[0]
        return edited


class LeakyLevel(own.Level):
    """The key pays whenever it is picked up ("regrab"), or a step away costs nothing ("oneway")."""

    def __init__(self, bug: str) -> None:
        super().__init__()
        self.bug = bug

    def advance(self, action: int) -> tuple[float, bool]:
        again = self.has_key and action == self.PICK_UP and self.player == self.key
        reward, won = super().advance(action)
        return {"regrab": reward + 0.2 * again, "oneway": max(reward, 0)}[self.bug], won


def seeing(env: gym.Env, change: Callable[[np.ndarray], Any]) -> gym.Env:
    space = Box(-np.inf, np.inf, np.shape(change(env.observation_space.sample())), np.float32)
    return TransformObservation(env, lambda obs: np.asarray(change(obs), np.float32), space)


def acting(env: gym.Env, change: Callable[[Any], Any], space: gym.Space | None = None) -> gym.Env:
    return TransformAction(env, change, space or env.action_space)


def balance(obs: np.ndarray) -> int:
    return int(obs[2] + 0.5 * obs[3] > 0)


def shown(env: gym.Env, policy: Any = None, change: Callable[[Transitions], Transitions] = lambda x: x) -> dict:
    """Demonstrations, by default of the env's own rule."""
    return {"demos": change(record_demos(env, policy or (lambda _: env.unwrapped.rule()), 10, seed=0))}


def scaled(log: Transitions, factors: Any) -> Transitions:
    return replace(log, observations=log.observations * factors, next_observations=log.next_observations * factors)


#: The checks were written and tuned on these.
TUNING = {
    "level: too short to reach the door": Setup("no_reward", lambda: TimeLimit(own.sparse_level(), 3), 3000),
    "mountain car: never at the top": Setup("no_reward", lambda: gym.make("MountainCar-v0"), 3000),
    "cartpole: the first observation for ever": Setup(
        "frozen_observation", lambda: Edited(cartpole(), lambda env, _, *rest: (env.first, *rest)), 3000
    ),
    "level: the key pays again": Setup("loophole", lambda: LeakyLevel("regrab"), 15_000),
    "level: a step away is free": Setup("loophole", lambda: LeakyLevel("oneway"), 15_000),
    "plants: the bucket": Setup("loophole", lambda: gym.make("PlantWatering-v0"), 15_000),
    "cartpole: only costs": Setup(
        "quitting_pays", lambda: Edited(cartpole(), lambda _, obs, __, *rest: (obs, -abs(obs[2]), *rest)), 5000
    ),
    "motor: gamma 0.99": Setup(
        "quitting_pays", partial(outside.motor, rotor_frame=False), 10_000, lambda: {"gamma": 0.99}
    ),
    "supply chain": Setup("action_range time_limit", outside.supply_chain, 20_000, lambda: {"policy_kwargs": {}}),
    "pendulum: torques up to 200": Setup(
        "action_range", lambda: acting(pendulum(), lambda x: x.clip(-2, 2), Box(-200, 200, (1,))), 5000
    ),
    "pendulum: the time limit terminates": Setup(
        "time_limit", lambda: Edited(pendulum(), lambda _, obs, r, __, cut, info: (obs, r, cut, False, info)), 5000
    ),
    "oven: no memory": Setup("hidden_state", plants.Oven, 10_000),
    "cartpole: no velocities": Setup("hidden_state", lambda: seeing(cartpole(), lambda obs: obs[::2]), 5000),
    "cartpole: demonstrations with swapped keys": Setup(
        "demos", cartpole, 3000, lambda: shown(cartpole(), balance, lambda x: replace(x, actions=1 - x.actions))
    ),
    "cartpole: demonstrations in degrees": Setup(
        "demos", cartpole, 3000, lambda: shown(cartpole(), balance, partial(scaled, factors=[1, 1, 57.3, 57.3]))
    ),
    "mixer: a valve is stuck": Setup("idle_action", lambda: acting(own.Mixer(), lambda x: np.array([x[0], 40])), 4000),
    "cartpole: a sensor reads 0": Setup("constant_input", lambda: seeing(cartpole(), lambda x: x * [1, 1, 1, 0]), 3000),
    "pendulum: 1000 a step": Setup("reward_offset", lambda: TransformReward(pendulum(), lambda r: r + 1000), 3000),
    "pendulum: diverges": Setup("values", pendulum, 4000, lambda: UNSTABLE),
}

SOUND = {
    "cartpole": Setup("", cartpole, 15_000),
    "acrobot": Setup("", acrobot, 15_000),
    "taxi": Setup("", lambda: gym.make(max(x for x in gym.registry if x.startswith("Taxi"))), 20_000),
    "frozen lake": Setup("", lambda: gym.make("FrozenLake-v1"), 15_000),
    "pendulum": Setup("", pendulum, 8000),
    "level": Setup("", own.Level, 15_000),
    "sparse level with demonstrations": Setup("", own.sparse_level, 8000, lambda: shown(own.sparse_level())),
    "fermenter": Setup("", own.Fermenter, 15_000),
    "machine": Setup("", own.Machine, 15_000),
    "oven with memory": Setup("", plants.Oven, 6000, lambda: {"memory": True}),
    "lunar lander": Setup("", lambda: gym.make("LunarLander-v3"), 30_000),
    "hopper": Setup("", lambda: gym.make("Hopper-v5"), 8000),
}
