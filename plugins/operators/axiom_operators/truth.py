"""What a policy really earns, found by playing it on the simulator."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from axiom_operators.logs import NOISE, observe
from axiom_operators.plants import Columns, Plant
from sb3_axiom.data.decisions import space_of, to_actions
from sb3_axiom.spaces import PLAIN_KEY, ActionCodec, Codebook
from sb3_axiom.spaces.description import describe

#: An undiscounted return is the sum over this many hours.
HORIZON = 240
_WARM_UP = 48
Rule = Callable[[Columns], Columns]


def encode(seen: Columns, codebook: Codebook) -> np.ndarray:
    """A batch of observations as the loaded log has them."""
    readings = [
        seen[x.name] if x.categories is None else [x.read(word, None) for word in seen[x.name].tolist()]
        for x in codebook.inputs
    ]
    return codebook.expand(np.column_stack(readings))[PLAIN_KEY].astype(np.float32)


def decode(actions: Any, codebook: Codebook) -> Columns:
    """The columns that a batch of actions stands for."""
    decisions = [codebook.decision(action) for action in actions]
    if len(codebook.actions) == 1:
        return {codebook.actions[0].name: np.array(decisions)}
    return {
        x.name: np.array([each[x.name] for each in decisions], None if x.labels else float) for x in codebook.actions
    }


def true_return(
    plant: Plant,
    policy: Any,
    codebook: Codebook | None = None,
    gamma: float = 1.0,
    noise: float = NOISE,
    machines: int = 96,
    seed: int = 0,
) -> float:
    """The mean return of a policy that takes over from the operator, at any hour of the day.

    :param policy: A model, an ``OnnxPolicy``, or ``f(obs) -> action`` for one observation.
    :param codebook: That of the prepared log whose observations and actions the policy uses. By default its own.
    :param gamma: With 1, the return is the sum over 240 hours. Below 1 it is discounted, and runs until that is complete.
    :param noise: The operator's, before the policy takes over.
    :param seed: Policies that are played with one seed meet the same weather and prices.
    """
    book = codebook or getattr(policy, "codebook", None)
    if book is None:
        raise ValueError("this policy was not fitted to a table; give codebook=prepare(log).log.codebook")

    def rule(seen: Columns) -> Columns:
        batch = encode(seen, book)
        is_model = hasattr(policy, "predict")
        return decode(policy.predict(batch, deterministic=True)[0] if is_model else map(policy, batch), book)

    return rule_return(plant, rule, gamma, noise, machines, seed)


def operator_return(plant: Plant, noise: float = NOISE, gamma: float = 1.0, machines: int = 96, seed: int = 0) -> float:
    """``true_return`` for the operator who wrote the log, noise included."""
    rng = np.random.default_rng([seed, 1])
    return rule_return(plant, lambda seen: plant.vary(plant.operator(seen), noise, rng), gamma, noise, machines, seed)


def rule_return(
    plant: Plant, rule: Rule, gamma: float = 1.0, noise: float = NOISE, machines: int = 96, seed: int = 0
) -> float:
    """``true_return`` for a rule on the plant's own columns, such as ``plant.expert``."""
    rng = np.random.default_rng([seed, 0])
    state, total = warmed_up(plant, np.arange(machines) % 24, noise, rng), 0.0
    for hour in range(HORIZON if gamma == 1 else math.ceil(math.log(1e-3) / math.log(max(gamma, 1e-3)))):
        state, reward = plant.step(state, rule(observe(plant, state, rng)), rng)
        total += gamma**hour * float(reward.mean())
    return total


def warmed_up(plant: Plant, hours: np.ndarray, noise: float, rng: np.random.Generator) -> Columns:
    """Machines that the operator has run for two days."""
    state = plant.start(hours, rng)
    for _ in range(_WARM_UP):
        state, _ = plant.step(state, plant.vary(plant.operator(state), noise, rng), rng)
    return state


def as_policy(rule: Rule, codebook: Codebook) -> Callable[[np.ndarray], Any]:
    """A rule on the plant's own columns as ``f(obs) -> action``, within the actions that the prepared log has."""
    space = space_of(codebook.actions)
    codec = ActionCodec(describe(space, "action"))

    def policy(observation: np.ndarray) -> Any:
        readings = zip(codebook.inputs, codebook.contract(np.asarray(observation)[None]).T, strict=True)
        decision = rule({x.name: np.array(x.categories)[y.astype(int)] if x.categories else y for x, y in readings})
        cells = [_code(decision[x.name].item(), x.labels, x.codes) for x in codebook.actions]
        actions = to_actions(np.array([cells]), codebook.actions, space)
        parts = actions if isinstance(actions, dict) else {codec.leaves[0].name: actions}
        return codec.single(codec.decode(np.nan_to_num(codec.encode(parts))))

    return policy


def _code(value: Any, labels: list[Any] | None, codes: list[float] | None) -> float:
    if labels is None or codes is None:
        return value
    return codes[labels.index(value) if isinstance(value, str) else int(np.abs(np.subtract(labels, value)).argmin())]
