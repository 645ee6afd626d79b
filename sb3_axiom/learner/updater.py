"""The updater: it draws batches, has an engine run the phases, and sets priorities. It knows no environment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.engines.eager import TorchEngine
from sb3_axiom.engines.selection import make_engine
from sb3_axiom.envs.normalization import observation_moments
from sb3_axiom.learner.gradient_step import GradientStep
from sb3_axiom.learner.metrics import Metrics
from sb3_axiom.learner.phases import Phase
from sb3_axiom.learner.progress import Progress
from sb3_axiom.learner.update import Update
from sb3_axiom.learner.update_loop import UpdateLoop
from sb3_axiom.native.calls import Chain
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay import Drawn

#: Every so many updates, the scaling takes in new experience.
SCALING_INTERVAL = 256
#: For how many batch sizes the arrays are kept.
MAX_LOOPS = 4


@dataclass(slots=True)
class Settings:
    """What may change from one update to the next. All but the last two are arguments of the algorithms."""

    batch_size: int
    gamma: float = 0.99
    n_steps: int = 1
    tau: float = 0.005
    beta: float = 1.0
    trap_penalty: float = 0.0
    reward_scale: float | str = "auto"
    max_grad_norm: float | None = None
    max_grad_value: float | None = None
    normalizer: VecNormalize | None = None
    #: Whether the scaling takes in new experience. Learners that share it leave that to one of them.
    measures: bool = True


def set_rate(optimizers: Sequence[th.optim.Optimizer], rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate


class Updater:
    """
    :param replay: Our replay buffer, or what stands for one of SB3's. It may be replaced.
    :param phases: Gives the gradient steps of one update. They may change at any time.
    :param noise: Gives the number of standard normal draws that the losses take for each sample, by name.
    :param set_rates: Called with the optimisers before each round of updates, as SB3's ``_update_learning_rate`` is.
    """

    update: Update
    engine: TorchEngine
    _aimed: list[float]
    #: That of the last ``run``.
    loop: UpdateLoop = None  # type: ignore[assignment]
    _loops: dict[Any, UpdateLoop]

    def __init__(
        self,
        policy: AxiomPolicy,
        replay: Any,
        phases: Callable[[], Sequence[Phase]],
        rng: np.random.Generator,
        noise: Callable[[], Mapping[str, int]] = dict,
        set_rates: Callable[[list[th.optim.Optimizer]], None] | None = None,
        progress: Progress | None = None,
        metrics: Metrics | None = None,
        engine: str = "auto",
        mixed_precision: bool = False,
        verbose: int = 0,
    ) -> None:
        self.policy, self.replay, self.phases, self.noise, self.rng = policy, replay, phases, noise, rng
        self.set_rates, self.progress, self.metrics = set_rates, progress or Progress(), metrics or Metrics()
        self._asked_engine, self._mixed_precision, self._verbose = engine, mixed_precision, verbose
        #: Those of the phases, as they were at the last update.
        self.optimizers: list[th.optim.Optimizer] = []
        self._phases_key: Any = None
        self._loop_key: Any = None
        self.prepare()

    def prepare(self) -> Sequence[Phase]:
        """The phases as they are now, with an ``update`` and an ``engine`` that fit them."""
        phases, asked, device = self.phases(), self._asked_engine, self.policy.device
        key = [(x.network, x.target, x.every, x.target_every, GradientStep.key_of(x.optimizer)) for x in phases]
        if key != self._phases_key:
            update = Update(self.policy, self.phases, self.noise, self._mixed_precision, asked != "torch")
            obstacles = [step.obstacle for step in update.steps]
            obstacles += ["it has no mixed precision"] if self._mixed_precision and device.type == "cpu" else []
            self.engine = make_engine(update.run, device, asked, self._verbose, next(filter(None, obstacles), None))
            mover = make_engine(update.move_targets, device, "torch" if self.engine.obstacle else asked, 0)
            self._tau, self.optimizers = np.zeros((), np.float32), [phase.optimizer for phase in phases]
            self._numbers = np.zeros(1 + sum(len(x.param_groups) for x in self.optimizers), np.float32)
            self._move, self._loops, self._loop_key, self._aimed = mover.bind(self._tau), {}, None, []
            self.update, self._phases_key = update, key
        return phases

    def begin_round(self, n_updates: int, step: int = 0) -> None:
        """A round is a call of ``train``: it has one learning rate, and its figures are logged together.

        :param n_updates: How many there have been.
        :param step: The env's step, for an error to name.
        """
        self.metrics.begin_round(n_updates, step)
        if self.set_rates:
            self.set_rates(self.optimizers.copy())

    def run(self, most: int, settings: Settings) -> None:
        """Make one update, or up to ``most`` where they are one native call. ``metrics.n_updates`` counts them."""
        done, key = self.metrics.n_updates, self._take_up(settings)
        self.policy.set_training_mode(False)
        if settings.measures and (self.progress.scaling_is_due or not done % SCALING_INTERVAL):
            self._measure(settings, everything=done == 0)
        # The engine vouches for a recording only while all that ``phases`` reads is as it was.
        if (
            key == self._loop_key
            and self.aim(settings)
            and self.loop.replay(done + 1, min(most, SCALING_INTERVAL - done % SCALING_INTERVAL))
        ):
            return
        optimizers, phases = self.optimizers, self.prepare()
        if self.set_rates and optimizers != self.optimizers:
            self.set_rates(self.optimizers.copy())
        self.loop = self._loop_for(*key[:2], phases)
        self.loop.connect(self.replay, self.rng, settings.normalizer)
        self._loop_key = key
        self.aim(settings)
        self.loop.run_once(done + 1)

    def resume(self, settings: Settings) -> bool:
        """Whether ``whole_round`` can go on from the last ``run`` with these settings."""
        return self._take_up(settings) == self._loop_key and self.aim(settings)

    def whole_round(self, done: int, count: int) -> Chain | None:
        """The ``count`` updates after the first ``done`` as one chain, unless ``run`` has more to do than replay them."""
        if self.progress.scaling_is_due or not 0 < done % SCALING_INTERVAL <= SCALING_INTERVAL - count:
            return None
        return self.loop.chain(done + 1, count) if count <= self.loop.stride else None

    def _take_up(self, settings: Settings) -> tuple[int, tuple[str, ...], Any, Any]:
        """Give the buffer its settings. Returns what the steps of an update are tied to."""
        replay, normalizer = self.replay, settings.normalizer
        replay.gamma, replay.n_steps, replay.trap_penalty = settings.gamma, settings.n_steps, settings.trap_penalty
        normalized = () if normalizer is None else tuple(observation_moments(normalizer))
        return settings.batch_size, normalized, normalizer, replay.layout

    def aim(self, settings: Settings) -> bool:
        """Put the settings where the steps read them. Returns whether the optimisers still have the same groups."""
        numbers, update = [settings.tau], self.update
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                numbers += [float(group["lr"])]
        if numbers != self._aimed:
            if len(numbers) != len(self._numbers):
                return False
            self._numbers[:] = self._aimed = numbers
        if (clipping := (settings.max_grad_norm, settings.max_grad_value)) != update.clipping:
            update.clipping = clipping
        self.replay.aim(self.loop.drawn, settings.beta, settings.normalizer, self.policy.shared.reward_scale.factor)
        return True

    def _loop_for(self, batch_size: int, normalized: tuple[str, ...], phases: Sequence[Phase]) -> UpdateLoop:
        replay, declared = self.replay, self.noise()
        if (key := (batch_size, *normalized, *replay.info_keys, *declared.items())) not in self._loops:
            leaves = replay.observation_codec.leaves
            as_floats = [leaf.name for leaf in leaves if leaf.dtype.kind == "f" or leaf.name in normalized]
            drawn = Drawn(batch_size, leaves, as_floats, replay.action_codec, replay.info_keys)
            noise = self.update.noise_layout.for_update(batch_size, declared)
            self._loops = dict(list(self._loops.items())[1 - MAX_LOOPS :])
            self._loops[key] = UpdateLoop(self.engine, phases, self.metrics, drawn, noise, self._numbers)
        return self._loops[key]

    def move_targets(self, tau: float) -> None:
        """Move the targets of the phases that have no ``target_every``."""
        self.prepare()
        self._tau[...] = tau
        self._move()

    def _measure(self, settings: Settings, everything: bool) -> None:
        """Let the statistics behind ``normalize_obs`` and ``reward_scale`` take in the new experience."""
        is_wanted = self.policy.normalize_obs or settings.reward_scale != 1
        experience = self.replay.unmeasured(everything, settings.normalizer) if is_wanted else ()
        self.policy.measure(experience, settings.reward_scale)
        self.progress.scaling_is_due = False
