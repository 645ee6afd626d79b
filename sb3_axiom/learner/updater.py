"""The updater: it draws batches, has an engine run the phases, and sets priorities. It knows no environment."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.engines.eager import Run, TorchEngine
from sb3_axiom.engines.selection import make_engine
from sb3_axiom.envs.normalization import observation_moments
from sb3_axiom.learner.descent import Descent
from sb3_axiom.learner.noise import redraw
from sb3_axiom.learner.phases import Phase
from sb3_axiom.learner.spec import AlgorithmSpec
from sb3_axiom.learner.update import FAILED, NORM, TD_ERRORS, TOTAL, Update
from sb3_axiom.replay import Drawn
from sb3_axiom.spaces import Arrays

#: Every so many updates, the scaling takes in new experience.
SCALING_INTERVAL = 256
#: For how many batch sizes the arrays are kept.
MAX_ROOMS = 4


class _Room(NamedTuple):
    """The arrays of one batch size, and what runs each plan of phases on them."""

    drawn: Drawn
    noise: Arrays
    runs: dict[Any, Run]


class _LogKeys(dict[str, str | None]):
    """The logger's key for each of an update's results that has one."""

    def __missing__(self, name: str) -> str | None:
        self[name] = None if name.endswith((NORM, FAILED, TD_ERRORS)) else f"train/{name.replace(TOTAL, '_loss')}"
        return self[name]


class Updater:
    update: Update
    engine: TorchEngine
    _rooms: dict[Any, _Room]

    def __init__(self, model: AlgorithmSpec) -> None:
        self.model = model
        self._key: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "_key": None}  # An engine holds addresses.

    def prepare(self) -> Sequence[Phase]:
        """The phases as they are now, with an ``update`` and an ``engine`` that fit them."""
        model, phases = self.model, self.model.phases()
        key = [
            model.engine,
            model.mixed_precision,
            *[(x.network, x.target, Descent.key_of(x.optimizer)) for x in phases],
        ]
        if key != self._key:
            update, device = Update(model, phases), model.policy.device
            obstacles = [descent.obstacle for descent in update.descents]
            obstacles += ["it has no mixed precision"] if model.mixed_precision and device.type == "cpu" else []
            self.engine = make_engine(
                update.run, device, model.engine, model.verbose, next(filter(None, obstacles), None)
            )
            mover = make_engine(update.move_targets, device, "torch" if self.engine.obstacle else model.engine, 0)
            self._tau = np.zeros((), np.float32)
            self._numbers = np.zeros(1 + sum(len(descent.groups) for descent in update.descents), np.float32)
            self._move, self._rooms = mover.bind(self._tau), {}
            self._log_keys = _LogKeys(
                {"critic" + TOTAL: f"train/{model.loss_name}", "critic" + NORM: "train/grad_norm"}
            )
            self.update, self._key = update, key
        return phases

    def run(
        self, count: int, batch_size: int, normalizer: VecNormalize | None, after_each: Callable[[], None] | None = None
    ) -> None:
        """Make ``count`` updates, and log the mean of each figure."""
        model, phases = self.model, self.prepare()
        replay, policy, progress, rng = model.replay, model.policy, model.progress, model.rng
        replay.gamma, replay.n_steps, replay.trap_penalty = model.gamma, model.n_steps, model.trap_penalty
        optimizers = [phase.optimizer for phase in phases]
        model._update_learning_rate(optimizers)
        self._numbers[:] = [model.tau, *[group["lr"] for optimizer in optimizers for group in optimizer.param_groups]]
        policy.set_training_mode(False)
        drawn, noise, runs = self._room(batch_size, normalizer, replay)
        sums: dict[str, float] = {}
        counts: dict[str, int] = {}
        for number in range(model._n_updates + 1, model._n_updates + count + 1):
            if progress.scaling_is_due or number % SCALING_INTERVAL == 1:
                self.update_scaling(normalizer)
            replay.fill(drawn, rng, model.beta, normalizer, policy.reward_scale.factor)
            if noise:
                redraw(noise, rng)
            # For each phase: whether it runs, and whether its target moves.
            plan = tuple([(number % x.every == 0, number % (x.target_every or math.inf) == 0) for x in phases])
            if plan not in runs:
                runs[plan] = self.engine.bind(plan, self._numbers, *drawn.batch[:-1], noise)
            results = runs[plan]()
            if results.get(FAILED):
                raise self._not_finite(phases, results)
            if TD_ERRORS in results:
                replay.update_priorities(drawn.rows, results[TD_ERRORS])
            elif model.per and all(is_due for is_due, _ in plan):
                raise ValueError("per=True needs a phase whose Loss has td_errors; give them, or per=False")
            model._n_updates = number
            for name, value in results.items():
                if key := self._log_keys[name]:
                    sums[key], counts[key] = sums.get(key, 0) + value.item(), counts.get(key, 0) + 1
            if after_each is not None:
                after_each()
        record = model._logger.record
        for key, total in sums.items():
            record(key, total / counts[key])
        record("train/n_updates", model._n_updates, exclude="tensorboard")

    def _room(self, batch_size: int, normalizer: VecNormalize | None, replay: Any) -> _Room:
        normalized, declared = () if normalizer is None else observation_moments(normalizer), self.model.noise()
        key = (batch_size, self.model.imitates, *normalized, *replay.info_keys, *declared.items())
        if key not in self._rooms:
            leaves = replay.observation_codec.leaves
            as_floats = [leaf.name for leaf in leaves if leaf.dtype.kind == "f" or leaf.name in normalized]
            drawn = Drawn(batch_size, leaves, as_floats, replay.action_codec, replay.info_keys)
            self._rooms = dict(list(self._rooms.items())[1 - MAX_ROOMS :])
            self._rooms[key] = _Room(drawn, self.update.noise_layout.for_update(batch_size, declared), {})
        return self._rooms[key]

    def _not_finite(self, phases: Sequence[Phase], results: Arrays) -> FloatingPointError:
        figures = {
            x.name: (results[x.name + TOTAL], results[x.name + NORM]) for x in phases if x.name + NORM in results
        }
        name, (loss, norm) = min(figures.items(), key=lambda item: bool(np.isfinite(item[1]).all()))
        return FloatingPointError(
            f"at step {self.model.num_timesteps}, update {self.model._n_updates + 1}, the {name}'s loss is {loss:g} and its "
            f"gradient's norm {norm:g}, so it was not applied; try a lower learning_rate, normalize_obs=True or "
            "reward_scale='auto'"
        )

    def move_targets(self) -> None:
        self.prepare()
        self._tau[...] = self.model.tau
        self._move()

    def update_scaling(self, normalizer: VecNormalize | None) -> None:
        """Let the statistics behind ``normalize_obs`` and ``reward_scale`` take in the new experience."""
        model = self.model
        is_wanted = model.normalize_obs or model.reward_scale != 1
        experience = model.replay.unmeasured(model._n_updates == 0, normalizer) if is_wanted else ()
        model.policy.measure(experience, model.reward_scale)
        model.progress.scaling_is_due = False
