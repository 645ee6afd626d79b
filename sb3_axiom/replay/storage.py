"""A ring of transitions in which each observation is stored once.

Observations lie in a pool of rows. A transition's slot names the row it starts from, the row it leads to, and the slot
that follows it in the same episode. A step shares its next row with the following step, so only an episode's last
observation costs a row of its own, and an n-step window, which walks the links, can never leave its episode.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_axiom.data import EncodedSteps
from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay.pools import NOWHERE, FramePool, Pool
from sb3_axiom.replay.set_pool import SetPool
from sb3_axiom.spaces import Arrays, Leaf

# The columns of `links`. ENDED: the slot's next row is its own to free, as no step will start from it.
ROW, NEXT_ROW, FOLLOWING, PREVIOUS, TERMINATED, ENDED, TRAP = range(7)
# ENDED is 1 at an episode's end, and this where the env's next step began from another observation.
INTERRUPTED = 2
# The entries of `counts`: transitions ever added, rows ever used, rows on the free list.
ADDED, USED, FREE = range(3)
# A lane is an episode under way: the row it has reached, and the number of the transition that led there.
CLOSED = -1
MAX_CAPACITY = 1_000_000_000  # Rows are int32, and there are at most two for each slot.

#: ``n_steps, gamma, scale, limit``: a step's reward is ``clip((r - prices @ [*amounts, 1]) * scale, ±limit)``.
WindowRule = tuple[int, float, float, float]


class Arrival(NamedTuple):
    """Transitions on their way in, in contiguous arrays of the storage's own dtypes."""

    #: Its ``infos`` are the columns of those below.
    steps: EncodedSteps
    infos: np.ndarray
    #: ``[steps, reward terms]``.
    amounts: np.ndarray
    is_trap: np.ndarray
    #: The episode under way that each goes on with: its env's.
    lanes: np.ndarray
    #: Where they have been put.
    slots: np.ndarray


def make_pool(leaf: Leaf, expected_rows: int) -> Pool:
    if leaf.has_rows:
        return SetPool(leaf, expected_rows)
    is_image = leaf.dtype == np.uint8 and len(leaf.shape) >= 3
    is_large = is_image and leaf.size >= 1024 * leaf.shape[FramePool.frame_axis(leaf)]
    return (FramePool if is_large else Pool)(leaf, expected_rows)


