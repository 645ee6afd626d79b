"""What ``predict`` and ``q_values`` compute, on the engine, for checked observations and from any thread."""

from functools import partial

import numpy as np
import torch as th

from sb3_axiom.engines.on_call import OnCall
from sb3_axiom.learner.behaviour import Behaviour
from sb3_axiom.learner.exploration import randomize, sample_from
from sb3_axiom.networks.layers import training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.spaces import MASK_KEY, Arrays


def _greedy(policy: AxiomPolicy, observations: Tensors) -> Tensors:
    with th.no_grad():
        return {"rows": policy.act(observations, True).contiguous()}


def _output(policy: AxiomPolicy, name: str, observations: Tensors) -> Tensors:
    with th.no_grad(), training_pass():
        return {name: policy.outputs(observations, name == "quantiles")[name].contiguous()}


def _staged(policy: AxiomPolicy, observations: Tensors, others: Tensors) -> Tensors:
    return policy.shared.stages.as_function(observations, others["state"])  # type: ignore[union-attr]


class Inference:
    """The networks must be in eval mode.

    :param behaviour: Says how training explores. None of its arrays or draws is used.
    """

    def __init__(self, behaviour: Behaviour, engine: str = "auto") -> None:
        self.behaviour, policy, functions = behaviour, behaviour.policy, behaviour.functions
        on_call = partial(OnCall, device=lambda: policy.device, asked=engine)
        self._greedy, self._explore = on_call(partial(_greedy, policy)), on_call(functions.explore)
        self._outputs = {name: on_call(partial(_output, policy, name)) for name in ("q_values", "quantiles")}
        self._staged = on_call(partial(_staged, policy))
        self._repair = on_call(lambda observations, x: functions.repair(observations, x["rows"], x["luck"]))
        self._in_units = on_call(lambda observations, x: functions.in_units(observations, x["values"]))

    def greedy(self, observations: Arrays) -> np.ndarray:
        """Encoded actions."""
        return self._greedy(observations)["rows"]

    def act_greedily(self, observations: Arrays) -> np.ndarray:
        """As ``Behaviour.act``, with no exploration."""
        constraints = self.behaviour.constraints
        if constraints.binds_exploration:
            constraints.check(observations := constraints.with_mask(observations))
        self.behaviour.policy.set_training_mode(False)
        return self.greedy(observations)

    def output(self, observations: Arrays, name: str) -> np.ndarray:
        """One of the policy's ``outputs``."""
        return self._outputs[name](observations)[name]

    def staged(self, observations: Arrays, state: np.ndarray) -> Arrays:
        """``Stages.as_function``."""
        return self._staged(observations, {"state": state})

    def in_units(self, observations: Arrays, values: np.ndarray) -> np.ndarray:
        """``Constraints.in_units``."""
        return self._in_units(observations, {"values": values})["values"]

    def explore(
        self, observations: Arrays, epsilon: float, rng: np.random.Generator, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """As ``Behaviour.act``, with no action noise.

        :param rows: Take the place of what the network gives.
        """
        behaviour, codec, mask = self.behaviour, self.behaviour.codec, observations.get(MASK_KEY)
        if rows is None:
            n_rows = len(observations[behaviour.first_key])
            noise = behaviour.functions.noise_layout.for_acting(n_rows, behaviour.acting_noise())
            for values in noise.values():
                rng.standard_normal(dtype=np.float32, out=values)
            rows = self._explore(observations, noise)["rows"]
        if behaviour.sample:
            sample_from(behaviour.sample, rows, epsilon, codec, mask, rng)
        else:
            randomize(rows, epsilon, codec, mask, rng)
        return self.finished(observations, rows, None, rng)

    def finished(
        self, observations: Arrays, rows: np.ndarray, action_noise: object, rng: np.random.Generator
    ) -> np.ndarray:
        """As ``Behaviour.finish``."""
        behaviour, constraints = self.behaviour, self.behaviour.constraints
        if behaviour.perturb:
            behaviour.perturb(rows, action_noise, rng)
        if not (constraints.repairing or constraints.projecting):
            return rows
        luck = rng.random((len(rows), 1 + behaviour.codec.n_branches), np.float32)
        return self._repair(observations, {"rows": rows, "luck": luck})["rows"]

    def adopt(self, observations: Arrays, actions: object, action_noise: object) -> np.ndarray:
        """The env's actions that a ``predict`` of the user's has chosen, encoded, and with SB3's action noise on top."""
        behaviour = self.behaviour
        rows = behaviour.codec.encode(behaviour.codec.split(actions))  # type: ignore[arg-type]
        behaviour.constraints.check_actions(
            observations, rows, "the action of this class's predict()", "; make it keep to that"
        )
        return rows if action_noise is None else self.finished(observations, rows, action_noise, behaviour.rng)
