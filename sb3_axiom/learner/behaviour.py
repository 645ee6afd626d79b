"""The behaviour policy: from observations to the encoded actions that training takes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.eager import Executable
from sb3_axiom.engines.selection import N_CHECKED_RUNS, make_engine
from sb3_axiom.learner.exploration import randomizing, sample_from
from sb3_axiom.learner.noise import NoiseLayout, redrawing
from sb3_axiom.native.arrays import copying
from sb3_axiom.native.calls import Chain, Step
from sb3_axiom.networks.layers import training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.spaces import MASK_KEY, Arrays

Explore = Callable[[Tensors, Tensors], th.Tensor]


class Functions:
    """The parts of acting that are written in torch, for the engines."""

    def __init__(self, policy: AxiomPolicy, explore: Explore | None) -> None:
        self.policy, self.own_explore, self.noise_layout = policy, explore, NoiseLayout(policy.online_modules())

    def legal(self, observations: Tensors) -> Tensors:
        mask = self.policy.constraints.masked(observations).get(MASK_KEY)
        return {} if mask is None else {"mask": mask.expand(_n_rows(observations), -1).contiguous()}

    def explore(self, observations: Tensors, noise: Tensors) -> Tensors:
        policy = self.policy
        with th.no_grad(), self.noise_layout.applied(noise):
            observations = policy.constraints.masked(observations)
            rows = self.own_explore(observations, noise) if self.own_explore else policy.act(observations, False)
        if rows.shape != (shape := (_n_rows(observations), policy.action_codec.width)):
            raise ValueError(f"explore must return a tensor of shape {shape}, not {tuple(rows.shape)}")
        return {"rows": rows.float().contiguous()}

    def repair(self, observations: Tensors, rows: th.Tensor, luck: th.Tensor) -> Tensors:
        policy, constraints, n_branches = self.policy, self.policy.constraints, self.policy.action_codec.n_branches
        with th.no_grad(), training_pass():
            observations, choices = constraints.masked(observations), rows[:, :n_branches].long()
            for constraint in constraints.repairing:
                choices = constraint.repair(observations, choices, policy.scores_in(policy.outputs(observations)), luck)
            return {"rows": th.cat([choices.float(), constraints.project(observations, rows[:, n_branches:])], dim=1)}

    def in_units(self, observations: Tensors, values: th.Tensor) -> Tensors:
        with th.no_grad():
            return {"values": self.policy.constraints.in_units(observations, values).float().contiguous()}


class Behaviour:
    """Exploration comes in this order: ``explore``, ε, ``perturb``, and the constraints' repair of what that gave.

    It works on arrays that stay in place, so that the noise, the network and ε are one native call.

    :param explore: ``f(observations, noise)``, the encoded actions. By default they are the policy's own.
    :param acting_noise: Gives the number of standard normal draws that ``explore`` takes, by name.
    :param perturb: ``f(rows, action_noise, rng)``, which adds noise to the parameters in place.
    """

    #: Draws an action of the env's, in place of our uniform draws: the action space's own ``sample``, if it has one.
    sample: Callable[[], Any] | None = None

    def __init__(
        self,
        policy: AxiomPolicy,
        rng: np.random.Generator,
        explore: Explore | None = None,
        acting_noise: Callable[[], Mapping[str, int]] = dict,
        perturb: Callable[[np.ndarray, Any, np.random.Generator], None] | None = None,
        engine: str = "auto",
        verbose: int = 0,
    ) -> None:
        self.policy, self.rng, self.acting_noise, self.perturb = policy, rng, acting_noise, perturb
        self.codec, self.constraints, functions = policy.action_codec, policy.constraints, Functions(policy, explore)
        self.functions, self._is_constrained = functions, self.constraints.binds_exploration
        on_engine = partial(make_engine, device=policy.device, asked=engine, verbose=verbose)
        self.engine = on_engine(functions.explore)
        self._legal = on_engine(functions.legal) if self.constraints.computes_mask else None
        self._repair = (
            on_engine(functions.repair) if self.constraints.repairing or self.constraints.projecting else None
        )
        self._in_units = on_engine(functions.in_units) if self.constraints.projecting else None
        self._rows, self.first_key = np.zeros((0, 0), np.float32), policy.observation_codec.inputs[0].name
        #: Whether the env's actions are their own encoding.
        self.stores_actions_as_given = self.codec.description["type"] == "Discrete" and not self.codec.starts.any()

    def _bind(self, like: Arrays) -> None:
        n_rows, codec, rng = _n_rows(like), self.codec, self.rng
        self._inputs = {
            key: np.zeros(x.shape, np.float32 if x.dtype.kind == "f" else x.dtype) for key, x in like.items()
        }
        self._rows = np.zeros((n_rows, codec.width), np.float32)
        self._luck = np.zeros((n_rows, 1 + codec.n_branches), np.float32)
        self._mask = np.ones((n_rows, codec.n_actions), np.bool_) if MASK_KEY in like or self._legal else None
        self._epsilon, noise = np.zeros(1), self.functions.noise_layout.for_acting(n_rows, self.acting_noise())
        self._run = self.engine.bind(self._inputs, noise)
        self._executable: Executable | None = None
        self._run_legal = self._legal and self._legal.bind(self._inputs)
        self._run_repair = self._repair and self._repair.bind(self._inputs, self._rows, self._luck)
        self._values = np.zeros((n_rows, codec.n_parameters), np.float32)
        self._run_in_units = self._in_units and self._in_units.bind(self._inputs, self._values)
        self._before = Chain(redrawing(noise, rng))
        self._after = Chain(randomizing(self._rows, self._epsilon, codec, self._mask, rng))

    def act(
        self, observations: Arrays, epsilon: float, action_noise: Any = None, uses_network: bool = True
    ) -> np.ndarray:
        """An encoded action for each of a VecEnv's observations.

        :param epsilon: The chance of a random action.
        :param uses_network: False in the warm-up, where every action is random.
        """
        if observations[self.first_key].shape[0] != self._rows.shape[0]:
            self._bind(observations)
        for key in self._inputs:
            self._inputs[key][...] = observations[key]
        if self._mask is not None:
            mask = self._run_legal().get("mask") if self._run_legal else observations[MASK_KEY]
            self._mask[...] = True if mask is None else mask.reshape(self._mask.shape)
        if self._is_constrained:
            self.constraints.check(observations if self._mask is None else {**observations, MASK_KEY: self._mask})
        epsilon = epsilon if uses_network else 1.0
        if uses_network:
            self.policy.set_training_mode(False)
            (self.exploring(0.0 if self.sample else epsilon) or self._explore)()
        else:
            self._epsilon[0] = 0.0 if self.sample else epsilon
            self._after()
        if self.sample:
            sample_from(self.sample, self._rows, epsilon, self.codec, self._mask, self.rng)
        return self.finish(action_noise)

    def loading(self, observations: Arrays) -> list[Step] | None:
        """The steps with which ``act`` would begin, on whatever these arrays hold by then; None if Python has a part."""
        if self._is_constrained or self.sample or len(self._rows) != _n_rows(observations):
            return None
        steps: list[Step] = [copying(observations[key], values) for key, values in self._inputs.items()]
        return steps if self._mask is None else [*steps, copying(observations[MASK_KEY], self._mask)]

    def exploring(self, epsilon: float) -> Chain | None:
        """What comes between those and ``finish``: the noise, the network and ε, if the engine vouches for them now."""
        self._epsilon[0], executable = epsilon, self.engine.replay_of(self._run)
        if executable is not self._executable and executable is not None:
            copy = copying(executable.results["rows"], self._rows)
            self._whole, self._executable = Chain([self._before, executable, copy, self._after]), executable
        return executable and self._whole

    def finish(self, action_noise: Any) -> np.ndarray:
        """The encoded actions, perturbed and repaired."""
        if self.perturb:
            self.perturb(self._rows, action_noise, self.rng)
        if not self._run_repair:
            return self._rows.copy()
        if self.constraints.repairing:
            self.rng.random(dtype=np.float32, out=self._luck)
        return self._run_repair()["rows"].copy()

    def prepare(self, like: Arrays) -> None:
        """Have the engines record and check all that ``act`` runs for such observations. No draw is used up."""
        self._bind(like)
        draws = self.rng.bit_generator.state
        self.policy.set_training_mode(False)
        runs: list[Any] = [self._after, self._explore, self._run_legal, self._run_repair, self._run_in_units]
        for run in filter(None, runs * N_CHECKED_RUNS):
            run()
        self.exploring(0.0)
        self.rng.bit_generator.state = draws

    def decode(self, observations: Arrays, rows: np.ndarray) -> Any:
        """The env's actions for what ``act`` has just given."""
        return (
            self.constraints.decode(observations, rows, self._projected) if self._in_units else self.codec.decode(rows)
        )

    def _projected(self, observations: Arrays, values: np.ndarray) -> np.ndarray:
        assert self._run_in_units is not None
        self._values[...] = values
        return self._run_in_units()["values"]

    def _explore(self) -> None:
        """Step by step. The engine may record it, or hold its recording against torch."""
        self._before()
        self._rows[...] = self._run()["rows"]
        self._after()


def _n_rows(observations: Mapping[str, Any]) -> int:
    return len(next(iter(observations.values())))