class Storage:
    """
    :param capacity: How many transitions to keep; a new one then replaces the oldest.
    :param action_width: The length of an encoded action.
    :param info_keys: The ``info`` fields kept with each transition.
    :param term_names: The reward terms whose amounts are.
    """

    def __init__(
        self,
        capacity: int,
        leaves: Sequence[Leaf],
        action_width: int,
        info_keys: Sequence[str],
        term_names: Sequence[str],
    ) -> None:
        self.capacity = capacity
        self.info_keys, self.term_names = list(info_keys), list(term_names)
        # Shorter episodes than 32 steps make the pool grow.
        self.columns = {leaf.name: make_pool(leaf, capacity + capacity // 32 + 64) for leaf in leaves}
        self._set_pools = [pool for pool in self.columns.values() if isinstance(pool, SetPool)]
        self.links = np.zeros((capacity, 7), np.int32)
        self.actions = np.zeros((capacity, action_width), np.float32)
        self.rewards = np.zeros(capacity, np.float32)
        self.infos = np.zeros((capacity, len(info_keys)))
        self.amounts = np.zeros((capacity, len(term_names)), np.float32)
        self.free = np.zeros(0, np.int32)
        self.counts = np.zeros(3, np.int64)
        self.lanes = np.zeros((0, 2), np.int64)
        #: Raised whenever an array is replaced, which outdates the steps that were made for it.
        self.version = 0
        self._n_rows = 0

    @property
    def n_added(self) -> int:
        return self.counts.item(ADDED)

    @property
    def size(self) -> int:
        return min(self.n_added, self.capacity)

    @property
    def expected_bytes(self) -> int:
        tables = sum(x.nbytes for x in (self.links, self.actions, self.rewards, self.infos, self.amounts))
        return tables + sum(column.expected_bytes for column in self.columns.values())

    def make_room(self, n_lanes: int, n_rows: int) -> None:
        """For so many episodes at a time, and so many new observations."""
        if len(self.lanes) != n_lanes:
            self.cut()
            self.lanes, self.version = np.full((n_lanes, 2), CLOSED), self.version + 1
        n_used = self.counts.item(USED)
        for pool in self._set_pools:
            self.version += pool.reserve(n_used, n_rows)
        if n_used + n_rows > self._n_rows:
            self.grow(n_used + n_rows)

    def grow(self, n_rows: int) -> None:
        """Have so many rows for observations. Those that are not in use take no memory yet."""
        if n_rows > self._n_rows:
            for column in self.columns.values():
                if n_rows > len(column.values):
                    column.grow(n_rows, self.counts.item(USED))
            self._n_rows, self.version = min(len(x.values) for x in self.columns.values()), self.version + 1
            free, self.free = self.free[: self.counts[FREE]], np.zeros(self._n_rows, np.int32)
            self.free[: len(free)] = free

    def adding(self, arrival: Arrival, is_log: bool = False) -> list[Step]:
        """The steps that add whatever ``arrival`` holds by then, once ``make_room`` has been called for it.

        :param is_log: Whether they all lie in one lane, and go on with any episode that is under way there.
        """
        steps, infos, amounts, is_trap, lanes, slots = arrival
        # A step goes on with its env's episode only if it starts from the very values that are stored for it.
        differs, columns = np.zeros(len(slots), np.bool_), self.columns.items()
        # Observations go to unused rows first, and one kernel then links them, so Ctrl-C leaves no half-written slot.
        rows = np.empty((2, len(slots)), np.int64)
        ends = zip(rows, (steps.observations, steps.next_observations), strict=True)
        comparing = [column.comparing(self.lanes, lanes, steps.observations[key], differs) for key, column in columns]
        return [
            *([] if is_log else comparing),
            Call(_cut, self.links, self.free, self.counts, self.lanes, lanes, differs, INTERRUPTED),
            Call(_reserve, self.free, self.counts, self.lanes, lanes, steps.ends, rows),
            *[column.writing(own, values[key]) for own, values in ends for key, column in columns],
            Call(
                _link, self.links, self.actions, self.rewards, self.infos, self.amounts, self.free, self.counts, self.lanes,
                lanes, rows, steps.actions, steps.rewards, infos, amounts, steps.terminated, steps.ends, is_trap, slots,
            ),
        ]  # fmt: skip

    def cut(self, lane: int | None = None) -> None:
        """End the episodes under way, or that in one lane. They keep their last observation to bootstrap from."""
        lanes = np.arange(len(self.lanes)) if lane is None else np.arange(lane, min(lane + 1, len(self.lanes)))
        if len(lanes):
            _cut(self.links, self.free, self.counts, self.lanes, lanes, np.ones(len(lanes), np.bool_), 1)

    def newest(self, count: int) -> np.ndarray:
        """The slots of the last ``count`` transitions, or of all if there are fewer, the oldest first."""
        return np.arange(self.n_added - min(count, self.size), self.n_added) % self.capacity

    def observations(self, rows: np.ndarray) -> Arrays:
        return {key: column.read(rows) for key, column in self.columns.items()}

    def reaches_trap(self, slots: np.ndarray, n_steps: int) -> np.ndarray:
        """Whether any step is a trap in the window of up to ``n_steps`` from each slot."""
        count, rule = len(slots), (n_steps, 1.0, 1.0, np.inf)
        rows, numbers = np.empty((2, count), np.int64), np.empty((3, count), np.float32)
        is_trap = np.empty(count, np.bool_)
        walk(self.links, self.rewards, self.amounts, np.zeros(1), slots, 0, count, rule, rows, numbers, is_trap)
        return is_trap

    def in_order(self) -> np.ndarray:
        """The slots in use, episode after episode."""
        by_age = self.newest(self.size)
        slots = np.empty_like(by_age)
        _order(self.links, by_age, slots)
        return slots

    def episodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each one's return, its length, and whether it ended in a terminal state."""
        slots = self.in_order()
        ends = np.flatnonzero(self.links[slots, FOLLOWING] < 0)
        returns = np.diff(self.rewards[slots].cumsum(dtype=float)[ends], prepend=0)
        return returns, np.diff(ends, prepend=-1), self.links[slots[ends], TERMINATED] > 0

    def to_steps(self, slots: np.ndarray | None = None) -> EncodedSteps:
        """What is stored in these slots, or else everything, episode after episode."""
        slots = self.in_order() if slots is None else slots
        links = self.links[slots]
        return EncodedSteps(
            self.observations(links[:, ROW]),
            self.actions[slots],
            self.rewards[slots],
            self.observations(links[:, NEXT_ROW]),
            links[:, TERMINATED] > 0,
            links[:, FOLLOWING] < 0,
            {key: self.infos[slots, column] for column, key in enumerate(self.info_keys)},
        )

    def state_dict(self) -> dict[str, Any]:
        """Views of the arrays in use."""
        return {
            "capacity": self.capacity,
            "info_keys": self.info_keys,
            "term_names": self.term_names,
            "columns": {key: column.state_dict(self.counts.item(USED)) for key, column in self.columns.items()},
            **{name: getattr(self, name)[: self.size] for name in ("links", "actions", "rewards", "infos", "amounts")},
            "free": self.free[: self.counts.item(USED)],
            **{name: getattr(self, name) for name in ("counts", "lanes")},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the arrays of a storage with the same capacity."""
        self.free, self.counts, self.lanes = (np.array(state[name]) for name in ("free", "counts", "lanes"))
        self._n_rows, self.version = 0, self.version + 1
        for name in ("links", "actions", "rewards"):
            getattr(self, name)[: self.size] = state[name]
        for name, keys in (("infos", "info_keys"), ("amounts", "term_names")):
            for column, key in enumerate(getattr(self, keys)):
                if key in state[keys]:
                    getattr(self, name)[: self.size, column] = state[name][:, state[keys].index(key)]
        for key, values in self.columns.items():
            values.load_state_dict(state["columns"][key])


@kernel
def _cut(
    links: np.ndarray, free: np.ndarray, counts: np.ndarray, lanes: np.ndarray, own_lanes: np.ndarray, chosen: np.ndarray,
    mark: int,
) -> None:  # fmt: skip
    """End the episodes of the ``chosen`` among ``own_lanes``, and clear ``chosen``."""
    for i in range(len(own_lanes)):
        row, last = lanes[own_lanes[i], 0], lanes[own_lanes[i], 1]
        if chosen[i] and row != CLOSED:
            lanes[own_lanes[i], 0] = lanes[own_lanes[i], 1] = CLOSED
            if last >= counts[ADDED] - len(links):
                links[last % len(links), ENDED] = mark
            else:
                free[counts[FREE]] = row
                counts[FREE] += 1
        chosen[i] = False


@kernel
def _reserve(
    free: np.ndarray, counts: np.ndarray, lanes: np.ndarray, own_lanes: np.ndarray, ends: np.ndarray, rows: np.ndarray
) -> None:
    """A row for where each step leads and, if it begins an episode, for where it starts."""
    for i in range(len(ends)):
        is_second = i > 0 and own_lanes[i] == own_lanes[i - 1]
        begins = ends[i - 1] if is_second else lanes[own_lanes[i], 0] == CLOSED
        rows[0, i] = NOWHERE
        for end in range(0 if begins else 1, 2):
            if counts[FREE]:
                counts[FREE] -= 1
                rows[end, i] = free[counts[FREE]]
            else:
                rows[end, i] = counts[USED]
                counts[USED] += 1


@kernel
def _link(
    links: np.ndarray, actions: np.ndarray, rewards: np.ndarray, infos: np.ndarray, amounts: np.ndarray,
    free: np.ndarray, counts: np.ndarray, lanes: np.ndarray, own_lanes: np.ndarray, rows: np.ndarray,
    new_actions: np.ndarray, new_rewards: np.ndarray, new_infos: np.ndarray, new_amounts: np.ndarray,
    terminated: np.ndarray, ends: np.ndarray, is_trap: np.ndarray, slots: np.ndarray,
) -> None:  # fmt: skip
    capacity = len(links)
    for i in range(len(slots)):
        number, lane = counts[ADDED], own_lanes[i]
        slot = slots[i] = number % capacity
        if number >= capacity:
            for column in range(ROW, NEXT_ROW + (links[slot, ENDED] > 0)):
                free[counts[FREE]] = links[slot, column]
                counts[FREE] += 1
        row, last = lanes[lane, 0], lanes[lane, 1]
        links[slot, FOLLOWING] = links[slot, PREVIOUS] = -1
        if row == CLOSED:
            row = rows[0, i]
        elif last > number - capacity:
            links[last % capacity, FOLLOWING], links[slot, PREVIOUS] = slot, last % capacity
        links[slot, ROW], links[slot, NEXT_ROW] = row, rows[1, i]
        links[slot, TERMINATED], links[slot, ENDED], links[slot, TRAP] = terminated[i], ends[i], is_trap[i]
        rewards[slot] = new_rewards[i]
        for j in range(actions.shape[1]):
            actions[slot, j] = new_actions[i, j]
        for j in range(infos.shape[1]):
            infos[slot, j] = new_infos[i, j]
        for j in range(amounts.shape[1]):
            amounts[slot, j] = new_amounts[i, j]
        lanes[lane, 0], lanes[lane, 1] = CLOSED if ends[i] else rows[1, i], number
        counts[ADDED] += 1


@kernel
def walk(
    links: np.ndarray, rewards: np.ndarray, amounts: np.ndarray, prices: np.ndarray, slots: np.ndarray, start: int,
    stop: int, rule: WindowRule, rows: np.ndarray, numbers: np.ndarray, is_trap: np.ndarray,
) -> None:  # fmt: skip
    n_steps, gamma, scale, limit = rule
    for i in range(start, stop):
        slot, total, discount, traps = slots[i], 0.0, 1.0, 0
        rows[0, i] = links[slot, ROW]
        for step in range(n_steps):
            reward = np.float64(rewards[slot]) - prices[-1]
            for j in range(len(prices) - 1):
                reward -= prices[j] * amounts[slot, j]
            total += discount * min(max(reward * scale, -limit), limit)
            discount *= gamma
            traps += links[slot, TRAP]
            if step == n_steps - 1 or links[slot, FOLLOWING] < 0:
                break
            slot = links[slot, FOLLOWING]
        rows[1, i], is_trap[i] = links[slot, NEXT_ROW], traps > 0
        numbers[0, i], numbers[1, i], numbers[2, i] = total, links[slot, TERMINATED], discount


@kernel
def _order(links: np.ndarray, by_age: np.ndarray, slots: np.ndarray) -> None:
    count = 0
    for slot in by_age:
        previous = links[slot, PREVIOUS]
        if previous < 0 or links[previous, FOLLOWING] != slot:
            while slot >= 0:
                slots[count] = slot
                count += 1
                slot = links[slot, FOLLOWING]
