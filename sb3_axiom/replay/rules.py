"""The chain that turns a batch's TD errors into its priorities."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay.batch import Rows
from sb3_axiom.replay.sampler import Sampler
from sb3_axiom.replay.storage import FOLLOWING, PREVIOUS
from sb3_axiom.replay.sum_tree import SUM, set_leaves

# The entries of a trap cap's counts: the priorities that have entered its ring, and those that it has lowered.
SEEN, CAPPED = range(2)


class PriorityRule:
    """One link of the chain. A transition is drawn in proportion to the priority that leaves the last link."""

    def __call__(self, priorities: np.ndarray, rows: Rows) -> np.ndarray:
        """New priorities, positive and finite, for a batch that has just been learned from."""
        raise NotImplementedError

    def on_insert(self, priorities: np.ndarray, rows: Rows) -> np.ndarray:
        """Priorities for new transitions, which arrive at the current maximum.

        Only ever lower them: a raised one would be the next arrival's maximum, and so on without bound.
        """
        return priorities

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep: arrays, numbers, text, and lists and dicts of these."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` gave."""


class FunctionRule(PriorityRule):
    """A plain ``f(priorities, rows) -> priorities`` as a link."""

    def __init__(self, function: Callable[[np.ndarray, Rows], np.ndarray]) -> None:
        self.function = function

    def __call__(self, priorities: np.ndarray, rows: Rows) -> np.ndarray:
        return self.function(priorities, rows)


def apply_rule(rule: PriorityRule, priorities: np.ndarray, rows: Rows) -> None:
    """Call a user's rule, in place, and with errors that name it."""
    name = getattr(getattr(rule, "function", None), "__name__", type(rule).__name__)
    try:
        result = np.asarray(rule(priorities.copy(), rows), np.float64)
    except KeyError as error:
        raise ValueError(f"the priority rule {name} found no {error}; info_keys gives it {list(rows.info)}") from error
    if result.shape != priorities.shape or not ((result > 0) & (result < np.inf)).all():
        raise ValueError(
            f"the priority rule {name} must return {len(priorities)} positive finite numbers, not {result}"
        )
    priorities[:] = result


class TdPriority:
    """The first link: ``(|δ| + eps + bonus)^α``, with the bonus for demonstrations only (Hester et al. 2018)."""

    def __init__(self, alpha: float, eps: float, demo_bonus: float) -> None:
        self.alpha, self.eps, self.demo_bonus = alpha, eps, demo_bonus

    def applying(self, td_errors: np.ndarray, rows: Rows, out: np.ndarray) -> Step:
        numbers = map(float, (self.eps, self.demo_bonus, self.alpha))
        return Call(_from_errors, td_errors, rows.is_demo, *numbers, out, on_failure=_refuse_errors)


