"""Updates of one batch size, as steps on arrays that stay in place: draw, run the phases, set priorities, count."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.engines.eager import Executable, Run, TorchEngine
from sb3_axiom.learner.metrics import Metrics
from sb3_axiom.learner.noise import redrawing
from sb3_axiom.learner.phases import Phase
from sb3_axiom.learner.update import FAILED, NORM, TD_ERRORS, TOTAL, Plan
from sb3_axiom.native.calls import Call, Chain, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay import Drawn
from sb3_axiom.spaces import Arrays

#: Python hears Ctrl-C only between native calls, so one of those is planned to take no more seconds than this.
LONGEST_CALL = 0.1
#: How many chains of several updates are kept.
MAX_ROUNDS = 16


class _Round:
    """Updates that follow one another, and the chain that was last made of them."""

    def __init__(self, plans: list[Plan]) -> None:
        self.plans, self.counts = plans, list(Counter(plans).items())
        self.updates: list[Chain | None] = []
        self.chain: Chain | None = None

    def join(self, updates: list[Any]) -> None:
        """:param updates: For each of the ``counts``, one update or None."""
        by_plan = {plan: update for (plan, _), update in zip(self.counts, updates, strict=True)}
        is_whole = all(update and (update.is_native or len(self.plans) == 1) for update in updates)
        self.updates, self.chain = updates, Chain(map(by_plan.__getitem__, self.plans)) if is_whole else None


class UpdateLoop:
    """Where the engine has a recording and every step is a kernel, many updates are one native call.

    :param numbers: As ``Update.run`` takes them.
    """

    def __init__(
        self,
        engine: TorchEngine,
        phases: Sequence[Phase],
        metrics: Metrics,
        drawn: Drawn,
        noise: Arrays,
        numbers: np.ndarray,
    ) -> None:
        self.engine, self.metrics, self.drawn, self.noise, self._numbers = engine, metrics, drawn, noise, numbers
        self._cadences = [(phase.every, phase.target_every) for phase in phases]
        self._period = math.lcm(*[n for cadence in self._cadences for n in cadence if n])
        self._runs: dict[Plan, Run] = {}
        self._chains: dict[Plan, tuple[Executable, Chain]] = {}
        #: By the place of the first update in the period, and the number of updates.
        self._rounds: dict[tuple[int, int], _Round] = {}
        self._key: Any = None
        #: The most updates for one native call.
        self.stride = 2

    def connect(self, replay: Any, rng: np.random.Generator, normalizer: VecNormalize | None) -> None:
        """Draw from this buffer, as it is now."""
        if (key := (replay.layout, normalizer)) != self._key:
            self._drawing = Chain([*replay.drawing(self.drawn, rng, normalizer), *redrawing(self.noise, rng)])
            self._replay, self._chains, self._key = replay, {}, key

    def _plan(self, number: int) -> Plan:
        return tuple((not number % every, not number % (moves or math.inf)) for every, moves in self._cadences)

    def replay(self, first: int, count: int) -> bool:
        """Make up to ``count`` updates from the one with the number ``first``, if the engine has them recorded."""
        if count > 1:
            if chain := self.chain(first, count := min(count, self.stride)):
                start = time.perf_counter()
                chain()
                self.stride = max(2, int(LONGEST_CALL * count / (time.perf_counter() - start)))
                return True
            self.stride = 2
        if chain := self.chain(first, 1):
            chain()
        return chain is not None

    def chain(self, first: int, count: int) -> Chain | None:
        """So many updates, if the engine vouches for them now. Several have no Python between them."""
        if (key := (first % self._period, count)) not in self._rounds:
            self._rounds = dict(list(self._rounds.items())[1 - MAX_ROUNDS :])
            self._rounds[key] = _Round([self._plan(first + n) for n in range(count)])
        round_, updates = self._rounds[key], []
        for plan, n_runs in round_.counts:
            updates += [self._update(plan, n_runs)]
        if updates != round_.updates:
            round_.join(updates)
        return round_.chain

    def run_once(self, number: int) -> None:
        """Make an update step by step. The engine may record it, or hold its recording against torch."""
        if (plan := self._plan(number)) not in self._runs:
            self._runs[plan] = self.engine.bind(plan, self._numbers, *self.drawn.batch[:-1], self.noise)
        self._drawing()
        for step in self._ending(plan, self._runs[plan]()):
            step()

    def _update(self, plan: Plan, n_runs: int) -> Chain | None:
        if plan not in self._runs or (phases := self.engine.replay_of(self._runs[plan], n_runs)) is None:
            return None
        made_for, chain = self._chains.get(plan, (None, None))
        if phases is not made_for:
            self._chains[plan] = _, chain = phases, Chain([self._drawing, phases, *self._ending(plan, phases.results)])
        return chain

    def _ending(self, plan: Plan, results: Arrays) -> list[Step]:
        steps: list[Step] = []
        if FAILED in results:
            steps.append(Call(_is_set, results[FAILED].reshape(1), on_failure=partial(_refuse, results, self.metrics)))
        if getattr(self._replay, "per", False):
            if TD_ERRORS not in results and all(is_due for is_due, _ in plan):
                raise ValueError("per=True needs a phase whose Loss has td_errors; give them, or per=False")
            if TD_ERRORS in results and (shape := results[TD_ERRORS].shape) != (self.drawn.size,):
                raise ValueError(f"in a Loss, td_errors must have the shape {(self.drawn.size,)}, not {shape}")
        if TD_ERRORS in results:
            steps += self._replay.prioritising(self.drawn.rows, results[TD_ERRORS])
        return steps + self.metrics.counting(results)


def _refuse(results: Arrays, metrics: Metrics) -> None:
    names = [name.removesuffix(NORM) for name in results if name.endswith(NORM)]
    name = min(names, key=lambda name: bool(np.isfinite([results[name + TOTAL], results[name + NORM]]).all()))
    raise FloatingPointError(
        f"at step {metrics.env_step}, update {metrics.n_updates + 1}, the {name}'s loss is {results[name + TOTAL]:g} and its "
        f"gradient's norm {results[name + NORM]:g}, so it was not applied; try a lower learning_rate, normalize_obs=True or "
        "reward_scale='auto'"
    )


@kernel
def _is_set(flag: np.ndarray) -> bool:
    return bool(flag[0])
