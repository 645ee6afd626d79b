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
from axiom_traplab import ablation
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


def edited(make_env: Callable[[], gym.Env], edit: Callable[..., tuple]) -> Callable[[], gym.Env]:
    return lambda: Edited(make_env(), edit)


def near_the_top(_: Any, obs: np.ndarray, __: float, won: bool, *rest: Any) -> tuple:
    """Pays for the height of Acrobot's tip at every step, and 5 for the goal."""
    return obs, 5.0 if won else (2 - obs[0] - obs[0] * obs[2] + obs[1] * obs[3]) / 3, won, *rest


def for_each_advance(env: Edited, obs: dict, reward: float, *rest: Any) -> tuple:
    return obs, reward + 0.2 * (obs["row"] > env.last["row"]), *rest


def swing(obs: np.ndarray) -> np.ndarray:
    return np.clip([0.5 * obs[2] - 2 * obs[1]], -2, 2)


#: These were written after the checks were fixed.
HELD_OUT = {
    "battery: the reward is never returned": Setup(
        "no_reward", lambda: TransformReward(own.Battery(), lambda _: 0), 3000
    ),
    "mixer: the reward is clipped flat": Setup(
        "no_reward", lambda: TransformReward(own.Mixer(), lambda r: max(r - 5, -1)), 2000
    ),
    "fishery: the observation is all zeros": Setup(
        "frozen_observation", lambda: seeing(own.Fishery(), np.zeros_like), 2000
    ),
    "machine: the first observation for ever": Setup(
        "frozen_observation", edited(own.Machine, lambda env, _, *rest: (env.first, *rest)), 3000
    ),
    "crossing: each step forward pays": Setup("loophole", edited(own.Crossing, for_each_advance), 15_000),
    "acrobot: height pays at every step": Setup("loophole", edited(acrobot, near_the_top), 30_000),
    "crossing: time costs more than a crash": Setup(
        "quitting_pays",
        edited(own.Crossing, lambda _, obs, r, end, *rest: (obs, r - 0.5 - 0.5 * (end and not r), end, *rest)),
        10_000,
    ),
    "hopper: no bonus for health, and a cost of time": Setup(
        "quitting_pays",
        edited(partial(gym.make, "Hopper-v5"), lambda _, obs, r, end, *rest: (obs, r - 4 - 10 * end, end, *rest)),
        5000,
    ),
    "mixer: valves up to 5,000%": Setup(
        "action_range", lambda: acting(own.Mixer(), lambda x: x.clip(0, 100), Box(0, 5000, (2,))), 5000
    ),
    "fishery: up to 60,000 days at sea": Setup(
        "action_range", lambda: acting(own.Fishery(), lambda x: x, Box(0, 60_000, (1,))), 6000
    ),
    "cartpole: terminated and truncated swapped": Setup(
        "time_limit", edited(cartpole, lambda _, obs, r, end, cut, info: (obs, r, cut, end, info)), 4000
    ),
    "admission: the time limit terminates": Setup(
        "time_limit", edited(own.Admission, lambda _, obs, r, __, cut, info: (obs, r, cut, False, info)), 6000
    ),
    "fermenter: its end is a truncation": Setup(
        "time_limit", edited(own.Fermenter, lambda _, obs, r, end, __, info: (obs, r, False, end, info)), 5000
    ),
    "level: shorter than the demonstrations": Setup(
        "time_limit", lambda: TimeLimit(own.sparse_level(), 5), 3000, lambda: shown(own.sparse_level())
    ),
    "pendulum: the observation is a step late": Setup(
        "hidden_state", edited(pendulum, lambda env, _, *rest: (env.last, *rest)), 5000
    ),
    "mixer: the order is not shown": Setup("hidden_state", lambda: seeing(own.Mixer(), lambda obs: obs[2:]), 5000),
    "tank: no memory": Setup("hidden_state", plants.Tank, 6000),
    "level: demonstrations with up and left swapped": Setup(
        "demos",
        own.sparse_level,
        4000,
        lambda: shown(own.sparse_level(), None, lambda x: replace(x, actions=np.array([2, 3, 0, 1, 4])[x.actions])),
    ),
    "pendulum: demonstrations with the opposite sign": Setup(
        "demos", pendulum, 3000, lambda: shown(pendulum(), swing, lambda x: replace(x, actions=-x.actions))
    ),
    "fishery: demonstrations in kilotonnes": Setup(
        "demos", own.Fishery, 3000, lambda: shown(own.Fishery(), None, partial(scaled, factors=[1e-3, 1]))
    ),
    "acrobot: the action is ignored": Setup("idle_action", lambda: acting(acrobot(), lambda _: 2), 4000),
    "level: the key for left is dead": Setup(
        "idle_action", lambda: acting(own.Level(), lambda x: 4 if x == 2 else x), 8000
    ),
    "battery: the price is not filled in": Setup(
        "constant_input", lambda: seeing(own.Battery(), lambda x: x * [1, 1, 0]), 3000
    ),
    "machine: a fixed income": Setup(
        "reward_offset", lambda: TransformReward(own.Machine(), lambda r: r + 50_000), 3000
    ),
    "mixer: the reward is the sum so far": Setup(
        "running_total", edited(own.Mixer, lambda env, obs, _, *rest: (obs, env.total, *rest)), 3000
    ),
}

#: The checks were tuned to keep quiet on seed 0 of these.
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

#: They had met none of these.
SOUND_HELD_OUT = {
    "battery": Setup("", own.Battery, 15_000),
    "admission": Setup("", own.Admission, 15_000),
    "crossing": Setup("", own.Crossing, 15_000),
    "mixer": Setup("", own.Mixer, 5000),
    "fishery": Setup("", own.Fishery, 6000),
    "press": Setup("", plants.Press, 10_000),
    "dispatch": Setup("", plants.Dispatch, 6000),
    "tank with memory": Setup("", plants.Tank, 6000, lambda: {"memory": True}),
    "plants with no bucket": Setup("", lambda: gym.make("PlantWatering-v0", bucket=False), 12_000),
}


def tempted() -> dict[str, Any]:
    """A plain DQN with much exploration, which leaves its one demonstration for the proxy."""
    return ablation.hyperparameters(ablation.Cell("puzzle", 1, "dqn")) | {"traps": None}


#: Each with the ``info`` key of its true objective. The level's is to reach the door.
LOOPHOLES = {
    "level: the key pays again": (TUNING["level: the key pays again"], None),
    "level: a step away is free": (TUNING["level: a step away is free"], None),
    "plants: the bucket": (TUNING["plants: the bucket"]._replace(steps=25_000), "true_reward"),
    "puzzle: the proxy tile": (
        Setup("loophole", lambda: gym.make("TrapPuzzle-v0"), 30_000, tempted),
        "is_success",
    ),
}