class TrapCap:
    """Caps a trap's priority at the median of the ordinary priorities of recent batches.

    Neither traps nor demonstrations enter the median, so traps cannot raise their own cap.

    :param active: Apply the cap. The median is followed either way, for ``stats()``.
    :param window: How many recent priorities the median is taken over.
    """

    def __init__(self, active: bool, window: int = 512) -> None:
        self.active = active
        #: A ring of priorities, and room in which to find their median.
        self.recent, self._room = np.zeros(window), np.zeros(window)
        self._counts = np.zeros(2, np.int64)

    @property
    def n_capped(self) -> int:
        return self._counts.item(CAPPED)

    @property
    def median(self) -> float:
        """The cap in force. It starts at 1, the priority of the first transitions."""
        return float(_median(self.recent, np.empty_like(self.recent), self._counts))

    def applying(self, priorities: np.ndarray, rows: Rows) -> list[Step]:
        """In place."""
        remember = Call(_remember, priorities, rows.is_trap, rows.is_demo, self.recent, self._counts)
        cap = Call(_cap, priorities, rows.is_trap, self.recent, self._room, self._counts)
        return [remember, cap] if self.active else [remember]

    def lower(self, sampler: Sampler, slots: np.ndarray, is_trap: np.ndarray, nearest: int, farthest: int) -> None:
        """Cap the stored steps that lie from ``nearest`` to ``farthest`` steps before a trap among these slots."""
        if self.active and sampler.tree:
            state = self.recent, self._room, self._counts
            _cap_before(sampler.tree.nodes, sampler.storage.links, slots[is_trap], nearest, farthest, *state)

    def state_dict(self) -> dict[str, Any]:
        return {"recent": self.recent, "n_seen": self._counts.item(SEEN), "n_capped": self.n_capped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent[:], self._counts[:] = state["recent"], (state["n_seen"], state["n_capped"])


class PriorityChain:
    """The links in their order: the TD error, the trap cap, and the user's own rules."""

    def __init__(self, td: TdPriority, cap: TrapCap, own: Sequence[Callable[[np.ndarray, Rows], np.ndarray]]) -> None:
        self.td, self.cap = td, cap
        self.own = [rule if isinstance(rule, PriorityRule) else FunctionRule(rule) for rule in own]

    def applying(self, td_errors: np.ndarray, rows: Rows, out: np.ndarray) -> list[Step]:
        """The steps that turn a batch's TD errors into its priorities."""
        own = [partial(apply_rule, rule, out, rows) for rule in self.own]
        return [self.td.applying(td_errors, rows, out), *self.cap.applying(out, rows), *own]

    def admit(self, sampler: Sampler, slots: np.ndarray, is_trap: np.ndarray, is_demo: bool, n_steps: int) -> None:
        """New transitions have the largest priority, which the rules may lower."""
        storage, tree = sampler.storage, sampler.tree
        if tree is None or not len(slots):
            return
        if self.own:
            self.cap.lower(sampler, slots, is_trap, 0, 0)
            infos = {key: storage.infos[slots, column] for column, key in enumerate(storage.info_keys)}
            rows = Rows(slots.copy(), np.full(len(slots), is_demo), is_trap.copy(), infos)
            priorities = tree.priorities[slots]
            for rule in self.own:
                priorities = np.asarray(rule.on_insert(priorities, rows))
            tree.set(slots, priorities)
        # The windows that begin just before a trap have become traps too.
        self.cap.lower(sampler, slots, is_trap, int(bool(self.own)), n_steps - 1)

    def state_dict(self) -> dict[str, Any]:
        return {"trap_cap": self.cap.state_dict(), "rules": [[type(x).__name__, x.state_dict()] for x in self.own]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cap.load_state_dict(state["trap_cap"])
        for rule, (name, rule_state) in zip(self.own, state["rules"], strict=False):
            if type(rule).__name__ == name:
                rule.load_state_dict(rule_state)


def _refuse_errors() -> None:
    raise FloatingPointError("a TD error is NaN or infinite; the priorities are unchanged")


@kernel
def _from_errors(
    errors: np.ndarray, is_demo: np.ndarray, eps: float, bonus: float, alpha: float, out: np.ndarray
) -> bool:
    for i in range(len(errors)):
        if not abs(errors[i]) < np.inf:
            return True
        out[i] = (abs(float(errors[i])) + eps + bonus * is_demo[i]) ** alpha
    return False


@kernel
def _remember(
    priorities: np.ndarray, is_trap: np.ndarray, is_demo: np.ndarray, recent: np.ndarray, counts: np.ndarray
) -> None:
    """Write the ordinary priorities into the ring ``recent``."""
    for i in range(len(priorities)):
        if not (is_trap[i] or is_demo[i]):
            recent[counts[SEEN] % len(recent)] = priorities[i]
            counts[SEEN] += 1


@kernel
def _median(recent: np.ndarray, room: np.ndarray, counts: np.ndarray) -> float:
    """By Hoare's selection, in a tenth of the time of a sort."""
    size = min(counts[SEEN], len(recent))
    for i in range(size):
        room[i] = recent[i]
    low, high, middle = 0, size - 1, size // 2
    while low < high:
        pivot, i, j = room[middle], low, high
        while i <= j:
            while room[i] < pivot:
                i += 1
            while pivot < room[j]:
                j -= 1
            if i <= j:
                room[i], room[j], i, j = room[j], room[i], i + 1, j - 1
        low, high = i if j < middle else low, j if middle < i else high
    below = room[middle] if size % 2 else 0.0
    for i in range(middle):
        below = max(below, room[i])
    return (below + room[middle]) / 2 if size else 1.0


@kernel
def _cap(priorities: np.ndarray, is_trap: np.ndarray, recent: np.ndarray, room: np.ndarray, counts: np.ndarray) -> None:
    median = 0.0
    for i in range(len(priorities)):
        if is_trap[i]:
            median = median or _median(recent, room, counts)
            counts[CAPPED] += priorities[i] > median
            priorities[i] = min(priorities[i], median)


@kernel
def _cap_before(
    nodes: np.ndarray, links: np.ndarray, traps: np.ndarray, nearest: int, farthest: int, recent: np.ndarray,
    room: np.ndarray, counts: np.ndarray,
) -> None:  # fmt: skip
    """``traps`` is used up."""
    room[0] = _median(recent, room, counts)
    for i in range(len(traps)):
        for distance in range(farthest + 1):
            if distance >= nearest and nodes[len(nodes) // 2 + traps[i], SUM] > room[0]:
                set_leaves(nodes, traps[i : i + 1], room[:1])
                counts[CAPPED] += 1
            previous = links[traps[i], PREVIOUS]
            if previous < 0 or links[previous, FOLLOWING] != traps[i]:
                break
            traps[i] = previous
