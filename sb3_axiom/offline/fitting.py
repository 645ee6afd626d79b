"""``fit``: trying several ways to learn from a log, and choosing among them with no simulator."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from tqdm.auto import tqdm

from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.builtin.memory import REACH
from sb3_axiom.data import Transitions, prepare
from sb3_axiom.data.fingerprints import fingerprints
from sb3_axiom.files import PathLike
from sb3_axiom.offline.choosing import Candidate, choose_by_cross_fitting, choose_by_quarters, merit
from sb3_axiom.offline.estimates import Estimate
from sb3_axiom.offline.estimator import Estimator, check_arguments
from sb3_axiom.offline.folder import save_fit
from sb3_axiom.offline.logs import read_log


@dataclass(frozen=True)
class Fit:
    """What ``fit`` gives.

    :param model: The chosen policy.
    :param estimate: Of that very model, on rows that had no part in learning or choosing it. For a one-step log, it is
        that of the procedure, by cross-fitting.
    :param candidates: All that were tried, a clone of the operator first.
    :param log: The log as it was read.
    :param seed: The seed that was given.
    :param baselines: The estimates of the constant policies, each under its action as the table holds it.
    """

    model: AxiomAlgorithm
    estimate: Estimate
    candidates: list[Candidate]
    log: Transitions
    seed: int | None
    baselines: dict[Any, Estimate] = field(default_factory=dict)

    @property
    def best_constant(self) -> Any:
        """The key of the best of the ``baselines`` that the log can judge, or None."""
        judged = {action: x.gain for action, x in self.baselines.items() if np.isfinite(merit(x))}
        return max(judged, key=judged.__getitem__, default=None)

    def __str__(self) -> str:
        lines = [str(self.estimate), f"the policy: {next(each.name for each in self.candidates if each.chosen)}"]
        if (action := self.best_constant) is not None:
            best = self.baselines[action]
            lines.append(f"the best constant policy, always {action}, gains {best.in_words(best.per_step)}")
        if self.model.memory:
            machines = self.log.account.columns.get("episode")
            stream = f"row[{machines[0]!r}]" if machines and len(machines) == 1 else "'line 1'"
            lines.append(f"The policy remembers earlier rows. Give them in order: policy.decide(row, stream={stream})")
        return "\n".join(lines)

    def save(self, folder: PathLike, options: Mapping[str, Any] | None = None) -> Path:
        """Write ``policy.onnx``, ``policy.safetensors``, ``report.html``, ``estimate.json``, ``options.yml`` and ``rows.npy``.

        An earlier folder stays whole until all are written, and other files in it are left alone.

        :param options: More entries for ``options.yml``, such as the ``logs``.
        """
        return save_fit(self, folder, options)


def fit(
    log: Any,
    gamma: float = 0.99,
    seed: int | None = 0,
    action_space: spaces.Space | None = None,
    progress_bar: bool = False,
    memory: bool | int | Literal["auto"] = "auto",
) -> Fit:
    """Learn a policy from a log, and estimate whether it is better than the operator who wrote that.

    Candidates learn from, and are compared on, three quarters of the log. The best is judged on the last. Where each row is a
    decision by itself, every row does all of that, by cross-fitting.

    :param log: Whatever ``Transitions.load`` takes.
    :param gamma: The discount. It may be 1 where episodes terminate.
    :param seed: For the split, the models and the estimators.
    :param action_space: Takes the place of the one that the log shows.
    :param progress_bar: Show which candidate is being tried.
    :param memory: Whether the policy remembers earlier rows, or how many steps back; ``"auto"`` where the log shows the need.
    """
    check_arguments(gamma, seed)
    if memory != "auto" and not (isinstance(memory, Integral) and int(memory) >= 0):
        raise ValueError(f"memory must be 'auto', True, False or a number of steps, not {memory!r}")
    reach = 0 if memory == "auto" else REACH if memory is True else int(memory)
    logged = read_log(log, float(gamma), lambda source: prepare(source, None, action_space), not reach)
    if reach and logged.is_one_step:
        raise ValueError(
            "each row of this log is a decision by itself, so there is nothing to remember; leave out memory="
        )
    rng = np.random.default_rng(seed)
    with tqdm(desc="Checking the log", disable=not progress_bar, bar_format="{desc} [{elapsed}]") as bar:
        estimator = Estimator(logged, rng, reach)
        if logged.is_one_step:
            choice = choose_by_cross_fitting(estimator, rng, bar.set_description_str)
        else:
            reach = estimator.audit.needed_reach if memory == "auto" else reach
            choice = choose_by_quarters(estimator, reach, rng, bar.set_description_str)
    if choice.model.memory and memory == "auto":
        warnings.warn(
            "the log shows that the past matters, so the policy remembers earlier rows; give them in order, with "
            "decide(row, stream=...) or predict(obs, state), or pass memory=False",
            stacklevel=2,
        )
    choice.model._axiom.training_rows = [fingerprints(logged.steps)[estimator.audit.rows[choice.is_used]]]
    return Fit(choice.model, choice.estimate, choice.candidates, logged.log, seed, choice.baselines)
