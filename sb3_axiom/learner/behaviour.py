"""The behaviour policy: from observations to the encoded actions that training takes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.eager import Executable
from sb3_axiom.engines.selection import N_CHECKED_RUNS, make_engine
from sb3_axiom.learner.exploration import randomize, randomizing, sample_from
from sb3_axiom.learner.noise import NoiseLayout, redrawing
from sb3_axiom.native.calls import Call, Chain
from sb3_axiom.native.jit import kernel
from sb3_axiom.networks.layers import training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.spaces import MASK_KEY, Arrays

Explore = Callable[[Tensors, Tensors], th.Tensor]


class _Functions:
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
        self.codec, self.constraints, functions = policy.action_codec, policy.constraints, _Functions(policy, explore)
        self._noise_layout, self._is_constrained = functions.noise_layout, self.constraints.binds_exploration
        on_engine = partial(make_engine, device=policy.device, asked=engine, verbose=verbose)
        self.engine = on_engine(functions.explore)
        self._legal = on_engine(functions.legal) if self.constraints.computes_mask else None
        self._repair = (
            on_engine(functions.repair) if self.constraints.repairing or self.constraints.projecting else None
        )
        self._in_units = on_engine(functions.in_units) if self.constraints.projecting else None
        self._rows = np.zeros((0, 0), np.float32)
        #: Whether the env's actions are their own encoding.
        self.stores_actions_as_given = self.codec.description["type"] == "Discrete" and not self.codec.starts.any()

    # In training: on arrays that stay in place, so that the noise, the network and ε are one native call.

    def _bind(self, like: Arrays) -> None:
        n_rows, codec, rng = _n_rows(like), self.codec, self.rng
        self._inputs = {
            key: np.zeros(x.shape, np.float32 if x.dtype.kind == "f" else x.dtype) for key, x in like.items()
        }
        self._rows = np.zeros((n_rows, codec.width), np.float32)
        self._luck = np.zeros((n_rows, 1 + codec.n_branches), np.float32)
        self._mask = np.ones((n_rows, codec.n_actions), np.bool_) if MASK_KEY in like or self._legal else None
        self._epsilon, noise = np.zeros(1), self._noise_layout.for_acting(n_rows, self.acting_noise())
        self._run, self._executable = self.engine.bind(self._inputs, noise), None
        self._run_legal = self._legal and self._legal.bind(self._inputs)
        self._run_repair = self._repair and self._repair.bind(self._inputs, self._rows, self._luck)
        self._values = np.zeros((n_rows, codec.n_parameters), np.float32)
        self._run_in_units = self._in_units and self._in_units.bind(self._inputs, self._values)
        self._before = Chain(redrawing(noise, rng))
        self._after = Chain([randomizing(self._rows, self._epsilon, codec, self._mask, rng)])

    def act(
        self, observations: Arrays, epsilon: float, action_noise: Any = None, uses_network: bool = True
    ) -> np.ndarray:
        """An encoded action for each of a VecEnv's observations.

        :param epsilon: The chance of a random action.
        :param uses_network: False in the warm-up, where every action is random.
        """
        if len(self._rows) != len(next(iter(observations.values()))):
            self._bind(observations)
        for key, values in self._inputs.items():
            values[...] = observations[key]
        if self._mask is not None:
            mask = self._run_legal().get("mask") if self._run_legal else observations[MASK_KEY]
            self._mask[...] = True if mask is None else mask.reshape(self._mask.shape)
        if self._is_constrained:
            self.constraints.check(observations if self._mask is None else {**observations, MASK_KEY: self._mask})
        epsilon = epsilon if uses_network else 1.0
        self._epsilon[0] = 0.0 if self.sample else epsilon
        if uses_network:
            self.policy.set_training_mode(False)
            self._explore()
        else:
            self._after()
        if self.sample:
            sample_from(self.sample, self._rows, epsilon, self.codec, self._mask, self.rng)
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
        self.rng.bit_generator.state = draws

    def decode(self, observations: Arrays, rows: np.ndarray) -> Any:
        """The env's actions for what ``act`` has just given."""
        return self.constraints.decode(observations, rows, self._projected)

    def _projected(self, observations: Arrays, values: np.ndarray) -> np.ndarray:
        assert self._run_in_units is not None
        self._values[...] = values
        return self._run_in_units()["values"]

    def _explore(self) -> None:
        executable: Executable | None = self.engine.replay_of(self._run)
        if executable is None:
            self._before()
            self._rows[...] = self._run()["rows"]
            self._after()
            return
        if executable is not self._executable:
            copy = Call(_copy, executable.results["rows"], self._rows)
            self._whole, self._executable = Chain([self._before, executable, copy, self._after]), executable  # type: ignore[assignment]
        self._whole()

    # Through torch and with arrays of their own, so from any thread.

    def once(
        self, observations: Arrays, epsilon: float, rng: np.random.Generator, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """As ``act``, for observations that the policy has checked.

        :param rows: Take the place of what ``explore`` gives.
        """
        if rows is None:
            for step in redrawing(
                noise := self._noise_layout.for_acting(_n_rows(observations), self.acting_noise()), rng
            ):
                step()
            self.policy.set_training_mode(False)
            rows = self.engine(observations, noise)["rows"]
        if self.sample:
            sample_from(self.sample, rows, epsilon, self.codec, observations.get(MASK_KEY), rng)
        else:
            randomize(rows, epsilon, self.codec, observations.get(MASK_KEY), rng)
        return self._finished(observations, rows, None, rng)

    def adopt(self, observations: Arrays, actions: Any, action_noise: Any) -> np.ndarray:
        """The env's actions that a ``predict`` of the user's has chosen, encoded, and with SB3's action noise on top."""
        rows = self.codec.encode(self.codec.split(actions))
        self.constraints.check_actions(
            observations, rows, "the action of this class's predict()", "; make it keep to that"
        )
        return rows if action_noise is None else self._finished(observations, rows, action_noise, self.rng)

    def _finished(
        self, observations: Arrays, rows: np.ndarray, action_noise: Any, rng: np.random.Generator
    ) -> np.ndarray:
        if self.perturb:
            self.perturb(rows, action_noise, rng)
        if self._repair is None:
            return rows
        return self._repair(observations, rows, rng.random((len(rows), 1 + self.codec.n_branches), np.float32))["rows"]


def _n_rows(observations: Mapping[str, Any]) -> int:
    return len(next(iter(observations.values())))


@kernel
def _copy(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = rows[i, j]
