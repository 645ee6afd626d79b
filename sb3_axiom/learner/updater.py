"""The updater: it draws batches, has an engine run the phases, and sets priorities. It knows no environment."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.engines.eager import TorchEngine
from sb3_axiom.engines.selection import make_engine
from sb3_axiom.learner.descent import Descent
from sb3_axiom.learner.phases import Phase
from sb3_axiom.learner.spec import AlgorithmSpec
from sb3_axiom.learner.update import FAILED, NORM, TD_ERRORS, TOTAL, Update
from sb3_axiom.spaces import Arrays

#: Every so many updates, the scaling takes in new experience.
SCALING_INTERVAL = 256


class Updater:
    update: Update
    engine: TorchEngine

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
            self._mover = make_engine(update.move_targets, device, "torch" if self.engine.obstacle else model.engine, 0)
            self.update, self._key = update, key
        return phases

    def run(
        self, count: int, batch_size: int, normalizer: VecNormalize | None, after_each: Callable[[], None] | None = None
    ) -> None:
        """Make ``count`` updates, and log the mean of each figure."""
        model, phases, rng = self.model, self.prepare(), self.model.rng
        replay, policy, declared = model.replay, model.policy, model.noise()
        replay.gamma, replay.n_steps, replay.trap_penalty = model.gamma, model.n_steps, model.trap_penalty
        optimizers = [phase.optimizer for phase in phases]
        model._update_learning_rate(optimizers)
        numbers = np.array([model.tau, *[group["lr"] for x in optimizers for group in x.param_groups]], np.float32)
        policy.set_training_mode(False)
        sums: dict[str, list[float]] = {}
        for _ in range(count):
            if model.progress.scaling_is_due or model._n_updates % SCALING_INTERVAL == 0:
                self.update_scaling(normalizer)
            batch, rows = replay.draw(batch_size, rng, model.beta, normalizer, policy.reward_scale.factor)
            noise, number = self.update.noise_layout.for_update(rng, batch_size, declared), model._n_updates + 1
            due = tuple([number % phase.every == 0 for phase in phases])
            moved = tuple([x.target_every is not None and number % x.target_every == 0 for x in phases])
            results = self.engine(due, moved, numbers, *batch[:-1], noise)
            if results.get(FAILED):
                raise self._not_finite(phases, results)
            if TD_ERRORS in results:
                replay.update_priorities(rows, results[TD_ERRORS])
            elif model.per and all(due):
                raise ValueError("per=True needs a phase whose Loss has td_errors; give them, or per=False")
            model._n_updates = number
            for name, value in results.items():
                if name != TD_ERRORS:
                    total = sums.setdefault(name, [0, 0])
                    total[0] += value.item()
                    total[1] += 1
            if after_each is not None:
                after_each()
        self._log(sums)

    def _log(self, sums: dict[str, list[float]]) -> None:
        model, record = self.model, self.model.logger.record
        renamed = {"critic" + TOTAL: model.loss_name, "critic" + NORM: "grad_norm"}
        for name, (total, count) in sums.items():
            if name in renamed or not name.endswith((NORM, FAILED)):
                record(f"train/{renamed.get(name) or name.replace(TOTAL, '_loss')}", total / count)
        record("train/n_updates", model._n_updates, exclude="tensorboard")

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
        self._mover(np.array(self.model.tau, np.float32))

    def update_scaling(self, normalizer: VecNormalize | None) -> None:
        """Let the statistics behind ``normalize_obs`` and ``reward_scale`` take in the new experience."""
        model = self.model
        is_wanted = model.normalize_obs or model.reward_scale != 1
        experience = model.replay.unmeasured(model._n_updates == 0, normalizer) if is_wanted else ()
        model.policy.measure(experience, model.reward_scale)
        model.progress.scaling_is_due = False
